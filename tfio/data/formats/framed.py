"""Formats whose samples are found by reading on from a known start: tar and the text formats."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from tfio.data.formats.arrays import Positions
from tfio.data.formats.base import Light, Piece, ShardIndex, Skipped, Task
from tfio.data.formats.columns import TASK_BYTES, Columnar
from tfio.data.formats.stream import AHEAD_BYTES, Bytes, Compression, allocate, open_stream, sniff
from tfio.errors import DataLossError
from tfio.fs.source import Source

_INDEX_STEP_BYTES = 16 << 10  # An index has a start about this often, so it is a thousandth of its file.


class Window:
    """A stretch of a file's content that moves forward, and grows to hold what has not been used."""

    def __init__(
        self, source: Source, step_bytes: int, offset: int = 0, end: int | None = None, *, ahead: bool = True
    ) -> None:
        """Only a plain file can start past 0."""
        self.label = source.label
        self.partial = end is not None
        """It ends between two samples, before the file does."""
        self.offset = offset
        self.data: Bytes = np.empty(0, np.uint8)
        self.last = False
        self._step_bytes = step_bytes
        self._end = source.size if end is None else end
        ahead_bytes = AHEAD_BYTES if ahead else 0
        if not offset:
            source.prefetch(0, min(self._end, ahead_bytes))
        self.compression: Compression | None = None if offset else sniff(source.read(0, 10))
        self._stream = open_stream(
            source, offset=offset, end=end, compression=self.compression, ahead_bytes=ahead_bytes
        )

    @property
    def size_bytes(self) -> int | None:
        """Where the content ends, if that is known."""
        return None if self.compression else self._end

    def advance(self, used_bytes: int, limit_bytes: int) -> None:
        """Moves to a new buffer, so tasks may keep the old one. It grows at most a step past the limit."""
        kept = self.data[used_bytes:]
        self.offset += used_bytes
        size = len(kept) + max(self._step_bytes, min(len(kept), limit_bytes - len(kept)))
        if not self.compression:
            size = min(size, self._end - self.offset)
        data = allocate(size)
        data[: len(kept)] = kept
        found = self._stream.readinto(data[len(kept) :].data)
        self.data = data[: len(kept) + found]
        self.last = not found or self._stream.position == self.size_bytes


class Chunk(ABC):
    """Whole samples, in memory."""

    offsets: Positions
    """Where each starts in the file's content."""

    @abstractmethod
    def decode(self, start: int, stop: int, skip_errors: bool) -> list[Piece]:
        """Some of them, counted from the chunk's first."""


class Framed(Columnar):
    step_bytes = TASK_BYTES
    """An index has a start in each window, and shuffles cut files at starts: stored states depend on this."""
    light = False
    """Whether decoding holds the GIL throughout."""

    @abstractmethod
    def chunks(self, source: Source, window: Window, row: int) -> Iterator[Chunk]:
        """All that the window reaches. It stands at the file's start, or at the sample numbered `row`."""

    def read(
        self,
        source: Source,
        *,
        start: int = 0,
        stop: int | None = None,
        index: ShardIndex | None = None,
        skip_errors: bool = False,
    ) -> Iterator[Task]:
        if stop is not None and stop <= start:
            return
        row, offset, end = _span(index, start, stop)
        try:
            for chunk in self.chunks(source, Window(source, self.step_bytes, offset, end), row):
                count = len(chunk.offsets)
                first, last = max(start - row, 0), count if stop is None else min(stop - row, count)
                if first < last:
                    task = functools.partial(chunk.decode, first, last, skip_errors)
                    yield Light(task) if self.light else task
                row += count
                if stop is not None and row >= stop:
                    return
        except DataLossError as error:
            if not skip_errors:
                raise
            yield ready(Skipped(None, error))

    def checks_late(self, source: Source) -> bool:
        return sniff(source.read(0, 10)) is not None

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        source.prefetch(_span(index, start, None)[1], AHEAD_BYTES)

    def scan_index(self, source: Source) -> ShardIndex:
        window = Window(source, self.step_bytes)
        count = 0
        rows, offsets = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for chunk in self.chunks(source, window, 0):
            if not window.compression:
                kept = np.flatnonzero(np.diff(chunk.offsets // _INDEX_STEP_BYTES, prepend=-1))
                rows.append(kept + count)
                offsets.append(chunk.offsets[kept])
            count += len(chunk.offsets)
        if window.compression:
            return ShardIndex(count)
        return ShardIndex(count, np.concatenate(rows), np.concatenate(offsets))


def ready(piece: Piece) -> Task:
    """A task with nothing left to do."""
    return lambda: [piece]


def _span(index: ShardIndex | None, start: int, stop: int | None) -> tuple[int, int, int | None]:
    """The sample and byte at which to start reading, and the byte at which to stop."""
    if index is None or index.rows is None or index.offsets is None or not len(index.rows):
        return 0, 0, None
    before = int(index.rows.searchsorted(start, "right")) - 1
    after = len(index.rows) if stop is None else int(index.rows.searchsorted(stop))
    end = int(index.offsets[after]) if after < len(index.rows) else None
    return (int(index.rows[before]), int(index.offsets[before]), end) if before > 0 else (0, 0, end)
