"""How a CSV file is written: its quoting, delimiter and header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from tfio.data.formats.arrays import Positions
from tfio.data.formats.stream import Bytes
from tfio.data.formats.text import BadRecord

DELIMITERS = ",;\t|"
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: tuple[str, ...]
    body_offset: int
    """Where the header ends, in the file's content."""
    padded: bool
    """The header has a space after each delimiter, so values do too."""


class Quoting:
    """A quote opens a field only at the field's start, as in Arrow's parser; elsewhere it is a character."""

    def __init__(self, quote: str, delimiters: str) -> None:
        self._quote = ord(quote)
        self._borders = np.zeros(256, bool)
        self._borders[list(f"{delimiters}{quote}\r\n".encode())] = True
        mark, border = re.escape(quote), re.escape(delimiters) + r"\r\n"
        self._field = re.compile(
            rf"{mark}(?<![^{border}]{mark})(?:[^{mark}]++|{mark}{mark})*+({mark}?)".encode()
        )

    def outside(self, data: Bytes, places: Positions) -> npt.NDArray[np.bool_]:
        """Which of these places are not within quotes. The data starts with a record."""
        return np.equal(self._edges(data).searchsorted(places) % 2, 0)

    def check(self, data: Bytes) -> None:
        """Arrow would join a field's quoted part to what follows, and close an open quote itself."""
        edges = self._edges(data)
        after = edges[1::2] + 1
        if len(edges) % 2:
            raise BadRecord(
                "a quote is never closed; if quotes are plain characters here, pass Csv(quote=None)"
            )
        if not self._borders[data[after[after < len(data)]]].all():
            raise BadRecord(
                "text follows a closing quote; if quotes are plain characters here, pass Csv(quote=None)"
            )

    def stripped(self, record: bytes) -> bytes:
        return self._field.sub(b"", record)

    def _edges(self, data: Bytes) -> Positions:
        """Opening and closing quotes, in turn."""
        quotes = np.flatnonzero(data == self._quote)
        opening = quotes[::2]
        if self._borders[data[opening[opening > 0] - 1]].all():
            return quotes
        edges = []
        for field in self._field.finditer(data.data):
            edges += [field.start(), field.end() - 1] if field[1] else [field.start()]
        return np.array(edges, np.int64)


def find_delimiter(rows: list[bytes]) -> str:
    """From the first records, without their quoted fields. `BadRecord` blames the first."""
    counts = {mark: [row.count(mark.encode()) for row in rows] for mark in DELIMITERS}
    usual = {mark: Counter(found[1:] or found).most_common(1)[0][0] for mark, found in counts.items()}
    in_header = [mark for mark in DELIMITERS if counts[mark][0]]
    fitting = [mark for mark in in_header if usual[mark] == counts[mark][0]]
    if len(fitting) > 1:
        fitting = [mark for mark in fitting if len(set(counts[mark])) == 1] or fitting
    if len(fitting) > 1:
        raise BadRecord(
            f"both {fitting[0]!r} and {fitting[1]!r} could be the delimiter; pass Csv(delimiter=...)"
        )
    if fitting:
        return fitting[0]
    mark = max(in_header or DELIMITERS, key=usual.__getitem__)
    if usual[mark] > counts[mark][0]:
        raise BadRecord(
            f"this line has {counts[mark][0] + 1} field(s), but {mark!r} splits those below it into"
            f" {usual[mark] + 1}; if it is a title, pass Csv(skip_rows=...), and otherwise Csv(delimiter=...)"
        )
    return mark


def header_names(text: str, delimiter: str, quote: str | None) -> tuple[str, ...]:
    try:
        fields = next(
            csv.reader(
                [text],
                delimiter=delimiter,
                quotechar=quote,
                quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
                skipinitialspace=delimiter != " ",
            )
        )
    except csv.Error as error:
        raise BadRecord(f"the header cannot be read ({error})") from None
    return tuple(field.strip() for field in fields)


def check_header(names: tuple[str, ...]) -> None:
    """Taking a file's first record for a header would lose it."""
    numbers = [name for name in names if re.fullmatch(NUMBER, name)]
    # Columns named 0, 1, 2, ... are what pandas writes for a table without names.
    counted = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    if numbers and not counted and (2 * len(numbers) >= len(names) or any("." in n for n in numbers)):
        raise BadRecord(
            f"the first line has numbers such as {numbers[0]}, so it may not be a header;"
            " pass Csv(names=[...]) if there is none, or Csv(header=True) if it is one"
        )
