import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import tfio
from tests.data import shards
from tests.data.shards import dataset, flat, saved
from tfio.data import cursor


def held():
    """Descriptors, the pipeline's threads, all of tfio's threads, live objects, and the bytes of buffers."""
    for thread in threading.enumerate():
        if thread.name == "tfio-data":
            thread.join(5)
    gc.collect()
    names = [thread.name for thread in threading.enumerate()]
    return {
        "descriptors": len(os.listdir("/dev/fd")),
        "data threads": names.count("tfio-data"),
        "threads": sum(name.startswith("tfio") for name in names),
        "objects": sys.getallocatedblocks(),
        "bytes": pa.total_allocated_bytes(),
    }


@contextmanager
def nothing_grows(connections=0):
    """The allowance is below one object for each round, so that the least leak shows.

    Sockets, at both ends, and threads come on demand, so a few connections' worth may still be added.
    """
    before = held()
    yield
    after = held()
    assert after["descriptors"] <= before["descriptors"] + 2 * connections
    assert after["data threads"] == 0
    assert after["threads"] <= before["threads"] + connections
    assert after["objects"] < before["objects"] + 900
    assert after["bytes"] <= before["bytes"]


@pytest.mark.parametrize(("place", "shuffle"), [("local", False), ("store", True)])
def test_nothing_grows_over_1000_epochs_with_abandoned_iterators(
    store, tmp_path, monkeypatch, place, shuffle
):
    monkeypatch.setattr(cursor, "_SMALL_BYTES", 0)  # So that the decoding threads take part.
    folder = shards.write(tmp_path, [8, 8], "tfrecord", padding=1000)
    config = {"cache": {"block_size": "4KiB", "memory_size": 0}, "fetch": {"connections": 2}}
    config["cache"]["disk_size"] = "20KiB"  # Most of the data, so that there are hits, misses and evictions.
    url = folder if place == "local" else shards.upload(store, folder)
    options = {"batch_size": 4, "shuffle": shuffle, "shuffle_buffer": 100, "config": config}
    data = tfio.Dataset(url, features=shards.FEATURES, **options)
    store.log = None

    def epochs(count):
        for epoch in range(count):
            assert len(list(islice(data, epoch % 6))) == min(epoch % 6, 4)
        tfio.get_cache(config).finish()

    epochs(60)
    store.counts.clear()
    with nothing_grows(connections=0 if place == "local" else 2):
        epochs(1000)
    stats = tfio.get_cache(config).stats()
    assert (store.counts["GET"] > 100 and stats.disk_hits > 100) == (place == "store")
    assert tfio.get_cache(config).scheduler.used_bytes == 0


def test_abandoning_a_pass_gives_back_its_read_ahead(store, tmp_path):
    url = shards.upload(store, shards.write(tmp_path, [20] * 30, "tar", padding=20_000))
    data = tfio.Dataset(
        url, shuffle=True, shuffle_buffer="1MiB", config={"cache": {"disk_size": 0, "memory_size": 0}}
    )
    data = data.map(dict, threads=2)
    for _ in range(5):
        next(iter(data))
    assert held()["data threads"] == 0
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
    with nothing_grows(connections=2):
        read(order[20:])
    cache = tfio.get_cache(config)
    assert cache.scheduler.used_bytes <= 50 * 10_000
    assert all(file.closed for file in cache._files)


def test_100000_files_take_a_listing_and_only_the_reads_that_are_needed(store):
    store.put("b/content", b"x")
    parts = store.objects["b", "content"].parts
    for number in range(100_000):
        store.publish("b", f"photos/{number % 10}/{number}.jpg", parts)
    options = {"batch_size": 100, "shuffle": True, "rank": 3, "world_size": 200}
    data = tfio.Dataset("s3://b/photos", **options, config={"cache": {"stat_max_age": "1h"}})
    paths = [path for batch in islice(data, 2) for path in batch["path"]]
    state = saved(data)
    assert len(str(state)) < 500
    data.load_state_dict(state)
    paths += [path for batch in data for path in batch["path"]]
    assert len(data.shards) == 100_000
    assert len(set(paths)) == len(paths) == 500
    assert {request.key for request in store.log if request.method == "GET"} == {f"photos/{p}" for p in paths}
    assert store.counts["LIST"] <= 110
    assert store.counts["HEAD"] <= 2


@pytest.mark.parametrize("cached", ["a", "z"])
def test_only_the_files_that_rules_send_through_the_cache_count_against_it(store, cached):
    """Whether they are listed first or last."""
    for name in "az":
        for shard in range(8):
            store.put(f"b/{name}/{shard}.bin", bytes([shard]) * (1 << 20))

    def reading(disk_size):
        rule = {"prefix": f"s3://b/{'az'.replace(cached, '')}/", "cache": False}
        config = {"cache": {"disk_size": disk_size}, "rule": [rule]}
        return (
            tfio.Dataset("s3://b/*/*.bin", format=tfio.Tokens("uint16", 64), config=config)
            ._next_pass()
            .reading
        )

    assert reading("4MiB").scan is not None
    assert reading("12MiB").scan is None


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
