"""Sources that change one thing about another. Closing one leaves that other open."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tfio.fs.source import Source

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _Wrapper(Source):
    def __init__(self, source: Source) -> None:
        super().__init__(source.entry)
        self.block_size = source.block_size
        self._source = source

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        return self._source.readinto(offset, buffer)

    def prefetch(self, offset: int, size_bytes: int) -> int:
        return self._source.prefetch(offset, size_bytes)

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        self._source.cancel(offset, size_bytes)

    def stream(self, streaming: bool = True) -> None:
        self._source.stream(streaming)

    def discard(self) -> bool:
        return self._source.discard()


class UnhurriedSource(_Wrapper):
    """Fetches nothing ahead."""

    def prefetch(self, offset: int, size_bytes: int) -> int:
        return offset + size_bytes

    def stream(self, streaming: bool = True) -> None:
        pass


class MeteredSource(_Wrapper):
    """Reports the size of each read."""

    def __init__(self, source: Source, report: Callable[[int], None]) -> None:
        super().__init__(source)
        self._report = report

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        found = self._source.readinto(offset, buffer)
        self._report(found)
        return found


class RationedSource(_Wrapper):
    """Has only so much fetched ahead, so that files which are read side by side all get their turn."""

    def __init__(self, source: Source, ration_bytes: int) -> None:
        super().__init__(source)
        self._ration = max(1, ration_bytes // self.block_size)
        self._unread: set[int] = set()  # Blocks that were asked for. Each use is one atomic operation.

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        found = self._source.readinto(offset, buffer)
        self._unread.difference_update(self._blocks(offset, offset + found))
        return found

    def prefetch(self, offset: int, size_bytes: int) -> int:
        end = min(offset + size_bytes, self.size)
        while offset < end and offset // self.block_size in self._unread:
            offset = min(end, (offset // self.block_size + 1) * self.block_size)
        wanted, room = self._blocks(offset, end), self._ration - len(self._unread)
        if offset >= end or room < min(
            len(wanted), (self._ration + 1) // 2
        ):  # Long ranges take few requests.
            return offset
        reached = self._source.prefetch(offset, min(end, wanted[:room].stop * self.block_size) - offset)
        self._unread.update(self._blocks(offset, reached))
        return reached

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        self._source.cancel(offset, size_bytes)
        blocks = self._blocks(offset, self.size if size_bytes is None else offset + size_bytes)
        self._unread.difference_update([block for block in self._unread.copy() if block in blocks])

    def _blocks(self, offset: int, end: int) -> range:
        return range(offset // self.block_size, -(-end // self.block_size) if end > offset else 0)
