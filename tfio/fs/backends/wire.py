"""Kept-alive HTTP connections for threads, which receive bodies straight into the cache's blocks.

An asyncio client copies each byte three times on one thread, under the interpreter lock; this copies none.
"""

from __future__ import annotations

import http.client
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

from tfio.fs.backends import tls
from tfio_cache import Sink
from tfio_cache.keys import Bytes
from tfio_cache.process import reset_after_fork

WIRE_ERRORS = (OSError, http.client.HTTPException)
_BUSY_HOSTS = 2  # All hosts together keep as many idle connections as this many could use.
_IDLE_SECONDS = 10.0  # Stores close idle connections after about twice this.


class Wire:
    """Safe across threads and forks. Follows no redirect, uses no proxy and retries nothing."""

    def __init__(self, most_idle: int, timeout_seconds: float, verify: bool | str = True) -> None:
        """`verify` may name a file of trusted certificates."""
        self._verify = verify
        self._most_idle = most_idle
        self._timeout_seconds = timeout_seconds
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        # Oldest first, each with its origin and since when. Whoever pops one owns it, so there is no lock.
        self._idle: dict[http.client.HTTPConnection, tuple[tuple[str, str], float]] = {}

    @contextmanager
    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Bytes | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """The connection is used again if the reply's body was read to its end."""
        scheme, host, path, query, _ = urlsplit(url)
        connection = self._take((scheme, host)) or self._connect(scheme, host)
        try:
            connection.request(method, f"{path}?{query}" if query else path, body, dict(headers))
            with connection.getresponse() as reply:
                yield reply
                reusable = reply.length == 0 and not reply.will_close
        except BaseException:
            connection.close()
            raise
        if reusable:
            self._keep((scheme, host), connection)
        else:
            connection.close()

    def _connect(self, scheme: str, host: str) -> http.client.HTTPConnection:
        if scheme == "https":
            return http.client.HTTPSConnection(
                host, timeout=self._timeout_seconds, context=tls.context(self._verify)
            )
        return http.client.HTTPConnection(host, timeout=self._timeout_seconds)

    def _take(self, origin: tuple[str, str]) -> http.client.HTTPConnection | None:
        for connection in reversed(list(self._idle)):
            if self._idle.get(connection, (None,))[0] == origin and (
                kept := self._idle.pop(connection, None)
            ):
                if time.monotonic() - kept[1] < _IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    def _keep(self, origin: tuple[str, str], connection: http.client.HTTPConnection) -> None:
        self._idle[connection] = (origin, time.monotonic())
        for oldest in list(self._idle)[: -_BUSY_HOSTS * self._most_idle]:
            if self._idle.pop(oldest, None):
                oldest.close()


def receive(reply: http.client.HTTPResponse, size_bytes: int, sink: Sink) -> None:
    """Moves a body of known size into the sink; less, if it ends early."""
    while size_bytes and (found := reply.readinto(sink.space()[:size_bytes])):
        sink.advance(found)
        size_bytes -= found
