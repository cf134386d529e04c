"""Local paths. They go to the operating system's page cache, unless a rule asks for tfio's."""

from __future__ import annotations

import io
import os
import stat
import time
from typing import TYPE_CHECKING, Any

from tfio.fs.backends.base import SETTLE_SECONDS, Backend, changed
from tfio.fs.entry import Entry
from tfio.fs.source import LocalSource

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def _entry(path: str, found: os.stat_result) -> Entry:
    signature = f"{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}"
    settled = time.time() - found.st_ctime >= SETTLE_SECONDS
    return Entry(path, found.st_size, signature, found.st_mtime, stat.S_ISDIR(found.st_mode), settled)


class LocalBackend(Backend):
    cached_by_default = False

    def connect(self) -> AbstractFileSystem:
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem(**self.options)

    def path(self, url: str) -> str:
        return url

    def url(self, path: str) -> str:
        return path

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        return self.stat(url)

    def stat(self, url: str) -> Entry:
        return _entry(url, os.stat(url))

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: list[bytes]) -> None:
        with self.direct(entry) as source:
            data = source.read(offset, size_bytes)
            _confirm(entry, source.file)
        pieces.append(data)

    def direct(self, entry: Entry) -> LocalSource:
        file = io.FileIO(entry.url)
        try:
            _confirm(entry, file)
        except OSError:
            file.close()
            raise
        return LocalSource(entry, file)


def _confirm(entry: Entry, file: io.FileIO) -> None:
    found = _entry(entry.url, os.fstat(file.fileno()))
    if (found.signature, found.size) != (entry.signature, entry.size):
        raise changed(entry, found.signature)
