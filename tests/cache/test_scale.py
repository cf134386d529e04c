"""The work of a read does not grow with the cache. The benchmarks time this at a million blocks."""

import sqlite3
import threading

import pytest

from tests.cache.support import BLOCK, ON_DISK, Origin
from tfio_cache import BlockCache, database, writer
from tfio_cache.keys import NEVER, Version, block_name
from tfio_cache.ledger import Row


def ledger_steps(folder, blocks, monkeypatch):
    """SQLite's instructions for a new process's miss, hit, pruning and removal in a full cache."""
    old = BlockCache(folder, disk_bytes=blocks * ON_DISK)
    versions = [Version(f"old-{number}", "", "v1", 100, 1) for number in range(blocks // 100)]
    names = ((v, block_name(digest, i)) for v in versions for digest in [v.digest()] for i in range(100))
    rows = (Row(name, *version[:4], 1, ON_DISK, 0, NEVER, 0) for version, name in names)
    old.disk.command(lambda ledger: (ledger.insert(rows), old.disk.limit(ledger)))
    old.disk.database.disconnect()
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", counting)
        patch.setattr(BlockCache, "start_chores", lambda _: None)
        patch.setattr(database.Database, "names_on_disk", lambda _: pytest.fail("listed the folder"))
        origin, cache = Origin(10 * BLOCK), BlockCache(folder, memory_bytes=0, block_bytes=BLOCK)
        for _ in range(2):
            origin.check(cache)
        assert (len(origin.calls), cache.prune(), cache.stats().evicted_for_space) == (1, 0, 10)
        assert cache.remove_file("a") == 10
    return len(steps)


def test_a_new_process_does_no_more_in_a_cache_of_100000_blocks(tmp_path, monkeypatch):
    few, many = (ledger_steps(tmp_path / str(blocks), blocks, monkeypatch) for blocks in (100, 100_000))
    assert 0 < many <= 1.1 * few


def test_tiny_files_do_not_pile_up_claims_behind_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_QUEUED", 8)
    monkeypatch.setattr(writer, "_GROUP_BLOCKS", 1)
    cache, origin, claims = BlockCache(tmp_path, connections=4), Origin(1), []
    fetched, store = threading.Semaphore(0), cache.disk.store
    origin.hook = fetched.release

    def store_slowly(deliveries):
        while fetched.acquire(timeout=0.002):  # Only once no more fetches come.
            pass
        claims.append(len(cache.disk.folder._claimed))
        return store(deliveries)

    monkeypatch.setattr(cache.disk, "store", store_slowly)
    files = [origin.open(cache, str(number)) for number in range(200)]
    for file in files:
        file.prefetch(0, 1)
    assert [file.read(0, 1) for file in files] == [origin.data] * 200
    cache.finish()
    assert len(claims) == 200 and max(claims) <= 8 + 4 + writer._MOST_THREADS
