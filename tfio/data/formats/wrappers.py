"""Formats that add one thing to another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tfio.data.formats.base import Format, Piece, ShardIndex, Skipped, Task
from tfio.fs.source import Source

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _Wrapper(Format):
    def __init__(self, format: Format) -> None:
        self.format = format
        self.name = format.name
        self.fixed_index = format.fixed_index
        self.pooled = format.pooled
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
        return (functools.partial(self._pick, task) for task in self.format.read(source, **span))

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
        return self.format.read(_MeteredSource(source, self._report), **span)

    def read_together(self, sources: Sequence[Source]) -> tuple[pa.RecordBatch, list[int]] | None:
        return self.format.read_together([_MeteredSource(source, self._report) for source in sources])

    def scan_index(self, source: Source) -> ShardIndex:
        return self.format.scan_index(_MeteredSource(source, self._report))


class Unhurried(_Wrapper):
    """Fetches nothing ahead, for a look at a file's first samples."""

    def read(self, source: Source, **span: Any) -> Iterator[Task]:
        return self.format.read(_UnhurriedSource(source), **span)


class _UnhurriedSource(Source):
    def __init__(self, source: Source) -> None:
        super().__init__(source.entry)
        self._source = source

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        return self._source.readinto(offset, buffer)

    def discard(self) -> bool:
        return self._source.discard()


class _MeteredSource(Source):
    def __init__(self, source: Source, report: Callable[[int], None]) -> None:
        super().__init__(source.entry)
        self.block_size = source.block_size
        self._source = source
        self._report = report

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        found = self._source.readinto(offset, buffer)
        self._report(found)
        return found

    def prefetch(self, offset: int, size_bytes: int) -> int:
        return self._source.prefetch(offset, size_bytes)

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        self._source.cancel(offset, size_bytes)

    def stream(self, streaming: bool = True) -> None:
        self._source.stream(streaming)

    def discard(self) -> bool:
        return self._source.discard()
