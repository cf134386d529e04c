"""Tells a CSV column's type from some of its values. No value may lose anything by it."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfio.data.formats.arrays import strings
from tfio.data.formats.csv_dialect import NUMBER

_NULLS = pyarrow.csv.ConvertOptions().null_values
_MISSING = strings([word.encode() for word in _NULLS])
WORDS = {
    option: [padded for word in words for padded in (word, f" {word}", f"{word} ", f" {word} ")]
    for option, words in {
        "null_values": _NULLS,
        "true_values": ["true", "True", "TRUE", "1"],
        "false_values": ["false", "False", "FALSE", "0"],
    }.items()
}
"""For Arrow's parser, which trims spaces from numbers but not from these."""
_GROUPED = r"[+-]?[1-9]\d{0,2}([,.' \x{a0}\x{202f}]\d{3})+([.,]\d+)?"


def present(column: pa.ChunkedArray) -> pa.Array:
    """The different values of a column of strings, without those that stand for a missing number."""
    values = pc.utf8_trim(column.unique(), " \t")
    return values.filter(pc.invert(pc.is_in(values, _MISSING)))


def find_decimal(columns: list[pa.Array], label: str) -> str:
    """Files with semicolons come both from places that write 1,5 and from those that write 1.5."""
    doubtful = None
    for values in columns:
        if _matching(values, r"[+-]?[\d.,]+([eE][+-]?\d+)?").false_count:
            continue
        for mark in ",.":
            marked = values.filter(_matching(values, rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?"))
            if _matching(marked, _GROUPED).true_count < len(marked):
                return mark
            doubtful = doubtful or (marked[0].as_py() if len(marked) else None)
    if doubtful:
        raise ValueError(
            f'{label}: {doubtful} could be a fraction or thousands; pass Csv(decimal=",") or Csv(decimal=".")'
        )
    return "."


def find_type(values: pa.Array, decimal: str, name: str, label: str) -> pa.DataType:
    def every(pattern: str) -> bool:
        return bool(_matching(values, pattern).true_count == len(values))

    number = NUMBER.replace(r"\.", f"[{decimal}]")
    if not len(values) or _matching(values, r"[+-]?0\d+").true_count:  # Such as postal codes.
        return pa.string()
    if every(r"-?\d+"):
        return next((kind for kind in (pa.int64(), pa.uint64()) if _fits(values, kind)), pa.string())
    if every(rf"{number}|[+-]?(?i:inf|infinity|nan)"):
        return pa.float64()
    if every("true|True|TRUE|false|False|FALSE"):
        return pa.bool_()
    others = values.filter(pc.invert(_matching(values, number)))
    if every(f"{number}|{_GROUPED}"):
        problem = f"has numbers with separators, such as {others[0].as_py()!r}; save them without, or"
    elif 2 * len(others) < len(values):
        problem = f"is mostly numbers, but has {others[0].as_py()!r:.80}; correct that, or"
    else:
        return pa.string()
    raise ValueError(
        f"{label}: column {name!r} {problem} read it as text with Csv(types={{{name!r}: 'string'}})"
    )


def _matching(values: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _fits(values: pa.Array, kind: pa.DataType) -> bool:
    try:
        values.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True
