"""A TensorFlow string tensor: every length as a varint, a checksum of them, then all bytes."""

from __future__ import annotations

import itertools
import struct

import numpy as np

from tfio.checkpoint.dtypes import Array
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.leveldb import TableError, read_varint, varint
from tfio.checkpoint.pieces import check
from tfio.checkpoint.table import Piece
from tfio.crc32c import crc32c, mask
from tfio.fs.source import Source


def decode_strings(name: str, source: Source, piece: Piece, out: Array) -> None:
    data = source.read(piece.offset, piece.size)
    lengths, at = [], 0
    try:
        for _ in range(out.size):
            length, at = read_varint(data, at)
            lengths.append(length)
    except TableError:
        at = len(data)
    if at + 4 + sum(lengths) != len(data):
        problem = f"the string lengths of {name!r} (at offset {piece.offset}) do not add up to its size"
        raise damaged(piece.file, f"{problem} of {piece.size} bytes; it is damaged")
    check(name, piece, crc32c(memoryview(data)[at:], _crc_of(lengths)))
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=at + 4))
    out.reshape(-1)[:] = np.fromiter((data[start:end] for start, end in edges), object, out.size)


def encode_strings(strings: Array) -> tuple[bytes, int]:
    """The stored bytes, and the CRC32C for the index."""
    values = strings.reshape(-1).tolist()
    lengths = [len(value) for value in values]
    crc = _crc_of(lengths)
    rest = struct.pack("<I", mask(crc)) + b"".join(values)
    return b"".join(map(varint, lengths)) + rest, crc32c(rest, crc)


def _crc_of(lengths: list[int]) -> int:
    """Checksums cover the lengths as fixed-width numbers, not as they are stored."""
    return crc32c(b"".join(length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths))
