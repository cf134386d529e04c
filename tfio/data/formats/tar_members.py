"""Walks the headers of a tar file: ustar, pax, GNU and V7. Its input is untrusted."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import NoReturn

from isal import isal_zlib

from tfio.data.formats.framed import Window

BLOCK_BYTES = 512
MAX_EXTENSION_BYTES = 1 << 20
"""Of a pax header or GNU long name. All those of one member may take twice as much."""
MAX_SAMPLE_BYTES = 1 << 30

# Name, size, checksum, type, and whether there is a name prefix.
_HEADER = struct.Struct("100s24x12s12x8sc188x?")
_PREFIX = struct.Struct("257x6s82x155s")  # Magic, name prefix.
_ZEROS = bytes(BLOCK_BYTES)
_ADLER_MODULUS = 65521
_REGULAR = frozenset([b"0", b"\0", b"7"])
_EXTENSIONS = frozenset([b"x", b"X", b"g", b"L", b"K"])

Member = tuple[bytes, int, int, int]
"""A file's name; and, in the window, where its first header starts and its content starts and ends."""


class BadTar(Exception):
    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


class Walk:
    """One pass over a window's members."""

    def __init__(self, window: Window, position: int) -> None:
        self.position = position
        """Where the first member that is not wholly in the window starts."""
        self.ended = False
        """`position` is at the archive's end marker."""
        self.reach = len(window.data)
        """Where the content of the member at `position` ends, as far as is known."""
        self.upcoming = b""
        """Its name, if its header is in the window."""
        self._window = window

    def files(self) -> Iterator[Member]:
        """The regular files. Folders and devices are passed over."""
        data = self._window.data.data
        available = len(data)
        unpack, adler32 = _HEADER.unpack_from, isal_zlib.adler32
        at = self.position
        long_name, long_size = None, None
        while (start := at + BLOCK_BYTES) <= available:
            name, size_field, checksum, kind, prefixed = unpack(data, at)
            # Adler-32's low half is 1 plus the sum of the bytes, and far quicker to get than sum().
            if adler32(data[at:start]) & 0xFFFF != _adler_for(checksum):
                if data[at:start] != _ZEROS:
                    self._refuse(
                        at, "a header's checksum is wrong; the file is damaged, or is not a tar file"
                    )
                if at > self.position:
                    self._refuse(at, "an extended header has no member after it")
                self.ended = True
                return
            try:
                size = int(size_field.rstrip(b"\0 ") or b"0", 8)
            except ValueError:
                size = int.from_bytes(size_field[1:]) if size_field[0] == 0x80 else -1
            extension = kind in _EXTENSIONS
            if long_size is not None and not extension:
                size = long_size
            if kind == b"5":
                size = 0
            end = start + size
            following = end + -size % BLOCK_BYTES
            if size < 0 or following > available or size > MAX_EXTENSION_BYTES:
                self._check_size(at, size, MAX_EXTENSION_BYTES if extension else MAX_SAMPLE_BYTES)
            if extension:
                if end - self.position > 2 * MAX_EXTENSION_BYTES:
                    limit = f"the limit of {2 * MAX_EXTENSION_BYTES} bytes"
                    self._refuse(at, f"a member's extended headers are over {limit}")
                if following > available:
                    return
                if kind == b"L":
                    long_name = data[start:end].tobytes().partition(b"\0")[0]
                elif kind in b"xX":
                    path, long_size = self._pax(at, data[start:end].tobytes())
                    long_name = path or long_name
            else:
                if long_name is not None:
                    name = long_name
                else:
                    name = name.partition(b"\0")[0]
                    if prefixed:
                        magic, prefix = _PREFIX.unpack_from(data, at)
                        if magic == b"ustar\0":
                            name = prefix.partition(b"\0")[0] + b"/" + name
                if following > available:
                    self.reach, self.upcoming = end, name
                    return
                if kind in _REGULAR:
                    yield name, self.position, start, end
                elif kind not in b"3456VD":
                    self._refuse_kind(at, name, kind)
                self.position = following
                long_name, long_size = None, None
            at = following

    def _pax(self, at: int, text: bytes) -> tuple[bytes | None, int | None]:
        """The path and the size that a pax header sets."""
        values = {}
        start = 0
        while start < len(text) and text[start]:
            space = text.find(b" ", start, start + 9)
            digits = text[start : max(space, start)]
            end = start + int(digits) if digits.isdigit() else -1
            if not space + 1 < end <= len(text) or text[end - 1] != ord("\n"):
                self._refuse(at, "a pax header is damaged")
            key, _, value = text[space + 1 : end - 1].partition(b"=")
            if key.startswith(b"GNU.sparse."):
                self._refuse_kind(at, b"", b"S")
            values[key] = value
            start = end
        size = values.get(b"size")
        if size and not (size.isdigit() and len(size) < 20):
            self._refuse(at, "a pax header's size is not a number")
        return values.get(b"path"), int(size) if size else None

    def _check_size(self, at: int, size_bytes: int, limit_bytes: int) -> None:
        """Refuses a size before anything is allocated for it."""
        if size_bytes < 0:
            self._refuse(at, "a header's size is not a number")
        total = self._window.size_bytes
        if total is not None and size_bytes > (left := total - self._window.offset - at - BLOCK_BYTES):
            self._refuse(at, f"the file is cut short: a member has {size_bytes} bytes, but {left} remain")
        if size_bytes > limit_bytes:
            self._refuse(at, f"a member has {size_bytes} bytes, over the limit of {limit_bytes}")

    def _refuse_kind(self, at: int, name: bytes, kind: bytes) -> NoReturn:
        if kind in b"12":
            remedy = "make the archive with tar --dereference --hard-dereference"
            self._refuse(at, f"{text_of(name)!r} is a link, and has no content; {remedy}")
        if kind == b"S":
            self._refuse(at, "a member is a sparse file; make the archive without --sparse")
        self._refuse(at, f"{text_of(name)!r} is of the unknown type {text_of(kind)!r}")

    def _refuse(self, at: int, problem: str) -> NoReturn:
        raise BadTar(self._window.offset + at, problem)


@functools.lru_cache(4096)  # A shard's headers have few different checksums.
def _adler_for(checksum: bytes) -> int | None:
    """The low half of a sound header's Adler-32. The stated sum counts its own field as spaces."""
    try:
        return (1 + int(checksum.rstrip(b"\0 "), 8) + sum(checksum) - 8 * ord(" ")) % _ADLER_MODULUS
    except ValueError:
        return None


def text_of(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
