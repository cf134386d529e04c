"""A loopback S3 store with object storage's timing. It counts requests and bytes, and can inject faults.

It speaks path-style S3 without authentication, so a plain GET of `endpoint/bucket/key` makes it an HTTP
server too. Objects are files, sent with sendfile, so that the store leaves the CPU to its clients.
"""

from __future__ import annotations

import os
import shutil
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from bench.store_protocol import Handler, Request


class Stored(NamedTuple):
    parts: list[tuple[str, int]]
    """The files that hold the object, with their sizes."""
    size: int
    etag: str
    mtime: float
    metadata: Mapping[str, str]


Fault = Callable[[Request], int | str | None]
"""Called before each request is served. It may block, or change the store. It returns None, a status to reply
with, "reset" (no reply), "cut" (half the body) or "flip" (one wrong byte in the body)."""


class Store:
    """Serves on threads of this process. Buckets come into being when they are first written to."""

    def __init__(
        self,
        latency_seconds: float = 0.02,
        bytes_per_second: float | None = 100e6,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.latency_seconds = latency_seconds
        self.bytes_per_second = bytes_per_second
        self.fault: Fault | None = None
        self.counts: Counter[str] = Counter()
        """`requests`, one count for each of GET, HEAD, LIST, PUT, POST and DELETE, `bytes_sent` (of objects)
        and `bytes_received`."""
        self.log: list[Request] | None = None
        """Set it to a list to collect the requests."""
        self.objects: dict[tuple[str, str], Stored] = {}
        self.uploads: dict[str, tuple[str, str, dict[int, Stored], dict[str, str]]] = {}
        self.buckets: set[str] = set()
        self.lock = threading.RLock()
        self._users: Counter[str] = Counter()  # Under lock; how many objects and replies need each file.
        self._sorted: list[tuple[str, str]] | None = None  # Under lock; may still hold deleted objects.
        self._folder = tempfile.mkdtemp(prefix="tfio-store-")
        self._server = _Server(("127.0.0.1", 0), Handler)
        self._server.store = self
        if tls:
            self._server.socket = tls.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_address[1]}"
        self.options = storage_options(self.endpoint)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def put(self, path: str, data: bytes) -> str:
        """Stores `bucket/key` without a request, and returns its URL."""
        with self.new_file() as file:
            file.write(data)
        self.publish(*path.split("/", 1), [(file.name, len(data))])
        return f"s3://{path}"

    def link(self, path: str, file: os.PathLike[str]) -> str:
        """Like `put`, but serves an existing file in place."""
        name = os.path.join(self._folder, uuid.uuid4().hex)
        os.symlink(os.path.abspath(file), name)
        self.publish(*path.split("/", 1), [(name, os.path.getsize(name))])
        return f"s3://{path}"

    def get(self, path: str) -> bytes:
        bucket, key = path.split("/", 1)
        pieces = []
        for name, _ in self.objects[bucket, key].parts:
            with open(name, "rb") as file:
                pieces.append(file.read())
        return b"".join(pieces)

    def new_file(self) -> BinaryIO:
        return open(os.path.join(self._folder, uuid.uuid4().hex), "wb")

    def hold(self, parts: list[tuple[str, int]], metadata: Mapping[str, str] | None = None) -> Stored:
        with self.lock:
            self._users.update(name for name, _ in parts)
        return Stored(
            parts, sum(size for _, size in parts), f'"{uuid.uuid4().hex}"', time.time(), metadata or {}
        )

    def let_go(self, stored: Stored | None) -> None:
        with self.lock:
            for name, _ in stored.parts if stored else ():
                self._users[name] -= 1
                if not self._users[name]:
                    del self._users[name]
                    with suppress(FileNotFoundError):
                        os.unlink(name)

    def publish(
        self, bucket: str, key: str, parts: list[tuple[str, int]], metadata: Mapping[str, str] | None = None
    ) -> Stored:
        with self.lock:
            old = self.objects.get((bucket, key))
            self.objects[bucket, key] = stored = self.hold(parts, metadata)
            self.buckets.add(bucket)
            self.let_go(old)
            if old is None:
                self._sorted = None
        return stored

    def listed(
        self, bucket: str, prefix: str, delimiter: str, after: str
    ) -> Iterator[tuple[str, Stored | None]]:
        """In order, the keys and common prefixes after a name. A prefix comes with None."""
        with self.lock:
            keys = self._sorted = self._sorted or sorted(self.objects)
        at = bisect_left(keys, (bucket, max(prefix, after)))
        while at < len(keys) and keys[at][0] == bucket and (key := keys[at][1]).startswith(prefix):
            at += 1
            if stored := self.objects.get((bucket, key)):
                cut = key.find(delimiter, len(prefix)) if delimiter else -1
                name = key if cut < 0 else key[: cut + 1]
                if name > after:
                    yield name, stored if cut < 0 else None
                if cut >= 0:
                    at = bisect_left(keys, (bucket, key[:cut] + chr(ord(delimiter) + 1)))


def self_signed(folder: Path) -> tuple[ssl.SSLContext, str]:
    """A context for a store on loopback, and the certificate file that its clients must trust."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    return context, str(certificate)


def storage_options(endpoint: str) -> dict[str, str]:
    return {"endpoint_url": endpoint, "key": "tfio-test", "secret": "tfio-test"}


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024
    store: Store

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)  # type: ignore[arg-type]
