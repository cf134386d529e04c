"""The cache's own folder, and the two files by which processes coordinate without the ledger."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import stat
import threading
from itertools import takewhile

import xxhash

FOLDER_NAME = "tfio-v1"
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# tfio's block cache. It is safe to delete.\n"
_OUR_NAMES = {"CACHEDIR.TAG", "blocks", "ledger.sqlite", "ledger.sqlite-journal", "locks", "stamps"}
_STAMP_SLOTS = 4096
_STAMP_BYTES = 8


class _Descriptor(io.FileIO):
    """Stays open for as long as anything refers to it, and then closes without a warning."""

    def __del__(self) -> None:
        self.close()


class Folder:
    """One per path and process: closing any descriptor of a file drops all the process's locks on it.

    `locks` is empty; a lock on one of its bytes claims the fetch of one block, and neighbours have
    neighbouring bytes. The kernel frees such locks when their holder dies, and a forked child does not
    inherit them.

    `stamps` is a table of random values, indexed by a hash of the filename. Removing a file replaces its
    stamp, which outdates what any process holds in memory or is about to write. Files that share a slot
    lose only that, not their blocks on disk.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.blocks = os.path.join(path, "blocks", "")
        self._files: tuple[_Descriptor, _Descriptor] | None = None
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._claimed: set[int] = set()  # Under _lock; the kernel does not tell a process's threads apart.

    def prepare(self) -> tuple[_Descriptor, _Descriptor]:
        """Opens the folder, making it first if it is new or was deleted."""
        files = self._files
        if files and os.fstat(files[0].fileno()).st_nlink and os.fstat(files[1].fileno()).st_nlink:
            return files
        with self._lock:
            if self._files is files or self._files is None:
                self._make()
                self._files = (self._open("locks"), self._open("stamps"))
            return self._files

    def _make(self) -> None:
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        found = os.lstat(self.path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "not a folder that this user owns", self.path)
        tag = os.path.join(self.path, "CACHEDIR.TAG")
        if set(os.listdir(self.path)) - _OUR_NAMES and not os.path.exists(tag):
            raise FileExistsError(errno.EEXIST, "holds files that tfio did not make", self.path)
        if found.st_mode & 0o077:
            os.chmod(self.path, 0o700)
        if not os.path.exists(tag):
            with self._open("CACHEDIR.TAG") as file:
                file.write(_TAG)

    def _open(self, name: str) -> _Descriptor:
        return _Descriptor(os.open(os.path.join(self.path, name), os.O_RDWR | os.O_CREAT, 0o600), "r+")

    def stamp(self, filename: str) -> bytes:
        files = self._files
        if not (files and os.fstat(files[1].fileno()).st_nlink):
            files = self.prepare()
        return os.pread(files[1].fileno(), _STAMP_BYTES, _slot(filename)).ljust(_STAMP_BYTES, b"\0")

    def restamp(self, filename: str | None) -> None:
        """Replaces one file's stamp, or with None all stamps."""
        offset, count = (0, _STAMP_SLOTS) if filename is None else (_slot(filename), 1)
        os.pwrite(self.prepare()[1].fileno(), os.urandom(count * _STAMP_BYTES), offset)

    def claim(self, digest: str, blocks: range) -> range:
        """Tries to become the only fetcher of some blocks on this host; gives the first ones, that it got."""
        locks, base = (self._files or self.prepare())[0], _lock_offset(digest)
        with self._lock:
            blocks = blocks[: sum(1 for _ in takewhile(lambda i: base + i not in self._claimed, blocks))]
            while blocks:
                try:
                    fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, len(blocks), base + blocks.start)
                    break
                except (BlockingIOError, PermissionError):
                    blocks = blocks[: len(blocks) // 2]
            self._claimed.update(base + index for index in blocks)
            return blocks

    def release(self, digest: str, blocks: range) -> None:
        base = _lock_offset(digest)
        with self._lock:
            if blocks and base + blocks.start in self._claimed and self._files:
                self._claimed.difference_update(base + index for index in blocks)
                fcntl.lockf(self._files[0], fcntl.LOCK_UN, len(blocks), base + blocks.start)


def _slot(filename: str) -> int:
    return xxhash.xxh3_64_intdigest(filename.encode(errors="surrogatepass")) % _STAMP_SLOTS * _STAMP_BYTES


def _lock_offset(digest: str) -> int:
    return int(digest[:15], 16)
