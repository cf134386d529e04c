"""The file system: uploads, bulk copies, listings, Parquet columns, small reads and local paths."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from bench.harness import Bench, Result, call, generated, scratch, store_counts, timed, upload, wake_memory
from bench.suites.reads import MIB, SIZE, big_file

FILES = 2000
COLUMNS = ["c07", "c31"]
S3FS_OPTIONS: dict[str, dict[str, Any]] = {
    "s3fs": {},
    "s3fs, no read-ahead": {"default_cache_type": "none"},
    "s3fs, pool of 64": {"config_kwargs": {"max_pool_connections": 64}},
}


def connected(who: str) -> Any:
    """A contender's fsspec file system, with its imports done and its first request made."""
    if who == "tfio":
        import tfio

        fs = tfio.filesystem("s3")
    else:
        import s3fs

        fs = s3fs.S3FileSystem(**S3FS_OPTIONS[who])
    fs.cat_file("files/small")
    return fs


def upload_stream(who: str, chunk_bytes: int) -> float:
    fs = connected(who)
    chunk = os.urandom(MIB) * (chunk_bytes // MIB)

    def write() -> None:
        with fs.open("files/uploaded", "wb") as file:
            for _ in range(SIZE // chunk_bytes):
                file.write(chunk)

    wake_memory()
    seconds = timed(write)
    assert fs.size("files/uploaded") == SIZE
    fs.rm("files/uploaded")
    return SIZE / 1e6 / seconds


def download_tree(who: str) -> tuple[float, int]:
    """Seconds, and the requests that were not listings."""
    fs = connected(who)
    with scratch() as folder:
        if who == "tfio":
            from tfio.cli import app

            app(["cp", "s3://files/small", str(folder)], standalone_mode=False)  # The parser's own imports.

            def copy() -> None:
                app(["cp", "-r", "s3://files/tree/", str(folder)], standalone_mode=False)
        else:

            def copy() -> None:
                fs.get("files/tree/", str(folder), recursive=True)

        wake_memory()
        before = store_counts()
        seconds = timed(copy)
        counts = store_counts() - before
        assert sum(file.stat().st_size for file in folder.rglob("*.bin")) == FILES * 100_000
    return seconds, counts["requests"] - counts["LIST"]


def upload_tree(who: str, folder: Path) -> float:
    fs = connected(who)
    wake_memory()
    seconds = timed(lambda: fs.put(f"{folder}/", "files/up", recursive=True))
    fs.rm("files/up", recursive=True)
    return seconds


def find_all(who: str, count: int) -> float:
    fs = connected(who)
    began = time.perf_counter()
    assert len(fs.find("listed/keys")) == count
    return time.perf_counter() - began


def two_columns(who: str) -> tuple[float, int]:
    """Seconds, and the bytes downloaded."""
    import pyarrow.parquet as pq

    fs = connected(who)
    fs_path = "files/wide.parquet"
    pq.read_table("files/narrow.parquet", filesystem=fs)
    before = store_counts()
    seconds = timed(lambda: pq.read_table(fs_path, columns=COLUMNS, filesystem=fs))
    return seconds, (store_counts() - before)["bytes_sent"]


def cold_random(who: str, reads: int) -> tuple[float, float]:
    """Milliseconds a read, and the bytes downloaded as a share of the blocks touched."""
    offsets = [
        MIB * block + 4096 * (block % 256) for block in random.Random(0).sample(range(SIZE // MIB), reads)
    ]
    fs = connected(who)
    before = store_counts()
    with fs.open("files/big") as file:
        seconds = timed(lambda: [(file.seek(offset), file.read(4096)) for offset in offsets])
    return seconds / reads * 1e3, (store_counts() - before)["bytes_sent"] / (reads * MIB)


def lines(file: IO[bytes]) -> None:
    while file.readline():
        pass


def hundreds(file: IO[bytes]) -> None:
    while file.read(100):
        pass


def megabytes(file: IO[bytes]) -> None:
    while file.read(MIB):
        pass


def read_through(who: str, url: str, work: Callable[[IO[bytes]], None], repeats: int) -> float:
    """Milliseconds for the best of some passes, each with its own open."""
    import tfio

    open_file: Any = tfio.open if who == "tfio" else open
    if url.startswith("s3://"):
        connected("tfio")

    def once() -> None:
        with open_file(url, "rb") as file:
            work(file)

    return min(timed(once) for _ in range(repeats)) * 1e3


def small_files(who: str) -> float:
    """Milliseconds for each."""
    fs = connected(who)
    return timed(lambda: [fs.cat_file(f"files/tree/00/{20 * number:04}.bin") for number in range(10)]) * 100


def download_big(who: str) -> float:
    fs = connected(who)
    with scratch() as folder:
        wake_memory()
        return SIZE / 1e6 / timed(lambda: fs.get_file("files/big", f"{folder}/big"))


def make_inputs(folder: Path) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    for number in range(FILES):
        path = folder / "tree" / f"{number % 20:02}" / f"{number:04}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.bytes(100_000))
    table = pa.table({f"c{column:02}": rng.random(600_000) for column in range(50)})
    pq.write_table(table, folder / "wide.parquet", row_group_size=50_000)
    pq.write_table(table.slice(0, 10), folder / "narrow.parquet")
    text = b"".join(b"%d %s\n" % (number, b"word " * (number % 30)) for number in range(100_000))
    (folder / "lines.txt").write_bytes(text * 16)
    (folder / "small").write_bytes(bytes(1000))


def run(bench: Bench) -> None:
    inputs = generated("files", make_inputs)
    upload(bench.store, inputs, "files")
    upload(bench.store, big_file(), "files/big")
    _writes(bench, inputs)
    _reads(bench, inputs)


def _each(
    bench: Bench, names: list[str], work: Callable[..., float], *args: Any
) -> dict[str, Callable[[], float]]:
    return {name: lambda name=name: bench.cold(work, name, *args) for name in ["tfio", *names]}


def _with_count(
    bench: Bench, names: list[str], counts: list[float], work: Callable[..., tuple[float, float]], *args: Any
) -> dict[str, Callable[[], float]]:
    """Like `_each`, for work that also counts something; tfio's counts are collected."""

    def measure(name: str) -> float:
        figure, count = bench.cold(work, name, *args)
        if name == "tfio":
            counts.append(count)
        return figure

    return {name: lambda name=name: measure(name) for name in ["tfio", *names]}


def _limit(bench: Bench, work: str, unit: str, counts: list[float], bar: float) -> None:
    if counts:
        bench.record(Result(work, unit, {"tfio": counts}, better="lower", bar=bar))


def _writes(bench: Bench, inputs: Path) -> None:
    bench.compare(
        "Upload 512 MiB through open, 1 MiB writes", "MB/s", _each(bench, ["s3fs"], upload_stream, MIB), bar=2
    )
    peers, requests = ["s3fs", "s3fs, pool of 64"], []
    contenders = _with_count(bench, peers, requests, download_tree)
    bench.compare(
        "cp -r of 2,000 files of 100 KB, down",
        "s",
        contenders,
        better="lower",
        bar=1,
        note="tfio syncs each file to disk; s3fs does not",
    )
    _limit(bench, "cp -r of 2,000 files: requests besides the listing", "requests", requests, FILES)
    contenders = _each(bench, peers[1:], upload_tree, inputs / "tree")
    bench.compare("fsspec put of 2,000 files of 100 KB", "s", contenders, better="lower")
    bench.compare("fsspec get of 512 MiB", "MB/s", _each(bench, peers[1:], download_big))
    if bench.wants(work := "List 10,000 keys"):
        for number in range(10_000):
            bench.store.publish("listed", f"keys/{number:06}", [])
        bench.compare(work, "s", _each(bench, ["s3fs"], find_all, 10_000), better="lower")


def _reads(bench: Bench, inputs: Path) -> None:
    contenders = _with_count(bench, ["s3fs, no read-ahead"], [], two_columns)
    bench.compare("2 of 50 Parquet columns, cold", "s", contenders, better="lower", bar=1)

    def warm_bytes() -> float:
        with bench.new_cache() as env:
            return [call(two_columns, "tfio", env=env) for _ in range(2)][1][1]

    bench.compare(
        "2 of 50 Parquet columns, warm: downloaded", "bytes", {"tfio": warm_bytes}, better="lower", bar=0
    )

    contenders = _each(bench, ["s3fs"], small_files)
    bench.compare("Cold 100 KB files, one by one", "ms", contenders, better="lower")

    shares: list[float] = []
    bench.compare(
        "Cold random 4 KiB reads",
        "ms",
        _with_count(bench, ["s3fs"], shares, cold_random, 8),
        better="lower",
        bar=5,
    )
    _limit(bench, "Cold random 4 KiB reads: downloaded", "× the blocks touched", shares, 1)
    contenders = _with_count(bench, ["s3fs, no read-ahead"], [], cold_random, 20)
    bench.compare("Cold random 4 KiB reads, against exact ranges", "ms", contenders, better="lower")

    def against_plain(url: str, path: Path, work: Any, repeats: int, env: dict[str, str]) -> dict[str, Any]:
        return {
            "tfio": lambda: call(read_through, "tfio", url, work, repeats, env=env),
            "built-in open": lambda: call(read_through, "open", str(path), work, repeats),
        }

    text = inputs / "lines.txt"
    with bench.new_cache() as env:
        for name, work in (("readline", lines), ("100-byte reads", hundreds)):
            if bench.wants(row := f"Remote 130 MB, warm, new process: {name}"):
                call(read_through, "tfio", "s3://files/lines.txt", megabytes, 1, env=env)
                bench.compare(
                    row,
                    "ms",
                    against_plain("s3://files/lines.txt", text, work, 1, env),
                    better="lower",
                    bar=0.5,
                )
        for name, path, work, repeats, bar in (
            ("130 MB by readline", text, lines, 5, 1 / 1.1),
            ("130 MB in 1 MiB reads", text, megabytes, 20, 1 / 1.1),
            ("open and read 1 KB", inputs / "small", megabytes, 2000, 1 / 1.1),
        ):
            contenders = against_plain(str(path), path, work, repeats, env)
            bench.compare(f"Uncached local path: {name}", "ms", contenders, better="lower", bar=bar)
