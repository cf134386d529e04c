"""Picks cached files by URL, folder or glob, without asking any store."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tfio.fs.caches import Cache
from tfio.fs.urls import filename_of
from tfio.metrics import disk_of
from tfio_cache import inspection

_BATCH = 64  # Files in one transaction, which running jobs must wait for.
_WILDCARD = re.compile(r"[*?\[]")


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a filename, or a folder above it, is named by a pattern. `ckpt-1` does not cover `ckpt-10`."""
    names = {filename_of(pattern).rstrip("/") for pattern in patterns}
    globs = []
    for name in filter(_WILDCARD.search, names):
        from fsspec.utils import glob_translate

        globs.append(re.compile(glob_translate(name)))

    def matches(filename: str) -> bool:
        while filename not in names and not any(glob.match(filename) for glob in globs):
            filename, slash, _ = filename.rpartition("/")
            if not slash:
                return False
        return True

    return matches


def cached_files(cache: Cache, patterns: Sequence[str]) -> list[str]:
    return sorted(filter(matcher(patterns), inspection.filenames(disk_of(cache))))


def remove(cache: Cache, patterns: Sequence[str], names: list[str]) -> int:
    """Drops the files that `cached_files` found, and what matches in any process's memory. Counts blocks."""
    if set(names) != set(map(filename_of, patterns)):
        # Blocks that a process holds only in memory are listed nowhere, so those of every file are outdated.
        disk_of(cache).folder.restamp(None)
    return sum(cache.remove_files(names[at : at + _BATCH]) for at in range(0, len(names), _BATCH))
