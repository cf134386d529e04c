"""Threads that help a reader copy and verify a long run of blocks from disk."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue

from tfio_cache.process import reset_after_fork

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MOST_HELPERS = min(_CORES - 1, 3)  # A few threads saturate the memory bus.


class Crew:
    """Safe across threads and forks."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unhired = list(range(_MOST_HELPERS))

    def share(self, action: Callable[[int], bool], items: Iterable[int]) -> set[int]:
        """Applies `action` to items until it first fails, and returns those for which it succeeded.

        The caller works too, and does not wait for a helper busy elsewhere. No action outlasts the call.
        """
        rest, done, actions = deque(items), set(), [action]
        shifts = [threading.Lock() for _ in range(_MOST_HELPERS)]

        def work() -> None:
            with suppress(IndexError):
                while actions[0](item := rest.popleft()):
                    done.add(item)
            rest.clear()

        def help_out(shift: threading.Lock) -> None:
            # The caller meets any error again when it does the item itself.
            with shift, suppress(Exception):
                work()

        for shift in shifts:
            self._calls.put(lambda shift=shift: help_out(shift))  # type: ignore[misc]
            with suppress(IndexError, RuntimeError):
                self._unhired.pop()
                threading.Thread(target=self._serve, name="tfio-copy", daemon=True).start()
        try:
            work()
        finally:
            rest.clear()
            for shift in shifts:
                with shift:
                    pass
            actions.clear()  # A call that is still queued must not keep the reader's buffer exported.
        return done

    def _serve(self) -> None:
        while True:
            self._calls.get()()


CREW = Crew()
