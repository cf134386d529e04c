"""HTTP requests whose status and headers can be checked before the body is taken.

They run on an fsspec HTTP file system's session, so its storage options apply.
"""

from __future__ import annotations

import errno
import gzip
import re
import shutil
import socket
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import quote

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from tfio.errors import DataLossError
from tfio.fs.backends.base import changed
from tfio.fs.backends.clients import failure, owned, status_failure, translating
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError
from tfio_cache import Sink

_SESSION = {
    # No limit on the total: a large file may take hours.
    "timeout": aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60),
    "read_bufsize": 4 << 20,
    "requote_redirect_url": False,  # Another spelling of a signed URL has another signature.
}
_COMPRESSIONS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}
_PARTS = re.compile(r"([^/]*//[^/?#]*)([^#]*)", re.DOTALL)
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")


def address(url: str) -> URL:
    """The URL as it is sent: escapes stay as they are, and only what cannot be sent is escaped."""
    parts = _PARTS.match(url)
    if parts is None:
        raise ValueError("not an absolute URL")
    rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", parts[2])
    rest = quote(rest, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
    return URL(str(URL(parts[1])).rstrip("/") + rest, encoded=True)


def byte_range(offset: int, size_bytes: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + size_bytes - 1}"}


class Reply:
    """A reply whose body has not been read yet."""

    def __init__(self, response: aiohttp.ClientResponse, name: str, loop: Any) -> None:
        self.status = response.status
        self.headers = response.headers
        self.url = response.url
        """Where the redirects ended. It may hold secrets."""
        self.redirected = bool(response.history)
        self._response = response
        self._name = name
        self._loop = loop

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

    def drain(self, take: Callable[[bytes], object]) -> None:
        """Passes on the body as it arrives, undecoded."""

        async def pump() -> None:
            # Taking the pieces as they arrived spares a copy.
            async for piece, _ in self._response.content.iter_chunks():
                take(piece)

        sync(self._loop, pump)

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
            self.drain(pieces.append)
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


class Web:
    """One process's connections. Safe across threads; make another after a fork."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        client_kwargs = {**_SESSION, **(options.get("client_kwargs") or {})}
        options = {"get_client": _session, **options, "client_kwargs": client_kwargs}
        self.fs = owned(HTTPFileSystem(**options, skip_instance_cache=True))
        self._session: aiohttp.ClientSession = sync(self.fs.loop, self.fs.set_session)

    @contextmanager
    def request(
        self, method: str, url: str, name: str, headers: Mapping[str, str] | None = None, **how: Any
    ) -> Iterator[Reply]:
        """Sends one request. Errors, also those while the body is read, name the file at the URL `name`."""
        how = {"allow_redirects": True, **self.fs.kwargs, **how, "auto_decompress": False}
        how["headers"] = {**(how.get("headers") or {}), "Accept-Encoding": "identity", **(headers or {})}

        async def send() -> aiohttp.ClientResponse:
            try:
                target = address(url)
            except ValueError:
                raise aiohttp.InvalidURL("") from None
            return await self._session.request(method, target, **{**how, "raise_for_status": False})

        with translating(lambda error: network_failure(error, name)):
            response = sync(self.fs.loop, send)
            try:
                yield Reply(response, name, self.fs.loop)
            finally:
                if not response.closed:
                    self.fs.loop.call_soon_threadsafe(response.close)


async def _session(**how: Any) -> aiohttp.ClientSession:
    # The cache's scheduler already limits the requests.
    return aiohttp.ClientSession(
        **{"connector": how.get("connector") or aiohttp.TCPConnector(limit=0), **how}
    )


def network_failure(error: Exception, url: str) -> OSError | None:
    """The error for one of aiohttp's, whose own message may hold the query."""
    label = redact(url)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return ConnectionError(f"{label}: the certificate is not trusted: {error.certificate_error}")
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        lasting = isinstance(error, aiohttp.ClientSSLError)
        lasting |= isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN
        kind = ConnectionError if lasting else TransientError
        return kind(f"{label}: cannot connect to {error.host}:{error.port}: {cause.strerror or cause}")
    if isinstance(error, aiohttp.TooManyRedirects):
        return failure(errno.ELOOP, url, "too many redirects")
    if isinstance(error, aiohttp.RedirectClientError):
        return failure(errno.EINVAL, url, "redirected to something that is not an HTTP URL")
    if isinstance(error, aiohttp.InvalidURL):
        return failure(errno.EINVAL, url, "not a valid URL")
    if isinstance(error, aiohttp.ClientError | TimeoutError):
        return TransientError(f"{label}: the request broke off ({type(error).__name__})")
    return None
