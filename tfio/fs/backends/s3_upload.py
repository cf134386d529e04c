"""S3's multipart uploads, which also serve for large copies and for appending."""

from __future__ import annotations

import errno
import hashlib
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from isal.isal_zlib import crc32

from tfio.fs.backends.base import changed
from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.backends.wire import WIRE_ERRORS
from tfio.fs.entry import Entry
from tfio.fs.retry import TransientError, retrying
from tfio.fs.workers import PARTS

if TYPE_CHECKING:
    from tfio.fs.backends.s3 import S3Backend

LEAST_PART_BYTES = 5 << 20
COPY_PART_BYTES = 512 << 20
_SLICE_BYTES = 512 << 10
_TOKEN = "tfio-write"


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error that was translated, perhaps more than once."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(getattr(cause, "response", None), dict):
        cause = cause.__cause__
    status: int | None = getattr(cause, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


class S3Upload(Upload):
    """With `replacing`, it is published only over that version."""

    parallel = True

    def __init__(self, backend: S3Backend, url: str, exclusive: bool, replacing: Entry | None = None) -> None:
        super().__init__(url, exclusive)
        self._backend = backend
        self._replacing = replacing
        self._id: str | None = None
        self._etags: dict[int, str] = {}
        self._condition = {"IfNoneMatch": "*"} if exclusive else {}
        if replacing is not None:
            self._condition = {"IfMatch": f'"{replacing.signature}"'}
        self.headers: dict[str, Any] = {}
        """Such as the content type."""

    def _call(self, method: str, **request: Any) -> Any:
        return self._backend.call(method, self.url, **request)

    def _marked(self) -> dict[str, Any]:
        headers = {**self._backend.fs.s3_additional_kwargs, **self.headers}
        metadata = {name.lower(): value for name, value in headers.get("Metadata", {}).items()}
        marks = self.marks(metadata.get(_TOKEN, "") if self._replacing else "")
        return {**self.headers, "Metadata": {**metadata, _TOKEN: marks}}

    def put(self, data: memoryview) -> None:
        headers = self._marked() if self._condition else self.headers

        def through_s3fs() -> Any:
            return self._call("put_object", Body=bytes(data), **headers, **self._condition)

        if self.headers or self._replacing or self._backend.fs.s3_additional_kwargs:
            return self._publish(through_s3fs)
        exclusive = {"If-None-Match": "*", f"x-amz-meta-{_TOKEN}": self.token} if self.exclusive else {}
        self._publish(lambda: self._put(data, exclusive, {}, through_s3fs))

    def start(self) -> None:
        self._id = self._call("create_multipart_upload", **self._marked())["UploadId"]

    def send(self, index: int, data: memoryview) -> None:
        def through_s3fs() -> Any:
            return self._call("upload_part", UploadId=self._id, PartNumber=index + 1, Body=bytes(data))

        query = {"partNumber": str(index + 1), "uploadId": str(self._id)}
        self._etags[index] = self._put(data, {}, query, through_s3fs)

    def _put(
        self,
        data: memoryview,
        headers: dict[str, str],
        query: dict[str, str],
        through_s3fs: Callable[[], Any],
    ) -> str:
        """Sends the buffer itself from this thread; s3fs would copy and hash it on its one event loop."""
        backend, status = self._backend, None
        bucket, key = backend.split(self.url)
        if backend.direct_uploads and backend.direct_s3.knows(bucket):
            headers = {**headers, "Content-Length": str(len(data)), **self._checksum(data)}
            # In slices, since a socket's time limit applies to each call.
            body: Any = (data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))
            with (
                suppress(*WIRE_ERRORS),
                backend.direct_s3.request("PUT", bucket, key, headers, query, body) as reply,
            ):
                status = reply.status
                if status == 200 and reply.headers["ETag"]:
                    return reply.headers["ETag"]
        etag: str = through_s3fs().get("ETag", "")
        if status is not None and (status < 408 or status in (411, 501)):
            backend.direct_uploads = False
        return etag

    def _checksum(self, data: memoryview) -> dict[str, str]:
        """Users turn botocore's checksums off for stores that know only MD5."""
        config = self._backend.fs.s3.meta.config
        if getattr(config, "request_checksum_calculation", None) == "when_supported":
            return {"x-amz-checksum-crc32": b64encode(crc32(data).to_bytes(4, "big")).decode()}
        return {"Content-MD5": b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}

    def copy_parts(self, entry: Entry) -> int:
        """Makes a file in the store the first parts, without downloading it. Says how many they are."""
        count = min(-(-entry.size // COPY_PART_BYTES), 5000)

        def copy(index: int) -> None:
            span = f"bytes={entry.size * index // count}-{entry.size * (index + 1) // count - 1}"
            request = {"UploadId": self._id, "PartNumber": index + 1, "CopySourceRange": span}
            reply = retrying(lambda: self._backend.call_copy("upload_part_copy", entry, self.url, **request))
            self._etags[index] = reply["CopyPartResult"]["ETag"]

        return len(list(PARTS.map(copy, range(count), self._backend.connections)))

    def commit(self) -> None:
        parts = [{"PartNumber": index + 1, "ETag": etag} for index, etag in sorted(self._etags.items())]
        request = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}, **self._condition}
        self._publish(lambda: self._call("complete_multipart_upload", **request))

    def _publish(self, request: Callable[[], object]) -> None:
        try:
            request()
        except OSError as error:
            status = status_of(error)
            if status == 409:  # Another conditional write to this key is under way.
                raise TransientError(str(error)) from error
            if status not in (404, 412):
                raise
            if self._is_published():
                return
            if self._replacing is not None:
                raise changed(self._replacing) from None
            if status == 412:
                raise os_error(errno.EEXIST, self.url) from None
            raise

    def _is_published(self) -> bool:
        """A retry is refused if the first try worked."""
        with suppress(FileNotFoundError, PermissionError):
            metadata = self._call("head_object").get("Metadata", {})
            return any(self.is_among(value) for name, value in metadata.items() if name.lower() == _TOKEN)
        return False

    def abort(self) -> None:
        if self._id is not None:
            with suppress(FileNotFoundError):
                self._call("abort_multipart_upload", UploadId=self._id)
