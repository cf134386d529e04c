"""Reads spans in order: opens files ahead, has threads decode them, and numbers the samples."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfio.data.blocks import ROW_BITS, Block, TextBlock, row_bytes
from tfio.data.columns import Numbers
from tfio.data.formats.base import Light, Piece, ShardIndex, Skipped, Task
from tfio.data.formats.sources import RationedSource
from tfio.data.reading import Reading, error_in
from tfio.data.spans import Span
from tfio.data.threads import Crew
from tfio.errors import DataLossError
from tfio.fs.source import CachedSource, Source

_SMALL_BYTES = 256 << 10  # Handing a smaller file to another thread costs more than decoding it.
_GROUP_BYTES = 4 << 20
_GROUP_FILES = 128
_FILES_AHEAD = 256

Place = tuple[int, int]
"""A span's number, and how many of its samples have been passed."""


class Marks(NamedTuple):
    """Where the rows of a block came from: one mark for each run of neighbours, and one for the end."""

    rows: list[int]
    places: list[Place]

    def place(self, row: int) -> Place:
        mark = bisect_right(self.rows, row) - 1
        span, passed = self.places[mark]
        return span, passed + row - self.rows[mark]


class Part(NamedTuple):
    block: Block
    marks: Marks
    sizes: Numbers | None
    """The bytes of each row, if they were asked for."""
    skipped: Skipped | None


_Opened = tuple[int, Source | Exception, ShardIndex | None]
"""A span's number, its file or why it could not be opened, and its index."""


class _Decoded(NamedTuple):
    content: Block | Skipped | Exception
    runs: list[tuple[int, int]]
    """The spans that it came from, each with its number of rows."""
    sizes: Numbers | None = None


class _Job(NamedTuple):
    result: Future[list[_Decoded]] | list[_Decoded]
    span: int
    last: bool = False
    """The span ends with this job."""
    source: Source | None = None
    """To be closed once the job is done."""


class _Refetching(Exception):
    """Reading must start again from the next row to be handed on."""


class Cursor:
    """One reader's way through a list of spans. It has `1 / among` of the budget for reading ahead.

    With `holes`, damaged samples keep their places; otherwise they are left out.
    """

    def __init__(
        self,
        reading: Reading,
        spans: Sequence[Span],
        crew: Crew,
        start: Place = (0, 0),
        *,
        among: int = 1,
        holes: bool = False,
        weigh: bool = False,
    ) -> None:
        self._reading = reading
        self._spans = spans
        self._crew = crew
        self._start = start
        self._among = among
        self._ration_bytes = reading.storage.config.fetch.readahead // among
        self._holes = holes
        self._weigh = weigh
        self._span, self._passed = start  # The place of the next row to be handed on.
        self._lost = -1  # A span whose remaining jobs are of no use.
        self._first = start
        self._refetched: set[int] = set()  # Spans that have had their second chance.
        self._open: set[Source] = set()
        self._files = self._sources()

    def begin(self) -> None:
        """Starts fetching, so that several cursors wait for the store together and not in turn."""
        self._files = chain(list(islice(self._files, 1)), self._files)

    def close(self) -> None:
        self._files = iter(())
        while self._open:
            self._open.pop().close(wait=False)

    def parts(self) -> Generator[Part, None, None]:
        while True:
            with suppress(_Refetching):
                yield from self._parts()
                return
            self._start = (self._span, self._passed)
            self._files = self._sources()

    def _parts(self) -> Generator[Part, None, None]:
        depth = max(2, (self._crew.size + 2) // self._among)
        queue: deque[_Job] = deque()
        try:
            with closing(self._jobs()) as jobs:
                for job in jobs:
                    if job.last and job.result == [] and queue and queue[-1].span == job.span:
                        job = job._replace(result=queue.pop().result)
                    queue.append(job)
                    # The newest job waits until it is known whether it is its span's last, so that a
                    # position never points into a file that is finished.
                    while queue and (len(queue) >= depth or _is_due(queue)):
                        yield from self._collect(queue.popleft())
            while queue:
                yield from self._collect(queue.popleft())
        finally:
            for job in queue:
                if isinstance(job.result, Future) and not job.result.cancel():
                    job.result.exception()
            self.close()

    def _jobs(self) -> Generator[_Job, None, None]:
        group: list[_Opened] = []
        group_bytes = 0
        for opened in self._files:
            number, source, index = opened
            size = self._spans[number].entry.size
            if isinstance(source, Exception) or size <= _SMALL_BYTES:
                group.append(opened)
                group_bytes += size
                if group_bytes >= _GROUP_BYTES or len(group) == _GROUP_FILES:
                    yield self._read_group(group)
                    group, group_bytes = [], 0
                continue
            if group:
                yield self._read_group(group)
                group, group_bytes = [], 0
            try:
                for task in self._tasks(number, source, index):
                    self._crew.check()
                    decode = functools.partial(self._decode, number, task)
                    yield _Job(decode() if isinstance(task, Light) else self._crew.submit(decode), number)
            except Exception as error:
                self._crew.check()
                yield _Job([_Decoded(error, [(number, 0)])], number)
            yield _Job([], number, last=True, source=source)
        if group:
            yield self._read_group(group)

    def _read_group(self, group: list[_Opened]) -> _Job:
        """Reads small files on this thread."""
        decoded = self._read_together(group)
        if decoded is None:
            decoded = self._convert(
                [(opened[0], piece) for opened in group for piece in self._read_alone(*opened)]
            )
        for _, source, _ in group:
            if not isinstance(source, Exception):
                self._close(source)
        return _Job(decoded, group[-1][0], last=True)

    def _read_together(self, group: list[_Opened]) -> list[_Decoded] | None:
        sources = [
            source
            for number, source, _ in group
            if not isinstance(source, Exception)
            and not self._first_row(number)
            and self._spans[number].to_end
        ]
        try:
            together = self._reading.format.read_together(sources) if len(sources) == len(group) else None
        except (OSError, ValueError):
            return None
        if together is None:
            return None
        batch, counts = together
        runs = [(opened[0], rows) for opened, rows in zip(group, counts, strict=True) if rows]
        return [self._decoded(batch, runs)] if runs else []

    def _sources(self) -> Iterator[_Opened]:
        """Opens the spans' files. Those read through the cache are opened early, to be fetched meanwhile."""
        most_bytes = self._ration_bytes // 2
        most_files = max(1, _FILES_AHEAD // self._among)
        ahead: deque[_Opened] = deque()
        ahead_bytes = 0
        for number in range(self._start[0], len(self._spans)):
            self._crew.check()
            span = self._spans[number]
            # The first file of the queue is read next, and so does not count.
            while len(ahead) > 1 and (len(ahead) > most_files or ahead_bytes + span.size_bytes > most_bytes):
                yield ahead.popleft()
                ahead_bytes -= self._spans[ahead[0][0]].size_bytes
            ahead_bytes += span.size_bytes if ahead else 0
            source, index = self._opened(number, early=bool(ahead), warm=span.size_bytes <= most_bytes)
            ahead.append((number, source, index))
            if not isinstance(source, CachedSource):
                while ahead:
                    yield ahead.popleft()
                ahead_bytes = 0
        yield from ahead

    def _opened(
        self, number: int, *, early: bool, warm: bool
    ) -> tuple[Source | Exception, ShardIndex | None]:
        reading, span, start = self._reading, self._spans[number], self._first_row(number)
        try:
            index = span.seek or (reading.known_index(span.entry) if start else None)
            source = reading.storage.source(span.entry, scan=reading.scan)
        except OSError as error:
            return error, None
        self._open.add(source)
        if isinstance(source, CachedSource):
            source.stream()
            # Warming fetches up to the end of the file, which is not all ours if the span stops short.
            with suppress(OSError):
                if warm and span.to_end:
                    reading.format.warm(source, start=start, index=index)
                elif self._among > 1 and not early:
                    first = RationedSource(source, min(self._ration_bytes, span.size_bytes))
                    reading.format.warm(first, start=start, index=index)
                elif early and start == 0 and span.to_end:
                    source.prefetch(0, source.block_size)
        return source, index

    def _first_row(self, number: int) -> int:
        return self._spans[number].start + (self._start[1] if number == self._start[0] else 0)

    def _tasks(self, number: int, source: Source, index: ShardIndex | None) -> Iterator[Task]:
        span, reading = self._spans[number], self._reading
        # Reading on to the end also checks what follows the last sample, such as gzip's checksum.
        stop = None if span.to_end else span.stop
        start = self._first_row(number)
        if self._among > 1 and isinstance(source, CachedSource):
            source = RationedSource(source, self._ration_bytes)
        return reading.format.read(
            source, start=start, stop=stop, index=index, skip_errors=reading.skip_errors
        )

    def _read_alone(
        self, number: int, source: Source | Exception, index: ShardIndex | None
    ) -> list[Piece | Exception]:
        if isinstance(source, Exception):
            return [source]
        pieces: list[Piece | Exception] = []
        try:
            for task in self._tasks(number, source, index):
                pieces += task()
        except Exception as error:
            pieces.append(error)
        return pieces

    def _close(self, source: Source) -> None:
        self._open.discard(source)
        source.close(wait=False)

    def _decode(self, number: int, task: Task) -> list[_Decoded]:
        try:
            return self._convert([(number, piece) for piece in task()])
        except Exception as error:
            return [_Decoded(error, [(number, 0)])]

    def _convert(self, pieces: list[tuple[int, Piece | Exception]]) -> list[_Decoded]:
        """Neighbours of one schema become one block: converting one row costs as much as many."""
        decoded: list[_Decoded] = []
        batches: list[pa.RecordBatch] = []
        runs: list[tuple[int, int]] = []

        def flush() -> None:
            if batches:
                batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
                decoded.append(self._decoded(batch, runs[:]))
                batches.clear()
                runs.clear()

        for number, piece in pieces:
            if isinstance(piece, Skipped | Exception):
                flush()
                decoded.append(_Decoded(piece, [(number, 0)]))
            elif piece.num_rows:
                if batches and (runs[-1][0] == number or not piece.schema.equals(batches[0].schema)):
                    flush()
                batches.append(piece)
                runs.append((number, piece.num_rows))
        flush()
        return decoded

    def _decoded(self, batch: pa.RecordBatch, runs: list[tuple[int, int]]) -> _Decoded:
        reading = self._reading
        kind = TextBlock if reading.late_text else Block
        block = kind.from_arrow(batch, sparse=reading.format.sparse, held=reading.shuffled)
        return _Decoded(block, runs, row_bytes(batch) if self._weigh else None)

    def _collect(self, job: _Job) -> Iterator[Part]:
        """Numbers a job's rows, which needs all that came before them."""
        decoded = self._crew.result(job.result) if isinstance(job.result, Future) else job.result
        if job.source is not None:
            self._close(job.source)
        self._second_chance(decoded)
        held: Part | None = None
        for content, runs, sizes in decoded:
            if runs[0][0] == self._lost:
                continue
            self._move_to(runs[0][0])
            if held is not None:
                held.marks.places[-1] = (self._span, self._passed)
                yield held
            if isinstance(content, Block):
                held = self._numbered(content, runs, sizes)
            elif isinstance(content, Skipped):
                held = self._skipping(content)
            elif isinstance(content, DataLossError) and self._reading.skip_errors:
                held = self._skipping(Skipped(None, content))
            else:
                raise content
        if job.last:
            self._move_to(job.span + 1)
        if held is not None:
            held.marks.places[-1] = (self._span, self._passed)
            yield held

    def _second_chance(self, decoded: list[_Decoded]) -> None:
        """Before any of a job's rows are handed on, has files that look damaged fetched again."""
        again = False
        for content, runs, _ in decoded:
            if (error := error_in(content)) and (number := runs[0][0]) not in self._refetched:
                self._refetched.add(number)
                begun = number == self._span and self._passed and (number, self._passed) != self._first
                again |= self._reading.refetch(self._spans[number].entry, error, begun=bool(begun))
        if again:
            raise _Refetching

    def _move_to(self, number: int) -> None:
        while self._span < number:
            span = self._spans[self._span]
            if span.stop is not None and self._passed != span.rows and self._span != self._lost:
                raise DataLossError(
                    f"{span.entry.label}: expected samples {span.start} to {span.stop} by its index or "
                    f"metadata, but found {self._passed} there"
                )
            self._span, self._passed = self._span + 1, 0

    def _next_id(self) -> int:
        span = self._spans[self._span]
        return (span.number << ROW_BITS) + span.start + self._passed

    def _numbered(self, block: Block, runs: list[tuple[int, int]], sizes: Numbers | None) -> Part:
        marks = Marks([0], [])
        shifts = []
        for number, rows in runs:
            self._move_to(number)
            shifts.append(self._next_id() - marks.rows[-1])
            marks.places.append((number, self._passed))
            marks.rows.append(marks.rows[-1] + rows)
            self._passed += rows
        marks.places.append((self._span, self._passed))
        block.ids += shifts[0] if len(runs) == 1 else np.repeat(shifts, [rows for _, rows in runs])
        return Part(block, marks, sizes, None)

    def _skipping(self, skipped: Skipped) -> Part:
        span, count = self._spans[self._span], skipped.count
        if count is None:
            self._lost = self._span
        if span.stop is not None:
            left = span.rows - self._passed
            count = left if count is None else min(count, left)
        rows = (count or 0) if self._holes else 0
        ids = ~(self._next_id() + np.arange(rows))
        before = (self._span, self._passed)
        self._passed += count or 0
        block = Block({}, ids, sparse=self._reading.format.sparse, has_holes=True)
        marks = Marks([0, rows], [before, (self._span, self._passed)])
        # Where nothing is known to be missing, the file's tail is what was lost.
        return Part(block, marks, np.zeros(rows, np.int64), Skipped(count or None, skipped.error))


def _is_due(queue: deque[_Job]) -> bool:
    job = queue[0]
    if isinstance(job.result, Future):
        return job.last and job.result.done()
    return job.last or len(queue) > 1
