"""The `io` object for a file opened for reading."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from tfio.errors import FileChangedError
from tfio.fs.readahead import ReadAhead
from tfio.fs.source import Source
from tfio_cache.blockfile import PAGE_BYTES

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from tfio.fs.entry import Entry
    from tfio.fs.storage import Storage

T = TypeVar("T")

_BUFFER_BYTES = 128 << 10
_MOVES = 3


class RawReader(io.RawIOBase):
    """Adds a position and read-ahead to a source, which it owns.

    With `reopen`, a file that turns out to have changed before anything was learnt of it moves to the
    new version.
    """

    # A plain attribute: the buffered reader looks at it on every call, and IOBase's property is slow.
    closed = False
    mode = "rb"

    def __init__(
        self, source: Source, readahead_bytes: int, reopen: Callable[[], Source] | None = None
    ) -> None:
        self.name = source.label
        self._readahead_bytes = readahead_bytes
        self._reopen = reopen
        self._position = 0
        self._use(source)

    def _use(self, source: Source) -> None:
        self.source = source
        self._ahead = ReadAhead(source, self._readahead_bytes)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def pinned_size(self) -> int:
        """The size. Whoever has seen it must not get another version's bytes."""
        self._reopen = None
        return self.source.size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self.pinned_size()
        elif whence != os.SEEK_SET:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        if offset < 0:
            raise OSError(22, f"negative seek position {offset}", self.name)
        self._position = offset
        return offset

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self._reopen is not None:
            return self._first(self.readinto, buffer)
        position = self._position
        out = memoryview(buffer)
        size = out.nbytes
        if size <= _BUFFER_BYTES:
            # The buffered reader is refilling, and will call again if it needs more. After a jump, give
            # it one checksummed page; and never fetch a block only to fill its buffer.
            block_size = self.source.block_size
            reach = position + 2 * self._ahead.streak_before(position)
            most = min(reach - reach % PAGE_BYTES + PAGE_BYTES - position, block_size - position % block_size)
            assert most > 0, "an empty read would pass for the end of the file"
            if most < size:
                out, size = out.cast("B")[:most], most
        self._ahead.before_read(position, size)
        found = self.source.readinto(position, out)
        self._position = position + found
        return found

    def readall(self) -> bytes:
        if self._reopen is not None:
            return self._first(self.readall)
        rest = max(0, self.source.size - self._position)
        self._ahead.before_read(self._position, rest)
        data = self.source.read(self._position, rest)
        self._position += len(data)
        return data

    def _first(self, read: Callable[..., T], *args: Any) -> T:
        reopen, self._reopen = self._reopen, None
        assert reopen is not None
        for _ in range(_MOVES):
            try:
                return read(*args)
            except FileChangedError:
                self.source.close()
                self._use(reopen())
        return read(*args)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.source.close()

    def __del__(self) -> None:
        """The collector may be running on any thread, so this close does not wait for disk writes."""
        if not self.closed:
            self.closed = True
            self.source.close(wait=False)

    def _dealloc_warn(self, _: object) -> None:
        """The buffered reader calls this when it is collected unclosed."""
        self.__del__()


class Reader(io.BufferedReader):
    """Small reads and lines are served by `io`'s C code. Pickles as its version and position."""

    raw: RawReader

    def __init__(self, raw: RawReader, storage: Storage) -> None:
        super().__init__(raw, _BUFFER_BYTES)
        self._storage = storage

    @property
    def size(self) -> int:
        return self.raw.pinned_size()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _reopen_at, (self._storage, self.raw.source.entry, self.tell())


def _reopen_at(storage: Storage, entry: Entry, position: int) -> Reader:
    reader = storage.reader(entry)
    reader.seek(position)
    return reader
