"""Cuts a stream of samples into steps. A lane is the work of one DataLoader worker, or of a whole rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, count, repeat
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tfio.data.blocks import NO_ROWS, Block, join
from tfio.data.formats.base import Skipped
from tfio.data.reading import Reading
from tfio.data.spans import Span, shuffled
from tfio.data.streams import Chunk, Chunks, Position, Stream, weave
from tfio.data.threads import Crew
from tfio.errors import DataLossError

_LAP_WINDOWS = 1 << 32  # A position's window number holds the lap too.


class Step:
    """Rows `start` to `stop` of a block: one batch, or one sample."""

    __slots__ = ("block", "lane", "locate", "offset", "start", "stop")

    def __init__(
        self,
        block: Block,
        start: int,
        stop: int,
        lane: int = 0,
        locate: Callable[[int], Position] | None = None,
        offset: int = 0,
    ) -> None:
        self.block = block
        self.start = start
        self.stop = stop
        self.lane = lane
        self.locate = locate
        self.offset = offset
        """`locate(offset)` is the lane's position after this step."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.block[self.start : self.stop], 0, self.stop - self.start)


Steps = Generator[Step, None, Block | None]
"""Returns the rows that were too few for another step."""


class Sizes(NamedTuple):
    """The rows of each step: so many full ones, and then the last few."""

    full: int | None = None
    """None: as many as the samples fill."""
    last: tuple[int, ...] = ()


@dataclass(frozen=True)
class Lane:
    number: int
    streams: Sequence[Stream]
    """Several are woven together."""
    step_rows: int
    sizes: Sizes = Sizes()  # noqa: RUF009
    start: Position = Position()  # noqa: RUF009
    endless: bool = False
    """The stream starts over whenever it runs out."""
    reserve: Sequence[Span] = ()
    """What an endless lane reads if its own spans hold no sample."""

    def steps(
        self,
        reading: Reading,
        threads: int,
        report: Callable[[Skipped], None],
        waited: Callable[[float], None] = lambda seconds: None,
    ) -> Steps:
        if self.endless and not self.sizes.full:
            return None
        _keep_freed_memory()
        with Crew(threads, helped=True) as crew:
            chunks = crew.ahead(self._chunks(reading, crew), 1 if self.streams[0].window else 6)

            def following() -> Chunk | None:
                began = perf_counter()
                chunk = next(chunks, None)
                waited(perf_counter() - began)
                for skipped in chunk.skipped if chunk else ():
                    report(skipped)
                return chunk

            rest = yield from self._cut(following)
            while not self.endless and following():
                pass  # Damage at the very end counts too.
        if reading.cached_bytes:
            reading.storage.drain()
        return rest

    def _cut(self, following: Callable[[], Chunk | None]) -> Steps:
        full, number = self.sizes.full, self.number
        sizes = (
            repeat(self.step_rows) if full is None else chain(repeat(self.step_rows, full), self.sizes.last)
        )
        block, locate = NO_ROWS, None
        used = rows = 0
        for size in sizes:
            if used + size <= rows:
                used += size
                yield Step(block, used - size, used, number, locate, used)
                continue
            # A copy, so that the block's memory is free while the next is awaited.
            pieces = [block[used:].take(np.arange(rows - used))] if used < rows else []
            missing = size - (rows - used)
            while missing:
                block = NO_ROWS
                chunk = following()
                if chunk is None:
                    assert full is None, "a counted lane holds what its steps need"
                    return join(pieces) if pieces else None
                block, locate, _ = chunk
                del chunk
                rows = len(block)
                used = min(missing, rows)
                missing -= used
                if used == size:
                    break
                pieces += [block[:used]] if used else []
            yield Step(join(pieces) if pieces else block, 0, size, number, locate, used)
        return None

    def _chunks(self, reading: Reading, crew: Crew) -> Chunks:
        if len(self.streams) > 1:
            return weave(self.streams, reading, crew, self.start.skip)
        return (
            self._laps(reading, crew) if self.endless else self.streams[0].chunks(reading, crew, self.start)
        )

    def _laps(self, reading: Reading, crew: Crew) -> Chunks:
        """Odd laps read the reserve, and run only if the lap before was empty."""
        first, window = divmod(self.start.window, _LAP_WINDOWS)
        start, skip = self.start._replace(window=window), 0
        if not start.places:
            start, skip = Position(), start.skip
        found = False
        for lap in count(first):
            if lap % 2 and found:
                continue
            found = bool(start.places)
            with closing(self._lap(lap).chunks(reading, crew, start)) as chunks:
                for block, locate, skipped in chunks:
                    found = found or len(block) > 0
                    passed = min(skip, len(block))
                    skip -= passed
                    locate = locate and functools.partial(_in_lap, locate, lap, passed)
                    yield Chunk(block[passed:], locate, skipped if lap == first else [])
            if lap % 2 and not found:
                raise DataLossError(f"{self.reserve[0].entry.label}: the dataset has no sample to repeat")
            start = Position()

    def _lap(self, lap: int) -> Stream:
        stream = self.streams[0]
        if lap % 2:
            return Stream(self.reserve)
        if not lap or stream.window is None:
            return stream
        key = (*stream.window.key, lap)
        return Stream(shuffled(stream.spans, *key, 0, 0), replace(stream.window, key=key))


@functools.cache
def _keep_freed_memory() -> None:
    """Once glibc has seen a large block freed, it stops handing the heap back to the system at every turn.

    Otherwise each batch's `bytes` are faulted in anew, which halves the speed on images.
    """
    np.empty(31 << 20, np.uint8)


def _in_lap(locate: Callable[[int], Position], lap: int, passed: int, rows: int) -> Position:
    position = locate(passed + rows)
    return position._replace(window=lap * _LAP_WINDOWS + position.window)


def in_turn(
    lanes: Sequence[Generator[Any, None, Block | None]], turn: int
) -> Generator[Any, None, list[Block]]:
    """One step of each lane in turn, from lane `turn` on. Returns their leftover rows, by lane."""
    leftovers: dict[int, Block | None] = {}
    live = [*range(turn, len(lanes)), *range(turn)]
    try:
        while len(live) > 1:
            for number in live:
                try:
                    step = next(lanes[number])
                except StopIteration as end:
                    leftovers[number] = end.value
                    live = [other for other in live if other != number]
                else:
                    yield step
        for number in live:
            leftovers[number] = yield from lanes[number]
    finally:
        for lane in lanes:
            lane.close()
    return [block for _, block in sorted(leftovers.items()) if block]


def steps_of(block: Block, step_rows: int, *, drop: bool) -> Iterator[Step]:
    """Steps that belong to no lane."""
    stop = len(block) - len(block) % step_rows if drop else len(block)
    return (Step(block, at, min(at + step_rows, stop), -1) for at in range(0, stop, step_rows))
