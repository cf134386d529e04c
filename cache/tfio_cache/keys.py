"""What names a block, and the small types that the tiers share."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

NEVER = math.inf
"""A maximum age that is never reached."""

MIB = 1 << 20

Clock = Callable[[], float]
Bytes = bytes | bytearray | memoryview
Fetch = Callable[[int, int], Bytes]
"""`fetch(offset, size)` gives exactly those bytes of one version of a file. Called from many threads."""


class ShortFetchError(OSError):
    """A fetch function twice returned another number of bytes than it was asked for."""


class Version(NamedTuple):
    """One version of a file, cut into blocks. With a block's index it is the cache key."""

    filename: str
    origin: str
    """Tells apart unrelated files of one name, such as those of two servers. Removal covers all origins."""
    signature: str
    size: int
    block_size: int

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.encode())

    def block_length(self, index: int) -> int:
        return min(self.block_size, self.size - index * self.block_size)


def block_name(digest: str, index: int) -> str:
    """The path of a block below the blocks folder. Runs of 64 neighbours share one of 256 folders."""
    return f"{(int(digest[:2], 16) + (index >> 6)) & 255:02x}/{digest}-{index}"


@dataclass(frozen=True)
class Scan:
    """Marks reads as repeated passes over data that may not fit in the cache.

    Plain LRU would evict each block just before its next use. A scan's blocks only displace blocks
    that nobody has used since `began`; after that they pass through a short probation queue.
    """

    tag: str
    """The same in every process and run that reads the same data."""
    began: float = field(default_factory=time.time)
