"""The versioned, checksummed JSON that manifests, state trees and retention rules are stored as."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.safetensors import parse_json
from tfio.crc32c import crc32c
from tfio.errors import DataLossError, FileChangedError
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage

VERSION = 1
MAX_DOCUMENT_BYTES = 256 << 20

T = TypeVar("T")


def _canonical(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def seal(kind: str, content: Any) -> bytes:
    text = _canonical(content)
    if len(text) > MAX_DOCUMENT_BYTES - 100:
        raise ValueError(
            f"the {kind} needs {len(text)} bytes of JSON, and the limit is {MAX_DOCUMENT_BYTES}; "
            "keep long lists of numbers as arrays"
        )
    head = f'{{"format":"tfio-{kind}","version":{VERSION},"crc32c":{crc32c(text)},"content":'
    return head.encode() + text + b"}\n"


def unseal(kind: str, file: Entry, data: bytes, build: Callable[[Any], T]) -> T:
    """`build` turns the content into a value; it need not check types that it would stumble over."""
    document = parse_json(file, data, f"the {kind}")
    version, stored = document.get("version"), document.get("crc32c")
    if document.get("format") != f"tfio-{kind}" or type(version) is not int or version < 1:
        raise damaged(file, f"not a tfio {kind}")
    if version > VERSION:
        raise damaged(file, f"this {kind} has version {version}, and this tfio reads {VERSION}; upgrade tfio")
    try:
        if (found := crc32c(_canonical(document["content"]))) != stored:
            problem = f"expected CRC32C {stored!r:.20}, found {found}; the {kind} was damaged or edited"
            raise damaged(file, problem)
        return build(document["content"])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(file, f"the {kind} is malformed: {error!r:.200}") from None


def read_parsed(
    storage: Storage, file: Entry, parse: Callable[[Entry, bytes], T], max_bytes: int = MAX_DOCUMENT_BYTES
) -> T:
    """Parses a file that a fresh stat or listing found, or its newer version if it has just been replaced."""

    def read(file: Entry) -> T:
        if file.size > max_bytes:
            raise damaged(file, f"it has {file.size} bytes, and the limit for such a file is {max_bytes}")
        try:
            return parse(file, storage.read_bytes(file, fresh=True))
        except DataLossError:
            with storage.source(file) as source:
                if not source.discard():
                    raise
            return parse(file, storage.read_bytes(file, fresh=True))  # The damage may be the transport's.

    for _ in range(3):
        try:
            return read(file)
        except FileChangedError:
            file = storage.stat(file.url, fresh=True)
    return read(file)


def read_document(storage: Storage, file: Entry, kind: str, build: Callable[[Any], T]) -> T:
    return read_parsed(storage, file, lambda file, data: unseal(kind, file, data, build))
