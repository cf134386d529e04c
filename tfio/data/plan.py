"""Which samples go to which rank, partition and lane, in which order. Reads no sample.

A pass is *counted* when ranks must agree on their number of steps. All of it then follows from the files'
counts, so that the number of steps taken is its whole position. Otherwise each lane streams whole files
and keeps a position of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfio.data.indexes import in_parallel
from tfio.data.lanes import Lane, Sizes
from tfio.data.options import Options
from tfio.data.reading import Reading
from tfio.data.spans import Purpose, Span, cut, deal, generator, share_of, shuffled, subdivide
from tfio.data.streams import Position, Stream, Window

_MAX_PARTS = 4096
_MAX_IMBALANCE = 1.34  # Beyond this, workers would idle more than one reader for them all costs.


@dataclass(frozen=True)
class Schedule:
    """The samples in each step of all ranks together. Sample `i` of the epoch goes to rank `i % ranks`."""

    first: int
    width: int
    full: int
    last: tuple[int, ...]
    ranks: int

    @classmethod
    def of(cls, total: int, first: int, ranks: int, options: Options) -> Schedule:
        """For the samples from `first` on."""
        width = options.step_rows * ranks
        full, rest = divmod(total - first, width)
        last: tuple[int, ...] = (rest,) if rest and options.remainder != "drop" else ()
        if options.remainder == "exact" and 0 < rest < ranks:
            if not full or options.step_rows == 1:
                unit = f"batches of at most {options.batch_size}" if options.batch_size else "samples"
                raise ValueError(
                    f"{total - first} samples cannot give each of {ranks} ranks the same number of {unit}; "
                    'pass remainder="drop" or remainder="pad", or batches_per_epoch='
                )
            half = ranks * (options.step_rows // 2)
            full, last = full - 1, (width - half, half + rest)
        return cls(first, width, full, last, ranks)

    def after(self, steps: int) -> int:
        """How many of the epoch's samples have been handed out after so many steps."""
        return self.first + self.width * min(steps, self.full) + sum(self.last[: max(0, steps - self.full)])

    def steps_to(self, samples: int) -> int:
        steps = min((samples - self.first) // self.width, self.full)
        return steps + sum(
            self.after(self.full + n) < samples for n in range(len(self.last)) if steps == self.full
        )

    def sizes(self, rank: int, lane: int = 0, lanes: int = 1, done: int = 0) -> Sizes:
        """Of a lane's steps, leaving out the rank's first `done`. Step `s` is lane `s % lanes`'s."""
        full = share_of(self.full, lane, lanes) - share_of(min(done, self.full), lane, lanes)
        steps = range(max(done, self.full), self.full + len(self.last))
        last = (
            share_of(self.after(step + 1), rank, self.ranks) - share_of(self.after(step), rank, self.ranks)
            for step in steps
            if step % lanes == lane
        )
        return Sizes(full, tuple(last))


def is_counted(options: Options, ranks: int, epoch: int) -> bool:
    if options.batches_per_epoch:
        return False
    # In order, the first epoch drops its tail; dropping other samples later takes knowing how many.
    rotates = options.remainder == "drop" and not options.shuffle and options.step_rows > 1 and epoch > 0
    return ranks > 1 or options.partitions is not None or rotates


def in_share_order(files: Sequence[Span], options: Options) -> Sequence[Span]:
    """The order in which files are shared out: the same in every epoch, so that each host caches its part."""
    return shuffled(files, options.seed, Purpose.SHARES) if options.shuffle else files


@dataclass(frozen=True)
class Planner:
    options: Options
    reading: Reading
    files: Sequence[Span]
    """In share order."""
    rank: int
    ranks: int
    epoch: int

    def counted(self, samples: int, lanes: int, expansion: int) -> tuple[list[Lane], Schedule]:
        """The lanes for the rest of an epoch of which all ranks together have had `samples`."""
        options, rank, rows = self.options, self.rank, self.options.step_rows
        total = sum(span.rows for span in self.files)
        if options.partitions:
            schedule = Schedule.of(total, samples, self.ranks, options)
            start = Position(skip=share_of(samples, rank, self.ranks))
            return [Lane(0, self._partitions(total, expansion), rows, schedule.sizes(rank), start)], schedule
        schedule = Schedule.of(total, 0, self.ranks, options)
        share = self._ordered(self._shares(total, self.ranks)[rank], rank, self._window(lanes), counted=True)
        whole = [schedule.sizes(rank, lane, lanes) for lane in range(lanes)]
        lengths = [_rows(sizes, rows) for sizes in whole]
        if not options.shuffle and (surplus := share_of(total, rank, self.ranks) - sum(lengths)):
            kept = sum(lengths)
            before, _, after = cut(share, [(kept - self.epoch * surplus) % (kept + 1), surplus])
            share = before + after
        done = schedule.steps_to(samples)
        planned = []
        for lane, spans in enumerate(cut(share, lengths[:-1])):
            sizes = schedule.sizes(rank, lane, lanes, done)
            stream = Stream(spans, self._window(lanes, rank, lane), expansion)
            planned.append(
                Lane(lane, [stream], rows, sizes, Position(skip=lengths[lane] - _rows(sizes, rows)))
            )
        return planned, schedule

    def streaming(self, lanes: int, *, exactly: bool) -> list[Lane]:
        """Lanes at their start. Unless `exactly`, there is only one where the files do not divide evenly."""
        options = self.options
        if self.ranks == 1:
            share = list(self.files)
        elif self.files and self.files[0].stop is not None:
            share = self._shares(sum(span.rows for span in self.files), self.ranks)[self.rank]
        else:
            share = deal(self.files, self.ranks)[self.rank]
        hands = deal(self._ordered(share, self.rank, self._window(lanes), counted=False), lanes)
        loads = [sum(span.size_bytes for span in hand) for hand in hands]
        if lanes > 1 and not exactly and (not all(hands) or max(loads) * lanes > _MAX_IMBALANCE * sum(loads)):
            return self.streaming(1, exactly=True)
        steps = options.batches_per_epoch
        return [
            Lane(
                lane,
                [Stream(hand, self._window(lanes, self.rank, lane))],
                options.step_rows,
                Sizes(share_of(steps, lane, lanes) if steps else None),
                endless=steps is not None,
                reserve=self.files if steps else (),
            )
            for lane, hand in enumerate(hands)
        ]

    def _shares(self, total: int, holders: int) -> list[list[Span]]:
        return cut(self.files, [share_of(total, holder, holders) for holder in range(holders)])

    def _partitions(self, total: int, expansion: int) -> list[Stream]:
        """Sample `i` of the epoch comes from partition `i % partitions`, whatever the number of ranks."""
        options, streams = self.options, []
        assert options.partitions is not None
        shares = self._shares(total, options.partitions)
        for number in range(self.rank, options.partitions, self.ranks):
            window = self._window(options.partitions, number)
            if window:
                window = replace(window, shards=max(2, window.shards // options.partitions))
            spans = self._ordered(shares[number], number, window, counted=True)
            if options.remainder == "drop" and not options.shuffle and self.epoch and spans:
                rows = share_of(total, number, options.partitions)
                head, tail = cut(
                    spans, [int(generator(options.seed, Purpose.ROTATION, self.epoch).integers(rows))]
                )
                spans = tail + head
            streams.append(Stream(spans, window, expansion))
        return streams

    def _window(self, among: int, *key: int) -> Window | None:
        options, fixed = self.options, self.reading.format.fixed_index
        # Permuting files of one sample each is a perfect shuffle already.
        if not options.shuffle or (fixed and fixed.count == 1):
            return None
        size_bytes = max(1, options.shuffle_buffer // among)
        return Window((options.seed, Purpose.WINDOWS, self.epoch, *key), size_bytes, options.shuffle_shards)

    def _ordered(self, share: list[Span], holder: int, window: Window | None, *, counted: bool) -> list[Span]:
        """A share in this epoch's order. A few large files are first cut up, if they are seekable."""
        if not self.options.shuffle:
            return share
        size_bytes = sum(span.size_bytes for span in share)
        if window and len(share) < window.shards and size_bytes > window.size_bytes:
            part_bytes = max(1, window.size_bytes // window.shards, size_bytes // _MAX_PARTS)
            share = self._subdivided(share, part_bytes, counted=counted)
        return shuffled(share, self.options.seed, Purpose.ORDER, self.epoch, holder)

    def _subdivided(self, share: list[Span], part_bytes: int, *, counted: bool) -> list[Span]:
        # Not from indexes that merely happen to be known: the order would depend on the cache's content.
        indexes = in_parallel(
            self.reading.index_of if counted else self.reading.quick_index_of, [span.entry for span in share]
        )
        parts: list[Span] = []
        for span, index in zip(share, indexes, strict=True):
            parts += (
                subdivide(span, index, part_bytes)
                if index and self.reading.format.seekable(index)
                else [span]
            )
        return parts


def _rows(sizes: Sizes, step_rows: int) -> int:
    return (sizes.full or 0) * step_rows + sum(sizes.last)
