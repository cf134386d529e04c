"""Small facts about files, such as a signature or a record count, shared through the ledger."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

import xxhash

from tfio_cache.expiring import ExpiringLRUCache
from tfio_cache.keys import NEVER
from tfio_cache.ledger import NOTES_BYTES

if TYPE_CHECKING:
    from tfio_cache.cache import BlockCache

_MEMORY_ENTRIES = 4096
_MEMORY_VALUE_BYTES = 4096


class Notes:
    """Notes go when their file is removed from the cache, and the oldest go beyond 64 MiB. Never raises."""

    def __init__(self, cache: BlockCache) -> None:
        self._cache = cache
        self._recent: ExpiringLRUCache[tuple[str, bytes, str], tuple[bytes, float]] = ExpiringLRUCache(
            NEVER, _MEMORY_ENTRIES, cache.clock
        )

    def get(self, filename: str, kind: str, max_age: float = NEVER) -> bytes | None:
        cache = self._cache
        key = (filename, cache.stamp(filename), kind)
        found = self._recent.lookup(key)
        if (found is None or cache.clock() - found[1] > max_age) and cache.disk:
            row = cache.disk.attempt(lambda ledger: ledger.note(filename, kind), write=False)
            if row is None or not isinstance(row[0], bytes) or not isinstance(row[1], float):
                return None
            found = (row[0][8:], row[1])
            if row[0] != _sealed(filename, kind, *found):
                return None
            self._remember(key, *found)
        return found[0] if found and cache.clock() - found[1] <= max_age else None

    def put(self, filename: str, kind: str, value: bytes) -> None:
        self.put_many([(filename, kind, value)])

    def put_many(self, notes: Iterable[tuple[str, str, bytes]]) -> None:
        now = float(self._cache.clock())
        rows = []
        for filename, kind, value in notes:
            self._remember((filename, self._cache.stamp(filename), kind), value, now)
            if len(value) <= NOTES_BYTES // 2:
                rows.append((filename, kind, _sealed(filename, kind, value, now), now))
        if self._cache.disk and rows:
            self._cache.disk.attempt(lambda ledger: ledger.put_notes(rows))

    def _remember(self, key: tuple[str, bytes, str], value: bytes, stored_at: float) -> None:
        if len(value) <= _MEMORY_VALUE_BYTES:
            self._recent.insert(key, (value, stored_at))
        else:
            self._recent.delete(key)


def _sealed(filename: str, kind: str, value: bytes, stored_at: float) -> bytes:
    """SQLite does not notice damage within a value, so each carries a checksum."""
    subject = ascii((filename, kind)).encode() + struct.pack("<d", stored_at)
    return xxhash.xxh3_64_digest(value, xxhash.xxh3_64_intdigest(subject)) + value
