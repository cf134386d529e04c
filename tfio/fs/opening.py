"""The modes of the built-in `open`, on any store."""

from __future__ import annotations

import builtins
import io
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

from tfio.fs.appender import open_appender
from tfio.fs.urls import UrlLike
from tfio.fs.writing import open_updater, open_writer

if TYPE_CHECKING:
    from tfio.fs.storage import Storage


class TextWriter(io.TextIOWrapper):
    """Text over a writer, with its `abort`."""

    buffer: Any

    def abort(self) -> None:
        """Closes the file and discards what was written, unless it was opened for appending."""
        self.close() if "a" in self.buffer.mode else self.buffer.abort()

    def close(self) -> None:
        if not self.closed and "a" not in self.buffer.mode:
            try:
                self.flush()
            except BaseException:
                self.abort()
                raise
        super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close() if kind is None else self.abort()


class CompressedWriter(io.BufferedIOBase):
    """A compressor that closes the writer beneath it, which then decides whether to publish."""

    def __init__(self, compressor: IO[bytes], writer: Any) -> None:
        self._compressor, self._writer = compressor, writer
        self.name, self.mode = writer.name, writer.mode

    @property
    def closed(self) -> bool:
        return bool(self._writer.closed)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._compressor.write(data)

    def tell(self) -> int:
        return self._compressor.tell()

    def flush(self) -> None:
        if "a" in self.mode:  # Otherwise it would only cost compression.
            self._compressor.flush()
            self._writer.flush()

    def close(self) -> None:
        if not self.closed:
            try:
                self._compressor.close()
            finally:
                self._writer.close()

    def abort(self) -> None:
        with suppress(OSError, ValueError):
            self._compressor.close()
        self._writer.abort()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close() if kind is None else self.abort()

    def _dealloc_warn(self, _: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        self.close()  # The writer sees that the collector is calling.


def _kind_of(mode: str) -> str:
    letters = set(mode)
    kinds = letters & set("rwxa")
    if len(letters) != len(mode) or letters - set("rwxabt+") or len(kinds) != 1 or letters >= set("bt"):
        raise ValueError(f"invalid mode: {mode!r}")
    return kinds.pop()


def open_file(
    storage: Storage, url: UrlLike, mode: str, encoding: str | None, errors: str | None, newline: str | None
) -> IO[Any]:
    kind, text = _kind_of(mode), "b" not in mode
    if not text and (encoding, errors, newline) != (None, None, None):
        raise ValueError("binary mode takes no encoding, errors or newline argument")
    encoding = (encoding or "utf-8") if text else None
    reading = kind == "r" and "+" not in mode
    if reading and (path := storage.plain_path(url)) is not None:
        return builtins.open(path, mode, encoding=encoding, errors=errors, newline=newline)
    if text:
        io.TextIOWrapper(io.BytesIO(), encoding, errors, newline)  # Refuses bad values before any change.
    binary: Any
    if reading:
        binary = storage.reader(url)
    elif kind == "a":
        binary = open_appender(storage, url, readable="+" in mode)
    elif "+" in mode:
        binary = open_updater(storage, url, kind)
    else:
        binary = open_writer(storage, url, kind == "x")
    return as_text(binary, mode, encoding, errors, newline) if text else binary


def as_text(binary: Any, mode: str, encoding: str | None, errors: str | None, newline: str | None) -> IO[Any]:
    kind = TextWriter if binary.writable() else io.TextIOWrapper
    # An appender is flushed when the process exits, and has to have everything by then.
    wrapper = kind(binary, encoding or "utf-8", errors, newline, write_through="a" in mode)
    wrapper.mode = mode  # type: ignore[misc]
    return wrapper
