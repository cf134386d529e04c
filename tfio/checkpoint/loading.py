"""Loads, streams and verifies the tensors of a table, whatever its format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfio.checkpoint.dtypes import Array
from tfio.checkpoint.files import Files
from tfio.checkpoint.pieces import Fill, Parts, tasks_for
from tfio.checkpoint.schedule import Ahead, run_tasks
from tfio.checkpoint.table import Piece, TensorInfo

_GROUP_BYTES = 32 << 20  # A stream reads this much at a time, so that small tensors share reads and threads.
_GROUP_TENSORS = 4096


def load(
    files: Files,
    tensors: Iterable[TensorInfo],
    spans: Iterable[tuple[str, Piece]] = (),
    ahead: Ahead | None = None,
) -> dict[str, Array]:
    """New, writable, C-ordered arrays. All checksums of the tensors and of `spans` are verified."""
    arrays: dict[str, Array] = {}
    fills: list[Fill] = []
    for name, dtype, shape, pieces in tensors:
        arrays[name] = array = np.empty(shape, dtype)
        for piece in pieces:
            box = piece.box
            out = array if box is None else array[(*(slice(r.start, r.stop) for r in box), ...)]
            fills.append(Fill(name, piece, out))
    fills.sort(key=lambda fill: (fill.piece.file.url, fill.piece.offset))
    tasks = list(tasks_for(fills))
    if checks := [task for name, span in spans for task in Parts(name, span, None).tasks()]:
        tasks = sorted(tasks + checks, key=lambda task: (task.file.url, task.offset))
    run_tasks(files, tasks, ahead)
    return arrays


def in_stored_order(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    return sorted(tensors, key=lambda t: (t.pieces[0].file.url, t.pieces[0].offset) if t.pieces else ("", 0))


def stream(files: Files, tensors: Sequence[TensorInfo]) -> Iterator[tuple[str, Array]]:
    """Yields in the given order. Holds one large tensor or one group of small ones, and the read-ahead."""
    ahead = Ahead(files, (piece[:3] for tensor in tensors for piece in tensor.pieces))
    try:
        for group in groups_of(tensors):
            arrays = load(files, group, ahead=ahead)
            for tensor in group:
                yield tensor.name, arrays.pop(tensor.name)
    finally:
        files.cancel()


def groups_of(tensors: Iterable[TensorInfo]) -> Iterator[list[TensorInfo]]:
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
