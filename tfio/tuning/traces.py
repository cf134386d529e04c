"""Makes a trace by running a command, and loads one. `tfio_cache.trace` describes the format."""

from __future__ import annotations

import functools
import json
import logging
import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tfio.errors import DataLossError
from tfio_cache import Scan
from tfio_cache.trace import CLOSE, HEADER, KINDS, MAGIC, STREAM, VARIABLE, VERSION, Opened

log = logging.getLogger("tfio.tuning")

Ints = NDArray[np.int64]

_LARGEST_FILE_BYTES = 1 << 53  # Offsets are stored as doubles.


class File(NamedTuple):
    filename: str
    origin: str
    signature: str
    size: int
    kept: bool
    """False if its blocks last only as long as one handle."""


class Handle(NamedTuple):
    process: int
    file: int
    memory_bytes: int
    scan: Scan | None


@dataclass
class Trace:
    """The arrays have one entry for each event, in the order of time."""

    files: list[File]
    handles: list[Handle]
    time: NDArray[np.float64]
    kind: Ints
    handle: Ints
    offset: Ints
    size: Ints

    @property
    def reads(self) -> NDArray[np.bool_]:
        return (self.kind <= STREAM) & (self.size > 0)

    @property
    def bytes_read(self) -> int:
        return int(self.size[self.reads].sum())

    @functools.cached_property
    def scanned_bytes(self) -> Counter[str]:
        """The size of each scan's files, by its tag."""
        sizes: Counter[str] = Counter()
        for tag, file in {(handle.scan.tag, handle.file) for handle in self.handles if handle.scan}:
            sizes[tag] += self.files[file].size
        return sizes

    @property
    def most_open_handles(self) -> int:
        """At one time, counting each from its first event to its last."""
        starts = np.sort(np.unique(self.handle, return_index=True)[1])
        ends = np.sort(len(self.handle) - np.unique(self.handle[::-1], return_index=True)[1])
        return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, "right")).max(initial=0))

    @functools.cached_property
    def processes(self) -> int:
        return len({handle.process for handle in self.handles})


def record(command: Sequence[str], path: Path, stdout: IO[str] | None = None) -> int:
    """Runs a command with tracing on, in its child processes too, and returns its exit status."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists; leave the command out to reuse it, or name a new file")
    path.touch(0o600, exist_ok=False)
    try:
        job = subprocess.Popen(command, env={**os.environ, VARIABLE: str(path.absolute())}, stdout=stdout)
    except OSError:
        path.unlink()
        raise
    # On Ctrl-C the terminal signals the job too. It is not killed here: it may be saving a checkpoint.
    status = job.wait()
    return status if status >= 0 else 128 - status


def load(path: Path) -> Trace:
    files: dict[File, int] = {}
    handles: list[Handle] = []
    processes: dict[bytes, int] = {}
    numbers: dict[tuple[int, int], int] = {}
    tables = [np.empty((0, 4))]
    for at, name, opens, events in _chunks(path):
        process = processes.setdefault(name, len(processes))
        try:
            for opened in (Opened(*fields) for fields in json.loads(opens)):
                file = _file(opened, len(handles))
                numbers[process, opened.handle] = len(handles)
                scan = (
                    None
                    if opened.scan_tag is None
                    else Scan(str(opened.scan_tag), float(opened.scan_began or 0))
                )
                handles.append(
                    Handle(process, files.setdefault(file, len(files)), int(opened.memory_bytes), scan)
                )
            table = np.frombuffer(events, "<f8").reshape(-1, 4).copy()
            if not (np.abs(table) <= _LARGEST_FILE_BYTES).all():
                raise ValueError("a number is out of range")
            # Handles are numbered by process in the file, and over all processes here.
            local, places = np.unique(table[:, 1] // KINDS, return_inverse=True)
            known = np.array([numbers[process, int(number)] for number in local], np.float64)
            table[:, 1] = KINDS * known[places] + table[:, 1] % KINDS
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise DataLossError(f"{path}: the chunk at offset {at} is malformed: {error!r}") from error
        tables.append(table)
    table = np.concatenate(tables)
    table = table[np.argsort(table[:, 0], kind="stable")]
    handle, kind = np.divmod(table[:, 1].astype(np.int64), KINDS)
    if (kind > CLOSE).any():
        raise DataLossError(f"{path}: holds an event of the unknown kind {kind.max()}")
    by_number = list(files)
    ends = np.array([by_number[h.file].size for h in handles], np.int64)[handle]
    offset = table[:, 2].astype(np.int64).clip(0, ends)
    size = table[:, 3].astype(np.int64).clip(0, ends - offset)
    return Trace(by_number, handles, table[:, 0].copy(), kind, handle, offset, size)


def _file(opened: Opened, handle: int) -> File:
    if not 0 <= opened.size <= _LARGEST_FILE_BYTES:
        raise ValueError("a file's size is out of range")
    signature = f"handle {handle}" if opened.signature is None else str(opened.signature)
    return File(
        str(opened.filename), str(opened.origin), signature, int(opened.size), opened.signature is not None
    )


def _chunks(path: Path) -> Iterator[tuple[int, bytes, bytes, bytes]]:
    """The offset, process, opens and events of each chunk."""
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size
        while (at := file.tell()) < end:
            header = file.read(HEADER.size)
            if not MAGIC.startswith(header[: len(MAGIC)]):
                raise DataLossError(
                    f"{path}: is damaged at offset {at}" if at else f"{path}: is not a tfio trace"
                )
            version = header[len(MAGIC) : len(MAGIC) + 1]
            if version and version[0] != VERSION:
                raise DataLossError(
                    f"{path}: is a trace of version {version[0]}; this tfio reads version {VERSION}"
                )
            _, _, process, opens_bytes, events_bytes, checksum = HEADER.unpack(header.ljust(HEADER.size))
            if at + HEADER.size + opens_bytes + events_bytes > end:
                log.warning("%s ends within the chunk at offset %d; using what comes before it", path, at)
                return
            body = file.read(opens_bytes + events_bytes)
            if xxh3_64_intdigest(body) != checksum:
                raise DataLossError(f"{path}: the chunk at offset {at} fails its checksum")
            yield at, process, body[:opens_bytes], body[opens_bytes:]
