"""The open files of one checkpoint."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from tfio.errors import DataLossError
from tfio.fs.entry import Entry
from tfio.fs.source import LocalSource, Source
from tfio.fs.storage import Storage
from tfio_cache.process import reset_after_fork

_MAX_DESCRIPTORS = 64


class Files:
    """Opens each file at the version of its entry, when it is first read. Safe across threads and forks."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.closed = False
        self._lock = threading.Lock()
        self._sources: dict[Entry, Source] = {}  # Changed under _lock.
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Files], tuple[Storage]]:
        return Files, (self.storage,)

    def hold(self, entries: Sequence[Entry]) -> None:
        """Opens local files now, so that they stay readable if they are replaced or deleted."""
        for file in entries[:_MAX_DESCRIPTORS]:
            if file.url.startswith("/"):
                with self.use(file):
                    pass

    def block_bytes(self, file: Entry) -> int:
        return self.storage.config.for_url(file.url).block_size

    @contextmanager
    def use(self, file: Entry) -> Iterator[Source]:
        source = self._sources.get(file)
        kept = True
        if source is None:
            with self._lock:
                if self.closed:
                    raise ValueError(f"{file.label}: the checkpoint is closed")
                source = self._sources.get(file) or self.storage.source(file)
                # Only local files hold a descriptor of their own; past the limit they are opened per use.
                kept = not isinstance(source, LocalSource) or len(self._sources) < _MAX_DESCRIPTORS
                if kept:
                    self._sources[file] = source
        try:
            yield source
        finally:
            if not kept:
                source.close()

    def read(self, file: Entry, offset: int, size_bytes: int) -> bytes:
        """Short only at the end of the file."""
        with self.use(file) as source:
            return source.read(offset, size_bytes)

    def discard(self) -> bool:
        """Forgets the cached bytes of all files read so far. True if a second read may differ."""
        return sum(source.discard() for source in list(self._sources.values())) > 0

    def cancel(self) -> None:
        for source in list(self._sources.values()):
            source.cancel()

    def close(self, *, wait: bool = True) -> None:
        with self._lock:
            self.closed = True
            sources, self._sources = self._sources, {}
        for source in sources.values():
            source.close(wait=wait)

    def __del__(self) -> None:
        self.close(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def real_url(url: str) -> str:
    """One spelling for all the local paths that lead to a file."""
    return os.path.realpath(url) if url.startswith("/") else url


def read_exactly(source: Source, offset: int, out: memoryview) -> None:
    if (found := source.readinto(offset, out)) < len(out):
        raise DataLossError(
            f"{source.label}: expected {len(out)} bytes at offset {offset}, found {found}; "
            "the file was cut short"
        )
