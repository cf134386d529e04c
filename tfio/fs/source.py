"""Positional reads from one version of a file: what the dataset and checkpoint readers build on."""

from __future__ import annotations

import io
import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Self

from tfio.fs.entry import Entry
from tfio_cache import CachedFile
from tfio_cache.buffers import read_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Source(ABC):
    """Safe across threads and forks. Reads are short only at the end of the file.

    Nothing is read ahead unasked: a reader that knows its ranges declares them with `prefetch`.
    """

    block_size = 1 << 20

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.size = entry.size
        self.label = entry.label

    @abstractmethod
    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        """Fills a contiguous buffer; what is missing is fetched in parallel."""

    def read(self, offset: int, size_bytes: int) -> bytes:
        """Allocates no more than the file holds."""
        return read_bytes(self.readinto, offset, min(size_bytes, self.size - offset))

    def prefetch(self, offset: int, size_bytes: int) -> int:
        """Starts fetching a range, as far as the budget allows; returns the offset reached. Never waits."""
        return offset + size_bytes

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        """Gives up what was prefetched within a range; by default, everything."""

    def stream(self, streaming: bool = True) -> None:
        """Says that the file is being read once, in order, so its blocks need not stay in memory."""

    def only_hits(self) -> bool:
        """Whether every read so far was served from the cache."""
        return False

    def discard(self) -> bool:
        """Forgets cached bytes that failed the format's own checksum. True if a second read may differ."""
        return False

    def close(self, *, wait: bool = True) -> None:
        """With `wait`, what was read is in the disk cache on return; otherwise call `Storage.drain` later."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalSource(Source):
    """Reads through the operating system's page cache."""

    def __init__(self, entry: Entry, file: io.FileIO) -> None:
        super().__init__(entry)
        self.file = file

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)
        out = out.cast("B")[: max(0, self.size - offset)] if out.nbytes else out
        done = 0
        while done < out.nbytes and (found := os.preadv(self.file.fileno(), (out[done:],), offset + done)):
            done += found
        return done

    def close(self, *, wait: bool = True) -> None:
        self.file.close()


class BytesSource(Source):
    def __init__(self, entry: Entry, data: bytes) -> None:
        super().__init__(entry)
        self._data = memoryview(data)

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)
        part = self._data[offset : offset + out.nbytes]
        if part:
            out.cast("B")[: len(part)] = part
        return len(part)


class CachedSource(Source):
    def __init__(self, entry: Entry, file: CachedFile) -> None:
        super().__init__(entry)
        self.file = file
        self.block_size = file.block_size
        self.readinto = file.readinto  # type: ignore[method-assign]  # One call less for each small read.

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        return self.file.readinto(offset, buffer)

    def prefetch(self, offset: int, size_bytes: int) -> int:
        return self.file.prefetch(offset, size_bytes)

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        self.file.cancel(offset, size_bytes)

    def stream(self, streaming: bool = True) -> None:
        self.file.streaming = streaming

    def only_hits(self) -> bool:
        return self.file.only_hits()

    def discard(self) -> bool:
        self.file.discard()
        return True

    def close(self, *, wait: bool = True) -> None:
        self.file.close(wait=wait)
