"""Pages of an S3 listing. botocore takes ten times as long to parse one as the store takes to send it."""

from __future__ import annotations

from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from tfio.fs.backends.wire import WIRE_ERRORS
from tfio.fs.entry import Entry

_FIRST_KEYS = 100  # botocore has to make a bucket's first request, so that one is kept short.


class Page(NamedTuple):
    entries: list[Entry]
    """Folders, and the objects that mark them, have URLs that end with a slash."""
    next_token: str | None


def list_page(fs: Any, bucket: str, prefix: str, *, recursive: bool, token: str | None, most: int) -> Page:
    direct = fs.reader.direct
    delimiter = None if recursive else "/"
    if direct.knows(bucket):
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix, "max-keys": str(most)}
        query |= _given({"delimiter": delimiter, "continuation-token": token})
        try:
            with direct.request("GET", bucket, "", {}, query) as reply:
                if reply.status == 200:
                    return _parse(f"s3://{bucket}/", ElementTree.fromstring(reply.read()))
        except (*WIRE_ERRORS, ElementTree.ParseError, KeyError, ValueError):
            pass  # s3fs retries, and knows what each failure means.
    elif token is None:
        most = min(most, _FIRST_KEYS)
    request = _given({"Delimiter": delimiter, "ContinuationToken": token})
    found = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=most, **request)
    entries = [
        _file(f"s3://{bucket}/{row['Key']}", row["Size"], row.get("ETag"), row.get("LastModified"))
        for row in found.get("Contents", ())
    ]
    entries += [
        Entry(f"s3://{bucket}/{row['Prefix']}", 0, is_dir=True) for row in found.get("CommonPrefixes", ())
    ]
    return Page(entries, found["NextContinuationToken"] if found.get("IsTruncated") else None)


def _given(values: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in values.items() if value is not None}


def _file(url: str, size: int, etag: str | None, modified: datetime | None) -> Entry:
    # Whole seconds, which is all that a stat of the same object gives.
    return Entry(url, size, (etag or "").strip('"') or None, modified.timestamp() // 1 if modified else None)


def _parse(root: str, result: ElementTree.Element) -> Page:
    space = result.tag.removesuffix("ListBucketResult")
    if space == result.tag:
        raise ValueError("not a listing")

    def text(node: ElementTree.Element, name: str) -> str:
        found = node.findtext(space + name)
        if found is None:
            raise KeyError(name)
        return found

    decode = unquote_plus if result.findtext(space + "EncodingType") == "url" else str
    entries = [
        _file(
            root + decode(text(row, "Key")),
            int(text(row, "Size")),
            text(row, "ETag"),
            datetime.fromisoformat(text(row, "LastModified")),
        )
        for row in result.findall(space + "Contents")
    ]
    entries += [
        Entry(root + decode(text(row, "Prefix")), 0, is_dir=True)
        for row in result.findall(space + "CommonPrefixes")
    ]
    return Page(
        entries, text(result, "NextContinuationToken") if text(result, "IsTruncated") == "true" else None
    )
