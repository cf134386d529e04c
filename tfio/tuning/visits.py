"""Turns a trace's byte ranges into visits to blocks of one size, for all blocks or a sample of them.

A cache of a tenth of the size that is shown a tenth of the blocks misses about a tenth as often, so a long
trace is replayed in miniature.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfio.tuning.traces import Ints, Trace
from tfio_cache.database import charge
from tfio_cache.keys import Version
from tfio_cache.trace import PREFETCH

SAMPLE_STEPS = 8000
_SAMPLE_BLOCKS = 1000  # Taken even if that means more steps, up to _MOST_STEPS.
_MOST_STEPS = 40_000
_LEAST_BLOCKS = 250  # Whatever the steps: with fewer, a small cache would hold only a handful.


class Block(NamedTuple):
    version: Version
    block_index: int
    kept: bool
    length: int
    charge: int


class Step(NamedTuple):
    time: float
    kind: int
    handle: int
    block: int
    """A place in `Visits.blocks`. For a cancel or close, the first of a range."""
    stop: int
    """The end of the event's range in `Visits.blocks`."""
    leads: bool
    """Whether the event starts at this block, so that a miss here starts a request."""
    stalls: bool
    """Whether nothing hides the wait for that request."""
    small: bool
    """Whether the event covers at most two blocks."""


@dataclass
class Visits:
    block_size: int
    count: int
    """Over all blocks. As in `Stats`, a run of reads within one block is one visit."""
    scale: float
    """How many blocks each sampled one stands for."""
    blocks: list[Block]
    steps: list[Step]

    @property
    def working_set_bytes(self) -> int:
        """The disk that holds every block that was touched."""
        return round(self.scale * sum(block.charge for block in self.blocks if block.kept))


def visits_of(trace: Trace, block_size: int) -> Visits:
    # Blocks are numbered through all files; each event covers the numbers from `first` up to `stop`.
    bases = np.cumsum([0, *(-(-file.size // block_size) for file in trace.files)])
    base = bases[np.array([handle.file for handle in trace.handles], np.int64)][trace.handle]
    first = base + trace.offset // block_size
    stop = np.where(trace.size > 0, base + (trace.offset + trace.size - 1) // block_size + 1, first)
    small = stop - first <= 2
    drops = trace.kind > PREFETCH
    # A cancel spares the block in which it starts, unless it starts at the block's first byte.
    first += drops & (trace.offset % block_size > 0)

    reads, earlier = _by_handle(trace, trace.reads)
    first[reads] += earlier & (first[reads] == np.roll(stop[reads], 1) - 1)
    prefetches, earlier = _by_handle(trace, trace.kind == PREFETCH)
    stalls = np.ones(len(first), bool)
    stalls[prefetches] = ~earlier

    sample, scale = _sample(first[~drops], stop[~drops])
    low, high = np.searchsorted(sample, first), np.searchsorted(sample, stop)
    repeats = np.where(drops, 1, high - low)
    event = np.repeat(np.arange(len(first)), repeats)
    place = low[event] + np.arange(len(event)) - np.repeat(repeats.cumsum() - repeats, repeats)
    leads = np.append(sample, -1)[place] == first[event]
    columns = (trace.time[event], trace.kind[event], trace.handle[event], place, high[event], leads)
    steps = zip(*(c.tolist() for c in (*columns, leads & stalls[event], small[event])), strict=True)

    files = np.searchsorted(bases, sample, "right") - 1
    blocks = []
    for number, index in zip(files.tolist(), (sample - bases[files]).tolist(), strict=True):
        file = trace.files[number]
        version = Version(file.filename, file.origin, file.signature, file.size, block_size)
        length = version.block_length(index)
        blocks.append(Block(version, index, file.kept, length, charge(length, version.encode())))
    return Visits(block_size, int((stop - first)[reads].sum()), scale, blocks, list(map(Step._make, steps)))


def _by_handle(trace: Trace, chosen: np.ndarray) -> tuple[Ints, np.ndarray]:
    """The chosen events by handle and then by time, and whether each follows another of its handle."""
    events = np.flatnonzero(chosen)
    events = events[np.argsort(trace.handle[events], kind="stable")]
    return events, np.diff(trace.handle[events], prepend=-1) == 0


def _sample(first: Ints, stop: Ints) -> tuple[Ints, float]:
    """Some of the numbers that the ranges cover, in order, and how many each stands for.

    They are spread evenly from the least to the most often covered, so that a skewed trace stays as skewed.
    """
    edges = np.unique(np.concatenate([first, stop]))
    uses = (np.searchsorted(np.sort(first), edges, "right") - np.searchsorted(np.sort(stop), edges, "right"))[
        :-1
    ]
    random = np.random.default_rng(0)
    runs = random.permutation(np.flatnonzero(uses))
    runs = runs[np.argsort(uses[runs], kind="stable")]
    lengths = np.diff(edges)[runs]
    ends = lengths.cumsum()
    covered = int(lengths.sum())
    if not covered:
        return edges[:0], 1.0
    steps_per_block = int((stop - first).sum()) / covered
    least = max(_LEAST_BLOCKS, min(_SAMPLE_BLOCKS, int(_MOST_STEPS / steps_per_block)))
    wanted = min(covered, max(least, int(SAMPLE_STEPS / steps_per_block)))
    # One from each stretch, at random: a fixed stride could fall in step with a file's layout.
    bounds = np.linspace(0, covered, wanted + 1).round().astype(np.int64)
    ranks = random.integers(bounds[:-1], bounds[1:])
    run = np.searchsorted(ends, ranks, "right")
    return np.sort(edges[runs[run]] + ranks - (ends - lengths)[run]), covered / wanted
