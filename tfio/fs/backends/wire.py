"""Kept-alive HTTP connections for threads, which receive bodies straight into the cache's blocks.

An asyncio client copies each byte three times on one thread, under the interpreter lock; this copies none.
"""

from __future__ import annotations

import functools
import http.client
import select
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from tfio_cache import Sink
from tfio_cache.keys import Bytes
from tfio_cache.process import reset_after_fork

WIRE_ERRORS = (OSError, http.client.HTTPException)
_SMALL_BODY_BYTES = 256 << 10
_TURN_SECONDS = 0.05
_BUSY_HOSTS = 2  # All hosts together keep as many idle connections as this many could use.
_IDLE_SECONDS = 10.0  # Stores close idle connections after about twice this.


@functools.cache
def _tls(verify: bool | str) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    if verify is False:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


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
                if isinstance(connection.sock, ssl.SSLSocket):
                    _sockets[reply] = connection.sock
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
                host, timeout=self._timeout_seconds, context=_tls(self._verify)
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
    secure = _sockets.get(reply) if size_bytes > _SMALL_BODY_BYTES and reply.length == size_bytes else None
    # With TLS, only what came along with the headers is taken through the reply's own buffer.
    rest = size_bytes - len(reply.peek()) if secure else 0
    while size_bytes > rest and (found := reply.readinto(sink.space()[: size_bytes - rest])):
        sink.advance(found)
        size_bytes -= found
    if secure:
        reply.length = _DECRYPTER.receive(secure, rest, sink)


class _Decrypter:
    """`ssl` gives up the interpreter lock for every 16 KiB, and threads that all do so spend their time on
    handing it over. So they take turns, each with all that has arrived for it."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._turn = threading.Lock()

    def receive(self, secure: ssl.SSLSocket, size_bytes: int, sink: Sink) -> int:
        """Returns how much is missing."""
        timeout = secure.gettimeout()
        arrivals = select.poll()
        arrivals.register(secure, select.POLLIN)
        secure.setblocking(False)
        try:
            while size_bytes:
                if not secure.pending() and not arrivals.poll(timeout and timeout * 1000):
                    raise TimeoutError("the reply stalled")
                space, done, found = sink.space()[:size_bytes], 0, None
                # Beside a thread that keeps the interpreter busy, turns are too slow to wait for.
                my_turn = self._turn.acquire(timeout=_TURN_SECONDS)
                try:
                    with suppress(ssl.SSLWantReadError):
                        while done < len(space) and (found := secure.recv_into(space[done:])):
                            done += found
                finally:
                    if my_turn:
                        self._turn.release()
                sink.advance(done)
                size_bytes -= done
                if found == 0:
                    break
        finally:
            secure.settimeout(timeout)
        return size_bytes


_DECRYPTER = _Decrypter()
_sockets: WeakKeyDictionary[http.client.HTTPResponse, ssl.SSLSocket] = WeakKeyDictionary()
