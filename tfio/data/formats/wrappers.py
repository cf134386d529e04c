"""Formats that add one thing to another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tfio.data.formats.base import Format, Light, Piece, ShardIndex, Skipped, Task
from tfio.data.formats.sources import MeteredSource, UnhurriedSource
from tfio.fs.source import Source


class _Wrapper(Format):
    def __init__(self, format: Format) -> None:
        self.format = format
        self.name = format.name
        self.fixed_index = format.fixed_index
        self.refetches = format.refetches

    @property
    def index_key(self) -> str:
        return self.format.index_key

    @property
    def sparse(self) -> bool:
        return self.format.sparse

    def checks_late(self, source: Source) -> bool:
        return self.format.checks_late(source)

    def warm(self, source: Source, **span: Any) -> None:
        self.format.warm(source, **span)

    def quick_index(self, source: Source) -> ShardIndex | None:
        return self.format.quick_index(source)

    def scan_index(self, source: Source) -> ShardIndex:
        return self.format.scan_index(source)

    def seekable(self, index: ShardIndex) -> bool:
        return self.format.seekable(index)


class Picked(_Wrapper):
    """Some columns of a format that cannot choose them itself. Those that a batch lacks stay absent."""

    def __init__(self, format: Format, names: Sequence[str]) -> None:
        super().__init__(format)
        self.names = names

    def read(self, source: Source, **span: Any) -> Iterator[Task]:
        return map(self._picking, self.format.read(source, **span))

    def _picking(self, task: Task) -> Task:
        picking = functools.partial(self._pick, task)
        return Light(picking) if isinstance(task, Light) else picking

    def _pick(self, task: Task) -> list[Piece]:
        return [
            piece
            if isinstance(piece, Skipped)
            else piece.select([n for n in self.names if n in piece.schema.names])
            for piece in task()
        ]


class Metered(_Wrapper):
    """Reports the size of each read from a file, on whichever thread makes it."""

    def __init__(self, format: Format, report: Callable[[int], None]) -> None:
        super().__init__(format)
        self._report = report

    def read(self, source: Source, **span: Any) -> Iterator[Task]:
        return self.format.read(MeteredSource(source, self._report), **span)

    def read_together(self, sources: Sequence[Source]) -> tuple[pa.RecordBatch, list[int]] | None:
        return self.format.read_together([MeteredSource(source, self._report) for source in sources])

    def scan_index(self, source: Source) -> ShardIndex:
        return self.format.scan_index(MeteredSource(source, self._report))


class Unhurried(_Wrapper):
    """Fetches nothing ahead, for a look at a file's first samples."""

    def read(self, source: Source, **span: Any) -> Iterator[Task]:
        return self.format.read(UnhurriedSource(source), **span)
