"""Reads part of a tensor, touching only the blocks that hold it."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfio.checkpoint.dtypes import Array
from tfio.checkpoint.files import Files
from tfio.checkpoint.pieces import Fill, read_piece, tasks_for
from tfio.checkpoint.schedule import Task, run_tasks
from tfio.checkpoint.table import Piece, Shape, TensorInfo, strides_of
from tfio.fs.source import Source

_MAX_GATHER_BYTES = 1 << 20
_MAX_GAP_BYTES = 128 << 10  # Reading across more takes longer than a read of its own.


def read_slice(files: Files, tensor: TensorInfo, index: Any) -> Array:
    """As `array[index]` for integers, slices, `...` and `None`, but always a new array."""
    wanted, finish = _select(tensor, index)
    out = np.empty(tuple(map(len, wanted)), tensor.dtype)
    tasks = [task for piece in tensor.pieces for task in _tasks(files, tensor, piece, wanted, out)]
    run_tasks(files, sorted(tasks, key=lambda task: (task.file.url, task.offset)))
    return np.asarray(out[(*finish, ...)], order="C")


def _select(tensor: TensorInfo, index: Any) -> tuple[list[range], list[Any]]:
    """The ascending indices to read on each axis, and the index that turns what was read into the result."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    spare = len(tensor.shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for {tensor.name!r} of shape {tensor.shape}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    wanted: list[range] = []
    finish: list[Any] = []
    for part in parts:
        if part is None:
            finish.append(None)
            continue
        axis = range(tensor.shape[len(wanted)])
        if isinstance(part, slice):
            chosen = axis[part]
            wanted.append(chosen if chosen.step > 0 else chosen[::-1])
            finish.append(slice(None, None, 1 if chosen.step > 0 else -1))
            continue
        if isinstance(part, bool) or np.ndim(part) or not hasattr(part, "__index__"):
            raise TypeError(f"a slice takes integers, slices, ... and None, not {type(part).__name__}")
        if not -len(axis) <= (number := operator.index(part)) < len(axis):
            raise IndexError(f"index {number} is out of bounds for axis {len(wanted)} of {tensor!r}")
        wanted.append(range(axis[number], axis[number] + 1))
        finish.append(0)
    return wanted, finish


def _tasks(files: Files, tensor: TensorInfo, piece: Piece, wanted: list[range], out: Array) -> Iterator[Task]:
    box = piece.box or tuple(map(range, tensor.shape))
    shape = tuple(map(len, box))
    places = [
        slice(bisect.bisect_left(indices, held.start), bisect.bisect_left(indices, held.stop))
        for indices, held in zip(wanted, box, strict=True)
    ]
    out = out[tuple(places)] if places else out
    if not out.size:
        return
    within = [
        slice(indices[place][0] - held.start, indices[place][-1] - held.start + 1, indices.step)
        for indices, place, held in zip(wanted, places, box, strict=True)
    ]
    if out.shape == shape:
        yield from tasks_for([Fill(tensor.name, piece, out)])
    elif piece.decode:
        yield Task(*piece[:3], functools.partial(_decode_part, Fill(tensor.name, piece, out), shape, within))
    else:
        strides = piece.strides or strides_of(shape, out.itemsize)
        offset = piece.offset + sum(part.start * stride for part, stride in zip(within, strides, strict=True))
        steps = tuple(
            part.step * stride if length > 1 else 0
            for part, stride, length in zip(within, strides, out.shape, strict=True)
        )
        most_bytes = min(files.block_bytes(piece.file), _MAX_GATHER_BYTES)
        view = Piece(piece.file, offset, 0, strides=steps, big_endian=piece.big_endian)
        yield from tasks_for(list(_gather(Fill(tensor.name, view, out), most_bytes)))


def _decode_part(fill: Fill, shape: Shape, within: list[slice], source: Source) -> None:
    whole = np.empty(shape, fill.out.dtype)
    read_piece(fill._replace(out=whole), source)
    fill.out[...] = whole[tuple(within)]


def _gather(fill: Fill, most_bytes: int) -> Iterator[Fill]:
    """Splits a strided view into runs without gaps, and ranges too short for a gap to hold a block."""
    name, piece, out = fill
    strides = piece.strides or ()
    spans = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    size = sum(spans) + out.itemsize
    usual = strides_of(out.shape, out.itemsize)
    dense = all(n == 1 or a == b for n, a, b in zip(out.shape, strides, usual, strict=True))
    if dense and out.flags.c_contiguous and not piece.big_endian:
        yield Fill(name, Piece(piece.file, piece.offset, size), out)
        return
    axis = max(range(out.ndim), key=lambda axis: strides[axis] if spans[axis] else -1)
    row_bytes = size - spans[axis]
    sparse = strides[axis] - row_bytes > _MAX_GAP_BYTES
    if size == out.itemsize or (size <= most_bytes and not sparse):
        yield Fill(name, piece._replace(size=size), out)
        return
    rows = 1 if sparse else max(0, most_bytes - row_bytes) // strides[axis] + 1
    for row in range(0, out.shape[axis], rows):
        part = out[(*[slice(None)] * axis, slice(row, row + rows))]
        moved = piece._replace(offset=piece.offset + row * strides[axis])
        yield from _gather(Fill(name, moved, part), most_bytes)
