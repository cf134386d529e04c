"""Lists, checks and repairs the disk tier. All of it is safe while other processes use the folder."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tfio_cache import blockfile
from tfio_cache.database import row_for
from tfio_cache.disk import DiskTier
from tfio_cache.keys import block_name
from tfio_cache.ledger import STEP_BLOCKS, Ledger, Row


class CachedVersion(NamedTuple):
    """The blocks of one version of a file, at one block size."""

    filename: str
    digest: str
    size: int
    cached_bytes: int
    blocks: int
    fetched_at: float
    """Of the oldest block."""
    used_at: float
    """Of the block used last."""

    @property
    def share(self) -> float:
        return self.cached_bytes / max(self.size, 1)


@dataclass
class Verdict:
    sound_blocks: int = 0
    sound_bytes: int = 0
    unwritten_blocks: int = 0
    """Listed in the ledger without a file: a write is under way, or was killed. That is not damage."""
    bad_blocks: dict[str, str] = field(default_factory=dict)
    """What is wrong with each, by name."""
    ledger_faults: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return [*self.bad_blocks.values(), *self.ledger_faults]


@contextmanager
def _snapshot(disk: DiskTier) -> Iterator[sqlite3.Connection]:
    """A private copy of the ledger, since a long query on the real one would lock writers out."""
    with closing(sqlite3.connect("")) as copy:
        disk.command(lambda ledger: ledger.sql("SELECT 1 FROM totals").connection.backup(copy), write=False)
        yield copy


def cached_versions(disk: DiskTier) -> list[CachedVersion]:
    """By filename."""
    query = """SELECT filename, substr(name, 4, 32), file_size, sum(length), count(*), min(fetched_at),
        max(used_at) FROM blocks GROUP BY 1, 2 ORDER BY 1, 2"""
    with _snapshot(disk) as copy:
        try:
            return [CachedVersion(*row) for row in copy.execute(query)]
        except sqlite3.Error as error:
            raise OSError(f"the ledger in {disk.folder.path} is damaged: {error}") from error


def filenames(disk: DiskTier) -> list[str]:
    """Of the files that have blocks or notes."""
    query = "SELECT filename FROM blocks UNION SELECT filename FROM notes"
    return disk.command(lambda ledger: [name for (name,) in ledger.sql(query)], write=False)


def verify(disk: DiskTier, advance: Callable[[int], None] = lambda _: None) -> Verdict:
    """Checks all data of every block, and that the ledger and the folder agree. Changes nothing."""
    verdict = Verdict()
    with _snapshot(disk) as copy:
        try:
            verdict.ledger_faults = list(_ledger_faults(copy))
        except (sqlite3.Error, UnicodeDecodeError) as error:
            verdict.ledger_faults = [f"the ledger is damaged: {error}"]
        listing = None if verdict.ledger_faults else Ledger(copy)
        verdict.unwritten_blocks = listing.usage().blocks if listing else 0
        for name in disk.database.names_on_disk():
            try:
                found = _read_row(disk, name, whole=True)
            except FileNotFoundError:
                continue
            except OSError as error:
                verdict.bad_blocks[name] = str(error)
            else:
                advance(found.charge)
                # The copy grows old while jobs run, so only the real ledger can convict.
                suspect = listing is not None and _disagreement(listing, found)
                if suspect and (problem := _disagreement_now(disk, name)):
                    verdict.bad_blocks[name] = problem
                else:
                    verdict.sound_blocks += 1
                    verdict.sound_bytes += found.length
            if listing:
                verdict.unwritten_blocks -= len(listing.listed([name]))
    return verdict


def _ledger_faults(copy: sqlite3.Connection) -> Iterator[str]:
    (state,) = copy.execute("PRAGMA integrity_check(1)").fetchone()
    if state != "ok":
        yield f"the ledger is damaged: {state}"
        return
    stated = Ledger(copy).usage()
    blocks, used = copy.execute("SELECT count(*), coalesce(sum(charge), 0) FROM blocks").fetchone()
    if stated[:2] != (blocks, used):
        yield (
            f"the ledger's totals say {stated.blocks} blocks and {stated.used_bytes} bytes, "
            f"but it lists {blocks} and {used}"
        )


def _read_row(disk: DiskTier, name: str, *, whole: bool) -> Row:
    """What the ledger should say of a block's file."""
    found = blockfile.describe(disk.folder.blocks, name, verify=whole)
    if block_name(found.version.digest(), found.block_index) != name:
        raise blockfile.DamagedBlockError(f"block {name} holds another block's data")
    return row_for(found.version, name, found.block_index, found.fetched_at, found.expires_at, 0.0)


def _disagreement(ledger: Ledger, found: Row) -> str | None:
    columns = Row._fields[: Row._fields.index("charge") + 1]
    listed = ledger.sql(f"SELECT {', '.join(columns)} FROM blocks WHERE name = ?", (found.name,)).fetchone()
    if listed is None:
        return f"block {found.name} of {found.filename} is not in the ledger"
    for column, said, true in zip(columns, listed, found, strict=False):
        if said != true:
            return f"block {found.name} has {column} {true!r}, but the ledger says {said!r}"
    return None


def _disagreement_now(disk: DiskTier, name: str) -> str | None:
    """Rows come before files and go after them, so while no one can write, each file must have its row."""

    def check(ledger: Ledger) -> str | None:
        try:
            found = _read_row(disk, name, whole=False)
        except OSError:
            return None
        return _disagreement(ledger, found)

    return disk.command(check)


def repair(disk: DiskTier, verdict: Verdict) -> None:
    """Deletes the bad blocks, and rebuilds a faulty ledger from the folder."""
    if verdict.ledger_faults:
        _rebuild(disk)
    names = list(verdict.bad_blocks)
    for start in range(0, len(names), STEP_BLOCKS):
        batch = names[start : start + STEP_BLOCKS]

        def drop(ledger: Ledger, batch: list[str] = batch) -> None:
            ledger.drop(f"name IN ({','.join('?' * len(batch))})", *batch)
            ledger.dropped[:] = batch

        disk.command(drop)
    disk.stats.damaged_blocks += len(names)


def _rebuild(disk: DiskTier) -> None:
    limit = disk.usage().limit_bytes
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(disk.folder.path, "ledger.sqlite"))
    if limit is not None:
        disk.command(lambda ledger: ledger.set_limit(limit))
