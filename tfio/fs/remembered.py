"""Stats and listings that `stat_max_age` lets every process on the host reuse, and forgetting them."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress

from tfio.fs.caches import Cache
from tfio.fs.entry import Entry, redact
from tfio.fs.urls import filename_of, join

_LISTED = "listed"  # Marks a folder that has listings, so that a write finds them in one look.


def remembered_stat(cache: Cache, url: str, origin: str, max_age: float, ask: Callable[[], Entry]) -> Entry:
    subject = (filename_of(url), f"stat {origin}")
    if max_age and (note := cache.notes.get(*subject, max_age)):
        return Entry(url, *json.loads(note))
    stamp = cache.stamp(subject[0])
    try:
        entry = ask()
    except FileNotFoundError:
        if cache.notes.get(*subject):
            cache.notes.put(*subject, b"")
        raise
    kept = entry.cacheable and not entry.is_dir
    _keep(
        cache,
        stamp,
        *subject,
        json.dumps([entry.size, entry.signature, entry.mtime]).encode() if kept else b"",
    )
    return entry


def _keep(
    cache: Cache, stamp: bytes, name: str, kind: str, answer: bytes, *more: tuple[str, str, bytes]
) -> None:
    """An answer is outdated if a write has changed the stamp since the store was asked."""
    if cache.stamp(name) == stamp:
        cache.notes.put_many([(name, kind, answer), *more])
        if cache.stamp(name) != stamp:  # Another process may have read it already, and needs a new stamp.
            with suppress(OSError):
                cache.remove_file(name)


def remembered_listing(
    cache: Cache, folder: str, question: str, max_age: float, ask: Callable[[], list[Entry]]
) -> list[Entry]:
    """An empty answer is not kept: whoever gets one will ask again once the files are there."""
    prefix = join(folder, "")
    name, kind = filename_of(prefix), f"listing {question}"
    if cache.notes.get(name, _LISTED) and (note := cache.notes.get(name, kind, max_age)):
        return [Entry(prefix + rest, *fields) for rest, *fields in json.loads(zlib.decompress(note))]
    stamp = cache.stamp(name)
    cache.notes.put(name, _LISTED, b"1")
    entries = ask()
    rows = [[e.url[len(prefix) :], e.size, e.signature, e.mtime, e.is_dir] for e in entries]
    shown = redact(prefix)
    sound = all(
        (entry.is_dir or entry.cacheable) and entry.label == shown + entry.url[len(prefix) :]
        for entry in entries
    )
    if rows and sound:
        _keep(cache, stamp, name, kind, zlib.compress(json.dumps(rows).encode(), 1), (name, _LISTED, b"1"))
    return entries


def forget_stat(cache: Cache, url: str, origin: str) -> None:
    """For a file that turned out to have changed."""
    cache.notes.put(filename_of(url), f"stat {origin}", b"")
    _forget_listings(cache, [url])


def forget_files(cache: Cache, urls: list[str]) -> None:
    """For files that were written or removed. A cache that cannot be changed fails no write."""
    with suppress(OSError):
        cache.remove_files(map(filename_of, urls))
    _forget_listings(cache, urls)


def _forget_listings(cache: Cache, urls: Iterable[str]) -> None:
    folders = set()
    for url in urls:
        name, cut = redact(url), None
        top = 0 if name.startswith("/") else name.find("://") + 2
        while (cut := name.rfind("/", top, cut)) >= 0:
            folders.add(name[: cut + 1])
    for folder in folders:
        if cache.notes.get(filename_of(folder), _LISTED):
            with suppress(OSError):
                cache.remove_file(folder)
