"""Runs h5py in a child process: on a damaged file, the HDF5 library can loop for ever or crash.

One child serves all files and threads in turn, as h5py's own lock would have it, and leaves when it is idle.
"""

from __future__ import annotations

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tfio.checkpoint.files import read_exactly
from tfio.checkpoint.formats import hdf5_worker as worker
from tfio.checkpoint.formats.diagnosis import CUT_SHORT, damaged
from tfio.checkpoint.table import Piece
from tfio.errors import require
from tfio.fs.source import Source
from tfio_cache.process import reset_after_fork

STALL_SECONDS = 10.0
"""Of processor time, for a step that takes microseconds in a sound file."""
SLOWEST_BYTES_PER_SECOND = 1 << 20
BASE_MEMORY_BYTES = 2 << 30
_PAGE_BYTES = 64 << 10
_COPIES = 16  # A short string takes several times its stored size, in HDF5 and then in Python.


class _Child:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None  # Under _lock.
        reset_after_fork(self)
        atexit.register(self._kill)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._running:
            self._running[0].returncode = 0  # It is the parent's to wait for.
            self._running[1].close()
        self._running = None

    def ask(
        self,
        source: Source,
        whole: Piece,
        use: Callable[[bytes], object],
        work_bytes: int = 0,
        **request: Any,
    ) -> None:
        """Shows `use` each result. `work_bytes` is how much the child will have to decode."""
        seconds = STALL_SECONDS + work_bytes / SLOWEST_BYTES_PER_SECOND
        request |= {
            "file": (whole.offset, whole.size, min(source.block_size, _PAGE_BYTES)),
            "seconds": seconds,
            "memory": BASE_MEMORY_BYTES + _COPIES * work_bytes,
        }
        with self._lock:
            try:
                child = self._begin(json.dumps(request).encode(), source.label)
                ended = _attend(child, source, whole, use)
            except BaseException:  # Also after a failure that it reported: its memory may be corrupt.
                self._stop()
                raise
            if ended:
                return
            status = self._stop(ending=True)
        if status == -signal.SIGPROF:
            raise damaged(whole.file, f"the HDF5 data is damaged: it stalled h5py for {seconds:.0f} s")
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL):
            raise damaged(
                whole.file, f"the HDF5 data is damaged: it crashed h5py ({signal.strsignal(-status)})"
            )
        raise OSError(f"{source.label}: the process that was reading it with h5py ended with status {status}")

    def _begin(self, request: bytes, label: str) -> Connection:
        for _ in range(2):  # The one that was there may have left.
            _, child = self._running = self._running or _start()
            with suppress(EOFError, ConnectionError):
                child.send_bytes(request)
                child.recv_bytes()
                return child
            status = self._stop(ending=True)
        raise OSError(f"{label}: {sys.executable} could not import h5py, and ended with status {status}")

    def _kill(self) -> None:
        if running := self._running:
            running[0].kill()
            running[0].wait()

    def _stop(self, *, ending: bool = False) -> int:
        running, self._running = self._running, None
        if running is None:
            return 0
        process, child = running
        if not ending:
            process.kill()
        child.close()
        return process.wait()


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    if find_spec("h5py") is None:
        require("h5py", "reading Keras checkpoints", extra="keras")
    paths = [path for path in sys.path if isinstance(path, str)]
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {worker.__name__} import main; main()"
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, *paths],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # Their stacks would count against its memory.
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
    return process, ours


def _attend(child: Connection, source: Source, whole: Piece, use: Callable[[bytes], object]) -> bool:
    """False if the child died."""
    while True:
        try:
            message = child.recv_bytes()
        except (EOFError, OSError):
            return False
        tag, body = message[:1], message[1:]
        if tag == worker.DONE:
            return True
        if tag == worker.FAILED:
            problem = body.decode(errors="replace")
            cause = f"; {CUT_SHORT}" if "truncated" in problem else ""
            raise damaged(whole.file, f"the HDF5 data is damaged: {problem}{cause}")
        if tag == worker.READ:
            offset, size_bytes = worker.RANGE.unpack(body)
            read_exactly(source, offset, data := memoryview(bytearray(size_bytes)))
            with suppress(ConnectionError):
                child.send_bytes(data)
        else:
            use(body)


ask = _Child().ask
