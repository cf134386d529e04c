"""How well `tfio tune` predicts and advises, and what watching the cache costs."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import Bench, Result, call, generated, scratch, timed, upload, wake_memory
from bench.store import Store
from bench.suites.reads import SIZE, big_file

MIB = 1 << 20
BLOCKS = 100_000


def shuffled_epochs(url: str, config: Any) -> None:
    import tfio

    features = {"image": tfio.FixedLen([], "bytes")}
    dataset = tfio.Dataset(url, features=features, batch_size=32, shuffle=True, seed=0, config=config)
    for _ in range(5):
        for _ in dataset:
            pass


def skewed_reads(url: str, config: Any) -> None:
    """Rows of a table whose popularity follows Zipf's law, the popular ones scattered over the file."""
    import tfio

    rng = random.Random(0)
    with tfio.open(url, config=config) as file:
        rows = rng.sample(range(file.seek(0, os.SEEK_END) // 4096), 4000)
        for row in rng.choices(rows, [1 / rank for rank in range(1, 4001)], k=800):
            file.seek(4096 * row)
            file.read(4096)


def parquet_columns(url: str, config: Any) -> None:
    import tfio

    for columns in (["c3", "c30"], ["c3", "c17"], ["c3", "c30"]):
        for _ in tfio.Dataset(url, columns=columns, batch_size=8192, config=config):
            pass


def make_records(folder: Path) -> None:
    import tfio

    for shard in range(32):
        with tfio.RecordWriter(folder / f"{shard:02}.tfrecord") as writer:
            for _ in range(75):
                writer.write({"image": os.urandom(110_000)})


def make_table(folder: Path) -> None:
    (folder / "table").write_bytes(os.urandom(128 * MIB))


def make_parquet(folder: Path) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({f"c{n}": np.random.default_rng(n).random(160_000) for n in range(50)})
    for shard in range(8):
        pq.write_table(table, folder / f"{shard}.parquet", row_group_size=10_000, use_dictionary=False)


class Workload(NamedTuple):
    name: str
    job: Callable[[str, Any], None]
    make: Callable[[Path], None]
    file: str = ""
    limit_bytes: int | None = None
    """The limit stored with the folder, as a small disk would set it; otherwise the default."""


WORKLOADS = [
    Workload("shuffled epochs, twice the cache", shuffled_epochs, make_records, limit_bytes=128 * MIB),
    Workload("skewed random reads", skewed_reads, make_table, "/table"),
    Workload("2 of 50 Parquet columns", parquet_columns, make_parquet),
]


def hit_rate(number: int, url: str, settings: dict[str, Any]) -> float:
    import tfio

    WORKLOADS[number].job(url, settings)
    return tfio.get_cache(settings).stats().hit_rate


def job_seconds(number: int, url: str, settings: dict[str, Any], local_file: str) -> float:
    """The libraries and kernels are loaded, and the store connected, beforehand."""
    import tfio

    WORKLOADS[number].job(local_file, None)
    tfio.open("s3://tuning/small", config=settings).read()
    wake_memory(768 * MIB)
    return timed(lambda: WORKLOADS[number].job(url, settings))


def store_limit(directory: str, limit_bytes: int | None) -> None:
    from tfio_cache import BlockCache

    disk = BlockCache(directory, disk_bytes=limit_bytes).disk
    disk.command(disk.limit)


def tfio_command(env: dict[str, str], *arguments: object) -> bytes:
    command = [sys.executable, "-m", "tfio", *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **env}, check=True, capture_output=True).stdout


@contextmanager
def unshaped(store: Store) -> Iterator[None]:
    """Takes the delays away, for runs that are counted and not timed."""
    shape = (store.latency_seconds, store.bytes_per_second)
    store.latency_seconds, store.bytes_per_second = 0, None
    try:
        yield
    finally:
        store.latency_seconds, store.bytes_per_second = shape


def tuning(bench: Bench, number: int) -> None:
    workload = WORKLOADS[number]
    accuracy, speed = (
        f"{row}: {workload.name}" for row in ("Error of the predicted hit rate", "Tuned settings")
    )
    if not bench.wants(accuracy) and not bench.wants(speed):
        return
    folder = generated(f"tuning-{workload.job.__name__}", workload.make)
    url = upload(bench.store, folder, f"tuning/{number}") + workload.file

    @contextmanager
    def new_cache() -> Iterator[dict[str, str]]:
        with bench.new_cache() as env:
            store_limit(env["TFIO_CACHE_DIRECTORY"], workload.limit_bytes)
            yield env

    def error(forecast: dict[str, Any]) -> float:
        cache = {name: forecast[name] for name in ("block_size", "disk_size")}
        with new_cache() as env:
            return abs(
                call(hit_rate, number, url, {"cache": cache}, env=env | little_memory) - forecast["hit_rate"]
            )

    def seconds(settings: dict[str, Any]) -> float:
        with new_cache() as env:
            return call(job_seconds, number, url, settings, str(min(folder.iterdir())), env=env)

    # Otherwise memory would hold these small inputs, and leave the disk's policy untested.
    little_memory = {"TFIO_CACHE_MEMORY_SIZE": "16MiB"}
    with new_cache() as env, scratch() as place:
        with unshaped(bench.store):
            real = call(
                hit_rate, number, url, {}, env=env | little_memory | {"TFIO_TRACE": str(place / "trace")}
            )
        advice = json.loads(tfio_command(env, "tune", "--trace", place / "trace", "--json"))

    if bench.wants(accuracy):
        errors = [abs(real - advice["current"]["hit_rate"])]
        for block_size in (256 << 10, 4 * MIB):
            # The size that is furthest from the easy cases, of keeping none or all of the data.
            options = [f for f in advice["forecasts"] if f["block_size"] == block_size]
            middle = (options[0]["hit_rate"] + options[-1]["hit_rate"]) / 2
            with unshaped(bench.store):
                errors.append(error(min(options, key=lambda f: abs(f["hit_rate"] - middle))))
        note = f"(the worst of {', '.join(f'{100 * e:.1f}' for e in errors)})"
        bench.record(Result(accuracy, "points", {"tfio": [100 * max(errors)]}, "lower", 3, note))

    contenders = {"tuned": lambda: seconds(advice["settings"]), "defaults": lambda: seconds({})}
    changes = ", ".join(f"{change['name']} = {change['value']}" for change in advice["changes"])
    bar = 1.5 if workload.job is skewed_reads else 1.0
    bench.compare(speed, "s", contenders, better="lower", bar=bar, note=f"({changes or 'no change'})")


def recompiled(*, counting: bool) -> type:
    """`CachedFile` compiled again, with or without each statement that adds to a counter."""
    from tfio_cache import file

    class Remover(ast.NodeTransformer):
        found = 0

        def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
            counts = "counters." in ast.unparse(node.target)
            self.found += counts
            return ast.copy_location(ast.Pass(), node) if counts and not counting else node

    remover, namespace = Remover(), {"__name__": file.__name__}
    exec(compile(remover.visit(ast.parse(inspect.getsource(file))), file.__file__, "exec"), namespace)
    assert remover.found >= 4
    return namespace["CachedFile"]


def watching_cost(what: str, url: str, read_bytes: int) -> float:
    """The share of warm throughput lost, in per cent, as the median over many short, alternating turns."""
    import tfio
    from tfio_cache import cache, trace

    buffer = bytearray(read_bytes)
    rng = random.Random(0)

    def turn(file: Any) -> float:
        start = rng.randrange(SIZE // MIB - 128) * MIB
        pages = [4096 * page for page in rng.choices(range(SIZE // 4096), k=2000)]
        began = time.perf_counter()
        for offset in pages if read_bytes == 4096 else range(start, start + 128 * MIB, MIB):
            file.seek(offset)
            file.readinto(buffer)
        # What was recorded is written out within the turn, not at its rival's expense.
        if type(file.raw.source.file) is trace.TracedFile:
            file.raw.source.file._recorder.finish()
        return time.perf_counter() - began

    def seconds(watched: bool) -> float:
        # Where code and buffers lie in memory moves the time by more than is measured, so all is made anew.
        traced = trace.TracedFile if watched else trace.CachedFile
        kind = recompiled(counting=watched) if what == "Metrics" else traced
        cache.file_class = lambda: kind
        with tfio.open(url) as file:
            return min(turn(file) for _ in range(3))

    ratios = []
    deadline = time.monotonic() + 2.5
    while time.monotonic() < deadline:
        times = {watched: seconds(watched) for watched in rng.sample((True, False), 2)}
        ratios.append(times[False] / times[True])
    return 100 * (1 - statistics.median(ratios))


def watching(bench: Bench) -> None:
    url = upload(bench.store, big_file(), "tuning/big")
    with bench.new_cache() as env, scratch() as place:
        warm = functools.cache(lambda: tfio_command(env, "cache", "warm", url))

        def cost(what: str, read_bytes: int) -> float:
            warm()
            # Without a memory tier both sides read the same blocks from the same place.
            more = {"TFIO_TRACE": str(place / "trace"), "TFIO_CACHE_MEMORY_SIZE": "0"}
            return call(watching_cost, what, url, read_bytes, env=env | more)

        for what, bar in (("Metrics", 3), ("Tracing", 10)):
            for reads, size in (("random 4 KiB reads", 4096), ("1 MiB reads in order", MIB)):
                contenders = {"tfio": functools.partial(cost, what, size)}
                bench.compare(
                    f"{what}: warm throughput lost, {reads}", "%", contenders, better="lower", bar=bar
                )


def fill(folder: Path) -> None:
    from tfio_cache import BlockCache

    cache = BlockCache(folder, disk_bytes=4 << 30, block_bytes=64, memory_bytes=0)
    for number in range(BLOCKS // 100):
        file = cache.open(f"s3://bucket/shard-{number:05}", "etag", 6400, lambda _, size: bytes(size))
        file.read(0, 6400)
        file.close(wait=False)
        if number % 20 == 19:
            cache.finish()
    assert cache.stats().disk_blocks == BLOCKS


def commands(bench: Bench) -> None:
    def seconds(*arguments: str) -> float:
        env = {"TFIO_CACHE_DIRECTORY": str(generated("tuning-blocks", fill))}
        return timed(lambda: tfio_command(env, *arguments))

    for line, bar in (("--help", 0.4), ("cache stats", 0.4), ("cache ls", None)):
        contenders = {"tfio": functools.partial(seconds, *line.split())}
        bench.compare(
            f"`tfio {line}`, whole process, 100,000 blocks", "s", contenders, better="lower", bar=bar
        )


def make_long_trace(folder: Path) -> None:
    """A million reads of 4 KiB, skewed over 64 GiB. They are recorded as reads are, but not made."""
    from tfio_cache import trace

    rng = random.Random(0)
    recorder = trace.Recorder(str(folder / "trace"))
    recorder.opens += [
        trace.Opened(n, f"s3://b/{n}", "", "v", 1 << 30, 256 * MIB, None, None) for n in range(64)
    ]
    for number in range(1_000_000):
        page, handle = divmod(int(2 ** (24 * rng.random())) * 2654435761 % (1 << 24), 64)
        recorder.events += (number, trace.KINDS * handle + trace.READ, 4096 * page, 4096)
    recorder.finish()


def long_jobs(bench: Bench) -> None:
    def whole(*arguments: object) -> float:
        with bench.new_cache() as env:
            wake_memory()
            return timed(lambda: tfio_command(env, *arguments))

    def tune() -> float:
        return whole(
            "tune", "--probe-budget=0", "--trace", generated("tuning-trace", make_long_trace) / "trace"
        )

    def warm() -> float:
        return whole("cache", "warm", upload(bench.store, big_file(), "tuning/big"))

    bench.compare(
        "`tfio tune`, whole process, a trace of a million reads", "s", {"tfio": tune}, better="lower"
    )
    bench.compare("`tfio cache warm`, whole process, 512 MiB", "s", {"tfio": warm}, better="lower")


def run(bench: Bench) -> None:
    bench.store.put("tuning/small", b"small")
    for number in range(len(WORKLOADS)):
        tuning(bench, number)
    watching(bench)
    commands(bench)
    long_jobs(bench)
