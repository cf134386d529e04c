"""Flat files of token numbers, as `array.tofile()` writes them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from tfio.data.formats.arrays import numbers, shaped
from tfio.data.formats.npy import read_header
from tfio.data.formats.rows import FixedRows, Layout
from tfio.data.formats.stream import allocate, read_exactly
from tfio.errors import DataLossError
from tfio.fs.source import Source

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class Tokens(FixedRows):
    """Cuts each file into samples of `length` tokens, in the column `tokens`. A shorter rest is left out.

    A sample starts every `stride` tokens; by default, samples neither overlap nor leave gaps.
    `header_bytes` are passed over at the start of each file.
    """

    name = "tokens"

    def __init__(
        self, dtype: npt.DTypeLike, length: int, *, stride: int | None = None, header_bytes: int = 0
    ) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.length = operator.index(length)
        self.stride = self.length if stride is None else operator.index(stride)
        self.header_bytes = operator.index(header_bytes)
        if self.dtype.kind not in "iu":
            raise ValueError(f'tokens have an integer dtype, such as "uint16" or "uint32", not {dtype!r}')
        if min(self.length, self.stride) < 1 or self.header_bytes < 0:
            raise ValueError(f"length and stride must be positive, and header_bytes not negative: {self!r}")

    def __repr__(self) -> str:
        options = f"stride={self.stride}, header_bytes={self.header_bytes}"
        return f"Tokens({str(self.dtype)!r}, {self.length}, {options})"

    @property
    def index_key(self) -> str:
        return repr(self)

    def layout(self, source: Source) -> Layout:
        offset, item_bytes = self._first_byte(source), self.dtype.itemsize
        total, odd = divmod(source.size - offset, item_bytes)
        if odd or total < 0:
            raise DataLossError(
                f"{source.label}: {source.size} bytes, less a header of {offset}, are not a whole number of"
                f" {self.dtype} tokens; the file is cut short, or has another dtype"
            )
        native = self.dtype.newbyteorder("=")

        def load(start: int, stop: int) -> pa.RecordBatch:
            span = (stop - start - 1) * self.stride + self.length
            tokens = read_exactly(
                source, offset + start * self.stride * item_bytes, allocate(span * item_bytes)
            )
            values = tokens.view(self.dtype)
            if self.stride != self.length:
                values = np.lib.stride_tricks.sliding_window_view(values, self.length)[:: self.stride].copy()
            return pa.record_batch({"tokens": shaped(numbers(values), [self.length])})

        schema = pa.schema({"tokens": pa.list_(pa.from_numpy_dtype(native), self.length)})
        count = max(0, (total - self.length) // self.stride + 1)
        return Layout(count, offset, self.length * item_bytes, self.stride * item_bytes, schema, load)

    def _first_byte(self, source: Source) -> int:
        # Names decide here, since tokens can spell any magic number.
        name = source.entry.name.lower()
        if name.endswith(_COMPRESSED):
            raise ValueError(f"{source.label}: a token file cannot be compressed")
        if not name.endswith(".npy") or source.read(0, 6) != np.lib.format.MAGIC_PREFIX:
            return self.header_bytes
        header = read_header(source)
        if header.dtype != self.dtype:
            raise ValueError(
                f"{source.label}: its header says {header.dtype}, but Tokens was given {self.dtype}"
            )
        if header.fortran_order and len(header.shape) > 1:
            raise ValueError(f'{source.label}: is in Fortran order; read its rows with format="npy"')
        return header.size_bytes
