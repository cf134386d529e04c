"""Compares open files with `BytesIO`. Read-ahead depends on a file's past, so many short lives are tried."""

import io
import os
import random

import fsspec
import pytest

import tfio
from tests.cache.support import Origin, content
from tfio import gfile
from tfio.fs.entry import Entry
from tfio.fs.reader import RawReader, Reader
from tfio.fs.source import BytesSource, CachedSource
from tfio_cache import BlockCache
from tfio_cache.blockfile import PAGE_BYTES

MIB = 1 << 20


def distance(rng, block_size):
    """Any order of magnitude, and often at the edge of a page, the buffer or a block."""
    unit = rng.choice([PAGE_BYTES, 8 * PAGE_BYTES, block_size, block_size // 2])
    return rng.choice([int(2 ** rng.uniform(0, 17)), rng.randrange(2 * unit), unit + rng.randint(-1, 1)])


def live(file, data, rng, block_size):
    """Reads and seeks a few times. A call may fail; the file then goes on from wherever it says it is."""
    model, history = io.BytesIO(data), []
    for _ in range(12):
        if rng.random() < 0.5:
            base = rng.choice([model.tell()] * 4 + [0, len(data), rng.randrange(len(data))])
            target = min(max(0, base + rng.choice([-1, -1, 1]) * distance(rng, block_size)), len(data))
            history.append(("seek", target))
            file.seek(target)
            model.seek(target)
        call, size = rng.choice(["read", "read", "readinto", "readline"]), distance(rng, block_size)
        history.append((call, size))
        try:
            found, wanted = (result(one, call, size) for one in (file, model))
        except ConnectionError:
            model.seek(file.tell())
            continue
        assert (len(found), file.tell()) == (len(wanted), model.tell()), history
        assert (found == wanted) is True, history


def result(file, call, size):
    if call == "readinto":
        buffer = bytearray(size)
        return buffer[: file.readinto(buffer)]
    return getattr(file, call)(size)


def test_a_step_back_to_before_a_run_of_reads_is_not_taken_for_the_end(store):
    data = content(4 * MIB)
    with tfio.open(store.put("b/k", data)) as file:
        file.seek(2 * MIB + 5000)
        for _ in range(20):
            file.read(30_000)
        file.seek(2 * MIB - 100)
        assert file.read(50_000) == data[2 * MIB - 100 :][:50_000]


@pytest.mark.parametrize("block_size", [1000, 40_000, 64 << 10, MIB])
def test_any_history_of_reads_and_seeks(block_size):
    data, rng = content(max(3 * block_size, 400_000) + 77), random.Random(block_size)
    for _ in range(int(os.environ.get("TFIO_TEST_LIVES", 1000))):
        source = BytesSource(Entry("memory://k", len(data), "v"), data)
        source.block_size = block_size
        live(Reader(RawReader(source, 4 * block_size), None), data, rng, block_size)


@pytest.mark.parametrize("memory_blocks", [0, 3])
@pytest.mark.parametrize("disk_blocks", [0, 4, 100])
def test_any_history_through_each_tier_with_failing_fetches(tmp_path, memory_blocks, disk_blocks):
    block_size, rng = 40_000, random.Random(memory_blocks + disk_blocks)
    sizes = {"memory_bytes": memory_blocks * block_size, "disk_bytes": disk_blocks * block_size}
    cache = BlockCache(tmp_path, block_bytes=block_size, readahead_bytes=6 * block_size, **sizes)
    origin, faults = Origin(500_000), random.Random(0)

    def fail_at_times():
        if faults.random() < 0.1:
            raise ConnectionError

    origin.hook = fail_at_times
    for number in range(int(os.environ.get("TFIO_TEST_LIVES", 1000)) // 12):
        source = CachedSource(Entry("s3://b/k", 500_000, "v"), origin.open(cache, signature=str(number // 3)))
        with Reader(RawReader(source, 6 * block_size), None) as file:
            live(file, origin.data, rng, block_size)


@pytest.mark.parametrize("name", ["k", "k.parquet"])
@pytest.mark.parametrize("interface", ["open", "fsspec", "gfile"])
def test_any_history_through_each_interface(store, monkeypatch, interface, name):
    monkeypatch.setenv("TFIO_CACHE_BLOCK_SIZE", "64KiB")
    data, rng = content(500_000), random.Random(interface + name)
    url = store.put(f"b/{name}", data)
    openers = {"open": tfio.open, "fsspec": lambda url, _: fsspec.open(f"tfio::{url}"), "gfile": gfile.GFile}
    for _ in range(60):
        with openers[interface](url, "rb") as file:
            live(file, data, rng, 64 << 10)
    assert store.counts["bytes_sent"] <= len(data)
