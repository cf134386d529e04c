"""What the adapters share about other libraries' clients: their errors, their identity and their forks."""

from __future__ import annotations

import ctypes
import errno
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tfio.fs.entry import redact
from tfio.fs.retry import TransientError

T = TypeVar("T")

_ERRNOS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    405: errno.ENOTSUP,
    407: errno.EACCES,
    410: errno.ENOENT,
    501: errno.ENOTSUP,
}

_clients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def failure(number: int, url: str, reason: str | None = None) -> OSError:
    """The built-in error for an errno."""
    return OSError(number, reason or os.strerror(number), redact(url))


def status_failure(status: int, url: str, reason: str = "") -> OSError:
    """The built-in error for an HTTP status."""
    number = _ERRNOS.get(status)
    said = f"the server replied {status}" + (f" ({reason})" if reason else "")
    if number is None and (status in (408, 429) or status >= 500):
        return TransientError(f"{redact(url)}: {said}")
    return failure(number or errno.EIO, url, None if number == errno.ENOENT else said)


@contextmanager
def translating(translate: Callable[[Exception], Exception | None]) -> Iterator[None]:
    """Replaces the errors for which `translate` gives another, and keeps no link to the original.

    Clients' errors quote whole URLs and headers, and crash reporters print even a suppressed context.
    """
    try:
        yield
    except Exception as error:
        replacement = translate(error)
        if replacement is None:
            raise
        try:
            raise replacement from None
        finally:
            replacement.__context__ = None


def digest(*values: object) -> str:
    """Tells values apart without giving them away."""
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:32]


def owned(client: T) -> T:
    """Marks a client as this process's own, so that a forked child never closes its connections."""
    _clients[id(client)] = client
    return client


def _disown() -> None:
    """Closing an inherited client would say goodbye on the parent's sockets, take them out of the parent's
    epoll set, or wait for ever for an event loop whose thread is gone. So none is ever finalized."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (found := finalizer.peek()) and id(found[0]) in _clients:
            finalizer.detach()
    for client in list(_clients.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
    _clients.clear()


os.register_at_fork(after_in_child=_disown)
