"""S3 and its look-alikes, on s3fs."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from tfio.errors import require
from tfio.fs.backends.base import changed
from tfio.fs.backends.clients import owned
from tfio.fs.backends.objects import ObjectStore
from tfio.fs.backends.s3_listing import list_page
from tfio.fs.backends.s3_upload import COPY_PART_BYTES, LEAST_PART_BYTES, S3Upload, status_of
from tfio.fs.backends.upload import os_error
from tfio.fs.backends.wire import WIRE_ERRORS
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError, retrying
from tfio.fs.workers import PARTS
from tfio_cache import Sink

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

    from tfio.fs.backends.s3_direct import DirectS3


_KEYS_PER_DELETE = 1000
_KEEPING_HEADERS = ("ServerSideEncryption", "SSEKMSKeyId", "StorageClass")
_CONTENT_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentType", "Metadata")


class S3Backend(ObjectStore):
    direct_uploads = True
    """Off once s3fs has succeeded with an upload that the store refused to take directly."""

    def connect(self) -> AbstractFileSystem:
        s3fs = require("s3fs", "s3://", extra="s3")
        from tfio.fs.backends.s3_read import S3Reader

        config = {"max_pool_connections": self.connections, **self.options.get("config_kwargs", {})}
        options = {**self.options, "config_kwargs": config, "use_listings_cache": False}
        fs = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        with _translated("s3://"):
            fs.connect()
        fs.reader = S3Reader(fs, self.connections, self.locate)
        return owned(fs)

    @property
    def direct_s3(self) -> DirectS3:
        direct: DirectS3 = self.fs.reader.direct
        return direct

    def origin(self, url: str) -> str:
        endpoint: str = self.fs.s3.meta.endpoint_url
        return "" if endpoint.endswith(".amazonaws.com") else redact(endpoint)

    def errors(self, url: str) -> AbstractContextManager[None]:
        return _translated(url)

    def locate(self, url: str) -> tuple[str, str, str | None]:
        """The bucket, key and version. Unlike in s3fs, a key is taken as it is, slashes and all."""
        path = url.removeprefix("s3://")
        bucket, key = self.fs._find_bucket_key(path) if path.startswith("arn:") else path.partition("/")[::2]
        if self.options.get("version_aware") and "?versionId=" in key:
            key, _, version = key.partition("?versionId=")
            return bucket, key, version
        return bucket, key, None

    def split(self, url: str) -> tuple[str, str]:
        return self.locate(url)[:2]

    def call(self, method: str, url: str, **request: Any) -> Any:
        """One request about an object."""
        bucket, key, version = self.locate(url)
        if version and method in ("head_object", "delete_object"):
            request["VersionId"] = version
        with _translated(url):
            return self.fs.call_s3(method, Bucket=bucket, **({"Key": key} if key else {}), **request)

    def call_copy(self, method: str, entry: Entry, url: str, **request: Any) -> Any:
        bucket, key, version = self.locate(entry.url)
        request["CopySource"] = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}
        if entry.signature:
            request["CopySourceIfMatch"] = f'"{entry.signature}"'
        try:
            return self.call(method, url, **request)
        except OSError as error:
            if status_of(error) == 412:
                raise changed(entry) from None
            if status_of(error) == 404:
                self.stat(entry.url)  # Blames the source, if that is what is missing.
            raise

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        modified = info.get("LastModified")
        signature = info.get("ETag", "").strip('"') or None
        return Entry(url, info["ContentLength"], signature, modified and modified.timestamp())

    def head(self, url: str) -> Entry:
        bucket, key, version = self.locate(url)
        status = None
        if not version:
            with (
                suppress(*WIRE_ERRORS, TypeError, ValueError),
                self.direct_s3.request("HEAD", bucket, key, {}) as reply,
            ):
                status, found = reply.status, reply.headers
                if status == 200:
                    info = {
                        "ETag": found.get("ETag", ""),
                        "LastModified": parsedate_to_datetime(found["Last-Modified"]),
                    }
                    return self.entry(url, {**info, "ContentLength": int(found["Content-Length"])})
        if status == 404:
            raise os_error(errno.ENOENT, url)
        return self.entry(url, self.call("head_object", url))

    def scan(self, folder: str, start: str, *, recursive: bool, first_only: bool = False) -> Iterator[Entry]:
        bucket, prefix = self.split(folder)
        most, token = 1 if first_only else 1000, None
        while True:
            with _translated(folder.removesuffix("/")):
                entries, token = list_page(
                    self.fs, bucket, prefix + start, recursive=recursive, token=token, most=most
                )
            yield from entries
            if token is None:
                return

    def buckets(self) -> list[str]:
        with _translated("s3://"):
            return [row["Name"] for row in self.fs.call_s3("list_buckets")["Buckets"]]

    def make_bucket(self, url: str) -> None:
        with _translated(url):
            self.fs.mkdir(self.split(url)[0])

    def remove_bucket(self, url: str) -> None:
        self.call("delete_bucket", url)

    def new_upload(self, url: str, exclusive: bool, replacing: Entry | None) -> S3Upload:
        return S3Upload(self, url, exclusive, replacing)

    def _headers(self, entry: Entry, names: Sequence[str]) -> dict[str, Any]:
        head = retrying(lambda: self.call("head_object", entry.url))
        return {name: head[name] for name in names if name in head}

    def append(self, entry: Entry, tail: memoryview) -> bool:
        """An object that is large enough to be a part is not downloaded."""
        upload = self.new_upload(entry.url, False, entry)
        upload.headers = self._headers(entry, _CONTENT_HEADERS + _KEEPING_HEADERS)
        try:
            if entry.size >= LEAST_PART_BYTES:
                self._assemble(upload, entry, _cut(tail))
                return True
            first = memoryview(bytearray(entry.size) + tail[: upload.part_bytes])
            self.fetch(entry, 0, entry.size, Sink([first[: entry.size]]))
            if len(tail) > upload.part_bytes:
                self._assemble(upload, None, [first, *_cut(tail[upload.part_bytes :])])
            else:
                retrying(lambda: upload.put(first))
        except OSError as error:
            if error.errno == errno.ENOTSUP:  # The store has no conditional writes.
                return False
            raise
        return True

    def _assemble(self, upload: S3Upload, copied: Entry | None, parts: Sequence[memoryview]) -> None:
        try:
            retrying(upload.start)
            numbered = enumerate(parts, upload.copy_parts(copied) if copied else 0)
            list(PARTS.map(lambda part: retrying(lambda: upload.send(*part)), numbered, self.connections))
            retrying(upload.commit)
        except BaseException:
            with suppress(OSError):
                upload.abort()
            raise

    def copy(self, entry: Entry, url: str) -> bool:
        if not self.split(url)[1]:
            raise os_error(errno.EISDIR, url)
        if entry.size <= COPY_PART_BYTES:
            self.call_copy("copy_object", entry, url)
        else:
            upload = self.new_upload(url, False, None)
            upload.headers = self._headers(entry, _CONTENT_HEADERS)
            self._assemble(upload, entry, [])
        return True

    def remove(self, url: str) -> None:
        self.call("delete_object", url)

    def remove_many(self, urls: Sequence[str]) -> None:
        by_bucket: dict[str, list[dict[str, str]]] = {}
        for url in urls:
            bucket, key, version = self.locate(url)
            if not key.isprintable() or key != key.strip():  # XML would not carry it unchanged.
                self.remove(url)
            elif key:
                by_bucket.setdefault(bucket, []).append(
                    {"Key": key, **({"VersionId": version} if version else {})}
                )
        batches = [
            (bucket, rows[first : first + _KEYS_PER_DELETE])
            for bucket, rows in by_bucket.items()
            for first in range(0, len(rows), _KEYS_PER_DELETE)
        ]
        list(PARTS.map(lambda batch: self._delete(*batch), batches, 4))

    def _delete(self, bucket: str, rows: list[dict[str, str]]) -> None:
        reply = self.call("delete_objects", f"s3://{bucket}", Delete={"Objects": rows, "Quiet": True})
        for failure in reply.get("Errors", ()):
            code, label = failure.get("Code"), f"s3://{bucket}/{failure.get('Key')}"
            if code in ("InternalError", "SlowDown"):
                raise TransientError(f"{label}: the store replied {code}")
            if code != "NoSuchKey":
                raise OSError(
                    errno.EACCES if code == "AccessDenied" else errno.EIO, f"Not removed ({code})", label
                )

    def remove_tree(self, url: str) -> Iterable[str]:
        """A bucket is emptied, and stays."""
        if not self.split(url)[0]:
            raise os_error(errno.EPERM, url)
        urls = [entry.url for entry in self.scan(url.removesuffix("/") + "/", "", recursive=True)]
        yield from urls
        self.remove_many(urls)
        with suppress(OSError):  # It takes a permission that removing files does not.
            self._abort_uploads(url)

    def _abort_uploads(self, folder: str) -> None:
        """Those of writers that were killed: their parts are paid for until then."""
        bucket, key = self.split(folder)
        prefix = key and key.removesuffix("/") + "/"
        for row in self.call("list_multipart_uploads", f"s3://{bucket}", Prefix=prefix).get("Uploads", ()):
            if row["Key"].startswith(prefix):
                self.call("abort_multipart_upload", f"s3://{bucket}/{row['Key']}", UploadId=row["UploadId"])

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        with _translated(entry.url):
            self.fs.reader.read(entry, offset, size_bytes, pieces)


def _cut(data: memoryview) -> list[memoryview]:
    size = max(S3Upload.part_bytes, -(-len(data) // 4000))
    return [data[start : start + size] for start in range(0, len(data), size)]


@contextmanager
def _translated(url: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except FileNotFoundError as error:
        raise os_error(errno.ENOENT, url) from error
    except (PermissionError, exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        raise PermissionError(errno.EACCES, str(error), redact(url)) from error
    except exceptions.ParamValidationError as error:
        raise OSError(errno.EINVAL, " ".join(str(error).split()), redact(url)) from error
    except exceptions.BotoCoreError as error:
        raise ConnectionError(f"{redact(url)}: {error}") from error
    except OSError as error:
        if status_of(error) == 501:
            raise OSError(errno.ENOTSUP, f"The store lacks a feature ({error})", redact(url)) from error
        if (status_of(error) or 0) >= 500:
            raise TransientError(f"{redact(url)}: the store replied {status_of(error)}") from error
        if status_of(error):
            raise OSError(error.errno or errno.EIO, error.strerror or str(error), redact(url)) from error
        raise
