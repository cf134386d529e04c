"""Random access to a dataset's samples."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfio.data.blocks import ROW_BITS, Block
from tfio.data.columns import running_total
from tfio.data.finishing import Finisher
from tfio.data.formats.base import Skipped
from tfio.data.indexes import in_parallel
from tfio.data.reading import Files
from tfio.errors import DataLossError


class Indexed:
    """All the samples, in the files' order and after `map`, as a map-style dataset for any DataLoader.

    Picklable, and safe across threads and forks. It keeps no file open between calls.
    """

    def __init__(self, files: Files, finisher: Finisher) -> None:
        self._entries = files.entries
        self._reading = reading = files.reading
        self._finisher = finisher
        fixed = reading.format.fixed_index
        self._indexes = (
            [fixed] * len(files.entries) if fixed else in_parallel(reading.index_of, files.entries)
        )
        for entry, index in zip(self._entries, self._indexes, strict=True):
            if index.count > 1 and not reading.format.seekable(index):
                raise ValueError(
                    f"{entry.label}: reading cannot start midway through this file, as it is compressed or "
                    "damaged; iterate over the dataset instead, with shuffle=True"
                )
        self._starts = running_total([index.count for index in self._indexes])

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that seeds the generators of `map(..., rng=True)`."""
        self._finisher.epoch = epoch

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, place: int) -> Any:
        number, row = self._locate(place)
        entry = self._entries[number]
        for piece in list(self._reading.pieces(entry, row, row + 1, self._indexes[number])):
            if isinstance(piece, Skipped):
                raise piece.error
            if piece.num_rows:
                block = Block.from_arrow(piece, sparse=self._reading.format.sparse)
                block.ids += (number << ROW_BITS) + row
                return self._finisher.apply(block, 0).value
        raise DataLossError(
            f"{entry.label}: has {self._indexes[number].count} samples by its index, but no sample {row}"
        )

    def __getitems__(self, places: Sequence[int]) -> list[Any]:
        """What a DataLoader calls for a batch. Files of one sample each are fetched together."""
        whole = places if self._reading.format.fixed_index else ()
        with self._reading.warming([self._entries[self._locate(place)[0]] for place in whole]):
            return [self[place] for place in places]

    def _locate(self, place: int) -> tuple[int, int]:
        place, count = operator.index(place), len(self)
        if not -count <= place < count:
            raise IndexError(f"sample {place} is out of range: the dataset has {count}")
        place %= count
        number = int(np.searchsorted(self._starts, place, "right")) - 1
        return number, place - int(self._starts[number])
