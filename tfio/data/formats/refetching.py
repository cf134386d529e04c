"""Tells damage on the way from damage in the store: a file is blamed only once a second fetch shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tfio.errors import DataLossError
from tfio.fs.source import CachedSource, Source
from tfio_cache import Scan, Sink

if TYPE_CHECKING:
    from tfio.fs.entry import Entry
    from tfio.fs.storage import Storage

T = TypeVar("T")

_HEAD_BYTES = 64 << 10


def examine(storage: Storage, entry: Entry, look: Callable[[Source], T], scan: Scan | None = None) -> T:
    """What `look` finds in a file; at a second try, if the first may have met bytes that came damaged."""
    try:
        with storage.source(entry, scan=scan) as source:
            return look(source)
    except (DataLossError, ValueError) as error:
        if not drop_suspect(storage, entry, error):
            raise
    with storage.source(entry, scan=scan) as source:
        return look(source)


def drop_suspect(storage: Storage, entry: Entry, error: Exception) -> bool:
    """Drops a file from the cache if a new copy might not give this error. Returns whether it did.

    A `ValueError` is nearly always a wrong option, so it costs the copy only if that starts unlike the file.
    """
    if not isinstance(error, DataLossError | ValueError):
        return False
    try:
        with storage.source(entry) as source:
            if not (isinstance(source, CachedSource) and entry.size):
                return False
            # This also shows that the store is within reach. Offline, a damaged copy is better than none.
            head = bytearray(min(entry.size, _HEAD_BYTES))
            storage.fetch(entry, 0, len(head), Sink([memoryview(head)]))
            suspect = isinstance(error, DataLossError) or head != source.read(0, len(head))
            return suspect and source.discard()
    except OSError:
        return False
