"""Local paths. They go to the operating system's page cache, unless a rule asks for tfio's."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from tfio.fs.backends.base import SETTLE_SECONDS, Backend, changed
from tfio.fs.backends.local_upload import LocalUpload, make_folders, sync_folder
from tfio.fs.backends.upload import is_unfinished
from tfio.fs.entry import Entry
from tfio.fs.source import LocalSource
from tfio_cache import Sink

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

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        return self.starting_with(url, "", recursive=recursive)

    def starting_with(self, folder: str, start: str, *, recursive: bool) -> list[Entry]:
        return list(_scan(folder, start, recursive, {_identity(os.stat(folder))}))

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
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

    def upload(self, url: str, *, exclusive: bool) -> LocalUpload:
        return LocalUpload(url, exclusive)

    def rename(self, source: str, target: str) -> bool:
        make_folders(os.path.dirname(target))
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
            raise
        for folder in {os.path.dirname(source), os.path.dirname(target)}:
            sync_folder(folder)
        return True

    def remove(self, url: str) -> None:
        os.unlink(url)

    def remove_tree(self, url: str) -> Iterable[str]:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(url) for name in names)
        shutil.rmtree(url)

    def remove_folder(self, url: str) -> None:
        os.rmdir(url)

    def makedirs(self, url: str) -> None:
        make_folders(url)

    def is_link(self, url: str) -> bool:
        return os.path.islink(url)


def _identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


def _scan(folder: str, start: str, recursive: bool, above: set[tuple[int, int]]) -> Iterator[Entry]:
    """Follows links, except those that lead back to a folder `above`."""
    with os.scandir(folder) as scan:
        children = [child for child in scan if child.name.startswith(start) and not is_unfinished(child.name)]
    for child in children:
        try:
            # A broken link is listed, so that whoever needs the file hears that it is missing.
            found = child.stat(follow_symlinks=not child.is_symlink() or os.path.exists(child.path))
            if not (recursive and stat.S_ISDIR(found.st_mode)):
                yield _entry(child.path, found)
            elif _identity(found) not in above:
                yield from _scan(child.path, "", True, above | {_identity(found)})
        except FileNotFoundError:
            continue  # Removed since the folder was read.


def _confirm(entry: Entry, file: io.FileIO) -> None:
    found = _entry(entry.url, os.fstat(file.fileno()))
    if (found.signature, found.size) != (entry.signature, entry.size):
        raise changed(entry, found.signature)
