"""Read-ahead for a Parquet reader that works through a file object, and so asks for one chunk at a time."""

from __future__ import annotations

import bisect
import io
import sys
from typing import Any

from tfio.fs.reader import Reader
from tfio.fs.source import Source

SUFFIXES = (".parquet", ".parq", ".pq")
_GROWTH = 16  # Row groups asked for ahead, for each one read after the first.
_MOST_FOOTER_BYTES = 64 << 20


class ColumnAhead:
    """Once a second row group is reached, fetches the columns read so far from the groups that follow.

    It only guesses: what it cannot make sense of, it leaves to the reader.
    """

    def __init__(self, source: Source, metadata: Any) -> None:
        self._source = source
        self._metadata = metadata
        self._starts = [self._span(group, 0)[0] for group in range(metadata.num_row_groups)]
        self._groups: set[int] = set()
        self._reached: dict[int, int] = {}  # For each column read, the first group not yet asked for.

    def _span(self, group: int, column: int) -> tuple[int, int]:
        chunk = self._metadata.row_group(group).column(column)
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        return start, chunk.total_compressed_size

    def before_read(self, offset: int, size_bytes: int) -> None:
        group = bisect.bisect_right(self._starts, offset) - 1
        if group < 0 or offset + size_bytes >= self._source.size - 8:
            return
        columns = range(self._metadata.num_columns)
        first = bisect.bisect_left(columns, offset, key=lambda column: self._span(group, column)[0])
        for column in columns[first:]:
            if sum(self._span(group, column)) > offset + size_bytes:
                break
            self._reached.setdefault(column, 0)
            self._groups.add(group)
        stop = min(len(self._starts), group + 1 + _GROWTH * (len(self._groups) - 1))
        if len(self._groups) > 1:
            self._ask(group, stop)

    def _ask(self, first: int, stop: int) -> None:
        for group in range(max(first, min(self._reached.values())), stop):
            for column, reached in self._reached.items():
                if group >= reached:
                    start, size = self._span(group, column)
                    if self._source.prefetch(start, size) < start + size:
                        return
                    self._reached[column] = group + 1


def _ahead_for(source: Source) -> ColumnAhead | None:
    """Uses pyarrow only if the reader does."""
    parquet = sys.modules.get("pyarrow.parquet")
    tail = source.read(max(0, source.size - 8), 8)
    length = int.from_bytes(tail[:4], "little") + 8
    if parquet is None or tail[4:] != b"PAR1" or length > min(source.size, _MOST_FOOTER_BYTES):
        return None
    footer = source.read(source.size - length, length)
    try:
        return ColumnAhead(source, parquet.read_metadata(io.BytesIO(b"PAR1" + footer)))
    except Exception:
        return None


class ParquetReader(Reader):
    """Looks at the footer only after its user has."""

    _footer_read = False
    _looked = False
    _ahead: ColumnAhead | None = None

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > 0:
            offset = self.tell()
            if self._footer_read and not self._looked:
                self._looked, self._ahead = True, _ahead_for(self.raw.source)
            if self._ahead is not None:
                self._ahead.before_read(offset, size)
            self._footer_read |= offset + size == self.raw.source.size and offset > 0
        return super().read(size)
