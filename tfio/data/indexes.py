"""Where a shard's sample count and offsets come from: its own metadata, an index file, or one scan."""

from __future__ import annotations

import json
import os
import struct
import threading
from collections.abc import Callable, Sequence
from time import sleep
from typing import Any, TypeVar

import numpy as np
import xxhash

from tfio.data.formats.base import Format, ShardIndex
from tfio.data.formats.refetching import examine
from tfio.data.threads import Crew
from tfio.errors import FileChangedError
from tfio.fs.backends.base import SETTLE_SECONDS
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, join, normalize

FOLDER = ".tfio-index"
"""Beside the data. The dot keeps it out of patterns, and out of other tools' datasets."""
SUFFIX = ".tfidx"

_MAGIC = b"TFIOINDX"
_VERSION = 1
_PREFIX = struct.Struct("<8sII")  # Magic, version, length of the header.
_CHECKSUM_BYTES = 8
_T = TypeVar("_T")


class Indexes:
    """The indexes of one dataset's shards. Picklable, and safe across threads.

    An index is found by its shard's signature and size, so that of another version is never used.
    """

    def __init__(self, storage: Storage, format: Format, location: UrlLike | None = None) -> None:
        self.storage = storage
        self.format = format
        self.location = None if location is None else normalize(location)[1]
        self._key = format.index_key
        self._fixed = format.fixed_index
        self._found: dict[Entry, ShardIndex] = {}
        self._folders: dict[str, dict[str, Entry] | None] = {}  # Index files by name; None if not listable.
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork may copy a lock that is held.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": dict(self._found), "_folders": {}, "_locks": {}}

    def known(self, entry: Entry) -> ShardIndex | None:
        """The index, if it can be had without a scan."""
        if self._fixed is not None:
            return self._fixed
        index = self._found.get(entry)
        if index is None:
            index = self._recall(entry) or self._from_metadata(entry) or self._from_file(entry)
            if index is not None and entry.signature is not None:
                self._found[entry] = index
        return index

    def get(self, entry: Entry) -> ShardIndex:
        """The index, by a scan if need be. The scan is remembered for every process on the host."""
        index = self.known(entry)
        if index is None:
            index = self._scan(entry)
            self._keep(entry, index)
        return index

    def _scan(self, entry: Entry) -> ShardIndex:
        if not self.format.refetches:
            return examine(self.storage, entry, self.format.scan_index)
        with self.storage.source(entry) as source:
            return self.format.scan_index(source)

    def _keep(self, entry: Entry, index: ShardIndex) -> None:
        if entry.signature is not None:
            self._found[entry] = index
        self.storage.remember(entry, self._kind, encode(index, self._subject(entry)))

    def settled(self, entries: Sequence[Entry]) -> list[Entry]:
        """Waits, and asks again, for files so new that another write could leave their signature as it is."""
        if all(entry.settled for entry in entries) or self._fixed or self._from_metadata(entries[0]):
            return list(entries)
        sleep(SETTLE_SECONDS)
        return [entry if entry.settled else self.storage.stat(entry.url, fresh=True) for entry in entries]

    def write(self, entry: Entry) -> tuple[ShardIndex, str]:
        """Makes sure that a shard, which must be `settled`, has an index file if it needs one.

        Also returns what happened: "written", "up to date" or "not needed".
        """
        if index := self._fixed or self._from_metadata(entry):
            return index, "not needed"
        if not entry.cacheable:
            reason = "is still being written" if entry.signature else "has no ETag or modification time"
            raise ValueError(f"{entry.label}: {reason}, so an index could not be told from a stale one")
        if index := self._from_file(entry):
            return index, "up to date"
        index = self._recall(entry) or self._scan(entry)
        self._keep(entry, index)
        self.storage.write_bytes(self.url_for(entry), encode(index, self._subject(entry)))
        return index, "written"

    def url_for(self, entry: Entry) -> str:
        """Where the index file of this version of a shard belongs."""
        digest = xxhash.xxh3_64_hexdigest(json.dumps(self._subject(entry), sort_keys=True).encode())
        folder = self.location or join(entry.label.rpartition("/")[0], FOLDER)
        # A name's last 50 characters keep the whole within a file system's limit.
        return join(folder, f"{entry.name[-50:]}.{digest}{SUFFIX}")

    @property
    def _kind(self) -> str:
        return f"index {_VERSION} {self._key}"

    def _subject(self, entry: Entry) -> dict[str, Any]:
        return {"format": self._key, "name": entry.name, "signature": entry.signature, "size": entry.size}

    def _recall(self, entry: Entry) -> ShardIndex | None:
        stored = self.storage.recall(entry, self._kind)
        return decode(stored, self._subject(entry), entry.label) if stored else None

    def _from_metadata(self, entry: Entry) -> ShardIndex | None:
        if type(self.format).quick_index is Format.quick_index:
            return None
        return examine(self.storage, entry, self.format.quick_index)

    def _from_file(self, entry: Entry) -> ShardIndex | None:
        if not entry.cacheable:
            return None
        url = self.url_for(entry)
        folder, _, name = url.rpartition("/")
        files = self._files_in(folder)
        file = url if files is None else files.get(name)
        try:
            stored = None if file is None else self.storage.read_bytes(file)
        except (FileNotFoundError, NotADirectoryError, PermissionError, FileChangedError):
            return None
        return None if stored is None else decode(stored, self._subject(entry), Entry(url, 0).label)

    def _files_in(self, folder: str) -> dict[str, Entry] | None:
        """One listing answers for all of a folder's shards."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if folder not in self._folders:
                self._folders[folder] = None
                if not folder.startswith(("http://", "https://")):
                    try:
                        self._folders[folder] = {file.name: file for file in self.storage.listing(folder)}
                    except (FileNotFoundError, NotADirectoryError):
                        self._folders[folder] = {}
                    except PermissionError:
                        pass
            return self._folders[folder]


def in_parallel(work: Callable[[Entry], _T], entries: Sequence[Entry], threads: int = 16) -> list[_T]:
    """Results in order. An error or an interrupt cancels the work that has not begun."""
    with Crew(threads) as crew:
        return crew.map(work, entries)


def encode(index: ShardIndex, subject: dict[str, Any]) -> bytes:
    arrays = {"rows": index.rows, "offsets": index.offsets}
    lengths = {name: None if array is None else len(array) for name, array in arrays.items()}
    header = json.dumps({"shard": subject, "count": index.count, **lengths}, sort_keys=True).encode()
    parts = [array.astype("<i8").tobytes() for array in arrays.values() if array is not None]
    body = b"".join([_PREFIX.pack(_MAGIC, _VERSION, len(header)), header, *parts])
    return body + xxhash.xxh3_64_digest(body)


def decode(stored: bytes, subject: dict[str, Any], label: str) -> ShardIndex | None:
    """None if the index is damaged or for another shard: it is derived data, and a scan replaces it."""
    if len(stored) < _PREFIX.size + _CHECKSUM_BYTES or not stored.startswith(_MAGIC):
        return None
    body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(body) != checksum:
        return None
    _, version, header_bytes = _PREFIX.unpack_from(body)
    if version > _VERSION:
        raise ValueError(
            f"{label}: is an index of version {version}, and this tfio reads up to {_VERSION}; upgrade tfio"
        )
    try:
        header = json.loads(body[_PREFIX.size : _PREFIX.size + header_bytes])
        numbers = np.frombuffer(body[_PREFIX.size + header_bytes :], "<i8")
        rows = None if header["rows"] is None else numbers[: header["rows"]]
        offsets = None if header["offsets"] is None else numbers[header["rows"] or 0 :]
        return ShardIndex(int(header["count"]), rows, offsets) if header["shard"] == subject else None
    except (ValueError, KeyError, TypeError):
        return None
