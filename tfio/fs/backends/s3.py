"""S3 and its look-alikes, on s3fs."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from tfio.errors import require
from tfio.fs.backends.base import Backend, changed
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
_KEPT_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentType", "Metadata")


class S3Backend(Backend):
    flat = True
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
        fs.reader = S3Reader(fs, self.connections, self.split)
        return fs

    @property
    def direct_s3(self) -> DirectS3:
        direct: DirectS3 = self.fs.reader.direct
        return direct

    def origin(self, url: str) -> str:
        endpoint: str = self.fs.s3.meta.endpoint_url
        return "" if endpoint.endswith(".amazonaws.com") else redact(endpoint)

    def errors(self, url: str) -> AbstractContextManager[None]:
        return _translated(url)

    def split(self, url: str) -> tuple[str, str, str | None]:
        """The bucket, key and version. Unlike in s3fs, a key is taken as it is, slashes and all."""
        path = url.removeprefix("s3://")
        bucket, key = self.fs._find_bucket_key(path) if path.startswith("arn:") else path.partition("/")[::2]
        if self.options.get("version_aware") and "?versionId=" in key:
            key, _, version = key.partition("?versionId=")
            return bucket, key, version
        return bucket, key, None

    def call(self, method: str, url: str, **request: Any) -> Any:
        """One request about an object."""
        bucket, key, version = self.split(url)
        if version and method in ("head_object", "delete_object"):
            request["VersionId"] = version
        with _translated(url):
            return self.fs.call_s3(method, Bucket=bucket, **({"Key": key} if key else {}), **request)

    def call_copy(self, method: str, entry: Entry, url: str, **request: Any) -> Any:
        bucket, key, version = self.split(entry.url)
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

    def stat(self, url: str) -> Entry:
        bucket, key, _ = self.split(url)
        refusal: OSError = os_error(errno.ENOENT, url)
        if key and not key.endswith("/"):
            try:
                return self._head(url)
            except FileNotFoundError:
                pass
            except PermissionError as error:  # A policy may allow only the keys below this one.
                refusal = error
        if bucket and not next(self._pages(url, most=1), None) and key:
            raise refusal
        return Entry(url.rstrip("/") if bucket else url, 0, is_dir=True)

    def _head(self, url: str) -> Entry:
        bucket, key, version = self.split(url)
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

    def _pages(
        self, folder: str, start: str = "", *, recursive: bool = True, most: int = 1000
    ) -> Iterator[list[Entry]]:
        bucket, key, _ = self.split(folder)
        prefix, token = (key and key.removesuffix("/") + "/") + start, None
        while True:
            with _translated(folder):
                entries, token = list_page(
                    self.fs, bucket, prefix, recursive=recursive, token=token, most=most
                )
            if entries:
                yield entries
            if token is None:
                return

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        found = self.starting_with(url, "", recursive=recursive)
        if not found and not self.stat(url).is_dir:
            raise os_error(errno.ENOTDIR, url)
        return found

    def starting_with(self, folder: str, start: str, *, recursive: bool) -> list[Entry]:
        if not self.split(folder)[0]:
            with _translated(folder):
                buckets = [f"s3://{row['Name']}" for row in self.fs.call_s3("list_buckets")["Buckets"]]
            if recursive:
                return [entry for url in buckets for entry in self.listing(url, recursive=True)]
            return [Entry(url, 0, is_dir=True) for url in buckets]
        own = folder.removesuffix("/") + "/"
        return [
            Entry(entry.url[:-1], 0, is_dir=True) if entry.url.endswith("/") else entry
            for page in self._pages(folder, start, recursive=recursive)
            for entry in page
            if not (entry.url.endswith("/") and (recursive or entry.url in (own, own + "/")))
        ]

    def upload(self, url: str, *, exclusive: bool) -> S3Upload:
        if not self.split(url)[1]:
            raise os_error(errno.EISDIR, url)
        return S3Upload(self, url, exclusive)

    def _successor(self, entry: Entry, upload: S3Upload) -> S3Upload:
        head = retrying(lambda: self.call("head_object", entry.url))
        upload.headers = {name: head[name] for name in _KEPT_HEADERS if name in head}
        return upload

    def append(self, entry: Entry, tail: memoryview) -> bool:
        upload = self._successor(entry, S3Upload(self, entry.url, False, replacing=entry))
        if entry.size >= LEAST_PART_BYTES:
            self._assemble(upload, entry, _cut(tail))
            return True
        tail, rest = tail[: upload.part_bytes], tail[upload.part_bytes :]
        first = memoryview(bytearray(entry.size) + tail)
        self.fetch(entry, 0, entry.size, Sink([first[: entry.size]]))
        if rest:
            self._assemble(upload, None, [first, *_cut(rest)])
        else:
            retrying(lambda: upload.put(first))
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
        upload = self.upload(url, exclusive=False)
        if entry.size <= COPY_PART_BYTES:
            self.call_copy("copy_object", entry, url)
        else:
            self._assemble(self._successor(entry, upload), entry, [])
        return True

    def remove(self, url: str) -> None:
        self.call("delete_object", url)

    def remove_many(self, urls: Sequence[str]) -> None:
        by_bucket: dict[str, list[dict[str, str]]] = {}
        for url in urls:
            bucket, key, version = self.split(url)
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

    def remove_tree(self, url: str) -> list[str]:
        """A bucket is emptied, and stays."""
        if not self.split(url)[0]:
            raise os_error(errno.EPERM, url)
        urls = [entry.url for page in self._pages(url) for entry in page]
        self.remove_many(urls)
        with suppress(OSError):  # It takes a permission that removing files does not.
            self._abort_uploads(url)
        return urls

    def _abort_uploads(self, folder: str) -> None:
        """Those of writers that were killed: their parts are paid for until then."""
        bucket, key, _ = self.split(folder)
        prefix = key and key.removesuffix("/") + "/"
        for row in self.call("list_multipart_uploads", f"s3://{bucket}", Prefix=prefix).get("Uploads", ()):
            if row["Key"].startswith(prefix):
                self.call("abort_multipart_upload", f"s3://{bucket}/{row['Key']}", UploadId=row["UploadId"])

    def remove_folder(self, url: str) -> None:
        marker = url.removesuffix("/") + "/"
        if any(entry.url != marker for entry in next(self._pages(url, most=2), ())):
            raise os_error(errno.ENOTEMPTY, url)
        self.call("delete_object" if self.split(url)[1] else "delete_bucket", marker)

    def makedirs(self, url: str) -> None:
        """Marks a folder with an empty object. Makes a bucket only if that is what the URL names."""
        try:
            if not self.stat(url.rstrip("/")).is_dir:
                raise os_error(errno.EEXIST, url)
        except FileNotFoundError:
            if self.split(url)[1]:
                self.call("put_object", url.removesuffix("/") + "/", Body=b"")
            else:
                with _translated(url):
                    self.fs.mkdir(self.split(url)[0])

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
        if (status_of(error) or 0) >= 500:
            raise TransientError(f"{redact(url)}: the store replied {status_of(error)}") from error
        if status_of(error):
            raise OSError(error.errno or errno.EIO, error.strerror or str(error), redact(url)) from error
        raise
