"""Formats whose samples all have one size, so that any sample's place can be calculated."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from tfio.data.formats.base import Piece, ShardIndex, Skipped, Task
from tfio.data.formats.columns import TASK_BYTES, Columnar
from tfio.data.formats.framed import ready
from tfio.data.formats.stream import AHEAD_BYTES, Ahead
from tfio.errors import DataLossError
from tfio.fs.source import Source


@dataclass(frozen=True)
class Layout:
    count: int
    offset: int
    """Of the first sample."""
    row_bytes: int
    stride_bytes: int
    """From the start of one sample to that of the next."""
    schema: pa.Schema
    load: Callable[[int, int], pa.RecordBatch]
    """Reads the samples from one number up to another."""
    in_order: bool = True
    """False if each sample is spread over the whole file."""


class FixedRows(Columnar):
    @abstractmethod
    def layout(self, source: Source) -> Layout: ...

    def find_schema(self, source: Source) -> pa.Schema | None:
        layout = self.layout(source)
        return self.chosen(layout.schema, source.label) if layout.count else None

    def quick_index(self, source: Source) -> ShardIndex:
        return ShardIndex(self.layout(source).count)

    def scan_index(self, source: Source) -> ShardIndex:
        return self.quick_index(source)

    def seekable(self, index: ShardIndex) -> bool:
        return True

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        if start == 0 or index is not None:
            source.prefetch(source.size * start // max(1, index.count) if index else 0, AHEAD_BYTES // 4)

    def read(
        self,
        source: Source,
        *,
        start: int = 0,
        stop: int | None = None,
        index: ShardIndex | None = None,
        skip_errors: bool = False,
    ) -> Iterator[Task]:
        try:
            layout = self.layout(source)
        except DataLossError as error:
            if not skip_errors:
                raise
            yield ready(Skipped(None, error))
            return
        stop = layout.count if stop is None else min(stop, layout.count)
        if start >= stop:
            return
        schema = self.chosen(layout.schema, source.label)

        def decode(first: int, last: int) -> list[Piece]:
            return [self.finish(layout.load(first, last), schema, source.label)]

        def offset(row: int) -> int:
            return layout.offset + row * layout.stride_bytes

        ahead = Ahead(source, offset(start), offset(stop))
        step = max(1, TASK_BYTES // max(layout.stride_bytes, layout.row_bytes))
        for first in range(start, stop, step):
            if layout.in_order:
                ahead.at(offset(first))
            elif first == start and stop - start > step:
                source.prefetch(0, source.size)
            yield functools.partial(decode, first, min(first + step, stop))
