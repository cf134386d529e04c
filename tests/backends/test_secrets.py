"""No password, token or signed query reaches a message, an exception's chain, a log or a cache file."""

import base64
import gc
import logging
import pickle
import traceback
from pathlib import Path

import pytest

import tfio
from tests import servers
from tests.backends import gcs, hub, sftp
from tests.backends.helpers import BLOCK, payload, small_blocks
from tests.backends.mock import Response

DATA = payload(2 * BLOCK)
SECRET = "s3cr3t"
SIGNED = f"X-Amz-Credential={SECRET}&X-Amz-Signature={SECRET}"


class Watch:
    """Collects all that tfio gives off."""

    def __init__(self, caplog, capfd, cache_dir):
        self._caplog, self._capfd, self._cache_dir = caplog, capfd, cache_dir
        self.texts = []

    def fails(self, action, *arguments):
        with pytest.raises((OSError, ValueError)) as caught:
            action(*arguments)
        pending = [caught.value]
        self.texts.append(repr(pickle.dumps(caught.value)))
        while pending:
            error = pending.pop()
            self.texts += [repr(error), repr(vars(error)), *traceback.format_exception_only(error)]
            pending += filter(None, (error.__cause__, error.__context__))
        return caught.value

    def uses(self, storage, url):
        """Reads in every way that leaves a trace."""
        entry = storage.stat(url)
        storage.remember(entry, "count", b"1")
        with storage.reader(url) as file, tfio.gfile.GFile(url) as other:
            assert file.read() == DATA
            self.texts += [repr(entry), entry.name, repr(file), file.name, repr(other)]
        storage.drain()
        with tfio.local_path(url, storage_options=storage.storage_options) as path:
            self.texts += [path, *self._cache_files()]

    def _cache_files(self):
        return [f"{path} {path.is_file() and path.read_bytes()}" for path in self._cache_dir.rglob("*")]

    def finds_none(self, *secrets):
        gc.collect(0)
        everything = [*self.texts, self._caplog.text, *self._capfd.readouterr(), *self._cache_files()]
        assert [(secret, text[:500]) for text in everything for secret in secrets if secret in text] == []


@pytest.fixture
def watch(caplog, capfd, cache_dir):
    caplog.set_level(logging.DEBUG)
    return Watch(caplog, capfd, cache_dir)


def _signed(site, form):
    url = f"{site.url}/f"
    return {
        "presigned": (f"{url}?{SIGNED}", {}),
        "token in the query": (f"{url}?token={SECRET}", {}),
        "password": (url.replace("//", f"//me:{SECRET}@"), {}),
        "token as the user": (url.replace("//", f"//{SECRET}@"), {}),
        "header": (url, {"headers": {"Authorization": f"Bearer {SECRET}"}}),
        "cookie": (url, {"cookies": {"session": SECRET}}),
    }[form]


@pytest.mark.parametrize(
    "form", ["presigned", "token in the query", "password", "token as the user", "header", "cookie"]
)
def test_http(site, watch, form):
    site.quirks = {"HEAD refused"}
    site.put("f", DATA)
    url, options = _signed(site, form)
    storage = small_blocks(options, stat_max_age=60)
    watch.uses(storage, url)
    entry = storage.stat(url)
    storage.cache.flush()
    troubles = [
        Response(403, url.encode()),
        Response(404),
        Response(503),
        Response(302, headers={"Location": f"/f?{SIGNED}"}),
        Response(302, headers={"Location": f"ftp://127.0.0.1/?{SIGNED}"}),
        Response(302, headers={"Location": f"http://127.0.0.1:{servers.free_port()}/f?{SIGNED}"}),
        Response(200, headers={"Content-Length": "many"}, framing="chunked", cut=True),
    ]
    for trouble in troubles:
        site.before = lambda request, trouble=trouble: trouble
        watch.fails(lambda: storage.read_bytes(url, fresh=True))
        watch.fails(storage.read_bytes, entry)
    watch.fails(storage.write_bytes, url, b"")
    watch.finds_none(SECRET, base64.b64encode(f"me:{SECRET}".encode()).decode())


@pytest.mark.parametrize(
    "url",
    [
        f"http://me:{SECRET}@[bad/f",
        f"sftp://me:{SECRET}@127.0.0.1:x/f",
        f"zip://a::http://127.0.0.1/f?{SIGNED}",
    ],
)
def test_malformed_urls(watch, url):
    watch.fails(tfio.open, url)
    watch.finds_none(SECRET)


def test_an_http_folder_with_a_query(on_nginx, watch):
    on_nginx.put("d/s/f", DATA)
    storage, url = small_blocks(stat_max_age=60), on_nginx.at(f"d?token={SECRET}")
    for _ in range(2):
        [entry] = storage.listing(url, recursive=True, remembered=True)
        assert entry.url == on_nginx.at(f"d/s/f?token={SECRET}")
    with tfio.local_path(url) as path:
        assert (Path(path) / "s" / "f").read_bytes() == DATA
    watch.finds_none(SECRET)


def test_a_header_that_cannot_be_sent(site, watch):
    entry = small_blocks().stat(site.put("f", DATA))
    storage = small_blocks({"headers": {"Authorization": f"Bearer {SECRET}\nX: y"}})
    watch.fails(storage.stat, entry.url)
    watch.fails(storage.read_bytes, entry)
    assert [request.method for request in site.log] == ["HEAD"]
    watch.finds_none(SECRET)


def test_sftp(on_sftp, watch):
    on_sftp.put("d/f", DATA)
    storage = small_blocks(stat_max_age=60)
    watch.uses(storage, on_sftp.at("d/f"))
    storage.listing(on_sftp.at("d"), remembered=True)
    storage.glob(on_sftp.at("d/*"), remembered=True)
    watch.fails(storage.stat, on_sftp.at("missing"))
    watch.fails(storage.write_bytes, on_sftp.at("d/f/below"), b"")
    watch.fails(storage.write_bytes, on_sftp.at("d"), b"")
    assert isinstance(watch.fails(storage.stat, on_sftp.url.replace(sftp.PASSWORD, SECRET)), PermissionError)
    watch.fails(storage.stat, on_sftp.url.replace(str(on_sftp.port), str(servers.free_port())))
    storage.writer(on_sftp.at("unclosed")).write(b"x")
    watch.finds_none(SECRET, sftp.PASSWORD)


def test_gcs(watch):
    with gcs.Gcs() as store:
        storage = small_blocks(store.options, stat_max_age=60)
        watch.uses(storage, store.put("f", DATA))
        store.before = lambda request: request.method == "PUT" and Response(503)
        watch.fails(lambda: storage.write_bytes("gs://b/new", b"x", exclusive=True))
        watch.fails(small_blocks({**store.options, "token": {"private_key": SECRET}}).stat, "gs://b/f")
    watch.finds_none(SECRET, gcs.TOKEN, "session-secret")


def test_azure(on_azure, watch, caplog):
    from azure.storage.blob import generate_account_sas

    with caplog.at_level(logging.WARNING):
        on_azure.put("f", DATA)
    fields = dict(field.split("=", 1) for field in on_azure.options["connection_string"].split(";") if field)
    token = generate_account_sas(
        fields["AccountName"], fields["AccountKey"], "sco", "rl", "2099-01-01T00:00Z"
    )
    connection = f"BlobEndpoint={fields['BlobEndpoint']};SharedAccessSignature={token}"
    storage = small_blocks({"connection_string": connection}, stat_max_age=60)
    watch.uses(storage, on_azure.at("f"))
    assert isinstance(watch.fails(storage.write_bytes, on_azure.at("f"), b""), PermissionError)
    closed = connection.replace(fields["BlobEndpoint"], f"http://127.0.0.1:{servers.free_port()}/tfiotest")
    for broken in (closed, f"AccountKey={SECRET}"):
        watch.fails(small_blocks({"connection_string": broken}).stat, on_azure.at("f"))
    watch.finds_none(SECRET, token.partition("sig=")[2][:12])


def test_hub(on_hub, _hub, watch):
    on_hub.put("f", DATA)
    on_hub.put("g", DATA)
    storage = small_blocks(on_hub.options, stat_max_age=60)
    watch.uses(storage, on_hub.at("f"))
    for status in (403, 503):
        _hub.cdn.before = lambda request, status=status: Response(status)
        watch.fails(storage.read_bytes, on_hub.at("g"))
    watch.fails(storage.listing, "hf://datasets/owner/missing")
    watch.finds_none(hub.TOKEN, _hub.cdn.signature)


def test_s3(store, watch):
    storage = small_blocks({**store.options, "secret": SECRET, "token": "session-" + SECRET}, stat_max_age=60)
    logging.getLogger("botocore").setLevel(logging.INFO)  # At DEBUG, the AWS library prints its requests.
    try:
        watch.uses(storage, store.put("b/f", DATA))
        entry = storage.stat(store.put("b/g", DATA))
        store.fault = lambda request: 403
        watch.fails(storage.read_bytes, entry)
        watch.fails(storage.write_bytes, "s3://b/f", b"")
    finally:
        logging.getLogger("botocore").setLevel(logging.NOTSET)
    watch.finds_none(SECRET)
