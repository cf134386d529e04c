"""The memory tier: whole blocks in one LRU over all files, private to a process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cachetools import Cache, LRUCache

from tfio_cache.keys import NEVER, Version
from tfio_cache.stats import Stats

T = TypeVar("T")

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
        self._empty()

    def _empty(self) -> None:
        self._blocks: LRUCache[Key, MemoryBlock] = LRUCache(self.limit_bytes, self._charge)
        self._files: dict[str, set[Key]] = {}  # Under _lock; the keys of _blocks, by filename.
        self._next_expiry = NEVER  # Under _lock; no block expires earlier.
        self._changing = False  # Under _lock.

    def _change(self, action: Callable[..., T], *arguments: Any) -> T | None:
        """A change that is interrupted empties the tier. One that the collector nests in it is skipped."""
        with self._lock:
            if self._changing:
                return None
            try:
                self._changing = True
                result = action(*arguments)
                self._changing = False
            except BaseException:
                self._empty()
                raise
            return result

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
        return self._change(self._get, key) if key[0].filename in self._files else None

    def _get(self, key: Key) -> MemoryBlock | None:
        return self._blocks.get(key)

    def put(self, key: Key, block: MemoryBlock) -> None:
        if len(block.data) <= self.limit_bytes:
            self._change(self._put, key, block)

    def _put(self, key: Key, block: MemoryBlock) -> None:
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

    def _drop(self, filename: str, unwanted: Callable[[Version], bool] = lambda _: True) -> int:
        keys = [key for key in self._files.get(filename, ()) if unwanted(key[0])]
        for key in keys:
            del self._blocks[key]
            self._unlist(key)
        return len(keys)

    def remove(self, filename: str) -> int:
        """Drops a file's blocks, and says how many."""
        return self._change(self._drop, filename) or 0

    def remove_other_versions(self, current: Version) -> int:
        def outdated(other: Version) -> bool:
            return other.origin == current.origin and other.signature != current.signature

        return self._change(self._drop, current.filename, outdated) or 0

    def prune(self, now: float) -> int:
        """Drops each file that has an expired block, and says how many blocks went."""
        return (now > self._next_expiry and self._change(self._prune, now)) or 0

    def _prune(self, now: float) -> int:
        dropped = 0
        self._next_expiry = NEVER
        for filename, keys in list(self._files.items()):
            # The base class looks up without renewing recency.
            expiry = min(Cache.__getitem__(self._blocks, key).expires_at for key in keys)
            if now > expiry:
                dropped += self._drop(filename)
            else:
                self._next_expiry = min(self._next_expiry, expiry)
        return dropped

    def clear(self) -> int:
        return self._change(lambda: sum(map(self._drop, list(self._files)))) or 0

    def for_child(self, stats: Stats) -> MemoryTier:
        """The tier for a forked child: this one, unless another thread was changing it."""
        if not self._lock.acquire(blocking=False):
            return MemoryTier(self.limit_bytes, stats)
        self._lock.release()
        self._stats = stats
        return self
