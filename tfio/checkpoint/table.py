"""What a format yields: where each tensor's bytes lie. Fetching, slicing and verifying work from this."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tfio.checkpoint.checksums import Checksum
from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.dtypes import Array, DType, name_of, resolve
from tfio.fs.entry import Entry
from tfio.fs.source import Source

Shape = tuple[int, ...]

MAX_RANK = 64  # NumPy's own limit.
MAX_DEPTH = 100  # Of containers within containers.
MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors library; about a million tensors.
LARGE_HEADER_BYTES = 1 << 18
MANY_TENSORS = 4096
MAX_RATIO = 1032  # The most that deflate can compress. No tensor may outgrow its stored bytes by more.


class Piece(NamedTuple):
    """A byte range that holds a tensor, or a box of one. By default: little-endian elements in C order."""

    file: Entry
    offset: int
    size: int
    checksum: Checksum | None = None
    """Of the byte range, unless there is a `decode`."""
    box: tuple[range, ...] | None = None
    """The indices that it holds on each axis, if not all."""
    strides: Shape | None = None
    """In bytes, none of them negative."""
    big_endian: bool = False
    decode: Callable[[Source, Piece, Array], None] | None = None
    """For any other layout: fills a contiguous array with the whole piece, and verifies it."""


class TensorInfo(NamedTuple):
    name: str
    stored_dtype: DType
    """The dtype, or its stand-in."""
    shape: Shape
    pieces: tuple[Piece, ...] = ()
    """They cover each element once."""

    @property
    def dtype(self) -> DType:
        return resolve(self.stored_dtype)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in memory; for strings, the stored size."""
        if self.stored_dtype.hasobject:
            return sum(piece.size for piece in self.pieces)
        return math.prod(self.shape) * self.stored_dtype.itemsize

    def __repr__(self) -> str:
        return f"TensorInfo(name={self.name!r}, dtype={name_of(self.stored_dtype)}, shape={self.shape})"


@dataclass
class Table:
    format: str
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """Numbers, text and the like that are stored beside the tensors."""
    opaque: dict[str, str] = field(default_factory=dict)
    """What is stored but cannot be read, such as a pickled object; each with a description."""
    spans: list[tuple[str, Piece]] = field(default_factory=list)
    """Named byte ranges with a checksum that no tensor's own covers. Reading everything verifies them."""
    files: list[Entry] = field(default_factory=list)
    """All that the checkpoint consists of; an index comes first."""
    is_state: bool = False
    """Whether `metadata` is part of a step's nested state, and not of the file's header."""

    def with_checksums(self, crc32c_by_name: Mapping[str, int]) -> Table:
        """Adds checksums that were stored elsewhere, as `write_safetensors` returned them."""
        tensors = dict(self.tensors)
        with collector_paused(len(tensors) > MANY_TENSORS):
            for name, value in crc32c_by_name.items():
                _, dtype, shape, (piece,) = tensors[name]
                tensors[name] = plain_tensor(name, dtype, shape, *piece[:3], Checksum(value))
        return replace(self, tensors=tensors)


def plain_tensor(
    name: str,
    dtype: DType,
    shape: Shape,
    file: Entry,
    offset: int,
    size: int,
    checksum: Checksum | None = None,
) -> TensorInfo:
    """One that is stored as it is in memory. This takes half the time of the classes' own constructors."""
    piece = tuple.__new__(Piece, (file, offset, size, checksum, None, None, False, None))
    return tuple.__new__(TensorInfo, (name, dtype, shape, (piece,)))


def strides_of(shape: Shape, itemsize: int) -> Shape:
    """The strides of C order, in bytes."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def valid_shape(shape: Any) -> bool:
    """Whether a list or tuple from a file is a shape that NumPy can hold, even with no elements."""
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        return False
    extent = 1
    for length in shape:
        if type(length) is not int or length < 0:
            return False
        extent *= length or 1
    return extent < 1 << 56
