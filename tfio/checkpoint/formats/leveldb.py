"""LevelDB's table file, in which a TensorFlow checkpoint keeps its index: sorted keys, in checksummed blocks.

    block ... | metaindex block | index block | footer

A block is its entries, their restart offsets and count, then a compression byte and a checksum. The index
block has one entry for each other block, whose value is that block's offset and size.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

from tfio.checkpoint.table import MAX_HEADER_BYTES
from tfio.crc32c import masked_crc32c

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_BLOCK_BYTES = 256 << 10
_PLAIN, _SNAPPY = 0, 1
_SNAPPY_MAX_RATIO = 22  # Its longest copy makes 64 bytes of 3.


class TableError(ValueError):
    """The table is malformed."""


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise TableError(f"the number at offset {at} has no end")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def parse_table(data: bytes) -> dict[bytes, bytes]:
    """Takes a whole file that ends with `MAGIC`."""
    if len(data) < _FOOTER_BYTES:
        raise TableError(f"it has {len(data)} bytes, fewer than its footer needs")
    footer = data[-_FOOTER_BYTES:]
    _, _, after = _handle(footer, 0)
    entries: dict[bytes, bytes] = {}
    reached = unpacked_bytes = 0

    def counted(block: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Keys share their starts, so a few bytes can stand for a key of any length."""
        nonlocal unpacked_bytes
        for key, value in _entries(block):
            unpacked_bytes += len(key) + len(value) + 3
            if unpacked_bytes > MAX_HEADER_BYTES:
                raise TableError(f"its entries unpack to more than the limit of {MAX_HEADER_BYTES} bytes")
            yield key, value

    for _, handle in counted(_block(data, *_handle(footer, after)[:2])):
        offset, size, _ = _handle(handle, 0)
        if offset < reached:
            raise TableError(f"the block at offset {offset} overlaps the one before it")
        reached = offset + size + _TRAILER_BYTES
        entries.update(counted(_block(data, offset, size)))
    return entries


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    offset, at = read_varint(data, at)
    return offset, *read_varint(data, at)


def _block(data: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + _TRAILER_BYTES > len(data) - _FOOTER_BYTES:
        raise TableError(f"a block of {size} bytes at offset {offset} reaches past the end")
    compression, expected = struct.unpack_from("<BI", data, end)
    if (found := masked_crc32c(memoryview(data)[offset : end + 1])) != expected:
        raise TableError(f"the block at offset {offset} has the checksum {found:08x}, not {expected:08x}")
    block = data[offset:end]
    if compression == _PLAIN:
        return block
    if compression != _SNAPPY:
        raise TableError(f"the block at offset {offset} has the unknown compression {compression}")
    unpacked_bytes, _ = read_varint(block, 0)
    if unpacked_bytes > min(_SNAPPY_MAX_RATIO * size, MAX_HEADER_BYTES):
        raise TableError(
            f"the block at offset {offset} claims to unpack from {size} to {unpacked_bytes} bytes"
        )
    import pyarrow

    try:
        return bytes(pyarrow.decompress(block, unpacked_bytes, codec="snappy", asbytes=True))
    except (OSError, ValueError) as error:
        raise TableError(f"the block at offset {offset} does not unpack: {error}") from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise TableError("a block is shorter than its list of restarts")
    at, key = 0, b""
    while at < end:
        shared, added, size = block[at : at + 3]
        if (shared | added | size) < 0x80:
            at += 3
        else:
            shared, at = read_varint(block, at)
            added, at = read_varint(block, at)
            size, at = read_varint(block, at)
        value_at = at + added
        if shared > len(key) or value_at + size > end:
            raise TableError(f"the entry after {key!r:.100} does not fit its block")
        key = key[:shared] + block[at:value_at]
        at = value_at + size
        yield key, block[value_at:at]


def build_table(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Uncompressed, with every key spelt out."""
    out = bytearray()

    def append(pairs: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts = bytearray(), []
        for key, value in pairs:
            restarts.append(len(block))
            block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle = varint(len(out)) + varint(len(block))
        block.append(_PLAIN)
        out.extend(block + struct.pack("<I", masked_crc32c(block)))
        return handle

    index, pending, pending_bytes = [], [], 0
    for key, value in sorted(entries):
        pending.append((key, value))
        pending_bytes += len(key) + len(value)
        if pending_bytes >= _BLOCK_BYTES:
            index.append((key, append(pending)))
            pending, pending_bytes = [], 0
    if pending:
        index.append((pending[-1][0], append(pending)))
    handles = append([]) + append(index)
    return bytes(out) + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC
