"""Pausing the cyclic garbage collector while a large table is built."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()  # Those that turned the collector off, and will turn it on again.


@contextmanager
def collector_paused(worthwhile: bool) -> Iterator[None]:
    """For computation only, never waiting. With 100,000 tensors, fruitless passes take most of the time."""
    if not (worthwhile and gc.isenabled()):
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _after_fork() -> None:
    if _pauses:  # The thread that would have ended the pause is not in the child.
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_after_fork)
