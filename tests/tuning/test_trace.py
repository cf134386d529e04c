import json
import struct
import sys

import pytest
from xxhash import xxh3_64_intdigest

from tests.tuning import jobs
from tfio import DataLossError
from tfio.tuning import traces
from tfio_cache import BlockCache, CachedFile, Scan
from tfio_cache.trace import CANCEL, CLOSE, PREFETCH, READ, STREAM

VERSION_1 = (
    b"tfiotrace\x01"
    b"process1"
    b"\x33\0\0\0\0\0\0\0"
    b"\x20\0\0\0\0\0\0\0"
    + bytes.fromhex("1528f72924f31de1")
    + b'[[1, "s3://b/k", "", "etag", 100, 64, "data", 0.5]]'
    + bytes.fromhex("000000000000f03f 0000000000002240 0000000000000040 0000000000000840")
)


def load(tmp_path, content):
    (tmp_path / "given").write_bytes(content)
    return traces.load(tmp_path / "given")


def chunk(opens, *numbers):
    opens, events = json.dumps(opens).encode(), struct.pack(f"<{len(numbers)}d", *numbers)
    return (
        VERSION_1[:18]
        + struct.pack("<QQQ", len(opens), len(events), xxh3_64_intdigest(opens + events))
        + opens
        + events
    )


def events(trace):
    return list(zip(trace.kind, trace.offset, trace.size, strict=True))


def test_version_1(tmp_path):
    trace = load(tmp_path, VERSION_1)
    assert trace.files == [("s3://b/k", "", "etag", 100, True)]
    assert trace.handles == [(0, 0, 64, Scan("data", 0.5))]
    assert events(trace) == [(STREAM, 2, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"hello", "is not a tfio trace"),
        (VERSION_1.replace(b"trace\x01", b"trace\x02"), "version 2; this tfio reads version 1"),
        (VERSION_1.replace(b"etag", b"etaG"), "offset 0 fails its checksum"),
        (VERSION_1 + b"rubbish", f"damaged at offset {len(VERSION_1)}"),
        (chunk([], 1, 8, 0, 1), "malformed"),
        (chunk([[1]]), "malformed"),
        (chunk([[0, "f", "", "v", 1 << 70, 0, None, None]]), "out of range"),
        (VERSION_1 + chunk([], 1, 8, 0), "malformed"),
        (VERSION_1 + chunk([], 1, 8, float("nan"), 1), "out of range"),
        (VERSION_1 + chunk([], 1, 15, 0, 1), "unknown kind 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_traces_are_refused(tmp_path, content, message):
    with pytest.raises(DataLossError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize("length", [3, 20, 60])
def test_a_cut_tail_loses_only_its_chunk(tmp_path, caplog, length):
    assert load(tmp_path, VERSION_1 + VERSION_1[:length]).bytes_read == 3
    assert "ends within" in caplog.text


def test_each_kind_of_event_is_recorded(traced, tmp_path):
    def job(cache):
        with jobs.opened(cache, "f", 100) as file:
            file.read(90, 50)
            file.streaming = True
            file.prefetch(10, 500)
            file.read(10, 5)
            file.cancel(20, 30)

    expected = [(READ, 90, 10), (PREFETCH, 10, 90), (STREAM, 10, 5), (CANCEL, 20, 30), (CLOSE, 0, 0)]
    assert events(traced(job)) == expected
    assert (tmp_path / "trace").stat().st_mode & 0o777 == 0o600


def test_files_are_plain_while_tracing_is_off():
    assert type(jobs.opened(BlockCache(), "f", 1)) is CachedFile


@pytest.mark.parametrize("target", ["missing/trace", "precious"])
def test_a_trace_that_cannot_be_written_harms_nothing(tmp_path, monkeypatch, caplog, target):
    (tmp_path / "precious").write_text("weights")
    monkeypatch.setenv("TFIO_TRACE", str(tmp_path / target))
    assert jobs.run(jobs.columns, None).bytes_read > 0
    assert caplog.text.count("cannot write the trace") == 1
    assert (tmp_path / "precious").read_text() == "weights"


JOB = """
import multiprocessing, sys
from tfio_cache import BlockCache

def read(size):
    with BlockCache().open("f", "v", 1 << 20, lambda _, size: bytes(size)) as file:
        file.read(0, size)

if __name__ == "__main__":
    inherited = BlockCache().open("g", "v", 100, lambda _, size: bytes(size))
    inherited.read(0, 1)
    worker = multiprocessing.get_context("fork").Process(target=inherited.read, args=(0, 10))
    worker.start()
    worker.join()
    for method, size in (("fork", 100), ("spawn", 1000), ("forkserver", 10000)):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(read, [size])
"""


def test_every_kind_of_worker_is_traced_once(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert traces.record([sys.executable, str(tmp_path / "job.py")], tmp_path / "trace") == 0
    trace = traces.load(tmp_path / "trace")
    assert (trace.bytes_read, trace.processes, len(trace.files)) == (11111, 5, 2)
