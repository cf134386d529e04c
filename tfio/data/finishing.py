"""From a step's rows to what the user gets: mapped, made whole where samples are missing, and batched."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tfio.data.blocks import ROW_BITS, Block, join, row_bytes
from tfio.data.collating import Collate, collate
from tfio.data.columns import is_ragged, running_total
from tfio.data.formats.base import Skipped
from tfio.data.lanes import Step
from tfio.data.options import Options
from tfio.data.reading import Reading
from tfio.data.spans import Purpose, Span, generator
from tfio.data.threads import Crew
from tfio.errors import DataLossError

MASK = "__mask__"

_SPARE_ROWS = 256
_SPARE_BYTES = 8 << 20


class Stage(NamedTuple):
    """One call of `map`."""

    function: Callable[..., Any]
    threads: int
    rng: bool
    collate: Collate | None


class Mapped(NamedTuple):
    value: Any
    ragged: frozenset[str]
    """Its variable-length columns that are still as they were read."""


Report = Callable[[Skipped], None]


@dataclass
class Finisher:
    """Picklable. What it makes of a step depends on that step alone, so any process may be given any step."""

    options: Options
    stages: Sequence[Stage]
    reading: Reading
    epoch: int
    labels: Sequence[str] = ()
    """Of the files, for the errors of `map`."""
    spare: Sequence[Span] = ()
    """Where to find stand-ins, if a step must give a value even when it has no sample."""
    tags: bool = False
    """Samples come as `Mapped`, for a mix to batch."""
    _spare_block: Block | None = field(default=None, init=False)

    def finish(self, steps: Iterable[Step], report: Report) -> Generator[tuple[Step, Any], None, None]:
        """Each step with its value, which is None if nothing of it is left."""
        if self.stages or self.tags:
            for step, samples in self._mapped(steps, report):
                yield step, self._from_samples(step, samples, report)
            return
        size, padded = self.options.batch_size, self.options.remainder == "pad"
        for step in steps:
            block = step.block
            if padded or block.has_holes:
                yield step, self._from_rows(step)
            elif size:
                yield step, block.batch(step.start, step.stop)
            else:
                yield step, block.sample(step.start)

    def shapes(self, step: Step) -> tuple[bool, set[str] | None]:
        if self.options.batch_size:
            return True, None if any(stage.collate for stage in self.stages) else set()
        return False, None if self.stages else {
            n for n, column in step.block.columns.items() if is_ragged(column)
        }

    def apply(self, block: Block, row: int, locks: Sequence[AbstractContextManager[Any]] = ()) -> Mapped:
        """One sample, through all the stages."""
        sample_id = int(block.ids[row])
        value = block.sample(row)
        lists = [(name, value.get(name)) for name, column in block.columns.items() if is_ragged(column)]
        for number, stage in enumerate(self.stages):
            rng = (
                [
                    generator(
                        self.options.seed,
                        Purpose.AUGMENTATION,
                        self.epoch,
                        number,
                        *divmod(sample_id, 1 << 32),
                    )
                ]
                if stage.rng
                else []
            )
            try:
                with locks[number] if locks else nullcontext():
                    value = stage.function(value, *rng)
            except Exception as error:
                file, place = divmod(sample_id, 1 << ROW_BITS)
                error.add_note(f"in map, for {self.labels[file]}, sample {place}")
                raise
            if value is None:
                raise _ReturnedNoneError(f"the map function {stage.function!r} returned None, not a sample")
        kept = (name for name, read in lists if isinstance(value, dict) and value.get(name) is read)
        return Mapped(value, frozenset(kept))

    def batch(self, samples: Sequence[Mapped]) -> Any:
        custom = next((stage.collate for stage in reversed(self.stages) if stage.collate), None)
        values = [sample.value for sample in samples]
        return custom(values) if custom else collate(values, frozenset().union(*(s.ragged for s in samples)))

    def _mapped(
        self, steps: Iterable[Step], report: Report
    ) -> Generator[tuple[Step, list[Mapped]], None, None]:
        threads = max((stage.threads for stage in self.stages), default=1)
        if threads == 1:
            for step in steps:
                jobs = (functools.partial(self.apply, step.block, row) for row in _rows(step))
                yield step, self._surviving(jobs, report)
            return
        locks = [threading.Lock() if stage.threads == 1 else nullcontext() for stage in self.stages]
        queue: deque[tuple[Step, list[Future[Mapped]]]] = deque()
        steps_ahead = 1 + 2 * threads // self.options.step_rows
        upcoming = iter(steps)
        failure: Exception | None = None
        with Crew(threads) as crew:
            while True:
                try:
                    while failure is None and len(queue) <= steps_ahead and (later := next(upcoming, None)):
                        jobs = (
                            functools.partial(self.apply, later.block, row, locks) for row in _rows(later)
                        )
                        queue.append((later, [crew.submit(job) for job in jobs]))
                except Exception as error:
                    failure = error  # The steps before it come first, as they would without threads.
                if not queue:
                    break
                step, futures = queue.popleft()
                yield step, self._surviving((future.result for future in futures), report)
        if failure is not None:
            raise failure

    def _surviving(self, jobs: Iterable[Callable[[], Mapped]], report: Report) -> list[Mapped]:
        samples = []
        for job in jobs:
            try:
                samples.append(job())
            except Exception as error:
                if self.options.on_error == "raise" or isinstance(error, _ReturnedNoneError | MemoryError):
                    raise
                report(Skipped(1, error))
        return samples

    def _from_samples(self, step: Step, samples: list[Mapped], report: Report) -> Any:
        real = len(samples)
        if not real:
            if not self.spare:
                return None
            block, rows = self._stand_ins(step)
            for row in rows:
                samples += self._surviving([functools.partial(self.apply, block, row)], lambda _: None)
                if len(samples) == self._length(1):
                    break
            if not samples:
                self.apply(block, rows[0])
        if not self.options.batch_size:
            value = self._masked(samples[0].value, real)
            return samples[0]._replace(value=value) if self.tags else value
        return self._masked(
            self.batch([samples[at % len(samples)] for at in range(self._length(len(samples)))]), real
        )

    def _from_rows(self, step: Step) -> Any:
        block, rows = step.block, _rows(step)
        real = len(rows)
        if not real:
            if not self.spare:
                return None
            block, rows = self._stand_ins(step)
            rows = rows[: self._length(1)]
        if not self.options.batch_size:
            return self._masked(block.sample(rows[0]), real)
        if real == self.options.batch_size:
            return self._masked(block.batch(step.start, step.stop), real)
        block = block.take(np.resize(rows, self._length(len(rows))))
        return self._masked(block.batch(0, len(block)), real)

    def _length(self, samples: int) -> int:
        options = self.options
        return (
            samples if options.remainder == "exact" and not options.batches_per_epoch else options.step_rows
        )

    def _masked(self, value: Any, real: int) -> Any:
        if self.options.remainder != "pad":
            return value
        if not isinstance(value, dict):
            raise TypeError(f'remainder="pad" adds {MASK!r} to a dict, but map gave a {type(value).__name__}')
        size = self.options.batch_size
        return {**value, MASK: np.arange(size) < real if size else np.bool_(real)}

    def _stand_ins(self, step: Step) -> tuple[Block, list[int]]:
        """Sound samples to repeat. Each step starts at another."""
        if self._spare_block is None:
            self._spare_block = self._read_spare()
        first = abs(int(step.block.ids[step.start])) if step.stop > step.start else 0
        rows = len(self._spare_block)
        return self._spare_block, [(first + row) % rows for row in range(rows)]

    def _read_spare(self) -> Block:
        """The first sound samples of one span. Which ones does not depend on how the format cuts it up."""
        for span in self.spare:
            row, room_bytes, blocks = span.start, _SPARE_BYTES, []
            stop = row + _SPARE_ROWS if span.stop is None else min(span.stop, row + _SPARE_ROWS)
            with suppress(DataLossError):
                for piece in self.reading.pieces(span.entry, row, stop, span.seek):
                    if isinstance(piece, Skipped):
                        row += piece.count or 0
                    elif piece.num_rows:
                        totals = running_total(row_bytes(piece))
                        kept = piece.slice(0, int(totals.searchsorted(room_bytes)))
                        blocks.append(Block.from_arrow(kept, sparse=self.reading.format.sparse))
                        blocks[-1].ids += (span.number << ROW_BITS) + row
                        row, room_bytes = row + piece.num_rows, room_bytes - int(totals[-1])
                        if room_bytes <= 0:
                            break
            if blocks:
                return join(blocks)
        raise DataLossError(
            f"{self.spare[0].entry.label}: no sound sample is left to stand in for damaged ones"
        )


class _ReturnedNoneError(TypeError):
    """A mistake in the function, which skipping must not hide."""


def _rows(step: Step) -> Sequence[int]:
    if not step.block.has_holes:
        return range(step.start, step.stop)
    rows: list[int] = (step.start + np.flatnonzero(step.block.ids[step.start : step.stop] >= 0)).tolist()
    return rows
