"""NumPy's `.npy` files, one sample to each index of the first axis."""

from __future__ import annotations

import functools
import io
import math
import tokenize
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from numpy.lib import format as npy_format

from tfio.data.formats.arrays import numbers, shaped
from tfio.data.formats.rows import FixedRows, Layout
from tfio.data.formats.stream import allocate, read_exactly
from tfio.errors import DataLossError
from tfio.fs.source import Source

MAX_HEADER_BYTES = 64 << 10


@dataclass(frozen=True)
class Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    size_bytes: int


def read_header(source: Source) -> Header:
    """Also checks that the file is as long as the header says."""
    head = io.BytesIO(source.read(0, MAX_HEADER_BYTES))
    try:
        major, _ = npy_format.read_magic(head)
        if major not in (1, 2):
            raise ValueError(f"its version is {major}, and only 1 and 2 are read")
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(head, MAX_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataLossError(
            f"{source.label}: is not a .npy file ({error});"
            " for a flat file of tokens, pass format=tfio.Tokens(dtype, length)"
        ) from None
    if dtype.hasobject:
        raise ValueError(f"{source.label}: holds pickled Python objects, which tfio never loads")
    expected = head.tell() + math.prod(shape) * dtype.itemsize
    if expected != source.size or min(shape, default=0) < 0:
        raise DataLossError(
            f"{source.label}: has {source.size} bytes, but {list(shape)} values of {dtype} make {expected}"
        )
    return Header(dtype, shape, fortran_order, head.tell())


class Npy(FixedRows):
    """Gives the column `data`, or one column for each field of a structured array."""

    name = "npy"

    def layout(self, source: Source) -> Layout:
        header = read_header(source)
        if not header.shape or 0 in header.shape[1:] or not header.dtype.itemsize:
            raise ValueError(f"{source.label}: an array of shape {list(header.shape)} has no rows of values")
        row_bytes = math.prod(header.shape[1:]) * header.dtype.itemsize
        try:
            found = _batch(np.zeros((0, *header.shape[1:]), header.dtype)).schema
        except pa.ArrowException:
            raise ValueError(f"{source.label}: values of type {header.dtype} cannot be read") from None
        by_column = header.fortran_order and len(header.shape) > 1
        return Layout(
            header.shape[0],
            header.size_bytes,
            row_bytes,
            row_bytes,
            found,
            functools.partial(_by_column if by_column else _by_row, source, header),
            in_order=not by_column,
        )


def _by_row(source: Source, header: Header, start: int, stop: int) -> pa.RecordBatch:
    row_bytes = math.prod(header.shape[1:]) * header.dtype.itemsize
    data = read_exactly(source, header.size_bytes + start * row_bytes, allocate((stop - start) * row_bytes))
    return _batch(data.view(header.dtype).reshape(-1, *header.shape[1:]))


def _by_column(source: Source, header: Header, start: int, stop: int) -> pa.RecordBatch:
    count, *shape = header.shape
    item_bytes = header.dtype.itemsize
    data = allocate(math.prod(shape) * (stop - start) * item_bytes)
    for column, out in enumerate(data.reshape(math.prod(shape), -1)):
        read_exactly(source, header.size_bytes + (column * count + start) * item_bytes, out)
    return _batch(data.view(header.dtype).reshape(stop - start, *shape, order="F"))


def _batch(rows: npt.NDArray[Any]) -> pa.RecordBatch:
    fields = {name: rows[name] for name in rows.dtype.names or ()} or {"data": rows}
    return pa.record_batch(
        {name: shaped(numbers(values), values.shape[1:]) for name, values in fields.items()}
    )
