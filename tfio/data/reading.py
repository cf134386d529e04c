"""A dataset's files as one listing found them, and how to open and count them."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import xxhash

from tfio.data.blocks import ROW_BITS, ColumnTypeError, row_bytes
from tfio.data.formats.base import Format, Piece, ShardIndex, Skipped
from tfio.data.formats.refetching import drop_suspect, examine
from tfio.data.indexes import Indexes, in_parallel
from tfio.data.shards import FITTING_SHARE
from tfio.data.spans import Span
from tfio.errors import DataLossError
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio_cache import Scan

_PROBED_FILES = 8
_PROBE_BYTES = 4096
_WEIGHED_ROWS = 256
_WEIGHED_BYTES = 1 << 20
_REFETCHED = "fetched again for damage"

_Index = TypeVar("_Index", ShardIndex, ShardIndex | None)


@dataclass(frozen=True)
class Reading:
    """Picklable, and safe across threads."""

    storage: Storage
    format: Format
    indexes: Indexes
    skip_errors: bool = False
    cached_bytes: int = 0
    """The size of the files that go through the cache."""
    scan: Scan | None = None
    thorough: bool = False
    """Damage is fetched again even if this host has done so before."""
    late_text: bool = False
    """Blocks will only be cut into batches, in order."""
    shuffled: bool = False
    """Blocks will wait in a shuffle's window."""
    damaged: dict[str, str] = field(default_factory=dict)
    """By URL, why a file was counted as empty. No pass opens such a file, so none would report it."""
    received: dict[Entry, ShardIndex] = field(default_factory=dict)
    """Indexes that other ranks have sent."""

    def known_index(self, entry: Entry) -> ShardIndex | None:
        return self.received.get(entry) or self.indexes.known(entry)

    def index_of(self, entry: Entry) -> ShardIndex:
        """By a scan if need be. When skipping damage, it counts a file up to where reading must give up."""
        try:
            return _within_limit(entry, self.received.get(entry) or self.indexes.get(entry))
        except DataLossError as error:
            if not self.skip_errors:
                raise
            reason = f"DataLossError: {error}"
        count = 0
        with suppress(DataLossError):
            for piece in self.pieces(entry):
                count += (piece.count or 0) if isinstance(piece, Skipped) else piece.num_rows
        if not count:
            self.damaged[entry.url] = reason
        return ShardIndex(count)

    def quick_index_of(self, entry: Entry) -> ShardIndex | None:
        with suppress(DataLossError):
            return _within_limit(entry, examine(self.storage, entry, self.format.quick_index, self.scan))
        return None  # Reading will report the damage, in its turn.

    def counts(self, entries: Sequence[Entry]) -> list[int]:
        if fixed := self.format.fixed_index:
            return [fixed.count] * len(entries)
        return in_parallel(lambda entry: self.index_of(entry).count, entries)

    def pieces(
        self, entry: Entry, start: int = 0, stop: int | None = None, index: ShardIndex | None = None
    ) -> Iterator[Piece]:
        """Reads on the calling thread."""
        row, refetched = start, False
        while True:
            with closing(self._outcomes(entry, row, stop, index)) as outcomes:
                for pieces in outcomes:
                    if not refetched and (error := next(filter(None, map(error_in, pieces)), None)):
                        refetched = True
                        if self.refetch(entry, error, begun=row > start):
                            break
                    for piece in pieces:
                        if isinstance(piece, Exception):
                            raise piece
                        row += (piece.count or 0) if isinstance(piece, Skipped) else piece.num_rows
                        yield piece
                else:
                    return

    def _outcomes(
        self, entry: Entry, start: int, stop: int | None, index: ShardIndex | None
    ) -> Generator[Sequence[Piece | Exception], None, None]:
        source = self.storage.source(entry, scan=self.scan)
        try:
            for task in self.format.read(
                source, start=start, stop=stop, index=index, skip_errors=self.skip_errors
            ):
                yield task()
        except Exception as error:
            yield [error]
        finally:
            source.close(wait=False)

    def refetch(self, entry: Entry, error: Exception, *, begun: bool) -> bool:
        """Drops a file's cached copy if the error may lie in that. Returns whether to read on from a new one.

        `begun` says that samples of the old copy have been handed on.
        """
        storage = self.storage
        if self.format.refetches or not storage.is_cached(entry.url):
            return False
        # A file with a few bad lines, which are skipped, must not be downloaded in every epoch.
        once = self.skip_errors and not self.thorough and isinstance(error, DataLossError)
        if once and storage.recall(entry, _REFETCHED):
            return False
        dropped = drop_suspect(storage, entry, error)
        if once:
            storage.remember(entry, _REFETCHED, b"yes")
        return dropped and not (begun and examine(storage, entry, self.format.checks_late, self.scan))

    @contextmanager
    def warming(self, entries: Sequence[Entry]) -> Iterator[None]:
        """Fetches files that are about to be read one by one, together and as far as the budget allows."""
        sources = []
        try:
            for entry in entries if self.cached_bytes else ():
                if self.storage.is_cached(entry.url):
                    sources.append(self.storage.source(entry, scan=self.scan))
                    self.format.warm(sources[-1])
            yield
        finally:
            for source in sources:
                source.close(wait=False)

    def expansion(self, file: Span) -> int:
        """How many times larger samples are in memory than in a counted file, going by its first few."""
        rows = max(1, min(_WEIGHED_BYTES * file.rows // max(1, file.entry.size), _WEIGHED_ROWS, file.rows))
        size_bytes = 0
        with suppress(DataLossError):
            for piece in self.pieces(file.entry, 0, rows):
                size_bytes += 0 if isinstance(piece, Skipped) else int(row_bytes(piece).sum())
        return max(1, math.ceil(size_bytes * file.rows / rows / max(1, file.entry.size) - 0.25))


class Files:
    """Each is pinned to the version that was listed."""

    def __init__(self, entries: list[Entry], reading: Reading) -> None:
        self.entries = entries
        self.reading = reading
        self.counts: list[int] | None = None

    @functools.cached_property
    def size_bytes(self) -> int:
        return sum(entry.size for entry in self.entries)

    @functools.cached_property
    def labels(self) -> list[str]:
        return [entry.label for entry in self.entries]

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same on every host that sees the same data.

        Copies on local disks differ in path and signature, so there a little of the content stands in.
        """
        local = [entry for entry in self.entries if entry.url.startswith("/")]
        root = len(os.path.commonpath({entry.url.rpartition("/")[0] or "/" for entry in local} or "/"))
        described = [
            (entry.url[root:], entry.size)
            if entry.url.startswith("/")
            else (entry.label, entry.size, entry.signature)
            for entry in self.entries
        ]
        digest = xxhash.xxh3_128(json.dumps([self.reading.format.index_key, described]).encode())
        for entry in local[:: math.ceil(len(local) / _PROBED_FILES) or 1]:
            with self.reading.storage.source(entry) as source:
                for offset in (0, max(0, entry.size - _PROBE_BYTES)):
                    digest.update(source.read(offset, _PROBE_BYTES))
        return digest.hexdigest()

    def summary(self) -> dict[str, int | str]:
        return {"count": len(self.entries), "bytes": self.size_bytes, "digest": self.fingerprint}

    def exceeds_cache(self) -> bool:
        disk = self.reading.storage.cache.disk if self.reading.cached_bytes else None
        try:
            limit_bytes = disk.usage().limit_bytes if disk else None
        except OSError:
            return False
        return limit_bytes is not None and self.reading.cached_bytes > FITTING_SHARE * limit_bytes


def error_in(piece: object) -> Exception | None:
    return piece.error if isinstance(piece, Skipped) else piece if isinstance(piece, Exception) else None


def _within_limit(entry: Entry, index: _Index) -> _Index:
    if index is not None and index.count > 1 << ROW_BITS:
        raise ValueError(f"{entry.label}: has {index.count:,} samples, over the limit of {1 << ROW_BITS:,}")
    return index


def sample_label(entries: Sequence[Entry], sample_id: int) -> str:
    number, row = divmod(sample_id, 1 << ROW_BITS)
    return f"{entries[number].label}, sample {row}"


@contextmanager
def naming_samples(entries: Sequence[Entry]) -> Iterator[None]:
    """Turns the ids in an error into the files' names."""
    try:
        yield
    except ColumnTypeError as error:
        found = " but ".join(f"{kind} in {sample_label(entries, at)}" for kind, at in error.found[:2])
        raise ValueError(f"the column {error.name!r} is {found}; one column must have one type") from None
