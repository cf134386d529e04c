"""Google Cloud Storage. gcsfs finds the endpoint and the credentials; the requests are the JSON API's.

gcsfs's own calls cannot confirm which generation a reply belongs to, and log the addresses of uploads.
"""

from __future__ import annotations

import errno
import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import cachetools

from tfio.errors import DataLossError, FileChangedError, require
from tfio.fs.backends.base import changed
from tfio.fs.backends.clients import failure, owned, status_failure, translating
from tfio.fs.backends.copies import Copies, Copy
from tfio.fs.backends.objects import ObjectStore
from tfio.fs.backends.replies import Reply
from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.backends.web import Web, byte_range
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError, retrying
from tfio.fs.workers import PARTS
from tfio_cache import Sink

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_GZIP = " gzip"  # Ends the signature of an object that is stored compressed and read decoded.
_AS_STORED = {"Accept-Encoding": "gzip"}
_BINARY = {"Content-Type": "application/octet-stream"}
_JSON_BYTES = 64 << 20
_CHUNK_BYTES = 256 << 10  # Every chunk of an upload but the last must be a multiple of this.


class GcsBackend(ObjectStore):
    def __init__(self, protocol: str, options: dict[str, Any], connections: int) -> None:
        super().__init__(protocol, options, connections)
        self._copies = Copies()
        # Under _lock; by URL and signature.
        self._decoded_sizes: cachetools.LRUCache[tuple[str, str | None], int] = cachetools.LRUCache(65536)

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.Lock()

    def connect(self) -> AbstractFileSystem:
        # Not the package's default class, whose gRPC channels do not survive a fork.
        core = require("gcsfs.core", "gs://", extra="gcs")
        with _authenticating("gs://", self.options.get("token")):
            fs = core.GCSFileSystem(**{**self.options, "use_listings_cache": False}, skip_instance_cache=True)
        fs.web = Web({"client_kwargs": self.options.get("session_kwargs")}, self.connections)
        return owned(fs)

    def origin(self, url: str) -> str:
        endpoint: str = self.fs._location
        return "" if endpoint.endswith(".googleapis.com") else redact(endpoint)

    def address(self, path: str, **query: object) -> str:
        return f"{self.fs._location}/{path}?{urlencode(self.fs._get_params(query), quote_via=quote)}"

    def _object(self, url: str) -> str:
        bucket, key = self.split(url)
        return f"b/{quote(bucket, safe='')}/o/{quote(key, safe='')}"

    def _signed(self, url: str, headers: Mapping[str, str]) -> dict[str, str]:
        fs = self.fs
        with _authenticating(url, self.options.get("token")):
            signed: dict[str, str] = fs._get_headers(headers)
        return signed

    def request(
        self, method: str, address: str, url: str, headers: Mapping[str, str] = {}, **how: Any
    ) -> AbstractContextManager[Reply]:
        web: Web = self.fs.web
        return web.request(method, address, url, self._signed(url, headers), allow_redirects=False, **how)

    def _call(self, method: str, path: str, url: str, body: object = None, **query: object) -> Any:
        with self.request(method, self.address(f"storage/v1/{path}", **query), url, json=body) as reply:
            return json.loads(_checked(reply, url, 200, 204) or b"{}")

    def _entry(self, url: str, row: dict[str, Any]) -> Entry:
        size = int(row["size"] or 0)
        signature = str(row["generation"]) + (_GZIP if size and row.get("contentEncoding") == "gzip" else "")
        return Entry(url, size, signature, datetime.fromisoformat(row["updated"]).timestamp())

    def head(self, url: str) -> Entry:
        return self._sized(self._entry(url, self._call("GET", self._object(url), url)))

    def scan(self, folder: str, start: str, *, recursive: bool, first_only: bool = False) -> Iterator[Entry]:
        bucket, key = self.split(folder)
        query = {"prefix": key + start or None, "delimiter": None if recursive else "/"}
        query["maxResults"] = "1" if first_only else None
        for page in self._pages(f"b/{quote(bucket, safe='')}/o", folder, **query):
            yield from (self._entry(f"gs://{bucket}/{row['name']}", row) for row in page.get("items", ()))
            yield from (Entry(f"gs://{bucket}/{name}", 0, is_dir=True) for name in page.get("prefixes", ()))

    def _pages(self, path: str, url: str, **query: object) -> Iterator[dict[str, Any]]:
        token = None
        while True:
            page = self._call("GET", path, url, None, **query, pageToken=token)
            yield page
            if not (token := page.get("nextPageToken")):
                return

    def starting_with(self, folder: str, start: str, *, recursive: bool) -> list[Entry]:
        found = super().starting_with(folder, start, recursive=recursive)
        plain = [entry for entry in found if not _is_encoded(entry)]
        return [*plain, *PARTS.map(self._sized, filter(_is_encoded, found), self.connections)]

    def _sized(self, entry: Entry) -> Entry:
        """Gives a compressed object its decoded size, as its last bytes state it. Reading checks that."""
        if not _is_encoded(entry):
            return entry
        with self._lock:
            size = self._decoded_sizes.get((entry.url, entry.signature))
        if size is None:
            size = entry.size
            with suppress(PermissionError, FileChangedError, DataLossError):  # Reading will report these.
                size = retrying(lambda: self._stated_size(entry) or self._copy(entry).size)
            self._note_size(entry, size)
        return replace(entry, size=size)

    def _note_size(self, entry: Entry, size: int) -> None:
        with self._lock:
            self._decoded_sizes[entry.url, entry.signature] = size

    def _stated_size(self, entry: Entry) -> int:
        with self._media(entry, {**_AS_STORED, **byte_range(max(0, entry.size - 4), 4)}) as reply:
            return int.from_bytes(reply.body(4), "little") if reply.status == 206 else 0

    @contextmanager
    def _media(self, entry: Entry, headers: Mapping[str, str]) -> Iterator[Reply]:
        generation = _generation(entry)
        path = f"download/storage/v1/{self._object(entry.url)}"
        address = self.address(path, alt="media", generation=generation)
        with self.fs.web.fetch(address, entry.url, self._signed(entry.url, headers)) as reply:
            found = reply.headers.get("x-goog-generation", generation)
            if reply.status in (404, 412, 416) or found != generation:
                raise changed(entry, None if found == generation else found)
            reply.check(200, 206)
            yield reply

    def _confirm(self, entry: Entry) -> None:
        """For look-alikes whose replies name no generation. None is ever used twice, so a stat can tell."""
        try:
            found = str(self._call("GET", self._object(entry.url), entry.url)["generation"])
        except FileNotFoundError:
            raise changed(entry) from None
        if found != _generation(entry):
            raise changed(entry, found)

    def _copy(self, entry: Entry) -> Copy:
        def download() -> Copy:
            with self._media(entry, _AS_STORED) as reply:
                copy = Copy(reply.save)
            if "x-goog-generation" not in reply.headers:
                self._confirm(entry)
            return copy

        return self._copies.get(entry, download)

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        if not _is_encoded(entry) and entry not in self._copies:
            with self._media(entry, byte_range(offset, size_bytes)) as reply:
                if reply.status == 206 and "x-goog-generation" in reply.headers:
                    return reply.take_range(entry, offset, size_bytes, pieces)
                if reply.status == 206:
                    held = memoryview(bytearray(size_bytes))
                    reply.take_range(entry, offset, size_bytes, unconfirmed := Sink([held]))
                    self._confirm(entry)
                    return pieces.append(held[: unconfirmed.received_bytes])
        copy = self._copy(entry)
        if copy.size != entry.size:
            self._note_size(entry, copy.size)
            raise changed(entry, f"{copy.size} bytes long, not {entry.size}")
        pieces.append(self._copies.serve(entry, copy, offset, size_bytes))

    def new_upload(self, url: str, exclusive: bool, replacing: Entry | None) -> Upload:
        return _GcsUpload(self, url, exclusive, replacing)

    def copy(self, entry: Entry, url: str) -> bool:
        self.upload(url, exclusive=False)
        path = f"{self._object(entry.url)}/rewriteTo/{self._object(url)}"
        page: dict[str, Any] = {}
        while not page.get("done"):
            query = {"sourceGeneration": _generation(entry), "rewriteToken": page.get("rewriteToken")}
            try:
                page = self._call("POST", path, url, None, **query)
            except FileNotFoundError:
                self._confirm(entry)  # Blames the source, if that is what is missing.
                raise
        return True

    def remove(self, url: str) -> None:
        self._call("DELETE", self._object(url), url)

    def buckets(self) -> list[str]:
        pages = self._pages("b", "gs://", project=self.fs.project)
        return [row["name"] for page in pages for row in page.get("items", ())]

    def make_bucket(self, url: str) -> None:
        bucket = {"name": self.split(url)[0], "location": self.fs.default_location}
        self._call("POST", "b", url, {k: v for k, v in bucket.items() if v}, project=self.fs.project)

    def remove_bucket(self, url: str) -> None:
        self._call("DELETE", f"b/{quote(self.split(url)[0], safe='')}", url)


class _GcsUpload(Upload):
    """A resumable upload. Its last chunk publishes it, so that one is held back until `commit`."""

    part_bytes = 16 << 20

    def __init__(self, backend: GcsBackend, url: str, exclusive: bool, replacing: Entry | None) -> None:
        super().__init__(url, exclusive)
        self._backend = backend
        self._replacing = replacing
        self._condition = _generation(replacing) if replacing else "0" if exclusive else None
        self._session: str | None = None  # Whoever has this address can write the object.
        self._sent_bytes = 0
        self._last = memoryview(b"")

    def _post(self, kind: str, **how: Any) -> Reply:
        bucket, key = self._backend.split(self.url)
        path = f"upload/storage/v1/b/{quote(bucket, safe='')}/o"
        address = self._backend.address(path, uploadType=kind, name=key, ifGenerationMatch=self._condition)
        with self._backend.request("POST", address, self.url, **how) as reply:
            self._check(reply, 200, 201)
            return reply

    def _check(self, reply: Reply, *expected: int) -> None:
        if reply.status == 412:
            raise changed(self._replacing) if self._replacing else os_error(errno.EEXIST, self.url)
        _checked(reply, self.url, *expected)

    def put(self, data: memoryview) -> None:
        if data and self._condition is None:  # Emulators refuse an empty one.
            self._post("media", headers=_BINARY, data=bytes(data))
        else:
            # If only the reply was lost, a new request would be refused; a session reports its success.
            self.start()
            self._last = data
            self.commit()

    def start(self) -> None:
        if self._session is None:
            self._session = self._post("resumable", json={}).headers["Location"]

    def send(self, index: int, data: memoryview) -> None:
        whole = len(data) - len(data) % _CHUNK_BYTES
        done = 0
        while done < whole:
            reply = self._send(self._sent_bytes + done, data[done:whole], "*", 308)
            stored = int(reply.headers.get("Range", "--1").partition("-")[2]) + 1 - self._sent_bytes
            if stored <= done:
                raise TransientError(f"{redact(self.url)}: the store took none of a chunk")
            done = stored
        self._sent_bytes += whole
        self._last = memoryview(bytes(data[whole:]))

    def _send(self, offset: int, data: memoryview, total: object, *expected: int) -> Reply:
        assert self._session is not None
        span = f"{offset}-{offset + len(data) - 1}" if data else "*"
        headers = {**_BINARY, "Content-Range": f"bytes {span}/{total}"}
        with self._backend.request("PUT", self._session, self.url, headers, data=data) as reply:
            self._check(reply, *expected)
            return reply

    def commit(self) -> None:
        total = self._sent_bytes + len(self._last)
        if self._send(self._sent_bytes, self._last, total, 200, 201, 308).status == 308:
            raise TransientError(f"{redact(self.url)}: the store took only some of the last chunk")
        self._session = None

    def abort(self) -> None:
        if self._session is not None:
            with self._backend.request("DELETE", self._session, self.url):
                self._session = None


def _is_encoded(entry: Entry) -> bool:
    return (entry.signature or "").endswith(_GZIP)


def _generation(entry: Entry) -> str:
    return (entry.signature or "").removesuffix(_GZIP)


def _checked(reply: Reply, url: str, *expected: int) -> bytes:
    """The body, or the error with the store's explanation."""
    body = reply.body(_JSON_BYTES)
    if reply.status in expected:
        return body
    reason = ""
    with suppress(ValueError, KeyError, TypeError):
        reason = " ".join(json.loads(body)["error"]["message"].split())
    raise status_failure(reply.status, url, reason)


def _authenticating(url: str, token: object) -> AbstractContextManager[None]:
    def translate(error: Exception) -> OSError | None:
        from google.auth.exceptions import TransportError

        if isinstance(error, TransportError):
            return TransientError(f"{redact(url)}: the server that renews credentials did not answer")
        if isinstance(error, TypeError):
            return None
        # Only gcsfs's own messages are known not to quote a key or a token.
        why = str(error) if type(error) in (OSError, ValueError) else type(error).__name__
        why = why.replace(token, "***") if isinstance(token, str) else why
        return failure(errno.EACCES, url, f"gcsfs could not get credentials ({why})")

    return translating(translate)
