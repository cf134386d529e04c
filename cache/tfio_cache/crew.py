"""Threads that help a reader copy and verify a long run of blocks from disk."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tfio_cache.process import reset_after_fork, start_thread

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
        started = sum(start_thread(self._serve, "tfio-copy") for _ in range(len(self._unhired)))
        helpers = min(_MOST_HELPERS - len(self._unhired) + started, _MOST_HELPERS)
        shifts = [threading.Lock() for _ in range(helpers)]

        def work() -> None:
            with suppress(IndexError):
                while actions[0](item := rest.popleft()):
                    done.add(item)
            rest.clear()

        def help_out(shift: threading.Lock) -> None:
            # The caller meets any error again when it does the item itself.
            with shift, suppress(Exception):
                work()

        try:
            for shift in shifts:
                self._calls.put(partial(help_out, shift))
            work()
        finally:
            rest.clear()
            for shift in shifts:
                with shift:
                    pass
            actions.clear()  # A call that is still queued must not keep the reader's buffer exported.
        return done

    def _serve(self) -> None:
        try:
            self._unhired.pop()
        except IndexError:
            return
        while True:
            self._calls.get()()


CREW = Crew()
