"""Every test gets its own cache folder and settings, and can reach no real cloud."""

import os
import signal
import sys
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest

from bench.harness import QUIET_CLOUD
from bench.store import Store
from tests import servers
from tfio.config import default_config
from tfio.fs import backends, caches, retry

for name in [
    name
    for name in os.environ
    if name.startswith(("AWS_", "TFIO_CACHE", "TFIO_FETCH", "TFIO_CONFIG", "TFIO_TRACE"))
]:
    del os.environ[name]
os.environ.update(QUIET_CLOUD, AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_CONFIG_FILE=os.devnull)
# A shell starts background jobs with Ctrl-C ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """The cache folder of this test and of the processes that it starts."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TFIO_CACHE_DIRECTORY", str(home / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setattr(retry, "sleep", lambda seconds: None)
    default_config.cache_clear()
    yield home / "cache"
    default_config.cache_clear()
    caches._caches.clear()


@pytest.fixture(scope="session")
def _store():
    with Store(latency_seconds=0, bytes_per_second=None) as store:
        yield store


def _point_at(endpoint, monkeypatch):
    """Makes `s3://` mean this endpoint, here and in child processes."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setattr(backends, "_backends", _backends_by_endpoint.setdefault(endpoint, {}))


_backends_by_endpoint = {}


@pytest.fixture
def store(_store, monkeypatch):
    """An empty loopback S3 store with the bucket `b`, which counts requests and can inject faults."""
    _point_at(_store.endpoint, monkeypatch)
    _store.fault, _store.log = None, []
    _store.counts = Counter()
    _store.uploads.clear()
    _store.buckets = {"b"}
    while _store.objects:
        _store.let_go(_store.objects.popitem()[1])
    yield _store
    _store.fault = None
    for backend in _backends_by_endpoint[_store.endpoint].values():
        if backend.protocol == "s3" and os.getpid() in backend._clients:
            backend.direct_s3._resting_until.clear()  # A refusal must not reroute the next test.
            backend.direct_uploads = True


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """The URL of a new bucket on a real S3 server: MinIO if it is installed, else moto."""
    _point_at(s3_endpoint, monkeypatch)
    bucket = f"t{uuid.uuid4().hex[:12]}"
    servers.s3_client(s3_endpoint).create_bucket(Bucket=bucket)
    return f"s3://{bucket}"


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the `tfio` command in this process, and gives its `status`, `out` and `err`."""

    def run(*arguments):
        from tfio.cli import execute

        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["tfio", *map(str, arguments)])
        monkeypatch.setenv("TFIO_CONFIG", os.environ.get("TFIO_CONFIG", ""))  # So that --config is undone.
        with pytest.raises(SystemExit) as stop:
            execute()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
