"""Patterns, with one meaning on every store: `*`, `?` and `[...]` within a name, and `**` across folders."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence

from tfio.fs.backends.base import Backend
from tfio.fs.entry import Entry
from tfio.fs.retry import retrying
from tfio.fs.urls import join
from tfio.fs.workers import FILES

_WILDCARD = re.compile(r"[*?[]")
_MOST_LISTINGS = 128  # Beyond this many folders, one listing of the whole tree is taken to be quicker.


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the names after it."""
    found = _WILDCARD.search(pattern)
    cut = pattern.rfind("/", 0, found.start() if found else len(pattern)) + 1
    folder = pattern[:cut]
    return folder if folder.endswith("://") else folder[:-1] or "/", pattern[cut:].rstrip("/").split("/")


def with_folders(folder: str, files: Iterable[Entry]) -> list[Entry]:
    """Files below a folder, and the folders that their names imply."""
    entries, seen, top = list(files), set(), len(join(folder, ""))
    for entry in entries[:]:
        url = entry.url
        while (cut := url.rfind("/", top)) >= 0 and (url := url[:cut]) not in seen:
            seen.add(url)
            entries.append(Entry(url, 0, is_dir=True))
    return entries


def tree(backend: Backend, folder: str) -> list[Entry]:
    """All the files and folders below a folder."""
    if backend.flat or backend.is_link(folder):  # Only a recursive listing guards against a loop of links.
        return with_folders(folder, retrying(lambda: backend.listing(folder, recursive=True)))
    entries = retrying(lambda: backend.listing(folder, recursive=False))
    return entries + [below for entry in entries if entry.is_dir for below in tree(backend, entry.url)]


def matches(backend: Backend, folder: str, names: Sequence[str]) -> list[Entry]:
    """What lies at `names` below `folder`. A folder that is missing holds nothing."""
    name, *rest = names
    try:
        if name == "**":
            return _in_tree(backend, folder, names)
        if not _WILDCARD.search(name):
            url = join(folder, name)
            return matches(backend, url, rest) if rest else [retrying(lambda: backend.stat(url))]
        top, fits = len(join(folder, "")), re.compile(fnmatch.translate(name)).match
        found = [entry for entry in _candidates(backend, folder, name, False) if fits(entry.url[top:])]
        if not rest:
            return found
        folders = [entry.url for entry in found if entry.is_dir]
        if backend.flat and len(folders) > _MOST_LISTINGS:
            return _in_tree(backend, folder, names)
    except (FileNotFoundError, NotADirectoryError):
        return []
    below = FILES.map(lambda url: matches(backend, url, rest), folders, backend.connections)
    return [entry for entries in below for entry in entries]


def _candidates(backend: Backend, folder: str, name: str, recursive: bool) -> list[Entry]:
    start = _WILDCARD.split(name, maxsplit=1)[0]
    return retrying(lambda: backend.starting_with(folder, start, recursive=recursive))


def _in_tree(backend: Backend, folder: str, names: Sequence[str]) -> list[Entry]:
    tests = [None if name == "**" else re.compile(fnmatch.translate(name)) for name in names]
    top = len(join(folder, ""))
    entries = with_folders(folder, _candidates(backend, folder, names[0], True))
    return [entry for entry in entries if _fits(tests, entry.url[top:].split("/"))]


def _fits(tests: Sequence[re.Pattern[str] | None], names: Sequence[str]) -> bool:
    """None stands for any number of names; at the end, for at least one."""
    if not tests or not names:
        return not tests and not names
    if tests[0] is not None:
        return tests[0].match(names[0]) is not None and _fits(tests[1:], names[1:])
    return len(tests) == 1 or any(_fits(tests[1:], names[skipped:]) for skipped in range(len(names)))
