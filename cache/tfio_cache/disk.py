"""The disk tier: one checksummed file per block, shared by all the processes of one user."""

from __future__ import annotations

import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from tfio_cache import blockfile
from tfio_cache.blockfile import BlockFile
from tfio_cache.database import LONGEST_PAUSE_SECONDS, SHORTAGES, TEMPORARY, Database, row_for
from tfio_cache.folder import FOLDER_NAME, Folder
from tfio_cache.holdings import DESCRIPTORS
from tfio_cache.keys import Clock, Scan, Version
from tfio_cache.ledger import STEP_BLOCKS, Ledger, Row, Usage, groups
from tfio_cache.process import reset_after_fork
from tfio_cache.stats import Stats

T = TypeVar("T")
log = logging.getLogger("tfio.cache")

_DEFAULT_LIMIT_BYTES = 100 << 30
_READER_WAIT_SECONDS = 2.0  # How long reading may be held up by a ledger that a stopped process has locked.
_COMMAND_WAIT_SECONDS = 30.0
_REST_SECONDS = 5.0  # How long the ledger is left alone after such a wait.

_folders: dict[str, tuple[Folder, Database]] = {}


class Block(NamedTuple):
    name: str
    block_index: int
    data: memoryview


class Delivery(NamedTuple):
    """The blocks of one request."""

    version: Version
    blocks: list[Block]
    stamp: bytes
    """The file's removal stamp before the request; if it has changed since, the blocks are not kept."""
    fetched_at: float
    expires_at: float
    scan: Scan | None
    current_at: float | None
    """When the store last confirmed this version, if it did; the file's older versions are then dropped."""


class DiskTier:
    """Safe across threads and forks.

    The methods that serve reads never raise: they warn once and act as an empty cache. `command` and what
    builds on it raise `OSError`, since whoever asks for a removal needs to know that it failed.
    """

    def __init__(self, directory: str, limit_bytes: int | None, clock: Clock, stats: Stats) -> None:
        path = os.path.join(os.path.realpath(directory), FOLDER_NAME)
        folder = Folder(path)
        self.folder, self.database = _folders.setdefault(path, (folder, Database(folder)))
        reset_after_fork(self.folder)
        self.stats = stats
        self.used_at: dict[str, float] = {}
        """When blocks were last hit, until the ledger is told."""
        self.over_limit = False
        """The last write found more to evict than it had time for."""
        self._asked_limit = limit_bytes
        self._limit_stored = False
        self._room_bytes = 0
        self._clock = clock
        self._warned = False
        self._rest_until = 0.0

    def warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "cache in %s: %s; what it cannot serve comes from the store", self.folder.path, str(error)
            )

    def command(self, action: Callable[[Ledger], T], *, write: bool = True) -> T:
        return self.database.run(action, wait_seconds=_COMMAND_WAIT_SECONDS, write=write)

    def in_steps(self, step: Callable[[Ledger], int]) -> int:
        """Repeats a command that drops blocks, letting others in between, and counts the blocks."""
        total = dropped = self.command(step)
        while dropped >= STEP_BLOCKS:
            time.sleep(LONGEST_PAUSE_SECONDS)
            total += (dropped := self.command(step))
        return total

    def attempt(self, action: Callable[[Ledger], T], *, write: bool = True) -> T | None:
        """Like `command`, but gives up soon and returns None."""
        if time.monotonic() < self._rest_until:
            return None
        try:
            return self.database.run(action, wait_seconds=_READER_WAIT_SECONDS, write=write)
        except OSError as error:
            if isinstance(error, TimeoutError):
                self._rest_until = time.monotonic() + _REST_SECONDS
            self.warn(error)
            return None

    def stamp(self, filename: str) -> bytes | None:
        """The file's removal stamp, or None if the folder cannot be used."""
        try:
            return self.folder.stamp(filename)
        except OSError as error:
            self.warn(error)
            return None

    def claim(self, digest: str, blocks: range) -> range:
        """Claims a leading part of the blocks: none, if another fetch on this host has the first."""
        try:
            return self.folder.claim(digest, blocks)
        except OSError as error:
            self.warn(error)
            return blocks

    def holds(self, name: str) -> bool:
        return os.access(self.folder.blocks + name, os.F_OK)

    def open(self, name: str, key: bytes, index: int, length: int) -> BlockFile | None:
        try:
            return BlockFile(self.folder.blocks, name, key, index, length)
        except FileNotFoundError:
            return None
        except OSError as error:
            self.reject(name, error)
            return None

    def usable(self, name: str, key: bytes, index: int, version: Version, max_age: float) -> bool:
        """Whether a block's file is whole and young enough."""
        try:
            block = BlockFile(self.folder.blocks, name, key, index, version.block_length(index))
            block.readinto(0, memoryview(bytearray(block.length)))
        except OSError:
            return False
        return self._clock() <= min(block.expires_at, block.fetched_at + max_age)

    def reject(self, name: str, error: OSError) -> None:
        """Deletes a block that could not be read, unless the process was merely short of something."""
        self.warn(error)
        if error.errno in SHORTAGES:
            DESCRIPTORS.discard_if(lambda _: True)  # The fetch that follows may need one for its socket.
            return
        self.stats.damaged_blocks += 1
        with suppress(OSError):
            os.unlink(self.folder.blocks + name)

    def limit(self, ledger: Ledger) -> int:
        """The folder's limit. One that this process was given replaces the stored one, once."""
        stored = ledger.usage().limit_bytes
        if stored is not None and (self._limit_stored or self._asked_limit is None):
            return stored
        limit = self._asked_limit or min(shutil.disk_usage(self.folder.path).free // 4, _DEFAULT_LIMIT_BYTES)
        ledger.set_limit(limit)
        return limit

    def usage(self) -> Usage:
        found = self.command(Ledger.usage, write=False)
        if found.limit_bytes is None:
            return found._replace(limit_bytes=self.command(self.limit))
        return (
            found
            if self._limit_stored
            else found._replace(limit_bytes=self._asked_limit or found.limit_bytes)
        )

    def keeps_readahead(self, readahead_bytes: int, scan: Scan | None) -> bool:
        """Whether a block just stored will very likely still be there when its reader arrives."""
        return scan is None and self._room_bytes >= 4 * readahead_bytes

    def store(self, deliveries: Sequence[Delivery]) -> list[bool]:
        """Keeps fetched blocks, and says for each delivery whether all of its blocks were kept."""
        published: set[str] = set()
        # Rows come before files, so that a kill leaves no file uncounted.
        if names := self.attempt(lambda ledger: self._reserve(ledger, deliveries)):
            self._limit_stored = True
            try:
                self._publish(deliveries, names, published)
            except OSError as error:
                self.warn(error)
            if unpublished := [name for name in names if name not in published]:
                for name in unpublished:
                    with suppress(OSError):
                        os.unlink(self.folder.blocks + name + TEMPORARY)
                self.attempt(lambda ledger: [ledger.drop("name = ?", name) for name in unpublished])
        return [all(block.name in published for block in delivery.blocks) for delivery in deliveries]

    def _reserve(self, ledger: Ledger, deliveries: Sequence[Delivery]) -> set[str]:
        self._record_uses(ledger)
        self.stats.evicted_for_age += ledger.prune(self._clock())
        for version, current_at in {(d.version, d.current_at) for d in deliveries}:
            if current_at is not None:
                self.stats.evicted_by_removal += ledger.drop_other_signatures(version, current_at)
        before = len(ledger.dropped)
        self.over_limit = self._shrink(ledger) >= STEP_BLOCKS
        # While a large excess is worked off, a new block only takes an old one's place.
        room_bytes = max(self._room_bytes, ledger.usage().used_bytes)
        rows: dict[Scan | None, dict[str, Row]] = {}
        for delivery in deliveries:
            for name, index, _ in delivery.blocks:
                row = row_for(
                    delivery.version, name, index, delivery.fetched_at, delivery.expires_at, time.time()
                )
                rows.setdefault(delivery.scan, {})[name] = row
        for scan, its_rows in rows.items():
            ledger.reserve_all(list(its_rows.values()), room_bytes, scan)
        self.stats.evicted_for_space += len(ledger.dropped) - before
        return ledger.listed(name for its_rows in rows.values() for name in its_rows)

    def _publish(self, deliveries: Sequence[Delivery], names: set[str], published: set[str]) -> None:
        self.folder.prepare()  # Reads notice only the loss of the stamps.
        with ExitStack() as stack:
            fds = {name: self._create(self.folder.blocks + name + TEMPORARY, stack) for name in names}
            # From here on, an eviction or removal finds the temporary file and so stops the rename.
            listed = self.attempt(lambda ledger: ledger.listed(names), write=False) or set()
            for delivery in deliveries:
                if self.folder.stamp(delivery.version.filename) != delivery.stamp:
                    continue
                key = delivery.version.encode()
                for name, index, data in delivery.blocks:
                    if name in listed and name not in published:
                        blockfile.write(fds[name], data, key, index, delivery.fetched_at, delivery.expires_at)
                        with suppress(FileNotFoundError):
                            os.rename(self.folder.blocks + name + TEMPORARY, self.folder.blocks + name)
                            published.add(name)

    def _create(self, path: str, stack: ExitStack) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        try:
            fd = os.open(path, flags, 0o600)
        except FileNotFoundError:
            self.folder.prepare()
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            fd = os.open(path, flags, 0o600)
        stack.callback(os.close, fd)
        return fd

    def _record_uses(self, ledger: Ledger) -> None:
        uses, self.used_at = self.used_at, {}
        ledger.touch(list(uses.copy().items()))

    def sync(self) -> None:
        """Tells the ledger of recent hits."""
        if self.used_at:
            self.attempt(self._record_uses)
            self.used_at = {}

    def remove(self, filenames: Sequence[str]) -> int:
        """Deletes files' blocks and notes, and says how many blocks went."""
        for filename in filenames:
            self.folder.restamp(filename)
        # Rows added after this look are dropped by their writer, which sees the new stamp.
        known = self.command(lambda ledger: list(filter(ledger.knows, filenames)), write=False)
        return sum(self.in_steps(partial(Ledger.forget, filenames=group)) for group in groups(known))

    def clear(self) -> int:
        self.folder.restamp(None)

        def drop_rest(ledger: Ledger) -> int:
            dropped = ledger.clear()
            ledger.dropped[:] = self.database.names_on_disk()
            return dropped

        return self.in_steps(lambda ledger: ledger.drop("true")) + self.command(drop_rest)

    def room_bytes(self, usage: Usage) -> int:
        """The most that the disk has room for, whatever the limit: a twentieth of it stays free."""
        disk = shutil.disk_usage(self.folder.path)
        return max(0, usage.used_bytes + disk.free - disk.total // 20)

    def trim(self) -> int:
        """Evicts what exceeds the limit or the room, and counts the blocks."""
        self.over_limit = False
        return self.in_steps(self._shrink)

    def _shrink(self, ledger: Ledger) -> int:
        self._room_bytes = min(self.limit(ledger), self.room_bytes(ledger.usage()))
        return ledger.shrink(self._room_bytes)
