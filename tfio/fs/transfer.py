"""Copies and moves, within a store or between any two."""

from __future__ import annotations

import dataclasses
import errno
import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tfio.errors import FileChangedError
from tfio.fs.backends.local_upload import LocalUpload, sync_folder
from tfio.fs.backends.objects import ObjectStore
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry, redact
from tfio.fs.overlaps import Places
from tfio.fs.parts import UNFINISHED
from tfio.fs.retry import retrying
from tfio.fs.source import CachedSource
from tfio.fs.urls import UrlLike, join
from tfio.fs.workers import FILES
from tfio.fs.writer import RawWriter
from tfio.fs.writing import CHUNK_BYTES, sink_for
from tfio_cache import Sink

if TYPE_CHECKING:
    from tfio.fs.storage import Storage

Progress = Callable[[int], None]
"""Told of each step's bytes, from any thread."""


def _silent(_: int) -> None: ...


def below(folder: str, relative: str, *, flat: bool) -> str:
    """Joins a name from a listing to a folder. Unless names are mere keys there, it must stay inside."""
    names = relative.split("/")
    if not flat and ("\0" in relative or any(name in ("", ".", "..") for name in names)):
        raise OSError(errno.EINVAL, f"The name {relative!r} cannot be a path within", redact(folder))
    return join(folder, relative)


def exact_url(storage: Storage, entry: Entry) -> str:
    """On an object store, a file may have the name of a folder. Only a last slash tells them apart."""
    return join(entry.url, "") if entry.is_dir and storage.resolve(entry.url)[0].flat else entry.url


def forget_renamed(storage: Storage, source: str, target: str) -> None:
    """For a file, or for all in a folder."""
    backend, target, _ = storage.resolve(target)
    source, names = storage.resolve(source)[1], [""]
    if backend.cached_by_default or storage.config.layer.rules:  # A rule may cover just a part of it.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            names += ["/" + file.url[len(join(target, "")) :] for file in storage.tree(target)]
    storage.forget(*(url.rstrip("/") + name for url in (source, target) for name in names))


def _copy_permissions(path: str, new: io.FileIO) -> None:
    """As `cp` does: the source's, less what the umask took from the new file."""
    allowed = os.fstat(new.fileno()).st_mode
    with suppress(OSError):
        os.fchmod(new.fileno(), os.stat(path).st_mode & (allowed | (allowed & 0o444) >> 2) & 0o777)


class Transfer:
    """One command's copies. Each file arrives whole or not at all, and the first failure stops the rest."""

    def __init__(
        self, storage: Storage, progress: Progress | None = None, *, exclusive: bool = False
    ) -> None:
        self._storage = storage
        self._progress = progress or _silent
        self._exclusive = exclusive
        self._connections = threading.Semaphore(storage.config.fetch.connections)
        self._unsynced_folders: set[str] = set()
        self._stopped = threading.Event()
        self._places = Places(storage)

    def plan(self, source: Entry, target: UrlLike) -> list[tuple[Entry, str]]:
        """Pairs a file, or all in a folder, with where it goes. Refuses what is unsafe, changing nothing."""
        storage = self._storage
        backend, canonical, _ = storage.resolve(target)
        self._places.check_apart(source, canonical)
        if not source.is_dir:
            if os.fspath(target).endswith("/"):
                raise os_error(errno.EISDIR, os.fspath(target))
            return [(source, canonical)]
        top = len(join(source.url, ""))
        entries = storage.tree(source.url)
        if backend.flat:
            entries = [entry for entry in entries if not entry.is_dir]
        pairs = [(entry, below(canonical, entry.url[top:], flat=backend.flat)) for entry in entries]
        return pairs if backend.flat and pairs else [(source, canonical), *pairs]

    def run(self, pairs: Sequence[tuple[Entry, str]], arrived: Callable[[], None] = lambda: None) -> None:
        """`arrived` is called in this thread, once for each pair."""
        self._places.check_copies(pairs)
        for entry, target in pairs:
            if entry.is_dir:
                self._storage.makedirs(target)
                arrived()
        files = [pair for pair in pairs if not pair[0].is_dir]
        # Downloads get spare threads, so that connections are not idle while files are synced to disk.
        spare = 2 if all(target.startswith("/") for _, target in files) else 1
        try:
            for _ in FILES.map(self._copy, files, spare * self._storage.config.fetch.connections):
                arrived()
            while self._unsynced_folders:
                sync_folder(self._unsynced_folders.pop())
        except BaseException as error:
            self._stopped.set()
            UNFINISHED.interrupted |= isinstance(error, KeyboardInterrupt)
            raise

    def _copy(self, pair: tuple[Entry, str]) -> None:
        (entry, target), storage = pair, self._storage
        backend = storage.resolve(target)[0]
        within = storage.resolve(entry.url)[0] is backend and not self._exclusive
        copied = within  # A copy that raises may have reached the store.
        try:
            copied = within and retrying(lambda: backend.copy(entry, target))
        finally:
            if copied:
                storage.forget(target)
        if copied:
            return self._progress(entry.size)
        sink, upload = sink_for(storage, target, self._exclusive)
        if isinstance(upload, LocalUpload):
            upload.unsynced_folders = self._unsynced_folders
        raw = RawWriter(target, "wb", sink, None, lambda: storage.forget(target))
        try:
            if within and upload.file and not os.path.exists(target):
                _copy_permissions(entry.url, upload.file)
            for chunk in self._chunks(entry):
                if self._stopped.is_set():
                    break
                self._progress(raw.write(chunk))
            if not self._stopped.is_set():
                raw.close()
        finally:
            raw.abort()

    def _chunks(self, entry: Entry) -> Iterator[memoryview]:
        """Each is valid until the next. A file that is not in the cache is not added, to push out others."""
        storage = self._storage
        buffer = memoryview(bytearray(min(entry.size or CHUNK_BYTES, CHUNK_BYTES)))
        file: io.RawIOBase | io.BufferedIOBase
        if path := storage.plain_path(entry.url):
            file = io.FileIO(path)
        elif isinstance(source := storage.source(entry), CachedSource) and not source.file.holds(0):
            source.close(wait=False)
            if entry.size <= CHUNK_BYTES:  # Quicker here than on the cache's threads.
                with self._connections:
                    storage.fetch(entry, 0, entry.size, Sink([buffer]))
                yield buffer[: entry.size]
                return
            file = storage.reader(dataclasses.replace(entry, settled=False))
        else:
            file = storage.reader(source)
        with file:
            while found := file.readinto(buffer):
                yield buffer[:found]

    def rename(self, source: str, target: UrlLike) -> bool:
        """Moves a file, link or folder in one step, if the store can."""
        storage = self._storage
        backend, source, _ = storage.resolve(source)
        other, canonical, _ = storage.resolve(target)
        if backend is not other or backend.flat:
            return False
        entry = Entry(source, 0) if backend.is_link(source) else storage.stat(source, fresh=True)
        self._places.check_apart(entry, canonical)
        if not entry.is_dir and os.fspath(target).endswith("/"):
            raise os_error(errno.EISDIR, os.fspath(target))
        try:
            if not backend.rename(source, canonical):
                return False
        except OSError as error:
            if entry.is_dir and error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False  # The folders are merged, as on an object store.
            raise
        forget_renamed(storage, source, canonical)
        return True

    def remove_copied(self, source: Entry, pairs: Sequence[tuple[Entry, str]]) -> None:
        """Ends a move, unless the source has changed since it was planned."""
        storage = self._storage
        copied = {(entry.url, entry.size, entry.signature) for entry, _ in pairs if not entry.is_dir}
        now = (
            storage.listing(source.url, recursive=True)
            if source.is_dir
            else [storage.stat(source.url, fresh=True)]
        )
        for entry in now:
            if (entry.url, entry.size, entry.signature) not in copied:
                raise FileChangedError(f"{entry.label} was written during the move; nothing was removed")
        backend = storage.resolve(source.url)[0]
        if source.is_dir and isinstance(backend, ObjectStore):
            storage.remove_many(entry.url for entry in now)
            with suppress(FileNotFoundError):  # What was written just now was not copied, and stays.
                retrying(lambda: backend.remove_markers(source.url))
            storage.forget(exact_url(storage, source))
        else:
            storage.remove_tree(source.url, missing_ok=True)

    def check_moves(self, routes: Sequence[tuple[Entry, str]]) -> None:
        """Refuses, changing nothing, moves that would replace or remove each other's files."""
        if self._places.meet(routes):
            pairs = [pair for entry, target in routes for pair in self.plan(entry, target)]
            self._places.check_moves([entry for entry, _ in routes], pairs)

    def move(self, source: UrlLike, target: UrlLike) -> None:
        if not self.rename(os.fspath(source), target):
            entry = self._storage.stat(source, fresh=True)
            pairs = self.plan(entry, target)
            self._places.check_moves([entry], pairs)
            self.run(pairs)
            self.remove_copied(entry, pairs)
