"""CRC32C of buffers, and the masked form that TensorFlow's files store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastcrc import crc32

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MASK_DELTA = 0xA282EAD8


def crc32c(data: ReadableBuffer, previous: int = 0) -> int:
    """The checksum of a contiguous buffer. `previous` is the checksum of the bytes before it."""
    view = memoryview(data)
    return crc32.iscsi(view.cast("B"), previous) if view.nbytes else previous


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + MASK_DELTA) & 0xFFFFFFFF


def masked_crc32c(data: ReadableBuffer) -> int:
    return mask(crc32c(data))
