"""Arrow columns as NumPy ones, which are far cheaper to slice for each batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import types

from tfio.data.features import Ragged

Array = npt.NDArray[Any]
Numbers = npt.NDArray[np.int64]

_OBJECT_BYTES = 48  # What Python adds to the content of a bytes or str object.
_LARGE_VALUE_BYTES = 1024
_LONG_ROW = 96  # From this many values a row, copying row by row beats indexing each value.


@dataclass(frozen=True, slots=True)
class Nullable:
    """Numbers or lists of which some are missing. An object array holds None instead."""

    column: Array | Ragged
    valid: npt.NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, rows: slice) -> Nullable:
        return Nullable(self.column[rows], self.valid[rows])


Column = Array | Ragged | Nullable
"""Bytes, text and all else that NumPy has no type for are object arrays. Each column is writable."""


def from_arrow(array: pa.Array) -> Column:
    """Shares the array's memory where it can."""
    kind = array.type
    column: Array | Ragged
    if (dtype := _number_type(kind.id, kind)) is not None:
        column = _view(array, dtype, len(array))
    elif isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and not array.null_count and len(array):
            return np.array(array.to_numpy_ndarray(), order="C")
        return _reshaped(from_arrow(array.storage), (len(array), *kind.shape))
    elif isinstance(kind, pa.BaseExtensionType):
        return from_arrow(array.storage)
    elif types.is_dictionary(kind):
        return from_arrow(array.dictionary_decode())
    elif types.is_boolean(kind):
        bits = np.frombuffer(array.buffers()[1] or b"", np.uint8)
        column = np.unpackbits(bits, bitorder="little")[array.offset :][: len(array)].view(np.bool_)
    elif types.is_timestamp(kind) or types.is_duration(kind) or types.is_date(kind):
        unit = "D" if types.is_date32(kind) else getattr(kind, "unit", "ms")
        ticks = _view(array, np.dtype(f"i{kind.byte_width}"), len(array))
        times = ticks.astype(f"{'m' if types.is_duration(kind) else 'M'}8[{unit}]")
        if array.null_count:
            times[~_validity(array)] = "NaT"
        return times
    elif types.is_fixed_size_list(kind):
        values = from_arrow(_fixed_values(array))
        if isinstance(values, Ragged) or isinstance(getattr(values, "column", None), Ragged):
            column = Ragged(values, np.arange(len(array) + 1) * kind.list_size)
        else:
            shape = (len(array), kind.list_size, *_plain(values).shape[1:])
            if isinstance(values, Nullable) and not array.flatten().null_count:
                values = values.column  # Only whole rows are missing.
            if isinstance(values, Nullable):
                return _reshaped(values, shape)
            column = _plain(values).reshape(shape)
    elif types.is_list(kind) or types.is_large_list(kind):
        values, offsets = _list_parts(array)
        column = Ragged(from_arrow(values), offsets)
    else:
        return np.fromiter(array.to_pylist(), object, len(array))
    return Nullable(column, _validity(array)) if array.null_count else column


def has_large_views(array: pa.Array) -> bool:
    """Whether the array points into what was read, and no value is small or missing."""
    if not isinstance(array, pa.BinaryViewArray) or array.null_count or not len(array):
        return False
    return bool(_views(array)[:, 0].min() >= _LARGE_VALUE_BYTES)


def as_buffers(array: pa.Array) -> Array | None:
    """Large values as buffers that point into what was read, if they are most of it.

    A shuffle then holds the blocks that were read. A window of `bytes` would be faulted in page by page.
    """
    if not has_large_views(array):
        return None
    views, data = _views(array), array.buffers()[2:]
    if 4 * int(views[:, 0].sum()) < 3 * sum(buffer.size for buffer in data):
        return None
    buffers = (data[number].slice(offset, size) for size, _, number, offset in views.tolist())
    return np.fromiter(buffers, object, len(array))


def row_bytes(array: pa.Array) -> Numbers | int:
    """About how much memory each row takes once converted. It depends on that row alone."""
    kind = array.type
    if (dtype := _number_type(kind.id, kind)) is not None:
        return dtype.itemsize
    if isinstance(kind, pa.BaseExtensionType):
        return row_bytes(array.storage)
    if types.is_dictionary(kind):
        return row_bytes(array.dictionary_decode())
    if types.is_fixed_size_list(kind):
        each = row_bytes(_fixed_values(array))
        size: int = kind.list_size
        return each * size if isinstance(each, int) else each.reshape(len(array), size).sum(axis=1)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        values, offsets = _list_parts(array)
        each = row_bytes(values)
        return np.diff(offsets * each if isinstance(each, int) else running_total(each)[offsets])
    if types.is_struct(kind):
        return sum(map(row_bytes, array.flatten()), 4 * _OBJECT_BYTES)
    if types.is_binary_view(kind) or types.is_string_view(kind):
        sizes = _views(array)[:, 0].astype(np.int64) + _OBJECT_BYTES
        return sizes * _validity(array) if array.null_count else sizes
    if is_text(kind):
        sizes = np.diff(_offsets(array)) + _OBJECT_BYTES
        return sizes * _validity(array) if array.null_count else sizes
    if types.is_fixed_size_binary(kind):
        return int(kind.byte_width) + _OBJECT_BYTES
    return 0 if types.is_null(kind) else 8


def running_total(sizes: Sequence[int] | Numbers) -> Numbers:
    """The sum of what comes before each place, and then of all."""
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=totals[1:])
    return totals


def as_batch(column: Column) -> Any:
    """What users get for several rows."""
    if isinstance(column, np.ndarray):
        return column.tolist() if column.dtype.hasobject else column
    if isinstance(column, Ragged):
        return Ragged(as_batch(column.values), column.offsets)
    inner, valid = column.column, column.valid
    if isinstance(inner, Ragged) or inner.dtype.hasobject or valid.all():
        return as_batch(inner)
    missing = np.broadcast_to(~valid.reshape(valid.shape + (1,) * (inner.ndim - valid.ndim)), inner.shape)
    if inner.dtype.kind == "f":
        return np.where(missing, inner.dtype.type("nan"), inner)
    return np.ma.MaskedArray(np.where(missing, np.zeros((), inner.dtype), inner), missing.copy())


def as_sample(column: Column, row: int) -> Any:
    """What users get for one row. Arrays are copies, so that keeping a sample keeps nothing else."""
    if isinstance(column, Nullable):
        if column.valid.ndim > 1:
            return as_batch(column[row : row + 1])[0]
        return as_sample(column.column, row) if column.valid[row] else None
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return column[row]
    value = as_batch(column[row])
    return value.copy() if isinstance(value, np.ndarray) else value


def is_ragged(column: Column) -> bool:
    return isinstance(column.column if isinstance(column, Nullable) else column, Ragged)


def is_blank(column: Column) -> bool:
    """Whether every row is missing."""
    if isinstance(column, Nullable):
        return not column.valid.any()
    return isinstance(column, np.ndarray) and column.dtype.hasobject and all(v is None for v in column)


def describe(column: Column) -> str:
    """The type, in words. Columns can be joined if theirs are equal."""
    if isinstance(column, Nullable):
        return describe(column.column)
    if isinstance(column, Ragged):
        return f"a list of {describe(column.values)}"
    name = "bytes or text" if column.dtype.hasobject else str(column.dtype)
    return f"{name}{list(column.shape[1:])}" if column.ndim > 1 else name


def blank(like: Column, rows: int) -> Column:
    """Missing rows of another column's type."""
    if isinstance(like, Nullable):
        return blank(like.column, rows)
    if isinstance(like, Ragged):
        return Nullable(Ragged(like.values[:0], np.zeros(rows + 1, np.int64)), np.zeros(rows, np.bool_))
    if like.dtype.hasobject and like.ndim == 1:
        return np.empty(rows, object)
    return Nullable(np.zeros((rows, *like.shape[1:]), like.dtype), np.zeros(rows, np.bool_))


def concat(parts: Sequence[Any]) -> Column:
    """Raises `TypeError` if the types differ."""
    first = parts[0]
    if all(type(part) is np.ndarray for part in parts):
        try:
            return np.concatenate(parts, casting="no")
        except ValueError as error:
            raise TypeError(str(error)) from None
    if any(isinstance(part, Nullable) for part in parts):
        inner: Any = concat([part.column if isinstance(part, Nullable) else part for part in parts])
        shape = max((part.valid.shape[1:] for part in parts if isinstance(part, Nullable)), key=len)
        return Nullable(inner, np.concatenate([_valid_in_shape(part, shape) for part in parts]))
    if not all(isinstance(part, Ragged) for part in parts):
        raise TypeError(f"not all are {describe(first)}")
    offsets = running_total(np.concatenate([part.lengths for part in parts]))
    return Ragged(concat([part.values for part in parts]), offsets)


def take(column: Any, rows: Numbers) -> Any:
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    if isinstance(column, Nullable):
        return Nullable(take(column.column, rows), column.valid[rows])
    starts, stops = column.offsets[rows], column.offsets[rows + 1]
    offsets = running_total(stops - starts)
    if isinstance(column.values, np.ndarray) and offsets[-1] > _LONG_ROW * len(rows):
        each = [column.values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        return Ragged(np.concatenate(each), offsets)
    places = np.repeat(starts - offsets[:-1], stops - starts)
    places += np.arange(len(places))
    return Ragged(take(column.values, places), offsets)


def scatter(parts: Sequence[Any], places: Numbers, sources: Numbers) -> Column:
    """Joins the parts so that row `i` lands at `places[i]`. `sources` is the inverse of `places`."""
    first = parts[0]
    alike = all(
        type(part) is np.ndarray and part.dtype == first.dtype and part.shape[1:] == first.shape[1:]
        for part in parts
    )
    if not alike or first.ndim == 1:
        joined: Column = take(concat(parts), sources)
        return joined
    # Wide rows are copied once, not twice.
    column = np.empty((len(places), *first.shape[1:]), first.dtype)
    for part, (start, stop) in zip(parts, pairwise(running_total([len(p) for p in parts])), strict=True):
        column[places[start:stop]] = part
    return column


_NUMBER_TYPES: dict[int, np.dtype[Any] | None] = {}


def _number_type(type_id: int, kind: pa.DataType) -> np.dtype[Any] | None:
    if type_id not in _NUMBER_TYPES:
        is_number = types.is_integer(kind) or types.is_floating(kind)
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        _NUMBER_TYPES[type_id] = np.dtype(f"{letter}{kind.byte_width}") if is_number else None
    return _NUMBER_TYPES[type_id]


def is_text(kind: pa.DataType) -> bool:
    return kind in _text_types()


@functools.cache
def _text_types() -> tuple[pa.DataType, ...]:
    return pa.large_binary(), pa.binary(), pa.large_string(), pa.string(), pa.binary_view(), pa.string_view()


def _view(array: pa.Array, dtype: np.dtype[Any], count: int) -> Array:
    """The array's second buffer. `to_numpy` would be read-only, many times slower, and import pandas."""
    if not len(array):
        return np.zeros(count, dtype)
    view = np.frombuffer(array.buffers()[1], dtype, count, array.offset * dtype.itemsize)
    flags = view.flags
    return view if flags.writeable and flags.aligned else view.copy()


def _views(array: pa.Array) -> Array:
    """For each value, its length, its first bytes, and unless it is tiny its buffer's number and offset."""
    if not len(array):
        return np.zeros((0, 4), np.int32)
    return np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset).reshape(-1, 4)


def _offsets(array: pa.Array) -> Numbers:
    kind = array.type
    large = types.is_large_list(kind) or types.is_large_binary(kind) or types.is_large_string(kind)
    return _view(array, np.dtype(np.int64 if large else np.int32), len(array) + 1).astype(np.int64)


def _list_parts(array: pa.Array) -> tuple[pa.Array, Numbers]:
    offsets = _offsets(array)
    if array.null_count and np.diff(offsets)[~_validity(array)].any():
        return array.flatten(), running_total(np.diff(offsets) * _validity(array))
    return array.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0]


def _fixed_values(array: pa.Array) -> pa.Array:
    return array.values.slice(array.offset * array.type.list_size, len(array) * array.type.list_size)


def _validity(array: pa.Array) -> npt.NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(np.bool_)


def _plain(column: Any) -> Array:
    plain: Array = getattr(column, "column", column)
    return plain


def _reshaped(column: Any, shape: tuple[int, ...]) -> Column:
    if not isinstance(column, Nullable):
        return _plain(column).reshape(shape)
    inner = _plain(column)
    if column.valid.shape == shape[:1]:
        return Nullable(inner.reshape(shape), column.valid)
    return Nullable(inner.reshape(shape), _valid_in_shape(column, inner.shape[1:]).reshape(shape))


def _valid_in_shape(column: Column, row_shape: tuple[int, ...]) -> npt.NDArray[np.bool_]:
    """Validity by row, or by value if some column has gaps within its rows."""
    valid = column.valid if isinstance(column, Nullable) else np.ones(len(column), np.bool_)
    valid = valid.reshape(valid.shape + (1,) * (len(row_shape) + 1 - valid.ndim))
    return np.broadcast_to(valid, (len(column), *row_shape))
