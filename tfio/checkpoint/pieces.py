"""Reading whole pieces into arrays, with their checksums verified."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfio.checkpoint.dtypes import Array, bytes_of
from tfio.checkpoint.files import read_exactly
from tfio.checkpoint.schedule import Task
from tfio.checkpoint.table import Piece
from tfio.errors import DataLossError
from tfio.fs.source import Source

PART_BYTES = 8 << 20  # One thread's share of a large tensor.
_STRIDE_BYTES = 512 << 10  # Checksummed while it is still in the processor's cache.
_SMALL_BYTES = 32 << 10  # Below this, a second copy costs less than a read of its own.
_BATCH_BYTES = 1 << 20
_BATCH_GAP_BYTES = 4096


class Fill(NamedTuple):
    name: str
    piece: Piece
    out: Array
    """Has the piece's shape. It may be a view into a larger tensor."""


def tasks_for(fills: Sequence[Fill]) -> Iterator[Task]:
    """Given fills in the order of their bytes, splits large ones and gathers small neighbours."""
    batch: list[Fill] = []
    start = end = 0
    batch_file = None
    for fill in fills:
        _, piece, out = fill
        file, offset, size = piece.file, piece.offset, piece.size
        small = size < _SMALL_BYTES and piece.decode is None
        near = start <= offset <= end + _BATCH_GAP_BYTES and offset <= start + _BATCH_BYTES
        if batch and not (small and near and file is batch_file):
            yield Task(batch[0].piece.file, start, end - start, functools.partial(_read_batch, batch, end))
            batch = []
        if small:
            if not batch:
                batch_file, start, end = file, offset, offset
            batch.append(fill)
            if offset + size > end:
                end = offset + size
        elif is_plain(piece) and out.flags.c_contiguous:
            yield from Parts(fill.name, piece, bytes_of(out).data).tasks()
        else:
            yield Task(*piece[:3], functools.partial(read_piece, fill))
    if batch:
        yield Task(batch[0].piece.file, start, end - start, functools.partial(_read_batch, batch, end))


def is_plain(piece: Piece) -> bool:
    return piece.decode is None and piece.strides is None and not piece.big_endian


def read_piece(fill: Fill, source: Source) -> None:
    """Reads a piece of any layout on this thread."""
    name, piece, out = fill
    if (decode := piece.decode) is not None:
        whole = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        with_refetch(source, lambda: decode(source, piece, whole))
        if whole is not out:
            out[...] = whole
    else:
        raw = np.empty(piece.size, np.uint8).data
        with_refetch(source, lambda: _read_verified(name, piece, raw, source))
        unpack(piece, raw, 0, out)


def with_refetch(source: Source, read: Callable[[], None]) -> None:
    """A failed checksum may be the fault of the transport, so cached bytes get a second chance."""
    try:
        read()
    except DataLossError:
        if not source.discard():
            raise
        read()


def check(name: str, piece: Piece, found: int) -> None:
    if piece.checksum is not None and found != piece.checksum.value:
        raise DataLossError(
            f"{piece.file.label}: {name!r} ({piece.size} bytes at offset {piece.offset}) is damaged: "
            f"its {piece.checksum.crc.name} should be {piece.checksum.value:08x}, but is {found:08x}"
        )


class Parts:
    """A byte range that several threads read. The last to finish verifies it. With no `out`, none is kept."""

    def __init__(self, name: str, piece: Piece, out: memoryview | None) -> None:
        self._name = name
        self._piece = piece
        self._out = out
        self._starts = range(0, piece.size or 1, PART_BYTES)
        self._lock = threading.Lock()
        self._crcs: dict[int, int] = {}  # Under _lock; by the start of each finished part.

    def tasks(self) -> Iterator[Task]:
        file, offset, size = self._piece[:3]
        for start in self._starts:
            part_bytes = min(PART_BYTES, size - start)
            yield Task(file, offset + start, part_bytes, functools.partial(self._read, start, part_bytes))

    def _read(self, start: int, size_bytes: int, source: Source) -> None:
        piece = self._piece
        crc = _read_range(piece, start, size_bytes, self._out, source)
        if piece.checksum is None:
            return
        with self._lock:
            self._crcs[start] = crc
            if len(self._crcs) < len(self._starts):
                return
        crc = self._crcs[0]
        for later in self._starts[1:]:
            crc = piece.checksum.crc.join(crc, self._crcs[later], min(PART_BYTES, piece.size - later))
        if crc != piece.checksum.value and source.discard():
            crc = _read_range(piece, 0, piece.size, self._out, source)
        check(self._name, piece, crc)


def _read_range(piece: Piece, start: int, size_bytes: int, out: memoryview | None, source: Source) -> int:
    """Reads part of a piece to the same place in `out`, and returns the part's CRC."""
    checksum, end = piece.checksum, start + size_bytes
    if checksum is None and out is not None:
        read_exactly(source, piece.offset + start, out[start:end])
        return 0
    source.prefetch(piece.offset + start, size_bytes)
    scratch = np.empty(min(size_bytes, _STRIDE_BYTES) if out is None else 0, np.uint8).data
    crc = checksum.seed if checksum and not start else 0
    while start < end:
        stop = min(end, start + _STRIDE_BYTES - (piece.offset + start) % _STRIDE_BYTES)
        view = scratch[: stop - start] if out is None else out[start:stop]
        read_exactly(source, piece.offset + start, view)
        if checksum:
            crc = checksum.crc.update(view, crc)
        start = stop
    return crc


def _read_verified(name: str, piece: Piece, out: memoryview, source: Source) -> None:
    check(name, piece, _read_range(piece, 0, piece.size, out, source))


def _read_batch(fills: list[Fill], end: int, source: Source) -> None:
    start = fills[0].piece.offset
    raw = np.empty(end - start, np.uint8).data

    def read() -> None:
        read_exactly(source, start, raw)
        for name, piece, out in fills:
            at = piece.offset - start
            if checksum := piece.checksum:
                check(name, piece, checksum.crc.update(raw[at : at + piece.size], checksum.seed))
            unpack(piece, raw, at, out)

    with_refetch(source, read)


def unpack(piece: Piece, raw: memoryview, at: int, out: Array) -> None:
    """Copies from the piece's bytes, which start in `raw` at `at`."""
    if out.size:
        dtype = out.dtype.newbyteorder(">") if piece.big_endian else out.dtype
        out[...] = np.ndarray(out.shape, dtype, raw, at, piece.strides)
