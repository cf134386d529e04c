"""Gets one version's missing blocks: claim, look again, fetch, deliver, write, release."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from tfio_cache.disk import DiskTier, Write
from tfio_cache.keys import Fetch, Fetched, Scan, ShortFetchError, Version, block_name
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
        fetch: Fetch,
        *,
        max_age: float,
        scan: Scan | None,
        fresh: bool,
    ) -> None:
        self.digest = version.digest()
        self._cache = cache
        self._disk = disk
        self._version = version
        self._fetch = fetch
        self._max_age = max_age
        self._scan = scan
        self._current_at = cache.clock() if fresh else None
        self.unusable: set[int] = set()
        """Blocks whose file the reader has rejected, and perhaps could not delete."""
        self.writes: set[threading.Event] = set()
        """Disk writes under way."""

    def load(self, flights: list[Flight]) -> None:
        """Ends every flight. Holds no claim while it waits for another process."""
        pending = deque(flights)
        deadline = time.monotonic() + self._cache.patience_seconds
        pause = 0.001
        try:
            while pending:
                if not pending[0].wanted or self._on_disk(pending[0]):
                    pending.popleft().landed.release()
                elif not self._load_run(pending, unclaimed=time.monotonic() > deadline):
                    time.sleep(pause)
                    pause = min(1.5 * pause, 0.02)
        except BaseException as error:
            for flight in pending:
                flight.error = error
                flight.landed.release()

    def wait_for_writes(self) -> None:
        for write in list(self.writes):
            write.wait()

    def _name(self, flight: Flight) -> str:
        return block_name(self.digest, flight.index)

    def _on_disk(self, flight: Flight) -> bool:
        if self._disk is None or flight.index in self.unusable:
            return False
        return self._disk.holds(self._name(flight))

    def _load_run(self, pending: deque[Flight], *, unclaimed: bool) -> bool:
        """Fetches the leading blocks that this thread can claim. False if the first is another's."""
        disk = self._disk
        claimed = list(takewhile(lambda f: disk is None or disk.claim(self._name(f)), pending))
        try:
            run = list(takewhile(lambda f: not self._on_disk(f), pending if unclaimed else claimed))
            if run:
                self._fetch_run(run, pending)
        finally:
            if disk:
                for flight in claimed:
                    disk.folder.release(self._name(flight))
        return bool(run or claimed)

    def _fetch_run(self, run: list[Flight], pending: deque[Flight]) -> None:
        version, disk = self._version, self._disk
        stamp = disk.stamp(version.filename) if disk else None
        lengths = [version.block_length(flight.index) for flight in run]
        blocks = list(_cut(self._fetch_exactly(run[0].index * version.block_size, sum(lengths)), lengths))
        fetched_at = self._cache.clock()
        written = threading.Event()
        self.writes.add(written)
        try:
            for flight, data in zip(run, blocks, strict=True):
                flight.data, flight.fetched_at = data, fetched_at
                pending.popleft().landed.release()
            if disk and stamp is not None:
                stored = disk.store(
                    version,
                    [Write(self._name(f), f.index, data) for f, data in zip(run, blocks, strict=True)],
                    stamp=stamp,
                    fetched_at=fetched_at,
                    expires_at=fetched_at + self._max_age,
                    scan=self._scan,
                    current_at=self._current_at,
                )
                for flight in run:
                    flight.stored = stored and disk.keeps_readahead(self._cache.readahead_bytes, self._scan)
                    self.unusable.discard(flight.index)
        finally:
            self.writes.discard(written)
            written.set()

    def _fetch_exactly(self, offset: int, size: int) -> deque[bytes | memoryview]:
        stats = self._cache.counters
        for attempt in range(2):
            stats.retries += attempt
            stats.requests += 1
            pieces = _pieces(self._fetch(offset, size))
            found = sum(map(len, pieces))
            stats.bytes_fetched += found
            if found == size:
                return pieces
        raise ShortFetchError(f"{self._version.filename}: asked for {size} bytes at {offset}, got {found}")


def _pieces(fetched: Fetched) -> deque[bytes | memoryview]:
    if isinstance(fetched, list):
        pieces: deque[bytes | memoryview] = deque(fetched)
        fetched.clear()  # So that each piece is freed as soon as it is copied.
        return pieces
    return deque([fetched if isinstance(fetched, bytes) else memoryview(fetched).cast("B")])


def _cut(pieces: deque[bytes | memoryview], lengths: list[int]) -> Iterator[bytes]:
    """Regroups pieces into blocks, copying each byte at most once."""
    for missing in lengths:
        parts = []
        while missing:
            piece = pieces.popleft()
            if len(piece) > missing:
                view = memoryview(piece)
                piece = view[:missing]
                pieces.appendleft(view[missing:])
            parts.append(piece)
            missing -= len(piece)
        yield b"".join(parts)
