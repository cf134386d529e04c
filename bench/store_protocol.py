"""The part of HTTP and S3 that the loopback store speaks."""

from __future__ import annotations

import json
import os
import re
import socket
import socketserver
import ssl
import struct
import time
import uuid
from dataclasses import dataclass
from email.utils import formatdate
from itertools import islice
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, quote, unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

if TYPE_CHECKING:
    from bench.store import Store, Stored

_SLICE_BYTES = 1 << 20
_CODES = {
    403: "AccessDenied",
    404: "NoSuchKey",
    412: "PreconditionFailed",
    416: "InvalidRange",
    503: "SlowDown",
}


@dataclass
class Request:
    method: str
    """An HTTP method, or LIST for a GET of a bucket."""
    bucket: str
    key: str
    query: dict[str, str]
    headers: dict[str, str]
    """Names are in lower case."""

    @property
    def metadata(self) -> dict[str, str]:
        return {name: value for name, value in self.headers.items() if name.startswith("x-amz-meta-")}


def _tags(**fields: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def _texts(body: bytes, tag: str) -> list[str]:
    return [node.text or "" for node in ElementTree.fromstring(body).findall(f".//{{*}}{tag}")]


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    store: Store

    def handle(self) -> None:
        self.store = self.server.store
        while line := self.rfile.readline():
            self.began = time.monotonic()
            method, target, _ = line.decode().split(" ")
            headers = {}
            while header := self.rfile.readline().decode().strip():
                name, _, value = header.partition(":")
                headers[name.lower()] = value.strip()
            path, _, query = re.sub(r"^https?://[^/]+", "", target).partition("?")
            bucket, _, key = unquote(path[1:]).partition("/")
            method = "LIST" if method == "GET" and not key else method
            self.now = Request(method, bucket, key, dict(parse_qsl(query, keep_blank_values=True)), headers)
            self.serve()

    def serve(self) -> None:
        store, request = self.store, self.now
        if request.bucket == "-":  # The counts, for clients in other processes.
            return self.reply(200, json.dumps(store.counts), wait=False)
        self.counts = store.counts  # Whoever replaces the counter does not see replies that began before.
        self.count("requests")
        self.count(request.method)
        if store.log is not None:
            store.log.append(request)
        if request.headers.get("expect") == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = int(request.headers.get("content-length", 0))
        upload = self.receive(length) if request.method == "PUT" else None
        body = b"" if upload else self.rfile.read(length)
        try:
            self.trouble = store.fault(request) if store.fault else None
            if self.trouble == "reset":
                self.hang_up()
            elif isinstance(self.trouble, int):
                self.fail(self.trouble)
            elif upload:
                self.put(upload)
            elif request.method == "POST":
                self.post(body)
            else:
                {"GET": self.get, "HEAD": self.get, "LIST": self.list, "DELETE": self.delete}[
                    request.method
                ]()
        finally:
            store.let_go(upload)

    def count(self, name: str, amount: int = 1) -> None:
        with self.store.lock:
            self.counts[name] += amount

    def pace(self, moved_bytes: int) -> None:
        store = self.store
        due = self.began + store.latency_seconds + moved_bytes / (store.bytes_per_second or float("inf"))
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)

    def reply(
        self, status: int, body: str = "", headers: dict[str, object] | None = None, wait: bool = True
    ) -> None:
        data = b"" if self.now.method == "HEAD" else body.encode()
        fields = "".join(f"{k}: {v}\r\n" for k, v in {"Content-Length": len(data), **(headers or {})}.items())
        if wait:
            self.pace(int(self.now.headers.get("content-length", 0)))
        self.wfile.write(f"HTTP/1.1 {status} -\r\n{fields}\r\n".encode() + data)

    def fail(self, status: int, code: str | None = None) -> None:
        code = code or _CODES.get(status, "InternalError")
        self.reply(status, f"<Error>{_tags(Code=code, Message=code)}</Error>")

    def hang_up(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError

    def receive(self, length: int) -> Stored:
        buffer = memoryview(bytearray(min(length, _SLICE_BYTES)))
        done = 0
        with self.store.new_file() as file:
            while done < length and (found := self.rfile.readinto(buffer[: length - done])):
                done += file.write(buffer[:found])
        self.count("bytes_received", done)
        upload = self.store.hold([(file.name, done)])
        if done < length:
            self.store.let_go(upload)
            raise ConnectionResetError
        return upload

    def get(self) -> None:
        store, request = self.store, self.now
        if not request.key:
            return self.reply(200) if request.bucket in store.buckets else self.fail(404, "NoSuchBucket")
        with store.lock:
            stored = store.objects.get((request.bucket, request.key))
            held = stored and store.hold(stored.parts)
        try:
            if stored is None:
                self.fail(404)
            elif request.headers.get("if-match", stored.etag) != stored.etag:
                self.fail(412)
            else:
                self.send_object(stored)
        finally:
            store.let_go(held)

    def send_object(self, stored: Stored) -> None:
        start, end = 0, stored.size
        headers: dict[str, object] = {
            **stored.metadata,
            "ETag": stored.etag,
            "Last-Modified": formatdate(stored.mtime, usegmt=True),
        }
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.now.headers.get("range", "")):
            start = int(asked[1]) if asked[1] else max(0, end - int(asked[2]))
            end = min(end, int(asked[2]) + 1) if asked[1] and asked[2] else end
            if start >= end:
                return self.fail(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{stored.size}"
        self.reply(
            206 if asked else 200,
            headers={**headers, "Accept-Ranges": "bytes", "Content-Length": end - start},
        )
        if self.now.method == "GET":
            self.send_range(stored, start, (start + end) // 2 if self.trouble == "cut" else end)
            if self.trouble == "cut":
                self.connection.shutdown(socket.SHUT_RDWR)

    def send_range(self, stored: Stored, start: int, end: int) -> None:
        at, part_start = start, 0
        for name, size in stored.parts:
            if at < min(end, part_start + size):
                with open(name, "rb", buffering=0) as file:
                    while at < (stop := min(end, part_start + size)):
                        stop = min(stop, at + _SLICE_BYTES)
                        self.pace(stop - start)
                        self.count("bytes_sent", stop - at)
                        if self.trouble == "flip" and at == start:
                            data = bytearray(os.pread(file.fileno(), stop - at, at - part_start))
                            data[len(data) // 2] ^= 0xFF
                            at += self.wfile.write(data)
                        elif isinstance(self.connection, ssl.SSLSocket):
                            at += self.wfile.write(os.pread(file.fileno(), stop - at, at - part_start))
                        while at < stop:
                            at += os.sendfile(
                                self.connection.fileno(), file.fileno(), at - part_start, stop - at
                            )
            part_start += size

    def put(self, upload: Stored) -> None:
        store, request = self.store, self.now
        if not request.key:
            store.buckets.add(request.bucket)
            return self.reply(200)
        parts = upload.parts
        if copied := request.headers.get("x-amz-copy-source"):
            original = store.objects.get(tuple(unquote(copied).lstrip("/").split("/", 1)))
            if original is None:
                return self.fail(404)
            if request.headers.get("x-amz-copy-source-if-match", original.etag) != original.etag:
                return self.fail(412)
            parts = original.parts
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("x-amz-copy-source-range", "")):
                data = store.get(unquote(copied).lstrip("/"))[int(span[1]) : int(span[2]) + 1]
                with store.new_file() as file:
                    parts = [(file.name, file.write(data))]
        if "uploadId" not in request.query:
            return self.commit(parts, "CopyObjectResult" if copied else None)
        if request.query["uploadId"] not in store.uploads:
            return self.fail(404, "NoSuchUpload")
        store.uploads[request.query["uploadId"]][2][int(request.query["partNumber"])] = part = store.hold(
            parts
        )
        self.reply(
            200,
            f"<CopyPartResult>{_tags(ETag=part.etag)}</CopyPartResult>" if copied else "",
            {"ETag": part.etag},
        )

    def commit(self, parts: list[tuple[str, int]], result: str | None) -> None:
        store, request = self.store, self.now
        upload = store.uploads.get(request.query.get("uploadId", ""))
        metadata = upload[3] if upload else request.metadata
        with store.lock:
            old = store.objects.get((request.bucket, request.key))
            refused = old is not None and request.headers.get("if-none-match") == "*"
            refused |= request.headers.get("if-match") not in (None, old and old.etag)
            stored = None if refused else store.publish(request.bucket, request.key, parts, metadata)
            if stored:
                self.end_upload()
        if stored is None:
            return self.fail(412)
        if self.trouble == "cut":  # The write happened, but the client never hears of it.
            self.hang_up()
        self.reply(
            200, f"<{result}>{_tags(ETag=stored.etag)}</{result}>" if result else "", {"ETag": stored.etag}
        )

    def end_upload(self) -> None:
        for part in self.store.uploads.pop(self.now.query.get("uploadId"), ("", "", {}))[2].values():
            self.store.let_go(part)

    def post(self, body: bytes) -> None:
        store, request = self.store, self.now
        if "uploads" in request.query:
            store.uploads[name := uuid.uuid4().hex] = (request.bucket, request.key, {}, request.metadata)
            self.reply(
                200, f"<InitiateMultipartUploadResult>{_tags(UploadId=name)}</InitiateMultipartUploadResult>"
            )
        elif "delete" in request.query:
            keys = _texts(body, "Key")
            for key in keys:
                store.let_go(store.objects.pop((request.bucket, key), None))
            self.reply(
                200,
                f"<DeleteResult>{''.join(f'<Deleted>{_tags(Key=k)}</Deleted>' for k in keys)}</DeleteResult>",
            )
        elif request.query["uploadId"] not in store.uploads:
            self.fail(404, "NoSuchUpload")
        else:
            uploaded = store.uploads[request.query["uploadId"]][2]
            parts = [file for number in _texts(body, "PartNumber") for file in uploaded[int(number)].parts]
            self.commit(parts, "CompleteMultipartUploadResult")

    def delete(self) -> None:
        if "uploadId" in self.now.query:
            self.end_upload()
        elif self.now.key:
            self.store.let_go(self.store.objects.pop((self.now.bucket, self.now.key), None))
        else:
            self.store.buckets.discard(self.now.bucket)
        self.reply(204)

    def list(self) -> None:
        store, bucket, query = self.store, self.now.bucket, self.now.query
        if not bucket:
            names = "".join(f"<Bucket>{_tags(Name=name)}</Bucket>" for name in sorted(store.buckets))
            return self.reply(
                200, f"<ListAllMyBucketsResult><Buckets>{names}</Buckets></ListAllMyBucketsResult>"
            )
        if bucket not in store.buckets:
            return self.fail(404, "NoSuchBucket")
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        if "uploads" in query:
            found = [
                (name, key)
                for name, (b, key, *_) in store.uploads.items()
                if b == bucket and key.startswith(prefix)
            ]
            rows = "".join(f"<Upload>{_tags(UploadId=name, Key=key)}</Upload>" for name, key in found)
            return self.reply(200, f"<ListMultipartUploadsResult>{rows}</ListMultipartUploadsResult>")
        after = unquote(query.get("continuation-token", "")) or query.get("start-after", "")
        most = min(1000, int(query.get("max-keys", 1000)))
        matches = dict(islice(store.listed(bucket, prefix, delimiter, after), most + 1))
        names = list(matches)
        page = names[:most]
        spell = quote if query.get("encoding-type") == "url" else str
        rows = [_tags(KeyCount=len(page), IsTruncated=str(len(names) > len(page)).lower())]
        if spell is quote:
            rows.append(_tags(EncodingType="url"))
        if len(names) > len(page) > 0:
            rows.append(_tags(NextContinuationToken=quote(page[-1])))
        for name in page:
            if stored := matches[name]:
                when = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stored.mtime))
                fields = _tags(Key=spell(name), Size=stored.size, ETag=stored.etag, LastModified=when)
                rows.append(f"<Contents>{fields}<StorageClass>STANDARD</StorageClass></Contents>")
            else:
                rows.append(f"<CommonPrefixes>{_tags(Prefix=spell(name))}</CommonPrefixes>")
        self.reply(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>")
