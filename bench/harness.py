"""Runs contenders in turn, each time in a new process, and compares their medians.

A suite is a module `bench/suites/NAME.py` with `def run(bench: Bench) -> None`.
"""

from __future__ import annotations

import importlib
import json
import mmap
import os
import pickle
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bench.store import Store

ROOT = Path(__file__).parent.parent
WORK = ROOT / "bench" / ".work"
"""Generated inputs and the peers' environments, kept between runs."""

QUIET_CLOUD = {
    "AWS_ACCESS_KEY_ID": "tfio-test",
    "AWS_SECRET_ACCESS_KEY": "tfio-test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "FETCH_RAW_TOKEN_EXPIRY": "false",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


@dataclass
class Result:
    """One row of the table."""

    work: str
    unit: str
    samples: dict[str, list[float]]
    """By contender; tfio, or the variant under test, comes first."""
    better: Literal["higher", "lower"] = "higher"
    bar: float | None = None
    """The least advantage wanted over the best peer; without peers, the limit on the figure itself."""
    note: str = ""

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self.samples.items()}

    @property
    def advantage(self) -> float | None:
        """How many times better than the best peer."""
        ours, *peers = self.medians.values()
        if not peers:
            return None
        return ours / max(peers) if self.better == "higher" else min(peers) / ours

    @property
    def met(self) -> bool | None:
        if self.bar is None:
            return None
        if self.advantage is not None:
            return self.advantage >= self.bar
        ours = next(iter(self.medians.values()))
        return ours >= self.bar if self.better == "higher" else ours <= self.bar

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in self.medians.items())
        ratio = f" = {self.advantage:.2f}x" if self.advantage is not None else ""
        verdict = "" if self.bar is None else f" (bar {self.bar:g}: {'met' if self.met else 'MISSED'})"
        return f"{self.work} [{self.unit}]: {figures}{ratio}{verdict} {self.note}".rstrip()


@dataclass
class Bench:
    store: Store
    """Shaped: 20 ms to first byte, 100 MB/s per connection. Child processes find it by `AWS_ENDPOINT_URL`."""
    rounds: int = 3
    only: str = ""
    results: list[Result] = field(default_factory=list)

    def wants(self, work: str) -> bool:
        return re.search(self.only, work, re.IGNORECASE) is not None

    def compare(
        self, work: str, unit: str, contenders: Mapping[str, Callable[[], float]], **how: Any
    ) -> None:
        """Interleaves the contenders, each of which returns one figure. `how` goes to `Result`."""
        if self.wants(work):
            samples: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(self.rounds):
                for name, measure in contenders.items():
                    samples[name].append(measure())
            self.record(Result(work, unit, samples, **how))

    def record(self, result: Result) -> None:
        self.results.append(result)
        print(result, flush=True)

    @contextmanager
    def new_cache(self) -> Iterator[dict[str, str]]:
        """The environment for processes that share one cache folder, empty at first."""
        with scratch() as folder:
            yield {"TFIO_CACHE_DIRECTORY": str(folder)}

    def cold(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """`call` with an empty cache."""
        with self.new_cache() as env:
            return call(function, *args, env=env, **keywords)


@contextmanager
def scratch() -> Iterator[Path]:
    WORK.mkdir(exist_ok=True)
    folder = tempfile.mkdtemp(prefix="scratch-", dir=WORK)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def generated(name: str, make: Callable[[Path], object]) -> Path:
    """A folder of inputs, which `make` fills the first time."""
    folder = WORK / "data" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch() as unfinished:
            make(unfinished)
            unfinished.rename(folder)
    return folder


def upload(store: Store, path: Path, target: str) -> str:
    """Puts a file, or a folder's files, into the store at `bucket/key`, and returns the URL."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            store.link(f"{target}/{file.relative_to(path)}" if path.is_dir() else target, file)
    return f"s3://{target}"


def store_counts() -> Counter[str]:
    """The store's counts, from any process."""
    with urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL"] + "/-/counts") as reply:
        return Counter(json.load(reply))


def start(
    function: Callable[..., Any],
    *args: Any,
    env: Mapping[str, str] | None = None,
    python: str | Path = sys.executable,
) -> Callable[[], Any]:
    """Starts a module-level function in a new process, and returns a function that waits for its result."""
    answer = tempfile.TemporaryFile()  # noqa: SIM115
    command = [
        str(python),
        "-m",
        "bench.harness",
        function.__module__,
        function.__name__,
        str(answer.fileno()),
    ]
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        pass_fds=[answer.fileno()],
    )
    with process.stdin as pipe:
        pickle.dump(args, pipe)

    def result() -> Any:
        with answer:
            if process.wait():
                raise RuntimeError(f"{function.__name__} failed with status {process.returncode}")
            answer.seek(0)
            return pickle.load(answer)

    return result


def call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Runs a module-level function in a new process. It does its imports, then times its own work."""
    return start(function, *args, **keywords)()


def wake_memory(size_bytes: int = 1280 << 20) -> None:
    """Touches and frees memory, for a contender that is about to need some.

    A virtual machine may hand free pages back to its host within seconds. Their next use then costs up to ten
    times as much, by chance, which would swamp the differences being measured.
    """
    with mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE) as memory:
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(size_bytes // 4096)


def resident_mib(field: Literal["VmRSS", "VmHWM"]) -> float:
    """This process's memory, now or at its peak. `getrusage` would include the peak of its parent."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


if __name__ == "__main__":
    _module, _name, _answer = sys.argv[1:]
    _result = getattr(importlib.import_module(_module), _name)(*pickle.load(sys.stdin.buffer))
    os.write(int(_answer), pickle.dumps(_result))
