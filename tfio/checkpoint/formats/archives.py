"""Zip archives, which PyTorch, Keras and NumPy all write: from their members to byte ranges."""

from __future__ import annotations

import functools
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfio.checkpoint.checksums import CRC32, Checksum
from tfio.checkpoint.dtypes import Array, bytes_of
from tfio.checkpoint.files import Files
from tfio.checkpoint.formats.diagnosis import CUT_SHORT, damaged
from tfio.checkpoint.pieces import Parts, check, is_plain, unpack
from tfio.checkpoint.schedule import Task, run_tasks
from tfio.checkpoint.table import MAX_HEADER_BYTES, MAX_RATIO, Piece, Shape
from tfio.fs.entry import Entry
from tfio.fs.source import Source

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK_BYTES = 1 << 20
_MAX_HEADER_RATIO = 32  # Parsing can take another 70 bytes of memory for each byte.


class Window(io.RawIOBase):
    """A byte range as a file, for libraries that want one. It reads nothing ahead."""

    def __init__(self, source: Source, offset: int, size_bytes: int) -> None:
        self._source = source
        self._offset = offset
        self._size = size_bytes
        self._position = 0
        self.failure: OSError | None = None
        """The store's last error, which a library may have turned into one of its own."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"negative position {position}")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        try:
            found = self._source.readinto(self._offset + self._position, out) if out else 0
        except OSError as error:
            self.failure = error
            raise
        self._position += found
        return found

    def read(self, size: int = -1) -> bytes:
        size = min(size if size >= 0 else self._size, max(0, self._size - self._position))
        if size > MAX_HEADER_BYTES:
            raise ValueError(f"its directory claims {size} bytes; the limit is {MAX_HEADER_BYTES}")
        return super().read(size) or b""


class Member(NamedTuple):
    name: str
    stored: Piece
    """Its bytes as they lie in the archive. The checksum is of the content."""
    size: int
    """Of the content."""
    deflated: bool

    def piece(
        self, skip: int, size: int, strides: Shape | None, big_endian: bool, head: bytes = b""
    ) -> Piece:
        """A tensor within the content. It has the checksum if it and `head` are all of the content."""
        file, offset, _, checksum = self.stored[:4]
        if self.deflated:
            return self.stored._replace(
                decode=functools.partial(
                    _inflate, self, Piece(file, skip, size, None, None, strides, big_endian)
                )
            )
        if len(head) + size != self.size:
            checksum = None
        elif checksum and head:
            checksum = checksum._replace(seed=zlib.crc32(head))
        return Piece(file, offset + skip, size, checksum, None, strides, big_endian)

    def head(self, source: Source, size_bytes: int) -> bytes:
        """The start of the content, unverified."""
        if not self.deflated:
            return source.read(self.stored.offset, min(size_bytes, self.size))
        found = b""
        for chunk in self.chunks(source, size_bytes):
            found += chunk
            if len(found) >= size_bytes:
                break
        return found[:size_bytes]

    def read(self, source: Source) -> bytes:
        """The whole content of a member that is no tensor, verified."""
        if self.size > MAX_HEADER_BYTES:
            raise damaged(source.entry, f"{self.name} has {self.size} bytes; the limit is {MAX_HEADER_BYTES}")
        if self.size > _CHUNK_BYTES + _MAX_HEADER_RATIO * source.size:
            problem = f"unpacks to {self.size} bytes, over {_MAX_HEADER_RATIO} times the size of the file"
            raise damaged(source.entry, f"{self.name} {problem}")
        return b"".join(self.chunks(source, _CHUNK_BYTES))

    def chunks(self, source: Source, chunk_bytes: int) -> Iterator[bytes]:
        """The content, which is verified at its end."""
        file, start, stored_bytes = self.stored[:3]
        inflater = zlib.decompressobj(-15) if self.deflated else None
        crc = total = 0
        for at in range(0, stored_bytes, chunk_bytes):
            data = source.read(start + at, min(chunk_bytes, stored_bytes - at))
            while total <= self.size:
                try:
                    chunk = inflater.decompress(data, chunk_bytes) if inflater else data
                except zlib.error as error:
                    raise damaged(file, f"{self.name} is damaged: {error}") from None
                if not chunk:
                    break
                data = inflater.unconsumed_tail if inflater and not inflater.eof else b""
                crc, total = CRC32.update(chunk, crc), total + len(chunk)
                yield chunk
        if total != self.size:
            raise damaged(
                file, f"{self.name} is damaged: it does not unpack to its size of {self.size} bytes"
            )
        check(self.name, self.stored, crc)


def _inflate(member: Member, within: Piece, source: Source, _: Piece, out: Array) -> None:
    direct = is_plain(within)
    raw = (bytes_of(out) if direct else np.empty(within.size, np.uint8)).data
    at = -within.offset
    source.prefetch(*member.stored[1:3])
    for chunk in member.chunks(source, _CHUNK_BYTES):
        start, end = max(at, 0), min(at + len(chunk), within.size)
        if start < end:
            raw[start:end] = memoryview(chunk)[start - at : end - at]
        at += len(chunk)
    if not direct:
        unpack(within, raw, 0, out)


class Archive:
    """The directory of a zip file."""

    def __init__(self, files: Files, file: Entry) -> None:
        self.files = files
        self.file = file
        with files.use(file) as source:
            window = Window(source, 0, file.size)
            try:
                with zipfile.ZipFile(window) as archive:
                    self.listed = {info.filename: info for info in archive.infolist() if not info.is_dir()}
                    self.directory_offset: int = archive.start_dir
            except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, IndexError) as error:
                problem = f"the zip directory at its end is missing or damaged ({error}); {CUT_SHORT}"
                raise window.failure or damaged(file, problem) from None
        if sum(info.compress_size for info in self.listed.values()) > file.size:
            raise damaged(file, "the zip directory is damaged: its members take more bytes than the file has")

    def members(self, names: Sequence[str]) -> list[Member]:
        """Reads the header before each member, which alone says where its content starts."""
        found: dict[str, Member] = {}

        def locate(name: str, at: int, source: Source) -> None:
            header = source.read(at, LOCAL_HEADER.size)
            if len(header) < LOCAL_HEADER.size or not header.startswith(b"PK\3\4"):
                raise damaged(self.file, f"expected the zip header of {name} at offset {at}; it is damaged")
            found[name] = self.member(name, at + len(header) + sum(LOCAL_HEADER.unpack(header)[1:]))

        places = sorted((min(max(self.listed[n].header_offset, 0), self.file.size), n) for n in names)
        tasks = [Task(self.file, at, LOCAL_HEADER.size, functools.partial(locate, n, at)) for at, n in places]
        run_tasks(self.files, tasks)
        return [found[name] for name in names]

    def verify(self) -> None:
        """Reads every member that has a checksum, whatever it holds."""

        def inflate(member: Member, source: Source) -> None:
            for _ in member.chunks(source, _CHUNK_BYTES):
                pass

        tasks: list[Task] = []
        for member in self.members(list(self.listed)):
            if member.deflated:
                tasks.append(Task(*member.stored[:3], functools.partial(inflate, member)))
            elif member.stored.checksum:
                tasks += Parts(member.name, member.stored, None).tasks()
        run_tasks(self.files, sorted(tasks, key=lambda task: task.offset))

    def member(self, name: str, offset: int) -> Member:
        """A member whose content is known to start at `offset`."""
        info = self.listed[name]
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        if info.flag_bits & 1 or not (deflated or info.compress_type == zipfile.ZIP_STORED):
            raise damaged(self.file, f"{name} is encrypted, or compressed with a method other than deflate")
        size, stored_bytes = info.file_size, info.compress_size
        if offset + stored_bytes > self.file.size or (
            size > MAX_RATIO * stored_bytes if deflated else size != stored_bytes
        ):
            problem = f"{name} claims {size} bytes, stored as {stored_bytes} at offset {offset}"
            raise damaged(self.file, f"the zip directory is damaged: {problem}")
        # PyTorch can be told to compute no checksums, and then stores zeros.
        checksum = Checksum(info.CRC, CRC32) if info.CRC else None
        return Member(name, Piece(self.file, offset, stored_bytes, checksum), size, deflated)
