"""Each job at its usual size and at ten times that, once. A cost for each unit should stay level."""

from __future__ import annotations

import gc
import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from unittest import mock

from bench.harness import Bench, Result, call, resident_mib, scratch, timed
from bench.interrupts import TFIO, interrupt

BLOCKS_PER_FILE = 1000
BLOCK_BYTES = 64
BLOCK_DISK_BYTES = 4096

Figures = Mapping[tuple[str, str], float]
"""By what was measured, and its unit."""


def peak() -> Figures:
    return {("peak memory", "MiB"): resident_mib("VmHWM")}


def held() -> Figures:
    gc.collect()
    return {
        ("descriptors", "count"): len(os.listdir("/dev/fd")),
        ("threads", "count"): threading.active_count(),
        ("memory", "MiB"): resident_mib("VmRSS"),
    }


def read_blocks(folder: str, limit_blocks: int, files: range, blocks: int = BLOCKS_PER_FILE) -> Figures:
    from tfio_cache import BlockCache

    def read() -> None:
        cache = BlockCache(folder, disk_bytes=limit_blocks * BLOCK_DISK_BYTES, block_bytes=BLOCK_BYTES)
        for number in files:
            with cache.open(f"file-{number}", "v1", blocks * BLOCK_BYTES, lambda _, n: bytes(n)) as file:
                assert file.read(0, file.size) == bytes(file.size)
        cache.finish()

    return {("each", "µs"): timed(read) / len(files) / blocks * 1e6, **peak()}


def full_cache(bench: Bench, blocks: int) -> Figures:
    """The folder is full, so each new block evicts one."""
    files = blocks // BLOCKS_PER_FILE
    with scratch() as folder:
        env = {"TFIO_CACHE_DIRECTORY": str(folder)}

        def read(numbers: range, *more: int) -> Figures:
            return call(read_blocks, str(folder), blocks, numbers, *more)

        def for_each_block(command: str) -> float:
            os.sync()
            how = {"env": os.environ | env, "stdout": subprocess.DEVNULL, "check": True}
            return timed(lambda: subprocess.run([*TFIO, "cache", *command.split()], **how)) / blocks * 1e6

        def interruptions(*commands: str) -> Iterator[float]:
            for command in commands:
                due = time.monotonic() + 0.8  # By then it has started, and is at work.
                if ending := interrupt(f"cache {command}", folder, lambda _: time.monotonic() > due, env):  # noqa: B023
                    assert ending.status in (130, -signal.SIGINT), ending
                    yield ending.seconds

        read(range(files + 10))
        os.sync()
        missing = read(range(-50, 0))
        figures = {
            ("a miss", "µs"): missing["each", "µs"],
            ("a hit", "µs"): read(range(files - 20, files))["each", "µs"],
            ("a new process's first miss", "ms"): read(range(-51, -50), 1)["each", "µs"] / 1000,
            ("a reader's peak memory", "MiB"): missing["peak memory", "MiB"],
        }
        figures |= {(f"`cache {c}`", "µs a block"): for_each_block(c) for c in ("ls", "verify")}
        figures["Ctrl-C in `ls`, `verify` or `flush`", "s"] = max(interruptions("ls", "verify", "flush -y"))
        (folder / "tfio-v1" / "ledger.sqlite").unlink()
        figures["rebuilding a lost ledger", "µs a block"] = for_each_block("stats")
        figures["`cache flush`", "µs a block"] = for_each_block("flush -y")
    return figures


def read_dataset(url: str, files: int) -> Figures:
    import tfio

    def epoch() -> float:
        began = time.perf_counter()
        assert sum(len(batch["data"]) for batch in data) == files
        return (time.perf_counter() - began) / files * 1e6

    data = tfio.Dataset(url, batch_size=100, shuffle=True)
    return {("a cold epoch", "µs a file"): epoch(), ("a warm epoch", "µs a file"): epoch(), **peak()}


def many_files(bench: Bench, files: int) -> Figures:
    store, folder = bench.store, f"photos-{files}"
    store.put("scale/photo", bytes(1000))
    for number in range(files):
        store.publish("scale", f"{folder}/{number % 10}/{number}.jpg", store.objects["scale", "photo"].parts)
    with mock.patch.object(store, "latency_seconds", 0.001):
        return bench.cold(read_dataset, f"s3://scale/{folder}", files)


def save_and_restore(url: str, tensors: int) -> Figures:
    import numpy as np

    import tfio

    run = tfio.CheckpointManager(url)
    run.save(0, {"warm-up": np.zeros(1)})
    state = {f"layers.{number}.weight": np.full(64, number, "f4") for number in range(tensors)}
    figures = {("saving", "µs a tensor"): timed(lambda: run.save(1, state)) / tensors * 1e6}
    return figures | {("restoring", "µs a tensor"): timed(run.restore) / tensors * 1e6, **peak()}


def many_tensors(bench: Bench, tensors: int) -> Figures:
    with scratch() as folder:  # On a store, round trips would hide the cost for each tensor.
        return bench.cold(save_and_restore, str(folder), tensors)


def read_scattered(url: str) -> Figures:
    import tfio

    def read() -> None:
        for offset in random.Random(0).sample(range(file.size - 4096), 50):
            file.seek(offset)
            assert file.read(4096) == bytes(4096)

    with tfio.open(url) as file:
        return {("a cold random read", "ms"): timed(read) / 50 * 1000, **peak()}


def sparse_object(bench: Bench, gib: int) -> Figures:
    with scratch() as folder:
        (path := folder / "sparse").touch()
        os.truncate(path, gib << 30)
        return bench.cold(read_scattered, bench.store.link(f"scale/sparse-{gib}", path))


def read_open_files(urls: list[str]) -> Figures:
    import tfio

    def read() -> None:
        files = [stack.enter_context(tfio.open(url)) for url in urls]
        for _ in range(4):
            assert all(file.read(100_000) == bytes(100_000) for file in files)

    tfio.open("s3://scale/open").close()
    with ExitStack() as stack:
        return {("opening and reading in turn", "ms a file"): timed(read) / len(urls) * 1000, **held()}


def open_files(bench: Bench, files: int) -> Figures:
    store = bench.store
    store.put("scale/open", bytes(1 << 20))
    for number in range(files):
        store.publish("scale", f"open-{number}", store.objects["scale", "open"].parts)
    with mock.patch.object(store, "latency_seconds", 0.001):
        return bench.cold(read_open_files, [f"s3://scale/open-{number}" for number in range(files)])


def run_epochs(url: str, epochs: int) -> Figures:
    import tfio

    data = tfio.Dataset(url, batch_size=50, shuffle=True)
    for epoch in range(epochs):
        assert len(list(islice(data, 3 if epoch % 2 else None))) == (3 if epoch % 2 else 8)
    list(data)
    return held()


def write_shards(folder: Path) -> None:
    import tfio

    for shard in range(4):
        with tfio.RecordWriter(folder / f"{shard}.tfrecord") as writer:
            for number in range(100):
                writer.write({"label": number, "image": os.urandom(10_000)})


def many_epochs(bench: Bench, epochs: int) -> Figures:
    with scratch() as folder, mock.patch.object(bench.store, "latency_seconds", 0.001):
        call(write_shards, folder)
        for shard in folder.iterdir():
            bench.store.link(f"scale/epochs/{shard.name}", shard)
        return bench.cold(run_epochs, "s3://scale/epochs", epochs)


JOBS: list[tuple[str, Callable[[Bench, int], Figures], int, str]] = [
    ("A full cache", full_cache, 100_000, "blocks"),
    ("A dataset of small files", many_files, 10_000, "files"),
    ("A checkpoint", many_tensors, 10_000, "tensors"),
    ("A sparse object", sparse_object, 5, "GiB"),
    ("Open files", open_files, 100, "files"),
    ("Epochs, every other one abandoned", many_epochs, 100, "epochs"),
]


def run(bench: Bench) -> None:
    for job, measure, usual, units in JOBS:
        if bench.wants(job):
            found = {f"{size:,} {units}": measure(bench, size) for size in (usual, 10 * usual)}
            for key in found[f"{usual:,} {units}"]:
                samples = {size: [figures[key]] for size, figures in reversed(found.items())}
                bench.record(Result(f"{job}: {key[0]}", key[1], samples, better="lower"))
