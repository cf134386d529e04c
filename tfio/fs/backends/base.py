"""What tfio needs from a store, beyond what its fsspec file system offers."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from tfio.errors import FileChangedError
from tfio.fs.entry import Entry
from tfio_cache.process import reset_after_fork

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

    from tfio.fs.source import Source

SETTLE_SECONDS = 2.0
"""How old a modification time must be before no other write can share it."""


class Backend(ABC):
    """Safe across threads and forks. Methods take canonical URLs, and raise only the `OSError` family."""

    cached_by_default = True

    def __init__(self, protocol: str, options: dict[str, Any], connections: int) -> None:
        self.protocol = protocol
        self.options = options
        self.connections = connections
        # Inherited clients stay referenced: collecting one in a child would shut the parent's sockets.
        self._clients: dict[int, AbstractFileSystem] = {}
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._connecting = threading.Lock()

    @property
    def fs(self) -> AbstractFileSystem:
        """This process's fsspec file system for the store. It keeps no listings."""
        pid = os.getpid()
        if pid not in self._clients:
            with self._connecting:
                if pid not in self._clients:
                    self._clients[pid] = self.connect()
        return self._clients[pid]

    @abstractmethod
    def connect(self) -> AbstractFileSystem: ...

    def path(self, url: str) -> str:
        """The URL as `fs` takes it."""
        path: str = self.fs._strip_protocol(url)
        return path

    def url(self, path: str) -> str:
        """The canonical URL of a path that `fs` returned."""
        return f"{self.protocol}://{path}"

    def origin(self, url: str) -> str:
        """What besides the redacted URL decides which object it names. Holds no secret."""
        return ""

    @abstractmethod
    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        """Converts an info dictionary of `fs`, from a listing or a stat."""

    def stat(self, url: str) -> Entry:
        """Asks the store about a file or folder."""
        return self.entry(url, self.fs.info(self.path(url)))

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        """A folder's files and folders; if `recursive`, all the files below it instead."""
        path = self.path(url)
        infos = self.fs.find(path, detail=True).values() if recursive else self.fs.ls(path, detail=True)
        return [self.entry(self.url(info["name"]), info) for info in infos]

    def glob(self, pattern: str) -> list[Entry]:
        found = self.fs.glob(self.path(pattern), detail=True)
        return [self.entry(self.url(name), info) for name, info in found.items()]

    @abstractmethod
    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: list[bytes]) -> None:
        """Appends a range of the file to `pieces`, but only bytes confirmed to be of `entry`'s version.

        Raises `FileChangedError` for any other version. After a `TransientError` it is called again for
        the rest of the range.
        """

    def direct(self, entry: Entry) -> Source | None:
        """A source for a file that is not read by ranges through the cache, if this is one."""
        return None


def changed(entry: Entry, found: str | None = None) -> FileChangedError:
    now = f"now it is {found}" if found else "that version is gone"
    return FileChangedError(f"{entry.label}: opened at version {entry.signature}, {now}; open it again")
