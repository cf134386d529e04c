"""`tfio.gfile.GFile`."""

from __future__ import annotations

import codecs
import errno
import io
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from types import FrameType
from typing import IO, TYPE_CHECKING, Any, Self

from tfio.config import ConfigLike
from tfio.fs.appender import Appender, ReadingAppender, open_appender
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import redact
from tfio.fs.reader import Reader
from tfio.fs.storage import Storage
from tfio.fs.writer import _collecting

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

log = logging.getLogger("tfio.fs")

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_MODES = ("r", "w", "a", "r+", "w+", "a+")
_SPOOL_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20
_BUFFER_BYTES = 32 << 10


class InvalidArgumentError(OSError, ValueError):
    """An argument that no file could accept. Its errno is `EINVAL`."""


def require_parent(storage: Storage, url: str) -> None:
    """On a local disk, TensorFlow makes no folder unasked."""
    backend, path, _ = storage.resolve(url)
    if backend.protocol == "file":
        try:
            os.stat(os.path.dirname(path) + "/")
        except OSError as error:
            raise os_error(error.errno or errno.EIO, url) from None


class GFile:
    """A file as TensorFlow has it: opened at first use, with separate positions for reading and writing.

    Sizes and positions count bytes, also in text mode, which is UTF-8. The first write empties the file in
    every mode but "a" and "a+". What is written becomes visible at `flush` or `close`; an exception or
    garbage collection discards the rest, except when appending. For one thread at a time.
    """

    _input: IO[bytes] | None = None
    _output: Any = None  # Takes the writes: at first the writer, and after a flush a spool.
    _log: Appender | ReadingAppender | None = None  # The appender, to which a spool goes.
    _published = False
    _closed = False
    _damage: str | None = None  # Why the spool no longer holds exactly what is still to be published.
    _written_bytes = 0
    _spill_at = sys.maxsize  # When this much has been written, the spool moves from memory to disk.
    _known_size = 0  # The file was once this long, so a seek that far needs no check.
    _resume_at = 0

    def __init__(
        self,
        name: PathLike,
        mode: str = "r",
        *,
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.mode = name, mode
        self._url = os.fsdecode(name)
        self._kind = mode.replace("b", "")
        if self._kind not in _MODES:
            raise self._invalid(
                f"the mode must be one of {', '.join(_MODES)}, with or without b, not {mode!r}"
            )
        self._text = "b" not in mode
        self._storage = Storage(config, storage_options)
        self._exception_at_open = sys.exception()

    def __repr__(self) -> str:
        return f"GFile({redact(self._url)!r}, {self.mode!r})"

    def _invalid(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(errno.EINVAL, reason, redact(self._url))

    @property
    def closed(self) -> bool:
        return self._closed

    def readable(self) -> bool:
        return self._kind not in ("w", "a")

    def writable(self) -> bool:
        return self._kind != "r"

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        raise io.UnsupportedOperation("a GFile has no descriptor")

    def size(self) -> int:
        """Asks the store again. Of a file that is being written, it counts what has been written."""
        if self._output is not None and "a" not in self._kind:
            return self._written_bytes
        return self._storage.stat(self._url, fresh=True).size

    def _reading(self) -> IO[bytes]:
        if not self.readable():
            raise PermissionError(errno.EACCES, "The file is not open for reading", redact(self._url))
        if self._output is not None and "a" in self._kind:
            self._output.flush()
        if self._output is not None and "a" not in self._kind and not self._published:
            file: IO[bytes] = io.BytesIO()
        else:
            path = self._storage.plain_path(self._url)
            file = open(path, "rb", _BUFFER_BYTES) if path else self._storage.reader(self._url)  # noqa: SIM115
        if self._resume_at:
            file.seek(self._resume_at)
        self._input, self._known_size = file, 0
        return file

    def read(self, n: int | None = -1) -> Any:
        """`n` bytes, or by default the rest; in text mode, up to three more that complete a character."""
        file = self._input or self._reading()
        if n is None or n == -1:
            data = file.read()
        elif n < 0:
            raise self._invalid(f"cannot read {n} bytes")
        else:  # A buffered reader allocates all that it is asked for.
            data = file.read(n if n <= _CHUNK_BYTES else min(n, max(0, self._end() - file.tell())))
        if not self._text:
            return data
        text, used = codecs.utf_8_decode(data, "strict", False)
        rest = data[used:]
        while rest:
            rest += (more := file.read(1))
            last, used = codecs.utf_8_decode(rest, "strict", not more)
            text, rest = text + last, rest[used:]
        return text

    def readinto(self, buffer: WriteableBuffer) -> int:
        found: int = (self._input or self._reading()).readinto(buffer)  # type: ignore[attr-defined]
        return found

    def readline(self, size: int = -1) -> Any:
        """In text mode it drops carriage returns, as TensorFlow does."""
        line = (self._input or self._reading()).readline(size)
        return line.decode().replace("\r", "") if self._text else line

    def readlines(self) -> list[Any]:
        if not self._text:
            return (self._input or self._reading()).readlines()
        return io.StringIO(self.read().replace("\r", ""), newline="\n").readlines()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def _end(self) -> int:
        file = self._input or self._reading()
        if isinstance(getattr(file, "raw", None), io.FileIO):
            return os.fstat(file.fileno()).st_size
        size: int = getattr(file, "size", 0)
        return size

    def seek(self, offset: int | None = None, whence: int = os.SEEK_SET, position: int | None = None) -> None:
        """Moves the position for reading, at most to the end. `position` is an old name for `offset`."""
        file = self._input or self._reading()
        if (offset is None) == (position is None):
            raise TypeError("seek() takes either offset or position")
        target = offset or position or 0
        if whence == os.SEEK_CUR:
            target += file.tell()
        elif whence == os.SEEK_END:
            target += self._end()
        elif whence != os.SEEK_SET:
            raise self._invalid(f"whence must be 0, 1 or 2, not {whence}")
        if target < 0:
            raise self._invalid(f"cannot seek to {target}")
        if target > self._known_size:
            self._known_size = self._end()
            if target > self._known_size:
                reason = f"cannot seek to {target} in a file of {self._known_size} bytes"
                raise OSError(errno.ERANGE, reason, redact(self._url))
        file.seek(target)

    def tell(self) -> int:
        if self.readable():
            return (self._input or self._reading()).tell()
        if self._output is None:
            self._writing()
        position: int = self._output.tell() if "a" in self._kind else self._written_bytes
        return position

    def _writing(self) -> None:
        if not self.writable():
            raise PermissionError(errno.EACCES, "The file is not open for writing", redact(self._url))
        if self._closed:
            raise self._invalid("the file is closed")
        require_parent(self._storage, self._url)
        self._output = self._storage.writer(self._url, append="a" in self._kind)
        self._pid = os.getpid()

    def write(self, file_content: str | ReadableBuffer) -> None:
        """Takes text or bytes, whatever the mode."""
        data = file_content.encode() if isinstance(file_content, str) else file_content
        if self._output is None:
            self._writing()
        try:
            self._written_bytes += self._output.write(data)
            if self._written_bytes > self._spill_at:
                held, self._output, self._spill_at = self._output, tempfile.TemporaryFile(), sys.maxsize  # noqa: SIM115
                self._output.write(held.getbuffer())
        except (OSError, MemoryError, KeyboardInterrupt) as error:
            self._damage = repr(error)
            raise

    def flush(self) -> None:
        """Publishes what has been written, unless a wrapper calls it while it is closed by an exception."""
        if self._output is None:
            return
        if "a" in self._kind:
            self._output.flush()
        elif not (self._failure() and _by_wrapper(sys._getframe(1))):
            self._publish()
        if (file := self._input) is not None:  # The next read opens the new version, at the same position.
            self._input, self._resume_at = None, file.tell()
            file.close()

    def _failure(self) -> str | None:
        error = sys.exception()
        if error is not None and error is not self._exception_at_open:
            return f"it was closed while handling {type(error).__name__}"
        return "it was never closed" if not self._published and _collecting() else None

    def _publish(self) -> None:
        output, appender = self._output, self._log
        if self._damage is not None:
            raise OSError(
                errno.EIO, f"Not written, after an earlier failure ({self._damage})", redact(self._url)
            )
        if not self._published:
            output.raw.check()
            output.flush()
            output.raw.close()
            self._published = True
        elif output.tell():
            if os.getpid() != self._pid:
                raise os_error(errno.EBADF, self._url)
            if appender is None:
                appender = self._log = open_appender(self._storage, self._url)
                appender.continue_from(self._written_bytes - output.tell())
            self._damage = "a flush broke off"  # To start it again would repeat what the appender took.
            output.seek(0)
            while data := output.read(_CHUNK_BYTES):
                appender.write(data)
            output.close()
        self._output, self._spill_at = io.BytesIO(), self._written_bytes + _SPOOL_BYTES
        self._damage = None
        if appender is not None:
            appender.flush()

    def close(self) -> None:
        """Publishes the file; in the modes "w" and "a", even if nothing was written."""
        try:
            if self._closed or not self.writable():
                return
            if "a" not in self._kind and (reason := self._failure()):
                return self._discard(reason)
            if self._output is None and "r" not in self._kind:
                self._writing()
            if "a" in self._kind:
                self._output.close()
            elif self._output is not None:
                self._publish()
        finally:
            self._discard()

    def _discard(self, reason: str | None = None) -> None:
        """Closes the file and publishes nothing more, with a warning if there is a `reason`."""
        output, appender, reader = self._output, self._log, self._input
        self._output = self._log = self._input = self._exception_at_open = None
        self._closed, self._resume_at, self._spill_at = True, 0, sys.maxsize
        if reader is not None:
            reader.close()
        if output is None:
            return
        if reason and "a" not in self._kind and output.tell() and os.getpid() == self._pid:
            what = "was written only up to its last flush" if self._published else "was not written"
            log.warning("%s %s: %s", redact(self._url), what, reason)
        output.close() if self._published else output.abort()
        if appender is not None:
            appender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or "a" in self._kind:
            self.close()
        else:
            self._discard()

    def _dealloc_warn(self, _: object) -> None:
        """io's wrappers call this when they are collected, just before `flush` and `close`."""
        if "a" not in self._kind:
            self._discard("it was never closed")

    def __del__(self) -> None:
        if isinstance(self._input, Reader):
            self._input = None  # It closes itself, without waiting for the cache's threads.
        if self._output is not None or self._input is not None:
            self._discard("it was never closed")


def _by_wrapper(caller: FrameType) -> bool:
    """Whether a flush comes from something that is closing, such as a zip file or a text wrapper."""
    if "flush" not in caller.f_code.co_names:  # Then it comes from C code that this frame has called.
        return True
    frame: FrameType | None = caller
    while frame is not None and frame.f_code.co_name not in ("close", "__exit__", "__del__"):
        frame = frame.f_back
    return frame is not None
