"""Reading remote files: one version, fetched once, whatever the store or the process does meanwhile."""

import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
from unittest import mock

import pytest

import tfio
from bench.store import Store
from tests import servers
from tests.cache.support import Gate, content
from tfio.fs.backends.s3_direct import _route
from tfio.fs.backends.wire import Wire
from tfio.fs.storage import Storage
from tfio_cache import BlockCache
from tfio_cache.holdings import DESCRIPTORS

MIB = 1 << 20


def gets(store):
    return [request.headers["range"] for request in store.log if request.method == "GET"]


def fail_gets(store, *troubles):
    queue = list(troubles)
    store.fault = lambda request: queue.pop(0) if queue and request.method == "GET" else None


def replace(bucket, key, data):
    servers.s3_client(os.environ["AWS_ENDPOINT_URL"]).put_object(Bucket=bucket[5:], Key=key, Body=data)
    return f"{bucket}/{key}"


def test_a_second_process_downloads_nothing(store):
    url = store.put("b/k", content(3 * MIB))
    program = (
        f"import tfio, random; assert tfio.open({url!r}).read() == random.Random(0).randbytes({3 * MIB})"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], check=True)
        assert store.counts["bytes_sent"] == 3 * MIB


def test_processes_that_join_a_slow_download_one_by_one_fetch_each_block_once(store, monkeypatch):
    """Each starts when one more request has been answered, while the others are held up."""
    monkeypatch.setitem(BlockCache.__init__.__kwdefaults__, "patience_seconds", 1e6)
    data, config = content(12 * MIB), {"fetch": {"connections": 2}}
    url, arrived, allowed = store.put("b/k", data), threading.Semaphore(0), threading.Semaphore(0)
    store.fault = lambda r: (arrived.release(), allowed.acquire(timeout=60))[0] if r.method == "GET" else None
    fork = multiprocessing.get_context("fork")
    opened = fork.Semaphore(0)

    def read():
        with tfio.open(url, config=config) as file:
            opened.release()
            assert file.read() == data

    readers = [fork.Process(target=read) for _ in range(8)]
    for reader in readers:
        reader.start()
        assert opened.acquire(timeout=60) and arrived.acquire(timeout=60)
        allowed.release()
    allowed.release(100)
    for reader in readers:
        reader.join(60)
    assert [reader.exitcode for reader in readers] == [0] * 8
    assert store.counts["bytes_sent"] == len(data)


def test_two_endpoints_with_one_bucket_name_and_etag_do_not_collide(store):
    with Store(0, None) as other:
        for each, data in [(store, b"ours"), (other, b"mine")]:
            each.put("b/k", data)
            each.objects["b", "k"] = each.objects["b", "k"]._replace(etag='"same"', mtime=1e9)
        found = [tfio.open("s3://b/k", storage_options=each.options).read() for each in [store, other] * 2]
        assert found == [b"ours", b"mine"] * 2
        assert store.counts["bytes_sent"] == other.counts["bytes_sent"] == 4


def test_sequential_reads_are_fetched_ahead_in_large_requests(store):
    data = content(MIB) * 96
    with tfio.open(store.put("b/k", data)) as file:
        assert b"".join(iter(lambda: file.read(300_000), b"")) == data
    assert store.counts["bytes_sent"] == len(data)
    assert len(gets(store)) <= 48


def test_readahead_starts_where_a_cached_beginning_ends(store):
    data = content(MIB) * 48
    url = store.put("b/k", data)
    with Storage().source(url) as source:
        source.read(0, 8 * MIB)
    store.log.clear()
    with tfio.open(url) as file:
        assert b"".join(iter(lambda: file.read(MIB), b"")) == data
    assert store.counts["bytes_sent"] == len(data)
    assert len(gets(store)) <= 25


def test_random_reads_fetch_only_the_blocks_that_they_touch(store):
    data = content(MIB) * 64
    with tfio.open(store.put("b/k", data)) as file:
        for offset, size in [
            (50 * MIB - 4096, 4096),
            (7 * MIB + 5, 4096),
            (20 * MIB + 9, 2 * MIB),
            (0, 4096),
        ]:
            file.seek(offset)
            assert file.read(size) == data[offset : offset + size]
    assert store.counts["bytes_sent"] == 6 * MIB


def test_a_change_during_a_read_is_an_error_and_never_a_mix(s3):
    old, new = content(3 * MIB, 1), content(3 * MIB, 2)
    with tfio.open(url := replace(s3, "k", old)) as file:
        assert file.read(10) == old[:10]
        replace(s3, "k", new)
        file.seek(2 * MIB)
        with pytest.raises(tfio.FileChangedError, match=f"{url}: opened at version"):
            file.read(10)
        file.seek(20)
        assert file.read(10) == old[20:30]
    assert tfio.open(url).read() == new


def test_a_file_that_changes_before_its_first_read_moves_to_the_new_version(store):
    with tfio.open(store.put("b/k", b"old")) as file:
        store.put("b/k", b"the new one")
        assert file.read() == b"the new one"


def test_a_file_whose_size_was_seen_does_not_move(store):
    with tfio.open(store.put("b/k", b"old")) as file:
        file.seek(-1, os.SEEK_END)
        store.put("b/k", b"the new one")
        with pytest.raises(tfio.FileChangedError):
            file.read()


def test_a_store_that_ignores_the_condition_cannot_slip_in_another_version(store):
    with tfio.open(store.put("b/k", content(2 * MIB, 1))) as file:
        file.read(1)
        store.put("b/k", content(2 * MIB, 2))
        store.fault = lambda request: request.headers.pop("if-match", None) and None
        with pytest.raises(tfio.FileChangedError):
            file.read()


@pytest.mark.parametrize("then", [503, "reset"])
def test_a_broken_reply_resumes_where_it_broke_off(store, then):
    data = content(MIB)
    with tfio.open(store.put("b/k", data)) as file:
        fail_gets(store, "cut", 503, then)
        assert file.read() == data
    assert gets(store) == [f"bytes=0-{MIB - 1}"] + [f"bytes={MIB // 2}-{MIB - 1}"] * 3
    assert store.counts["bytes_sent"] == MIB


@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (404, tfio.FileChangedError)])
def test_a_refusal_is_not_retried_in_a_loop(store, status, error):
    with tfio.open(store.put("b/k", b"data")) as file:
        assert file.size == 4
        fail_gets(store, *[status] * 50)
        with pytest.raises(error, match="s3://b/k"):
            file.read()
    assert len(gets(store)) <= 2


@pytest.mark.parametrize("key", ["plain", "a b+c&d=e%41", "näme/日本語/~x", "q?versionId=1#f"])
def test_direct_requests_are_signed_as_the_server_expects(s3, key, monkeypatch):
    url = replace(s3, key, b"data")
    tfio.open(replace(s3, "first", b"x")).read()

    def refuse(*_, **__):
        pytest.fail("went through s3fs")

    monkeypatch.setattr("s3fs.S3FileSystem._call_s3", refuse)
    assert tfio.open(url).read() == b"data"


def test_a_bucket_that_refuses_direct_requests_is_left_to_s3fs(store):
    data = content(4 * MIB)
    store.fault = lambda request: None if "amz-sdk-request" in request.headers else 403
    with tfio.open(store.put("b/k", data)) as file:
        for offset in (3 * MIB, MIB, 2 * MIB + 500_000):
            file.seek(offset)
            assert file.read(9) == data[offset : offset + 9]
    assert len(gets(store)) == 1 + 3


def test_a_proxy_is_not_bypassed(store, monkeypatch):
    monkeypatch.setenv("http_proxy", store.endpoint)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert _route(f"{store.endpoint}/b/k", {}, "k") is None
    monkeypatch.delenv("http_proxy")
    assert _route(f"{store.endpoint}/b/k", {}, "k").base == f"{store.endpoint}/b/"


def read_rest(file, digest):
    assert random.Random(file.read()).random() == digest


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_and_parent_all_read_with_fetches_in_flight(store, method):
    data, gate = content(6 * MIB), Gate()
    store.fault = lambda request: (
        None if request.headers.get("range", "bytes=0-").startswith("bytes=0-") else gate()
    )
    options = {"config": tfio.Config(), "storage_options": store.options}
    with tfio.open(store.put("b/k", data), **options) as file:
        assert file.read(MIB) == data[:MIB]
        gate.await_fetch()
        arguments = (file, random.Random(data[MIB:]).random())
        workers = [
            multiprocessing.get_context(method).Process(target=read_rest, args=arguments) for _ in range(2)
        ]
        for worker in workers:
            worker.start()
        gate.open()
        for worker in workers:
            worker.join(90)
        assert [worker.exitcode for worker in workers] == [0, 0]
        assert file.read() == data[MIB:]
    assert store.counts["bytes_sent"] == len(data)


def test_a_pickled_file_keeps_its_version(store):
    pickled = pickle.dumps(tfio.open(store.put("b/k", b"old")))
    store.put("b/k", b"new")
    with pytest.raises(tfio.FileChangedError):
        pickle.loads(pickled).read()


@pytest.mark.parametrize(
    "ending", ["", "import os, signal; os.kill(os.getpid(), signal.SIGINT); file.read()"]
)
def test_the_interpreter_exits_with_readahead_stalled(store, ending):
    gate = Gate()
    store.fault = lambda request: (
        None if request.headers.get("range", "bytes=0-").startswith("bytes=0-") else gate()
    )
    program = (
        f"import tfio\nfile = tfio.open({store.put('b/k', bytes(8 * MIB))!r})\nfile.read({MIB})\n{ending}"
    )
    try:
        # The stall lasts until after the exit, so waiting for it would time out.
        done = subprocess.run([sys.executable, "-c", program], timeout=30, capture_output=True, text=True)
    finally:
        gate.open()
    assert done.stderr.splitlines()[-1:] == (["KeyboardInterrupt"] if ending else [])


def test_a_finalizer_that_runs_at_teardown_gets_cached_bytes_or_an_error(store):
    store.put("b/k", bytes(20 * MIB))
    program = """
import tfio
class Late:
    def __del__(self):
        file, fs = self.file, self.fs
        for act in (file.tell, lambda: file.read(1), lambda: file.read(), lambda: fs.cat(["b/k", "b/j"])):
            try:
                print(act())
            except OSError as error:
                print(error.strerror)
        file.close()
late = Late()
late.fs, late.file = tfio.filesystem("s3"), tfio.open("s3://b/k")
late.fs.cat(["b/k", "b/k"], start=0, end=1)"""
    done = subprocess.run([sys.executable, "-c", program], timeout=30, capture_output=True, text=True)
    too_late = "Too late for a request: the interpreter is shutting down"
    assert (done.stdout.splitlines(), done.stderr) == (["0", r"b'\x00'", too_late, too_late], "")


def test_a_thousand_open_files_stay_within_the_descriptor_and_thread_budgets(store, monkeypatch):
    monkeypatch.setattr(DESCRIPTORS, "limit", 50)
    config = tfio.Config(cache={"memory_size": 0}, fetch={"connections": 4})
    urls = [store.put(f"b/{number}", b"%020000d" % number) for number in range(1000)]
    tfio.open(urls[0], config=config).read()
    descriptors, threads = len(os.listdir("/dev/fd")), threading.active_count()
    for _ in range(2):
        files = [tfio.open(url, config=config) for url in urls]
        for number, file in enumerate(files):
            file.seek(19_990)
            assert int(file.read(10)) == number
        tfio.get_cache(config).finish()
    assert len(os.listdir("/dev/fd")) <= descriptors + 50 + 20
    assert threading.active_count() <= threads + 20


def test_the_far_end_of_a_50_gib_object_costs_one_block(store, tmp_path):
    with open(tmp_path / "sparse", "wb") as sparse:
        sparse.seek((50 << 30) - 3)
        sparse.write(b"end")
    with tfio.open(store.link("b/k", tmp_path / "sparse")) as file:
        file.seek(-4, os.SEEK_END)
        assert file.read() == b"\0end"
    assert store.counts["bytes_sent"] == MIB


@pytest.mark.parametrize("troubles", [[503], ["reset"], [503, 503]])
def test_a_direct_request_that_s3fs_repeats_counts_as_a_retry(store, troubles):
    with tfio.open(store.put("b/k", b"data")) as file:
        before = tfio.get_cache().stats()
        fail_gets(store, *troubles)
        assert file.read() == b"data"
    assert (tfio.get_cache().stats() - before).retries == len(gets(store)) - 1 == len(troubles)
    assert "amz-sdk-request" not in next(r for r in store.log if r.method == "GET").headers


def test_idle_connections_are_bounded_over_all_hosts(monkeypatch):
    wire, made = Wire(2, 5), []

    def connect(scheme, host):
        made.append(connection := mock.MagicMock())
        connection.getresponse().__enter__().configure_mock(length=0, will_close=False)
        return connection

    monkeypatch.setattr(wire, "_connect", connect)
    for number in [*range(20), 19, 18]:
        with wire.request("GET", f"http://host-{number}.invalid/k", {}):
            pass
    assert [connection.close.called for connection in made] == [True] * 16 + [False] * 4
