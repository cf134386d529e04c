"""Decoded samples, column by column: the unit that is shuffled and cut into batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tfio.data import columns
from tfio.data.columns import Column, Numbers

ROW_BITS = 37
"""A sample's id is its file's number, shifted by this much, plus its number within the file."""

Sample = dict[str, Any]
Batch = dict[str, Any]
Mapper = Callable[[Callable[[str], Column], Iterable[str]], Iterable[Column]]


class Block:
    """Rows that are never changed once the block is handed on."""

    __slots__ = ("buffered", "columns", "has_holes", "ids", "is_plain", "sparse")

    def __init__(
        self,
        data: dict[str, Column],
        ids: Numbers,
        *,
        sparse: bool,
        has_holes: bool = False,
        buffered: frozenset[str] = frozenset(),
    ) -> None:
        self.buffered = buffered
        """The columns that may hold Arrow buffers in place of `bytes`."""
        self.columns = data
        self.ids = ids
        """Inverted, and so negative, for a hole: a damaged sample that keeps its place."""
        self.sparse = sparse
        """A missing value is left out of its sample, instead of being None."""
        self.has_holes = has_holes
        self.is_plain = all(type(c) is np.ndarray and not c.dtype.hasobject for c in data.values())

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch, *, sparse: bool, held: bool = False) -> Block:
        """The ids count from 0. `held` says that the block will be kept for long, among many others."""
        data: dict[str, Column] = {}
        buffered: frozenset[str] = frozenset()
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if held and (buffers := columns.as_buffers(array)) is not None:
                data[name], buffered = buffers, buffered | {name}
            elif not sparse or array.null_count < len(array):
                data[name] = columns.from_arrow(array)
        return cls(data, np.arange(batch.num_rows), sparse=sparse, buffered=buffered)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> Block:
        return self._like({name: column[rows] for name, column in self.columns.items()}, self.ids[rows])

    def take(self, rows: Numbers) -> Block:
        return self._like({name: columns.take(c, rows) for name, c in self.columns.items()}, self.ids[rows])

    def batch(self, start: int, stop: int) -> Batch:
        rows = slice(start, stop)
        if self.is_plain:
            return {name: column[rows] for name, column in self.columns.items()}
        parts = ((name, column[rows]) for name, column in self.columns.items())
        batch = {
            name: columns.as_batch(part)
            for name, part in parts
            if not (self.sparse and columns.is_blank(part))
        }
        for name in self.buffered & batch.keys():
            batch[name] = list(map(_as_bytes, batch[name]))
        return batch

    def sample(self, row: int) -> Sample:
        sample = {}
        for name, column in self.columns.items():
            flat = type(column) is np.ndarray and column.ndim == 1
            value: Any = column[row] if flat else columns.as_sample(column, row)  # type: ignore[index]
            if value is not None or not self.sparse:
                sample[name] = value.to_pybytes() if type(value) is pa.Buffer else value
        return sample

    def _like(self, data: dict[str, Column], ids: Numbers) -> Block:
        return Block(data, ids, sparse=self.sparse, has_holes=self.has_holes, buffered=self.buffered)


NO_ROWS = Block({}, np.arange(0), sparse=False)


class TextBlock(Block):
    """Leaves bytes and text in Arrow until a batch needs them: objects made then stay in the CPU's cache.

    Large values are copied out at once instead, while that cache still has what was read.
    For batches in order. All but slicing and batching converts the rows, so slice first.
    """

    __slots__ = ("_columns",)

    def __init__(self, data: dict[str, Column], ids: Numbers, *, sparse: bool) -> None:
        self._columns = data
        self.ids, self.sparse, self.has_holes, self.is_plain = ids, sparse, False, False
        self.buffered = frozenset()

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch, *, sparse: bool, held: bool = False) -> Block:
        arrays = batch.columns
        texts = [
            columns.is_text(array.type) and not array.null_count and not columns.has_large_views(array)
            for array in arrays
        ]
        if not any(texts):
            return Block.from_arrow(batch, sparse=sparse)
        data = {
            name: array if is_text else columns.from_arrow(array)
            for name, array, is_text in zip(batch.schema.names, arrays, texts, strict=True)
        }
        return cls(data, np.arange(batch.num_rows), sparse=sparse)

    @property
    def columns(self) -> dict[str, Column]:  # type: ignore[override]
        for name, column in self._columns.items():
            if isinstance(column, pa.Array):
                self._columns[name] = columns.from_arrow(column)
        return self._columns

    def __getitem__(self, rows: slice) -> Block:
        data = {name: column[rows] for name, column in self._columns.items()}
        return TextBlock(data, self.ids[rows], sparse=self.sparse)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Block, sparse=self.sparse), (self.columns, self.ids)

    def batch(self, start: int, stop: int) -> Batch:
        batch = {}
        for name, column in self._columns.items():
            part = column[start:stop]
            if isinstance(part, pa.Array):
                batch[name] = part.to_pylist()
            elif not (self.sparse and columns.is_blank(part)):
                batch[name] = columns.as_batch(part)
        return batch


class ColumnTypeError(ValueError):
    """Rows that were to be joined disagree on a column. The ids say which rows."""

    def __init__(self, name: str, found: list[tuple[str, int]]) -> None:
        super().__init__(name, found)
        self.name = name
        self.found = found


def join(blocks: Sequence[Block], places: Numbers | None = None, run: Mapper = map) -> Block:
    """One block of all the rows: in order, or with row `i` at `places[i]`. `run` maps over the columns."""
    if len(blocks) == 1 and places is None:
        return blocks[0]
    ids = np.concatenate([block.ids for block in blocks])
    if places is not None:
        sources = np.empty_like(places)
        sources[places] = np.arange(len(places))
        ids = ids[sources]
    models: dict[str, Column] = {}
    for block in blocks:
        models.update(block.columns)

    def joined(name: str) -> Column:
        parts = [
            block.columns[name] if name in block.columns else columns.blank(models[name], len(block))
            for block in blocks
        ]
        try:
            return columns.concat(parts) if places is None else columns.scatter(parts, places, sources)
        except TypeError:
            having = (block for block in blocks if name in block.columns)
            found = {columns.describe(block.columns[name]): int(block.ids.max()) for block in having}
            raise ColumnTypeError(name, list(found.items())) from None

    return Block(
        dict(zip(models, run(joined, models), strict=True)),
        ids,
        sparse=blocks[0].sparse,
        has_holes=any(block.has_holes for block in blocks),
        buffered=frozenset().union(*(block.buffered for block in blocks)),
    )


def _as_bytes(value: Any) -> Any:
    return value.to_pybytes() if type(value) is pa.Buffer else value


def row_bytes(batch: pa.RecordBatch) -> Numbers:
    """About how much memory each row takes in a block."""
    sizes = [columns.row_bytes(array) for array in batch.columns]
    fixed = sum((size for size in sizes if isinstance(size, int)), 8)
    return sum((size for size in sizes if not isinstance(size, int)), np.full(batch.num_rows, fixed))
