"""The block cache: ties the tiers and the scheduler together."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from tfio_cache.blockfile import MAX_BLOCK_BYTES, BlockFile
from tfio_cache.buffers import StreamingFetch, release_idle
from tfio_cache.disk import DiskTier
from tfio_cache.file import CachedFile
from tfio_cache.holdings import DESCRIPTORS, Holdings
from tfio_cache.keys import MIB, Clock, Fetch, Scan, Version
from tfio_cache.loader import Loader
from tfio_cache.memory import MemoryBlock, MemoryTier
from tfio_cache.notes import Notes
from tfio_cache.process import finish_at_exit, reset_after_fork, start_thread
from tfio_cache.report import Reporter, process_stats
from tfio_cache.scheduler import Scheduler
from tfio_cache.stats import Stats
from tfio_cache.trace import file_class
from tfio_cache.writer import Writer

_CHORE_SECONDS = 2.0
_LOCAL_STAMPS = 4096


class BlockCache:
    """Blocks keyed by filename and signature. Safe across threads, processes and forks.

    `directory` is shared by all who name it; without one, or with `disk_bytes=0`, there is no disk tier.
    `disk_bytes=None` keeps the folder's stored limit. Ages are in seconds on `clock`: 0 keeps nothing
    and `NEVER` never expires. A process waits `patience_seconds` for another's fetch before it makes its own.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        disk_bytes: int | None = None,
        memory_bytes: int = 256 * MIB,
        block_bytes: int = MIB,
        max_age: float = 30 * 86400.0,
        connections: int = 32,
        readahead_bytes: int = 256 * MIB,
        patience_seconds: float = 10.0,
        clock: Clock = time.time,
    ) -> None:
        if not 0 < block_bytes <= MAX_BLOCK_BYTES or connections < 1:
            raise ValueError(
                f"block_bytes must be 1 to {MAX_BLOCK_BYTES} and connections positive, "
                f"not {block_bytes} and {connections}"
            )
        self.block_bytes = block_bytes
        self.max_age = max_age
        self.readahead_bytes = readahead_bytes
        self.patience_seconds = patience_seconds
        self.clock = clock
        self.counters = Stats()
        self.reporter = Reporter()
        self.memory = MemoryTier(memory_bytes, self.counters)
        self.disk: DiskTier | None = None
        if directory is not None and disk_bytes != 0:
            self.disk = DiskTier(os.fspath(directory), disk_bytes, clock, self.counters)
        self.scheduler = Scheduler(connections, readahead_bytes)
        self.writer = Writer(self.disk) if self.disk else None
        self.in_hand: Holdings[MemoryBlock] = Holdings(max(4, readahead_bytes // block_bytes // 4))
        """Fetched blocks that files are partway through."""
        self.notes = Notes(self)
        self._local_stamps = [b""] * _LOCAL_STAMPS  # Make removal hold here even if the folder is unusable.
        self._files: weakref.WeakSet[CachedFile] = weakref.WeakSet()
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._lock = threading.RLock()  # Guards _files and _loaders.
        self._chores = threading.Lock()  # Held by the thread that does them.
        reset_after_fork(self)

    def after_fork(self) -> None:
        self.counters = Stats()
        self.reporter = Reporter()
        self.memory = self.memory.for_child(self.counters)
        self.scheduler = Scheduler(self.scheduler.connections, self.readahead_bytes)
        self._lock = threading.RLock()
        self._chores = threading.Lock()
        if self.disk:
            self.disk.stats = self.counters
            self.writer = Writer(self.disk)
        for loader in self._loaders:
            loader.writes.clear()
        for file in self._files:
            file.after_fork()

    def open(
        self,
        filename: str,
        signature: str | None,
        size: int,
        fetch: Fetch | StreamingFetch,
        *,
        origin: str = "",
        block_bytes: int | None = None,
        max_age: float | None = None,
        fresh: bool = True,
        scan: Scan | None = None,
    ) -> CachedFile:
        """Opens one version of a file of `size` bytes. Nothing is fetched yet.

        Without a `signature`, blocks are not kept past the handle. `fresh` says that the source has just
        confirmed this signature, so that the file's other versions can be dropped. `origin` tells apart
        unrelated files of the same name.
        """
        max_age = self.max_age if max_age is None else max_age
        private = signature is None or max_age == 0
        if private:
            filename, max_age = f"{filename} (uncached {os.urandom(8).hex()})", float("inf")
        version = Version(filename, origin, signature or "", size, block_bytes or self.block_bytes)
        shared = self.disk.stamp(filename) if self.disk and not private else None
        disk = self.disk if shared is not None else None
        if fresh:
            self.counters.evicted_by_removal += self.memory.remove_other_versions(version)
        stamp = self._stamp(filename, shared) if disk else self.stamp(filename)
        loader = Loader(self, disk, version, fetch, stamp=stamp, max_age=max_age, scan=scan, fresh=fresh)
        file = file_class()(self, disk, version, loader, max_age=max_age, private=private)
        with self._lock:
            self._files.add(file)
            self._loaders.add(loader)
        self.start_chores()
        return file

    def stamp(self, filename: str) -> bytes:
        """A value that changes whenever any process removes this file or flushes."""
        return self._stamp(filename, self.disk.stamp(filename) if self.disk else None)

    def _stamp(self, filename: str, shared: bytes | None) -> bytes:
        return (shared or b"") + self._local_stamps[hash(filename) % _LOCAL_STAMPS]

    def stats(self) -> Stats:
        """A copy of this process's counters."""
        return process_stats(self)

    def remove_file(self, filename: str) -> int:
        """Drops a file's blocks and notes, for every later open in every process. Counts the blocks."""
        return self.remove_files([filename])

    def remove_files(self, filenames: Iterable[str]) -> int:
        """Like `remove_file` for each, but at once."""
        names, in_memory = list(filenames), 0
        for filename in names:
            self._local_stamps[hash(filename) % _LOCAL_STAMPS] = os.urandom(8)
            in_memory += self.memory.remove(filename)
        removed = max(in_memory, self.disk.remove(names) if self.disk else 0)
        self.counters.evicted_by_removal += removed
        return removed

    def flush(self) -> int:
        """Discards everything, for every later open in every process. Counts the blocks."""
        self._local_stamps = [os.urandom(8)] * _LOCAL_STAMPS
        removed = max(self.memory.clear(), self.disk.clear() if self.disk else 0)
        self.counters.evicted_by_removal += removed
        return removed

    def expire(self, filename: str) -> None:
        """Drops a file in which a reader found an expired block."""
        on_disk = self.disk and self.disk.attempt(lambda ledger: ledger.expire(filename))
        self.counters.evicted_for_age += max(self.memory.remove(filename), on_disk or 0)

    def prune(self) -> int:
        """Drops each file that has an expired block, and counts the blocks. Also runs in the background."""
        now = self.clock()
        removed = self.memory.prune(now)
        if self.disk and self.disk.command(lambda ledger: ledger.has_expired(now), write=False):
            removed = max(removed, self.disk.in_steps(lambda ledger: ledger.prune(now)))
        self.counters.evicted_for_age += removed
        return removed

    def finish(self) -> None:
        """Waits until all that has been fetched is on disk, and the ledger knows of all hits."""
        with self._lock:
            loaders = list(self._loaders)
        for loader in loaders:
            loader.wait_for_writes()
        if self.disk:
            self.disk.sync()
        self.reporter.report(self.counters, self.disk)

    def start_chores(self) -> None:
        if not self._chores.locked():
            finish_at_exit(self)
            start_thread(partial(_do_chores, weakref.ref(self), self._chores), "tfio-chores")


def _do_chores(reference: weakref.ref[BlockCache], post: threading.Lock) -> None:
    """Prunes and reports hits for as long as the cache exists."""
    if not post.acquire(blocking=False):
        return
    while True:
        time.sleep(_CHORE_SECONDS)
        cache = reference()
        if cache is None:
            return
        release_idle()
        DESCRIPTORS.discard_if(BlockFile.deleted)
        # Chores alone do not bring back a folder that was deleted.
        if cache.disk is None or os.path.isdir(cache.disk.folder.path):
            if cache.disk:
                cache.disk.sync()
            with suppress(OSError):
                cache.prune()
                if cache.disk and cache.disk.over_limit:
                    cache.counters.evicted_for_space += cache.disk.trim()
            cache.reporter.report(cache.counters, cache.disk)
        else:
            cache.memory.prune(cache.clock())
        del cache
