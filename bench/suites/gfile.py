"""`tfio.gfile` beside `tf.io.gfile` on local files, and HTTP reads beside fsspec."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from bench.harness import Bench, Result, call, generated, scratch, timed, upload, wake_memory
from bench.suites.reads import SIZE, big_file, drain

LINES = 500_000
FOLDERS, FILES = 20, 250
RANDOM_READS = 30


def small_files() -> Path:
    def make(folder: Path) -> None:
        (folder / "lines.txt").write_text("".join(f"line {number} {'x' * 60}\n" for number in range(LINES)))
        for number in range(FOLDERS * FILES):
            path = folder / "tree" / f"d{number // FILES}" / f"f{number}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bytes(1000))

    return generated("gfile", make)


def local_work(who: str, inputs: Path, big: Path, out: Path) -> dict[str, float]:
    """Milliseconds for each job. One process does them all, since TensorFlow is slow to import."""
    if who == "tfio":
        from tfio import gfile
    else:
        from tensorflow.io import gfile
    paths = [str(path) for path in sorted(inputs.glob("tree/*/*"))]

    def read_big() -> None:
        with gfile.GFile(str(big), "rb") as file:
            while file.read(1 << 20):
                pass

    def read_small() -> None:
        for path in paths:
            with gfile.GFile(path, "rb") as file:
                file.read()

    def write_lines(name: str, count: int, flush: bool) -> None:
        with gfile.GFile(f"{out}/{name}", "w") as file:
            for _ in range(count):
                file.write("step 1000 loss 0.123456\n")
                if flush:
                    file.flush()

    def write_small() -> None:
        for number in range(200):
            write_lines(str(number), 1, False)

    jobs: dict[str, Callable[[], Any]] = {
        "512 MiB in 1 MiB reads": read_big,
        "500,000 lines of text": lambda: sum(1 for _ in gfile.GFile(f"{inputs}/lines.txt")),
        "read 5,000 files of 1 KB": read_small,
        "exists and stat of 5,000 files": lambda: [gfile.exists(p) and gfile.stat(p) for p in paths],
        "walk and glob 5,000 files": lambda: [
            *gfile.walk(f"{inputs}/tree"),
            gfile.glob(f"{inputs}/tree/*/*.json"),
        ],
        "write 500,000 lines": lambda: write_lines("lines", LINES, False),
        "write and flush 20,000 lines": lambda: write_lines("log", 20_000, True),
        "write 200 small files (only tfio syncs them)": write_small,
    }
    write_lines("first", 1, True)
    for path in [*paths, inputs / "lines.txt"]:  # Or the first contender would fill the page cache.
        Path(path).read_bytes()
    read_big()
    wake_memory()
    return {work: timed(job) * 1e3 for work, job in jobs.items()}


def http_opener(who: str, url: str) -> Callable[[], IO[bytes]]:
    """Imports a contender and connects it, so that only reading is timed."""
    small = url.rpartition("/")[0] + "/small"
    if who == "tfio":
        import tfio

        tfio.open(small).read()
        return lambda: tfio.open(url)
    import fsspec

    if who == "fsspec simplecache":
        folder = os.environ["TFIO_CACHE_DIRECTORY"]
        fs, how = fsspec.filesystem("simplecache", target_protocol="http", cache_storage=folder), {}
    else:
        fs, how = fsspec.filesystem("http"), {"cache_type": who.partition("=")[2]}
    fs.cat_file(small)
    return lambda: fs.open(url, **how)


def http_in_order(who: str, url: str) -> float:
    open_file = http_opener(who, url)
    wake_memory()
    return SIZE / 1e6 / timed(lambda: drain(open_file()))


def http_at_random(who: str, url: str) -> float:
    def read_all() -> None:
        for offset in random.Random(0).sample(range(SIZE - 4096), RANDOM_READS):
            file.seek(offset)
            file.read(4096)

    with http_opener(who, url)() as file:
        return timed(read_all) / RANDOM_READS * 1e3


def run(bench: Bench) -> None:
    big = big_file()
    if bench.wants("gfile, local"):
        inputs, rounds = small_files(), {"tfio": [], "tf.io.gfile": []}
        for _ in range(bench.rounds):
            for who, results in rounds.items():
                with scratch() as out:
                    results.append(call(local_work, who, inputs, big, out))
        for work in rounds["tfio"][0]:
            samples = {who: [result[work] for result in results] for who, results in rounds.items()}
            bench.record(Result(f"gfile, local: {work}", "ms", samples, better="lower"))

    bench.store.put("web/small", b"small")
    url = upload(bench.store, big, "web/big").replace("s3://", bench.store.endpoint + "/")
    # A web server's file is cached only once it is 2 s old.
    bench.store.objects["web", "big"] = bench.store.objects["web", "big"]._replace(mtime=1e9)

    def cold(work: Callable[[str, str], float], *peers: str) -> dict[str, Callable[[], float]]:
        return {who: lambda who=who: bench.cold(work, who, url) for who in ("tfio", *peers)}

    peers = ("fsspec simplecache", "fsspec cache_type=adaptive")
    bench.compare("HTTP 512 MiB, cold, in order", "MB/s", cold(http_in_order, *peers))
    peers = ("fsspec cache_type=bytes", "fsspec cache_type=none")
    bench.compare("HTTP cold random 4 KiB reads", "ms", cold(http_at_random, *peers), better="lower")
