"""Ranges of samples within files, and the arithmetic of sharing them out."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfio.data.formats.base import ShardIndex
from tfio.fs.entry import Entry


class Span(NamedTuple):
    entry: Entry
    number: int
    """The file's place in the dataset."""
    start: int = 0
    stop: int | None = None
    """None: the end of a file that has not been counted."""
    total: int | None = None
    """The samples in the whole file."""
    seek: ShardIndex | None = None

    @property
    def rows(self) -> int:
        assert self.stop is not None
        return self.stop - self.start

    @property
    def to_end(self) -> bool:
        return self.stop == self.total

    @property
    def size_bytes(self) -> int:
        """Its share of the file's bytes."""
        return self.entry.size * self.rows // self.total if self.total else self.entry.size

    def between(self, start: int, stop: int) -> Span:
        return Span(self.entry, self.number, start, stop, self.total, self.seek)


def whole_files(entries: Sequence[Entry], counts: Sequence[int] | None = None) -> list[Span]:
    if counts is None:
        return [Span(entry, number) for number, entry in enumerate(entries)]
    return [Span(entries[number], number, 0, count, count) for number, count in enumerate(counts) if count]


def cut(spans: Sequence[Span], sizes: Sequence[int]) -> list[list[Span]]:
    """Consecutive runs of so many samples each, and then the rest."""
    runs: list[list[Span]] = []
    rest = list(reversed(spans))
    for size in sizes:
        runs.append([])
        while size and rest:
            span = rest.pop()
            if span.rows > size:
                rest.append(span.between(span.start + size, span.start + span.rows))
                span = span.between(span.start, span.start + size)
            runs[-1].append(span)
            size -= span.rows
    return [*runs, rest[::-1]]


def deal(spans: Sequence[Span], hands: int) -> list[list[Span]]:
    """Gives each span in turn to the hand with the fewest bytes."""
    if hands == 1:
        return [list(spans)]
    dealt: list[list[Span]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for span in spans:
        load, hand = loads[0]
        dealt[hand].append(span)
        heapq.heapreplace(loads, (load + span.size_bytes + 1, hand))
    return dealt


def subdivide(span: Span, index: ShardIndex, part_bytes: int) -> list[Span]:
    """Parts of about `part_bytes`, which begin where reading can start."""
    stop = index.count if span.stop is None else span.stop
    span = Span(span.entry, span.number, span.start, stop, index.count, index)
    parts = max(1, min(span.size_bytes // part_bytes, span.rows))
    starts = span.start + np.arange(1, parts) * span.rows // parts
    if index.rows is not None and len(index.rows):
        starts = index.rows[np.searchsorted(index.rows, starts, "right") - 1]
    edges = sorted({span.start, stop, *starts[starts > span.start].tolist()})
    return [span.between(a, b) for a, b in pairwise(edges)]


def share_of(total: int, holder: int, holders: int) -> int:
    """How many of `total` things one of several gets when they are dealt in turn."""
    return (total - holder + holders - 1) // holders


class Purpose(IntEnum):
    """Keeps apart the random generators that one seed gives."""

    SHARES = 0
    ORDER = 1
    WINDOWS = 2
    ROTATION = 3
    AUGMENTATION = 4
    MIXING = 5


def generator(*key: int) -> np.random.Generator:
    # Without the length, keys that differ only in trailing zeros would be the same.
    return np.random.default_rng([len(key), *key])


def shuffled(spans: Sequence[Span], *key: int) -> list[Span]:
    return [spans[place] for place in generator(*key).permutation(len(spans)).tolist()]
