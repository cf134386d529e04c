"""The process in which h5py runs. It opens no file: it asks its parent for every byte.

Each message is a tag byte and a body. The parent sends a request as JSON, and answers each `READ`.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import os
import resource
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import LRUCache

from tfio.checkpoint.dtypes import STORED, bytes_of
from tfio.checkpoint.table import MAX_HEADER_BYTES

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BEGUN, READ, RESULT, FAILED, DONE = (bytes([tag]) for tag in b"brvfd")
RANGE = struct.Struct("<QQ")
_MESSAGE_BYTES = 1 << 20
_IDLE_SECONDS = 10
_ROWS = 1000
_PAGES = 256


class _ParentsFile(io.RawIOBase):
    """Reads whole pages, as HDF5's many small reads lie close together."""

    def __init__(self, parent: Connection, offset: int, size_bytes: int, page_bytes: int) -> None:
        self._parent = parent
        self._offset = offset
        self._size = size_bytes
        self._page_bytes = page_bytes
        self._pages: LRUCache[int, bytes] = LRUCache(_PAGES)
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer).cast("B")
        if not 0 <= self._position <= self._size - len(out):
            raise OSError(f"it refers to {len(out)} bytes at offset {self._position}, outside the file")
        done = 0
        while done < len(out):
            number, at = divmod(self._offset + self._position + done, self._page_bytes)
            part = memoryview(self._page(number))[at : at + len(out) - done]
            out[done : done + len(part)] = part
            done += len(part)
        self._position += done
        return done

    def _page(self, number: int) -> bytes:
        if (page := self._pages.get(number)) is None:
            start = number * self._page_bytes
            size_bytes = min(self._page_bytes, self._offset + self._size - start)
            self._parent.send_bytes(READ + RANGE.pack(start, size_bytes))
            page = self._pages[number] = self._parent.recv_bytes()
        return page


def _allow(seconds: float) -> None:
    """The kernel ends this process after that much more processor time, wherever it is. Waiting is free."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _datasets(root: Any, seconds: float) -> Iterator[bytes]:
    """Lists of descriptions, as JSON."""
    import h5py

    found: dict[bytes, bool] = {}
    name_bytes = 0

    def visit(name: bytes, info: Any) -> str | None:
        nonlocal name_bytes
        _allow(seconds)
        if name in found:
            return "its groups form a loop"
        found[name] = info.type == h5py.h5o.TYPE_DATASET
        name_bytes += len(name)
        return (
            f"its names pass the limit of {MAX_HEADER_BYTES} bytes" if name_bytes > MAX_HEADER_BYTES else None
        )

    if problem := h5py.h5o.visit(root.id, visit, info=True):  # It follows no soft or external link.
        raise ValueError(problem)
    names = (name for name, is_dataset in found.items() if is_dataset)
    while batch := list(itertools.islice(names, _ROWS)):
        rows = []
        for name in batch:
            _allow(seconds)
            rows.append(_describe(name, h5py.h5d.open(root.id, name)))
        yield json.dumps(rows).encode()


def _describe(name: bytes, dataset: Any) -> list[Any]:
    """The name, the dtype if tfio has it, the shape, the bytes as read and as stored, and where they lie."""
    import h5py

    text, shape, stored = name.decode(errors="surrogateescape"), dataset.shape, dataset.dtype
    creation = dataset.get_create_plist()
    if creation.get_external_count() or creation.get_layout() == h5py.h5d.VIRTUAL:
        return [text, "dataset whose values are in other files"]
    dtype: str | None = stored.name
    if h5py.check_string_dtype(stored):
        dtype = "string"
    elif stored.kind == "V" and not stored.names:  # Keras keeps bfloat16 as bytes, named in an attribute.
        dtype = str(h5py.Dataset(dataset).attrs.get("dtype"))
    if shape is None or not (
        dtype == "string" or (dtype in STORED and STORED[dtype].itemsize == stored.itemsize)
    ):
        return [text, f"dataset of {stored!s:.100} and shape {shape}"]
    stored_bytes = dataset.get_storage_size()
    # HDF5 has numbers of any precision and padding, which it converts as it reads.
    usual = dtype != "string" and dataset.get_type() == h5py.h5t.py_create(stored, logical=True)
    offset = dataset.get_offset() if stored_bytes and usual else None
    return [
        text,
        dtype,
        shape,
        math.prod(shape) * stored.itemsize,
        stored_bytes,
        offset,
        stored.byteorder == ">",
    ]


def _elements(dataset: Any, strings: bool) -> Iterator[bytes]:
    """In C order. Strings are all their lengths, as 64-bit numbers, and then all their bytes."""
    values = np.asarray(dataset[()], object if strings else dataset.dtype.newbyteorder("="))
    if strings:
        lengths = np.fromiter(map(len, values.flat), np.uint64, values.size)
        values = np.frombuffer(b"".join([lengths.tobytes(), *values.flat]), np.uint8)
    data = bytes_of(values).data
    return (bytes(data[at : at + _MESSAGE_BYTES]) for at in range(0, len(data), _MESSAGE_BYTES))


def _serve(parent: Connection, request: dict[str, Any]) -> None:
    import h5py

    parent.send_bytes(BEGUN)
    with suppress(ValueError, OSError):  # A lower limit is in force already, or the system has none.
        resource.setrlimit(
            resource.RLIMIT_DATA, (request["memory"], resource.getrlimit(resource.RLIMIT_DATA)[1])
        )
    _allow(request["seconds"])
    try:
        with h5py.File(_ParentsFile(parent, *request["file"]), "r") as root:
            if (name := request.get("dataset")) is None:
                results = _datasets(root, request["seconds"])
            else:
                results = _elements(root[name.encode(errors="surrogateescape")], request["strings"])
            for result in results:
                parent.send_bytes(RESULT + result)
    except Exception as error:
        parent.send_bytes(FAILED + (str(error) or repr(error)).encode(errors="replace")[:300])
    else:
        parent.send_bytes(DONE)


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        while parent.poll(_IDLE_SECONDS):
            _serve(parent, json.loads(parent.recv_bytes()))
    os._exit(0)
