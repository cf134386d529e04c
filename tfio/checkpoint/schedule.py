"""Runs a list of reads in order on a few threads, with the cache fetching ahead of them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tfio.checkpoint.files import Files
from tfio.fs.entry import Entry
from tfio.fs.source import Source

_MAX_THREADS = 8  # They only copy and checksum; more would not get more from the memory bus.
_BYTES_PER_THREAD = 4 << 20
_STEP_BYTES = 8 << 20  # Read-ahead ends on multiples of this, so that processes agree on their requests.


class Task(NamedTuple):
    file: Entry
    offset: int
    size: int
    run: Callable[[Source], None]
    """Reads the byte range, and no other."""


class Ahead:
    """Keeps one window of the given ranges in flight, in their order. For one thread at a time."""

    def __init__(self, files: Files, ranges: Iterable[tuple[Entry, int, int]]) -> None:
        self._files = files
        self._window_bytes = files.storage.config.fetch.readahead
        self._lead_bytes = 0  # How far the start of _left is ahead of the reads.
        self._left: deque[tuple[Entry, int, int]] = deque()  # Each a file, a start and an end.
        self._block_bytes: dict[Entry, int] = {}
        self._previous: Task | None = None
        last: Entry | None = None
        start = end = 0
        for file, offset, size in ranges:
            if file is not last:
                self._block_bytes[file] = block_bytes = files.block_bytes(file)
            # A gap that cannot hold a block costs nothing to fetch across.
            elif end <= offset < end + block_bytes:
                end = offset + size
                continue
            if last is not None:
                self._left.append((last, start, end))
            last, start, end = file, offset, offset + size
        if last is not None:
            self._left.append((last, start, end))

    def advance(self, task: Task) -> None:
        """Says that a task is about to run."""
        read_bytes, previous, self._previous = task.size, self._previous, task
        if previous and previous.file is task.file:
            gap_bytes = task.offset - previous.offset - previous.size
            read_bytes += gap_bytes if 0 < gap_bytes < self._block_bytes.get(task.file, 0) else 0
        self._lead_bytes -= read_bytes
        while self._left and self._lead_bytes < self._window_bytes:
            file, start, end = self._left[0]
            # If the budget held the window back, the reads have overtaken it.
            first = min(end, start + max(0, -self._lead_bytes - read_bytes))
            stop = start + self._window_bytes - self._lead_bytes
            stop = end if stop >= end else stop - stop % _STEP_BYTES
            reached = first
            if stop > first:
                with self._files.use(file) as source:
                    reached = source.prefetch(first, stop - first)
            self._lead_bytes += reached - start
            if reached < end:
                self._left[0] = (file, reached, end)
                return
            self._left.popleft()


def run_tasks(files: Files, tasks: Sequence[Task], ahead: Ahead | None = None) -> None:
    """Raises the first failure, once no task is running. `ahead` may reach past these tasks."""
    if len(tasks) == 1 and ahead is None:
        with files.use(tasks[0].file) as source:
            return tasks[0].run(source)
    window = ahead or Ahead(files, (task[:3] for task in tasks))
    waiting = deque(tasks)
    lock = threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                with lock:
                    if not waiting:
                        return
                    task = waiting.popleft()
                    window.advance(task)
                with files.use(task.file) as source:
                    task.run(source)
        except BaseException as error:
            failures.append(error)

    total_bytes = sum(task.size for task in tasks)
    count = min(_cores(), _MAX_THREADS, len(tasks), total_bytes // _BYTES_PER_THREAD)
    if count > 1 and files.storage.config.cache.disk_size == 0 and not tasks[0].file.url.startswith("/"):
        count = 1  # With no disk tier, threads whose tasks meet in one block would each fetch it.
    helpers = [threading.Thread(target=work, name="tfio-load", daemon=True) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    work()
    # After Ctrl-C nobody will look at the arrays, so a thread that waits for a slow store is left behind.
    if not (failures and isinstance(failures[-1], KeyboardInterrupt)):
        for helper in helpers:
            helper.join()
    if failures:
        files.cancel()
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
