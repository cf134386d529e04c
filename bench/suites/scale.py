"""Costs at ten times the usual size. Each row should stay level."""

from __future__ import annotations

import os
import random

from bench.harness import Bench, Result, call, resident_mib, scratch, timed

BLOCKS = 1_000_000
BLOCKS_PER_FILE = 1000
BLOCK_BYTES = 64
DISK_BYTES = BLOCKS * 4096


def read_files(folder: str, numbers: range, blocks: int = BLOCKS_PER_FILE) -> tuple[float, float]:
    """Seconds, and the process's peak memory."""
    from tfio_cache import BlockCache

    def read() -> None:
        cache = BlockCache(folder, disk_bytes=DISK_BYTES, block_bytes=BLOCK_BYTES)
        for number in numbers:
            with cache.open(
                f"file-{number}", "v1", blocks * BLOCK_BYTES, lambda _, size: bytes(size)
            ) as file:
                file.read(0, file.size)

    return timed(read), resident_mib("VmHWM")


def read_scattered(url: str) -> float:
    import tfio

    with tfio.open(url) as file:
        for offset in random.Random(0).sample(range(file.size - 4096), 50):
            file.seek(offset)
            assert file.read(4096) == bytes(4096)
    return resident_mib("VmHWM")


def many_blocks(bench: Bench) -> None:
    """Runs once, however many rounds are asked for: it makes a million files."""
    files = BLOCKS // BLOCKS_PER_FILE
    found: dict[str, tuple[float, float, float]] = {}
    with scratch() as folder:
        for name, start, stop in [
            ("100,000 blocks", 0, files // 10),
            ("1,000,000 blocks, full", files // 10, files),
        ]:
            call(read_files, str(folder), range(start, stop))
            seconds, memory = call(read_files, str(folder), range(-stop, 10 - stop))
            first, _ = call(read_files, str(folder), range(10 * stop, 10 * stop + 1), 1)
            found = {name: (seconds / (10 * BLOCKS_PER_FILE) * 1e6, first * 1e3, memory), **found}
    rows = [
        ("Caching one more block", "µs"),
        ("A new process's first read, a miss", "ms"),
        ("Peak memory", "MiB"),
    ]
    for column, (work, unit) in enumerate(rows):
        samples = {name: [figures[column]] for name, figures in found.items()}
        bench.record(Result(f"Cache of many blocks: {work.lower()}", unit, samples, better="lower"))


def run(bench: Bench) -> None:
    with scratch() as folder:
        urls = {}
        for gib in (50, 5):
            (path := folder / str(gib)).touch()
            os.truncate(path, gib << 30)
            urls[f"{gib} GiB"] = bench.store.link(f"scale/{gib}", path)
        contenders = {name: lambda url=url: bench.cold(read_scattered, url) for name, url in urls.items()}
        bench.compare("Peak memory, 50 random reads of a sparse object", "MiB", contenders, better="lower")
    if bench.wants("Cache of many blocks"):
        many_blocks(bench)
