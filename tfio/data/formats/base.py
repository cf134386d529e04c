"""What the dataset pipeline needs from a format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from tfio.fs.source import Source


@dataclass(frozen=True)
class ShardIndex:
    """How many samples a file holds, and where reading can start."""

    count: int
    rows: npt.NDArray[np.int64] | None = None
    """Ascending sample numbers, from 0, at which reading can start. None if the format needs no help."""
    offsets: npt.NDArray[np.int64] | None = None
    """The byte offset of each of `rows`."""


@dataclass(frozen=True)
class Skipped:
    """Stands in a file's stream for damaged samples, so that later samples keep their numbers."""

    count: int | None
    """None: the rest of the file."""
    error: Exception


Piece: TypeAlias = pa.RecordBatch | Skipped
Task = Callable[[], list[Piece]]
"""Decodes a few MiB of a file. Tasks run on any thread, in any order, while the source is still open."""


@dataclass(frozen=True)
class Light:
    """A task that gains nothing from another thread. It runs at once, while its bytes are in the cache."""

    run: Task

    def __call__(self) -> list[Piece]:
        return self.run()


class Format(ABC):
    """Picklable, and safe across threads.

    A column's Arrow type decides what users get: a primitive gives an array of shape `[batch]`; a fixed-size
    list, or a fixed-shape tensor, `[batch, *shape]`; binary and strings a list; a variable list a `Ragged`.
    """

    name: str
    refetches: bool = False
    """Whether it has fetched the file a second time before it reports damage."""
    fixed_index: ShardIndex | None = None
    """The index of every file, if it is the same for all and so needs no look at them."""

    @property
    def index_key(self) -> str:
        """Differs between formats, or options, that number a file's samples differently."""
        return self.name

    @property
    def sparse(self) -> bool:
        """Whether a null means that the sample lacks the field, rather than that the field is None."""
        return self.name in ("tfrecord", "tar")

    @abstractmethod
    def read(
        self,
        source: Source,
        *,
        start: int = 0,
        stop: int | None = None,
        index: ShardIndex | None = None,
        skip_errors: bool = False,
    ) -> Iterator[Task]:
        """Tasks whose pieces, joined in order, are exactly the samples from `start` up to `stop`.

        The iterator does what must happen in order (fetching, with its own prefetching; decompressing;
        framing) and the tasks the rest. Damage raises `DataLossError`, or with `skip_errors` gives `Skipped`.
        """

    def checks_late(self, source: Source) -> bool:
        """Whether damage that is found in this file may have changed samples that came before it."""
        return False

    def read_together(self, sources: Sequence[Source]) -> tuple[pa.RecordBatch, list[int]] | None:
        """Whole small files as one batch, with each file's number of samples.

        None, or any error, has them read one by one, which then reports what is wrong.
        """
        return None

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        """Starts fetching what `read` will need first. Never waits."""
        if start == 0:
            source.prefetch(0, source.size)

    def quick_index(self, source: Source) -> ShardIndex | None:
        """The index, if the file's size or own metadata gives it without a scan."""
        return None

    @abstractmethod
    def scan_index(self, source: Source) -> ShardIndex:
        """The index, by reading the whole file."""

    def seekable(self, index: ShardIndex) -> bool:
        """Whether `read` reaches any sample without reading all that comes before it."""
        return index.offsets is not None
