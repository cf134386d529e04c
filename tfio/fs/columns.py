"""Read-ahead for a Parquet reader that works through a file object, and so asks for one chunk at a time."""

from __future__ import annotations

import bisect
import io
import sys
from contextlib import suppress
from typing import Any

from tfio.errors import FileChangedError
from tfio.fs.reader import Reader
from tfio.fs.source import Source

SUFFIXES = (".parquet", ".parq", ".pq")
_MOST_GROUPS = 32
_GROWTH = 4  # Row groups asked for ahead, for each one read after the first.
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
        self._asked: dict[int, set[int]] = {}  # For each column read, the groups asked for.

    def _span(self, group: int, column: int) -> tuple[int, int]:
        chunk = self._metadata.row_group(group).column(column)
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        return start, chunk.total_compressed_size

    def before_read(self, offset: int, size_bytes: int) -> bool:
        """Says whether the range holds whole column chunks."""
        group = bisect.bisect_right(self._starts, offset) - 1
        if group < 0 or offset + size_bytes >= self._source.size - 8:
            return False
        whole = False
        columns = range(self._metadata.num_columns)
        first = bisect.bisect_left(columns, offset, key=lambda column: self._span(group, column)[0])
        for column in columns[first:]:
            if sum(self._span(group, column)) > offset + size_bytes:
                break
            self._asked.setdefault(column, set())
            self._groups.add(group)
            whole = True
        if len(self._groups) > 1:
            # Threads make the reads arrive a little out of order, so it also looks back.
            reach = min(_GROWTH * (len(self._groups) - 1), _MOST_GROUPS)
            self._ask(range(max(min(self._groups), group - reach), min(len(self._starts), group + 1 + reach)))
        return whole

    def _ask(self, groups: range) -> None:
        for group in groups:
            for column, asked in self._asked.items():
                if group not in asked:
                    start, size = self._span(group, column)
                    if self._source.prefetch(start, size) < start + size:
                        return
                    asked.add(group)


def _ahead_for(source: Source) -> ColumnAhead | None:
    """Uses pyarrow only if the reader does."""
    if (parquet := sys.modules.get("pyarrow.parquet")) is None:
        return None
    tail = source.read(max(0, source.size - 8), 8)
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] != b"PAR1" or length > min(source.size, _MOST_FOOTER_BYTES):
        return None
    footer = source.read(source.size - length, length)
    try:
        return ColumnAhead(source, parquet.read_metadata(io.BytesIO(b"PAR1" + footer)))
    except Exception:
        return None


class ParquetReader(Reader):
    """Looks at the footer at the first read from the middle of the file. By then it is usually cached."""

    _looked = False
    _ahead: ColumnAhead | None = None
    _next = 0

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > 0:
            offset = self.tell()
            if not self._looked and offset != self._next and offset + size < self.raw.source.size - 8:
                with suppress(FileChangedError):  # The read itself deals with that.
                    self._looked, self._ahead = True, _ahead_for(self.raw.source)
            self._next = offset + size
            if self._ahead is not None and self._ahead.before_read(offset, size):
                # Past the buffer, whose refills would look like the start of a read in order.
                self.raw.pinned_size()
                data = self.raw.source.read(offset, size)
                self.seek(offset + len(data))
                return data
        return super().read(size)
