"""Memory for blocks on their way in. Fresh pages cost more than the download itself, so it is reused."""

from __future__ import annotations

import ctypes
import io
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tfio_cache.keys import Bytes

_LEAST_MAPPED_BYTES = 256 << 10
_SLAB_BYTES = 8 << 20  # Large enough for the kernel to use huge pages.

# Safe across threads and forks without a lock: each step is one atomic operation.
_idle: dict[int, deque[tuple[mmap.mmap, int]]] = {}


def allocate(size_bytes: int, *, reusable: bool) -> memoryview:
    """A buffer with undefined content. A reusable one returns to the pool with the last view of it."""
    if not reusable or size_bytes < _LEAST_MAPPED_BYTES or size_bytes % mmap.PAGESIZE:
        return memoryview(bytearray(size_bytes))
    pool = _idle.setdefault(size_bytes, deque())
    try:
        place = pool.pop()
    except IndexError:
        count = max(1, _SLAB_BYTES // size_bytes)
        slab = mmap.mmap(-1, count * size_bytes, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            slab.madvise(mmap.MADV_HUGEPAGE)
        pool.extend((slab, number * size_bytes) for number in range(count - 1, 0, -1))
        place = (slab, 0)
    # Slices of a view keep its exporter alive, not the view; hence an exporter that can be watched.
    exporter = (ctypes.c_ubyte * size_bytes).from_buffer(*place)
    weakref.finalize(exporter, pool.append, place).atexit = False
    return memoryview(exporter).cast("B")


def copy(target: memoryview, source: memoryview) -> None:
    """A long copy lets other threads run. Both views are writable, and equally long."""
    if len(target) < _LEAST_MAPPED_BYTES:
        target[:] = source
    else:
        to, start = ctypes.c_char.from_buffer(target), ctypes.c_char.from_buffer(source)
        ctypes.memmove(ctypes.addressof(to), ctypes.addressof(start), min(len(target), len(source)))


def read_bytes(readinto: Callable[[int, memoryview], int], offset: int, size_bytes: int) -> bytes:
    # BytesIO hands over its buffer, where bytes(bytearray) would copy it.
    result = io.BytesIO(bytes(max(0, size_bytes)))
    with result.getbuffer() as view:
        found = readinto(offset, view)
    result.truncate(found)
    return result.getvalue()


def release_idle() -> None:
    """The pool never holds more than was once in use; this gives that back to the system."""
    for size_bytes, pool in list(_idle.items()):
        with suppress(IndexError):
            for _ in range(len(pool)):
                slab, offset = pool.popleft()
                slab.madvise(mmap.MADV_DONTNEED, offset, size_bytes)


class Sink:
    """Takes the bytes of one request as they arrive, straight into its blocks."""

    def __init__(self, blocks: list[memoryview]) -> None:
        self._unfilled = deque(blocks)
        self.received_bytes = 0
        """Also counts what did not fit."""
        self.retries = 0
        """For a fetch to count the requests that it repeats and does not report otherwise."""

    def append(self, piece: Bytes) -> None:
        rest = memoryview(piece).cast("B") if len(piece) else memoryview(b"")
        while rest and self._unfilled:
            space = self.space()
            size = min(len(rest), len(space))
            space[:size] = rest[:size]
            self.advance(size)
            rest = rest[size:]
        self.received_bytes += len(rest)

    def space(self) -> memoryview:
        """Where the next bytes go, for a reader that can put them there itself; then call `advance`."""
        return self._unfilled[0]

    def advance(self, size_bytes: int) -> None:
        self.received_bytes += size_bytes
        space = self._unfilled.popleft()
        if size_bytes < len(space):
            self._unfilled.appendleft(space[size_bytes:])


class StreamingFetch(NamedTuple):
    """A fetch that spares a copy: `run(offset, size, sink)` appends the bytes to the sink."""

    run: Callable[[int, int, Sink], None]
