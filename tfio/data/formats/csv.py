"""CSV and TSV files."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfio.data.formats import csv_types
from tfio.data.formats.arrays import gather
from tfio.data.formats.columns import VALUE_TYPES
from tfio.data.formats.csv_dialect import (
    DELIMITERS,
    Dialect,
    Quoting,
    check_header,
    find_delimiter,
    header_names,
)
from tfio.data.formats.framed import Chunk, Window
from tfio.data.formats.text import SPACE, BadRecord, Records, TypedText, split, text_chunks
from tfio.errors import DataLossError
from tfio.fs.source import Source

_HEAD_BYTES = 32 << 10
_HEAD_RECORDS = 30


class Csv(TypedText):
    """Each file starts with a header, below `skip_rows` lines, unless `names` names its columns.

    Left unset, the `delimiter` is told from each file, and the `decimal` mark and the `types` from the first.
    `header=True` accepts a header that looks like data; with `names`, it says that there is one to replace.
    """

    name = "csv"

    def __init__(
        self,
        *,
        delimiter: str | None = None,
        quote: str | None = '"',
        decimal: str | None = None,
        names: Sequence[str] | None = None,
        header: bool = False,
        skip_rows: int = 0,
        types: Mapping[str, str | pa.DataType] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(types)
        for option, mark in {"delimiter": delimiter, "quote": quote}.items():
            if mark is not None and not re.fullmatch(r"[\t -~]", mark):
                raise ValueError(f"{option} is one ASCII character, not {mark!r}")
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal is "." or ",", not {decimal!r}')
        if skip_rows < 0:
            raise ValueError(f"skip_rows cannot be negative: {skip_rows}")
        if b'\n",'.decode(encoding, "replace") != '\n",':
            raise ValueError(
                f"the encoding must extend ASCII, which {encoding} does not; save the file as UTF-8"
            )
        self.delimiter = delimiter
        self.quote = quote
        self.decimal = decimal
        self.names = None if names is None else tuple(names)
        self.header = header
        self.skip_rows = skip_rows
        self.encoding = encoding
        self._decimals: dict[str, str] = {}  # By delimiter, as first found.
        self._recent: tuple[object, Dialect | None] = (None, None)  # An entry, for reads at random.

    @property
    def index_key(self) -> str:
        return f"csv {self.delimiter!r} {self.quote!r} {self.skip_rows} {self.names is None or self.header}"

    def find_schema(self, source: Source) -> pa.Schema | None:
        dialect = self._dialect(source)
        if dialect is None:
            return None
        names = self._columns(dialect, source.label)
        values = self._sample(source, dialect, names)
        if values is None:
            return None
        kinds = {
            name: VALUE_TYPES[feature.dtype] for name, feature in (self.selection.features or {}).items()
        }
        kinds = {
            name: pa.string() if kind == pa.binary() else kind for name, kind in kinds.items()
        } | self.types
        if unknown := self.types.keys() - set(dialect.names):
            raise ValueError(f"{source.label}: has no column {min(unknown)!r}, which types= names")
        decimal = self._decimals[dialect.delimiter] = self._decimal(dialect, values, source.label)
        for name in names:
            if name not in kinds:
                kinds[name] = csv_types.find_type(values[name], decimal, name, source.label)
        return pa.schema([(name, kinds[name]) for name in names])

    def chunks(self, source: Source, window: Window, row: int) -> Iterator[Chunk]:
        dialect = self._dialect(source)
        if dialect is None:
            return iter(())
        names = self._columns(dialect, source.label)
        decimal = self.decimal or self._decimals.get(dialect.delimiter)
        if decimal is None:
            decimal = self._decimal(dialect, self._sample(source, dialect, names) or {}, source.label)
        parse = functools.partial(self._parse, dialect, self.schema or _strings(names), decimal)
        return text_chunks(
            self._body(window, dialect), row, lambda r: self.selection.apply(parse(r), r.label)
        )

    def _columns(self, dialect: Dialect, label: str) -> list[str]:
        return self.check_names([name for name in dialect.names if name], label)

    def _decimal(self, dialect: Dialect, values: dict[str, pa.Array], label: str) -> str:
        if self.decimal or dialect.delimiter != ";":
            return self.decimal or "."
        return csv_types.find_decimal(
            [v for name, v in values.items() if self.types.get(name) != pa.string()], label
        )

    def _quoting(self, delimiters: str) -> Quoting | None:
        return None if self.quote is None else Quoting(self.quote, delimiters)

    def _dialect(self, source: Source) -> Dialect | None:
        """None for a file with no text."""
        entry, dialect = self._recent
        if entry is not source.entry:
            dialect = self._find_dialect(source)
            self._recent = (source.entry, dialect)
        return dialect

    def _find_dialect(self, source: Source) -> Dialect | None:
        marks = self.delimiter or DELIMITERS
        quoting = self._quoting(marks)
        found = split(
            Window(source, _HEAD_BYTES, ahead=False),
            blank=None,
            unquoted=quoting.outside if quoting else None,
        )
        lines = itertools.islice(
            (part[n : n + 1] for part in found for n in range(len(part))), self.skip_rows, None
        )
        filled = (line for line in lines if line.raw(0).strip(SPACE + marks.encode()))
        first = next(filled, None)
        if first is None:
            return None
        delimiter = self.delimiter
        if stated := re.fullmatch(rb"sep=([\t -~])[,;\t]*", first.raw(0)):  # Excel's way to say it.
            delimiter, first = delimiter or stated[1].decode(), next(filled, None)
            if first is None:
                return None
        with first.blamed(ValueError):
            text = first.text(encoding=self.encoding)
            if delimiter is None:
                rows = [first.raw(0)]
                with suppress(DataLossError):  # Reading reports it, after the records that come before.
                    rows += (line.raw(0) for line in itertools.islice(filled, _HEAD_RECORDS))
                delimiter = find_delimiter(list(map(quoting.stripped, rows)) if quoting else rows)
            names = self.names or header_names(text, delimiter, self.quote)
            if self.names is None and not self.header:
                check_header(names)
        has_header = self.names is None or self.header
        padded = has_header and 0 < text.count(delimiter) == text.count(delimiter + " ")
        if len(names) > 1 and not names[0]:
            names = ("index", *names[1:])  # As pandas writes a table's index.
        return Dialect(
            delimiter, names, first.offset + int((first.ends if has_header else first.starts)[0]), padded
        )

    def _body(self, window: Window, dialect: Dialect) -> Iterator[Records]:
        quoting = self._quoting(dialect.delimiter)
        for records in split(
            window, blank=SPACE + dialect.delimiter.encode(), unquoted=quoting.outside if quoting else None
        ):
            if body := records[int(records.starts.searchsorted(dialect.body_offset - records.offset)) :]:
                yield body

    def _sample(self, source: Source, dialect: Dialect, names: list[str]) -> dict[str, pa.Array] | None:
        """Each column's values at the start of a file, as text. Reading reports the records left out here."""
        records = next(self._body(Window(source, self.sample_bytes, ahead=False), dialect), None)
        if records is None:
            return None
        parse = functools.partial(self._parse, dialect, _strings(names), ".")
        (chunk,) = text_chunks(iter([records]), 0, parse)
        batches = [
            piece for piece in chunk.decode(0, len(records), True) if isinstance(piece, pa.RecordBatch)
        ]
        if not batches:
            chunk.decode(0, 1, False)
        table = pa.Table.from_batches(batches)
        return {name: csv_types.present(table[name]) for name in names}

    def _parse(self, dialect: Dialect, schema: pa.Schema, decimal: str, records: Records) -> pa.RecordBatch:
        data = _without_gaps(records)
        if quoting := self._quoting(dialect.delimiter):
            quoting.check(np.frombuffer(data, np.uint8))
        # Spreadsheets add columns without a name or values. Typed as null, a value in one is an error.
        names = [name or f"#{place + 1}" for place, name in enumerate(dialect.names)]
        unnamed = (
            []
            if self.selection.names
            else [name for name, given in zip(names, dialect.names, strict=True) if not given]
        )
        kinds = dict(zip(schema.names, schema.types, strict=True)) | dict.fromkeys(unnamed, pa.null())
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=min(records.block_bytes() * (1 if self.encoding == "utf-8" else 3), 2**31 - 1),
                    column_names=names,
                    encoding=self.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter, quote_char=self.quote or False, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=kinds, include_columns=list(kinds), decimal_point=decimal, **csv_types.WORDS
                ),
            )
            if len(table) != len(records):
                raise pa.ArrowInvalid("the record's quotes are malformed")
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise BadRecord(self._explain(records, dialect, error) if len(records) == 1 else "") from None
        columns = [table[name].combine_chunks() for name in schema.names]
        if dialect.padded:
            columns = [
                pc.utf8_trim(column, " ") if column.type == pa.string() else column for column in columns
            ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _explain(self, record: Records, dialect: Dialect, error: Exception) -> str:
        record.text(encoding=self.encoding)
        if counts := re.search(r"Expected (\d+) columns, got (\d+)", str(error)):
            return f"{dialect.delimiter!r} splits it into {counts[2]} field(s), for {counts[1]} columns"
        bad = re.search(
            r"column #(\d+):.*? conversion error to ([^:]+): invalid value ('.*')", str(error), re.DOTALL
        )
        if bad is None:
            return str(error)
        if not (name := dialect.names[int(bad[1])]):
            return (
                f"column {int(bad[1]) + 1} has the value {bad[3][:80]} but no name;"
                " if a title stands above the header, pass Csv(skip_rows=...)"
            )
        return (
            f"column {name!r} is {bad[2]}, which {bad[3][:80]} is not. Types come from the start of"
            f" {self.schema_label}; state them with Csv(types=...) or features="
        )


def _strings(names: list[str]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


def _without_gaps(records: Records) -> pa.Buffer:
    """Arrow passes over empty lines, but not over those of spaces or delimiters."""
    gaps = records.starts[1:] - records.ends[:-1]
    if (gaps <= 2).all():
        return pa.py_buffer(records.stretch())
    joined = gather(records.data, records.starts, np.minimum(records.ends + 1, records.ends[-1]))
    return joined.buffers()[2][: joined.total_values_length]
