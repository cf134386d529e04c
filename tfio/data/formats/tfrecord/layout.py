"""The frame around each record: its length, that length's checksum, the payload, and its checksum."""

from __future__ import annotations

import struct
import zlib

from tfio.crc32c import masked_crc32c

HEADER = struct.Struct("<QI")
HEADER_BYTES = HEADER.size
FOOTER_BYTES = 4
FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
MAX_RECORD_BYTES = 2_000_000_000  # Protobuf messages and Arrow's string views end just above, at 2 GiB.


def header(size_bytes: int) -> bytes:
    return HEADER.pack(size_bytes, masked_crc32c(size_bytes.to_bytes(8, "little")))


def footer(payload: bytes | memoryview) -> bytes:
    return masked_crc32c(payload).to_bytes(FOOTER_BYTES, "little")


def starts_record(head: bytes) -> bool:
    """Whether bytes begin with a record's header. Other data passes once in 4 billion times."""
    return head[:HEADER_BYTES] == header(int.from_bytes(head[:8], "little"))


def looks_like(head: bytes) -> bool:
    """Whether a file begins with records, plain or in a zlib stream, which has no magic number of its own."""
    if starts_record(head):
        return True
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(head, HEADER_BYTES)
    except zlib.error:
        return False
    return starts_record(plain) or (stream.eof and not plain)
