"""Guesses from a file's reads what will be read next."""

from __future__ import annotations

from tfio.fs.source import Source

_STEP_BYTES = 8 << 20  # Windows end on multiples of this, so requests are whole and processes agree on them.
_GROWTH_FROM_START = 32  # A file that is read from its start is usually read to its end.
_GROWTH_ELSEWHERE = 4


class ReadAhead:
    """A window that grows with each sequential read and collapses at a jump. For one thread at a time."""

    def __init__(self, source: Source, limit_bytes: int) -> None:
        self._source = source
        self._limit_bytes = limit_bytes
        self._next = 0  # Where a sequential read would start.
        self._began = 0
        self._reached = 0  # Everything from _next up to here has been asked for.
        self._asked_from = 0
        self._streak_bytes = 0  # Read in order, not counting the read that began with a jump.

    def streak_before(self, offset: int) -> int:
        """How many bytes were read in order up to this offset. A short step back may pass their start."""
        return max(0, offset - self._began) if offset == self._next else 0

    def before_read(self, offset: int, size_bytes: int) -> None:
        source = self._source
        end = offset + size_bytes
        skipped = offset - self._next
        self._next = end
        if skipped and not (self._reached and -source.block_size <= skipped <= source.block_size):
            if self._reached:
                source.cancel(self._asked_from, self._reached - self._asked_from)
                source.stream(False)
            self._began, self._reached, self._streak_bytes = offset, 0, 0
            return
        self._streak_bytes += size_bytes
        if 2 * self._streak_bytes < source.block_size:
            return
        growth = _GROWTH_ELSEWHERE if self._began >= source.block_size else _GROWTH_FROM_START
        target = end + min(growth * self._streak_bytes, self._limit_bytes)
        if target - end > 2 * _STEP_BYTES:
            target -= target % _STEP_BYTES
        target = min(target, source.size)
        if target > self._reached:
            if not self._reached:
                source.stream()
                self._asked_from = offset - offset % source.block_size
            start = max(offset, self._reached)
            # Looking for each block ahead would slow a file that is wholly cached; wait for a first miss.
            self._reached = 1 if source.only_hits() else max(source.prefetch(start, target - start), 1)
