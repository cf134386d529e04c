"""Reads a file in order, ahead of need, and decompresses it."""

from __future__ import annotations

import bz2
import io
import lzma
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from isal import igzip_lib

from tfio.errors import DataLossError
from tfio.fs.source import Source

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Compression = Literal["gzip", "zlib", "zstd", "bzip2", "xz"]
Bytes = npt.NDArray[np.uint8]

AHEAD_BYTES = 128 << 20  # Enough to keep every connection busy on one file. The budget may allow less.
_TOP_UP_BYTES = 32 << 20  # Asking in long ranges gives fewer, larger requests.
_STEP_BYTES = 1 << 20
MAX_XZ_MEMORY_BYTES = 1 << 30  # A header may ask for 4 GiB; xz -9 needs 65 MiB.
_MAGIC: dict[Compression, bytes] = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}
_DAMAGE: tuple[Any, ...] = (igzip_lib.IsalError, lzma.LZMAError, OSError)
_DECOMPRESSORS: dict[Compression, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "zlib": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_XZ_MEMORY_BYTES),
}


def sniff(head: bytes) -> Compression | None:
    """The compression that a file's first 10 bytes announce. Never zlib, whose header text can match."""
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def allocate(size_bytes: int) -> Bytes:
    """Uninitialized bytes from Arrow's pool, which reuses pages where `malloc` would map new ones."""
    return np.frombuffer(pa.allocate_buffer(size_bytes), np.uint8)


def read_exactly(source: Source, offset: int, out: Bytes) -> Bytes:
    """Fills and returns `out`. Only a local file that was cut while open can fall short."""
    if (found := source.readinto(offset, out.data)) < len(out):
        raise DataLossError(
            f"{source.label}: ends at byte {offset + found}, but had {source.size} when opened"
        )
    return out


class Stream(ABC):
    """A file's content, in order. For one thread at a time. It does not own its source."""

    position: int
    """The offset of the next byte; in a compressed file, counted in decompressed bytes."""

    @abstractmethod
    def readinto(self, buffer: WriteableBuffer) -> int:
        """Fills a contiguous buffer. Only 0 means the end.

        It is short at the end, and also just before damage, which the next call raises as `DataLossError`.
        """

    def read(self, size_bytes: int) -> bytes:
        """Like `readinto`. It allocates `size_bytes`, so do not pass it a length from the file."""
        buffer = allocate(size_bytes)
        return buffer[: self.readinto(buffer.data)].tobytes()


def open_stream(
    source: Source,
    *,
    offset: int = 0,
    end: int | None = None,
    compression: Compression | None = None,
    ahead_bytes: int = AHEAD_BYTES,
) -> Stream:
    """Reads the stored bytes from `offset` up to `end`, and fetches nothing outside them."""
    stored = _Stored(source, offset, source.size if end is None else min(end, source.size), ahead_bytes)
    if compression is None:
        return stored
    return _Zstd(stored, compression) if compression == "zstd" else _Members(stored, compression)


class Ahead:
    """Keeps the next part of a range that is read in order on its way."""

    def __init__(self, source: Source, offset: int, end: int, ahead_bytes: int = AHEAD_BYTES) -> None:
        self._source = source
        self._reached = offset  # Everything from the reader's position up to here has been asked for.
        self._end = end
        self._ahead_bytes = ahead_bytes
        if ahead_bytes and (end - offset == source.size or end - offset > source.block_size):
            source.stream()

    def at(self, position: int) -> None:
        start = max(self._reached, position)
        target = min(position + self._ahead_bytes, self._end)
        if start < target and (
            target == self._end or target - start >= min(_TOP_UP_BYTES, self._ahead_bytes)
        ):
            self._reached = self._source.prefetch(start, target - start)


class _Stored(Stream):
    def __init__(self, source: Source, offset: int, end: int, ahead_bytes: int) -> None:
        self.source = source
        self.position = offset
        self.end = end
        self._ahead = Ahead(source, offset, end, ahead_bytes)

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)
        size = min(out.nbytes, self.end - self.position)
        if size <= 0:
            return 0
        self._ahead.at(self.position)
        read_exactly(self.source, self.position, np.frombuffer(out, np.uint8, size))
        self.position += size
        return size


class _Decompressed(Stream):
    def __init__(self, stored: _Stored, compression: Compression) -> None:
        self.position = 0
        self._stored = stored
        self._compression = compression
        self._damage: str | None = None

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)
        out = out.cast("B") if out.nbytes else out
        done = 0
        while done < out.nbytes and self._damage is None:
            found = self._step(out[done : done + _STEP_BYTES])
            if not found:
                break
            done += found
        if self._damage is not None and not done:
            raise DataLossError(
                f"{self._stored.source.label}: the {self._compression} stream is {self._damage},"
                f" after {self.position} decompressed bytes"
            )
        self.position += done
        return done

    @abstractmethod
    def _step(self, out: memoryview) -> int:
        """Gives some bytes; or none, at the end or having set `_damage`."""


class _Members(_Decompressed):
    """One compressed member after another, as `cat a.gz b.gz` makes. Zeros may pad them."""

    _member: Any = None
    _unused = b""

    def _step(self, out: memoryview) -> int:
        while True:
            data = b""
            if self._member is None:
                while not (data := self._unused.lstrip(b"\0")):
                    self._unused = self._read()
                    if not self._unused:
                        return 0
                self._member = _DECOMPRESSORS[self._compression]()
            elif self._member.needs_input:
                data = self._read()
            starved = self._member.needs_input and not data
            try:
                plain = self._member.decompress(data, len(out))
            except _DAMAGE as error:
                self._damage = _in_words(error)
                return 0
            if self._member.eof:
                self._member, self._unused = None, self._member.unused_data
            elif starved and not plain:
                self._damage = "cut short"
                return 0
            if plain:
                out[: len(plain)] = plain
                return len(plain)

    def _read(self) -> bytes:
        # Small, since what is left of it is copied at the end of each member.
        return self._stored.read(128 << 10)


class _Feed(io.RawIOBase):
    """Keeps the source's errors apart from the decompressor's: Arrow raises both as `OSError`."""

    def __init__(self, stored: _Stored) -> None:
        self._stored = stored
        self.failed = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        self.failed = True
        found = self._stored.readinto(buffer)
        self.failed = False
        return found


class _Zstd(_Decompressed):
    def __init__(self, stored: _Stored, compression: Compression) -> None:
        super().__init__(stored, compression)
        self._feed = _Feed(stored)
        self._plain = pa.CompressedInputStream(pa.PythonFile(self._feed, "r"), "zstd")

    def _step(self, out: memoryview) -> int:
        try:
            return int(self._plain.readinto(out))
        except OSError as error:
            if self._feed.failed:
                raise
            self._damage = _in_words(error)
            return 0


def _in_words(error: Exception) -> str:
    if "memory" in str(error).lower():
        return f"damaged, or needs a window over the limit; compress it with a smaller one ({error})"
    return "cut short" if "Truncated" in str(error) else f"damaged ({error})"
