"""Writes fetched blocks to the disk tier behind the readers' backs, many to one ledger transaction."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from tfio_cache.disk import Delivery, DiskTier
from tfio_cache.process import start_thread

_GROUP_BLOCKS = 32
# Each holds a claim, and the kernel walks through all claims for every new one. The budget, which is in
# bytes, would let tiny files pile up by the hundred thousand.
_MOST_QUEUED = 128
_IDLE_SECONDS = 30.0
# More writers than this only fight the readers for the interpreter.
_MOST_THREADS = max(2, min((os.cpu_count() or 1) // 4, 4))

Done = Callable[[bool], None]


class Writer:
    """Safe across threads; a forked child makes a new one."""

    def __init__(self, disk: DiskTier) -> None:
        self._disk = disk
        self._changed = threading.Condition(lock := threading.RLock())
        self._shortened = threading.Condition(lock)
        self._queue: deque[tuple[Delivery, Done]] = deque()  # Under _changed.
        self._threads = 0  # Under _changed.

    def submit(self, delivery: Delivery, done: Done) -> None:
        """`done` is always called, with whether all the blocks were kept. Waits while the queue is full."""
        with self._changed:
            self._shortened.wait_for(lambda: len(self._queue) < _MOST_QUEUED)
            self._queue.append((delivery, done))
            self._changed.notify()
            spawn = self._threads < min(_MOST_THREADS, len(self._queue))
        if spawn and not start_thread(self._work, "tfio-write"):
            while not self._threads and self._queue:
                self._write_group()

    def _work(self) -> None:
        with self._changed:
            if self._threads == _MOST_THREADS:
                return
            self._threads += 1
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                    self._threads -= 1
                    return
            self._write_group()

    def _write_group(self) -> None:
        group: list[tuple[Delivery, Done]] = []
        with self._changed:
            while self._queue and sum(len(delivery.blocks) for delivery, _ in group) < _GROUP_BLOCKS:
                group.append(self._queue.popleft())
            self._shortened.notify(len(group))
        if not group:
            return
        kept = [False] * len(group)
        try:
            kept = self._disk.store([delivery for delivery, _ in group])
        except Exception as error:
            self._disk.warn(error)
        finally:
            for (_, done), whole in zip(group, kept, strict=True):
                done(whole)
