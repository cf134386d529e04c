"""Runs blocking work on threads that an interrupt need not wait for."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Raises the first error. After an error or Ctrl-C no further item is begun."""
    waiting = deque(items)
    errors: list[Exception] = []

    def serve() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except Exception as error:
                errors.append(error)

    # ThreadPoolExecutor joins its threads at exit, so a stalled request would hold up Ctrl-C.
    pool = [threading.Thread(target=serve, daemon=True) for _ in range(min(threads, len(waiting)))]
    try:
        for thread in pool:
            thread.start()
        for thread in pool:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
