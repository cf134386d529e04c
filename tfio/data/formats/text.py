"""What the text formats share: finding records, and finding the one that a parser refuses."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from tfio.data.formats.arrays import Positions, gather
from tfio.data.formats.base import Piece, Skipped
from tfio.data.formats.framed import Chunk, Framed, Window
from tfio.data.formats.stream import Bytes
from tfio.errors import DataLossError

MAX_RECORD_BYTES = 256 << 20
MAX_RECORD_LINES = 1 << 22  # The place of each is kept, in several arrays.
SPACE = b" \t"
_LF, _CR = b"\n\r"
_SCAN_BYTES = 8 << 20  # A long line is searched in parts, whose temporaries are reused.


class BadRecord(Exception):
    """Some record among those given to a parser is bad. Given one record, the message says how."""


@dataclass(frozen=True)
class Records:
    """Ranges of a buffer, without their line ends. Only blank lines lie between them."""

    label: str
    data: Bytes
    starts: Positions
    ends: Positions
    offset: int
    """Of the buffer, in the file's content."""
    line: int | None
    """The number of the buffer's first line, if the file was read from its start."""

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice) -> Records:
        return replace(self, starts=self.starts[rows], ends=self.ends[rows])

    def raw(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]].tobytes()

    def stretch(self) -> Bytes:
        """From the first record to the last, with all that lies between."""
        return self.data[self.starts[0] : self.ends[-1]]

    def block_bytes(self) -> int:
        """Arrow's parsers are quickest on blocks that fit a core's cache, but a block must hold a record."""
        return max(256 << 10, 2 * int(np.diff(self.starts, append=self.ends[-1]).max()) + 2)

    def values(self) -> pa.Array:
        return gather(self.data, self.starts, self.ends)

    def place(self, row: int = 0) -> str:
        """Where a record is, for a message."""
        start = int(self.starts[row])
        if self.line is None:
            return f"offset {self.offset + start}"
        return f"offset {self.offset + start} (line {self.line + len(_line_ends(self.data[:start])[0])})"

    def text(self, row: int = 0, encoding: str = "utf-8") -> str:
        try:
            return self.raw(row).decode(encoding)
        except UnicodeDecodeError as error:
            raise BadRecord(
                f"the byte {error.object[error.start]:#x} is not {encoding.upper()}; save the file as UTF-8"
            ) from None

    @contextmanager
    def blamed(self, kind: type[Exception] = DataLossError) -> Iterator[None]:
        """Reports a `BadRecord` at the place of the first record."""
        try:
            yield
        except BadRecord as bad:
            raise kind(f"{self.label}: at {self.place()}: {bad}") from None


class TypedText(Framed):
    """A text format with columns, whose types the user states or the first file shows."""

    sample_bytes = 1 << 20
    """Types are told from this much of the first file."""

    def __init__(self, types: Mapping[str, str | pa.DataType] | None) -> None:
        self.types: dict[str, pa.DataType] = {
            name: pa.type_for_alias(kind) if isinstance(kind, str) else kind
            for name, kind in (types or {}).items()
        }


def split(
    window: Window,
    *,
    blank: bytes | None = SPACE,
    unquoted: Callable[[Bytes, Positions], npt.NDArray[np.bool_]] | None = None,
) -> Iterator[Records]:
    """Cuts at LF, CRLF and CR, and leaves out a byte order mark and lines of nothing but `blank`.

    `unquoted` tells which of a buffer's line ends do end a record.
    """
    line = None if window.offset else 1
    used = 0
    while not window.last:
        window.advance(used, MAX_RECORD_BYTES)
        used = 0
        if not window.offset and window.data[:3].tobytes() == codecs.BOM_UTF8:
            used = 3
        data, offset = window.data[used:], window.offset + used
        # A CR at the very end may be half of a CRLF.
        held_back = not window.last and len(data) and data[-1] == _CR
        every_end, nexts = _line_ends(data[:-1] if held_back else data)
        ends, too_tall = every_end, np.arange(0)
        if unquoted is not None:
            real = np.flatnonzero(unquoted(data, ends))
            if len(ends) > MAX_RECORD_LINES:
                too_tall = np.flatnonzero(np.diff(real, prepend=-1, append=len(ends)) > MAX_RECORD_LINES)
            ends, nexts = ends[real], nexts[real]
        whole = int(nexts[-1]) if len(nexts) else 0
        starts = np.concatenate([[0], nexts])
        ends = np.concatenate([ends, [len(data)]])
        too_long = np.flatnonzero(ends - starts > MAX_RECORD_BYTES)
        for over, limit in [(too_long, f"{MAX_RECORD_BYTES} bytes"), (too_tall, f"{MAX_RECORD_LINES} lines")]:
            if over.size:
                where = Records(window.label, data, starts, ends, offset, line).place(over[0])
                raise DataLossError(
                    f"{window.label}: the record at {where} is over the limit of {limit};"
                    " a quote may be left open, or the file may not be text"
                )
        if not window.last or whole == len(data):
            starts, ends = starts[:-1], ends[:-1]
        if blank is not None:
            starts, ends = _without_blanks(data, starts, ends, blank)
        if len(starts):
            yield Records(window.label, data, starts, ends, offset, line)
        if line is not None:
            line += int(every_end.searchsorted(whole))
        used += whole


def _line_ends(data: Bytes) -> tuple[Positions, Positions]:
    """Where each line ends, and where the next starts."""
    low = np.concatenate(
        [_breaks(data[at : at + _SCAN_BYTES]) + at for at in range(0, len(data) or 1, _SCAN_BYTES)]
    )
    found = data[low]
    if not (found == _CR).any():
        return low, low + 1
    pairs = (found[:-1] == _CR) & (found[1:] == _LF) & (np.diff(low) == 1)
    return low[np.concatenate([[True], ~pairs])], low[np.concatenate([~pairs, [True]])] + 1


def _breaks(data: Bytes) -> Positions:
    low = data <= _CR
    if 8 * np.count_nonzero(low) > len(data):  # Hardly text, and their places would take far more memory.
        return np.flatnonzero((data == _LF) | (data == _CR))
    places = np.flatnonzero(low)
    found = data[places]
    breaks: Positions = places[(found == _LF) | (found == _CR)]
    return breaks


def _without_blanks(
    data: Bytes, starts: Positions, ends: Positions, blank: bytes
) -> tuple[Positions, Positions]:
    kept = np.flatnonzero(ends > starts)
    starts, ends = starts[kept], ends[kept]
    is_blank = np.zeros(256, bool)
    is_blank[list(blank)] = True
    doubtful = np.flatnonzero(is_blank[data[starts]] & is_blank[data[ends - 1]])
    view = data.data
    dropped = [
        row
        for row, start, end in zip(doubtful, starts[doubtful].tolist(), ends[doubtful].tolist(), strict=True)
        if not view[start:end].tobytes().strip(blank)
    ]
    return (np.delete(starts, dropped), np.delete(ends, dropped)) if dropped else (starts, ends)


class TextChunk(Chunk):
    def __init__(self, records: Records, row: int, parse: Callable[[Records], pa.RecordBatch]) -> None:
        self.offsets = records.starts + records.offset
        self._records = records
        self._row = row
        self._parse = parse

    def decode(self, start: int, stop: int, skip_errors: bool) -> list[Piece]:
        records = self._records[start:stop]
        try:
            return [self._parse(records)]
        except BadRecord as bad:
            if len(records) == 1:
                error = DataLossError(
                    f"{records.label}: record {self._row + start} at {records.place()}: {bad}"
                )
                if not skip_errors:
                    raise error from None
                return [Skipped(1, error)]
        middle = (start + stop) // 2
        return self.decode(start, middle, skip_errors) + self.decode(middle, stop, skip_errors)


def text_chunks(
    found: Iterator[Records], row: int, parse: Callable[[Records], pa.RecordBatch]
) -> Iterator[Chunk]:
    for records in found:
        yield TextChunk(records, row, parse)
        row += len(records)
