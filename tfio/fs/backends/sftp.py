"""SFTP: the generic adapter, with pipelined reads, atomic renames and a check of the host's key."""

from __future__ import annotations

import errno
import os
import socket
import stat
import weakref
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

from tfio.errors import require
from tfio.fs.backends.clients import failure, owned
from tfio.fs.backends.generic import GenericBackend
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import redact
from tfio.fs.retry import TransientError
from tfio.fs.urls import parent

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

paramiko = require("paramiko", "sftp://", extra="sftp")

_SILENCE_SECONDS = 60
_WINDOW_BYTES = 8 << 20


class _KnownHosts(paramiko.MissingHostKeyPolicy):  # type: ignore[name-defined, misc]
    """Like fsspec, accepts a host that is new. Unlike it, refuses one whose key is not the known one."""

    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        path = os.path.expanduser("~/.ssh/known_hosts")
        known = paramiko.HostKeys()
        with suppress(OSError, paramiko.hostkeys.InvalidHostKey):
            known.load(path)
        expected = (known.lookup(hostname) or {}).get(key.get_name())
        if expected is not None and expected != key:
            raise PermissionError(errno.EACCES, f"the host's key is not the one in {path}")


class SftpBackend(GenericBackend):
    def connect(self) -> AbstractFileSystem:
        options = {"host_key_policy": _KnownHosts(), "timeout": _SILENCE_SECONDS, **self.options}
        fs = owned(self._class(**options, skip_instance_cache=True))
        weakref.finalize(fs, fs.client.close)  # Else its thread would keep a dropped connection open.
        fs.ftp.get_channel().settimeout(_SILENCE_SECONDS)
        with suppress(OSError, AttributeError):  # A proxy command has no such option.
            fs.client.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return fs

    def translate(self, error: Exception, url: str) -> Exception | None:
        if isinstance(error, paramiko.AuthenticationException) or "No authentication methods" in str(error):
            return failure(errno.EACCES, url, "the server refused the login")
        broken = paramiko.SSHException | paramiko.ssh_exception.NoValidConnectionsError
        if isinstance(error, broken) or str(error) == "Socket is closed":
            return TransientError(f"{redact(url)}: the connection failed ({self._told(error)})")
        return super().translate(error, url)

    def read_range(self, fs: AbstractFileSystem, path: str, offset: int, size_bytes: int) -> bytes:
        with fs.ftp.open(path, "rb") as file:
            return _pipelined(file, offset, size_bytes)

    def read_whole(self, fs: AbstractFileSystem, path: str, out: IO[bytes]) -> None:
        with fs.ftp.open(path, "rb") as file:
            size = file.stat().st_size
            for offset in range(0, size, _WINDOW_BYTES):
                out.write(_pipelined(file, offset, min(_WINDOW_BYTES, size - offset)))

    def is_link(self, url: str) -> bool:
        with suppress(FileNotFoundError), self.errors(url):
            return stat.S_ISLNK(self.fs.ftp.lstat(self.path(url)).st_mode)
        return False

    def remove(self, url: str) -> None:
        with self.errors(url):
            self.fs.ftp.remove(self.path(url))

    def rename(self, source: str, target: str) -> bool:
        self.makedirs(parent(target))
        with suppress(FileNotFoundError):
            if self.stat(target).is_dir:
                if not self.stat(source).is_dir:
                    raise os_error(errno.EISDIR, target)
                return False
        with self.errors(source):
            self.fs.ftp.posix_rename(self.path(source), self.path(target))
        return True

    def publish(self, unfinished: str, url: str, *, exclusive: bool) -> None:
        try:
            with self.errors(url):
                old, new = self.path(unfinished), self.path(url)
                if not exclusive:
                    with suppress(FileNotFoundError):  # A private file stays private.
                        self.fs.ftp.chmod(old, self.fs.ftp.stat(new).st_mode & 0o777)
                    with suppress(OSError):  # An extension, which some servers lack.
                        return self.fs.ftp.posix_rename(old, new)  # type: ignore[no-any-return]
                self.fs.ftp.rename(old, new)  # It never replaces a file.
        except OSError:
            with suppress(FileNotFoundError):  # The protocol has no codes for these.
                is_folder = self.stat(url).is_dir
                if exclusive or is_folder:
                    raise os_error(errno.EEXIST if exclusive else errno.EISDIR, url) from None
            raise


def _pipelined(file: Any, offset: int, size_bytes: int) -> bytes:
    """Asks for all the packets at once. Joining them here is quicker than paramiko's own way."""
    step, end = file.MAX_REQUEST_SIZE, offset + size_bytes
    return b"".join(file.readv([(start, min(step, end - start)) for start in range(offset, end, step)]))
