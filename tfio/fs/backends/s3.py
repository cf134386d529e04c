"""S3 and its look-alikes, on s3fs."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tfio.errors import require
from tfio.fs.backends.base import Backend, changed
from tfio.fs.entry import Entry, redact
from tfio.fs.retry import TransientError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


class S3Backend(Backend):
    def connect(self) -> AbstractFileSystem:
        s3fs = require("s3fs", "s3://", extra="s3")
        config = {"max_pool_connections": self.connections, **self.options.get("config_kwargs", {})}
        options = {**self.options, "config_kwargs": config, "use_listings_cache": False}
        fs = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        with _translated("s3://"):
            fs.connect()
        return fs

    def origin(self, url: str) -> str:
        endpoint: str = self.fs.s3.meta.endpoint_url
        return "" if endpoint.endswith(".amazonaws.com") else redact(endpoint)

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        modified = info.get("LastModified")
        signature = info.get("ETag", "").strip('"') or None
        return Entry(
            url, info["size"] or 0, signature, modified and modified.timestamp(), info["type"] != "file"
        )

    def stat(self, url: str) -> Entry:
        with _translated(url):
            return super().stat(url)

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: list[bytes]) -> None:
        from fsspec.asyn import sync

        with _translated(entry.url):
            sync(self.fs.loop, self._read, entry, offset, size_bytes, pieces)

    async def _read(self, entry: Entry, offset: int, size_bytes: int, pieces: list[bytes]) -> None:
        import aiohttp

        bucket, key, version = self.fs.split_path(entry.url)
        span = f"{offset}-{offset + size_bytes - 1}"
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={span}", **self.fs.req_kw}
        if entry.signature:
            request["IfMatch"] = f'"{entry.signature}"'
        if version:
            request["VersionId"] = version
        try:
            reply = await self.fs._call_s3("get_object", **request)
        except OSError as error:
            if _status(error) in (404, 412, 416):
                raise changed(entry) from None
            raise
        body = reply["Body"]
        try:
            found = reply.get("ETag", "").strip('"') or None
            if found != entry.signature:
                raise changed(entry, found)
            sent = (
                reply.get("ContentRange") or f"bytes 0-{reply['ContentLength'] - 1}/{reply['ContentLength']}"
            )
            if sent != f"bytes {span}/{entry.size}":
                raise OSError(f"{entry.label}: asked for bytes {span}/{entry.size}, the store sent {sent}")
            # Taking the pieces as they arrived spares a copy.
            async for piece, _ in body.raw_stream.content.iter_chunks():
                pieces.append(piece)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(f"{entry.label}: the reply broke off ({type(error).__name__})") from None
        finally:
            body.close()


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error that s3fs translated."""
    status: int | None = (
        getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
    )
    return status


@contextmanager
def _translated(url: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", redact(url)) from None
    except (PermissionError, exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        raise PermissionError(errno.EACCES, str(error), redact(url)) from error
    except exceptions.BotoCoreError as error:
        raise ConnectionError(f"{redact(url)}: {error}") from error
    except OSError as error:
        if (_status(error) or 0) >= 500:
            raise TransientError(f"{redact(url)}: the store replied {_status(error)}") from error
        raise
