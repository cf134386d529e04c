"""One save at a time on a thread, whose failure cannot go unseen."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered first, to run after ours.
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("tfio")


class _Job(threading.Thread):
    def __init__(self, what: str, work: Callable[[], object]) -> None:
        super().__init__(name="tfio-save")
        self.what = what
        self.pid = os.getpid()
        self.error: BaseException | None = None
        self.done = threading.Event()  # An interrupted join() would mark the thread as ended.
        self._work = [work]

    def run(self) -> None:
        try:
            self._work.pop()()  # Popped, so that the snapshot is freed as soon as it is written.
        except BaseException as error:
            _log.error("%s failed: %s", self.what, error)
            error.add_note(f"This comes from {self.what}.")
            self.error = error
        finally:
            self.done.set()


class Background:
    """A forked or unpickled copy starts idle: the job stays with the process that began it."""

    def __init__(self) -> None:
        self._job: _Job | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()

    def start(self, what: str, work: Callable[[], object]) -> None:
        """Call `wait` first."""
        job = _Job(what, work)
        job.start()
        self._job = job

    def wait(self) -> None:
        """Raises the job's error, once."""
        job = self._job
        if job is not None and job.pid == os.getpid():
            job.done.wait()
            self._job = None
            if job.error is not None:
                raise job.error


def _finish_all() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, _Job):
            thread.done.wait()


# Not atexit: by then thread pools take no more work, so an upload in progress would fail.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
