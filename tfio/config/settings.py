"""The settings that exist: their defaults, and how each is read and written."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfio.config import units
from tfio_cache.blockfile import MAX_BLOCK_BYTES

FORMAT_VERSION = 1
MOST_CONNECTIONS = 1024


@dataclass(frozen=True)
class CacheSettings:
    """Sizes are in bytes and ages in seconds; "never" is infinity."""

    directory: str = ""
    disk_size: int | None = None
    """None: the limit stored with the folder."""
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
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)


class Key(NamedTuple):
    parse: Callable[[Any], Any]
    """Raises `ValueError` saying what it expected."""
    spell: Callable[[Any], Any]
    """Gives a TOML value that parses to the same."""
    meaning: str


def _path(value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or "://" in path or "\0" in path:
        raise ValueError("expected the path of a local folder")
    return path.strip()


def _block_size(value: object) -> int:
    size = units.parse_size(value)
    if not 1 <= size <= MAX_BLOCK_BYTES:
        raise ValueError(f"expected more than 0 and at most {units.spell_size(MAX_BLOCK_BYTES)}")
    return size


def _connections(value: object) -> int:
    count = units.parse_count(value)
    if not 1 <= count <= MOST_CONNECTIONS:
        raise ValueError(f"expected 1 to {MOST_CONNECTIONS}")
    return count


def _options(value: object) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError("expected a table")
    return _plain(value)


def _plain(value: object) -> Any:
    """A copy in built-in containers, as back ends expect them; Hydra has its own."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return [_plain(item) for item in value]
    return value


def _size(meaning: str) -> Key:
    return Key(units.parse_size, units.spell_size, meaning)


def _age(meaning: str) -> Key:
    return Key(units.parse_duration, units.spell_duration, meaning)


TABLES: dict[str, dict[str, Key]] = {
    "cache": {
        "directory": Key(_path, str, "Where the disk tier lives. Unset: the user's cache folder."),
        "disk_size": _size("The disk tier's limit; 0 for none. Unset: the limit stored with the folder."),
        "memory_size": _size("The memory tier's limit in each process; 0 for none."),
        "block_size": Key(_block_size, units.spell_size, "The unit in which files are fetched and kept."),
        "max_age": _age('How long a block is kept after it was fetched, or "never" to expire.'),
        "stat_max_age": _age("How long a file is trusted to be unchanged without asking the store."),
    },
    "fetch": {
        "connections": Key(_connections, int, "How many requests each process makes at once."),
        "readahead": _size("How much each process fetches ahead, over all its open files."),
    },
}
RULE_KEYS: dict[str, Key] = {
    **{name: TABLES["cache"][name] for name in ("block_size", "max_age", "stat_max_age")},
    "cache": Key(units.parse_truth, bool, "Whether to cache. Unset: remote files are, local ones are not."),
    "storage_options": Key(_options, dict, "Options for the fsspec back end, such as endpoint_url."),
}
