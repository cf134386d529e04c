"""Threads for uploads, copies and listings. They are daemons, so that Ctrl-C need not wait for a request."""

from __future__ import annotations

import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tfio_cache.process import reset_after_fork, start_thread

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 10.0
_SPELL_SECONDS = 0.1
_here = threading.local()


class Workers:
    """A pool that grows on demand, to the most that a caller has allowed, and shrinks when idle."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._threads = 0  # Under _lock.
        self._unfinished = 0  # Under _lock; jobs queued or running.

    def submit(self, job: Callable[[], R], most_threads: int) -> Future[R]:
        """Runs the job in the caller if that is one of these threads, which must not wait for each other."""
        future: Future[R] = Future()
        with self._lock:
            inline = getattr(_here, "workers", None) is self or sys.is_finalizing()
            if not inline and self._threads <= self._unfinished and self._threads < most_threads:
                inline = not start_thread(self._work, self._name)
                self._threads += not inline
            if not inline:
                self._unfinished += 1
                self._jobs.put((future, job))
        if inline:
            _run(future, job)
        return future

    def map(self, function: Callable[[T], R], items: Iterable[T], most_threads: int) -> Iterator[R]:
        """Results in order. After a failure, jobs under way are waited for, unless it is an interrupt."""
        items = list(items)
        if len(items) == 1:
            yield function(items[0])
            return
        futures: deque[Future[R]] = deque()
        try:
            for item in items:
                if len(futures) >= 4 * most_threads:
                    yield result_of(futures.popleft())
                futures.append(self.submit(lambda item=item: function(item), most_threads))  # type: ignore[misc]
            while futures:
                yield result_of(futures.popleft())
        except Exception:
            for future in [future for future in futures if not future.cancel()]:
                future.exception()
            raise
        finally:
            for future in futures:
                future.cancel()

    def _work(self) -> None:
        _here.workers = self
        while True:
            try:
                _run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def result_of(future: Future[R]) -> R:
    """Waits in spells, since a Ctrl-C that comes just as a wait begins is noticed only when it ends."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_SPELL_SECONDS)
    return future.result()


def _run(future: Future[R], job: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


class LastingExecutor(ThreadPoolExecutor):
    """For a client's event loop. asyncio's refuses work, even name look-ups, once the main thread ends."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            return _LATE.submit(lambda: fn(*args, **kwargs), 32)


_LATE = Workers("tfio-late")
FILES = Workers("tfio-files")
"""For jobs that handle a whole file or folder. They may wait for `PARTS`."""
PARTS = Workers("tfio-parts")
"""For single requests."""
