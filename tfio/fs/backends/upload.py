"""One file on its way into a store."""

from __future__ import annotations

import errno
import io
import os
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import IO, TYPE_CHECKING

from tfio.fs.entry import redact
from tfio.fs.urls import join, parent

if TYPE_CHECKING:
    from tfio.fs.backends.base import Backend

_UNFINISHED = re.compile(r"\.tfio-[0-9a-f]{32}\.tmp")
_EARLIER_MARKS = 32
_MARK_DIGITS = 12


def is_unfinished(name: str) -> bool:
    """Whether a file name is that of a write in progress. Listings leave those out."""
    return name.endswith(".tmp") and _UNFINISHED.fullmatch(name) is not None


def os_error(code: int, url: str) -> OSError:
    """The error that a local disk would give, such as `FileNotFoundError` for `errno.ENOENT`."""
    return OSError(code, os.strerror(code), redact(url))


class Upload(ABC):
    """Nothing is visible before `commit` or `put`, and everything after.

    A small file takes one call of `put`. Any other takes `start`, `send` for each part, and `commit`.
    `abort` follows any failure. A call that raised `TransientError` is made again with the same arguments.
    If `exclusive`, publishing raises `FileExistsError` rather than replace a file.
    """

    parallel = False
    """Whether parts may be sent from several threads at once, in any order."""
    part_bytes = 8 << 20
    """Every part but the last is a multiple of this. Parts grow so that 10,000 hold 5 TiB."""
    file: io.FileIO | None = None
    """A local file that `commit` publishes. If there is one, it is written to in place of sending parts."""

    def __init__(self, url: str, exclusive: bool) -> None:
        self.url = url
        self.exclusive = exclusive
        self.token = os.urandom(16).hex()
        """Stored with the file, it tells a retry that the first try worked and only its reply was lost."""

    @property
    def unfinished_name(self) -> str:
        return f".tfio-{self.token}.tmp"

    def marks(self, earlier: str = "") -> str:
        """The token, then the latest of those that the file had: a retry may come after others' appends."""
        kept = [mark[:_MARK_DIGITS] for mark in earlier.split("-") if mark]
        return "-".join([self.token, *kept[:_EARLIER_MARKS]])

    def is_among(self, marks: str) -> bool:
        return self.token[:_MARK_DIGITS] in marks

    def put(self, data: memoryview) -> None:
        """Publishes a whole file, which may be empty."""
        self.start()
        self.send(0, data)
        self.commit()

    def start(self) -> None: ...

    @abstractmethod
    def send(self, index: int, data: memoryview) -> None:
        """Stores the part with this index, from 0. The buffer is reused afterwards."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Removes what was sent. It may come before `start`, or after a `commit` that raised."""


class RenamingUpload(Upload):
    """Writes beside the target through fsspec, then renames. Only `Backend.publish` can make it atomic."""

    def __init__(self, backend: Backend, url: str, exclusive: bool) -> None:
        super().__init__(url, exclusive)
        self._backend = backend
        self._unfinished = join(parent(url), self.unfinished_name)
        self._out: IO[bytes] | None = None

    def start(self) -> None:
        self._backend.makedirs(parent(self.url))
        with self._backend.errors(self.url):
            self._out = self._backend.fs.open(self._backend.path(self._unfinished), "wb")

    def send(self, index: int, data: memoryview) -> None:
        assert self._out is not None
        try:
            with self._backend.errors(self.url):
                self._out.write(bytes(data))
        except ConnectionError as error:  # Not to be retried: some of the part may have been written.
            raise OSError(errno.EIO, str(error), redact(self.url)) from error

    def commit(self) -> None:
        assert self._out is not None
        try:
            with self._backend.errors(self.url):
                self._out.close()
        except ConnectionError as error:
            raise OSError(errno.EIO, str(error), redact(self.url)) from error
        self._backend.publish(self._unfinished, self.url, exclusive=self.exclusive)

    def abort(self) -> None:
        if self._out is not None:
            with suppress(OSError), self._backend.errors(self.url):
                self._out.close()
            self._backend.remove_many([self._unfinished])
