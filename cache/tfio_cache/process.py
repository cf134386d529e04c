"""Hooks for the life of the process: threads, forks and exit."""

from __future__ import annotations

import atexit
import errno
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, which has one thread: replace locks, and forget other threads' work."""


class Finishing(Protocol):
    def finish(self) -> None:
        """Runs when the process exits."""


_fork_aware: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_finishing: weakref.WeakSet[Finishing] = weakref.WeakSet()
_hooked_pid = 0


def start_thread(target: Callable[[], None], name: str) -> bool:
    """False if no thread can be started. After Ctrl-C it may run or not, so threads count themselves."""
    if sys.is_finalizing():  # Python 3.11 would wait for ever for it to run.
        return False
    handling = sys.exception()
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError as error:
        # An interrupt within `start` can make it release a lock that it does not hold.
        if error.__context__ is not None and error.__context__ is not handling:
            raise error.__context__ from None
        return False
    return True


def refuse_at_teardown(name: str) -> None:
    """After the exit hooks all other threads are frozen, so whatever needs one would wait for ever."""
    if sys.is_finalizing():
        raise OSError(errno.ECANCELED, "Too late for a request: the interpreter is shutting down", name)


def reset_after_fork(owner: ForkAware) -> None:
    _fork_aware.add(owner)


def finish_at_exit(owner: Finishing) -> None:
    """Call again after a fork: `multiprocessing` children skip `atexit` and drop inherited finalizers."""
    global _hooked_pid
    _finishing.add(owner)
    if _hooked_pid != os.getpid() and (util := sys.modules.get("multiprocessing.util")):
        _hooked_pid = os.getpid()
        util.Finalize(None, _finish, exitpriority=0)


def _after_fork() -> None:
    for owner in list(_fork_aware):
        owner.after_fork()


# Exit hooks run in reverse. This registers weakref's first, so that clients close after what needs them.
weakref.finalize(sys, int)


@atexit.register
def _finish() -> None:
    for owner in list(_finishing):
        owner.finish()


os.register_at_fork(after_in_child=_after_fork)
