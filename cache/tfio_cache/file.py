"""An open version of a file: finds each block in flight, in memory, on disk or at its source."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from tfio_cache.blockfile import BlockFile
from tfio_cache.buffers import copy, read_bytes
from tfio_cache.crew import CREW
from tfio_cache.disk import DiskTier
from tfio_cache.holdings import DESCRIPTORS
from tfio_cache.keys import MIB, Version, block_name
from tfio_cache.loader import Loader
from tfio_cache.memory import MemoryBlock, MemoryTier
from tfio_cache.process import refuse_at_teardown
from tfio_cache.scheduler import Flight, Request

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from tfio_cache.cache import BlockCache

_MIN_REQUEST_BYTES = MIB
_MAX_REQUEST_BYTES = 8 * MIB
_MAX_REQUEST_BLOCKS = 64  # Each holds a descriptor while it is written.
_SHARED_COPY_BYTES = 3 * MIB  # Below this, waking a helper takes as long as the copy.
_INTERRUPTS = (KeyboardInterrupt, SystemExit)
PROMOTE_AFTER_READS = 64  # By then, small reads from disk have cost as much as loading the block would.


def worth_keeping(
    memory: MemoryTier, version: Version, *, has_disk: bool, streaming: bool, needed: bool, small: bool
) -> bool:
    """Whether a block just fetched goes into the memory tier, which long reads must not wash out."""
    if needed and not streaming:
        return small or not has_disk
    return not has_disk and (memory.has_room(version.block_size) or 4 * version.size <= memory.limit_bytes)


class CachedFile:
    """Made by `BlockCache.open`. Safe across threads and forks. Reads are short only at the end."""

    def __init__(
        self,
        cache: BlockCache,
        disk: DiskTier | None,
        version: Version,
        loader: Loader,
        *,
        max_age: float,
        private: bool,
    ) -> None:
        self.version = version
        self.size = version.size
        self.block_size = version.block_size
        self.streaming = False
        """Set while reading in order, so that blocks used once do not wash out the memory tier."""
        self.closed = False
        self.loader = loader
        self._cache = cache
        self._disk = disk
        self._key = version.encode()
        self._max_age = max_age
        self._private = private
        self._flights: dict[int, Flight] = {}  # Changed under the scheduler's lock.
        self._descriptors: dict[int, BlockFile] = {}
        self._requested = 0  # Blocks, so far.
        self._visiting = -1
        self._in_hand: dict[int, MemoryBlock] = {}  # The block last fetched, while it is being read.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close(wait=False)

    def after_fork(self) -> None:
        self._flights = {}

    def read(self, offset: int, size_bytes: int) -> bytes:
        return read_bytes(self.readinto, offset, min(size_bytes, self.size - offset))

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        """Fills `buffer`, fetching what is missing in parallel. After an error its content is undefined."""
        if self.closed or offset < 0:
            raise ValueError("read from a closed file" if self.closed else f"negative offset {offset}")
        out = memoryview(buffer)
        if out.itemsize != 1 or out.ndim != 1 or out.format != "B":
            out = out.cast("B") if out.nbytes else memoryview(bytearray())
        size = min(len(out), self.size - offset)
        if size <= 0:
            return 0
        index, start = divmod(offset, self.block_size)
        if start + size <= self.block_size:
            self._copy(index, start, out[:size], index + 1)
        else:
            self._copy_run(offset, out[:size])
        self._cache.counters.bytes_read += size
        return size

    def prefetch(self, offset: int, size_bytes: int) -> int:
        """Starts fetching a range, as far as the budget allows; returns the offset reached. Never waits."""
        end = min(offset + size_bytes, self.size)
        if self.closed or end <= offset:
            return max(end, offset)
        reached = self._request(offset // self.block_size, -(-end // self.block_size))
        return max(offset, min(reached * self.block_size, end))

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        """Gives up blocks fetched ahead that start within a range; by default, all."""
        end = self.size if size_bytes is None else offset + size_bytes
        for flight in list(self._flights.values()):
            if offset <= flight.index * self.block_size < end:
                if flight.request.started and not flight.stored:
                    self._cache.counters.readahead_wasted_bytes += flight.charged
                self._cache.scheduler.release(flight)

    def discard(self) -> None:
        """Forgets all cached bytes of this file, so that the next read fetches them again."""
        self.cancel()
        self._let_go()
        with suppress(OSError):
            self._cache.remove_file(self.version.filename)
        self.loader.stamp = self._cache.stamp(self.version.filename)

    def close(self, *, wait: bool = True) -> None:
        """Cancels read-ahead. With `wait`, what has been read is on disk by the time this returns."""
        if self.closed or sys.is_finalizing():  # A frozen thread may hold a lock.
            return
        self.closed = True
        self.cancel()
        self._let_go()
        if self._private:
            self._cache.memory.remove(self.version.filename)
        if wait:
            self.loader.wait_for_writes()

    def _let_go(self) -> None:
        self._visiting = -1
        self._cache.in_hand.discard_all(self._in_hand)
        DESCRIPTORS.discard_all(self._descriptors)

    def _copy_run(self, offset: int, out: memoryview) -> None:
        """Fills `out` from several blocks."""
        size = self.block_size
        first, stop = offset // size, (offset + len(out) - 1) // size + 1
        disk = self._disk

        def part(index: int) -> tuple[int, memoryview]:
            at = index * size - offset
            return max(0, -at), out[max(0, at) : at + size]

        def from_disk(index: int) -> bool:
            return (
                disk is not None
                and index not in self._flights
                and self._copy_from_disk(disk, index, *part(index))
            )

        copied: set[int] = set()
        if len(out) >= _SHARED_COPY_BYTES and disk and not self._flights:
            copied = CREW.share(from_disk, range(first, stop))
            self._cache.counters.disk_hits += len(copied - {self._visiting})
            self._visiting = stop - 1 if stop - 1 in copied else self._visiting
        ahead = first
        for index in range(first, stop):
            if index not in copied:
                if self._flights and ahead < stop:
                    ahead = self._request(max(ahead, index), stop)
                self._copy(index, *part(index), stop)

    def _copy(self, index: int, start: int, out: memoryview, stop: int) -> None:
        """Fills `out` from one block. Should it be missing, the blocks up to `stop` are asked for too."""
        cache = self._cache
        counters = cache.counters
        arriving = index != self._visiting
        self._visiting = index
        if arriving and self._in_hand:
            cache.in_hand.discard_all(self._in_hand)
        while True:
            block = None
            if index in self._flights:
                block, fetched = self._await(index)
                if fetched and arriving:
                    counters.misses += 1
                    arriving = False
                if block is not None and start + len(out) < len(block.data):
                    cache.in_hand.add(self._in_hand, index, block)
            if block is None and index not in self._descriptors:
                block = self._in_hand.get(index) or cache.memory.get((self.version, self.loader.stamp, index))
                if block is not None and self._expired(block):
                    block = None
            if block is not None:
                copy(out, block.data[start : start + len(out)])
                if arriving:
                    counters.memory_hits += 1
                    if self._disk:
                        self._disk.used_at[block_name(self.loader.digest, index)] = time.time()
                return
            if self._disk and self._copy_from_disk(self._disk, index, start, out):
                counters.disk_hits += arriving
                return
            self._request(index, stop, needed=True)

    def _expired(self, block: MemoryBlock | BlockFile) -> bool:
        """One expired block drops its whole file."""
        now = self._cache.clock()
        if now <= block.expires_at and now - block.fetched_at <= self._max_age:
            return False
        self._let_go()
        self._cache.expire(self.version.filename)
        return True

    def _copy_from_disk(self, disk: DiskTier, index: int, start: int, out: memoryview) -> bool:
        block = self._descriptors.get(index)
        if block is None:
            if index in self.loader.unusable:
                return False
            name = block_name(self.loader.digest, index)
            block = disk.open(name, self._key, index, self.version.block_length(index))
            if block is None:
                if disk.holds(name):
                    self._distrust(disk, name, index)
                return False
            if start + len(out) < block.length:
                DESCRIPTORS.add(self._descriptors, index, block)
        elif self.streaming and start + len(out) == block.length:
            DESCRIPTORS.discard(self._descriptors, index)
        if self._expired(block):
            self._distrust(disk, block.name, index)
            return False
        try:
            block.readinto(start, out)
            block.visits += 1
            if block.visits == PROMOTE_AFTER_READS and not self.streaming:
                self._promote(index, block)
        except OSError as error:
            DESCRIPTORS.discard(self._descriptors, index)
            disk.reject(block.name, error)
            self._distrust(disk, block.name, index)
            return False
        disk.used_at[block.name] = time.time()
        return True

    def _distrust(self, disk: DiskTier, name: str, index: int) -> None:
        """Bypasses a block file that cannot be used and is still there, as on a read-only disk."""
        if disk.holds(name) and not disk.usable(name, self._key, index, self.version, self._max_age):
            self.loader.unusable.add(index)

    def _promote(self, index: int, block: BlockFile) -> None:
        if self._cache.memory.has_room(block.length):
            data = memoryview(bytearray(block.length))
            block.readinto(0, data)
            key = (self.version, self.loader.stamp, index)
            self._cache.memory.put(key, MemoryBlock(data, block.fetched_at, block.expires_at))
            DESCRIPTORS.discard(self._descriptors, index)

    def _await(self, index: int) -> tuple[MemoryBlock | None, bool]:
        """The block if it is in hand, and whether this file had to fetch it."""
        cache = self._cache
        flight = self._flights.get(index)
        if flight is None:
            return None, False
        if flight.landed.locked():
            refuse_at_teardown(self.version.filename)
            cache.scheduler.submit(flight.request, urgent=True)
            with flight.landed:
                pass
        data = flight.data
        if flight.error is not None:
            with cache.scheduler.lock:
                # Where no thread could be started the reader made the fetch, and may have been interrupted.
                raising = flight.wanted and (flight.request.needed or isinstance(flight.error, _INTERRUPTS))
                # The rest of the failed request is asked for afresh, too.
                for other in list(self._flights.values()):
                    if other.error is flight.error:
                        cache.scheduler.release(other)
                    elif raising:
                        # This read's other requests may fail too, which a later read must not hear of.
                        other.request.needed = False
            if raising:
                raise flight.error
            return None, False
        if data is None:
            cache.scheduler.release(flight)
            return None, flight.stored
        block = MemoryBlock(data, flight.fetched_at, flight.fetched_at + self._max_age)
        memory = cache.memory
        request = flight.request
        keep = flight.wanted and worth_keeping(
            memory,
            self.version,
            has_disk=self._disk is not None,
            streaming=self.streaming,
            needed=request.needed,
            small=request.small,
        )
        if keep and cache.stamp(self.version.filename) == self.loader.stamp:
            memory.put((self.version, self.loader.stamp, index), block)
        cache.scheduler.release(flight)
        return block, not flight.shared

    def only_hits(self) -> bool:
        """Whether it has been read, and nothing has had to be fetched."""
        return self._visiting >= 0 and not self._requested

    def holds(self, index: int) -> bool:
        """Whether a block is cached or on its way."""
        if index in self._flights or index in self._descriptors or index in self._in_hand:
            return True
        if (self.version, self.loader.stamp, index) in self._cache.memory:
            return True
        if self._disk is None or index in self.loader.unusable:
            return False
        return self._disk.holds(block_name(self.loader.digest, index))

    def _request(self, first: int, stop: int, *, needed: bool = False) -> int:
        """Asks for the missing blocks in a range, and returns the index at which the budget ran out.

        If `needed`, the first is fetched whatever the budget says.
        """
        self._cache.start_chores()
        scheduler = self._cache.scheduler
        # Short ranges take small requests, which arrive sooner; long ones take fewer, larger ones.
        underway = (stop - first) * self.block_size
        if self.streaming:  # Other files' read-ahead counts too: a shuffle streams many at once.
            underway += max(self._requested * self.block_size, scheduler.used_bytes)
        wanted = min(max(underway // 16, _MIN_REQUEST_BYTES), _MAX_REQUEST_BYTES)
        wanted = min(wanted, scheduler.budget_bytes // scheduler.connections or wanted)
        per_request = max(1, min(wanted // self.block_size, _MAX_REQUEST_BLOCKS))
        index = first
        while index < stop:
            urgent = needed and index == first
            if not urgent and self.holds(index):
                index += 1
                continue
            end = index + 1
            while end < min(stop, index + per_request) and not self.holds(end):
                end += 1
            request = Request(self.loader.load, needed=needed, small=stop - first <= 2)
            with scheduler.lock:
                if self.closed:
                    raise ValueError("read from a closed file")
                if not scheduler.has_room(min(end * self.block_size, self.size) - index * self.block_size):
                    if not urgent:
                        break
                    end, request.overdrawn = index + 1, True
                if urgent and (self.version, self.loader.stamp, index) in self._cache.memory:
                    break
                while index < end and index not in self._flights:
                    scheduler.add(request, index, self.version.block_length(index), self._flights)
                    index += 1
            if request.flights:
                self._requested += len(request.flights)
                scheduler.submit(request, urgent=urgent)
            else:
                index += 1
        return index
