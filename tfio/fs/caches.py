"""The process's caches: one for each distinct set of cache and fetch settings."""

from __future__ import annotations

import os

from tfio.config import CacheSettings, ConfigLike, FetchSettings, as_config
from tfio.fs.urls import filename_of
from tfio_cache import BlockCache


class Cache(BlockCache):
    """A block cache whose files are named by URL."""

    def remove_file(self, filename: str | os.PathLike[str]) -> int:
        return super().remove_file(filename_of(filename))


_caches: dict[tuple[CacheSettings, FetchSettings], Cache] = {}


def get_cache(config: ConfigLike = None) -> Cache:
    """The cache that reads with this configuration go through."""
    settings = as_config(config)
    key = (settings.cache, settings.fetch)
    return _caches.get(key) or _caches.setdefault(key, _make(*key))


def all_caches() -> list[Cache]:
    return list(_caches.values())


def _make(cache: CacheSettings, fetch: FetchSettings) -> Cache:
    return Cache(
        cache.directory,
        disk_bytes=cache.disk_size,
        memory_bytes=cache.memory_size,
        block_bytes=cache.block_size,
        max_age=cache.max_age,
        connections=fetch.connections,
        readahead_bytes=fetch.readahead,
    )
