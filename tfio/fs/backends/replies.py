"""An HTTP reply whose status and headers can be checked before its body is taken."""

from __future__ import annotations

import errno
import gzip
import re
import shutil
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import IO

from multidict import CIMultiDict
from yarl import URL

from tfio.errors import DataLossError
from tfio.fs.backends.base import changed
from tfio.fs.backends.clients import failure, status_failure
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError
from tfio_cache import Sink

_COMPRESSIONS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")


class Reply(ABC):
    """Errors name the file at the URL `name`."""

    def __init__(
        self, status: int, headers: Iterable[tuple[str, str]], url: URL, name: str, *, redirected: bool
    ) -> None:
        self.status = status
        self.headers = CIMultiDict(headers)
        self.url = url
        """Where the redirects ended. It may hold secrets."""
        self.redirected = redirected
        self._name = name

    @property
    def length(self) -> int | None:
        text = self.headers.get("Content-Length", "")
        return int(text) if text.isdecimal() else None

    @property
    def total(self) -> int | None:
        """The size of the whole file, if the reply states it."""
        if self.status == 200:
            return self.length
        found = _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range", ""))
        return int(found[3]) if found and found[3] != "*" else None

    @property
    def compressions(self) -> list[str]:
        """Without the other values that object stores echo here, such as "utf-8" and "aws-chunked"."""
        words = re.split(r"[\s,]+", self.headers.get("Content-Encoding", "").lower())
        return [word for word in words if word in _COMPRESSIONS]

    def check(self, *expected: int) -> None:
        """Raises the error for the status, unless it is an expected one."""
        if self.status not in expected:
            raise status_failure(self.status, self._name)

    @abstractmethod
    def drain(self, take: Callable[[bytes], object]) -> None:
        """Passes on the body as it arrives, undecoded."""

    def _receive(self, pieces: Sink) -> None:
        self.drain(pieces.append)

    def body(self, limit_bytes: int) -> bytes:
        data = bytearray()

        def take(piece: bytes) -> None:
            data.extend(piece)
            if len(data) > limit_bytes:
                raise failure(errno.EFBIG, self._name, f"the reply is longer than {limit_bytes} bytes")

        self.drain(take)
        return bytes(data)

    def take_range(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        """Appends the body of a reply that is known to be of `entry`'s version, if it is the right part."""
        if self.total not in (None, entry.size):
            raise changed(entry, f"{self.total} bytes long, not {entry.size}")
        sent = _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range", ""))
        if self.status == 200:
            first, count = 0, entry.size
        elif sent and sent[1]:
            first, count = int(sent[1]), int(sent[2]) - int(sent[1]) + 1
        else:
            first, count = -1, 0
        if first != offset or not 0 < count <= size_bytes or self.length not in (None, count):
            found = self.headers.get("Content-Range", "no range")
            raise failure(errno.EIO, self._name, f"asked for {size_bytes} bytes at {offset}, got {found!r}")
        if self.length is not None:
            self._receive(pieces)
        else:  # Nothing is passed on before it is clear that no more comes than the header named.
            pieces.append(self.body(count))

    def save(self, file: IO[bytes], expected_bytes: int | None = None) -> None:
        """Writes the whole body, decoded.

        A body that ends only by the connection closing counts as cut if it is shorter than `expected_bytes`.
        """
        if not self.compressions:
            self.drain(file.write)
            framed = self.length is not None or "Transfer-Encoding" in self.headers
            if not framed and file.tell() < (expected_bytes or 0):
                raise TransientError(
                    f"{redact(self._name)}: the reply ended after {file.tell()} of {expected_bytes} bytes"
                )
        elif self.compressions in (["gzip"], ["x-gzip"]):
            with tempfile.TemporaryFile() as packed:
                self.drain(packed.write)
                packed.seek(0)
                try:
                    shutil.copyfileobj(gzip.GzipFile(fileobj=packed, mode="rb"), file, 1 << 20)
                except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                    raise DataLossError(f"{redact(self._name)}: bad gzip encoding: {error}") from None
        else:
            reason = f"the server sends it encoded as {', '.join(self.compressions)}; only gzip is decoded"
            raise failure(errno.ENOTSUP, self._name, reason)
