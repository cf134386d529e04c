"""Web servers as they really are give the right bytes."""

import gzip
import os
import pickle
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import tfio
from tests import servers
from tests.backends.helpers import BLOCK, forget_memory, payload, small_blocks
from tests.backends.mock import Response, Site

DATA = payload(5 * BLOCK + 17)
OTHER = payload(len(DATA), seed=1)

CACHED = [
    (),
    ("HEAD refused",),
    ("HEAD hung up on",),
    ("If-Match ignored",),
    ("If-Match refused",),
    ("Range ignored",),
    ("no ETag",),
    ("no time",),
    ("weak ETag",),
    ("short ranges",),
    ("bare ranges",),
    ("chunked",),
    ("no ETag", "Range ignored"),
    ("HEAD says empty",),
]
AWKWARD = [
    *CACHED,
    ("no ETag", "no time"),
    ("weak ETag", "no time"),
    ("chunked", "Range ignored"),
    ("unframed", "Range ignored"),
    ("chunked", "Range ignored", "no ETag", "no time"),
    ("HEAD refused", "Range ignored"),
    ("gzip",),
    ("gzip", "chunked", "Range ignored"),
    ("stored size", "Range ignored"),
    ("stored size", "Range ignored", "chunked"),
]


def named(quirks):
    return ", ".join(quirks) or "none"


@pytest.fixture
def storage():
    return small_blocks()


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with servers.nginx(folder) as url:

        def put(name, data, age=100):
            path = folder / "root" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            os.utime(path, (int(time.time()) - age,) * 2)
            return path

        yield SimpleNamespace(url=url, put=put)


@pytest.mark.parametrize("quirks", AWKWARD, ids=named)
def test_awkward_servers_give_the_right_bytes(site, storage, quirks):
    site.quirks = set(quirks)
    for size in (0, 1, len(DATA)):
        assert storage.read_bytes(site.put(f"f{size}", DATA[:size])) == DATA[:size]
    with storage.reader(site.put("f", DATA)) as file:
        for offset in (3 * BLOCK + 5, 10, len(DATA) - 4, len(DATA) + 9):
            file.seek(offset)
            assert file.read(BLOCK) == DATA[offset : offset + BLOCK]
        assert file.seek(0, os.SEEK_END) == len(DATA)
    assert storage.read_bytes(site.put("f", OTHER)) == OTHER


@pytest.mark.parametrize("quirks", AWKWARD, ids=named)
def test_a_change_during_the_read_gives_old_bytes_or_an_error(site, storage, quirks):
    site.quirks = set(quirks)
    url = site.put("f", DATA)
    storage.read_bytes(site.put("g", DATA))
    with storage.reader(url) as file:
        assert file.read(10) == DATA[:10]
        frozen = pickle.dumps(file)
        site.put("f", OTHER)
        for reader in (lambda: file, lambda: pickle.loads(frozen)):
            try:
                assert reader().read() == DATA[10:]
            except tfio.FileChangedError as error:
                assert url in str(error)
    assert storage.read_bytes(url) == OTHER


@pytest.mark.parametrize("quirks", CACHED, ids=named)
def test_a_file_with_a_validator_is_downloaded_once(site, storage, quirks):
    site.quirks = set(quirks)
    url = site.put("f", DATA)
    assert storage.read_bytes(url) == DATA
    forget_memory(storage)
    site.log.clear()
    assert storage.read_bytes(url) == DATA
    probed = {"HEAD refused", "HEAD hung up on", "HEAD says empty", "chunked"} & site.quirks
    assert [request.headers["Range"] for request in site.log if request.method == "GET"] == (
        ["bytes=0-0"] if probed else []
    )


def test_a_server_that_ignores_ranges_sends_the_file_once(site, storage):
    site.quirks = {"Range ignored"}
    with storage.source(site.put("f", DATA)) as source:
        assert source.read(4 * BLOCK, 9) == DATA[4 * BLOCK : 4 * BLOCK + 9]
        with ThreadPoolExecutor(4) as pool:
            blocks = pool.map(lambda index: source.read(index * BLOCK, BLOCK), range(6))
        assert b"".join(blocks) == DATA
    assert site.bytes_sent == len(DATA)
    assert source.entry not in storage.resolve(site.url)[0]._copies


def test_only_the_blocks_touched_are_downloaded(site, storage):
    with storage.source(site.put("f", DATA)) as source:
        assert source.read(3 * BLOCK + 1, 10) == DATA[3 * BLOCK + 1 : 3 * BLOCK + 11]
    assert site.bytes_sent == BLOCK


def test_a_file_without_a_validator_is_not_kept(site, storage, cache_dir):
    site.quirks = {"no ETag", "no time"}
    assert storage.read_bytes(site.put("f", DATA)) == DATA
    storage.drain()
    assert not [path for path in cache_dir.rglob("*") if path.is_file() and DATA[:64] in path.read_bytes()]
    assert site.bytes_sent == len(DATA)


@pytest.mark.parametrize("quirks", [("no ETag",), ("weak ETag",)], ids=named)
def test_two_writes_in_one_second_are_told_apart(site, storage, quirks):
    site.quirks = set(quirks)
    now = int(time.time()) + 5
    with storage.reader(site.put("f", DATA, modified=now)) as file:
        assert file.read(5) == DATA[:5]
        url = site.put("f", OTHER, modified=now)
        assert file.read() == DATA[5:]
    assert storage.read_bytes(url) == OTHER


def test_a_fresh_object_is_cached_if_an_object_store_made_its_etag(site, storage):
    url = site.put("f", DATA, modified=time.time() + 5)
    assert not storage.stat(url).cacheable
    site.after = lambda request, response: response.headers.update({"x-amz-request-id": "1"})
    assert storage.stat(url).cacheable


@pytest.mark.parametrize("quirks", [(), ("If-Match ignored",), ("no ETag",), ("Range ignored",)], ids=named)
def test_a_version_swapped_in_after_the_stat_is_not_kept_under_the_first(site, storage, quirks):
    site.quirks = set(quirks)
    url = site.put("f", DATA)
    first = site.files["/f"]
    entry = storage.stat(url)
    site.put("f", OTHER)
    with pytest.raises(tfio.FileChangedError):
        storage.read_bytes(entry)
    site.files["/f"] = first
    for _ in range(2):
        assert storage.read_bytes(url) == DATA
        forget_memory(storage)


def test_a_version_swapped_in_while_measuring_is_not_remembered(site, storage):
    site.quirks = {"chunked", "Range ignored"}
    url = site.put("f", OTHER)
    second = site.files["/f"]
    site.put("f", DATA)
    first = site.files["/f"]
    site.before = lambda r: site.files.update(
        {"/f": first if r.method == "HEAD" or r.headers["Range"] else second}
    )
    assert storage.read_bytes(url) == OTHER
    site.before = None
    site.files["/f"] = first
    assert storage.read_bytes(url) == DATA


@pytest.mark.parametrize("framing", [(), ("chunked",)], ids=named)
def test_the_stored_size_of_a_transcoded_file_never_cuts_it_short(site, storage, framing):
    site.quirks = {"stored size", "Range ignored"}
    site.after = lambda r, response: (
        setattr(response, "framing", "chunked") if framing and r.method == "GET" else None
    )
    rows = b"a,b\n" * 100_000
    url = site.put("rows.csv", rows)
    with pytest.raises(tfio.FileChangedError, match=f"{len(rows)} bytes long"):
        storage.read_bytes(storage.stat(url))
    assert storage.read_bytes(url) == rows
    assert storage.read_bytes(site.put("more.csv", rows)) == rows


def test_names_sizes_and_times_that_agree_do_not_collide(site, storage):
    site.quirks = {"no ETag"}
    with Site() as mirror:
        mirror.quirks = site.quirks
        names = [
            "a/f",
            "b/f",
            "f?id=1",
            "f?id=2",
            "f?st=1",
            "f?st=2",
            "f?Expires=1",
            "f?Expires=2",
            "f?sig=1",
        ]
        places = [(site, name) for name in names] + [(mirror, "a/f")]
        wanted = {
            where.put(name, payload(99, seed), 1e9): payload(99, seed)
            for seed, (where, name) in enumerate(places)
        }
        for _ in range(2):
            assert {url: storage.read_bytes(url) for url in wanted} == wanted
            forget_memory(storage)


def test_users_of_one_url_do_not_collide(site):
    def answer(request):
        return Response(200, request.headers["Authorization"].encode().ljust(40), {"ETag": '"same"'})

    site.before = answer
    for token in ("Bearer a", "Bearer b"):
        storage = small_blocks({"headers": {"Authorization": token}})
        assert storage.read_bytes(f"{site.url}/me").strip() == token.encode()
    found = {
        small_blocks().read_bytes(site.url.replace("//", f"//{user}@") + "/me") for user in ("a:x", "b:x")
    }
    assert len(found) == 2


def test_a_redirect_that_moves_between_like_files_does_not_collide(site, storage):
    site.quirks = {"no ETag"}
    for name, data in (("one", DATA), ("two", OTHER)):
        site.put(name, data, modified=1e9)
        site.before = lambda r, name=name: r.path == "/latest" and Response(302, headers={"Location": name})
        assert storage.read_bytes(f"{site.url}/latest") == data


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential=k%2F{0}&X-Amz-Date={0}&X-Amz-Expires={0}&X-Amz-Signature={0}",
        "AWSAccessKeyId=k&Expires={0}&Signature=a%2B{0}%3D",
        "X-Goog-Algorithm=A&X-Goog-Credential=k&X-Goog-Date={0}&X-Goog-Signature={0}",
        "GoogleAccessId=k&Expires={0}&Signature={0}",
        "sv=2024&st={0}&se={0}&sr=b&sp=r&sig={0}",
    ],
)
def test_a_new_signature_hits_the_cache_and_another_version_does_not(site, storage, query):
    site.quirks = {"HEAD refused", "no ETag"}
    for number, version, data in ((1, 1, DATA), (2, 1, DATA), (3, 2, OTHER)):
        signed = f"f?versionId={version}&{query.format(number)}"
        site.bytes_sent = 0
        assert storage.read_bytes(site.put(signed, data, modified=1e9)) == data
        assert site.bytes_sent == (1 if number == 2 else 1 + len(data))
        assert site.log[-1].target == "/" + signed


def test_presigned_urls_of_a_real_store_are_read_and_cached(s3, s3_endpoint, storage):
    client = servers.s3_client(s3_endpoint)
    where = {"Bucket": s3.removeprefix("s3://"), "Key": "a b+ü[1]=%41.bin"}
    client.put_object(**where, Body=DATA)
    for seconds in (100, 200):
        assert storage.read_bytes(client.generate_presigned_url("get_object", where, seconds)) == DATA
        storage.drain()
    assert storage.cache.stats().bytes_fetched == len(DATA)


@pytest.mark.parametrize(
    "quirks", [(), ("Range ignored",), ("Range ignored", "no ETag", "no time")], ids=named
)
def test_a_cut_body_and_busy_replies_are_retried(site, storage, quirks):
    site.quirks = set(quirks)
    troubles = iter(["cut", 503, 429])

    def spoil(request, response):
        trouble = next(troubles, None) if request.method == "GET" else None
        response.cut = trouble == "cut"
        return Response(trouble) if isinstance(trouble, int) else None

    site.after = spoil
    assert storage.read_bytes(site.put("f", DATA)) == DATA
    assert next(troubles, None) is None


def test_a_body_cut_without_a_sign_is_not_taken_for_the_file(site, storage):
    site.quirks = {"Range ignored", "no ETag", "no time"}

    def spoil(request, response):
        if request.method == "GET":
            response.cut, response.framing = True, "close"

    site.after = spoil
    with pytest.raises(ConnectionError, match=f"of {len(DATA)} bytes"):
        storage.read_bytes(site.put("f", DATA))


@pytest.mark.parametrize(
    ("encoding", "body", "kind", "message"),
    [
        ("gzip", gzip.compress(DATA)[:-20], tfio.DataLossError, "bad gzip"),
        ("br", DATA, OSError, "encoded as br"),
    ],
    ids=["cut gzip", "brotli"],
)
def test_an_encoding_that_cannot_be_undone_is_an_error(site, storage, encoding, body, kind, message):
    site.before = lambda request: Response(200, body, {"Content-Encoding": encoding})
    with pytest.raises(kind, match=message):
        storage.read_bytes(f"{site.url}/f")


def test_another_range_than_was_asked_for_is_refused(site, storage):
    def shift(request):
        if request.headers["Range"]:
            request.headers.replace_header("Range", f"bytes=1-{BLOCK}")

    site.before = shift
    with pytest.raises(OSError, match="bytes 1-"):
        storage.source(site.put("f", DATA)).read(0, 10)


@pytest.mark.parametrize(
    ("status", "kind", "most_requests"),
    [
        (401, PermissionError, 2),
        (403, PermissionError, 2),
        (404, FileNotFoundError, 2),
        (503, ConnectionError, 16),
    ],
)
def test_statuses_become_built_in_errors(site, storage, status, kind, most_requests):
    site.before = lambda request: Response(status)
    with pytest.raises(kind, match="/f"):
        storage.stat(f"{site.url}/f")
    assert len(site.log) <= most_requests


@pytest.mark.parametrize("url", ["http://", "http://[::1/x", "http://127.0.0.1:port/x"])
def test_a_malformed_url_says_so(storage, url):
    with pytest.raises(OSError, match="not a valid URL"):
        storage.stat(url)


def test_a_redirect_to_another_server_does_not_take_the_token_along(site):
    with Site() as other:
        target = other.put("f?sig=a%2Fb", DATA)
        site.before = lambda request: Response(302, headers={"Location": target})
        assert small_blocks({"headers": {"Authorization": "Bearer t"}}).read_bytes(f"{site.url}/f") == DATA
        assert {request.headers["Authorization"] for request in other.log} == {None}


@pytest.mark.parametrize("place", ["", "whole/", "untagged/"])
def test_nginx_files_rewritten_within_a_second_are_told_apart(nginx, storage, place):
    path = nginx.put("fresh", DATA, age=-5)
    stamp = path.stat().st_mtime
    with storage.reader(f"{nginx.url}/{place}fresh") as file:
        assert file.read(5) == DATA[:5]
        path.write_bytes(OTHER)
        os.utime(path, (stamp, stamp))
        assert file.read() == DATA[5:]
    assert storage.read_bytes(f"{nginx.url}/{place}fresh") == OTHER


@pytest.mark.parametrize("place", ["whole/", "untagged/", "gzip/"])
def test_awkward_nginx_settings_give_the_right_bytes(nginx, storage, place):
    nginx.put("old", DATA)
    nginx.put("old.gz", gzip.compress(DATA[:999]) + gzip.compress(DATA[999:]))
    with tfio.open(f"{nginx.url}/{place}old") as file:
        file.seek(-100, os.SEEK_END)
        assert file.read() == DATA[-100:]
    assert storage.read_bytes(f"{nginx.url}/{place}old") == DATA


def test_an_index_page_lists_only_its_own_children(site, storage):
    links = [
        "../",
        "./",
        "?C=N",
        "a",
        "a#top",
        "/d/b%20c",
        "sub/",
        "sub/x",
        "dead",
        "%2e%2e",
        "x%2Fy",
        "//[",
        "/e",
    ]
    page = "".join(f'<a href="{link}">x</a>' for link in links).encode()
    site.before = lambda r: r.path.endswith("/") and Response(200, page, {"Content-Type": "text/html"})
    for name in ("d/a", "d/b c", "d/sub/x", "e"):
        site.put(name, b"12")
    found = [(entry.url, entry.size, entry.is_dir) for entry in storage.listing(f"{site.url}/d/")]
    assert found == [
        (f"{site.url}/d/a", 2, False),
        (f"{site.url}/d/b c", 2, False),
        (f"{site.url}/d/sub", 0, True),
    ]
    with pytest.raises(OSError, match="nested more than"):
        storage.listing(f"{site.url}/d/", recursive=True)


def test_https_needs_a_certificate_that_is_trusted(tmp_path, storage):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command = [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    servers.need("openssl", servers.find_program("openssl"))
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    with Site(tls) as site:
        url = site.put("f", DATA)
        trusting = small_blocks({"ssl": ssl.create_default_context(cafile=certificate)})
        for file in (url, trusting.stat(url)):
            with pytest.raises(ConnectionError, match="certificate is not trusted"):
                storage.read_bytes(file)
        assert trusting.read_bytes(url) == DATA
        script = "import sys, tfio; sys.stdout.buffer.write(tfio.open(sys.argv[1]).read())"
        environment = {**os.environ, "SSL_CERT_FILE": str(certificate)}
        assert (
            subprocess.check_output([sys.executable, "-c", script, site.put("g", OTHER)], env=environment)
            == OTHER
        )


def test_the_standard_librarys_server_is_listed_read_and_cached(tmp_path, storage):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "a b.bin").write_bytes(DATA)
    os.utime(tmp_path / "d" / "a b.bin", (1e9, 1e9))
    port = servers.free_port()
    with servers.serving(
        [sys.executable, "-m", "http.server", "-b", "127.0.0.1", str(port)], port, folder=tmp_path
    ):
        for fetched in (len(DATA), 0):
            [entry] = storage.glob(f"http://127.0.0.1:{port}/*/a *")
            assert storage.read_bytes(entry) == DATA
            assert storage.cache.stats().bytes_fetched == fetched
            forget_memory(storage)
