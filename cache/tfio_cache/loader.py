"""Gets one version's missing blocks: claim, look again, fetch, deliver, write, release."""

from __future__ import annotations

import threading
import time
from collections import deque
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from tfio_cache.buffers import Sink, StreamingFetch, allocate
from tfio_cache.disk import Block, Delivery, DiskTier
from tfio_cache.keys import Fetch, Scan, ShortFetchError, Version, block_name
from tfio_cache.memory import Key
from tfio_cache.scheduler import Flight

if TYPE_CHECKING:
    from tfio_cache.cache import BlockCache


class Loader:
    """`load` runs on the scheduler's threads."""

    def __init__(
        self,
        cache: BlockCache,
        disk: DiskTier | None,
        version: Version,
        fetch: Fetch | StreamingFetch,
        *,
        stamp: bytes,
        max_age: float,
        scan: Scan | None,
        fresh: bool,
    ) -> None:
        self.digest = version.digest()
        self._cache = cache
        self._disk = disk
        self._version = version
        self._fetch = fetch
        self.stamp = stamp
        """The file's removal stamp when it was opened."""
        self._max_age = max_age
        self.scan = scan
        self._current_at = cache.clock() if fresh else None
        self.unusable: set[int] = set()
        """Blocks whose file the reader has rejected, and perhaps could not delete."""
        self.writes: set[threading.Event] = set()
        """Disk writes under way."""

    def load(self, flights: list[Flight]) -> None:
        """Ends every flight. Holds no claim while it waits for another process."""
        pending = deque(flights)
        deadline = time.monotonic() + self._cache.patience_seconds
        pause, tried = 0.001, False
        try:
            while pending:
                first = pending[0]
                # A claim is followed by a look on disk anyway.
                if not first.wanted or self._share(first) or (tried and self._on_disk(first)):
                    pending.popleft().landed.release()
                    continue
                tried = True
                if not self._load_run(pending, unclaimed=time.monotonic() > deadline):
                    time.sleep(pause)
                    pause = min(1.5 * pause, 0.02)
        except BaseException as error:
            for flight in pending:
                flight.error = error
                flight.landed.release()

    def wait_for_writes(self) -> None:
        """Gives up on a write that hangs, or that this very thread was making when the collector ran."""
        for write in list(self.writes):
            if not write.wait(self._cache.patience_seconds):
                return

    def _name(self, flight: Flight) -> str:
        return block_name(self.digest, flight.index)

    def _key(self, flight: Flight) -> Key:
        return (self._version, self.stamp, flight.index)

    def _share(self, flight: Flight) -> bool:
        """Whether this process has the block already, after waiting for a fetch of it that is under way."""
        scheduler, key = self._cache.scheduler, self._key(flight)
        with scheduler.lock:
            other = scheduler.fetching.get(key)
        if other is None:
            return key in self._cache.memory
        with other.landed:
            data = other.data
        if data is None or self._cache.clock() - other.fetched_at > self._max_age:
            with scheduler.lock:
                if scheduler.fetching.get(key) is other:
                    del scheduler.fetching[key]
            return False
        flight.data, flight.fetched_at, flight.shared = data, other.fetched_at, True
        return True

    def _enlist(self, flight: Flight) -> bool:
        """Whether this flight is to fetch its block; if so, the process's other files will wait for it."""
        scheduler, key = self._cache.scheduler, self._key(flight)
        if self._on_disk(flight):
            return False
        with scheduler.lock:
            return key not in self._cache.memory and scheduler.fetching.setdefault(key, flight) is flight

    def _on_disk(self, flight: Flight) -> bool:
        if self._disk is None or flight.index in self.unusable:
            return False
        return self._disk.holds(self._name(flight))

    def _load_run(self, pending: deque[Flight], *, unclaimed: bool) -> bool:
        """Fetches the leading blocks that this thread can claim. False if the first is another's."""
        disk = self._disk
        claimed = range(pending[0].index, pending[-1].index + 1)
        claimed = disk.claim(self.digest, claimed) if disk else claimed
        handed_over = 0
        try:
            run = list(takewhile(self._enlist, islice(pending, None if unclaimed else len(claimed))))
            if run:
                stamp = disk and disk.stamp(self._version.filename)
                blocks = self._fetch_blocks(run[0].index, len(run))
                fetched_at = self._cache.clock()
                for flight, data in zip(run, blocks, strict=True):
                    flight.data, flight.fetched_at = data, fetched_at
                if disk and stamp:
                    self._write(disk, run, blocks, stamp, claimed[: len(run)])
                    handed_over = len(run)
                for _ in run:
                    pending.popleft().landed.release()
        finally:
            if disk:
                disk.folder.release(self.digest, claimed[handed_over:])
        return bool(run or claimed)

    def _write(
        self, disk: DiskTier, run: list[Flight], data: list[memoryview], stamp: bytes, claimed: range
    ) -> None:
        """Queues blocks for the disk. Their claims and share of the budget last until they are there."""
        cache, request, fetched_at = self._cache, run[0].request, run[0].fetched_at
        written = threading.Event()

        def done(kept: bool) -> None:
            for flight in run:
                flight.stored = kept and disk.keeps_readahead(cache.readahead_bytes, self.scan)
                if kept:
                    self.unusable.discard(flight.index)
            disk.folder.release(self.digest, claimed)
            cache.scheduler.let_go(request)
            self.writes.discard(written)
            written.set()

        blocks = [
            Block(self._name(flight), flight.index, view) for flight, view in zip(run, data, strict=True)
        ]
        times = (fetched_at, fetched_at + self._max_age)
        cache.scheduler.hold(request)
        self.writes.add(written)
        assert cache.writer is not None
        cache.writer.submit(Delivery(self._version, blocks, stamp, *times, self.scan, self._current_at), done)
        if request.overdrawn:
            written.wait()

    def _fetch_blocks(self, first: int, count: int) -> list[memoryview]:
        version, stats = self._version, self._cache.counters
        lengths = [version.block_length(index) for index in range(first, first + count)]
        blocks = [allocate(length, reusable=length == version.block_size) for length in lengths]
        offset, size = first * version.block_size, sum(lengths)
        for attempt in range(2):
            stats.retries += attempt
            stats.requests += 1
            sink = Sink(blocks)
            began = time.monotonic()
            if isinstance(self._fetch, StreamingFetch):
                self._fetch.run(offset, size, sink)
            else:
                sink.append(self._fetch(offset, size))
            stats.retries += sink.retries
            stats.record_fetch(time.monotonic() - began)
            stats.bytes_fetched += sink.received_bytes
            if sink.received_bytes == size:
                return blocks
        raise ShortFetchError(
            f"{version.filename}: asked for {size} bytes at {offset}, got {sink.received_bytes}"
        )
