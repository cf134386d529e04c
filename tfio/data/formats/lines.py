"""Text files, one sample to a line."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from tfio.data.formats.framed import Chunk, Framed, Window
from tfio.data.formats.text import SPACE, BadRecord, Records, split, text_chunks
from tfio.fs.source import Source


class Lines(Framed):
    """UTF-8 lines, in the column `text`. Blank lines are left out unless `keep_blank` is set."""

    name = "text"

    def __init__(self, *, keep_blank: bool = False) -> None:
        self.keep_blank = keep_blank

    @property
    def index_key(self) -> str:
        return "text with blank lines" if self.keep_blank else "text"

    def find_schema(self, source: Source) -> pa.Schema:
        return self.chosen(pa.schema({"text": pa.string()}), source.label)

    def chunks(self, source: Source, window: Window, row: int) -> Iterator[Chunk]:
        return text_chunks(split(window, blank=None if self.keep_blank else SPACE), row, self._parse)

    def _parse(self, records: Records) -> pa.RecordBatch:
        try:
            text = records.values().cast(pa.string())
        except pa.ArrowInvalid as error:
            records.text()
            raise BadRecord(error) from None
        return self.selection.apply(pa.record_batch({"text": text}), records.label)
