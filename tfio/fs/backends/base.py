"""What tfio needs from a store, beyond what its fsspec file system offers."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from tfio.errors import FileChangedError
from tfio.fs.backends.upload import RenamingUpload, Upload, os_error
from tfio.fs.entry import Entry
from tfio.fs.retry import TransientError, retrying
from tfio.fs.workers import LastingExecutor
from tfio_cache import Sink
from tfio_cache.process import refuse_at_teardown, reset_after_fork

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

    from tfio.fs.source import Source

SETTLE_SECONDS = 2.0
"""How old a modification time must be before no other write can share it."""

_lasting_loops: weakref.WeakSet[Any] = weakref.WeakSet()


class Backend(ABC):
    """Safe across threads and forks. Methods take canonical URLs, and raise only the `OSError` family."""

    cached_by_default = True
    flat = False
    """True for an object store: a folder is only a prefix, and one listing covers a whole tree."""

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
        if self.cached_by_default:
            refuse_at_teardown(f"{self.protocol}://")
        pid = os.getpid()
        if pid not in self._clients:
            with self._connecting:
                if pid not in self._clients:
                    self._clients[pid] = _lasting(self.connect())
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

    def errors(self, url: str) -> AbstractContextManager[None]:
        """Turns what `fs` raises into the `OSError` family. The defaults below call `fs` within it."""
        return nullcontext()

    def stat(self, url: str) -> Entry:
        """Asks the store about a file or folder."""
        with self.errors(url):
            return self.entry(url, self.fs.info(self.path(url)))

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        """A folder's files and folders; if `recursive`, all the files below it instead.

        Raises `FileNotFoundError` or `NotADirectoryError` unless `url` is a folder.
        """
        with self.errors(url):
            path = self.path(url).rstrip("/") or self.path(url)
            infos = self.fs.find(path, detail=True).values() if recursive else self.fs.ls(path, detail=True)
            below = [
                self.entry(self.url(info["name"].rstrip("/")), info)
                for info in infos
                if info["name"].strip("/") != path.strip("/") and not (recursive and _is_folder(info))
            ]
        if not below and not self.stat(url).is_dir:
            raise os_error(errno.ENOTDIR, url)
        return below

    def starting_with(self, folder: str, start: str, *, recursive: bool) -> list[Entry]:
        """At least that part of `listing` whose path within the folder starts so. Globs are built on it."""
        return self.listing(folder, recursive=recursive)

    def is_pattern(self, url: str) -> bool:
        """Whether `*`, `?` or `[` in this URL are wildcards."""
        return any(character in url for character in "*?[")

    @abstractmethod
    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        """Appends a range of the file to `pieces`, but only bytes confirmed to be of `entry`'s version.

        Raises `FileChangedError` for any other version. After a `TransientError` it is called again for
        the rest of the range.
        """

    def fetch(
        self,
        entry: Entry,
        offset: int,
        size_bytes: int,
        pieces: Sink,
        on_retry: Callable[[], None] = lambda: None,
    ) -> None:
        """`read`, until the whole range has arrived."""

        def fetch_rest() -> None:
            if (done := pieces.received_bytes) < size_bytes:
                self.read(entry, offset + done, size_bytes - done, pieces)
            if (done := pieces.received_bytes) < size_bytes:
                raise TransientError(f"{entry.label}: asked for {size_bytes} bytes at {offset}, got {done}")

        retrying(fetch_rest, on_retry)

    def direct(self, entry: Entry) -> Source | None:
        """A source for a file that is not read by ranges through the cache, if this is one."""
        return None

    def upload(self, url: str, *, exclusive: bool) -> Upload:
        """Prepares to write a file, and any missing folders above it. Makes no request."""
        return RenamingUpload(self, url, exclusive)

    def publish(self, unfinished: str, url: str, *, exclusive: bool) -> None:
        """The last step of a `RenamingUpload`."""
        with self.errors(url):
            if self.fs.exists(self.path(url)) and (exclusive or self.fs.isdir(self.path(url))):
                raise os_error(errno.EEXIST if exclusive else errno.EISDIR, url)
            # Not `mv`, which takes names for patterns.
            if not self.rename(unfinished, url):
                self.fs.cp_file(self.path(unfinished), self.path(url))
                self.fs.rm_file(self.path(unfinished))

    def append(self, entry: Entry, tail: memoryview) -> bool:
        """Adds to a file unless it has changed (`FileChangedError`). False if it has to be rewritten."""
        return False

    def copy(self, entry: Entry, url: str) -> bool:
        """Copies that version of a file within the store, whole or not at all. False if the store cannot."""
        return False

    def rename(self, source: str, target: str) -> bool:
        """Moves a file or folder in one step, replacing a file. False if the store cannot."""
        return False

    def remove(self, url: str) -> None:
        """Removes one file or link. If there is none, it may raise `FileNotFoundError`."""
        with self.errors(url):
            self.fs.rm_file(self.path(url))

    def remove_many(self, urls: Sequence[str]) -> None:
        """Removes files, of which some may be missing."""
        for url in urls:
            with suppress(FileNotFoundError):
                self.remove(url)

    def remove_tree(self, url: str) -> Iterable[str]:
        """Removes a folder with all in it, following no link, as the result is iterated over.

        It gives each file's URL before removing it, so that the caller knows of it whatever fails.
        """
        with self.errors(url):
            path = self.path(url)
            infos = [i for i in self.fs.ls(path, detail=True) if i["name"].strip("/") != path.strip("/")]
        files = [self.url(info["name"]) for info in infos if not _is_folder(info)]
        yield from files
        self.remove_many(files)
        for info in filter(_is_folder, infos):
            yield from self.remove_tree(self.url(info["name"].rstrip("/")))
        with suppress(FileNotFoundError):
            self.remove_folder(url)

    def remove_folder(self, url: str) -> None:
        """Removes a folder that is empty."""
        with self.errors(url):
            self.fs.rmdir(self.path(url))

    def makedirs(self, url: str) -> None:
        """Makes a folder and those above it, where missing."""
        with self.errors(url):
            self.fs.makedirs(self.path(url), exist_ok=True)

    def is_link(self, url: str) -> bool:
        return False


def _lasting(fs: AbstractFileSystem) -> AbstractFileSystem:
    """Lets logs and background saves finish while the process is exiting."""
    loop = getattr(fs, "_loop", None)
    if loop is not None and loop not in _lasting_loops:
        _lasting_loops.add(loop)
        loop.set_default_executor(LastingExecutor(thread_name_prefix="asyncio"))
    return fs


def _is_folder(info: dict[str, Any]) -> bool:
    return (info["type"] == "directory" or info["name"].endswith("/")) and not info.get("islink")


def changed(entry: Entry, found: str | None = None) -> FileChangedError:
    now = f"now it is {found}" if found else "that version is gone"
    return FileChangedError(f"{entry.label}: opened at version {entry.signature}, {now}; open it again")
