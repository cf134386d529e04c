"""Counters of what a cache did."""

from __future__ import annotations

from dataclasses import dataclass, fields


@dataclass(slots=True)
class Stats:
    """Counts are of block visits: a run of reads within one block is one hit or one miss."""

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

    @property
    def hits(self) -> int:
        return self.memory_hits + self.disk_hits

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def __add__(self, other: Stats) -> Stats:
        return Stats(*(getattr(self, name) + getattr(other, name) for name in _NAMES))

    def __sub__(self, other: Stats) -> Stats:
        return Stats(*(getattr(self, name) - getattr(other, name) for name in _NAMES))


_NAMES = [field.name for field in fields(Stats)]
