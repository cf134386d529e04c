"""Keeps the ledger's SQLite file usable through contention, damage, deletion and forks."""

from __future__ import annotations

import errno
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from tfio_cache import blockfile
from tfio_cache.folder import Folder
from tfio_cache.holdings import DESCRIPTORS
from tfio_cache.keys import Version, block_name
from tfio_cache.ledger import Ledger, Row, storable

T = TypeVar("T")

TEMPORARY = ".tmp"
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""Errors that say nothing about the file."""
LONGEST_PAUSE_SECONDS = 0.01
"""Between two tries to get the ledger."""
_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}-\d+")
_DISK_UNIT_BYTES = 4096
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
_NOT_DAMAGE = (
    *_BUSY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)

# One lock for all folders, held across a fork, so that no transaction or connection crosses one.
_lock = threading.RLock()
_connected: set[Database] = set()


def charge(length: int, key: bytes) -> int:
    """What a block of this length takes on disk."""
    return -(-blockfile.file_bytes(length, key) // _DISK_UNIT_BYTES) * _DISK_UNIT_BYTES


def row_for(
    version: Version, name: str, index: int, fetched_at: float, expires_at: float, used_at: float
) -> Row:
    length = version.block_length(index)
    cost = charge(length, version.encode())
    return Row._make([name, *storable(version[:4]), length, cost, fetched_at, expires_at, used_at])


class Database:
    """Safe across threads, processes and forks."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = os.path.join(folder.path, "ledger.sqlite")
        self._open: tuple[sqlite3.Connection, Ledger, int] | None = None  # Under _lock; with the inode.

    def run(self, action: Callable[[Ledger], T], *, wait_seconds: float, write: bool = True) -> T:
        """Runs `action` in one transaction. Raises `TimeoutError` if the ledger stays busy, or `OSError`."""
        deadline = time.monotonic() + wait_seconds
        pause = 0.0005
        rebuilt = False
        while True:
            try:
                if not _lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
                    raise TimeoutError(f"{self._path} is busy")
                return self._transact(action, write)
            except (sqlite3.Error, UnicodeDecodeError, TypeError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 255
                if code not in _BUSY:
                    self._recover(damaged=code not in _NOT_DAMAGE)
                    if rebuilt:
                        raise OSError(f"{self._path}: {error}") from error
                    rebuilt = True
                elif time.monotonic() > deadline:
                    raise TimeoutError(f"{self._path} is locked by another process") from error
            finally:
                try:  # noqa: SIM105  # Ctrl-C could land in a call to `suppress`, before the release.
                    _lock.release()
                except RuntimeError:  # It was not acquired.
                    pass
            # SQLite's own wait would hold the lock that a fork needs, and backs off too far to be fair.
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _transact(self, action: Callable[[Ledger], T], write: bool) -> T:
        connection, ledger = self._connect()
        try:
            ledger.dropped.clear()
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            result = action(ledger)
            # Files go first: a kill then leaves rows without files, which cost nothing and age out.
            for name in ledger.dropped:
                self.unlink(name)
            connection.commit()
            if dropped := set(ledger.dropped):
                DESCRIPTORS.discard_if(lambda block: block.name in dropped)
            return result
        finally:
            connection.rollback()
            ledger.dropped.clear()

    def unlink(self, name: str) -> None:
        """Deletes a block's files. The temporary one goes first, so a writer cannot publish it after."""
        if _NAME.fullmatch(name):  # A damaged row must not name a path outside the folder.
            for suffix in (TEMPORARY, ""):
                with suppress(FileNotFoundError):
                    os.unlink(self._folder.blocks + name + suffix)

    def _inode(self) -> int | None:
        try:
            return os.stat(self._path).st_ino
        except FileNotFoundError:
            return None

    def _connect(self) -> tuple[sqlite3.Connection, Ledger]:
        if self._open and self._open[2] == self._inode():
            return self._open[:2]
        self.disconnect()
        self._folder.prepare()
        connection = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            inode = os.stat(self._path).st_ino
            # WAL would map a file, turning damage into SIGBUS. What power loss tears is rebuilt.
            connection.execute("PRAGMA journal_mode = PERSIST")
            connection.execute("PRAGMA journal_size_limit = 1048576")
            connection.execute("PRAGMA synchronous = OFF")
            ledger = Ledger(connection)
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                connection.execute("BEGIN IMMEDIATE")
                if not connection.execute("PRAGMA user_version").fetchone()[0]:
                    ledger.create()
                    ledger.insert(self.survey(self.names_on_disk()))
                    connection.execute("PRAGMA user_version = 1")
                connection.commit()
        except BaseException:
            connection.close()
            raise
        self._open = (connection, ledger, inode)
        _connected.add(self)
        return connection, ledger

    def _recover(self, *, damaged: bool) -> None:
        replaced = self._open is not None and self._open[2] != self._inode()
        self.disconnect()
        if damaged and not replaced:
            for suffix in ("-journal", ""):
                with suppress(FileNotFoundError):
                    os.unlink(self._path + suffix)

    def disconnect(self) -> None:
        with _lock:
            if self._open:
                self._open[0].close()
                self._open = None
                _connected.discard(self)

    def names_on_disk(self) -> Iterator[str]:
        """The name of each block that has a file, finished or not. In order, as the ledger's index is."""
        for folder, below, files in os.walk(self._folder.blocks, onerror=_raise_shortage):
            below.sort()
            names = {f"{os.path.basename(folder)}/{file.removesuffix(TEMPORARY)}" for file in files}
            yield from filter(_NAME.fullmatch, sorted(names))

    def survey(self, names: Iterator[str], *, verify: bool = False) -> Iterator[Row]:
        """Rows for the sound blocks among `names`; the other files are deleted."""
        for name in names:
            try:
                found = blockfile.describe(self._folder.blocks, name, verify=verify)
                if block_name(found.version.digest(), found.block_index) != name:
                    raise blockfile.DamagedBlockError(name)
                used_at = os.stat(self._folder.blocks + name).st_mtime
            except (FileNotFoundError, blockfile.DamagedBlockError):
                self.unlink(name)
            else:
                yield row_for(
                    found.version, name, found.block_index, found.fetched_at, found.expires_at, used_at
                )


def _raise_shortage(error: OSError) -> None:
    if error.errno in SHORTAGES:
        raise error


def _before_fork() -> None:
    _lock.acquire()
    for database in list(_connected):
        database.disconnect()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_after_fork_in_child
)
