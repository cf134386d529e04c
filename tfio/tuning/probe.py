"""Measures a store by reading parts of a job's own files, past the cache and within a budget of bytes."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfio.config import Config
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.workers import PARTS
from tfio.tuning.traces import Trace
from tfio_cache import Sink

LEAST_REQUEST_BYTES = 256 << 10  # Smaller requests measure only latency, which more connections always hide.
_MOST_REQUEST_BYTES = 8 << 20
_LEVELS = (8, 16, 32, 64, 128)
_SINGLE_READS = 3
_FILES = 16


@dataclass(frozen=True)
class Speeds:
    latency_seconds: float
    connection_bytes_per_second: float
    bytes_per_second: Mapping[int, float]
    """By the number of connections; empty if nothing was measured."""
    spent_bytes: int = 0


class _Wave(NamedTuple):
    """Requests made all at once."""

    size_bytes: int
    seconds: float


TYPICAL = Speeds(0.02, 100e6, {})
"""What is assumed of a store that was not probed."""


def probe(trace: Trace, config: Config, budget_bytes: int) -> Speeds:
    """Raises `OSError` if the files cannot be read from here, and `ValueError` if the budget is too small."""
    present = config.fetch.connections
    levels = sorted({*_LEVELS, present})
    storage = Storage(config.replace(fetch={"connections": levels[-1]}))
    reads = sum(levels) + present + _SINGLE_READS
    single_bytes = levels[-1] + _SINGLE_READS
    request_bytes = min((budget_bytes - single_bytes) // reads, _MOST_REQUEST_BYTES)
    if request_bytes < LEAST_REQUEST_BYTES:
        raise ValueError(f"it takes a budget of at least {(reads * LEAST_REQUEST_BYTES >> 20) + 1} MiB")
    entries = _busiest_files(trace, storage)
    scratch = memoryview(bytearray(request_bytes))  # Shared by all requests: nobody looks at the bytes.
    sizes: list[int] = []  # Of every request so far.

    def read(size_bytes: int, number: int) -> None:
        entry = entries[number % len(entries)]
        size_bytes = min(size_bytes, entry.size)
        offset = number // len(entries) % (entry.size // size_bytes) * size_bytes
        sizes.append(size_bytes)
        # No retry, which would spend more than the budget and time the back-off.
        storage.resolve(entry.url)[0].read(entry, offset, size_bytes, Sink([scratch[:size_bytes]]))

    def wave(size_bytes: int, connections: int) -> _Wave:
        done, began = len(sizes), time.perf_counter()
        list(PARTS.map(functools.partial(read, size_bytes), range(done, done + connections), connections))
        return _Wave(sum(sizes[done:]), time.perf_counter() - began)

    wave(1, levels[-1])  # Opens the connections.
    latency = statistics.median(wave(1, 1).seconds for _ in range(_SINGLE_READS))
    singles = [wave(request_bytes, 1) for _ in range(_SINGLE_READS)]
    # Where a body takes less time than the noise in the latency, its speed is only known to be high.
    single = statistics.median(size / max(seconds - latency, latency / 20) for size, seconds in singles)
    waves = {level: wave(request_bytes, level) for level in levels}
    # One slow request can spoil a wave, and must not argue for a change: the present number gets two tries.
    waves[present] = max(waves[present], wave(request_bytes, present), key=lambda w: w.size_bytes / w.seconds)
    return Speeds(latency, single, {n: size / seconds for n, (size, seconds) in waves.items()}, sum(sizes))


def _busiest_files(trace: Trace, storage: Storage) -> list[Entry]:
    """The files that the job read most, of the one store that it read most."""
    files_of_handles = np.array([handle.file for handle in trace.handles])
    read_bytes = np.bincount(files_of_handles[trace.handle], trace.size * trace.reads, len(trace.files))
    files = [
        trace.files[n]
        for n in np.argsort(-read_bytes, kind="stable")
        if read_bytes[n] and trace.files[n].kept
    ]
    if not files:
        raise OSError("the job read no file that the cache can keep")
    first = files[0]
    store = first.filename.split("/")[:3]
    files = [f for f in files if (f.origin, f.filename.split("/")[:3]) == (first.origin, store)][:_FILES]
    backend, url, _ = storage.resolve(first.filename)
    # Otherwise the requests, and this user's credentials, would go to a store that the job never used.
    if backend.origin(url) != first.origin:
        raise OSError(
            f"the job reached {first.filename} with storage options or a query that no rule here gives"
        )
    largest = max(file.size for file in files)
    entries = [storage.stat(file.filename, fresh=True) for file in files if 2 * file.size >= largest]
    if not all(entry.size for entry in entries):
        raise OSError("the job's files have been emptied")
    return entries
