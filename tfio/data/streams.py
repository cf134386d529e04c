"""The order of samples: a list of spans read straight through, or shuffled window by window."""

from __future__ import annotations

import functools
import math
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfio.data.blocks import NO_ROWS, Block, join
from tfio.data.columns import running_total
from tfio.data.cursor import Cursor, Marks, Part, Place
from tfio.data.formats.base import Skipped
from tfio.data.reading import Reading
from tfio.data.spans import Span, cut, deal, generator
from tfio.data.threads import Crew

_ROW_BYTES = 32  # What shuffling itself needs for each row.
_WEAVE_ROWS = 16384


class Position(NamedTuple):
    """Where a stream goes on: `skip` rows after the start of a window, whose readers stood at `places`."""

    window: int = 0
    places: tuple[Place, ...] = ()
    """Empty at the very start."""
    skip: int = 0


class Chunk(NamedTuple):
    block: Block
    locate: Callable[[int], Position] | None
    """The position after so many of the rows. Not for counted streams, where their number says it all."""
    skipped: list[Skipped]


Chunks = Generator[Chunk, None, None]


@dataclass(frozen=True)
class Window:
    """A shuffle: `shards` readers each add their next rows to `size_bytes` of samples, which are permuted."""

    key: tuple[int, ...]
    size_bytes: int
    shards: int


@dataclass(frozen=True)
class Stream:
    """A sequence of samples. It does not depend on how formats cut files into pieces, nor on timing."""

    spans: Sequence[Span]
    window: Window | None = None
    expansion: int | None = None
    """Set if the stream is counted: its windows then follow from the counts alone, taking each sample to
    need this many times its share of the file. Damaged samples keep their places in a counted stream."""

    def chunks(self, reading: Reading, crew: Crew, start: Position, among: int = 1) -> Chunks:
        if self.window is None:
            return self._in_order(reading, crew, start, among)
        if self.expansion is None:
            return _by_weight(self.spans, self.window, reading, crew, start, among)
        return _by_count(self.spans, self.window, self.expansion, reading, crew, start.skip, among)

    def _in_order(self, reading: Reading, crew: Crew, start: Position, among: int) -> Chunks:
        counted = self.expansion is not None
        spans, skip = (cut(self.spans, [start.skip])[1], 0) if counted else (self.spans, start.skip)
        cursor = Cursor(
            reading, spans, crew, start.places[0] if start.places else (0, 0), among=among, holes=counted
        )
        with closing(cursor.parts()) as parts:
            for block, marks, _, skipped in parts:
                first = min(skip, len(block))
                skip -= first
                locate = None if counted else functools.partial(_place_after, marks, first)
                yield Chunk(block[first:] if first else block, locate, [skipped] if skipped else [])


def _place_after(marks: Marks, first: int, rows: int) -> Position:
    return Position(0, (marks.place(first + rows),))


class _Slot:
    """Takes rows from a cursor in amounts of our choosing."""

    def __init__(self, parts: Generator[Part, None, None], place: Place) -> None:
        self.place = place
        self._parts = parts
        self._part: Part | None = None
        self._used = 0  # Rows of _part.

    def take(self, amount: int, blocks: list[Block], skipped: list[Skipped], *, by_bytes: bool) -> None:
        """Adds rows until there are `amount` of them, or `amount` bytes of them, or no more."""
        while amount > 0:
            if self._part is None:
                self._part, self._used = next(self._parts, None), 0
                if self._part is None:
                    return
                skipped += [self._part.skipped] if self._part.skipped else []
            block, marks, sizes, _ = self._part
            if by_bytes:
                assert sizes is not None
                totals = running_total(sizes[self._used :] + _ROW_BYTES)
                rows = min(int(np.searchsorted(totals, amount)), len(block) - self._used)
                amount -= int(totals[rows])
            else:
                rows = min(amount, len(block) - self._used)
                amount -= rows
            if rows:
                blocks.append(block if rows == len(block) else block[self._used : self._used + rows])
            self._used += rows
            self.place = marks.place(self._used)
            if self._used == len(block):
                self._part = None


def _slots(stack: ExitStack, cursors: list[Cursor], places: Sequence[Place]) -> list[_Slot]:
    for cursor in cursors:
        stack.callback(cursor.close)
        cursor.begin()
    parts = [stack.enter_context(closing(cursor.parts())) for cursor in cursors]
    return [_Slot(*pair) for pair in zip(parts, places, strict=True)]


def _permuted(blocks: list[Block], window: Window, number: int, crew: Crew) -> Block:
    """Empties `blocks`, so that their memory is free while the result is in use."""
    places = generator(*window.key, number).permutation(sum(map(len, blocks)))
    block = join(blocks, places, crew.map if len(places) >= 4096 else map)
    blocks.clear()
    return block


def _by_weight(
    spans: Sequence[Span], window: Window, reading: Reading, crew: Crew, start: Position, among: int
) -> Chunks:
    hands = deal(spans, max(1, min(window.shards, len(spans))))
    loads = [sum(span.size_bytes + 1 for span in hand) for hand in hands]
    quotas = [max(1, window.size_bytes * load // max(1, sum(loads))) for load in loads]
    number, places, skip = start.window, start.places or ((0, 0),) * len(hands), start.skip
    with ExitStack() as stack:
        cursors = [
            Cursor(reading, hand, crew, place, among=among * len(hands), weigh=True)
            for hand, place in zip(hands, places, strict=True)
        ]
        slots = _slots(stack, cursors, places)
        while True:
            blocks: list[Block] = []
            skipped: list[Skipped] = []
            for slot, quota in zip(slots, quotas, strict=True):
                slot.take(quota, blocks, skipped, by_bytes=True)
            rows = sum(map(len, blocks))
            if not rows:
                yield Chunk(NO_ROWS, None, skipped)
                return
            first = min(skip, rows)
            before = Position(number, places, first)
            number, places, skip = number + 1, tuple(slot.place for slot in slots), skip - first
            locate = functools.partial(_within_window, before, Position(number, places), rows)
            yield Chunk(_permuted(blocks, window, before.window, crew)[first:], locate, skipped)


def _within_window(before: Position, after: Position, window_rows: int, rows: int) -> Position:
    return after if before.skip + rows == window_rows else before._replace(skip=before.skip + rows)


def _by_count(
    spans: Sequence[Span], window: Window, expansion: int, reading: Reading, crew: Crew, skip: int, among: int
) -> Chunks:
    if not spans:
        return
    hands = deal(spans, min(window.shards, len(spans)))
    rows = [running_total([span.rows for span in hand]) for hand in hands]
    costs = [
        running_total([span.size_bytes * expansion + span.rows * _ROW_BYTES for span in hand])
        for hand in hands
    ]
    windows = math.ceil(sum(int(cost[-1]) for cost in costs) / window.size_bytes)
    windows = min(windows, sum(int(row[-1]) for row in rows))

    def rows_before(number: int) -> list[int]:
        """For each hand. All are spread over all windows, so that they run out together."""
        return [
            int(np.interp(int(cost[-1]) * number // windows, cost, row))
            for cost, row in zip(costs, rows, strict=True)
        ]

    first = bisect_right(range(windows + 1), skip, key=lambda number: sum(rows_before(number))) - 1
    taken = rows_before(first)
    skip -= sum(taken)
    with ExitStack() as stack:
        cursors = [
            Cursor(reading, cut(hand, [done])[1], crew, among=among * len(hands), holes=True)
            for hand, done in zip(hands, taken, strict=True)
        ]
        slots = _slots(stack, cursors, [(0, 0)] * len(hands))
        for number in range(first, windows):
            blocks: list[Block] = []
            skipped: list[Skipped] = []
            before, taken = taken, rows_before(number + 1)
            for slot, had, wanted in zip(slots, before, taken, strict=True):
                slot.take(wanted - had, blocks, skipped, by_bytes=False)
                if number == windows - 1:
                    slot.take(1, [], skipped, by_bytes=False)  # The end of a file has its checks too.
            if blocks:
                yield Chunk(_permuted(blocks, window, number, crew)[skip:], None, skipped)
                skip = 0


def weave(streams: Sequence[Stream], reading: Reading, crew: Crew, skip: int) -> Chunks:
    """One row of each counted stream in turn. No stream is longer than one that comes before it."""
    laps, turn = divmod(skip, len(streams))
    with ExitStack() as stack:
        sources = []
        for number in [*range(turn, len(streams)), *range(turn)]:
            start = Position(skip=laps + (number < turn))
            sources.append(
                stack.enter_context(closing(streams[number].chunks(reading, crew, start, len(streams))))
            )
        heads: list[Block | None] = [None] * len(sources)
        while True:
            skipped: list[Skipped] = []
            for number, source in enumerate(sources):
                while not heads[number] and (chunk := next(source, None)):
                    heads[number] = chunk.block
                    skipped += chunk.skipped
            live = [head for head in heads if head]
            if not live:
                yield Chunk(NO_ROWS, None, skipped)
                return
            rows = min(max(1, _WEAVE_ROWS // len(live)), *map(len, live))
            places = np.arange(rows * len(live)).reshape(rows, len(live)).T.ravel()
            heads = [head[rows:] if head and len(head) > rows else None for head in heads]
            yield Chunk(join([head[:rows] for head in live], places), None, skipped)
