"""Whole temporary copies of files that cannot be read by pinned ranges."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

import cachetools
import xxhash

from tfio.fs.backends.base import changed
from tfio.fs.entry import Entry
from tfio.fs.source import LocalSource, Source
from tfio_cache.process import reset_after_fork

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_MOST_COPIES = 64
_IDLE_SECONDS = 60.0

Key = tuple[str, str | None]
"""A URL and a signature."""


class Copy:
    """A file without a name, so nothing is left of it after a kill."""

    def __init__(self, fill: Callable[[IO[bytes]], object]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        fill(self._file)
        self._file.flush()
        self.size = os.fstat(self._file.fileno()).st_size
        self.unserved_bytes = self.size
        self._hash: str | None = None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def hash(self) -> str:
        if self._hash is None:
            total = xxhash.xxh3_128()
            for offset in range(0, self.size, 1 << 20):
                total.update(self.read(offset, 1 << 20))
            self._hash = total.hexdigest()
        return self._hash

    def read(self, offset: int, size_bytes: int) -> bytes:
        return os.pread(self._file.fileno(), size_bytes, offset)

    def source(self, entry: Entry) -> LocalSource:
        """Keeps the bytes for as long as it is open."""
        return LocalSource(entry, io.FileIO(os.dup(self._file.fileno())))


class CopySource(Source):
    """Makes a copy of its own at the first read."""

    def __init__(self, entry: Entry, fill: Callable[[IO[bytes]], object]) -> None:
        super().__init__(entry)
        self._fill = fill
        self._copy: LocalSource | None = None
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork may come while one is held.

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._copy is None:
                copy = Copy(self._fill)
                if copy.size != self.size:
                    raise changed(self.entry, f"{copy.size} bytes long, not {self.size}")
                self._copy = copy.source(self.entry)
        return self._copy.readinto(offset, buffer)

    def close(self, *, wait: bool = True) -> None:
        if self._copy is not None:
            self._copy.close()


class Copies:
    """The copies in recent use. Safe across threads and forks."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._kept: cachetools.TTLCache[Key, Copy] = cachetools.TTLCache(_MOST_COPIES, _IDLE_SECONDS)
        self._making: set[Key] = set()  # Like _kept and _sweeping, under _changed.
        self._sweeping = False

    def __contains__(self, entry: Entry) -> bool:
        with self._changed:
            key = (entry.url, entry.signature)
            return key in self._kept or key in self._making

    def find(self, entry: Entry) -> Copy | None:
        with self._changed:
            copy = self._kept.get((entry.url, entry.signature))
            return copy and self.keep(entry, copy)

    def get(self, entry: Entry, make: Callable[[], Copy]) -> Copy:
        """The copy of this version. Threads share one call of `make`."""
        key = (entry.url, entry.signature)
        with self._changed:
            self._changed.wait_for(lambda: key not in self._making)
            if copy := self.find(entry):
                return copy
            self._making.add(key)
        try:
            return self.keep(entry, make())
        finally:
            with self._changed:
                self._making.discard(key)
                self._changed.notify_all()

    def keep(self, entry: Entry, copy: Copy) -> Copy:
        with self._changed:
            self._kept[entry.url, entry.signature] = copy
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=self._sweep, name="tfio-copies", daemon=True).start()
        return copy

    def serve(self, entry: Entry, copy: Copy, offset: int, size_bytes: int) -> bytes:
        """Reads a range for the block cache. Once that has had the whole file, the copy is let go."""
        data = copy.read(offset, size_bytes)
        with self._changed:
            copy.unserved_bytes -= len(data)
            if copy.unserved_bytes <= 0:
                self._kept.pop((entry.url, entry.signature), None)
        return data

    def _sweep(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS / 4)
            with self._changed:
                self._kept.expire()
                if not self._kept:
                    self._sweeping = False
                    return
