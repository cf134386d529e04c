"""Parquet files. Only the chosen columns of the row groups in range are fetched."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfio.data.formats.base import Piece, ShardIndex, Skipped, Task
from tfio.data.formats.columns import TASK_BYTES, Columnar, as_damage
from tfio.data.formats.framed import ready
from tfio.data.formats.source_file import SourceFile
from tfio.data.formats.stream import AHEAD_BYTES
from tfio.errors import DataLossError
from tfio.fs.source import Source

_FOOTER_BYTES = 64 << 10  # What Arrow reads first.
_WHOLE_GROUP_BYTES = 8 * TASK_BYTES  # A larger row group is decoded in order, a slice at a time.
_PAGE_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class _Group:
    """The wanted part of a row group."""

    number: int
    row: int
    """The number, in the file, of the group's first row."""
    start: int
    stop: int
    ranges: list[tuple[int, int]]
    row_bytes: float
    """Decoded, by estimate."""


class Parquet(Columnar):
    name = "parquet"

    def find_schema(self, source: Source) -> pa.Schema | None:
        file = _open(SourceFile(source))
        return self.chosen(file.schema_arrow, source.label) if file.metadata.num_rows else None

    def quick_index(self, source: Source) -> ShardIndex:
        metadata = _open(SourceFile(source)).metadata
        counts = np.array([metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)], np.int64)
        return ShardIndex(int(counts.sum()), (counts.cumsum() - counts)[counts > 0])

    def scan_index(self, source: Source) -> ShardIndex:
        return self.quick_index(source)

    def seekable(self, index: ShardIndex) -> bool:
        return True

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        source.prefetch(max(0, source.size - _FOOTER_BYTES), _FOOTER_BYTES)
        if start == 0 and self.selection.names is None:
            source.prefetch(0, AHEAD_BYTES)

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
            file = _open(SourceFile(source))
        except DataLossError as error:
            if not skip_errors:
                raise
            yield ready(Skipped(None, error))
            return
        if not file.metadata.num_rows:
            return
        schema = self.chosen(file.schema_arrow, source.label)
        names = set(schema.names)
        leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in names]
        groups = list(_groups(file.metadata, leaves, start, stop))
        source.stream()
        for group in _fetched_ahead(source, groups):
            pieces = self._pieces(source, file.metadata, schema, leaves, group, skip_errors)
            if group.stop * group.row_bytes <= _WHOLE_GROUP_BYTES:
                yield functools.partial(list, pieces)
            else:
                yield from map(ready, pieces)

    def _pieces(
        self,
        source: Source,
        metadata: pq.FileMetaData,
        schema: pa.Schema,
        leaves: list[int],
        group: _Group,
        skip_errors: bool,
    ) -> Iterator[Piece]:
        stored = SourceFile(source)
        rows = max(1, min(group.stop, int(TASK_BYTES / group.row_bytes)))
        done = 0
        try:
            # Without a buffer, Arrow reads each column chunk whole.
            buffer_bytes = _PAGE_BUFFER_BYTES * (sum(size for _, size in group.ranges) > _WHOLE_GROUP_BYTES)
            reader = _open(stored, metadata, buffer_bytes).reader
            batches = reader.iter_batches(rows, [group.number], leaves, use_threads=False)
            while done < group.stop:
                where = f"{source.label}: record {group.row + done}, in row group {group.number}"
                with as_damage(f"{where} at offset {group.ranges[0][0]}", stored):
                    batch = next(batches, None)
                    if batch is None:
                        raise pa.ArrowInvalid("the group has fewer rows than the footer says")
                    batch.validate(full=True)
                first, last = max(group.start - done, 0), min(group.stop - done, len(batch))
                done += len(batch)
                if first < last:
                    yield self.finish(batch.slice(first, last - first), schema, source.label)
        except DataLossError as error:
            if not skip_errors:
                raise
            yield Skipped(group.stop - max(done, group.start), error)


def _open(
    stored: SourceFile, metadata: pq.FileMetaData | None = None, buffer_bytes: int = 0
) -> pq.ParquetFile:
    with as_damage(f"{stored.source.label}: the Parquet footer cannot be read", stored):
        return pq.ParquetFile(
            stored.for_arrow(),
            metadata=metadata,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def _groups(metadata: pq.FileMetaData, leaves: list[int], start: int, stop: int | None) -> Iterator[_Group]:
    row = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        count = group.num_rows
        first, last = max(start - row, 0), count if stop is None else min(stop - row, count)
        if first < last:
            chunks = [group.column(leaf) for leaf in leaves]
            ranges = [
                (max(0, chunk.dictionary_page_offset or chunk.data_page_offset), chunk.total_compressed_size)
                for chunk in chunks
            ]
            # Encoded sizes understate repeated values, which take a few bytes each once decoded.
            size_bytes = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
            yield _Group(number, row, first, last, ranges, max(1, size_bytes / count))
        row += count


def _fetched_ahead(source: Source, groups: list[_Group]) -> Iterator[_Group]:
    """Yields each group once its ranges, and as many later ones as the budget allows, are on their way."""
    spans: deque[list[int]] = deque()  # First group, last group, start and end of adjacent ranges.
    for place, group in enumerate(groups):
        for offset, size_bytes in group.ranges:
            joins = spans and 0 <= offset - spans[-1][3] < source.block_size // 16
            if joins and spans[-1][3] - spans[-1][2] < AHEAD_BYTES // 4:
                spans[-1][1], spans[-1][3] = place, offset + size_bytes
            else:
                spans.append([place, place, offset, offset + size_bytes])
    asked: deque[tuple[int, int]] = deque()  # Last group and size of spans on their way.
    asked_bytes = 0
    for place, group in enumerate(groups):
        while spans and spans[0][1] < place:
            spans.popleft()
        while asked and asked[0][0] < place:
            asked_bytes -= asked.popleft()[1]
        while spans and asked_bytes < AHEAD_BYTES:
            _, last, offset, end = spans[0]
            reached = source.prefetch(offset, end - offset)
            asked.append((last, reached - offset))
            asked_bytes += reached - offset
            if reached < min(end, source.size):
                spans[0][2] = reached
                break
            spans.popleft()
        yield group
