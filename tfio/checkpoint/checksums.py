"""The two CRCs that checkpoint formats store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fastcrc import crc32 as _crc32

from tfio.crc32c import MASK_DELTA, crc32c


class Crc(NamedTuple):
    name: str
    update: Callable[[Any, int], int]
    """Takes flat bytes, and the CRC of the bytes before them."""
    polynomial: int
    """Reflected."""

    def join(self, first: int, second: int, second_bytes: int) -> int:
        """The CRC of two runs of bytes in a row, from the CRC of each: threads can then share one tensor."""
        return _multiply(_shift(second_bytes, self.polynomial), first, self.polynomial) ^ second


def _zip_crc(data: Any, previous: int) -> int:
    return _crc32.iso_hdlc(memoryview(data), previous) if len(data) else previous


CRC32C = Crc("CRC32C", crc32c, 0x82F63B78)
CRC32 = Crc("CRC32", _zip_crc, 0xEDB88320)


class Checksum(NamedTuple):
    value: int
    crc: Crc = CRC32C
    seed: int = 0
    """The CRC of a header that the value covers as well."""


def unmask(masked: int) -> int:
    """Undoes `tfio.crc32c.mask`."""
    rotated = (masked - MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def _multiply(a: int, b: int, polynomial: int) -> int:
    """A product modulo the polynomial, over GF(2). The top bit is the coefficient of x**0."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (polynomial if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=256)
def _shift(size_bytes: int, polynomial: int) -> int:
    """x ** (8 * size_bytes)."""
    power, square = 1 << 31, 1 << 23
    while size_bytes:
        if size_bytes & 1:
            power = _multiply(power, square, polynomial)
        square = _multiply(square, square, polynomial)
        size_bytes >>= 1
    return power
