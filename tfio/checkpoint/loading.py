"""Loads, streams and verifies the tensors of a table, whatever its format."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.dtypes import STORED, Array, DType, bytes_of, resolve
from tfio.checkpoint.files import Files
from tfio.checkpoint.pieces import Fill, Parts, check, is_plain, tasks_for
from tfio.checkpoint.schedule import Ahead, Task, run_tasks
from tfio.checkpoint.table import MANY_TENSORS, Piece, Shape, Table, TensorInfo
from tfio.errors import DataLossError

Spans = Iterable[tuple[str, Piece]]

_GROUP_BYTES = 32 << 20  # A stream reads this much at a time, so that small tensors share reads and threads.
_GROUP_TENSORS = 4096
_HUGE_PAGE_BYTES = 2 << 20


def load(
    files: Files,
    tensors: Iterable[TensorInfo],
    spans: Spans = (),
    ahead: Ahead | None = None,
) -> dict[str, Array]:
    """New, writable, C-ordered arrays. All checksums of the tensors and of `spans` are verified."""
    return resolved(load_stored(files, tensors, spans, ahead))


def resolved(arrays: dict[str, Array]) -> dict[str, Array]:
    """Replaces stand-in dtypes, in place."""
    for name, array in arrays.items():
        if array.dtype.names:
            arrays[name] = array.view(resolve(array.dtype))
    return arrays


def load_stored(
    files: Files, tensors: Iterable[TensorInfo], spans: Spans = (), ahead: Ahead | None = None
) -> dict[str, Array]:
    """Like `load`, but stand-in dtypes stay."""
    tensors = list(tensors)
    with collector_paused(len(tensors) > MANY_TENSORS):
        arrays, tasks = _plan(tensors)
    if checks := [task for name, span in spans for task in Parts(name, span, None).tasks()]:
        tasks = sorted(tasks + checks, key=lambda task: (task.file.url, task.offset))
    run_tasks(files, tasks, ahead)
    return arrays


def _plan(tensors: list[TensorInfo]) -> tuple[dict[str, Array], list[Task]]:
    arrays: dict[str, Array] = {}
    fills: list[Fill] = []
    for name, dtype, shape, pieces in tensors:
        small = len(pieces) == 1 and pieces[0].size < _HUGE_PAGE_BYTES
        arrays[name] = array = np.empty(shape, dtype) if small else _allocate(shape, dtype)
        for piece in pieces:
            box = piece.box
            out = array[tuple(slice(r.start, r.stop) for r in box)] if box else array
            fills.append(tuple.__new__(Fill, (name, piece, out)))
    for key in ("piece.offset", "piece.file.url"):
        fills.sort(key=operator.attrgetter(key))
    return arrays, list(tasks_for(fills))


def _allocate(shape: Shape, dtype: DType) -> Array:
    """Starts a large array on a huge page. Otherwise its two ends take 512 page faults between them."""
    size_bytes = math.prod(shape) * dtype.itemsize
    # The last huge page is resident whole, which must not add more than a thirty-second.
    if size_bytes < _HUGE_PAGE_BYTES or -size_bytes % _HUGE_PAGE_BYTES > size_bytes // 32 or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(size_bytes + _HUGE_PAGE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _HUGE_PAGE_BYTES)


def in_stored_order(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    return sorted(tensors, key=lambda t: (t.pieces[0].file.url, t.pieces[0].offset) if t.pieces else ("", 0))


def stream(files: Files, tensors: Sequence[TensorInfo], spans: Spans = ()) -> Iterator[tuple[str, Array]]:
    """Yields in the given order. Holds one large tensor or one group of small ones, and the read-ahead."""
    with _reading_ahead(files, tensors) as ahead:
        for group in _groups(tensors):
            arrays = load(files, group, ahead=ahead)
            for tensor in group:
                yield tensor.name, arrays.pop(tensor.name)
    load(files, (), spans)


def chunks(files: Files, tensors: Sequence[TensorInfo], spans: Spans = ()) -> Iterator[Iterator[Array]]:
    """Like `stream`, but yields each tensor as flat runs of its elements, so that none need be held whole."""
    with _reading_ahead(files, tensors) as ahead:
        for group in _groups(tensors):
            first = group[0]
            if first.nbytes > _GROUP_BYTES and all(_holds_rows(piece, first) for piece in first.pieces):
                yield _runs(files, first, ahead)
            else:
                arrays = load(files, group, ahead=ahead)
                for tensor in group:
                    yield iter([arrays.pop(tensor.name).reshape(-1)])
    load(files, (), spans)


def _holds_rows(piece: Piece, tensor: TensorInfo) -> bool:
    return is_plain(piece) and (piece.box is None or tuple(map(len, piece.box[1:])) == tensor.shape[1:])


def _runs(files: Files, tensor: TensorInfo, ahead: Ahead) -> Iterator[Array]:
    name, dtype = tensor[:2]
    run_bytes = _GROUP_BYTES - _GROUP_BYTES % dtype.itemsize
    for piece in sorted(tensor.pieces, key=lambda piece: piece.box[0].start if piece.box else 0):
        crc = piece.checksum.seed if piece.checksum else 0
        for start in range(0, piece.size, run_bytes):
            part = Piece(piece.file, piece.offset + start, min(run_bytes, piece.size - start))
            run = load(files, [TensorInfo(name, dtype, (part.size // dtype.itemsize,), (part,))], (), ahead)
            if piece.checksum:
                crc = piece.checksum.crc.update(bytes_of(run[name]), crc)
            yield run.pop(name)
        if piece.checksum and crc != piece.checksum.value:
            files.discard()  # It is too late to try again, but the next reader should not get these bytes.
        check(name, piece, crc)


class Verdict(NamedTuple):
    problems: list[str]
    unchecked: int
    """How many tensors could be read, but have no stored checksum."""


def verify(files: Files, table: Table, on_read: Callable[[int], None] | None = None) -> Verdict:
    """Reads all tensors and spans, and carries on past damage."""
    problems: list[str] = []

    def examine(group: list[TensorInfo], ahead: Ahead | None) -> None:
        first = group[0]
        try:
            if first.nbytes > _GROUP_BYTES and not any(piece.decode for piece in first.pieces):
                load(files, (), [(first.name, piece) for piece in first.pieces], ahead)
            else:
                load_stored(files, group, (), ahead)
        except DataLossError as error:
            if len(group) == 1:
                problems.append(str(error))
            else:
                examine(group[: len(group) // 2], None)
                examine(group[len(group) // 2 :], None)

    spans = [TensorInfo(name, STORED["uint8"], (span.size,), (span,)) for name, span in table.spans]
    everything = in_stored_order([*table.tensors.values(), *spans])
    with _reading_ahead(files, everything) as ahead:
        for group in _groups(everything):
            examine(group, ahead)
            if on_read:
                on_read(sum(tensor.nbytes for tensor in group))
    covered = {span.file for _, span in table.spans if span.checksum}
    unchecked = sum(
        not all(piece.checksum or piece.file in covered for piece in tensor.pieces)
        for tensor in table.tensors.values()
    )
    return Verdict(problems, unchecked)


@contextmanager
def _reading_ahead(files: Files, tensors: Iterable[TensorInfo]) -> Iterator[Ahead]:
    try:
        yield Ahead(files, (piece[:3] for tensor in tensors for piece in tensor.pieces))
    finally:
        files.cancel()


def _groups(tensors: Iterable[TensorInfo]) -> Iterator[list[TensorInfo]]:
    group: list[TensorInfo] = []
    group_bytes = 0
    for tensor in tensors:
        size_bytes = tensor.nbytes
        if group and (group_bytes + size_bytes > _GROUP_BYTES or len(group) == _GROUP_TENSORS):
            yield group
            group, group_bytes = [], 0
        group.append(tensor)
        group_bytes += size_bytes
    if group:
        yield group
