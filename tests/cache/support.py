"""A clock and a source of bytes that tests control."""

import random
import threading
from pathlib import Path

KIB = 1024
BLOCK = 16
ON_DISK = 4096
"""What a small block is charged on disk."""


class Clock:
    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


class Origin:
    """A fetch function that records its calls. `hook` runs inside each."""

    def __init__(self, size, seed=0):
        self.data = content(size, seed)
        self.calls = []
        self.hook = None

    def __call__(self, offset, size):
        self.calls.append((offset, size))
        if self.hook:
            self.hook()
        return self.data[offset : offset + size]

    @property
    def offsets(self):
        return [offset for offset, _ in self.calls]

    @property
    def fetched_bytes(self):
        return sum(size for _, size in self.calls)

    def open(self, cache, name="a", signature="v1", **options):
        return cache.open(name, signature, len(self.data), self, **options)

    def check(self, cache, offset=0, size=None, name="a", signature="v1", **options):
        """Reads through a new handle, and compares."""
        size = len(self.data) if size is None else size
        with self.open(cache, name, signature, **options) as file:
            assert file.read(offset, size) == self.data[offset : offset + size]
        cache.finish()


class Gate:
    """As a hook, holds fetches until it is opened."""

    def __init__(self):
        self._entered = threading.Semaphore(0)
        self._opened = threading.Event()

    def __call__(self):
        self._entered.release()
        assert self._opened.wait(60)

    def await_fetch(self):
        assert self._entered.acquire(timeout=60)

    def open(self):
        self._opened.set()


def block_files(directory):
    return sorted(path for path in Path(directory).glob("tfio-v1/blocks/*/*"))


def assert_accounts_match(cache, directory):
    """The ledger lists exactly the files in the folder, and its total is their sum."""
    cache.finish()
    rows = dict(cache.disk.command(lambda ledger: ledger.sql("SELECT name, charge FROM blocks").fetchall()))
    assert set(rows) == {f"{path.parent.name}/{path.name}" for path in block_files(directory)}
    assert sum(rows.values()) == cache.disk.usage().used_bytes
