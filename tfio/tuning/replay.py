"""Replays block visits through the cache's own ledger and memory tier, from empty and without any data."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict, deque
from contextlib import closing
from dataclasses import dataclass
from typing import cast

from tfio.data.shards import FITTING_SHARE
from tfio.tuning.traces import Handle, Trace
from tfio.tuning.visits import Block, Step, Visits
from tfio_cache import NEVER, Stats
from tfio_cache.file import PROMOTE_AFTER_READS, worth_keeping
from tfio_cache.ledger import Ledger, Row
from tfio_cache.memory import MemoryBlock, MemoryTier
from tfio_cache.trace import CANCEL, PREFETCH, STREAM

# Threads that share a file meet in the blocks that have just arrived, and are served from the queue of
# writes even if the ledger is about to evict them.
_WRITE_LAG_BLOCKS = 4


@dataclass(frozen=True)
class Forecast:
    block_size: int
    disk_size: int
    hit_rate: float
    bytes_fetched: int
    blocks_fetched: int
    requests: int
    """At least this many: long ranges are split."""
    stalls: int
    """How often a reader waits for a whole request."""
    stalled_bytes: int


def replay(trace: Trace, visits: Visits, disk_size: int) -> Forecast:
    with closing(sqlite3.connect(":memory:")) as connection:
        host = _Host(trace, visits, disk_size, Ledger(connection))
        for step in visits.steps:
            host.take(step)
    counts = {name: round(count * visits.scale) for name, count in host.counts.items()}
    hit_rate = max(0.0, 1 - counts.pop("misses") / max(1, visits.count))
    return Forecast(visits.block_size, disk_size, hit_rate, **counts)


class _Host:
    """One disk tier and each process's memory tier, scaled to the sample."""

    def __init__(self, trace: Trace, visits: Visits, disk_size: int, ledger: Ledger) -> None:
        ledger.create()
        self.counts = dict.fromkeys(
            ("misses", "bytes_fetched", "blocks_fetched", "requests", "stalls", "stalled_bytes"), 0
        )
        self._blocks = visits.blocks
        self._handles = trace.handles
        # A dataset declares its scan only if it does not fit.
        self._scans = {tag for tag, size in trace.scanned_bytes.items() if size > FITTING_SHARE * disk_size}
        self._ledger = ledger
        self._limit = int(disk_size / visits.scale)
        self._evicts = visits.working_set_bytes > disk_size
        self._on_disk: set[int] = set()
        self._used_at: dict[str, float] = {}
        self._memories = {
            (process, size): MemoryTier(int(size / visits.scale), Stats())
            for process, size in {(handle.process, handle.memory_bytes) for handle in trace.handles}
        }
        self._ahead: defaultdict[int, set[int]] = defaultdict(set)  # By handle: fetched, and not yet read.
        self._disk_reads: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._just_taken: deque[int] = deque(maxlen=int(_WRITE_LAG_BLOCKS / visits.scale) if disk_size else 0)

    def take(self, step: Step) -> None:
        ahead = self._ahead[step.handle]
        if step.kind == CANCEL:
            ahead -= {place for place in ahead if step.block <= place < step.stop}
            return
        if step.kind > CANCEL:
            del self._ahead[step.handle]
            self._disk_reads.pop(step.handle, None)
            return
        handle, block = self._handles[step.handle], self._blocks[step.block]
        memory = self._memories[handle.process, handle.memory_bytes]
        key = (block.version, b"", block.block_index)
        if step.kind == PREFETCH:
            if step.block not in ahead and step.block not in self._on_disk and key not in memory:
                self._fetch(step, handle, block)
                ahead.add(step.block)
            return
        streaming = step.kind == STREAM
        needed = step.block not in ahead
        if needed and (memory.get(key) or step.block in self._just_taken):
            self._used_at[str(step.block)] = step.time
            return
        if needed and step.block in self._on_disk:
            self._used_at[str(step.block)] = step.time
            reads = self._disk_reads[step.handle]
            reads[step.block] += 1
            keep = (
                reads[step.block] == PROMOTE_AFTER_READS and not streaming and memory.has_room(block.length)
            )
        else:
            self.counts["misses"] += 1
            if needed:
                self._fetch(step, handle, block)
            else:
                ahead.remove(step.block)
                self._just_taken.append(step.block)
            has_disk = block.kept and self._limit > 0
            keep = worth_keeping(
                memory, block.version, has_disk=has_disk, streaming=streaming, needed=needed, small=step.small
            )
        if keep:
            # The tier only asks a block for its length.
            memory.put(key, MemoryBlock(cast(memoryview, range(block.length)), step.time, NEVER))

    def _fetch(self, step: Step, handle: Handle, block: Block) -> None:
        counts = self.counts
        counts["bytes_fetched"] += block.length
        counts["blocks_fetched"] += 1
        counts["requests"] += step.leads
        counts["stalls"] += step.stalls
        counts["stalled_bytes"] += step.stalls * block.length
        if not block.kept:
            return
        if not self._evicts:
            self._on_disk.add(step.block)
            return
        ledger = self._ledger
        ledger.touch(self._used_at.items())
        self._used_at.clear()
        row = Row(str(step.block), "", "", "", 0, block.length, block.charge, step.time, NEVER, step.time)
        scan = handle.scan if handle.scan and handle.scan.tag in self._scans else None
        if ledger.reserve(row, self._limit, scan):
            self._on_disk.add(step.block)
        self._on_disk.difference_update(map(int, ledger.dropped))
        ledger.dropped.clear()
