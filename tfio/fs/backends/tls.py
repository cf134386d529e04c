"""TLS sockets that take all that has arrived in one step.

`ssl` decrypts one record of 16 KiB for each call, and gives up the interpreter lock each time. Threads that
all do so spend their time on handing it over, and beside a busy thread each record waits 5 ms for it.
OpenSSL's buffering filter repeats the read in C, so it is put on top of the connection that `ssl` has made
and verified.
"""

from __future__ import annotations

import _ssl
import ctypes
import functools
import os
import ssl
import sys
import threading
import weakref
from contextlib import suppress
from ctypes import c_int, c_long, c_void_p
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_RECORD_BYTES = 16 << 10
_MOST_BYTES = 1 << 30  # `BIO_read` takes an int.
_TURN_SECONDS = 0.05
_BIO_C_SET_SSL, _BIO_CLOSE = 109, 1
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result's type, then the arguments'.
    "BIO_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "BIO_f_buffer": (c_void_p,),
    "BIO_f_ssl": (c_void_p,),
    "BIO_free_all": (None, c_void_p),
    "BIO_new": (c_void_p, c_void_p),
    "BIO_push": (c_void_p, c_void_p, c_void_p),
    "BIO_read": (c_int, c_void_p, c_void_p, c_int),
    "ERR_clear_error": (None,),
    "SSL_get_fd": (c_int, c_void_p),
    "SSL_set_quiet_shutdown": (None, c_void_p, c_int),
    "SSL_up_ref": (c_int, c_void_p),
}

_turns: dict[int, threading.Lock] = {}  # By process: a fork may come while one is held.


@functools.cache
def context(verify: bool | str) -> ssl.SSLContext:
    """`verify` may name a file of trusted certificates. Read its sockets only with `recv_into`."""
    made = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    made.sslsocket_class = _Socket
    if verify is False:
        made.check_hostname = False
        made.verify_mode = ssl.CERT_NONE
    return made


@functools.cache
def _openssl() -> SimpleNamespace | None:
    """The very library that `ssl` is linked to. None where it is built into the interpreter."""
    if sys.implementation.name != "cpython" or not ssl.OPENSSL_VERSION.startswith("OpenSSL"):
        return None
    functions = SimpleNamespace()
    try:
        library = ctypes.CDLL(_ssl.__file__)
        for name, types in _FUNCTIONS.items():
            # Only the read is long enough to be worth giving up the interpreter lock.
            prototype = ctypes.CFUNCTYPE if name == "BIO_read" else ctypes.PYFUNCTYPE
            setattr(functions, name, prototype(*types)((name, library)))
    except (AttributeError, OSError):
        return None
    return functions


def _connection_of(secure: ssl.SSLSocket, openssl: SimpleNamespace) -> int | None:
    """Its `SSL *`. CPython keeps that between two fields whose values are known, and these are checked."""
    inner = secure._sslobj  # type: ignore[attr-defined]
    socket, connection, its_context = (c_void_p * 3).from_address(id(inner) + object.__basicsize__)
    if its_context != id(secure.context) or socket not in [*map(id, weakref.getweakrefs(secure))]:
        return None
    return connection if openssl.SSL_get_fd(connection) == secure.fileno() else None


def _free(openssl: SimpleNamespace, filters: int, connection: int) -> None:
    openssl.SSL_set_quiet_shutdown(connection, 1)  # Its descriptor is closed, or is the parent process's.
    openssl.BIO_free_all(filters)


class _Socket(ssl.SSLSocket):
    """For one thread at a time. It needs a timeout, which makes the descriptor itself non-blocking."""

    @functools.cached_property
    def _filters(self) -> int | None:
        openssl = _openssl()
        if openssl is None or (connection := _connection_of(self, openssl)) is None:
            return None
        top, below = openssl.BIO_new(openssl.BIO_f_buffer()), openssl.BIO_new(openssl.BIO_f_ssl())
        if not (top and below and openssl.SSL_up_ref(connection)):
            raise MemoryError
        openssl.BIO_ctrl(below, _BIO_C_SET_SSL, _BIO_CLOSE, connection)
        filters: int = openssl.BIO_push(top, below)
        weakref.finalize(self, _free, openssl, filters, connection).atexit = False
        return filters

    def recv_into(self, buffer: WriteableBuffer, nbytes: int | None = None, flags: int = 0) -> int:
        space = memoryview(buffer).cast("B")[: nbytes or _MOST_BYTES]
        if space and self.gettimeout() and self.fileno() >= 0 and (found := self._take_arrived(space)):
            return found
        # Waiting is left to `ssl`, and so is an error, which the connection gives again.
        return super().recv_into(space, len(space), flags)

    def _take_arrived(self, space: memoryview) -> int:
        if (filters := self._filters) is None or (openssl := _openssl()) is None:
            return self._take_in_turn(space) if len(space) > _RECORD_BYTES else 0
        found: int = openssl.BIO_read(filters, ctypes.byref(ctypes.c_char.from_buffer(space)), len(space))
        openssl.ERR_clear_error()
        return max(found, 0)

    def _take_in_turn(self, space: memoryview) -> int:
        """Without the filter, threads at least decrypt one after the other."""
        timeout, turn, done = self.gettimeout(), _turns.setdefault(os.getpid(), threading.Lock()), 0
        self.setblocking(False)
        # Beside a thread that keeps the interpreter busy, turns are too slow to wait for.
        my_turn = turn.acquire(timeout=_TURN_SECONDS)
        try:
            with suppress(OSError):
                while done < len(space) and (found := self.read(len(space) - done, space[done:])):
                    done += found  # type: ignore[operator]
        finally:
            if my_turn:
                turn.release()
            self.settimeout(timeout)
        return done
