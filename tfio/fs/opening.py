"""The modes of the built-in `open`, on any store."""

from __future__ import annotations

import builtins
import io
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
    if not text:
        return binary  # type: ignore[no-any-return]
    wrapper = (io.TextIOWrapper if reading else TextWriter)(binary, encoding, errors, newline)
    wrapper.mode = mode  # type: ignore[misc]
    return wrapper
