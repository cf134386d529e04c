"""Counters of what a cache did, and gauges of how it stands."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, math.inf)
"""The upper end of each bucket of `Stats.fetch_latency`, in seconds."""


@dataclass(slots=True)
class Stats:
    """Counts are of block visits: a run of reads within one block is one hit or one miss.

    Adding and subtracting work on the counters; the gauges are those of the left side.
    """

    memory_hits: int = 0
    disk_hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
    readahead_wasted_bytes: int = 0
    evicted_for_space: int = 0
    evicted_for_age: int = 0
    evicted_by_removal: int = 0
    damaged_blocks: int = 0
    data_wait_seconds: float = 0.0
    """How long loops over datasets waited for their next item."""
    fetch_seconds: float = 0.0
    fetch_latency: list[int] = field(default_factory=lambda: [0] * len(LATENCY_BOUNDS))
    """How many requests fell in each bucket of `LATENCY_BOUNDS`, from their start to their last byte."""

    memory_used_bytes: int = field(default=0, compare=False)
    memory_limit_bytes: int = field(default=0, compare=False)
    readahead_used_bytes: int = field(default=0, compare=False)
    disk_used_bytes: int = field(default=0, compare=False)
    disk_limit_bytes: int = field(default=0, compare=False)
    disk_blocks: int = field(default=0, compare=False)

    @property
    def hits(self) -> int:
        return self.memory_hits + self.disk_hits

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def record_fetch(self, seconds: float) -> None:
        bucket = bisect_left(LATENCY_BOUNDS, seconds)
        self.fetch_latency[bucket] += 1
        self.fetch_seconds += seconds

    def latency_bound(self, share: float) -> float | None:
        """A time within which this share of the requests ended; None if there were none."""
        ended = list(accumulate(self.fetch_latency))
        return LATENCY_BOUNDS[bisect_left(ended, share * ended[-1])] if ended[-1] else None

    def counters(self) -> dict[str, float]:
        """Each counter by name, the histogram's buckets too."""
        buckets = zip(_BUCKETS, self.fetch_latency, strict=True)
        return {name: getattr(self, name) for name in _COUNTERS} | dict(buckets)

    @staticmethod
    def from_counters(counters: Mapping[str, Any]) -> Stats:
        """The reverse of `counters`; those that are missing are 0."""
        latency = [counters.get(name, 0) for name in _BUCKETS]
        return Stats(**{name: counters.get(name, 0) for name in _COUNTERS}, fetch_latency=latency)

    def __add__(self, other: Stats) -> Stats:
        return self._combine(other, operator.add)

    def __sub__(self, other: Stats) -> Stats:
        return self._combine(other, operator.sub)

    def _combine(self, other: Stats, combine: Callable[[Any, Any], Any]) -> Stats:
        return Stats(
            **{name: combine(getattr(self, name), getattr(other, name)) for name in _COUNTERS},
            **{name: getattr(self, name) for name in _GAUGES},
            fetch_latency=list(map(combine, self.fetch_latency, other.fetch_latency)),
        )


_GAUGES = [field.name for field in fields(Stats) if not field.compare]
_COUNTERS = [field.name for field in fields(Stats) if field.compare and field.name != "fetch_latency"]
_BUCKETS = [f"fetch_latency_{bound:g}" for bound in LATENCY_BOUNDS]
