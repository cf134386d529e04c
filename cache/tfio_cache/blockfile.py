"""The block file, format 1. It is immutable, and verified on every read.

    data | hash of each 16 KiB page | hash of all data | key (JSON) | footer | hash of all after the data

Hashes are little-endian XXH3-64. The data comes first so that it is aligned with the kernel's pages.
"""

from __future__ import annotations

import json
import os
import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as _hash

from tfio_cache.keys import Version

PAGE_BYTES = 16 << 10
MAX_BLOCK_BYTES = 1 << 30
_MAGIC = b"tfioblk1"
_FOOTER = struct.Struct("<ddQQI8s")  # Fetched at, expires at, block index, data length, key length, magic.
_HASH = struct.Struct("<Q")
_TAIL_BYTES = _FOOTER.size + _HASH.size
_MAX_KEY_BYTES = 1 << 20


class DamagedBlockError(OSError):
    """A block file is not what was written."""


class Description(NamedTuple):
    version: Version
    block_index: int
    fetched_at: float
    expires_at: float


def _hash_count(length: int) -> int:
    return -(-length // PAGE_BYTES) + 1


def file_bytes(length: int, key: bytes) -> int:
    return length + 8 * _hash_count(length) + len(key) + _TAIL_BYTES


def write(fd: int, data: memoryview, key: bytes, index: int, fetched_at: float, expires_at: float) -> None:
    hashes = [_hash(data[at : at + PAGE_BYTES]) for at in range(0, len(data), PAGE_BYTES)]
    trailer = struct.pack(f"<{len(hashes) + 1}Q", *hashes, _hash(data)) + key
    trailer += _FOOTER.pack(fetched_at, expires_at, index, len(data), len(key), _MAGIC)
    trailer += _HASH.pack(_hash(trailer))
    written = os.writev(fd, [data, trailer])
    if written != len(data) + len(trailer):
        raise OSError(f"no space left: wrote {written} of {len(data) + len(trailer)} bytes")


class BlockFile:
    """An open block. Safe across threads; the descriptor closes with the last reference to it."""

    __slots__ = ("_fd", "_hashes", "expires_at", "fetched_at", "length", "name", "visits")

    def __init__(self, folder: str, name: str, key: bytes, index: int, length: int) -> None:
        self._fd = -1
        self._fd = os.open(folder + name, os.O_RDONLY | os.O_NONBLOCK)
        self.name = name
        self.length = length
        self.visits = 0
        expected = file_bytes(length, key) - length
        trailer = os.pread(self._fd, expected + 1, length)
        key_at = 8 * _hash_count(length)
        if len(trailer) != expected or _hash(trailer[:-8]) != _HASH.unpack_from(trailer, expected - 8)[0]:
            raise DamagedBlockError(f"block {name} has a damaged trailer")
        self.fetched_at: float
        self.expires_at: float
        self.fetched_at, self.expires_at, *found = _FOOTER.unpack_from(trailer, expected - _TAIL_BYTES)
        if found != [index, length, len(key), _MAGIC] or not trailer.startswith(key, key_at):
            raise DamagedBlockError(f"block {name} holds another block's data")
        self._hashes = trailer

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        if self._fd >= 0:
            close(self._fd)

    def deleted(self) -> bool:
        try:
            return not os.fstat(self._fd).st_nlink
        except OSError:
            return True

    def readinto(self, start: int, out: memoryview) -> None:
        """Fills `out` from `start`. After an error `out` holds unverified bytes."""
        size = len(out)
        if size == self.length:
            whole = _HASH.unpack_from(self._hashes, 8 * _hash_count(size) - 8)[0]
            if os.preadv(self._fd, (out,), 0) != size or _hash(out) != whole:
                raise DamagedBlockError(f"block {self.name} fails its checksum")
            return
        skip = start % PAGE_BYTES
        first = start - skip
        span = min(-(-(skip + size) // PAGE_BYTES) * PAGE_BYTES, self.length - first)
        if span == size:
            pages, found = out, os.preadv(self._fd, (out,), first)
        else:
            pages = memoryview(os.pread(self._fd, span, first))
            found = len(pages)
        if found != span:
            raise DamagedBlockError(f"block {self.name} is cut short")
        hash_at = first // PAGE_BYTES * 8
        for at in range(0, span, PAGE_BYTES):
            if _hash(pages[at : at + PAGE_BYTES]) != _HASH.unpack_from(self._hashes, hash_at)[0]:
                raise DamagedBlockError(f"block {self.name} fails its checksum at byte {first + at}")
            hash_at += 8
        if pages is not out:
            out[:] = pages[skip : skip + size]


def describe(folder: str, name: str, *, verify: bool = False) -> Description:
    """Reads which block a file holds; with `verify`, checks all of its data too."""
    with open(folder + name, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            footer = os.pread(file.fileno(), _FOOTER.size, max(0, size - _TAIL_BYTES))
            _, _, index, length, key_length, _ = _FOOTER.unpack(footer)
            if key_length > _MAX_KEY_BYTES or length + key_length + _TAIL_BYTES > size:
                raise ValueError("lengths exceed the file")
            key = os.pread(file.fileno(), key_length, size - _TAIL_BYTES - key_length)
            version = Version(*json.loads(key))
            if [*map(type, version)] != [str, str, str, int, int] or max(version[3:]) >= 1 << 63:
                raise ValueError("not a key")
            if not 0 < length == version.block_length(index) <= MAX_BLOCK_BYTES:
                raise ValueError("the key gives another length")
            block = BlockFile(folder, name, key, index, length)
        except (ValueError, TypeError, RecursionError, struct.error) as error:
            raise DamagedBlockError(f"block {name} has a damaged footer") from error
    if verify:
        block.readinto(0, memoryview(bytearray(length)))
    return Description(version, index, block.fetched_at, block.expires_at)
