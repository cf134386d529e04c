"""Arrow IPC, as a file (Feather 2) or as a stream (what Hugging Face `datasets` saves)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tfio.data.formats.base import ShardIndex, Skipped, Task
from tfio.data.formats.columns import TASK_BYTES, Columnar, as_damage
from tfio.data.formats.framed import ready
from tfio.data.formats.source_file import SourceFile
from tfio.data.formats.stream import AHEAD_BYTES
from tfio.errors import DataLossError
from tfio.fs.readahead import ReadAhead
from tfio.fs.source import Source


class _Reader:
    """Gives a file's record batches in order, from any of them."""

    def __init__(self, source: Source, *, ahead: bool = False, fields: list[int] | None = None) -> None:
        self._stored = SourceFile(source, ReadAhead(source, AHEAD_BYTES) if ahead else None)
        self.offset = 0
        """In a stream, that of the batch last read."""
        self.has_footer = source.read(0, 6) == b"ARROW1"
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        with as_damage(f"{source.label}: is not a whole Arrow IPC file", self._stored):
            open_file = pa.ipc.open_file if self.has_footer else pa.ipc.open_stream
            self._reader = open_file(self._stored.for_arrow(), options=options)
            self.schema: pa.Schema = self._reader.schema

    def batches(self, row: int = 0, number: int = 0, offset: int | None = None) -> Iterator[pa.RecordBatch]:
        """A file starts at the batch with this `number`, and a stream at the batch at `offset`."""
        stored, label = self._stored, self._stored.source.label
        if offset is not None:
            stored.seek(offset)
        while not (self.has_footer and number >= self._reader.num_record_batches):
            self.offset = stored.tell()
            place = f"in batch {number}" if self.has_footer else f"at offset {self.offset}"
            with as_damage(f"{label}: record {row} {place}", stored):
                batch = self._reader.get_batch(number) if self.has_footer else next(self._reader, None)
                if batch is None:
                    if stored.tell() == self.offset:
                        raise pa.ArrowInvalid("the stream is cut short: it has no end marker")
                    if stored.tell() < stored.source.size:
                        raise pa.ArrowInvalid("data follows the end of the stream")
                    return
                batch.validate(full=True)
            yield batch
            row += len(batch)
            number += 1

    @property
    def has_dictionaries(self) -> bool:
        """In a stream, they come once for many batches, which so cannot be read alone."""
        return bool(self._reader.stats.num_dictionary_batches)


class Arrow(Columnar):
    name = "arrow"

    def find_schema(self, source: Source) -> pa.Schema:
        return self.chosen(_Reader(source).schema, source.label)

    def scan_index(self, source: Source) -> ShardIndex:
        """Reading can start at any batch. In a file with a footer, `offsets` holds the batches' numbers."""
        reader = _Reader(source)
        narrowest = min(range(len(reader.schema)), key=lambda n: _width(reader.schema.types[n]), default=0)
        reader = _Reader(source, ahead=True, fields=[narrowest])
        found = [(len(batch), reader.offset) for batch in reader.batches()]
        counts, offsets = np.array(found, np.int64).reshape(-1, 2).T
        if reader.has_footer:
            offsets = np.arange(len(counts))
        elif reader.has_dictionaries:
            return ShardIndex(int(counts.sum()))
        return ShardIndex(int(counts.sum()), (counts.cumsum() - counts)[counts > 0], offsets[counts > 0])

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        source.prefetch(max(0, source.size - 1), 1)
        source.prefetch(0, AHEAD_BYTES if start == 0 and self.selection.names is None else 1)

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
        try:
            reader = _Reader(source)
            schema = self.chosen(reader.schema, source.label)
            fields = sorted(map(reader.schema.get_field_index, schema.names))
            reader = _Reader(source, ahead=stop is None or stop - start > 1, fields=fields)
            row, batches = 0, reader.batches()
            if (
                start
                and index is not None
                and index.rows is not None
                and index.offsets is not None
                and index.count
            ):
                place = index.rows.searchsorted(start, "right") - 1
                row, mark = int(index.rows[place]), int(index.offsets[place])
                batches = reader.batches(row, mark) if reader.has_footer else reader.batches(row, offset=mark)
            for batch in batches:
                last = len(batch) if stop is None else min(stop - row, len(batch))
                step = max(1, len(batch) * TASK_BYTES // max(TASK_BYTES, batch.get_total_buffer_size()))
                for first in range(max(start - row, 0), last, step):
                    yield ready(
                        self.finish(batch.slice(first, min(step, last - first)), schema, source.label)
                    )
                row += len(batch)
                if stop is not None and row >= stop:
                    return
        except DataLossError as error:
            if not skip_errors:
                raise
            yield ready(Skipped(None, error))


def _width(kind: pa.DataType) -> int:
    return int(kind.bit_width) if pa.types.is_primitive(kind) and not pa.types.is_null(kind) else 1 << 20
