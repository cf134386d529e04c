"""Several processes on one folder, some of which die or stop."""

import multiprocessing
import os
import signal
import threading
import weakref

import pytest

from tests.cache.support import KIB, Gate, Origin, assert_accounts_match, block_files
from tfio_cache import BlockCache, blockfile, buffers, inspection

BLOCK = 64 * KIB
CHARGE = BLOCK + 4 * KIB
fork = multiprocessing.get_context("fork")


def make(directory, **options):
    return BlockCache(directory, **{"block_bytes": BLOCK, **options})


def start(target, *args):
    process = fork.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def succeed(*processes):
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def counted(origin):
    """Makes the origin count its bytes across processes."""
    total = fork.Value("q", 0)

    def fetch(offset, size):
        with total.get_lock():
            total.value += size
        return origin(offset, size)

    return fetch, total


def test_eight_processes_fetch_each_block_once(tmp_path):
    origin, together = Origin(200 * BLOCK), fork.Barrier(8)
    fetch, total = counted(origin)

    def read():
        together.wait()
        with make(tmp_path).open("a", "v1", len(origin.data), fetch) as file:
            assert file.read(0, file.size) == origin.data

    succeed(*(start(read) for _ in range(8)))
    assert total.value == len(origin.data)


def test_a_worker_that_never_closes_its_file_still_leaves_its_blocks(tmp_path):
    origin, kept = Origin(50 * BLOCK), []

    def read():
        kept.append(origin.open(make(tmp_path)))
        kept[0].read(0, len(origin.data))

    succeed(start(read))
    origin.check(make(tmp_path))
    assert origin.calls == []


@pytest.mark.parametrize(
    "drop", [lambda cache: cache.remove_file("a"), BlockCache.flush], ids=["rm", "flush"]
)
def test_removal_by_another_process_reaches_the_memory_tier(tmp_path, drop):
    origin, cache = Origin(BLOCK), make(tmp_path)
    origin.check(cache)
    assert cache.memory.used_bytes
    succeed(start(lambda: drop(make(tmp_path))))
    origin.check(cache)
    assert len(origin.calls) == 2


def test_reads_race_with_flushes(tmp_path):
    done = fork.Event()

    def read(number):
        cache = make(tmp_path)
        for file in range(50):
            Origin(2 * BLOCK, seed=number * 50 + file).check(cache, name=f"{number}-{file}")

    def flush():
        cache = make(tmp_path)
        while not done.wait(0.01):
            cache.flush()

    flusher = start(flush)
    succeed(*(start(read, number) for number in range(8)))
    done.set()
    succeed(flusher)
    assert_accounts_match(make(tmp_path), tmp_path)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_waiter_takes_over_from_a_fetcher_that_dies_or_stops(tmp_path, fate):
    origin, fetching = Origin(BLOCK), fork.Event()

    def stall():
        origin.hook = lambda: (fetching.set(), threading.Event().wait())
        origin.check(make(tmp_path))

    holder = start(stall)
    try:
        assert fetching.wait(60)
        cache = make(tmp_path, patience_seconds=0.05 if fate == signal.SIGSTOP else 1e6)
        with origin.open(cache) as file:
            file.prefetch(0, BLOCK)
            os.kill(holder.pid, fate)
            assert file.read(0, BLOCK) == origin.data
    finally:
        holder.kill()
        holder.join()


@pytest.mark.parametrize(
    "step", [(os, "open"), (blockfile, "write"), (os, "rename"), (os, "unlink")], ids=str
)
def test_kills_during_writes_leak_no_disk(tmp_path, step):
    cache = make(tmp_path, disk_bytes=8 * CHARGE, memory_bytes=0)
    Origin(8 * BLOCK).check(cache, name="first")

    def killed(number):
        doomed = make(tmp_path)
        file = Origin(3 * BLOCK).open(doomed, f"doomed-{number}")
        setattr(*step, die)
        file.read(0, file.size)
        doomed.finish()

    for number in range(20):
        process = start(killed, number)
        process.join(60)
        assert process.exitcode == -signal.SIGKILL
        assert sum(path.stat().st_size for path in block_files(tmp_path)) <= 8 * CHARGE
    origin = Origin(8 * BLOCK)
    origin.check(cache, name="last")
    assert_accounts_match(cache, tmp_path)
    assert [path.suffix for path in block_files(tmp_path)] == [""] * 8


def test_clearing_up_after_the_dead_spares_a_live_writers_file(tmp_path):
    writing, go_on, write = fork.Event(), fork.Event(), blockfile.write
    cache, origin = make(tmp_path, disk_bytes=3 * CHARGE), Origin(BLOCK)

    def read(name, at_write):
        blockfile.write = at_write
        origin.check(make(tmp_path), name=name)

    Origin(BLOCK).check(cache, name="first")
    for name in ("dead", "dead too"):
        start(read, name, die).join(60)
    live = start(read, "live", lambda *what: (writing.set(), go_on.wait(60), write(*what)))
    assert writing.wait(60)
    Origin(2 * BLOCK).check(cache, name="new")
    cache.prune()
    assert sorted(path.suffix for path in block_files(tmp_path)) == ["", "", ".tmp"]
    go_on.set()
    succeed(live)
    origin.check(cache, name="live")
    assert origin.calls == []


def test_four_processes_keep_to_one_limit_though_one_is_killed(tmp_path):
    def read(number):
        cache, origin = make(tmp_path, disk_bytes=8 * CHARGE), Origin(100 * BLOCK, number)
        for index in range(100):
            if (number, index) == (0, 50):
                origin.hook = die
            origin.check(cache, index * BLOCK, BLOCK, name=str(number))
            # Under the ledger's lock no file is evicted, so a listing counts nothing twice.
            assert cache.disk.command(lambda _: len({path.stem for path in block_files(tmp_path)})) <= 8 + 4

    killed, *others = (start(read, number) for number in range(4))
    succeed(*others)
    killed.join(60)
    assert killed.exitcode == -signal.SIGKILL
    assert_accounts_match(cache := make(tmp_path), tmp_path)
    assert len(block_files(tmp_path)) <= 8
    Origin(8 * BLOCK).check(cache, name="last")
    assert inspection.filenames(cache.disk) == ["last"]


def test_a_file_opened_before_a_fork_reads_in_both_with_a_fetch_in_flight(tmp_path):
    origin = Origin(8 * BLOCK)
    origin.hook = gate = Gate()
    with origin.open(make(tmp_path)) as file:
        file.prefetch(0, 4 * BLOCK)
        gate.await_fetch()

        def read():
            origin.hook = None
            assert file.read(0, file.size) == origin.data

        child = start(read)
        gate.open()
        assert file.read(0, file.size) == origin.data
        succeed(child)


def test_one_budget_bounds_the_readahead_of_all_files_and_closing_cancels_it(tmp_path):
    origin, cache = Origin(16 * BLOCK), make(tmp_path, readahead_bytes=32 * BLOCK, connections=2)
    origin.hook = gate = Gate()
    files = [origin.open(cache, str(number)) for number in range(300)]
    assert sum(file.prefetch(0, file.size) for file in files) == 32 * BLOCK
    gate.await_fetch()
    gate.await_fetch()
    for file in files:
        file.close()
    gate.open()
    Origin(BLOCK).check(cache, name="last in the queue")
    assert len(origin.calls) == 2


def test_buffers_level_off_at_the_budgets(tmp_path, monkeypatch):
    live, peak = weakref.WeakSet(), 0

    class Watched(bytearray):
        __hash__ = object.__hash__
        __eq__ = object.__eq__

    def allocate(size, reusable):
        nonlocal peak
        live.add(buffer := Watched(size))
        peak = max(peak, len(live))
        return memoryview(buffer)

    monkeypatch.setattr("tfio_cache.loader.allocate", allocate)
    cache = make(tmp_path, memory_bytes=8 * BLOCK, readahead_bytes=8 * BLOCK, connections=2)
    origin, files = Origin(12 * BLOCK), []
    for number in range(200):
        files.append(file := origin.open(cache, str(number)))
        assert file.read(0, 10 * BLOCK + 5) == origin.data[: 10 * BLOCK + 5]
    assert peak <= 8 + 8 + 4 + 4  # The two budgets, blocks being read, and blocks being waited for.


def test_a_pooled_buffer_is_not_reused_while_a_slice_of_it_lives():
    piece = buffers.allocate(1 << 20, reusable=True)[5:8]
    piece[:] = b"abc"
    for _ in range(20):
        buffers.allocate(1 << 20, reusable=True)[:8] = b"overwrit"
    buffers.release_idle()
    assert piece == b"abc"
