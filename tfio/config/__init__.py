"""Settings."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from platformdirs import user_cache_dir


@dataclass(frozen=True)
class CacheSettings:
    """Sizes are in bytes and ages in seconds; "never" is infinity."""

    directory: str = ""
    disk_size: int | None = None
    memory_size: int = 256 << 20
    block_size: int = 1 << 20
    max_age: float = 30 * 86400.0
    stat_max_age: float = 0.0


@dataclass(frozen=True)
class FetchSettings:
    connections: int = 32
    readahead: int = 256 << 20


@dataclass(frozen=True)
class UrlSettings:
    """What applies to one URL once the rules are considered."""

    block_size: int
    max_age: float
    stat_max_age: float
    cache: bool | None = None
    """None: cache remote files but not local ones."""
    storage_options: Mapping[str, Any] = field(default_factory=dict)


class Config:
    """Immutable and picklable."""

    def __init__(self, settings: Mapping[str, Any] | None = None, /, **tables: Any) -> None:
        tables = {**(settings or {}), **tables}
        directory = os.environ.get("TFIO_CACHE_DIRECTORY") or user_cache_dir("tfio")
        self.cache = replace(CacheSettings(directory), **tables.get("cache", {}))
        self.fetch = FetchSettings(**tables.get("fetch", {}))
        self._plain = UrlSettings(self.cache.block_size, self.cache.max_age, self.cache.stat_max_age)

    def for_url(self, url: str) -> UrlSettings:
        return self._plain

    def shared_among(self, processes: int) -> Config:
        """This configuration with its per-process budgets divided."""
        cache = {**vars(self.cache), "memory_size": self.cache.memory_size // processes}
        connections = max(1, self.fetch.connections // processes)
        return Config(
            cache=cache, fetch={"connections": connections, "readahead": self.fetch.readahead // processes}
        )


ConfigLike = Config | Mapping[str, Any] | None


@functools.cache
def default_config() -> Config:
    """The settings from the environment and files, read once per process."""
    return Config()


def as_config(config: ConfigLike) -> Config:
    if config is None:
        return default_config()
    return config if isinstance(config, Config) else Config(config)
