"""Looks into a dataset's files: first samples, columns, damage, indexes and reading speed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tfio.config import ConfigLike
from tfio.data.blocks import Block
from tfio.data.dataset import Dataset
from tfio.data.formats.base import Format, Piece, Skipped
from tfio.data.formats.detect import choose_format, detect_format, make_format
from tfio.data.formats.tfrecord import TFRecord, infer_features
from tfio.data.formats.wrappers import Metered, Unhurried
from tfio.data.indexes import Indexes, in_parallel
from tfio.data.reading import Reading
from tfio.data.shards import Urls, find_shards
from tfio.data.suggest import suggest_features
from tfio.data.threads import decoders
from tfio.fs.entry import Entry
from tfio.fs.source import Source
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike

Report = Callable[[int], None]
"""Takes the size of each read, on any thread."""

_PROBLEMS_KEPT = 10
_PROBED_FILES = 4
_SMALL_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Verdict:
    url: str
    samples: int
    """That are sound."""
    problem_count: int
    problems: list[str]
    """The first few."""


@dataclass(frozen=True)
class Indexed:
    url: str
    samples: int
    outcome: str


@dataclass(frozen=True)
class Epoch:
    records: int
    seconds: float
    bytes_read: int
    bytes_downloaded: int
    hit_rate: float | None
    """None if no read went through the cache."""


class Survey:
    """A dataset's files as one listing found them. `options` go to the class of the `format`."""

    def __init__(
        self,
        urls: Urls,
        *,
        format: str | None = None,
        options: Mapping[str, Any] | None = None,
        columns: Sequence[str] | None = None,
        config: ConfigLike = None,
    ) -> None:
        self._urls = urls
        self.storage = Storage(config)
        self.entries = find_shards(self.storage, urls)
        self.size_bytes = sum(entry.size for entry in self.entries)
        try:
            made = make_format(format or detect_format(self.storage, self.entries), **options or {})
        except TypeError as error:
            raise ValueError(f"an option of the format has a bad value: {error}") from None
        if isinstance(made, TFRecord) and not options and not self._holds_examples(made):
            made = TFRecord(raw=True)
        self._raw = isinstance(made, TFRecord) and made.raw
        self.format = choose_format(self.storage, self.entries, format=made, columns=columns)

    def head(self, count: int) -> list[dict[str, Any]]:
        """The first samples, as a `Dataset` gives them."""
        blocks = (Block.from_arrow(batch, sparse=self.format.sparse) for batch in self._first(count))
        return [block.sample(row) for block in blocks for row in range(len(block))]

    def schema(self, limit: int = 1000) -> str:
        """Arguments for `tfio.Dataset`, as Python source, that fit the first `limit` samples."""
        if self._raw:
            return "format=tfio.TFRecord(raw=True)"
        if self.format.name == "tfrecord":
            with closing(self._sources()) as sources:
                return infer_features(sources, limit)
        return suggest_features(list(self._first(limit)))

    def verify(self, *, index: UrlLike | None = None, report: Report = lambda _: None) -> list[Verdict]:
        """Decodes every sample, and compares each shard's count with that of its index, if it has one."""
        format, indexes = Metered(self.format, report), Indexes(self.storage, self.format, index)

        def check(entry: Entry) -> Verdict:
            samples, problem_count, problems = 0, 0, []
            for found in self._check(entry, format, indexes):
                if isinstance(found, int):
                    samples += found
                elif (problem_count := problem_count + 1) <= _PROBLEMS_KEPT:
                    problems.append(found if entry.label in found else f"{entry.label}: {found}")
            return Verdict(entry.label, samples, problem_count, problems)

        return self._each(check)

    def write_indexes(
        self, *, index: UrlLike | None = None, report: Report = lambda _: None
    ) -> list[Indexed]:
        """Writes the index files that are missing, beside the data or in the folder `index`."""
        indexes = Indexes(self.storage, Metered(self.format, report), index)

        def write(entry: Entry) -> Indexed:
            found, outcome = indexes.write(entry)
            return Indexed(entry.label, found.count, outcome)

        # One wait serves all the files that were written a moment ago.
        self.entries = indexes.settled(self.entries)
        return self._each(write)

    def scan(
        self, *, batch_size: int = 256, shuffle: bool = False, seed: int = 0, report: Report = lambda _: None
    ) -> Epoch:
        """Times one pass of a `Dataset`."""
        read_bytes, lock = 0, threading.Lock()

        def tally(size_bytes: int) -> None:
            nonlocal read_bytes
            with lock:
                read_bytes += size_bytes
            report(size_bytes)

        dataset = Dataset(
            self._urls,
            format=Metered(self.format, tally),
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            distributed=False,
            config=self.storage.config,
        )
        before, began = self.storage.cache.stats(), time.perf_counter()
        records = sum(max(map(len, batch.values()), default=0) for batch in dataset)
        seconds, used = time.perf_counter() - began, self.storage.cache.stats() - before
        hit_rate = used.hit_rate if used.hits + used.misses else None
        return Epoch(records, seconds, read_bytes, used.bytes_fetched, hit_rate)

    def _each(self, work: Callable[[Entry], Any]) -> list[Any]:
        """Small files wait on the store, so many go at once. Large ones fetch in parallel by themselves."""
        small = self.size_bytes < _SMALL_FILE_BYTES * len(self.entries)
        return in_parallel(
            work, self.entries, self.storage.config.fetch.connections if small else 2 * decoders()
        )

    def _check(self, entry: Entry, format: Format, indexes: Indexes) -> Iterator[int | str]:
        """Counts of sound samples, and problems."""
        total, whole = 0, True
        try:
            for piece in self._pieces(entry, format, skip_errors=True):
                if isinstance(piece, Skipped):
                    whole = False
                    yield str(piece.error)
                else:
                    total += piece.num_rows
                    yield piece.num_rows
            if whole and (known := indexes.known(entry)) and known.count != total:
                yield f"has {total} samples, but its index says {known.count}"
        except (OSError, ValueError) as error:
            yield str(error)

    def _pieces(
        self, entry: Entry, format: Format, *, stop: int | None = None, skip_errors: bool = False
    ) -> Iterator[Piece]:
        reading = Reading(self.storage, format, Indexes(self.storage, format), skip_errors, thorough=True)
        return reading.pieces(entry, 0, stop)

    def _first(self, count: int) -> Iterator[pa.RecordBatch]:
        for entry in self.entries:
            if count <= 0:
                return
            for batch in self._pieces(entry, Unhurried(self.format), stop=count):
                assert isinstance(batch, pa.RecordBatch)
                count -= batch.num_rows
                yield batch

    def _sources(self) -> Generator[Source, None, None]:
        for entry in self.entries:
            with self.storage.source(entry) as source:
                yield source

    def _holds_examples(self, format: Format) -> bool:
        """False if the first records are sound but none is an Example, as in a TensorBoard log."""
        for entry in self.entries[:_PROBED_FILES]:
            raw, parsed = (
                [
                    piece
                    for piece in self._pieces(entry, Unhurried(each), stop=100, skip_errors=True)
                    if not isinstance(piece, Skipped) and piece.num_columns
                ]
                for each in (TFRecord(raw=True), format)
            )
            if raw:
                return bool(parsed)
        return True
