"""An empty folder on each kind of store, with ways to fill and read it that do not go through tfio."""

import json
import os
import time
import urllib.error
import urllib.request
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

import fsspec
import pytest

from tests import servers
from tests.backends import hub as hub_api
from tests.backends import sftp as sftp_server
from tests.backends.helpers import small_blocks
from tests.backends.mock import Site


@dataclass
class Place:
    url: str
    put: object
    get: object
    """Gives None for a missing file."""
    options: dict = field(default_factory=dict)

    def at(self, name):
        return f"{self.url}/{name}"

    @property
    def storage(self):
        return small_blocks(self.options)


def _new_name():
    return f"t{uuid.uuid4().hex[:12]}"


def _on_disk(folder, url):
    """Each version is a second younger than the last, and long settled."""
    times = iter(range(int(time.time()) - 10_000, 1 << 40))
    folder.mkdir(exist_ok=True)

    def put(name, data):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "new").write_bytes(data)
        os.utime(folder / "new", (next(times),) * 2)
        (folder / "new").rename(folder / name)

    place = Place(url, put, lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None)
    place.folder = folder
    return place


@pytest.fixture(autouse=True)
def _no_credentials(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "HF_TOKEN", "HF_ENDPOINT", "SSH_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FETCH_RAW_TOKEN_EXPIRY", "false")  # Or gcsfs asks Google about a dummy token.
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("user")))


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def on_local(tmp_path):
    return _on_disk(tmp_path, str(tmp_path))


@pytest.fixture
def on_memory():
    fs, name = fsspec.filesystem("memory"), _new_name()

    def get(key):
        return fs.cat_file(f"/{name}/{key}") if fs.isfile(f"/{name}/{key}") else None

    return Place(f"memory://{name}", lambda key, data: fs.pipe_file(f"/{name}/{key}", data), get)


@pytest.fixture
def on_s3(s3, s3_endpoint):
    client, bucket = servers.s3_client(s3_endpoint), s3.removeprefix("s3://")

    def get(key):
        try:
            return client.get_object(Bucket=bucket, Key=key)["Body"].read()
        except client.exceptions.NoSuchKey:
            return None

    return Place(s3, lambda key, data: client.put_object(Bucket=bucket, Key=key, Body=data), get)


@pytest.fixture(scope="session")
def gcs_endpoint():
    with servers.gcs() as endpoint:
        yield endpoint


@pytest.fixture
def on_gcs(gcs_endpoint):
    bucket = _new_name()

    def ask(path, body=None, kind="application/octet-stream"):
        request = urllib.request.Request(gcs_endpoint + path, body, {"Content-Type": kind})
        try:
            with urllib.request.urlopen(request) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            assert error.code == 404 and body is None

    def put(key, data):
        parts = [
            (b"application/json", json.dumps({"name": key}).encode()),
            (b"application/octet-stream", data),
        ]
        body = b"".join(b"--edge\r\nContent-Type: %s\r\n\r\n%s\r\n" % part for part in parts) + b"--edge--"
        ask(f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart", body, "multipart/related; boundary=edge")

    ask("/storage/v1/b", json.dumps({"name": bucket}).encode(), "application/json")
    return Place(
        f"gs://{bucket}",
        put,
        lambda key: ask(f"/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}?alt=media"),
        {"endpoint_url": gcs_endpoint, "token": "anon"},
    )


@pytest.fixture(scope="session")
def azure_connection(tmp_path_factory):
    with servers.azure(tmp_path_factory.mktemp("azure")) as connection:
        yield connection


@pytest.fixture
def on_azure(azure_connection):
    from azure.storage.blob import BlobServiceClient

    container = BlobServiceClient.from_connection_string(azure_connection).create_container(_new_name())

    def get(key):
        return container.download_blob(key).readall() if container.get_blob_client(key).exists() else None

    def put(key, data, **how):
        container.upload_blob(key, data, overwrite=True, **how)

    with container:
        yield Place(f"az://{container.container_name}", put, get, {"connection_string": azure_connection})


@pytest.fixture(scope="session")
def _nginx(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with servers.nginx(folder) as url:
        yield folder / "root", url


@pytest.fixture
def on_nginx(_nginx):
    name = _new_name()
    return _on_disk(_nginx[0] / name, f"{_nginx[1]}/{name}")


@pytest.fixture(scope="session")
def _hub():
    with hub_api.Hub() as hub:
        yield hub


@pytest.fixture
def hub(_hub):
    _hub.log.clear()
    _hub.cdn.log.clear()
    _hub.before = _hub.after = _hub.cdn.before = None
    return _hub


@pytest.fixture
def on_hub(hub):
    repo = f"owner/{_new_name()}"
    hub.commit(repo, {})
    place = Place(
        f"hf://datasets/{repo}",
        lambda name, data: hub.commit(repo, {name: data}),
        lambda name: hub.revisions["datasets", repo, "main"].get(name),
        {"endpoint": hub.url, "token": hub_api.TOKEN},
    )
    place.repo = repo
    return place


@pytest.fixture(scope="session")
def _sftp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sftp")
    with servers.sftp(folder) as port:
        yield folder, port


@pytest.fixture
def on_sftp(_sftp):
    (folder, port), name = _sftp, _new_name()
    place = _on_disk(
        folder / "root" / name, f"sftp://{sftp_server.USER}:{sftp_server.PASSWORD}@127.0.0.1:{port}/{name}"
    )
    place.port, place.key_file = port, folder / "key"
    return place


@pytest.fixture
def on_generic(tmp_path):
    """A protocol of which tfio knows nothing: fsspec's view of one folder."""
    place = _on_disk(tmp_path / "top", "dir://top")
    place.options = {"path": str(tmp_path), "target_protocol": "file"}
    return place


@pytest.fixture
def place(request):
    """Parametrize it, indirectly, with the kinds of store."""
    return request.getfixturevalue(f"on_{request.param}")
