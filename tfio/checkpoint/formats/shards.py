"""Checkpoints of several files: finding the files that an index names, and joining their tables."""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from tfio.checkpoint.files import Files
from tfio.checkpoint.formats.diagnosis import damaged, read_index
from tfio.checkpoint.formats.safetensors import parse_json
from tfio.checkpoint.table import Table
from tfio.fs.entry import Entry, redact
from tfio.fs.urls import join, parent
from tfio.fs.workers import FILES

_T = TypeVar("_T")
_R = TypeVar("_R")


def split_query(url: str) -> tuple[str, str]:
    """Only an HTTP URL has a query; elsewhere a question mark is part of the name."""
    path, mark, query = url.partition("?") if _is_http(url) else (url, "", "")
    return path, mark + query


def beside(url: str, name: str, *, quoted: bool = False) -> str:
    """The URL of a file in the same folder. A `quoted` name was taken from a URL, not from a file."""
    path, query = split_query(url)
    return join(parent(path), quote(name) if _is_http(url) and not quoted else name) + query


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def stays_inside(name: str) -> bool:
    """Whether a relative path from a file can name nothing outside the folder, on any store."""
    return not ({"", ".."} & set(name.split("/")) or any(mark in name for mark in ("\\", "\0", "::")))


def stat_shards(files: Files, index: Entry, names: Sequence[str], *, quoted: bool = False) -> list[Entry]:
    """Pins the version of every shard."""

    def stat(name: str) -> Entry:
        url = beside(index.url, name, quoted=quoted)
        try:
            return files.storage.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            problem = f"{index.name} needs this shard, but it is missing; was the copy complete?"
            raise FileNotFoundError(errno.ENOENT, problem, redact(url)) from None

    return _in_parallel(files, index, stat, names)


def shard_names(files: Files, index: Entry) -> tuple[dict[str, Any], list[str]]:
    """A JSON index's `weight_map`, with each tensor's file or each Keras layer's files; and all the files."""
    homes = parse_json(index, read_index(files, index), "the index").get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise damaged(index, "not a checkpoint index: it has no weight_map that names tensors")
    names: dict[str, None] = {}
    for home in homes.values():
        for name in home if isinstance(home, list) else [home]:
            if not isinstance(name, str) or not (name in names or stays_inside(name)):
                raise damaged(index, f"it points to {name!r:.200}, which is not a file inside its folder")
            names[name] = None
    return homes, list(names)


def read_sharded(files: Files, index: Entry, read_shard: Callable[[Files, Entry], Table]) -> Table:
    homes, names = shard_names(files, index)
    shards = stat_shards(files, index, names)
    tables = dict(zip(names, _in_parallel(files, index, lambda s: read_shard(files, s), shards), strict=True))
    whole = Table(next(iter(tables.values())).format if tables else "safetensors", files=[index, *shards])
    for table in tables.values():
        whole.tensors.update(table.tensors)
        whole.metadata.update(table.metadata)
        whole.opaque.update(table.opaque)
        whole.spans += table.spans
    for name, home in homes.items():
        if isinstance(home, str) and (table := tables[home]).format != "keras":
            if name in table.tensors:
                whole.tensors[name] = table.tensors[name]
            elif name not in table.opaque and name not in table.metadata:
                raise damaged(index, f"{name!r} is not in {home}; the files may be from different saves")
    return whole


def _in_parallel(files: Files, index: Entry, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    if len(items) < 2 or index.url.startswith("/"):
        return [function(item) for item in items]
    return list(FILES.map(function, items, files.storage.config.fetch.connections))
