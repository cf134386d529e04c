"""Pinned ranged reads from S3: directly where that works, and through s3fs otherwise."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
from fsspec.asyn import sync

from tfio.fs.backends.base import changed
from tfio.fs.backends.s3_direct import DirectS3
from tfio.fs.backends.wire import WIRE_ERRORS, receive
from tfio.fs.entry import Entry
from tfio.fs.retry import TransientError
from tfio_cache import Sink

_VERSION_GONE = (404, 412, 416)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error that s3fs translated."""
    reply: Mapping[str, Any] = getattr(error.__cause__, "response", None) or {}
    status: int | None = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


class S3Reader:
    """Belongs to one s3fs client, and so to one process. Safe across threads."""

    def __init__(
        self, fs: Any, connections: int, split: Callable[[str], tuple[str, str, str | None]]
    ) -> None:
        """`split` gives a URL's bucket, key and version."""
        self._split = split
        self._fs = fs
        self.direct = DirectS3(fs, connections)

    def read(self, entry: Entry, offset: int, size_bytes: int, sink: Sink) -> None:
        bucket, key, version = self._split(entry.url)
        span = f"{offset}-{offset + size_bytes - 1}"
        status = None
        if self.direct.knows(bucket) and not version:
            headers = {"Range": f"bytes={span}"} | (
                {"If-Match": f'"{entry.signature}"'} if entry.signature else {}
            )
            before = sink.received_bytes
            try:
                with self.direct.request("GET", bucket, key, headers) as reply:
                    status = reply.status
                    if (
                        status == 206
                        and _mismatch(entry, span, reply.headers["ETag"], reply.headers["Content-Range"])
                        is None
                    ):
                        return receive(reply, size_bytes, sink)
            except WIRE_ERRORS as error:
                if sink.received_bytes > before:
                    raise TransientError(
                        f"{entry.label}: the reply broke off ({type(error).__name__})"
                    ) from None
                if not isinstance(error, ConnectionError | TimeoutError):
                    status = 0
            if status in _VERSION_GONE:
                raise changed(entry)
            sink.retries += 1
        sync(self._fs.loop, self._read_through_s3fs, entry, span, sink)
        if status is not None and status < 408:
            self.direct.give_up(bucket)

    async def _read_through_s3fs(self, entry: Entry, span: str, sink: Sink) -> None:
        bucket, key, version = self._split(entry.url)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={span}", **self._fs.req_kw}
        if entry.signature:
            request["IfMatch"] = f'"{entry.signature}"'
        if version:
            request["VersionId"] = version
        try:
            reply = await self._fs._call_s3("get_object", **request)
        except OSError as error:
            if status_of(error) in _VERSION_GONE:
                raise changed(entry) from None
            raise
        sink.retries += reply["ResponseMetadata"].get("RetryAttempts", 0)
        body = reply["Body"]
        try:
            whole = f"bytes 0-{reply['ContentLength'] - 1}/{reply['ContentLength']}"
            if problem := _mismatch(entry, span, reply.get("ETag"), reply.get("ContentRange", whole)):
                raise problem
            async for piece, _ in body.raw_stream.content.iter_chunks():
                sink.append(piece)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(f"{entry.label}: the reply broke off ({type(error).__name__})") from None
        finally:
            body.close()


def _signature(etag: str | None) -> str | None:
    return (etag or "").strip('"') or None


def _mismatch(entry: Entry, span: str, etag: str | None, sent: str | None) -> OSError | None:
    """Why a reply is not the range that was asked of this version, if it is not."""
    if _signature(etag) != entry.signature:
        return changed(entry, _signature(etag))
    if sent != f"bytes {span}/{entry.size}":
        return OSError(f"{entry.label}: asked for bytes {span}/{entry.size}, the store sent {sent}")
    return None
