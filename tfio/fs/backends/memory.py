"""fsspec's in-memory store. It has no sound signature, so a reader takes a snapshot instead of caching."""

from __future__ import annotations

import errno
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from tfio.fs.backends.base import Backend, changed
from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.entry import Entry
from tfio.fs.source import BytesSource
from tfio_cache import Sink


class MemoryBackend(Backend):
    cached_by_default = False

    def after_fork(self) -> None:
        super().after_fork()
        self._appending = threading.Lock()

    def connect(self) -> MemoryFileSystem:
        return MemoryFileSystem()

    def path(self, url: str) -> str:
        return ("/" + url.removeprefix("memory://").strip("/")).rstrip("/")

    def url(self, path: str) -> str:
        return "memory://" + path.lstrip("/")

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        file = self.fs.store.get(self.path(url))
        if file is None:
            return Entry(url, 0, is_dir=True)
        return Entry(url, file.size, file.created.isoformat(), file.modified.timestamp(), settled=False)

    def stat(self, url: str) -> Entry:
        try:
            return super().stat(url)
        except FileNotFoundError:
            raise os_error(errno.ENOENT, url) from None

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        self.stat(url)
        return super().listing(url, recursive=recursive)

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        pieces.append(self.direct(entry).read(offset, size_bytes))

    def direct(self, entry: Entry) -> BytesSource:
        file = self.fs.store.get(self.path(entry.url))
        data = file.getvalue() if file is not None else b""
        if file is None or (file.created.isoformat(), len(data)) != (entry.signature, entry.size):
            raise changed(entry)
        return BytesSource(entry, data)

    def upload(self, url: str, *, exclusive: bool) -> Upload:
        return _MemoryUpload(self, url, exclusive)

    def append(self, entry: Entry, tail: memoryview) -> bool:
        with self._appending:
            self.upload(entry.url, exclusive=False).put(
                memoryview(self.direct(entry).read(0, entry.size) + tail)
            )
        return True

    def remove(self, url: str) -> None:
        self.fs.store.pop(self.path(url), None)

    def remove_tree(self, url: str) -> Iterable[str]:
        prefix = self.path(url) + "/"
        files = [self.url(path) for path in list(self.fs.store) if path.startswith(prefix)]
        yield from files
        self.remove_many(files)
        self.fs.pseudo_dirs[:] = [p for p in self.fs.pseudo_dirs if not (p and f"{p}/".startswith(prefix))]

    def makedirs(self, url: str) -> None:
        if self.path(url) in self.fs.store:
            raise os_error(errno.EEXIST, url)
        self.check_parents(url)
        with suppress(FileExistsError):
            self.fs.mkdir(self.path(url))

    def check_parents(self, url: str) -> None:
        path = self.path(url)
        while path := path.rpartition("/")[0]:
            if path in self.fs.store:
                raise os_error(errno.ENOTDIR, url)


class _MemoryUpload(Upload):
    def __init__(self, backend: MemoryBackend, url: str, exclusive: bool) -> None:
        super().__init__(url, exclusive)
        backend.check_parents(url)
        self._store = backend.fs.store
        self._path = backend.path(url)
        if self._path in backend.fs.pseudo_dirs:
            raise os_error(errno.EISDIR, url)
        self._content = MemoryFile(backend.fs, self._path)

    def send(self, index: int, data: memoryview) -> None:
        self._content.write(data)

    def commit(self) -> None:
        self._content.seek(0)
        if not self.exclusive:
            self._store[self._path] = self._content
        elif self._store.setdefault(self._path, self._content) is not self._content:
            raise os_error(errno.EEXIST, self.url)

    def abort(self) -> None: ...
