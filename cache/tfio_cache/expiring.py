"""A small in-memory cache for metadata, bounded by age and by count."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from tfio_cache.keys import Clock
from tfio_cache.process import reset_after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class ExpiringLRUCache(Generic[K, V]):
    """Safe across threads and forks. A `max_age` or `max_entries` of 0 keeps nothing."""

    def __init__(self, max_age: float, max_entries: int, clock: Clock = time.time) -> None:
        self._max_age = max_age
        self._max_entries = max_entries
        self._clock = clock
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[K, tuple[float, V]] = LRUCache(self._max_entries)
        self._removals = 0  # Under _lock; a value computed across a removal is not stored.

    def insert(self, key: K, value: V) -> None:
        with self._lock:
            self._insert(key, value)

    def _insert(self, key: K, value: V) -> None:
        if self._max_age and self._max_entries:
            self._entries[key] = (self._clock(), value)

    def lookup(self, key: K, max_age: float | None = None) -> V | None:
        """A hit renews recency but not age. `max_age` can only tighten the cache's own limit."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            age = self._clock() - entry[0]
            if age > self._max_age:
                del self._entries[key]
                return None
            return entry[1] if max_age is None or age <= max_age else None

    def lookup_or_compute(self, key: K, compute: Callable[[], V]) -> V:
        """`compute` runs outside the lock, so other keys do not wait. Only successes are stored."""
        value = self.lookup(key)
        if value is None:
            removals = self._removals
            value = compute()
            with self._lock:
                if removals == self._removals:
                    self._insert(key, value)
        return value

    def delete(self, key: K) -> bool:
        """Whether an entry was there, expired or not."""
        with self._lock:
            self._removals += 1
            return self._entries.pop(key, None) is not None

    def clear(self) -> None:
        with self._lock:
            self._removals += 1
            self._entries.clear()
