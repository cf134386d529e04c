"""Background threads that never keep the interpreter from exiting, as an executor's would."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

T = TypeVar("T")

_GRACE_SECONDS = 0.3  # Time enough to finish decoding; a thread that waits on the network is left behind.
_MAX_DECODERS = 8

_crews: set[Crew] = set()
os.register_at_fork(after_in_child=_crews.clear)


def decoders(processes: int = 1) -> int:
    """How many threads each of several processes should decode on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // processes, _MAX_DECODERS))


class Crew:
    """A pool of threads, started on demand, that end together.

    If `helped`, the thread that submits is one of the `size`: it runs jobs while it waits for a result.
    One busy thread more than there are cores would keep preempting it, and all the others wait on it.
    """

    def __init__(self, size: int, *, helped: bool = False) -> None:
        self.size = size
        self._helped = helped
        self.stopped = False
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._workers = int(helped)  # Changed only by the one thread that submits.
        self._turns = threading.Semaphore(0)
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        _crews.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._pid == os.getpid():
            self.stop()
            self.wait(time.monotonic() + _GRACE_SECONDS)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self.check()
        future: Future[T] = Future()
        self._jobs.put((future, job))
        if self._workers < self.size:
            self._workers += 1
            self._start(self._work)
        if self.stopped:
            future.cancel()  # The threads may be gone already.
        return future

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        futures = [self.submit(lambda item=item: function(item)) for item in items]  # type: ignore[misc]
        return [self.result(future) for future in futures]

    def result(self, future: Future[T]) -> T:
        while self._helped and not future.done() and (job := self._take()):
            _run(*job)
        return future.result()

    def check(self) -> None:
        """Ends a long job early once nobody wants its result."""
        if self.stopped:
            raise CancelledError

    def ahead(self, items: Generator[T, None, None], count: int) -> Iterator[T]:
        """Runs a generator on a thread of its own, at most `count` items ahead. Once for each crew."""
        ready: SimpleQueue[tuple[T] | BaseException | None] = SimpleQueue()

        def produce() -> None:
            try:
                while self._turns.acquire() and not self.stopped:
                    ready.put((next(items),))
                self.check()
            except StopIteration:
                ready.put(None)
            except BaseException as error:
                ready.put(error)
            finally:
                items.close()

        self._turns.release(count)
        self._start(produce)
        while True:
            if self._pid != os.getpid():
                raise RuntimeError("this pass over a dataset began before a fork; start a new one")
            item = ready.get()
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            self._turns.release()
            yield item[0]

    def stop(self) -> None:
        self.stopped = True
        self._turns.release()
        while job := self._take():
            job[0].cancel()
        self._jobs.put(None)

    def wait(self, deadline: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        _crews.discard(self)

    def _take(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        try:
            job = self._jobs.get_nowait()
        except Empty:
            return None
        if job is None:
            self._jobs.put(None)
        return job

    def _start(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="tfio-data", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _work(self) -> None:
        while job := self._jobs.get():
            if self.stopped:
                job[0].cancel()
            _run(*job)
            del job
        self._jobs.put(None)


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside Arrow when the interpreter ends aborts the process."""
    crews = list(_crews)
    for crew in crews:
        crew.stop()
    deadline = time.monotonic() + _GRACE_SECONDS
    for crew in crews:
        crew.wait(deadline)
