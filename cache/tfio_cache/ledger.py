"""The disk tier's accounts and eviction policy, as SQL over one connection. It touches no block file."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TypeVar

from tfio_cache.keys import MIB, Scan, Version

T = TypeVar("T")

SCHEMA = (
    """CREATE TABLE blocks (
        name TEXT PRIMARY KEY, filename TEXT, origin TEXT, signature TEXT, file_size INTEGER, length INTEGER,
        charge INTEGER, fetched_at REAL, expires_at REAL, used_at REAL, scan TEXT, probation INTEGER)""",
    "CREATE INDEX by_file ON blocks (filename, origin, signature)",
    "CREATE INDEX by_expiry ON blocks (expires_at)",
    "CREATE INDEX by_use ON blocks (probation, used_at)",
    "CREATE TABLE totals (blocks INTEGER, charge INTEGER, probation INTEGER, notes INTEGER, size_limit)",
    "INSERT INTO totals VALUES (0, 0, 0, 0, NULL)",
    """CREATE TRIGGER block_added AFTER INSERT ON blocks BEGIN UPDATE totals SET blocks = blocks + 1,
        charge = charge + new.charge, probation = probation + new.probation * new.charge; END""",
    """CREATE TRIGGER block_removed AFTER DELETE ON blocks BEGIN UPDATE totals SET blocks = blocks - 1,
        charge = charge - old.charge, probation = probation - old.probation * old.charge; END""",
    "CREATE TABLE counters (name TEXT PRIMARY KEY, value)",
    "CREATE TABLE notes (filename TEXT, kind TEXT, value BLOB, stored_at REAL, UNIQUE (filename, kind))",
    """CREATE TRIGGER note_added AFTER INSERT ON notes BEGIN
        UPDATE totals SET notes = notes + length(new.value) + 2 * length(new.filename) + 100; END""",
    """CREATE TRIGGER note_removed AFTER DELETE ON notes BEGIN
        UPDATE totals SET notes = notes - length(old.value) - 2 * length(old.filename) - 100; END""",
)
NOTES_BYTES = 64 * MIB
STEP_BLOCKS = 512
"""About the most that one call drops, since others wait for the transaction. Fewer means that it is done."""
_MAX_PROBATION_BYTES = 512 * MIB


class Row(NamedTuple):
    name: str
    filename: str
    origin: str
    signature: str
    file_size: int
    length: int
    charge: int
    """What the block costs on disk."""
    fetched_at: float
    expires_at: float
    used_at: float


class Usage(NamedTuple):
    blocks: int
    used_bytes: int
    limit_bytes: int | None


def groups(items: Iterable[T]) -> Iterator[list[T]]:
    """SQLite gives up the interpreter lock for each statement and row, so statements take many rows."""
    rest = iter(items)
    while group := list(islice(rest, 64)):
        yield group


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


def storable(values: Iterable[object]) -> list[Any]:
    """Escapes what SQLite refuses: the surrogates that stand for a name's bytes if it is not UTF-8."""
    return [v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for v in values]


def _lost() -> NoReturn:
    """Eviction would pick the same row for ever."""
    raise sqlite3.DatabaseError("a block in an index is not in the table")


class Ledger:
    """The caller holds a transaction, and unlinks the names in `dropped` before it commits."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self._many = connection.executemany
        self.dropped: list[str] = []
        self._scans: set[Scan] = set()

    def sql(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        try:
            return self._execute(statement, values)
        except UnicodeEncodeError:
            return self._execute(statement, storable(values))

    def create(self) -> None:
        for statement in SCHEMA:
            self.sql(statement)

    def usage(self) -> Usage:
        found = self.sql("SELECT blocks, charge, size_limit FROM totals").fetchone()
        if found is None or not all(isinstance(n, int) and n >= 0 for n in (*found[:2], found[2] or 0)):
            raise sqlite3.DatabaseError("the totals are damaged")
        return Usage(*found)

    def set_limit(self, limit_bytes: int) -> None:
        self.sql("UPDATE totals SET size_limit = ?", (limit_bytes,))

    def insert(self, rows: Iterable[Row], scan: Scan | None = None, probation: bool = False) -> None:
        extra = (scan and scan.tag, probation)
        for group in groups(rows):
            values = ",".join(["(?,?,?,?,?,?,?,?,?,?,?,?)"] * len(group))
            self.sql(
                f"INSERT OR IGNORE INTO blocks VALUES {values}", [v for row in group for v in row + extra]
            )

    def listed(self, names: Iterable[str]) -> set[str]:
        """Those of the names that have a row."""
        query = "SELECT group_concat(name) FROM blocks WHERE name IN ({})"
        found = (self.sql(query.format(_marks(group)), group).fetchone()[0] for group in groups(names))
        return {name for text in found if text for name in text.split(",")}

    def _delete(self, names: Iterable[str]) -> int:
        query = "DELETE FROM blocks WHERE name IN ({})"
        return sum(self.sql(query.format(_marks(group)), group).rowcount for group in groups(names))

    def touch(self, uses: Iterable[tuple[str, float]]) -> None:
        self._many("UPDATE blocks SET used_at = ?2 WHERE name = ?1 AND used_at < ?2", uses)

    def reserve_all(self, rows: Sequence[Row], limit_bytes: int, scan: Scan | None = None) -> None:
        """Like `reserve` for each row in turn."""
        total = sum(row.charge for row in rows)
        self._delete(row.name for row in rows)
        if total <= limit_bytes and (scan is None or self.usage().used_bytes + total <= limit_bytes // 2):
            self.trim(limit_bytes - total)
            self.insert(rows, scan)
        else:
            for row in rows:
                self.reserve(row, limit_bytes, scan)

    def reserve(self, row: Row, limit_bytes: int, scan: Scan | None = None) -> bool:
        """Makes room for a block and records it. False if it is larger than the limit."""
        if row.charge > limit_bytes:
            return False
        self._delete([row.name])
        if scan is None:
            self.trim(limit_bytes - row.charge)
            self.insert([row])
            return True
        if scan not in self._scans:
            # What an earlier run of this scan kept counts as in use, though this run has yet to reach it.
            self._scans.add(scan)
            self.sql(
                "UPDATE blocks SET used_at = ?1 WHERE scan = ?2 AND used_at < ?1", (scan.began, scan.tag)
            )
        # Probation lets the processes that read a block at about the same time share one fetch.
        allowance = min(limit_bytes // 32, _MAX_PROBATION_BYTES)
        probation = False
        while True:
            used, on_probation = self.sql("SELECT charge, probation FROM totals").fetchone()
            if used + row.charge <= limit_bytes:
                break
            if not probation and self._evict(1, "probation = 0 AND used_at < ?", scan.began):
                continue
            probation = True
            self._evict_any(1, probation_first=on_probation + row.charge > allowance)
        # Room left by an uneven eviction must not turn the queue into permanent residents.
        probation = probation or (on_probation > 0 and used + row.charge > limit_bytes - allowance)
        self.insert([row], scan, probation)
        return True

    def trim(self, limit_bytes: int) -> None:
        while self.shrink(limit_bytes) >= STEP_BLOCKS:
            pass

    def shrink(self, limit_bytes: int) -> int:
        """One step of `trim`."""
        dropped = 0
        while dropped < STEP_BLOCKS and (excess := self.usage().used_bytes - limit_bytes) > 0:
            dropped += self._evict_any(excess, probation_first=True)
        return dropped

    def _evict_any(self, size_bytes: int, *, probation_first: bool) -> int:
        for probation in (probation_first, not probation_first):
            if dropped := self._evict(size_bytes, "probation = ?", probation):
                return dropped
        raise sqlite3.DatabaseError("the totals count blocks that are not listed")

    def _evict(self, size_bytes: int, condition: str, value: float) -> int:
        """Drops the least recently used blocks that meet a condition, until they make up this size."""
        names = []
        rows = self.sql(f"SELECT name, charge FROM blocks WHERE {condition} ORDER BY used_at", (value,))
        for name, charge in islice(rows, STEP_BLOCKS):
            names.append(name)
            if (size_bytes := size_bytes - charge) <= 0:
                break
        rows.close()
        return self._drop_names(names)

    def drop(self, condition: str, *values: object) -> int:
        """One step of dropping the blocks that meet an SQL condition. Says how many."""
        rows = self.sql(f"SELECT name FROM blocks WHERE {condition} LIMIT {STEP_BLOCKS}", values)
        return self._drop_names([name for (name,) in rows])

    def _drop_names(self, names: list[str]) -> int:
        if self._delete(names) != len(names):
            _lost()
        self.dropped += names
        return len(names)

    def drop_other_signatures(self, version: Version, fetched_before: float) -> int:
        # Two ranges instead of != keep the index from walking this signature's own blocks.
        condition = "filename = ? AND origin = ? AND signature {} ? AND fetched_at <= ?"
        return sum(self.drop(condition.format(op), *version[:3], fetched_before) for op in "<>")

    def knows(self, filename: str) -> bool:
        query = " UNION ALL ".join(f"SELECT 1 FROM {t} WHERE filename = ?1" for t in ("blocks", "notes"))
        return self.sql(f"{query} LIMIT 1", (filename,)).fetchone() is not None

    def forget(self, filenames: Sequence[str]) -> int:
        """Drops some files' notes, and one step of their blocks, which it counts."""
        condition = f"filename IN ({_marks(filenames)})"
        self.sql(f"DELETE FROM notes WHERE {condition}", filenames)
        return self.drop(condition, *filenames)

    def clear(self) -> int:
        """Drops all notes and blocks, and counts the blocks. Their names are not put in `dropped`."""
        self.sql("DELETE FROM notes")
        return self.sql("DELETE FROM blocks").rowcount

    def expire(self, filename: str) -> int:
        """Drops one step of a file's blocks. Pruning, which it leaves one expired block, drops the rest."""
        dropped = self.drop("filename = ?", filename)
        first = "SELECT rowid FROM blocks WHERE filename = ? LIMIT 1"
        self.sql(f"UPDATE blocks SET expires_at = ? WHERE rowid = ({first})", (-math.inf, filename))
        return dropped

    def has_expired(self, now: float) -> bool:
        return self.sql("SELECT 1 FROM blocks WHERE expires_at < ? LIMIT 1", (now,)).fetchone() is not None

    def prune(self, now: float) -> int:
        """One step of dropping each file that has an expired block."""
        query = "SELECT rowid, filename FROM blocks WHERE expires_at < ? ORDER BY expires_at LIMIT 1"
        dropped = 0
        while dropped < STEP_BLOCKS and (expired := self.sql(query, (now,)).fetchone()):
            # That block goes last, so that the next step finds the same file.
            dropped += self.drop("rowid != ? AND filename = ?", *expired)
            if dropped < STEP_BLOCKS:
                dropped += self.drop("rowid = ?", expired[0]) or _lost()
        return dropped

    def note(self, filename: str, kind: str) -> tuple[bytes, float] | None:
        query = "SELECT value, stored_at FROM notes WHERE filename = ? AND kind = ?"
        found: tuple[bytes, float] | None = self.sql(query, (filename, kind)).fetchone()
        return found

    def put_notes(self, notes: Sequence[tuple[str, str, bytes, float]]) -> None:
        """Stores (filename, kind, value, time) rows; the oldest make room."""
        rows = list(map(storable, notes))
        self._many("DELETE FROM notes WHERE filename = ? AND kind = ?", (row[:2] for row in rows))
        self._many("INSERT OR IGNORE INTO notes VALUES (?,?,?,?)", rows)
        while self.sql("SELECT notes FROM totals").fetchone()[0] > NOTES_BYTES:
            if not self.sql("DELETE FROM notes WHERE rowid = (SELECT min(rowid) FROM notes)").rowcount:
                raise sqlite3.DatabaseError("the totals count notes that are not listed")
