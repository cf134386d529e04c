"""Arrow arrays over our own memory. `pyarrow.array` would import pandas, and so delay the first batch."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from tfio.data.formats.stream import Bytes

Positions = npt.NDArray[np.int64]

_INLINE_BYTES = 12  # A view holds a value this short itself, and otherwise its first 4 bytes.
_HEAD = struct.Struct("4s")
_SHORT_VIEW = struct.Struct("<i12s")
_LONG_VIEW = struct.Struct("<i4sii")
_MAX_VIEW_OFFSET = 2**31 - 1


def numbers(values: npt.NDArray[Any]) -> pa.Array:
    """All the values, flat."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).ravel()
    if flat.dtype.kind not in "iuf":
        return pa.array(flat)
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])


def packed(data: object, sizes: Sequence[int] | Positions, kind: pa.DataType) -> pa.Array:
    """Adjacent values, as a `large_binary` or `large_string` array. Nothing checks that strings are UTF-8."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=edges[1:])
    return pa.Array.from_buffers(kind, len(sizes), [None, pa.py_buffer(edges), pa.py_buffer(data)])


def strings(values: Sequence[bytes]) -> pa.Array:
    """Bytes that are not UTF-8 are spelt out."""
    if not (data := b"".join(values)).isascii():
        values = [value.decode(errors="backslashreplace").encode() for value in values]
        data = b"".join(values)
    return packed(data, list(map(len, values)), pa.large_string())


def gather(data: Bytes, starts: Positions, ends: Positions) -> pa.Array:
    """Copies ascending, disjoint ranges into a `large_binary` array."""
    # Arrow sees the ranges and the gaps between them as one array, and takes every other item.
    edges = np.zeros(2 * len(starts) + 1, np.int64)
    edges[1::2], edges[2::2] = starts, ends
    spaced = packed(data, np.diff(edges), pa.large_binary())
    return spaced.take(numbers(np.arange(1, len(edges), 2)))


def views(data: Bytes, ranges: Sequence[tuple[int, int] | None]) -> pa.Array:
    """Ranges of `data`, or nulls, as a `binary_view` array, which copies nothing."""
    memory, short, long = data.data, _SHORT_VIEW.pack, _LONG_VIEW.pack
    # Offsets have 31 bits, so a larger buffer is given several times, from further in.
    buffers = [memory[start:] for start in range(0, len(data), _MAX_VIEW_OFFSET)]
    head = _HEAD.unpack_from
    items = []
    for found in ranges:
        start, end = found or (0, 0)
        if end - start <= _INLINE_BYTES:
            items.append(short(end - start, memory[start:end].tobytes()))
        else:
            items.append(
                long(end - start, head(memory, start)[0], start // _MAX_VIEW_OFFSET, start % _MAX_VIEW_OFFSET)
            )
    validity = None
    if None in ranges:
        validity = pa.py_buffer(np.packbits([found is not None for found in ranges], bitorder="little"))
    return pa.Array.from_buffers(
        pa.binary_view(), len(ranges), [validity, *map(pa.py_buffer, [b"".join(items), *buffers])]
    )


def shaped(values: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Flat values as rows of one shape."""
    if not shape:
        return values
    if len(shape) == 1:
        return pa.FixedSizeListArray.from_arrays(values, shape[0])
    tensor = pa.fixed_shape_tensor(values.type, list(shape))
    rows = pa.FixedSizeListArray.from_arrays(values, tensor.storage_type.list_size)
    return pa.ExtensionArray.from_storage(tensor, rows)
