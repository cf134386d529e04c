"""Cuts a stream of writes into an upload's parts, and sends them in parallel within one memory budget."""

from __future__ import annotations

import errno
import logging
import sys
import threading
from concurrent.futures import Future, wait

from tfio.config import FetchSettings
from tfio.fs.backends.upload import Upload
from tfio.fs.entry import redact
from tfio.fs.retry import retrying
from tfio.fs.workers import PARTS, Workers, result_of
from tfio_cache.process import finish_at_exit, reset_after_fork

log = logging.getLogger("tfio.fs")

_EVEN_PARTS = 5000
_PARTS_PER_DOUBLING = 500
_MOST_DOUBLINGS = 9
_EXIT_WAIT_SECONDS = 10.0
_HURRIED_WAIT_SECONDS = 0.5  # Time for a request or two, yet Ctrl-C ends a command within a second.


def part_size(index: int, unit_bytes: int) -> int:
    doublings = 0 if index < _EVEN_PARTS else 1 + (index - _EVEN_PARTS) // _PARTS_PER_DOUBLING
    return unit_bytes << min(doublings, _MOST_DOUBLINGS)


class _Budget:
    """Bounds the bytes that all of this process's uploads have in flight."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self.used_bytes = 0  # Under _changed.

    def take(self, size_bytes: int, limit_bytes: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.used_bytes or self.used_bytes + size_bytes <= limit_bytes)
            self.used_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        with self._changed:
            self.used_bytes -= size_bytes
            self._changed.notify_all()


class _Unfinished:
    """The uploads that have left something in a store. They are aborted when the process exits."""

    def __init__(self) -> None:
        self.interrupted = False
        self._workers = Workers("tfio-abort")
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._uploads: dict[Upload, Future[None] | None] = {}

    def add(self, upload: Upload) -> None:
        self._uploads[upload] = None
        finish_at_exit(self)

    def holds(self, upload: Upload) -> bool:
        return self._uploads.get(upload, False) is None

    def discard(self, upload: Upload) -> None:
        self._uploads.pop(upload, None)

    def abort(self, upload: Upload) -> Future[None]:
        def attempt() -> None:
            try:
                upload.abort()
            except Exception as error:
                log.warning("%s: the unfinished upload could not be removed: %s", redact(upload.url), error)

        future = self._uploads[upload] = self._workers.submit(attempt, 32)
        future.add_done_callback(lambda _: self.discard(upload))
        return future

    def finish(self) -> None:
        hurried = self.interrupted or getattr(sys, "last_type", None) is KeyboardInterrupt
        aborts = [future or self.abort(upload) for upload, future in list(self._uploads.items())]
        wait(aborts, _HURRIED_WAIT_SECONDS if hurried else _EXIT_WAIT_SECONDS)


BUDGET = _Budget()
UNFINISHED = _Unfinished()


class PartStream:
    """For one thread at a time. After any exception, only `abort` may be called."""

    def __init__(self, upload: Upload, fetch: FetchSettings) -> None:
        self._upload = upload
        self._fetch = fetch
        self._index = 0  # Of the part being filled.
        self._buffer = bytearray()  # As long as the part if it is reused; otherwise as long as `_filled`.
        self._filled = 0
        self._sending: list[tuple[Future[None], bytearray | None]] = []

    def write(self, data: memoryview, *, borrow: bool = False) -> None:
        """With `borrow`, whole parts are sent from `data` itself, which must not change before `commit`."""
        while data:
            size = part_size(self._index, self._upload.part_bytes)
            if self._filled == size:  # Only now: a file of just one part takes one request.
                self._send(memoryview(self._buffer)[:size], self._buffer)
            elif not self._filled and len(data) > size and (borrow or not self._upload.parallel):
                self._send(data[:size], None)
                data = data[size:]
            else:
                piece = data[: size - self._filled]
                end = self._filled + len(piece)
                if end <= len(self._buffer):
                    memoryview(self._buffer)[self._filled : end] = piece
                else:
                    self._buffer += piece
                self._filled, data = end, data[len(piece) :]

    def commit(self) -> None:
        rest = memoryview(self._buffer)[: self._filled]
        if not self._index:
            UNFINISHED.add(self._upload)
            retrying(lambda: self._upload.put(rest))
            return UNFINISHED.discard(self._upload)
        self._send(rest, None)
        for future, _ in self._sending:
            result_of(future)
        self._sending, self._buffer = [], bytearray()
        retrying(self._upload.commit)
        UNFINISHED.discard(self._upload)

    def abort(self, *, patient: bool = True) -> None:
        """Unless `patient`, it leaves the request to another thread."""
        upload = self._upload
        UNFINISHED.interrupted |= isinstance(sys.exception(), KeyboardInterrupt)
        underway = [future for future, _ in self._sending if not future.cancel() and not future.done()]
        self._sending, self._buffer = [], bytearray()
        if UNFINISHED.holds(upload) and not sys.is_finalizing():
            aborted = UNFINISHED.abort(upload)
            for future in underway:  # A store may keep a part that arrives after the abort.
                future.add_done_callback(lambda sent: sent.exception() or UNFINISHED.abort(upload))
            if patient:
                result_of(aborted)

    def _send(self, data: memoryview, buffer: bytearray | None) -> None:
        upload, index, size = self._upload, self._index, len(data)
        if not index:
            UNFINISHED.add(upload)
            retrying(upload.start)
        elif not UNFINISHED.holds(upload):
            raise OSError(
                errno.ECANCELED, "The upload was aborted, as the process is exiting", redact(upload.url)
            )
        self._index, self._filled = index + 1, 0
        if not upload.parallel:
            retrying(lambda: upload.send(index, data))
            spare = self._buffer
        else:
            BUDGET.take(size, self._fetch.readahead)
            future = PARTS.submit(lambda: retrying(lambda: upload.send(index, data)), self._fetch.connections)
            future.add_done_callback(lambda _: BUDGET.give_back(size))
            self._sending.append((future, buffer))
            spare = self._collect()
        free = self._buffer if buffer is None else spare
        self._buffer = free if len(free) == part_size(self._index, upload.part_bytes) else bytearray()

    def _collect(self) -> bytearray:
        """Raises what a part met, and returns a buffer that is free again: fresh memory is slow to touch."""
        done = [sent for sent in self._sending if sent[0].done()]
        for future, _ in done:
            future.result()
        gone = {future for future, _ in done}
        self._sending = [sent for sent in self._sending if sent[0] not in gone]
        return next((buffer for _, buffer in done if buffer is not None), bytearray())
