"""What the back-end tests share."""

import random

from tfio.fs import caches
from tfio.fs.storage import Storage

BLOCK = 64 << 10


def payload(size, seed=0):
    return random.Random(seed).randbytes(size)


def small_blocks(options=None, **cache):
    """A storage on which files of a few blocks stay small."""
    return Storage({"cache": {"block_size": BLOCK, **cache}}, options)


def forget_memory(storage):
    """Leaves only what a new process would find: the disk cache."""
    storage.drain()
    caches._caches.clear()
