"""The Hugging Face Hub, on huggingface_hub.

A file's signature is the hash of its content, so its blocks outlast commits that leave it alone. Large files
are served by a CDN, through a signed link that names the content and is used until it expires.
"""

from __future__ import annotations

import errno
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urljoin

import cachetools

from tfio.errors import require
from tfio.fs.backends.base import changed
from tfio.fs.backends.clients import failure, status_failure, translating
from tfio.fs.backends.copies import Copies, Copy
from tfio.fs.backends.objects import ObjectStore
from tfio.fs.backends.replies import Reply
from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.backends.web import REDIRECTS, Web, byte_range
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError
from tfio_cache import Sink

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_MOST_RENAMES = 5
_NO_REPOSITORY = "no such repository, or it is private and the token does not cover it"


class _Overtaken(TransientError):
    """The branch is no longer at the commit that was to be the parent."""


class _Resolved(NamedTuple):
    entry: Entry
    hashes: set[str]
    """All the names that the Hub gives the content."""
    address: str
    linked: bool
    """Whether the address names the content. Otherwise it names a branch, which may move on."""


class HubBackend(ObjectStore):
    def __init__(self, protocol: str, options: dict[str, Any], connections: int) -> None:
        super().__init__(protocol, options, connections)
        self._copies = Copies()
        self._resolved: cachetools.LRUCache[str, _Resolved] = cachetools.LRUCache(4096)  # Under _lock.

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.Lock()

    def connect(self) -> AbstractFileSystem:
        hub = require("huggingface_hub", "hf://", extra="hf")
        fs = hub.HfFileSystem(**self.options, skip_instance_cache=True)
        fs.web = Web({}, self.connections, proxied=True)
        return fs

    @property
    def api(self) -> Any:
        return self.fs._api

    def origin(self, url: str) -> str:
        return redact(self.fs.endpoint)

    def errors(self, url: str) -> AbstractContextManager[None]:
        return translating(lambda error: _translated(error, url))

    def place(self, url: str) -> Any:
        """The URL's `type`, `id`, `revision` and `path_in_repo`."""
        parse = require("huggingface_hub.utils", "hf://", extra="hf").parse_hf_uri
        form = "it should be hf://[datasets/]OWNER/NAME[@REVISION]/PATH"
        with translating(lambda _: failure(errno.EINVAL, url, form)):
            return parse(url.rstrip("/"))

    def split(self, url: str) -> tuple[str, str]:
        place = self.place(url)
        return place.id, place.path_in_repo and place.path_in_repo + "/" * url.endswith("/")

    def address_of(self, url: str) -> str:
        place = self.place(url)
        return "/".join(
            ["hf", self.origin(url), place.type, quote(place.revision or "main", safe=""), *self.split(url)]
        )

    def _resolve(self, url: str, revision: str | None = None) -> _Resolved:
        place = self.place(url)
        kind = "" if place.type == "model" else f"{place.type}s/"
        at = "" if place.is_bucket else quote(revision or place.revision or "main", safe="") + "/"
        address = f"{self.fs.endpoint}/{kind}{place.id}/resolve/{at}{quote(place.path_in_repo)}"
        for _ in range(_MOST_RENAMES):
            headers = self.api._build_hf_headers()
            with self.fs.web.request("HEAD", address, url, headers, allow_redirects=False) as reply:
                if reply.headers.get("X-Error-Code") == "RepoNotFound":
                    raise failure(errno.ENOENT, url, _NO_REPOSITORY)
                if reply.status != 200 and reply.status not in REDIRECTS:
                    raise status_failure(reply.status, url, reply.headers.get("X-Error-Message", ""))
            address = urljoin(address, reply.headers.get("Location", "")) if reply.status != 200 else address
            if reply.status == 200 or "X-Linked-Size" in reply.headers or not self._is_hub(address):
                break
        hashes = _hashes(reply, bucket=place.is_bucket)
        size = reply.headers.get("X-Linked-Size", reply.length if reply.status == 200 else None)
        if not hashes or size is None:
            raise failure(errno.EIO, url, "the Hub did not state the file's hash and size")
        resolved = _Resolved(Entry(url, int(size), hashes[0]), set(hashes), address, reply.status != 200)
        with self._lock:
            self._resolved[url] = resolved
        return resolved

    def _is_hub(self, address: str) -> bool:
        return address.startswith(f"{self.fs.endpoint}/")

    def head(self, url: str) -> Entry:
        return self._resolve(url).entry

    def scan(self, folder: str, start: str, *, recursive: bool, first_only: bool = False) -> Iterator[Entry]:
        place, key = self.place(folder), self.split(folder)[1]
        root, api = folder[: len(folder) - len(key)], self.api
        with self.errors(folder), suppress(require("huggingface_hub.errors", "hf://").EntryNotFoundError):
            if place.is_bucket:
                rows = api.list_bucket_tree(place.id, key, recursive=recursive)
            else:
                rows = api.list_repo_tree(
                    path_in_repo=place.path_in_repo, recursive=recursive, **_repo(place)
                )
            for row in rows:
                if row.path.startswith(key + start):
                    yield _entry(root + row.path, row)

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        if copy := self._copies.find(entry):
            return pieces.append(self._copies.serve(entry, copy, offset, size_bytes))
        with self._lock:
            known = self._resolved.get(entry.url)
        if known and entry.signature in known.hashes:
            with suppress(PermissionError, FileNotFoundError):  # The link has expired.
                return self._read(known, entry, offset, size_bytes, pieces)
        try:
            known = self._resolve(entry.url)
        except FileNotFoundError:
            raise changed(entry) from None
        if entry.signature not in known.hashes:
            raise changed(entry, known.entry.signature)
        self._read(known, entry, offset, size_bytes, pieces)

    def _read(self, known: _Resolved, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        headers = byte_range(offset, size_bytes)
        if self._is_hub(known.address):  # The token goes nowhere else.
            headers |= self.api._build_hf_headers()
        web: Web = self.fs.web
        with web.fetch(known.address, entry.url, headers) as reply:
            if reply.status == 416:
                raise changed(entry)
            reply.check(200, 206)
            if not known.linked and not known.hashes & set(_hashes(reply)):
                raise changed(entry)
            if reply.status == 206:
                return reply.take_range(entry, offset, size_bytes, pieces)
            copy = Copy(lambda file: reply.save(file, entry.size))
        if copy.size != entry.size:
            raise changed(entry, f"{copy.size} bytes long, not {entry.size}")
        pieces.append(self._copies.serve(entry, self._copies.keep(entry, copy), offset, size_bytes))

    def new_upload(self, url: str, exclusive: bool, replacing: Entry | None) -> Upload:
        if self.place(url).is_bucket and (exclusive or replacing):
            raise failure(errno.ENOTSUP, url, "a bucket on the Hub cannot append or create exclusively")
        return _HubUpload(self, url, exclusive, replacing)

    def commit(self, url: str, operations: list[Any], verb: str, parent: str | None = None) -> None:
        place = self.place(url)
        more = f" and {len(operations) - 1} more" if len(operations) > 1 else ""
        message = f"{verb} {place.path_in_repo}{more}"
        with self.errors(url):
            self.api.create_commit(
                operations=operations, commit_message=message, parent_commit=parent, **_repo(place)
            )

    def remove(self, url: str) -> None:
        self._remove([url])

    def _remove(self, urls: Sequence[str]) -> None:
        from huggingface_hub import CommitOperationDelete

        place, paths = self.place(urls[0]), [self.place(url).path_in_repo for url in urls]
        if place.is_bucket:
            with self.errors(urls[0]):
                self.api.batch_bucket_files(place.id, delete=paths)
        else:
            self.commit(urls[0], [CommitOperationDelete(path, is_folder=False) for path in paths], "Delete")

    def remove_many(self, urls: Sequence[str]) -> None:
        """In one commit for each branch."""
        groups: dict[object, list[str]] = {}
        for url in urls:
            groups.setdefault(replace(self.place(url), path_in_repo=""), []).append(url)
        for group in groups.values():
            try:
                self._remove(group)
            except FileNotFoundError:  # One missing file fails the whole commit.
                if present := [url for url in group if self.current(url)]:
                    self._remove(present)

    def current(self, url: str, revision: str | None = None) -> _Resolved | None:
        try:
            return self._resolve(url, revision)
        except FileNotFoundError:
            return None

    def remove_marker(self, marker: str) -> None:
        """A folder goes with its last file."""

    def makedirs(self, url: str) -> None:
        """A folder comes with its first file."""
        if self.split(url)[1] and self.current(url.rstrip("/")):
            raise os_error(errno.EEXIST, url)


class _HubUpload(Upload):
    """One commit. The Hub wants a file's hash before its bytes, so they are collected on the local disk."""

    def __init__(self, backend: HubBackend, url: str, exclusive: bool, replacing: Entry | None) -> None:
        super().__init__(url, exclusive)
        self._backend = backend
        self._replacing = replacing
        self._spool: IO[bytes] | None = None
        self._maybe_published = False  # A commit was sent, and no answer came.

    def start(self) -> None:
        self.abort()
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def send(self, index: int, data: memoryview) -> None:
        assert self._spool is not None
        self._spool.write(data)

    def commit(self) -> None:
        from huggingface_hub import CommitOperationAdd

        assert self._spool is not None
        backend, place = self._backend, self._backend.place(self.url)
        self._spool.seek(0)
        # Given anything but a path, huggingface_hub holds the file in memory.
        path = f"/proc/self/fd/{self._spool.fileno()}"
        content = path if os.path.exists(path) else self._spool.read()
        with backend.errors(self.url):
            if place.is_bucket:
                backend.api.batch_bucket_files(place.id, add=[(content, place.path_in_repo)])
            else:
                self._commit(place, CommitOperationAdd(place.path_in_repo, content))
        self.abort()

    def _commit(self, place: Any, operation: Any) -> None:
        """A condition is checked at one commit, which is then named as the parent."""
        backend, parent = self._backend, None
        if self.exclusive or self._replacing:
            parent = backend.api.repo_info(**_repo(place)).sha
            found = backend.current(self.url, parent)
            if found and self._maybe_published and found.hashes & self._own_hashes():
                return
            old = self._replacing
            if not (found and old.signature in found.hashes) if old else found:
                if self._maybe_published:  # Another commit may have built on this one.
                    raise ConnectionError(
                        f"{redact(self.url)}: no reply came, and the file has changed since"
                    )
                raise changed(old) if old else os_error(errno.EEXIST, self.url)
        try:
            backend.commit(self.url, [operation], "Upload", parent)
        except TransientError as error:
            self._maybe_published |= not isinstance(error, _Overtaken)
            raise

    def _own_hashes(self) -> set[str]:
        """As Git and as LFS would name the file."""
        assert self._spool is not None
        hashes = hashlib.sha1(b"blob %d\0" % self._spool.seek(0, os.SEEK_END)), hashlib.sha256()
        self._spool.seek(0)
        while data := self._spool.read(1 << 20):
            for total in hashes:
                total.update(data)
        return {total.hexdigest() for total in hashes}

    def abort(self) -> None:
        if self._spool is not None:
            self._spool.close()


def _repo(place: Any) -> dict[str, Any]:
    return {"repo_id": place.id, "repo_type": place.type, "revision": place.revision}


def _hashes(reply: Reply, *, bucket: bool = False) -> list[str]:
    """First the one by which a listing knows the file."""
    names = ["X-Xet-Hash", "X-Linked-Etag"] if bucket else ["X-Linked-Etag", "X-Xet-Hash"]
    found = [reply.headers.get(name) for name in names + ["ETag"] * (reply.status not in REDIRECTS)]
    return [value.removeprefix("W/").strip('"') for value in found if value]


def _entry(url: str, row: Any) -> Entry:
    if not hasattr(row, "size"):
        return Entry(url.removesuffix("/") + "/", 0, is_dir=True)
    lfs, modified = getattr(row, "lfs", None), getattr(row, "mtime", None)
    signature = lfs.sha256 if lfs else row.xet_hash or row.blob_id
    return Entry(url, row.size, signature, modified and modified.timestamp())


def _translated(error: Exception, url: str) -> OSError | None:
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
            return failure(errno.ENOENT, url, _NO_REPOSITORY)
        if status in (409, 412):
            return _Overtaken(f"{redact(url)}: another commit came first")
        return status_failure(status, url, " ".join((error.server_message or "").split()))
    if type(error).__module__.startswith(("httpx", "httpcore")):
        return TransientError(f"{redact(url)}: the request broke off ({type(error).__name__})")
    if isinstance(error, OSError):
        return None
    return failure(errno.EIO, url, f"huggingface_hub failed: {redact(str(error))}")
