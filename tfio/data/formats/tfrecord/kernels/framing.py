"""Finds the records in a buffer and checks both checksums of each."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from tfio.crc32c import MASK_DELTA, crc32c
from tfio.data.formats.stream import Bytes
from tfio.data.formats.tfrecord.kernels.jit import BYTES, I64, kernel
from tfio.data.formats.tfrecord.kernels.machine import (
    CRC_INSTRUCTION,
    crc_instruction,
    load32,
    load64,
    prefetch,
)
from tfio.data.formats.tfrecord.layout import FOOTER_BYTES, FRAME_BYTES, HEADER_BYTES

NEEDS_BYTES, BOUNDS_FULL, BAD_LENGTH, BAD_PAYLOAD = range(4)

_ONES = 0xFFFFFFFF
_LONG_LANE, _SHORT_LANE = 2048, 64


def _after_zeros(size_bytes: int) -> npt.NDArray[np.uint32]:
    """For each byte of a CRC register and each value, what it becomes after so many zero bytes."""
    zeros = bytes(size_bytes)
    by_bit = np.array([crc32c(zeros, 1 << bit ^ _ONES) ^ _ONES for bit in range(32)], np.uint32)
    bits = np.arange(256, dtype=np.uint32)[:, None] >> np.arange(8, dtype=np.uint32) & 1
    return np.ravel(np.bitwise_xor.reduce(by_bit.reshape(4, 1, 8) * bits, axis=2))


_TABLES = np.concatenate([_after_zeros(size) for size in (4, 8, _SHORT_LANE, _LONG_LANE)])
_AFTER_4, _AFTER_8, _AFTER_SHORT_LANE, _AFTER_LONG_LANE = range(0, 4096, 1024)


@kernel(I64, I64, inline=True)
def _advance(crc: int, table: int) -> int:
    return np.int64(  # type: ignore[return-value]
        _TABLES[table + (crc & 255)]
        ^ _TABLES[table + 256 + (crc >> 8 & 255)]
        ^ _TABLES[table + 512 + (crc >> 16 & 255)]
        ^ _TABLES[table + 768 + (crc >> 24 & 255)]
    )


def _crc_by_table(crc: int, word: int) -> int:
    return _advance(crc ^ word, _AFTER_8) ^ _advance(word >> 32, _AFTER_4)


_crc_word = crc_instruction if CRC_INSTRUCTION else kernel(I64, I64, inline=True)(_crc_by_table)


@kernel(I64, BYTES, I64, I64, I64, inline=True)
def _crc_lanes(crc: int, data: Bytes, start: int, lane: int, table: int) -> int:
    """Takes in four adjacent lanes side by side: the instruction's latency is several times its cost."""
    second = third = fourth = 0
    for at in range(start, start + lane, 8):
        prefetch(data, start + 4 * (at - start + _LONG_LANE))  # The lanes hide the order from the CPU.
        crc = _crc_word(crc, load64(data, at))
        second = _crc_word(second, load64(data, at + lane))
        third = _crc_word(third, load64(data, at + 2 * lane))
        fourth = _crc_word(fourth, load64(data, at + 3 * lane))
    return _advance(_advance(_advance(crc, table) ^ second, table) ^ third, table) ^ fourth


@kernel(I64, inline=True)
def _finish(crc: int) -> int:
    crc ^= _ONES
    return ((crc >> 15 | crc << 17) + MASK_DELTA) & _ONES


@kernel(BYTES, I64, I64, inline=True)
def _masked_crc(data: Bytes, at: int, end: int) -> int:
    crc = _ONES
    while end - at >= 4 * _LONG_LANE:
        crc = _crc_lanes(crc, data, at, _LONG_LANE, _AFTER_LONG_LANE)
        at += 4 * _LONG_LANE
    while end - at >= 4 * _SHORT_LANE:
        crc = _crc_lanes(crc, data, at, _SHORT_LANE, _AFTER_SHORT_LANE)
        at += 4 * _SHORT_LANE
    while end - at >= 8:
        crc = _crc_word(crc, load64(data, at))
        at += 8
    bits = 8 * (end - at)
    if bits:
        # Leading zeros leave an empty register empty, so the last bytes can go in as one word.
        crc = _crc_word(0, (load64(data, at) ^ crc) << (64 - bits)) ^ (crc >> bits)
    return _finish(crc)


@kernel(BYTES, I64, I64, I64[::1], exported=True)
def frame(data: Bytes, at: int, end: int, bounds: npt.NDArray[np.int64]) -> tuple[int, int]:
    """Counts the sound records from `at` on, and says what stopped it. Record i starts at `bounds[i]`."""
    count = 0
    while True:
        bounds[count] = at
        if count + 1 == len(bounds):
            return count, BOUNDS_FULL
        if end - at < HEADER_BYTES:
            return count, NEEDS_BYTES
        size = load64(data, at)
        if _finish(_crc_word(_ONES, size)) != load32(data, at + 8):
            return count, BAD_LENGTH
        if size < 0 or size > end - at - FRAME_BYTES:
            return count, NEEDS_BYTES
        footer = at + HEADER_BYTES + size
        if _masked_crc(data, at + HEADER_BYTES, footer) != load32(data, footer):
            return count, BAD_PAYLOAD
        at = footer + FOOTER_BYTES
        count += 1
