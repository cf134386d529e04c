"""From what users type to the files of a dataset, each pinned to one version."""

from __future__ import annotations

import errno
import math
import re
import string
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from os import PathLike

from braceexpand import braceexpand

from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, normalize, parent
from tfio.fs.workers import FILES

Urls = UrlLike | Iterable[UrlLike]

MAX_NAMES = 10_000_000
"""The most names that a brace range or `name@N` may stand for."""

FITTING_SHARE = 0.9
"""Data beyond this share of the cache's limit does not fit: blocks have headers, and eviction keeps room."""

_SHARD_COUNT = re.compile(r"(.*)@(\d+)(\.[^/@]*)?", re.DOTALL)
_BRACES = re.compile(r"\{(?P<first>-?\d+|[A-Za-z])\.\.(?P<last>-?\d+|[A-Za-z])(\.\.-?(?P<step>\d+))?\}|[{},]")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_MARKER = re.compile(
    r"_(SUCCESS|temporary|metadata|common_metadata|delta_log|started_.*|committed_.*)|__MACOSX"
)
_CLUTTER = ("Thumbs.db", "desktop.ini", ".tfidx")
_LIST_FROM_NAMES = 8  # Fewer names are asked for one by one: their folder may be huge.


def find_shards(storage: Storage, urls: Urls) -> list[Entry]:
    """The files that a URL, glob, brace range, `name@N`, folder, or a list of them stands for, in order.

    Globs and folders leave out hidden files and markers such as `_SUCCESS`. Each item must match something.
    """
    items = [normalize(url)[1] for url in ([urls] if isinstance(urls, str | PathLike) else urls)]
    if not items:
        raise ValueError("the list of files is empty")
    expansions = [_expand(item) for item in items]
    listed = _list_crowded_folders(storage, [name for names in expansions for name in names])

    def look_up(name: str) -> list[Entry]:
        entry = listed.get(name)
        return [entry] if entry and not entry.is_dir else _matches(storage, name)

    def look_up_all(names: list[str]) -> list[Entry]:
        if sum(name not in listed and not name.startswith("/") for name in names) < 2:
            return [entry for name in names for entry in look_up(name)]
        answers = FILES.map(look_up, names, storage.config.fetch.connections)
        return [entry for found in answers for entry in found]

    if all(names == [item] for item, names in zip(items, expansions, strict=True)):
        return look_up_all(items)
    entries: list[Entry] = []
    for item, names in zip(items, expansions, strict=True):
        try:
            entries += look_up_all(names)
        except FileNotFoundError as missing:
            # Braces and "@" may be part of a real name.
            try:
                entries += look_up(item)
            except OSError:
                raise missing from None
    return entries


def _expand(item: str) -> list[str]:
    """The names behind braces, or behind `name@N`, which is `name-00000-of-0000N` and so on."""
    if (found := _SHARD_COUNT.fullmatch(item)) and int(found[2]):
        stem, count, suffix = found[1], int(found[2]), found[3] or ""
        _check_count(item, count)
        return [f"{stem}-{number:05d}-of-{count:05d}{suffix}" for number in range(count)]
    if "{" not in item:
        return [item]
    _check_count(item, _name_count(item))
    try:
        return list(braceexpand(item, escape=False))
    except (ValueError, RecursionError):  # The braces do not pair up, or are no pattern that anyone wrote.
        return [item]


def _name_count(pattern: str) -> int:
    """How many names braces stand for, without making any."""
    groups = [[1]]  # For each open brace, the names in each of its alternatives so far.
    for token in _BRACES.finditer(pattern):
        if token["first"]:
            first, last = (
                _LETTERS.index(end) if end.isalpha() else int(end) for end in token.group("first", "last")
            )
            groups[-1][-1] *= abs(last - first) // (int(token["step"] or 1) or 1) + 1
        elif token[0] == "{":
            groups.append([1])
        elif len(groups) > 1 and token[0] == ",":
            groups[-1].append(1)
        elif len(groups) > 1:
            count = sum(groups.pop())
            groups[-1][-1] *= count
    return math.prod(map(sum, groups))


def _check_count(item: str, count: int) -> None:
    if count > MAX_NAMES:
        raise ValueError(f"{redact(item)} stands for {count:,} names; the limit is {MAX_NAMES:,}")


def _list_crowded_folders(storage: Storage, names: list[str]) -> dict[str, Entry]:
    """One listing stands in for many stats, where the store has listings and allows them."""
    remote = Counter(parent(name) for name in names if not name.startswith(("/", "http:", "https:")))
    listed: dict[str, Entry] = {}
    for folder, count in remote.items():
        if count >= _LIST_FROM_NAMES:
            try:
                listed.update((entry.url, entry) for entry in storage.listing(folder, remembered=True))
            except (PermissionError, FileNotFoundError):
                continue
    return listed


def _matches(storage: Storage, name: str) -> list[Entry]:
    is_http = name.startswith(("http:", "https:"))
    magic = None if is_http and "?" in name else re.search(r"[*?\[]", name)
    if magic is None:
        if not is_http and storage.config.for_url(name.rstrip("/") + "/").stat_max_age:
            # That a name is a folder is not remembered, but what a pattern matched is: so this works offline.
            with suppress(PermissionError, FileNotFoundError):
                return _matches(storage, name.rstrip("/") + "/**")
        elif not is_http and "." not in name.rpartition("/")[2]:
            # Most likely a folder. Making sure first would take two more round trips in every epoch.
            with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                if files := _below(storage, name):
                    return files
        return _files_of(storage, storage.stat(name))
    root = name[: name.rfind("/", 0, magic.start()) + 1]
    wants_hidden = re.search(r"/[._]", name[len(root) - 1 :]) is not None
    found = [
        entry
        for entry in storage.glob(name, remembered=True)
        if wants_hidden or _is_data(entry.url[len(root) :])
    ]
    files = [entry for entry in found if not entry.is_dir]
    if not files:
        files = [entry for folder in found for entry in _below(storage, folder.url)]
    if files:
        return files
    try:
        return _files_of(storage, storage.stat(name))  # Brackets may be part of a real name.
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No file matches the pattern", redact(name)) from None


def _files_of(storage: Storage, entry: Entry) -> list[Entry]:
    files = _below(storage, entry.url) if entry.is_dir else [entry]
    if not files:
        raise FileNotFoundError(errno.ENOENT, "The folder holds no data files", entry.label)
    return files


def _below(storage: Storage, folder: str) -> list[Entry]:
    skip = len(folder.rstrip("/")) + 1
    entries = storage.listing(folder, recursive=True, remembered=True)
    return [entry for entry in entries if not entry.is_dir and _is_data(entry.url[skip:])]


def _is_data(relative_path: str) -> bool:
    if relative_path.endswith(("/", "_$folder$", *_CLUTTER)):
        return False
    return not any(
        part.startswith(".") or (part.startswith("_") and _MARKER.fullmatch(part))
        for part in relative_path.split("/")
    )
