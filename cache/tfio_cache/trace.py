"""Records reads for later replay, in every process that has `TFIO_TRACE` set to a file's path.

A trace, format 1, is a run of chunks. Each is appended with one write, so processes can share the file.

    magic | version | process | length of opens | length of events | hash of the rest | opens | events

Opens is a JSON list of `Opened`. An event is four little-endian doubles: time, code, offset and size. The
code is 8 × the handle's number in its process + the kind of event.
"""

from __future__ import annotations

import itertools
import json
import logging
import os
import struct
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_64_intdigest

from tfio_cache.file import CachedFile
from tfio_cache.process import finish_at_exit

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

log = logging.getLogger("tfio.cache")

VARIABLE = "TFIO_TRACE"
MAGIC = b"tfiotrace"
VERSION = 1
HEADER = struct.Struct("<9sB8sQQQ")
KINDS = 8
READ, STREAM, PREFETCH, CANCEL, CLOSE = range(5)
"""STREAM is a read of a file that is being read in order."""

_FLUSH_SECONDS = 0.25


class Opened(NamedTuple):
    handle: int
    filename: str
    origin: str
    signature: str | None
    """None if the blocks are not kept past the handle."""
    size: int
    memory_bytes: int
    scan_tag: str | None
    scan_began: float | None


class Recorder:
    """One per process and trace. Safe across threads. Never raises: a trace must not fail a job."""

    def __init__(self, path: str) -> None:
        self.opens: list[Opened] = []
        self.events: list[float] = []
        """Extended by whole events, which is atomic."""
        self.handles = itertools.count()
        self._path = path
        self._pid = os.getpid()
        self._process = os.urandom(8)
        self._lock = threading.Lock()
        self._failed = False

    def start(self) -> None:
        finish_at_exit(self)
        threading.Thread(target=self._flush_for_ever, name="tfio-trace", daemon=True).start()

    def _flush_for_ever(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            self.finish()

    def finish(self) -> None:
        """Writes all that has been recorded."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            # Events are taken first, so that none is written before its handle's record.
            events, opens = _take(self.events), _take(self.opens)
            if self._failed or not (events or opens):
                return
            try:
                self._append(json.dumps(opens).encode(), struct.pack(f"<{len(events)}d", *events))
            except OSError as error:
                self._failed = True
                log.warning("cannot write the trace %s: %s; tracing stops here", self._path, error)

    def _append(self, opens: bytes, events: bytes) -> None:
        body = opens + events
        chunk = HEADER.pack(MAGIC, VERSION, self._process, len(opens), len(events), xxh3_64_intdigest(body))
        with open(self._path, "a+b", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if not MAGIC.startswith(os.pread(file.fileno(), len(MAGIC), 0)):
                raise OSError("the file holds something else")
            if file.write(chunk + body) != len(chunk) + len(body):
                raise OSError("no space left")


def _take(items: list[Any]) -> list[Any]:
    taken = items[:]
    del items[: len(taken)]
    return taken


_recorders: dict[tuple[int, str], Recorder] = {}


def recorder_for(path: str) -> Recorder:
    key = (os.getpid(), path)
    if key not in _recorders:
        new = Recorder(os.path.abspath(path))
        if _recorders.setdefault(key, new) is new:
            new.start()
    return _recorders[key]


class TracedFile(CachedFile):
    """A subclass, so that reads pay nothing while tracing is off."""

    _recorder: Recorder | None = None
    _record: Callable[[tuple[float, int, int, int]], None]
    _code: int

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._path = os.environ[VARIABLE]

    def after_fork(self) -> None:
        super().after_fork()
        self._recorder = None

    def _begin(self) -> None:
        """Declares the handle at its first use in each process."""
        recorder = recorder_for(self._path)
        handle = next(recorder.handles)
        version, scan = self.version, self.loader.scan
        recorder.opens.append(
            Opened(
                handle,
                version.filename,
                version.origin,
                None if self._private else version.signature,
                self.size,
                self._cache.memory.limit_bytes,
                scan.tag if scan else None,
                scan.began if scan else None,
            )
        )
        self._code, self._record = KINDS * handle, recorder.events.extend
        self._recorder = recorder

    def readinto(self, offset: int, buffer: WriteableBuffer) -> int:
        size = CachedFile.readinto(self, offset, buffer)
        if self._recorder is None:
            self._begin()
        self._record((time.time(), self._code + self.streaming, offset, size))
        return size

    def prefetch(self, offset: int, size_bytes: int) -> int:
        reached = super().prefetch(offset, size_bytes)
        if self._recorder is None:
            self._begin()
        self._record((time.time(), self._code + PREFETCH, offset, min(reached, self.size) - offset))
        return reached

    def cancel(self, offset: int = 0, size_bytes: int | None = None) -> None:
        super().cancel(offset, size_bytes)
        if self._recorder and not self.closed:
            size = self.size if size_bytes is None else size_bytes
            self._record((time.time(), self._code + CANCEL, offset, size))

    def close(self, *, wait: bool = True) -> None:
        recorder = None if self.closed else self._recorder
        super().close(wait=wait)
        if recorder:
            self._record((time.time(), self._code + CLOSE, 0, 0))
            if wait:  # A pool's workers are killed as soon as their last task is done.
                recorder.finish()


def is_tracing() -> bool:
    return bool(os.environ.get(VARIABLE))


def file_class() -> type[CachedFile]:
    return TracedFile if is_tracing() else CachedFile
