"""The memory tier: whole blocks in one LRU over all files, private to a process."""

from __future__ import annotations

import threading
from typing import NamedTuple

from cachetools import Cache, LRUCache

from tfio_cache.keys import NEVER, Version
from tfio_cache.stats import Stats

Key = tuple[Version, bytes, int]
"""A version, its file's removal stamp at the time of opening, and a block index."""


class MemoryBlock(NamedTuple):
    data: memoryview
    fetched_at: float
    expires_at: float


class MemoryTier:
    """Safe across threads."""

    def __init__(self, limit_bytes: int, stats: Stats) -> None:
        self.limit_bytes = limit_bytes
        self._stats = stats
        self._lock = threading.RLock()  # Reentrant, since garbage collection may close a file anywhere.
        # Blocks are charged at least 1/65536 of the limit, which bounds the bookkeeping for tiny files.
        self._least = limit_bytes >> 16
        self._blocks: LRUCache[Key, MemoryBlock] = LRUCache(limit_bytes, self._charge)
        self._files: dict[str, set[Key]] = {}  # Under _lock; the keys of _blocks, by filename.
        self._next_expiry = NEVER  # Under _lock; no block expires earlier.

    def _charge(self, block: MemoryBlock) -> int:
        return max(len(block.data), self._least)

    @property
    def used_bytes(self) -> int:
        return int(self._blocks.currsize)

    def has_room(self, size_bytes: int) -> bool:
        return self._blocks.currsize + size_bytes <= self.limit_bytes

    def __contains__(self, key: Key) -> bool:
        return key[0].filename in self._files and key in self._blocks

    def get(self, key: Key) -> MemoryBlock | None:
        if key[0].filename not in self._files:
            return None
        with self._lock:
            return self._blocks.get(key)

    def put(self, key: Key, block: MemoryBlock) -> None:
        if len(block.data) > self.limit_bytes:
            return
        with self._lock:
            self._blocks.pop(key, None)
            while not self.has_room(self._charge(block)):
                self._unlist(self._blocks.popitem()[0])
                self._stats.evicted_for_space += 1
            self._blocks[key] = block
            self._files.setdefault(key[0].filename, set()).add(key)
            self._next_expiry = min(self._next_expiry, block.expires_at)

    def _unlist(self, key: Key) -> None:
        keys = self._files[key[0].filename]
        keys.discard(key)
        if not keys:
            del self._files[key[0].filename]

    def _drop(self, keys: list[Key]) -> int:
        for key in keys:
            del self._blocks[key]
            self._unlist(key)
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
                # The base class looks up without renewing recency.
                expiry = min(Cache.__getitem__(self._blocks, key).expires_at for key in keys)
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
