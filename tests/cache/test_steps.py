"""However many blocks have to go, no transaction drops many: readers wait for it."""

import pytest

from tests.cache.support import BLOCK, ON_DISK, Clock, Origin, assert_accounts_match, block_files
from tfio_cache import BlockCache, database, disk, ledger

STEP = 8
MANY = 10 * STEP


@pytest.fixture
def steps(monkeypatch):
    """How many blocks each transaction has dropped."""
    counts, transact = [], database.Database._transact

    def counting(self, action, write):
        def counted(accounts):
            result = action(accounts)
            counts.append(len(accounts.dropped))
            return result

        return transact(self, counted, write)

    monkeypatch.setattr(database.Database, "_transact", counting)
    monkeypatch.setattr(BlockCache, "start_chores", lambda _: None)
    monkeypatch.setattr(disk, "LONGEST_PAUSE_SECONDS", 0)
    for module in (ledger, disk):
        monkeypatch.setattr(module, "STEP_BLOCKS", STEP)
    return counts


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def make(tmp_path, clock, steps):
    """Makes caches on a folder with one large file, of which one block is older than the others."""

    def make(**options):
        defaults = {"memory_bytes": 0, "block_bytes": BLOCK, "max_age": 10, "clock": clock}
        return BlockCache(tmp_path, **defaults | options)

    origin = Origin(MANY * BLOCK)
    origin.check(make(), 0, 1)
    clock.now = 5
    origin.check(make())
    return make


@pytest.mark.parametrize("command", ["flush", "remove", "prune", "trim"])
def test_a_command_drops_everything_a_step_at_a_time(tmp_path, make, clock, steps, command):
    cache, clock.now = make(disk_bytes=1), 11
    commands = {"flush": cache.flush, "prune": cache.prune, "trim": cache.disk.trim}
    assert commands.get(command, lambda: cache.remove_file("a"))() == MANY
    assert max(steps) <= 2 * STEP
    assert block_files(tmp_path) == []
    assert_accounts_match(cache, tmp_path)


@pytest.mark.parametrize("cause", ["age", "the reader's own age", "a lower limit", "a new version"])
def test_a_read_clears_only_a_step_and_its_block_is_kept(tmp_path, make, clock, steps, cause):
    options = {"a lower limit": {"disk_bytes": 2 * ON_DISK}, "the reader's own age": {"max_age": 1}}
    cache, clock.now = make(**options.get(cause, {})), 11 if cause == "age" else 7
    origin = Origin(MANY * BLOCK)
    how = {"a new version": {"signature": "v2"}, "the reader's own age": {}}.get(cause, {"name": "b"})
    for _ in range(2):
        origin.check(cache, 0, 1, **how)
    assert len(origin.calls) == 1
    assert 0 < max(steps) <= 2 * STEP
    assert len(block_files(tmp_path)) > MANY // 2
    assert cache.disk.over_limit == (cause == "a lower limit")
    cache.prune()
    cache.disk.trim()
    if cause != "a new version":  # The rest of an old version goes with later writes.
        assert len(block_files(tmp_path)) <= 2
    assert_accounts_match(cache, tmp_path)
