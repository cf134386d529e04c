"""The `io` objects for a file opened for writing. Only a deliberate `close` publishes."""

from __future__ import annotations

import errno
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from tfio.fs.entry import redact

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

log = logging.getLogger("tfio.fs")

BUFFER_BYTES = 128 << 10


class Sink(Protocol):
    """Where a writer's bytes go."""

    def write(self, data: memoryview, *, borrow: bool = False) -> None: ...

    def commit(self) -> None: ...

    def abort(self, *, patient: bool = True) -> None: ...


def bytes_of(data: ReadableBuffer) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _collecting() -> bool:
    """Whether the caller is being run by the garbage collector, to close some wrapper."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = frame.f_code.co_name
        # io's own finalizer has no frame; it marks the object and calls its close.
        if name == "__del__" or (
            name == "close" and "_finalizing" in getattr(frame.f_locals.get("self"), "__dict__", ())
        ):
            return True
        frame = frame.f_back
    return False


class RawWriter(io.RawIOBase):
    """Guards a sink: after a failed write, or in a forked child, nothing is published.

    With `file`, which the sink publishes, it can also seek and read. `published` runs after each commit,
    even one that raised, since that may have reached the store.
    """

    closed = False  # A plain attribute: the buffered writer looks at it on every call.

    def __init__(
        self, url: str, mode: str, sink: Sink, file: io.FileIO | None, published: Callable[[], None]
    ) -> None:
        self.name = redact(url)
        self.mode = mode
        self.held = False
        """Whether `close` leaves the decision to a later `commit` or `abort`."""
        self._sink: Sink | None = sink  # None once committed or aborted.
        self._file = file
        self._published = published
        self._position = 0
        self._failure: str | None = None
        self._pid = os.getpid()
        self._exception_at_open = sys.exception()
        self._collecting_at_open = _collecting()

    def writable(self) -> bool:
        return True

    def readable(self) -> bool:
        return "+" in self.mode

    def seekable(self) -> bool:
        return self._file is not None and self._file.seekable()

    def tell(self) -> int:
        return self._local().tell() if self.seekable() else self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._local().seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        return self._local().truncate(size)

    def fileno(self) -> int:
        return self._local().fileno()

    def readinto(self, buffer: WriteableBuffer) -> int | None:
        return self._local().readinto(buffer)

    def _local(self) -> io.FileIO:
        if self._file is None:
            raise io.UnsupportedOperation(f"{self.name} is written as a stream; to seek, open it with 'w+b'")
        self.check()
        return self._file

    def check(self) -> Sink:
        """Raises unless this process may still write."""
        if os.getpid() != self._pid:
            raise OSError(errno.EBADF, "Only the process that opened this file can write it", self.name)
        if self._failure is not None:
            raise OSError(errno.EIO, f"Not written, after an earlier failure ({self._failure})", self.name)
        if self._sink is None:
            raise ValueError("I/O operation on closed file")
        return self._sink

    def write(self, data: ReadableBuffer) -> int:
        sink, view = self.check(), bytes_of(data)
        try:
            sink.write(view)
        except BaseException as error:
            self._failure = repr(error)
            self._discard()
            raise
        self._position += len(view)
        return len(view)

    def unintended(self) -> str | None:
        """Why a `close` that is called now should publish nothing, if so."""
        error = sys.exception()
        if error is not None and error is not self._exception_at_open:
            return f"it was closed while handling {type(error).__name__}"
        if _collecting() and not self._collecting_at_open:
            return "it was never closed"
        return None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._exception_at_open = None
            if not self.held:
                self.commit()

    def commit(self) -> None:
        sink = self.check()
        try:
            sink.commit()
            self._sink = None
        except BaseException as error:
            self._failure = repr(error)
            raise
        finally:
            self._discard()
            self._published()

    def commit_held(self) -> None:
        """Unless it was aborted meanwhile."""
        if self._sink is not None or self._failure is not None:
            self.commit()

    def abort(self, reason: str | None = None) -> None:
        """Discards what was written, with a warning if there is a `reason`."""
        self.closed = True
        self._exception_at_open = None
        if reason and self._sink is not None and os.getpid() == self._pid:
            log.warning("%s was not written: %s", self.name, reason)
        self._discard()

    def _discard(self) -> None:
        sink, self._sink = self._sink, None
        if sink is not None and os.getpid() == self._pid:
            # The collector may be running on the very thread that would make the request.
            with suppress(OSError):
                sink.abort(patient=not (isinstance(sys.exception(), KeyboardInterrupt) or _collecting()))

    def __del__(self) -> None:
        if self._sink is not None:
            self.abort("it was never closed")


class _Guarded:
    """What the buffered writers have in common."""

    raw: RawWriter
    flush: Callable[[], None]

    def abort(self) -> None:
        """Closes the file and discards what was written. Does nothing once the file is published."""
        self.raw.abort()

    def close(self) -> None:
        if self.raw.closed:
            return
        if reason := self.raw.unintended():
            return self.raw.abort(reason)
        try:
            self.raw.check()
            self.flush()
        except BaseException:
            self.abort()
            raise
        self.raw.close()

    def commit(self) -> None:
        """Publishes a file that fsspec opened in a transaction, or with `autocommit=False`."""
        self.close()
        self.raw.commit_held()

    def discard(self) -> None:
        """fsspec's name for `abort`."""
        self.abort()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close() if kind is None else self.abort()

    def _dealloc_warn(self, _: object) -> None:
        """io's text and buffered wrappers call this when they are collected, just before `close`."""
        self.__del__()

    def __del__(self) -> None:
        if not self.raw.closed:
            self.raw.abort("it was never closed")


class Writer(_Guarded, io.BufferedWriter):  # type: ignore[misc]
    """`close` publishes the file and `abort` discards it. So does an exception in its `with` block."""


class Updater(_Guarded, io.BufferedRandom):  # type: ignore[misc]
    """A `Writer` that can also read and seek."""
