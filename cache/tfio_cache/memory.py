"""The memory tier: whole blocks in one LRU over all files, private to a process."""

from __future__ import annotations

import threading
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from tfio_cache.keys import NEVER, Version
from tfio_cache.stats import Stats

Key = tuple[Version, bytes, int]
"""A version, its file's removal stamp at the time of opening, and a block index."""


class MemoryBlock(NamedTuple):
    data: memoryview
    fetched_at: float
    expires_at: float


class MemoryTier:
    """Safe across threads. Ctrl-C or a file that the collector closes may come between any two steps."""

    def __init__(self, limit_bytes: int, stats: Stats) -> None:
        self.limit_bytes = limit_bytes
        self._stats = stats
        self._lock = threading.RLock()  # Reentrant, since garbage collection may close a file anywhere.
        # Blocks are charged at least 1/65536 of the limit, which bounds the bookkeeping for tiny files.
        self._least = limit_bytes >> 16
        self._blocks: OrderedDict[Key, MemoryBlock] = OrderedDict()  # Under _lock; oldest use first.
        self.used_bytes = 0
        self._files: dict[str, set[Key]] = {}  # Under _lock; the keys of _blocks, by filename.
        self._next_expiry = NEVER  # Under _lock; no block expires earlier.

    def _charge(self, block: MemoryBlock) -> int:
        return max(len(block.data), self._least)

    def has_room(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= self.limit_bytes

    def __contains__(self, key: Key) -> bool:
        return key[0].filename in self._files and key in self._blocks

    def get(self, key: Key) -> MemoryBlock | None:
        if key[0].filename not in self._files:
            return None
        with self._lock:
            try:
                self._blocks.move_to_end(key)
                return self._blocks[key]
            except KeyError:
                return None

    def put(self, key: Key, block: MemoryBlock) -> None:
        if len(block.data) > self.limit_bytes:
            return
        charge = self._charge(block)
        with self._lock, suppress(KeyError):
            self._drop([key])
            while self._blocks and not self.has_room(charge):
                self._unlist(*self._blocks.popitem(last=False))
                self._stats.evicted_for_space += 1
            self._next_expiry = min(self._next_expiry, block.expires_at)
            self._files.setdefault(key[0].filename, set()).add(key)
            self.used_bytes += charge
            self._blocks[key] = block

    def _unlist(self, key: Key, block: MemoryBlock | None) -> None:
        charge = 0 if block is None else self._charge(block)
        self.used_bytes = max(0, self.used_bytes - charge)
        if keys := self._files.get(key[0].filename):
            keys.discard(key)
        if not keys:
            self._files.pop(key[0].filename, None)

    def _drop(self, keys: list[Key]) -> int:
        for key in keys:
            self._unlist(key, self._blocks.pop(key, None))
        if not self._blocks:
            self.used_bytes = 0  # An interrupt may have left a charge behind.
        return len(keys)

    def remove(self, filename: str) -> int:
        """Drops a file's blocks, and says how many."""
        with self._lock:
            return self._drop(list(self._files.get(filename, ())))

    def remove_other_versions(self, current: Version) -> int:
        with self._lock:
            keys = [key for key in self._files.get(current.filename, ()) if key[0].origin == current.origin]
            return self._drop([key for key in keys if key[0].signature != current.signature])

    def prune(self, now: float) -> int:
        """Drops each file that has an expired block, and says how many blocks went."""
        with self._lock:
            if now <= self._next_expiry:
                return 0
            dropped = 0
            self._next_expiry = NEVER
            for keys in list(self._files.values()):
                blocks = filter(None, map(self._blocks.get, list(keys)))
                expiry = min((block.expires_at for block in blocks), default=NEVER)
                if now > expiry:
                    dropped += self._drop(list(keys))
                else:
                    self._next_expiry = min(self._next_expiry, expiry)
            return dropped

    def clear(self) -> int:
        with self._lock:
            return self._drop(list(self._blocks))

    def for_child(self, stats: Stats) -> MemoryTier:
        """The tier for a forked child: this one, unless another thread was changing it."""
        if not self._lock.acquire(blocking=False):
            return MemoryTier(self.limit_bytes, stats)
        self._lock.release()
        self._stats = stats
        return self
