"""Any other fsspec protocol, through nothing but its public interface.

No such store can pin a read, so each range is confirmed by a stat after it. A file whose signature could hide
a change is read from one whole copy instead.
"""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING, Any

from tfio.errors import ConfigError
from tfio.fs.backends.base import SETTLE_SECONDS, Backend, changed
from tfio.fs.backends.clients import digest, failure, owned, translating
from tfio.fs.backends.copies import CopySource
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError, retrying
from tfio.fs.source import Source
from tfio.fs.urls import parent
from tfio_cache import Sink

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_VERSION_KEYS = ("ETag", "etag", "e_tag", "eTag", "generation", "sha", "md5", "md5Checksum", "content_hash")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "modify", "modified", "modificationTime", "updated")
_SECRET_WORDS = ("pass", "secret", "token", "key", "credential")
_READERS = 4  # Servers limit the logins of one user.
_CHUNK_BYTES = 8 << 20


def _file_system_class(protocol: str) -> Any:
    import fsspec

    try:
        return fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise OSError(errno.EPROTONOSUPPORT, f"No file system is known for {protocol}://") from None


def options_in(protocol: str, start: str) -> dict[str, Any]:
    parse = _file_system_class(protocol)._get_kwargs_from_urls
    # The parser's message may quote the password.
    with translating(
        lambda _: failure(errno.EINVAL, f"{protocol}://", "the user, host or port is not valid")
    ):
        return {name: value for name, value in parse(start + "/").items() if value not in (None, "")}


class GenericBackend(Backend):
    """`root` is the start of each URL that names the server, if the protocol has servers."""

    def __init__(self, protocol: str, options: dict[str, Any], connections: int, root: str = "") -> None:
        super().__init__(protocol, options, connections)
        self._root = root
        self._class = _file_system_class(protocol)
        secret = [name for name in options if any(word in name.lower() for word in _SECRET_WORDS)]
        self._secrets = [options[name] for name in secret if isinstance(options[name], str) and options[name]]
        # Without a user's name, it may be the secret that decides what is seen.
        self._identity = digest(
            sorted((k, v) for k, v in options.items() if not (k in secret and options.get("username")))
        )

    def after_fork(self) -> None:
        super().after_fork()
        self._turn = threading.RLock()  # A blocking client has one connection, for one thread at a time.
        self._readers = threading.Semaphore(min(_READERS, self.connections))
        self._idle: list[AbstractFileSystem] = []

    def connect(self) -> AbstractFileSystem:
        try:
            fs = self._class(**self.options, skip_instance_cache=True)
        except TypeError as error:
            raise ConfigError(f"{self.protocol}://: bad storage options: {self._told(error)}") from None
        return owned(fs)

    def path(self, url: str) -> str:
        return url[len(self._root) :] or "/" if self._root else str(self._class._strip_protocol(url))

    def url(self, path: str) -> str:
        return f"{self._root}/{path.lstrip('/')}" if self._root else f"{self.protocol}://{path}"

    def origin(self, url: str) -> str:
        return self._identity

    @contextmanager
    def errors(self, url: str) -> Iterator[None]:
        turn: AbstractContextManager[object] = nullcontext() if self._class.async_impl else self._turn
        with turn:
            try:
                with translating(lambda error: self.translate(error, url)):
                    yield
            except TransientError:
                self._clients.pop(os.getpid(), None)  # The next try connects again.
                raise

    def translate(self, error: Exception, url: str) -> Exception | None:
        if (
            isinstance(error, TransientError | ImportError | ConfigError)
            or type(error).__module__ == "tfio.errors"
        ):
            return None
        if isinstance(error, ConnectionError | TimeoutError | EOFError):
            return TransientError(f"{redact(url)}: the connection failed ({type(error).__name__})")
        if isinstance(error, NotImplementedError):
            return failure(errno.ENOTSUP, url)
        for kind, number in ((FileNotFoundError, errno.ENOENT), (FileExistsError, errno.EEXIST)):
            if isinstance(error, kind):
                return failure(number, url)
        number = getattr(error, "errno", None) or (
            errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        )
        return failure(number, url, self._told(error))

    def _told(self, error: Exception) -> str:
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return redact(text)

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        if info["type"] == "link":
            with suppress(FileNotFoundError):
                info = self._info(self.fs, url)
        modified = next((found for key in _TIME_KEYS if (found := _seconds(info.get(key)))), None)
        if info["type"] == "directory":
            return Entry(url, 0, None, modified, is_dir=True)
        if info.get("size") is None:
            raise failure(errno.ENOTSUP, url, "the store does not tell the file's size")
        if version := next((info[key] for key in _VERSION_KEYS if info.get(key)), None):
            return Entry(url, int(info["size"]), str(version), modified)
        settled = modified is None or time.time() - modified >= SETTLE_SECONDS
        signature = f"modified {modified}" if modified else None
        return Entry(url, int(info["size"]), signature, modified, settled=settled)

    def _info(self, fs: AbstractFileSystem, url: str) -> dict[str, Any]:
        _forget_listings(fs)
        info: dict[str, Any] = fs.info(self.path(url))
        return info

    def stat(self, url: str) -> Entry:
        with self.errors(url):
            return self.entry(url, self._info(self.fs, url))

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        if not self.stat(url).is_dir:
            raise os_error(errno.ENOTDIR, url)
        found, pending = [], [url]
        while pending:
            folder = pending.pop()
            path = self.path(folder)
            with self.errors(folder):
                for info in self.fs.ls(path, detail=True):
                    if (name := info["name"].strip("/")) != path.strip("/"):
                        entry = self.entry(f"{folder.removesuffix('/')}/{name.rpartition('/')[2]}", info)
                        if not (recursive and entry.is_dir):
                            found.append(entry)
                        elif info["type"] != "link":
                            pending.append(entry.url)
        return found

    def remove_tree(self, url: str) -> Iterable[str]:
        with self.errors(url):
            _forget_listings(self.fs)
        return super().remove_tree(url)

    @contextmanager
    def _reader(self, entry: Entry) -> Iterator[AbstractFileSystem]:
        """A client for this thread alone. What was read through it is confirmed at the end of the block."""

        def translate(error: Exception) -> Exception | None:
            return (
                changed(entry) if isinstance(error, FileNotFoundError) else self.translate(error, entry.url)
            )

        with nullcontext() if self._class.async_impl else self._readers, translating(translate):
            try:
                fs = self.fs if self._class.async_impl else self._idle.pop()
            except IndexError:
                fs = self.connect()
            yield fs
            info = self._info(fs, entry.url)
            if not self._class.async_impl:
                self._idle.append(fs)
        found = self.entry(entry.url, info)
        if (found.signature, found.size) != (entry.signature, entry.size):
            raise changed(entry, found.signature)

    def read_range(self, fs: AbstractFileSystem, path: str, offset: int, size_bytes: int) -> bytes:
        data: bytes = fs.cat_file(path, start=offset, end=offset + size_bytes)
        return data

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        with self._reader(entry) as fs:
            data = self.read_range(fs, self.path(entry.url), offset, size_bytes)
        if len(data) > size_bytes:
            raise failure(errno.EIO, entry.url, f"asked for {size_bytes} bytes at {offset}, got {len(data)}")
        pieces.append(data)

    def read_whole(self, fs: AbstractFileSystem, path: str, out: IO[bytes]) -> None:
        with fs.open(path, "rb") as file:
            while data := file.read(_CHUNK_BYTES):
                out.write(data)

    def direct(self, entry: Entry) -> Source | None:
        def download(out: IO[bytes]) -> None:
            out.seek(0)
            out.truncate()
            with self._reader(entry) as fs:
                self.read_whole(fs, self.path(entry.url), out)

        return None if entry.cacheable else CopySource(entry, lambda out: retrying(lambda: download(out)))

    def makedirs(self, url: str) -> None:
        try:
            super().makedirs(url)
        except OSError:  # Another writer may have made one of the folders meanwhile.
            if self.path(parent(url)).strip("/") and "://" in parent(url):
                self.makedirs(parent(url))
            super().makedirs(url)
        with suppress(FileNotFoundError):
            if not self.stat(url).is_dir:
                raise os_error(errno.EEXIST, url)


def _forget_listings(fs: AbstractFileSystem) -> None:
    fs.invalidate_cache()
    fs.dircache.clear()


def _seconds(value: object) -> float | None:
    if isinstance(value, str):
        with suppress(ValueError):  # FTP's times have no separators.
            value = datetime.fromisoformat(f"{value[:8]}T{value[8:]}" if value[:14].isdecimal() else value)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    if isinstance(value, int | float):
        return value / 1000 if value > 1e11 else float(value)  # Hadoop counts milliseconds.
    return None
