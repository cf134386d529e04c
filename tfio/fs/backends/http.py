"""HTTP and HTTPS servers, read-only.

A file with a size and a sound validator is read by ranges, each confirmed by its reply's headers. If the
server ignores ranges, they are cut from one whole copy. Any other file is downloaded by its stat, and known
by its hash.
"""

from __future__ import annotations

import errno
import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

import cachetools

from tfio.fs.backends import indexes
from tfio.fs.backends.base import SETTLE_SECONDS, Backend, changed
from tfio.fs.backends.clients import digest, failure
from tfio.fs.backends.copies import Copies, Copy
from tfio.fs.backends.replies import Reply
from tfio.fs.backends.signed import without_signature
from tfio.fs.backends.upload import Upload
from tfio.fs.backends.web import Web, byte_range
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError
from tfio.fs.source import Source
from tfio_cache import Sink

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_BY_TIME = "modified "
_BY_CONTENT = "content "
# Object stores send one of these, and give each write its own ETag.
_STORE_HEADERS = ("x-amz-request-id", "x-goog-generation", "x-ms-request-id")
_INDEX_BYTES = 256 << 20
_PARTS = re.compile(r"[^/]*//(?:([^/?#]*)@)?[^?#]*\??([^#]*)", re.DOTALL)


class HttpBackend(Backend):
    def __init__(self, protocol: str, options: dict[str, Any], connections: int) -> None:
        super().__init__(protocol, options, connections)
        self._copies = Copies()
        # Under _lock. For each URL whose headers gave no size or a wrong one: the signature that they gave
        # then, and what the download showed.
        self._measured: cachetools.LRUCache[str, tuple[str | None, Entry | None]] = cachetools.LRUCache(4096)
        session = options.get("client_kwargs") or {}
        credentials = [
            (name, sorted(value.items()) if isinstance(value, dict) else value)
            for given in (options, session)
            for name in ("headers", "auth", "cookies", "params")
            if (value := given.get(name))
        ]
        self._identity = digest(credentials) if credentials else ""

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.Lock()

    def connect(self) -> AbstractFileSystem:
        web = Web(self.options, self.connections)
        web.fs.web = web
        return web.fs

    @property
    def _web(self) -> Web:
        web: Web = self.fs.web
        return web

    def path(self, url: str) -> str:
        return url

    def url(self, path: str) -> str:
        return path

    def origin(self, url: str) -> str:
        user, query = _user_and_query(url)
        query = without_signature(query)
        return digest(user, query, self._identity) if user or query else self._identity

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        return self.stat(url)

    def stat(self, url: str) -> Entry:
        entry, sized = self._ask(url)
        if entry.is_dir:
            return entry
        with self._lock:
            signature, measured = self._measured.get(url, ("", None))
        if measured and entry.cacheable and signature == entry.signature:
            return entry if sized and not _by_content(measured) else measured
        if sized and entry.signature and signature != entry.signature and _pins(entry):
            return entry
        return self._measure(entry, sized=sized)

    def _measure(self, stated: Entry, *, sized: bool) -> Entry:
        """Downloads a file to learn its size and hash."""
        with self._web.request("GET", stated.url, stated.url) as reply:
            reply.check(200, 204)
            copy = Copy(lambda file: reply.save(file, stated.size))
        entry = replace(stated, size=copy.size, signature=_BY_CONTENT + copy.hash(), settled=stated.cacheable)
        if stated.cacheable and _signature(reply) == stated.signature:
            if sized and copy.size == stated.size:
                entry = stated
            with self._lock:
                self._measured[stated.url] = (stated.signature, entry)
        self._copies.keep(entry, copy)
        return entry

    def _ask(self, url: str) -> tuple[Entry, bool]:
        """What the headers say, and whether that includes the size."""
        query = _user_and_query(url)[1]
        if without_signature(query) == query:  # A signature for GET does not cover HEAD.
            # Whatever goes wrong with HEAD, which some servers just hang up on, GET has the last word.
            with suppress(TransientError), self._web.request("HEAD", url, url) as reply:
                # Servers that make a file on demand often give HEAD a length of 0.
                if reply.status == 200 and (reply.length or _is_index(reply)):
                    return _entry(url, reply), not reply.compressions
        with self._web.request("GET", url, url, byte_range(0, 1)) as reply:
            reply.check(200, 206, 416)
            if reply.status == 206 and reply.length == 1:
                reply.body(1)  # So that the connection can be used again.
            return _entry(url, reply), reply.total is not None and not reply.compressions

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        end = offset + size_bytes
        while offset < end and not _by_content(entry) and entry not in self._copies:
            before = pieces.received_bytes
            if not self._read_range(entry, offset, end - offset, pieces):
                break
            if pieces.received_bytes == before:
                return
            offset += pieces.received_bytes - before  # Some servers cap the length of a range.
        if offset < end:
            pieces.append(self._copies.serve(entry, self._copy(entry), offset, end - offset))

    def _read_range(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> bool:
        """False if the server does not send a part that can be confirmed."""
        headers = byte_range(offset, size_bytes)
        if entry.signature and entry.signature.startswith('"'):
            headers["If-Match"] = entry.signature
        with self._web.fetch(entry.url, entry.url, headers) as reply:
            if reply.status in (404, 410, 416):
                raise changed(entry)
            if reply.status == 412:
                return False  # Some servers refuse even their own ETag; the whole file's headers will tell.
            reply.check(200, 206)
            if reply.status == 200:
                if entry not in self._copies:
                    self._copies.get(entry, lambda: self._confirmed(entry, reply))
                return False
            if reply.compressions or _signature(reply) != entry.signature:
                return False
            reply.take_range(entry, offset, size_bytes, pieces)
            return True

    def direct(self, entry: Entry) -> Source | None:
        return self._copy(entry).source(entry) if _by_content(entry) else None

    def _copy(self, entry: Entry) -> Copy:
        def make() -> Copy:
            with self._web.request("GET", entry.url, entry.url) as reply:
                if reply.status in (404, 410):
                    raise changed(entry)
                reply.check(200)
                return self._confirmed(entry, reply)

        return self._copies.get(entry, make)

    def _confirmed(self, entry: Entry, reply: Reply) -> Copy:
        """The whole body of a reply, if it is `entry`'s version."""
        found = _signature(reply)
        if not _by_content(entry) and found != entry.signature:
            # The file may not have changed at all: HEAD and GET may just disagree.
            self._distrust(entry)
            raise changed(entry, found)
        copy = Copy(lambda file: reply.save(file, entry.size))
        if _by_content(entry) and _BY_CONTENT + copy.hash() != entry.signature:
            with self._lock:
                self._measured.pop(entry.url, None)
            raise changed(entry, _BY_CONTENT + copy.hash())
        if copy.size != entry.size:
            self._distrust(entry)
            raise changed(entry, f"{copy.size} bytes long, not {entry.size}")
        return copy

    def _distrust(self, entry: Entry) -> None:
        """Makes the next stat that finds this signature download the file."""
        with self._lock:
            self._measured[entry.url] = (entry.signature, None)

    def is_pattern(self, url: str) -> bool:
        """A `?` starts a query, and a URL with one is taken as it is."""
        return "?" not in url and any(mark in url.split("/", 3)[-1] for mark in "*[")

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        return self.starting_with(url, "", recursive=recursive)

    def starting_with(self, folder: str, start: str, *, recursive: bool) -> list[Entry]:
        with suppress(FileNotFoundError):  # Some servers know a folder only with a slash at its end.
            if not self._ask(folder)[0].is_dir:
                raise failure(errno.ENOTDIR, folder)
        return indexes.listing(self, folder, start, recursive=recursive)

    def upload(self, url: str, *, exclusive: bool) -> Upload:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def remove_tree(self, url: str) -> list[str]:
        raise _read_only(url)

    def remove_folder(self, url: str) -> None:
        raise _read_only(url)

    def makedirs(self, url: str) -> None:
        raise _read_only(url)

    def index_page(self, folder: str) -> tuple[str, str]:
        """The page that lists a folder, and the address from which it came."""
        with self._web.request("GET", folder, folder) as reply:
            reply.check(200)
            if not _is_index(reply):
                raise failure(errno.ENOTDIR, folder)
            page = Copy(reply.save) if reply.compressions else None
            data = page.read(0, _INDEX_BYTES) if page else reply.body(_INDEX_BYTES)
            return data.decode(errors="replace"), redact(str(reply.url))


def _read_only(url: str) -> OSError:
    return PermissionError(errno.EROFS, "HTTP URLs can only be read", redact(url))


def _user_and_query(url: str) -> tuple[str, str]:
    parts = _PARTS.match(url)
    return (parts[1] or "", parts[2]) if parts else ("", "")


def _by_content(entry: Entry) -> bool:
    return (entry.signature or "").startswith(_BY_CONTENT)


def _pins(entry: Entry) -> bool:
    """False while a second write could still get the same signature."""
    return entry.settled or not (entry.signature or "").startswith(_BY_TIME)


def _is_index(reply: Reply) -> bool:
    return reply.url.path.endswith("/") and reply.headers.get("Content-Type", "").startswith("text/html")


def _time(reply: Reply, header: str) -> float | None:
    try:
        return parsedate_to_datetime(reply.headers.get(header, "")).timestamp()
    except ValueError:
        return None


def _signature(reply: Reply) -> str | None:
    """A strong ETag as it is; else one made from the modification time. A weak ETag alone is none."""
    etag, modified = reply.headers.get("ETag", ""), _time(reply, "Last-Modified")
    # nginx's ETag is only the time and the size, in hexadecimal.
    if modified is None or not (etag.startswith(("W/", f'"{int(modified):x}-')) or not etag):
        return etag if etag and not etag.startswith("W/") else None
    # Files of one size and time are common, and a redirect may lead now to one, now to another.
    target = f" {digest(reply.url.name)[:8]}" if reply.redirected else ""
    return f"{_BY_TIME}{int(modified)} {etag}".rstrip() + target


def _entry(url: str, reply: Reply) -> Entry:
    modified = _time(reply, "Last-Modified")
    if _is_index(reply):
        return Entry(url, 0, None, modified, is_dir=True)
    signature = _signature(reply)
    # Any ETag may have been made from the time. The server's clock is the one that counts.
    settled = modified is None or (_time(reply, "Date") or time.time()) - modified >= SETTLE_SECONDS
    settled |= any(name in reply.headers for name in _STORE_HEADERS) and "ETag" in reply.headers
    return Entry(url, (0 if reply.compressions else reply.total) or 0, signature, modified, settled=settled)
