"""Ctrl-C, the collector and a shortage of threads strike in the middle of the cache's work."""

import gc
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.cache.support import BLOCK, Origin
from tfio_cache import BlockCache, crew, database, memory
from tfio_cache.holdings import Holdings
from tfio_cache.keys import Version
from tfio_cache.ledger import Ledger
from tfio_cache.stats import Stats

pytestmark = pytest.mark.timeout(20)


def refuse(_):
    raise RuntimeError("can't start new thread")


@contextmanager
def at_step(number, action):
    """Runs `action` at one of the points where a signal or the collector can; lists it if it was reached."""
    steps, reached = iter(range(number)), []

    def watch(frame, event, _):
        ours = frame.f_code.co_filename == __file__ or "contextlib" in frame.f_code.co_filename
        if event in ("call", "c_return") and not ours and not reached and next(steps, None) is None:
            reached.append(number)
            action()

    sys.setprofile(watch)
    try:
        yield reached
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


def test_reads_go_on_where_no_thread_can_start(tmp_path, monkeypatch):
    origin, cache = Origin(8 * BLOCK), BlockCache(tmp_path, block_bytes=BLOCK, connections=1)
    with monkeypatch.context() as patch, origin.open(cache) as file:
        patch.setattr(threading.Thread, "start", refuse)
        file.prefetch(4 * BLOCK, 4 * BLOCK)
        try:
            interrupt()
        except KeyboardInterrupt:  # One that is being handled is not raised again.
            assert file.read(0, 8 * BLOCK) == origin.data
    assert (cache.scheduler.used_bytes, len(cache.scheduler._queue)) == (0, 0)
    origin.check(cache, name="b")


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("name", ["tfio-chores", "tfio-fetch"])
def test_ctrl_c_inside_a_thread_start_is_raised_as_itself(monkeypatch, name, started):
    origin, cache = Origin(BLOCK), BlockCache(block_bytes=BLOCK, connections=1)
    start = threading.Thread.start

    def interrupted(thread):
        if started or thread.name != name:
            start(thread)
        if thread.name == name:
            try:
                interrupt()
            finally:
                raise RuntimeError("release unlocked lock")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            origin.check(cache)
    origin.check(cache, name="b")
    assert cache.scheduler._threads == 1


def test_calls_do_not_pile_up_for_a_copying_thread_that_never_started(monkeypatch):
    monkeypatch.setattr(crew, "_MOST_HELPERS", 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    helpers = crew.Crew()
    assert helpers.share(lambda item: True, range(5)) == set(range(5))
    assert helpers._calls.empty()


@pytest.mark.parametrize("intruder", ["ctrl-c", "collector"])
def test_the_memory_tier_survives_an_intruder_at_any_step(intruder):
    block = memory.MemoryBlock(memoryview(bytes(BLOCK)), 0, 5)
    keys = [(Version(name, "", "v1", BLOCK, BLOCK), b"", 0) for name in "abcdef"]
    for step in range(1000):
        tier = memory.MemoryTier(2 * BLOCK, Stats())
        tier.put(keys[0], block)
        tier.put(keys[1], block)
        action = interrupt if intruder == "ctrl-c" else lambda tier=tier: tier.remove("a") + tier.remove("b")
        with at_step(step, action) as reached:
            tier.put(keys[2], block)
            tier.prune(6)
        for key in keys:
            tier.put(key, block)
        assert tier.get(keys[-1]) is block
        tier.clear()
        assert tier.used_bytes == 0
        if not reached:
            break
    assert 10 < step < 999


def test_ctrl_c_at_any_step_leaves_the_ledger_unlocked(tmp_path):
    ledger = BlockCache(tmp_path).disk.database
    ledger.run(Ledger.usage, wait_seconds=1)
    for step in range(1000):
        with at_step(step, interrupt) as reached:
            ledger.run(Ledger.usage, wait_seconds=1)
        assert not database._lock._is_owned()
        assert not ledger._open[0].in_transaction
        if not reached:
            break
    assert 5 < step < 999


def test_the_collector_may_close_a_file_while_holdings_are_searched():
    holdings, kept, lost = Holdings(10_000), {}, {}

    class Unclosed:
        def __del__(self):
            holdings.discard_all(lost)

    for index in range(5000):
        holdings.add(kept if index else lost, index, index)
    gc.collect()
    garbage = Unclosed()
    garbage.cycle = garbage
    del garbage
    holdings.discard_if(lambda item: item > 1)
    assert kept == {1: 1}
