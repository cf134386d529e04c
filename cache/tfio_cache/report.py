"""A process's statistics, and their sum over all the processes that use one folder."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tfio_cache.disk import DiskTier
from tfio_cache.ledger import Ledger, Usage
from tfio_cache.stats import Stats

if TYPE_CHECKING:
    from tfio_cache.cache import BlockCache

_SINCE = "since"


class HostStats(NamedTuple):
    stats: Stats
    """Its gauges are the disk tier's."""
    since: float | None
    """When the first of the counts came in."""


class Reporter:
    """Adds a process's counters to the ledger's. Safe across threads; a forked child makes a new one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reported = Stats()  # Under _lock; what the ledger has been told.

    def report(self, counters: Stats, disk: DiskTier | None) -> None:
        """Never raises; what cannot be reported now waits for the next call."""
        with self._lock:
            # Counting alone is no reason to make the folder, or to bring back one that was deleted.
            if disk is None or counters == self._reported or not os.path.isdir(disk.folder.path):
                return
            news = counters - self._reported
            if disk.attempt(lambda ledger: _add(ledger, news)):
                self._reported += news


def _add(ledger: Ledger, news: Stats) -> bool:
    ledger.sql("INSERT OR IGNORE INTO counters VALUES (?, ?)", (_SINCE, time.time()))
    for name, value in news.counters().items():
        if value:
            ledger.sql(
                "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = value + ?2",
                (name, value),
            )
    return True


def process_stats(cache: BlockCache) -> Stats:
    """Never raises. The disk's gauges are 0 while its folder is missing or unusable."""
    stats = replace(
        cache.counters + Stats(),
        memory_used_bytes=cache.memory.used_bytes,
        memory_limit_bytes=cache.memory.limit_bytes,
        readahead_used_bytes=cache.scheduler.used_bytes,
    )
    disk = cache.disk
    usage = disk.attempt(Ledger.usage, write=False) if disk and os.path.isdir(disk.folder.path) else None
    return _with_usage(stats, usage) if usage else stats


def host_stats(disk: DiskTier) -> HostStats:
    """What all processes have reported; each does so every few seconds and as it exits. Raises `OSError`."""
    query = "SELECT name, value FROM counters WHERE typeof(value) IN ('integer', 'real')"
    counters = disk.command(lambda ledger: dict(ledger.sql(query)), write=False)
    return HostStats(_with_usage(Stats.from_counters(counters), disk.usage()), counters.get(_SINCE))


def reset_host_stats(disk: DiskTier) -> None:
    disk.command(lambda ledger: ledger.sql("DELETE FROM counters"))


def _with_usage(stats: Stats, usage: Usage) -> Stats:
    return replace(
        stats,
        disk_blocks=usage.blocks,
        disk_used_bytes=usage.used_bytes,
        disk_limit_bytes=usage.limit_bytes or 0,
    )
