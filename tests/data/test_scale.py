import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest

import tfio
from tests.data import shards
from tests.data.shards import dataset, flat, saved
from tfio.data import cursor
from tfio.data import dataset as dataset_module
from tfio.fs.entry import Entry
from tfio.fs.source import BytesSource
from tfio.fs.storage import Storage


def held():
    """Descriptors, the pipeline's threads, and live objects."""
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "tfio-data":
            thread.join(5)
    threads = sum(thread.name == "tfio-data" for thread in threading.enumerate())
    return len(os.listdir("/dev/fd")), threads, sys.getallocatedblocks()


@contextmanager
def nothing_grows(descriptors=0):
    """The allowance is below one object for each round, so that the least leak shows."""
    before = held()
    yield
    after = held()
    assert after[0] <= before[0] + descriptors
    assert after[1] == 0
    assert after[2] < before[2] + 900


@pytest.mark.parametrize("shuffle", [False, True])
def test_nothing_grows_over_1000_epochs_with_abandoned_iterators(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(cursor, "_SMALL_BYTES", 0)  # So that the decoding threads take part.
    data = dataset(
        shards.write(tmp_path, [8, 8], "tfrecord"), batch_size=4, shuffle=shuffle, shuffle_buffer=100
    )
    for _ in range(30):
        list(data)
    with nothing_grows():
        for epoch in range(1000):
            assert len(list(islice(data, epoch % 6))) == min(epoch % 6, 4)


def test_abandoning_a_pass_gives_back_its_read_ahead(store, tmp_path):
    url = shards.upload(store, shards.write(tmp_path, [20] * 30, "tar", padding=20_000))
    data = tfio.Dataset(
        url, shuffle=True, shuffle_buffer="1MiB", config={"cache": {"disk_size": 0, "memory_size": 0}}
    )
    data = data.map(dict, threads=2)
    for _ in range(5):
        next(iter(data))
    assert held()[1] == 0
    cache = tfio.get_cache({"cache": {"disk_size": 0, "memory_size": 0}})
    assert all(file.closed for file in cache._files)


def test_random_access_to_2000_small_objects_keeps_nothing(store):
    for number in range(2000):
        store.put(f"b/photos/{number % 2}/{number:04d}.jpg", number.to_bytes(2) * 5000)
    config = {"cache": {"memory_size": "1MiB"}, "fetch": {"connections": 4}}
    samples = tfio.Dataset("s3://b/photos", config=config).indexed()
    order = np.random.default_rng(0).permutation(2000).reshape(-1, 50).tolist()

    def read(groups):
        for sample in (sample for group in groups for sample in samples.__getitems__(group)):
            assert sample["data"] == int(sample["path"][2:6]).to_bytes(2) * 5000
        tfio.get_cache(config).finish()
        store.log.clear()

    read(order[:20])
    with nothing_grows(descriptors=4):
        read(order[20:])
    cache = tfio.get_cache(config)
    assert cache.scheduler.used_bytes <= 50 * 10_000
    assert all(file.closed for file in cache._files)


def test_100000_files_are_planned_without_opening_them_and_the_state_stays_small(monkeypatch):
    entries = [Entry(f"memory://photos/{number % 10}/{number}.jpg", 1, "v") for number in range(100_000)]
    monkeypatch.setattr(dataset_module, "find_shards", lambda *_: entries)
    opened = []

    def source(self, entry, **_):
        opened.append(entry)
        return BytesSource(entry, b"x")

    monkeypatch.setattr(Storage, "source", source)
    data, later = (
        tfio.Dataset("memory://photos", batch_size=100, shuffle=True, rank=3, world_size=8) for _ in range(2)
    )
    paths = [path for batch in islice(data, 100) for path in batch["path"]]
    assert len(opened) < 11_000
    assert len(str(saved(data))) < 500
    later.load_state_dict(saved(data))
    paths += [path for batch in later for path in batch["path"]]
    assert len(set(paths)) == len(paths) == 12_500
    assert len(opened) < 13_500


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_twice_the_caches_size_keeps_what_fits(store, tmp_path, shuffle):
    for shard in range(32):
        store.put(f"b/tokens/{shard}.bin", bytes([shard]) * (1 << 20))
    config = {"cache": {"disk_size": "16MiB", "memory_size": 0, "block_size": "256KiB"}}
    options = {"format": tfio.Tokens("uint16", 4096), "batch_size": 64, "shuffle": shuffle, "config": config}
    data = tfio.Dataset("s3://b/tokens", **options)
    list(data)
    store.counts.clear()
    for _ in range(3):
        assert len(list(data)) == 64
    assert store.counts["bytes_sent"] <= 0.58 * 3 * (32 << 20)


def test_a_pass_that_began_before_a_fork_says_so_in_the_child(tmp_path):
    data = dataset(shards.write(tmp_path, [3] * 300))
    samples = iter(data)
    next(samples)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(RuntimeError, match="before a fork"):
                list(samples)
            status = flat(data) != list(range(900))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert flat(samples) == list(range(1, 900))


@pytest.mark.parametrize("ending", ["exit", "interrupt"])
def test_the_interpreter_ends_while_the_store_stalls(store, tmp_path, ending):
    url = shards.upload(store, shards.write(tmp_path, [3000] * 4, "parquet", padding=200))
    over = threading.Event()
    store.fault = lambda request: over.wait(60) and None if request.key.endswith("3.parquet") else None
    program = f"import tfio; samples = iter(tfio.Dataset({url!r})); next(samples); print(flush=True)"
    program += "; list(samples)" * (ending == "interrupt")
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline()
            if ending == "interrupt":
                child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=10)[1]
        finally:
            over.set()
            child.kill()
    assert (child.returncode, errors[-18:]) == (
        (0, b"") if ending == "exit" else (-signal.SIGINT, b"KeyboardInterrupt\n")
    )


def test_time_spent_waiting_for_data_is_counted(tmp_path):
    list(dataset(shards.write(tmp_path, [3])))
    assert tfio.get_cache().stats().data_wait_seconds > 0
