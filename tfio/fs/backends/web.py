"""HTTP requests for the adapters.

They run on an fsspec HTTP file system's session, so its storage options apply. Where none of those
is needed, ranges take the faster `Wire`.
"""

from __future__ import annotations

import errno
import http.client
import re
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from urllib.parse import quote, urljoin
from urllib.request import getproxies, proxy_bypass

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from tfio.fs.backends.clients import failure, owned, translating
from tfio.fs.backends.replies import Reply
from tfio.fs.backends.wire import WIRE_ERRORS, Wire, receive
from tfio.fs.entry import redact
from tfio.fs.retry import TransientError
from tfio_cache import Sink

REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_SILENCE_SECONDS = 60
_SESSION = {
    # No limit on the total: a large file may take hours.
    "timeout": aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SILENCE_SECONDS),
    "read_bufsize": 4 << 20,
    "requote_redirect_url": False,  # Another spelling of a signed URL has another signature.
}
_CREDENTIAL_HEADERS = ("authorization", "cookie", "proxy-authorization")
_PARTS = re.compile(r"([^/]*//[^/?#]*)([^#]*)", re.DOTALL)


def _address(url: str, name: str) -> URL:
    """The URL as it is sent: escapes stay as they are, and only what cannot be sent is escaped."""
    with translating(lambda _: failure(errno.EINVAL, name, "not a valid URL")):
        parts = _PARTS.match(url)
        if parts is None:
            raise ValueError
        rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", parts[2])
        rest = quote(rest, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
        address = URL(str(URL(parts[1])).rstrip("/") + "/" + rest.removeprefix("/"), encoded=True)
        if not address.host or address.scheme not in ("http", "https"):
            raise ValueError
        return address


def byte_range(offset: int, size_bytes: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + size_bytes - 1}"}


class _SessionReply(Reply):
    def __init__(self, response: aiohttp.ClientResponse, name: str, loop: Any) -> None:
        headers = response.headers.items()
        super().__init__(response.status, headers, response.url, name, redirected=bool(response.history))
        self._content = response.content
        self._loop = loop

    def drain(self, take: Callable[[bytes], object]) -> None:
        async def pump() -> None:
            async for piece, _ in self._content.iter_chunks():
                take(piece)

        sync(self._loop, pump)


class _WireReply(Reply):
    def __init__(self, response: http.client.HTTPResponse, url: URL, name: str, *, redirected: bool) -> None:
        super().__init__(response.status, response.getheaders(), url, name, redirected=redirected)
        self._response = response

    def drain(self, take: Callable[[bytes], object]) -> None:
        while True:
            with _on_wire(self._name):
                piece = self._response.read(1 << 20)
                if not piece and self._response.length:
                    raise http.client.IncompleteRead(b"")
            if not piece:
                return
            take(piece)

    def _receive(self, pieces: Sink) -> None:
        with _on_wire(self._name):
            receive(self._response, self.length or 0, pieces)
            if self._response.length:
                raise http.client.IncompleteRead(b"")


class Web:
    """One process's connections. Safe across threads; make another after a fork."""

    def __init__(self, options: Mapping[str, Any], connections: int, *, proxied: bool = False) -> None:
        """With `proxied`, the environment's proxy variables apply."""
        self._proxies = getproxies() if proxied else {}
        self._wire = Wire(connections, _SILENCE_SECONDS)
        self._plain = not any(value for name, value in options.items() if name != "headers")
        client_kwargs = {**_SESSION, **(options.get("client_kwargs") or {})}
        options = {"get_client": _session, **options, "client_kwargs": client_kwargs}
        self.fs = owned(HTTPFileSystem(**options, skip_instance_cache=True))
        self._session: aiohttp.ClientSession = sync(self.fs.loop, self.fs.set_session)

    @contextmanager
    def request(
        self, method: str, url: str, name: str, headers: Mapping[str, str] | None = None, **how: Any
    ) -> Iterator[Reply]:
        """Sends one request. Errors, also those while the body is read, name the file at the URL `name`."""
        how = {"allow_redirects": True, **self.fs.kwargs, **how}
        how |= {"headers": self._headers(headers), "auto_decompress": False, "raise_for_status": False}
        target = _address(url, name)
        if proxy := self._proxy(target):
            how["proxy"] = proxy

        async def send() -> aiohttp.ClientResponse:
            return await self._session.request(method, target, **how)

        with translating(lambda error: network_failure(error, name)):
            response = sync(self.fs.loop, send)
            try:
                yield _SessionReply(response, name, self.fs.loop)
            finally:
                if not response.closed:
                    self.fs.loop.call_soon_threadsafe(response.close)

    def fetch(self, url: str, name: str, headers: Mapping[str, str]) -> AbstractContextManager[Reply]:
        """A GET for file content."""
        target = _address(url, name)
        if self._plain and not (target.user or target.password or self._has_cookies() or self._proxy(target)):
            return self._fetch(target, name, self._headers(headers))
        return self.request("GET", url, name, headers)

    def _proxy(self, target: URL) -> str | None:
        proxy = self._proxies.get(target.scheme) or self._proxies.get("all")
        if not proxy or proxy_bypass(f"{target.host}:{target.port}"):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _has_cookies(self) -> bool:
        try:
            return len(self._session.cookie_jar) > 0
        except RuntimeError:  # The loop's thread is adding one.
            return True

    def _headers(self, headers: Mapping[str, str] | None) -> dict[str, str]:
        given = {"User-Agent": "tfio", **(self.fs.kwargs.get("headers") or {})}
        given |= {"Accept-Encoding": "identity", **(headers or {})}
        return dict({name.lower(): (name, value) for name, value in given.items()}.values())

    @contextmanager
    def _fetch(self, target: URL, name: str, headers: dict[str, str]) -> Iterator[Reply]:
        for hop in range(_MOST_REDIRECTS):
            with ExitStack() as exchange:
                with _on_wire(name):
                    response = exchange.enter_context(self._wire.request("GET", str(target), headers))
                    location = response.getheader("Location") if response.status in REDIRECTS else None
                    if location:
                        response.read(1 << 16)
                if not location:
                    yield _WireReply(response, target, name, redirected=hop > 0)
                    return
            before, target = target, _address(urljoin(str(target), location), name)
            if target.origin() != before.origin():
                headers = {k: v for k, v in headers.items() if k.lower() not in _CREDENTIAL_HEADERS}
        raise failure(errno.ELOOP, name, "too many redirects")


async def _session(**how: Any) -> aiohttp.ClientSession:
    # The cache's scheduler already limits the requests.
    return aiohttp.ClientSession(
        **{"connector": how.get("connector") or aiohttp.TCPConnector(limit=0), **how}
    )


def _on_wire(url: str) -> AbstractContextManager[None]:
    def translate(error: Exception) -> OSError | None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return ConnectionError(f"{redact(url)}: the certificate is not trusted: {error}")
        if isinstance(error, WIRE_ERRORS):
            return TransientError(f"{redact(url)}: the request broke off ({type(error).__name__})")
        if isinstance(error, ValueError):  # It would quote the header's value.
            return failure(errno.EINVAL, url, "a header holds a line break or is not Latin-1")
        return None

    return translating(translate)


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
