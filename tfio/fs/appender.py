"""Append mode. It is for logs, so it keeps what was written, whatever ends it."""

from __future__ import annotations

import errno
import functools
import io
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import xxhash

from tfio.errors import FileChangedError
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry, redact
from tfio.fs.source import Source
from tfio.fs.urls import UrlLike, parent
from tfio.fs.writer import BUFFER_BYTES, bytes_of
from tfio.fs.writing import CHUNK_BYTES, pour, sink_for
from tfio_cache.process import finish_at_exit, refuse_at_teardown

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from tfio.fs.storage import Storage

_RACES = 20  # How often in a row another appender may get in first.


def _chunks(source: Source, start: int, end: int) -> Iterator[bytes]:
    return (source.read(at, min(CHUNK_BYTES, end - at)) for at in range(start, end, CHUNK_BYTES))


class _Delivered:
    """What has been read of a file that keeps getting new versions. Each of those must hold it all."""

    def __init__(self) -> None:
        self.version: Entry | None = None  # Holds all the runs.
        self._runs: dict[int, tuple[int, xxhash.xxh3_128]] = {}  # The start and the hash, by the end.

    def is_of(self, entry: Entry) -> bool:
        return entry.signature is not None and entry == self.version

    def add(self, offset: int, data: memoryview) -> None:
        start, total = self._runs.pop(offset, (offset, xxhash.xxh3_128()))
        total.update(data)
        end = offset + len(data)
        if end not in self._runs or start < self._runs[end][0]:
            self._runs[end] = start, total

    def move_to(self, source: Source) -> bool:
        """False, unless that version holds what has been read."""
        for end, (start, total) in () if self.is_of(source.entry) else self._runs.items():
            found = xxhash.xxh3_128()
            for chunk in _chunks(source, start, end):
                found.update(chunk)
            if found.digest() != total.digest():
                return False
        self.version = source.entry
        return True


class _RawAppender(io.RawIOBase):
    """Collects new bytes in a temporary file; `publish` replaces the object with a longer one."""

    def __init__(self, storage: Storage, url: str, mode: str) -> None:
        self.name, self.mode = redact(url), mode
        self._storage, self._url = storage, url
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._tail = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Under _lock. The offset and size of each try that failed, but may have reached the store.
        self._unconfirmed: set[tuple[int, int]] = set()
        self._delivered = _Delivered()
        self._alone = False  # Whether it is an error if anybody else writes.
        old = self._current()
        self._missing = old is None
        self._size = self._position = old.size if old else 0

    def continue_from(self, size_bytes: int) -> None:
        self._alone, self._size = True, size_bytes

    def _current(self) -> Entry | None:
        try:
            entry = self._storage.stat(self._url, fresh=True)
        except FileNotFoundError:
            return None
        if entry.is_dir:
            raise os_error(errno.EISDIR, self._url)
        return entry

    def writable(self) -> bool:
        return True

    def readable(self) -> bool:
        return "+" in self.mode

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._position, self._size)[whence]
        if offset < 0:
            raise os_error(errno.EINVAL, self._url)
        self._position = offset
        return offset

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = bytes_of(buffer)
        with self._lock:
            self.publish()
            for _ in range(_RACES):
                with suppress(FileChangedError), self._storage.source(self._url, fresh=True) as source:
                    if not self._delivered.move_to(source):
                        break
                    if found := source.readinto(self._position, out):
                        self._delivered.add(self._position, out[:found])
                    self._position += found
                    return found
        raise FileChangedError(f"{self.name}: it was replaced after some of it had been read; open it again")

    def write(self, data: ReadableBuffer) -> int:
        if os.getpid() != self._pid:
            raise OSError(errno.EBADF, "Only the process that opened this file can write it", self.name)
        with self._lock:
            written = self._tail.write(bytes_of(data))
            self._position = self._size = self._size + written
        return written

    def publish(self) -> None:
        with self._lock:
            if os.getpid() != self._pid or not (self._tail.tell() or self._missing):
                return
            refuse_at_teardown(self.name)
            for races_left in reversed(range(_RACES)):
                try:
                    return self._try_to_publish()
                except (FileChangedError, FileExistsError):
                    if not races_left:
                        raise

    def _try_to_publish(self) -> None:
        old = self._current()
        if old and (
            arrived := [size for at, size in sorted(self._unconfirmed) if self._holds(old, at, size)]
        ):
            self._drop(max(arrived))
        tail = self._pending()
        attempt = (old.size if old else 0, len(tail))
        if self._alone and sum(attempt) != self._size:
            raise FileChangedError(f"{self.name}: it was replaced or removed after it was flushed")
        if tail or old is None:
            repeated = attempt in self._unconfirmed
            self._unconfirmed.add(attempt)  # Beforehand, as Ctrl-C may come at any moment.
            try:
                self._extend(old, tail)
            except (FileChangedError, FileExistsError):
                if not repeated:
                    self._unconfirmed.discard(attempt)
                raise
        if old and self._delivered.is_of(old):
            with suppress(OSError):  # This spares the next read from checking all the earlier ones.
                if (new := self._current()) and new.size == sum(attempt) and self._holds(new, *attempt):
                    self._delivered.version = new
        self._drop(len(tail))

    def _pending(self) -> memoryview:
        # Not closed by hand: a client may still hold a view of it.
        mapped = self._tail.tell() and mmap.mmap(self._tail.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapped or b"")

    def _holds(self, entry: Entry, offset: int, size_bytes: int) -> bool:
        """Whether that version has the first pending bytes at this offset."""
        if entry.size < offset + size_bytes:
            return False
        with self._storage.source(entry) as source:
            chunks = enumerate(_chunks(source, offset, offset + size_bytes))
            return all(
                chunk == os.pread(self._tail.fileno(), len(chunk), n * CHUNK_BYTES) for n, chunk in chunks
            )

    def _drop(self, size_bytes: int) -> None:
        """Forgets the first pending bytes, which the store now has."""
        rest, tail = self._pending()[size_bytes:], tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        while rest:
            rest = rest[tail.write(rest) :]
        published, self._tail, self._unconfirmed, self._missing = self._tail, tail, set(), False
        published.close()

    def _extend(self, old: Entry | None, tail: memoryview) -> None:
        storage = self._storage
        if old is None:
            return storage.write_bytes(self._url, tail, exclusive=True)
        with ExitStack() as stack:
            stack.callback(storage.forget, self._url)
            if storage.resolve(self._url)[0].append(old, tail):
                return
            sink, _ = sink_for(storage, self._url, False)
            try:
                pour(stack.enter_context(storage.reader(old)), sink)
                sink.write(tail, borrow=True)
                sink.commit()
            except BaseException:
                sink.abort()
                raise

    def close(self) -> None:
        self._tail.close()
        super().close()


class _CachedLocalFile(io.FileIO):
    """Each write changes the file at once, so what the cache knows of it has to go."""

    forget: Callable[[], None]

    def write(self, data: ReadableBuffer) -> int:
        try:
            return super().write(data)
        finally:
            self.forget()


class _Appending:
    """`flush` publishes; so do `close`, garbage collection and the end of the process."""

    raw: Any
    closed: bool
    close: Any

    def flush(self) -> None:
        super().flush()  # type: ignore[misc]
        if isinstance(self.raw, _RawAppender):
            self.raw.publish()

    def abort(self) -> None:
        """Closes the file. What was written to it is kept."""
        self.close()

    def continue_from(self, size_bytes: int) -> None:
        """Adds only to an object of this size: the rest of one file must not go after another's start."""
        if isinstance(self.raw, _RawAppender):
            self.raw.continue_from(size_bytes)

    def finish(self) -> None:
        if not self.closed and self.raw._pid == os.getpid():
            self.flush()


class Appender(_Appending, io.BufferedWriter):
    pass


class ReadingAppender(_Appending, io.BufferedRandom):
    def write(self, data: ReadableBuffer) -> int:
        self.seek(0, os.SEEK_END)  # Or io would lay the bytes over those that it has buffered for reading.
        return super().write(data)


def open_appender(storage: Storage, url: UrlLike, *, readable: bool = False) -> Appender | ReadingAppender:
    backend, canonical, _ = storage.resolve(url)
    kind, mode = (ReadingAppender, "ab+") if readable else (Appender, "ab")
    if os.fspath(url).endswith("/"):
        raise os_error(errno.EISDIR, os.fspath(url))
    if backend.protocol == "file":
        backend.makedirs(parent(canonical))
        if not storage.is_cached(canonical):
            return kind(io.FileIO(canonical, mode), BUFFER_BYTES)
        raw = _CachedLocalFile(canonical, mode)
        raw.forget = functools.partial(storage.forget, canonical)
        raw.forget()
        return kind(raw, BUFFER_BYTES)
    file = kind(_RawAppender(storage, canonical, mode), BUFFER_BYTES)
    finish_at_exit(file)  # Later, the threads that talk to the store have stopped.
    return file
