"""Append mode. It is for logs, so it keeps what was written, whatever ends it."""

from __future__ import annotations

import errno
import io
import mmap
import os
import tempfile
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tfio.errors import FileChangedError
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry, redact
from tfio.fs.urls import UrlLike, parent
from tfio.fs.writer import BUFFER_BYTES, bytes_of
from tfio.fs.writing import pour, sink_for
from tfio_cache.process import finish_at_exit, refuse_at_teardown

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from tfio.fs.storage import Storage

_RACES = 20  # How often in a row another appender may get in first.


class _RawAppender(io.RawIOBase):
    """Collects new bytes in a temporary file; `publish` replaces the object with a longer one."""

    def __init__(self, storage: Storage, url: str, mode: str) -> None:
        self.name, self.mode = redact(url), mode
        self._storage, self._url = storage, url
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._tail = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        old = self._current()
        self._missing = old is None
        self._size = self._position = old.size if old else 0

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
        self.publish()
        with self._storage.source(self._url) as source:
            found = source.readinto(self._position, buffer)
        self._position += found
        return found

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
            # Not closed by hand: a client may still hold a view of it.
            mapped = self._tail.tell() and mmap.mmap(self._tail.fileno(), 0, access=mmap.ACCESS_READ)
            for races_left in reversed(range(_RACES)):
                try:
                    self._extend(memoryview(mapped or b""))
                    break
                except (FileChangedError, FileExistsError):
                    if not races_left:
                        raise
            self._tail.close()
            self._tail = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._missing = False

    def _extend(self, tail: memoryview) -> None:
        storage, old = self._storage, self._current()
        if old is None:
            return storage.write_bytes(self._url, tail, exclusive=True)
        with ExitStack() as stack:
            stack.callback(storage.forget, self._url)
            if not tail or storage.resolve(self._url)[0].append(old, tail):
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

    def finish(self) -> None:
        if not self.closed and self.raw._pid == os.getpid():
            self.flush()


class Appender(_Appending, io.BufferedWriter):
    pass


class ReadingAppender(_Appending, io.BufferedRandom):
    pass


def open_appender(storage: Storage, url: UrlLike, *, readable: bool = False) -> Appender | ReadingAppender:
    backend, canonical, _ = storage.resolve(url)
    kind, mode = (ReadingAppender, "ab+") if readable else (Appender, "ab")
    if os.fspath(url).endswith("/"):
        raise os_error(errno.EISDIR, os.fspath(url))
    if backend.protocol == "file":
        backend.makedirs(parent(canonical))
        storage.forget(canonical)
        return kind(io.FileIO(canonical, mode), BUFFER_BYTES)
    file = kind(_RawAppender(storage, canonical, mode), BUFFER_BYTES)
    finish_at_exit(file)  # Later, the threads that talk to the store have stopped.
    return file
