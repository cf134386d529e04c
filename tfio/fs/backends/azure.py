"""Azure Blob Storage. adlfs finds the account and the credentials; the requests are its SDK client's.

adlfs's own calls take no conditions, publish a file that was not finished, and cut names at a "#".
"""

from __future__ import annotations

import base64
import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from fsspec.asyn import sync

from tfio.errors import ConfigError, require
from tfio.fs.backends.base import changed
from tfio.fs.backends.clients import failure, owned, status_failure, translating
from tfio.fs.backends.objects import ObjectStore
from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.backends.web import network_failure
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError
from tfio_cache import Sink

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

_TOKEN = "tfio_write"
_ONCE = {"retry_total": 0}  # The SDK's own retries start with a pause of 15 s.


class _Refused(OSError):
    """A request's condition did not hold."""


class AzureBackend(ObjectStore):
    def connect(self) -> AbstractFileSystem:
        adlfs = require("adlfs", "az://", extra="azure")
        # adlfs's message quotes the SDK's, which may quote the connection string.
        unusable = ConfigError(
            "az://: no usable account; set AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING,"
            " or the storage option account_name or connection_string"
        )
        with translating(lambda error: unusable if isinstance(error, ValueError) else None):
            options = {**self.options, "use_listings_cache": False}
            fs = owned(adlfs.AzureBlobFileSystem(**options, skip_instance_cache=True))
        wanted, found = options.get("account_name"), fs.service_client.account_name
        if fs.connection_string and wanted not in (None, found):
            raise ConfigError(
                f"az://: the account {wanted} is named, but the connection string is for {found}"
            )
        return fs

    def split(self, url: str) -> tuple[str, str]:
        container, key = super().split(url)
        return container.partition("@")[0], key

    def origin(self, url: str) -> str:
        return redact(self.fs.service_client.url)

    def errors(self, url: str) -> AbstractContextManager[None]:
        return translating(lambda error: _translated(error, url))

    def call(self, url: str, request: Callable[[Any], Awaitable[T]], *, container: bool = False) -> T:
        """Runs a request on the client of a blob, or of its container."""
        name, key = self.split(url)
        service = self.fs.service_client

        async def run() -> T:
            return await request(
                service.get_container_client(name) if container else service.get_blob_client(name, key)
            )

        with self.errors(url):
            result: T = sync(self.fs.loop, run)
        return result

    def head(self, url: str) -> Entry:
        return _entry(url, self.call(url, lambda blob: blob.get_blob_properties(**_ONCE)))

    def scan(self, folder: str, start: str, *, recursive: bool, first_only: bool = False) -> Iterator[Entry]:
        key = self.split(folder)[1]
        root = folder[: len(folder) - len(key)]

        async def rows(container: Any) -> list[Any]:
            how = {"name_starts_with": key + start or None, "include": ["metadata"], **_ONCE}
            how["results_per_page"] = 1 if first_only else None
            return await _gathered(
                (container.list_blobs if recursive else container.walk_blobs)(**how), first_only
            )

        for row in self.call(folder, rows, container=True):
            entry = _entry(root + row.name, row)
            yield Entry(entry.url.removesuffix("/") + "/", 0, is_dir=True) if entry.is_dir else entry

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        async def download(blob: Any) -> None:
            # Beyond this, the SDK would make more requests than the one whose ETag is seen here.
            step = blob._config.max_single_get_size
            for start in range(offset, offset + size_bytes, step):
                length = min(step, offset + size_bytes - start)
                reply = await blob.download_blob(start, length, decompress=False, **_matching(entry), **_ONCE)
                if (found := reply.properties.etag.strip('"')) != entry.signature:
                    raise changed(entry, found)
                data = await reply.readall()
                if len(data) != length:
                    raise TransientError(
                        f"{entry.label}: asked for {length} bytes at {start}, got {len(data)}"
                    )
                pieces.append(data)

        try:
            self.call(entry.url, download)
        except (_Refused, FileNotFoundError):
            raise changed(entry) from None

    def new_upload(self, url: str, exclusive: bool, replacing: Entry | None) -> Upload:
        return _AzureUpload(self, url, exclusive, replacing)

    def remove(self, url: str) -> None:
        self.call(url, lambda blob: blob.delete_blob(**_ONCE))

    def remove_marker(self, marker: str) -> None:
        """With a hierarchical namespace, a folder is a flagged blob whose name has no slash at the end."""
        super().remove_marker(marker)
        with suppress(FileNotFoundError):
            if self.head(marker[:-1]).is_dir:
                self.remove(marker[:-1])

    def buckets(self) -> list[str]:
        with self.errors("az://"):
            rows = sync(self.fs.loop, _gathered, self.fs.service_client.list_containers(**_ONCE), False)
        return [row.name for row in rows]

    def make_bucket(self, url: str) -> None:
        self.call(url, lambda container: container.create_container(**_ONCE), container=True)

    def remove_bucket(self, url: str) -> None:
        self.call(url, lambda container: container.delete_container(**_ONCE), container=True)


class _AzureUpload(Upload):
    """Blocks that are never committed are invisible, and Azure removes them after a week."""

    parallel = True

    def __init__(self, backend: AzureBackend, url: str, exclusive: bool, replacing: Entry | None) -> None:
        super().__init__(url, exclusive)
        self._backend = backend
        self._replacing = replacing
        self._sent: set[int] = set()

    def _block(self, index: int) -> str:
        """Unique to this upload, and as long as adlfs's: one blob's blocks must have IDs of one length."""
        return base64.b16encode(bytes.fromhex(self.token)[:13] + index.to_bytes(3)).decode()

    def put(self, data: memoryview) -> None:
        self._publish(lambda blob, how: blob.upload_blob(bytes(data), overwrite=True, **how))

    def send(self, index: int, data: memoryview) -> None:
        self._backend.call(self.url, lambda blob: blob.stage_block(self._block(index), bytes(data), **_ONCE))
        self._sent.add(index)

    def commit(self) -> None:
        blocks = [self._block(index) for index in sorted(self._sent)]
        self._publish(lambda blob, how: blob.commit_block_list(blocks, **how))

    def _publish(self, request: Callable[[Any, dict[str, Any]], Awaitable[object]]) -> None:
        from azure.core import MatchConditions

        how: dict[str, Any] = dict(_ONCE)
        if self._replacing or self.exclusive:
            how |= (
                _matching(self._replacing)
                if self._replacing
                else {"match_condition": MatchConditions.IfMissing}
            )
            how["metadata"] = {_TOKEN: self.marks(self._stored_marks() if self._replacing else "")}
        try:
            self._backend.call(self.url, lambda blob: request(blob, how))
        except _Refused:
            if not self.is_among(self._stored_marks()):  # A retry is refused if the first try worked.
                refusal = changed(self._replacing) if self._replacing else os_error(errno.EEXIST, self.url)
                raise refusal from None

    def _stored_marks(self) -> str:
        with suppress(FileNotFoundError, PermissionError):
            found = self._backend.call(self.url, lambda blob: blob.get_blob_properties(**_ONCE))
            return str(found.metadata.get(_TOKEN, ""))
        return ""

    def abort(self) -> None:
        """The API has no way to remove uncommitted blocks that spares the blob."""


async def _gathered(rows: AsyncIterator[Any], first_only: bool) -> list[Any]:
    found = []
    async for row in rows:
        found.append(row)
        if first_only:
            break
    return found


def _matching(entry: Entry) -> dict[str, Any]:
    from azure.core import MatchConditions

    return {"etag": f'"{entry.signature}"', "match_condition": MatchConditions.IfNotModified}


def _entry(url: str, row: Any) -> Entry:
    flags = {name.lower(): value for name, value in (row.get("metadata") or {}).items()}
    if row.get("etag") is None or "true" in (flags.get("hdi_isfolder"), flags.get("is_directory")):
        return Entry(url, 0, is_dir=True)
    return Entry(url, row.size, row.etag.strip('"'), row.last_modified.timestamp())


def _translated(error: Exception, url: str) -> OSError | None:
    from azure.core import exceptions

    if not isinstance(error, exceptions.AzureError):
        return network_failure(error, url)
    status, code = getattr(error, "status_code", None), getattr(error, "error_code", None)
    code = getattr(code, "value", code)
    if status in (412, 416) or code == "BlobAlreadyExists":
        return _Refused(errno.EIO, f"the server replied {status} ({code})", redact(url))
    if status and status >= 400:
        return status_failure(status, url, code or "")
    if isinstance(error, exceptions.ClientAuthenticationError):
        return failure(errno.EACCES, url, "no Azure credentials were found, or they were refused")
    cause = error.inner_exception
    known = network_failure(cause, url) if isinstance(cause, Exception) else None
    return known or TransientError(f"{redact(url)}: the request broke off ({type(error).__name__})")
