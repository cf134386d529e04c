"""Runs fetches on a bounded set of threads, and keeps what is fetched ahead within one budget."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from tfio_cache.memory import Key
from tfio_cache.process import start_thread

_IDLE_THREAD_SECONDS = 30.0
_ABANDONED_SECONDS = 5.0


class Flight:
    """One block on its way to a reader. It ends with `data`, an `error`, or neither: look on disk."""

    __slots__ = (
        "__weakref__",
        "charged",
        "data",
        "error",
        "fetched_at",
        "index",
        "landed",
        "owner",
        "request",
        "shared",
        "stored",
    )

    def __init__(self, request: Request, index: int, owner: dict[int, Flight]) -> None:
        self.request = request
        self.index = index
        self.owner = owner
        self.data: memoryview | None = None
        self.error: BaseException | None = None
        self.fetched_at = 0.0
        self.stored = False
        self.shared = False
        """Another file of this process fetched the data."""
        self.charged = 0  # Under the scheduler's lock; this block's part of the budget.
        self.landed = threading.Lock()  # Held until the flight ends. Far cheaper to make than an Event.
        self.landed.acquire()

    @property
    def wanted(self) -> bool:
        return self.owner.get(self.index) is self


class Request:
    """Adjacent blocks that are fetched together."""

    __slots__ = ("finished_at", "flights", "holds", "needed", "overdrawn", "run", "small", "started")

    def __init__(self, run: Callable[[list[Flight]], None], *, needed: bool, small: bool) -> None:
        self.run = run
        self.needed = needed
        """A read asked for it; otherwise it is read-ahead, whose errors nobody needs to hear of."""
        self.small = small
        self.overdrawn = False
        """It exceeds the budget, so its reader waits for the disk write too; else those could pile up."""
        self.flights: list[Flight] = []
        self.started = False
        self.holds = 1  # Under the scheduler's lock; its run, and each of its queued writes.
        self.finished_at: float | None = None


class Scheduler:
    """Safe across threads; a forked child makes a new one.

    A block counts against the budget from its submission until it is both written to disk and taken by
    its reader. Only blocks that a reader is waiting for may exceed the budget.
    """

    def __init__(self, connections: int, budget_bytes: int) -> None:
        self.connections = connections
        self.budget_bytes = budget_bytes
        self.lock = threading.RLock()  # Reentrant, since garbage collection may close a file anywhere.
        self.used_bytes = 0  # Under lock; the sum of all flights' charges.
        self.fetching: WeakValueDictionary[Key, Flight] = WeakValueDictionary()
        """Under lock; the flight that fetches or has fetched a block, for other files to share."""
        self._queue: deque[Request] = deque()  # Under lock; urgent requests at the left.
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # At least one for each entry of _queue.
        self._threads = 0  # Under lock.
        self._busy = 0  # Under lock.
        self._untaken: OrderedDict[Flight, None] = OrderedDict()  # Under lock; finished, oldest first.

    def has_room(self, size_bytes: int) -> bool:
        """Call under `lock`. Takes back blocks that are safe on disk or that their reader has left."""
        while self.used_bytes + size_bytes > self.budget_bytes and self._untaken:
            oldest = next(iter(self._untaken))
            if (
                not oldest.stored
                and time.monotonic() - (oldest.request.finished_at or 0) < _ABANDONED_SECONDS
            ):
                break
            oldest.data = None
            self._settle(oldest)
        return self.used_bytes + size_bytes <= self.budget_bytes

    def add(self, request: Request, index: int, size_bytes: int, owner: dict[int, Flight]) -> None:
        """Call under `lock`."""
        owner[index] = flight = Flight(request, index, owner)
        request.flights.append(flight)
        flight.charged = size_bytes
        self.used_bytes += size_bytes

    def submit(self, request: Request, *, urgent: bool) -> None:
        """Queues a request; an urgent one, which may be queued already, goes first.

        Where no thread can be had, the caller runs an urgent request itself, and others wait to become so.
        """
        with self.lock:
            if request.started:
                return
            self._wakeups.put(None)
            (self._queue.appendleft if urgent else self._queue.append)(request)
            spawn = self._threads < min(self.connections, self._busy + len(self._queue))
        if spawn and not start_thread(self._work, "tfio-fetch"):
            with self.lock, suppress(ValueError, Empty):
                if self._threads:
                    return
                self._queue.remove(request)
                self._wakeups.get_nowait()
            if urgent:
                self._run(request)

    def release(self, flight: Flight) -> None:
        """The reader has taken the block, or no longer wants it."""
        with self.lock:
            if flight.wanted:
                del flight.owner[flight.index]
            if flight.request.finished_at is not None or not flight.request.started:
                self._settle(flight)

    def _settle(self, flight: Flight) -> None:
        self._untaken.pop(flight, None)
        self.used_bytes -= flight.charged
        flight.charged = 0

    def _work(self) -> None:
        with self.lock:
            if self._threads == self.connections:
                return
            self._threads += 1
        while True:
            try:
                self._wakeups.get(timeout=_IDLE_THREAD_SECONDS)
            except Empty:
                with self.lock:
                    if not self._queue:
                        self._threads -= 1
                        return
            else:
                self._run()

    def _run(self, request: Request | None = None) -> None:
        """By default, the first in the queue."""
        with self.lock:
            if request is None and self._queue:
                request = self._queue.popleft()
            if request is None or request.started:
                return
            request.started = True
            self._busy += 1
        try:
            request.run(request.flights)
        finally:
            with self.lock:
                self._busy -= 1
            self.let_go(request)

    def hold(self, request: Request) -> None:
        with self.lock:
            request.holds += 1

    def let_go(self, request: Request) -> None:
        with self.lock:
            request.holds -= 1
            if request.holds:
                return
            request.finished_at = time.monotonic()
            flights, request.flights = request.flights, []
            for flight in flights:
                if flight.wanted and flight.data is not None:
                    self._untaken[flight] = None
                else:
                    self._settle(flight)
