"""What both tiers promise, on an injected clock."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cache.support import BLOCK, ON_DISK, Clock, Gate, Origin, block_files
from tfio_cache import NEVER, BlockCache, Scan, ShortFetchError


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(params=["memory", "disk"])
def make(request, tmp_path, clock):
    """Makes a cache of one tier that holds so many blocks."""

    def make(blocks, block_bytes=BLOCK, max_age=NEVER):
        options = {"block_bytes": block_bytes, "max_age": max_age, "clock": clock}
        if request.param == "memory":
            return BlockCache(memory_bytes=blocks * block_bytes, **options)
        return BlockCache(tmp_path, memory_bytes=0, disk_bytes=blocks * ON_DISK, **options)

    return make


def held_blocks(cache):
    return cache.disk.usage().blocks if cache.disk else cache.memory.used_bytes // cache.block_bytes


def test_a_cache_of_no_size_fetches_every_time(make):
    origin, cache = Origin(64), make(0)
    origin.check(cache, 0, 16)
    origin.check(cache, 0, 16)
    assert origin.offsets == [0, 0]


def test_a_block_size_of_zero_is_refused():
    with pytest.raises(ValueError, match="must be 1 to"):
        BlockCache(block_bytes=0)


def test_a_new_signature_fetches_again_and_drops_the_old_blocks(make):
    origin, cache = Origin(16), make(4)
    counts = []
    for signature in ("123", "123", "321"):
        origin.check(cache, signature=signature)
        counts.append(len(origin.calls))
    assert counts == [1, 1, 2]
    assert held_blocks(cache) == 1


def test_a_signature_that_was_not_just_confirmed_drops_nothing(make):
    new, old, cache = Origin(16, 1), Origin(16, 2), make(4)
    new.check(cache, signature="new")
    old.check(cache, signature="old", fresh=False)
    new.check(cache, signature="new", fresh=False)
    assert len(new.calls) == 1


def test_files_of_one_name_from_two_origins_are_both_kept(make):
    here, there, cache = Origin(16, 1), Origin(16, 2), make(4)
    for _ in range(2):
        here.check(cache, origin="here", signature="1")
        there.check(cache, origin="there", signature="2")
    assert len(here.calls) == len(there.calls) == 1


def test_a_read_larger_than_the_cache_is_served(make):
    origin, cache = Origin(1024), make(2)
    origin.check(cache, 42, 900)
    assert held_blocks(cache) <= 2


def test_a_block_larger_than_the_cache_is_served_and_not_kept(make):
    origin, cache = Origin(20_000), make(1)
    origin.check(cache, block_bytes=10_000)
    assert held_blocks(cache) == 0


@pytest.mark.parametrize("block", [2, 3, 4])
def test_any_range_gives_its_bytes_from_aligned_fetches(make, block):
    origin, cache = Origin(256), make(1, block)
    for offset in range(10):
        for size in range(block - 2, block + 3):
            origin.check(cache, offset, size)
    assert all(offset % block == 0 and size % block == 0 for offset, size in origin.calls)


def test_a_second_pass_only_hits(make):
    origin, cache = Origin(256 * BLOCK), make(256)
    for _ in range(2):
        with origin.open(cache) as file:
            for offset in range(0, len(origin.data), BLOCK):
                assert file.read(offset, BLOCK) == origin.data[offset : offset + BLOCK]
    assert origin.offsets == list(range(0, len(origin.data), BLOCK))
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.bytes_fetched, stats.bytes_read) == (256, 256, 4096, 8192)


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
def test_reads_at_and_past_the_end_ask_for_nothing_beyond_it(make, size):
    origin, cache = Origin(size), make(4)
    for _ in range(2):
        for offset in (size + 2 * BLOCK, size, max(0, size - 1), 0):
            origin.check(cache, offset, 3 * BLOCK)
    assert origin.fetched_bytes == size
    assert all(offset + length <= size for offset, length in origin.calls)


def test_a_read_of_nothing_fetches_nothing(make):
    origin = Origin(64)
    origin.check(make(2), 5, 0)
    assert origin.calls == []


def test_a_short_fetch_is_tried_once_more_and_never_kept(make):
    cache, replies = make(2), [b"x", b"x", b"x", b"y" * 16]
    with cache.open("a", "v1", 32, lambda offset, size: replies.pop(0)) as file:
        with pytest.raises(ShortFetchError, match="a: asked for 16 bytes at 0, got 1"):
            file.read(0, 16)
        assert held_blocks(cache) == 0
        assert file.read(0, 16) == b"y" * 16


def test_a_fetch_that_returns_too_much_is_refused(make):
    with make(2).open("a", "v1", 32, lambda offset, size: bytes(32)) as file, pytest.raises(ShortFetchError):
        file.read(16, 16)


def test_the_least_recently_used_block_goes_first(make):
    origin, cache = Origin(48), make(2)
    for offset in (0, 0, 16, 16, 32, 32, 0, 32, 16, 0):
        origin.check(cache, offset, 1)
    assert origin.offsets == [0, 16, 32, 0, 16, 0]


def test_age_counts_from_the_fetch_and_hits_do_not_renew_it(make, clock):
    origin, cache = Origin(8), make(2, 8, max_age=2)
    for second in range(11):
        clock.now = second
        origin.check(cache)
        assert len(origin.calls) == 1 + second // 3


def test_an_open_file_does_not_outlive_the_maximum_age(make, clock):
    origin, cache = Origin(16), make(2, max_age=2)
    origin.check(cache)
    with origin.open(cache) as file:
        file.read(0, 1)
        clock.now = 3
        assert file.read(1, 1) == origin.data[1:2]
    assert len(origin.calls) == 2


def test_never_means_a_hit_after_a_year(make, clock):
    origin, cache = Origin(8), make(2, 8)
    origin.check(cache)
    clock.now = 365 * 86400
    origin.check(cache)
    assert len(origin.calls) == 1


def test_a_maximum_age_of_zero_keeps_nothing(make):
    origin, cache = Origin(8), make(2, 8, max_age=0)
    origin.check(cache)
    origin.check(cache)
    assert (len(origin.calls), held_blocks(cache)) == (2, 0)


def test_one_expired_block_drops_its_whole_file(make, clock):
    origin, cache = Origin(16), make(4, 8, max_age=2)
    origin.check(cache, 0, 8)
    clock.now = 2
    origin.check(cache, 8, 8)
    clock.now = 3
    origin.check(cache, 0, 8)
    origin.check(cache, 8, 8)
    assert origin.offsets == [0, 8, 0, 8]


def test_pruning_needs_no_read_of_the_expired_file(make, clock):
    a, b, cache = Origin(16), Origin(16), make(4, 8, max_age=1)
    a.check(cache, 0, 8)
    clock.now = 1
    b.check(cache, 0, 8, name="b")
    a.check(cache, 8, 8)
    assert held_blocks(cache) == 3
    clock.now = 2
    cache.prune()
    assert held_blocks(cache) == 1
    b.check(cache, 0, 8, name="b")
    assert len(b.calls) == 1
    clock.now = 3
    cache.prune()
    assert held_blocks(cache) == 0


def test_pruning_runs_in_the_background(make, clock, monkeypatch):
    monkeypatch.setattr("tfio_cache.cache._CHORE_SECONDS", 0.001)
    cache, emptied = make(2, max_age=1), threading.Event()
    Origin(16).check(cache)
    prune = cache.prune
    with monkeypatch.context() as patch:
        patch.setattr(cache, "prune", lambda: (prune(), held_blocks(cache) or emptied.set()))
        clock.now = 2
        assert emptied.wait(30)


def test_removing_a_file_spares_the_others(make):
    a, b, cache = Origin(16, 1), Origin(16, 2), make(4, 8)
    for _ in range(2):
        for offset in (0, 8):
            a.check(cache, offset, 3)
            b.check(cache, offset, 3, name="b")
        assert cache.remove_file("a") == 2
    assert (len(a.calls), len(b.calls)) == (4, 2)


def test_discard_makes_the_same_handle_fetch_again(make):
    replies = [b"bad!", b"good"]
    with make(2).open("a", "v1", 4, lambda offset, size: replies.pop(0)) as file:
        assert file.read(0, 4) == b"bad!"
        file.discard()
        assert file.read(0, 4) == file.read(0, 4) == b"good"


def test_flush_discards_everything(make):
    origin, cache = Origin(16), make(2)
    origin.check(cache)
    origin.check(cache)
    cache.flush()
    assert held_blocks(cache) == 0
    origin.check(cache)
    assert len(origin.calls) == 2


def test_different_blocks_are_fetched_in_parallel(make):
    origin, cache = Origin(32), make(8, 8)
    origin.hook = threading.Barrier(4, timeout=30).wait
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda offset: origin.check(cache, offset, 8), range(0, 32, 8)))
    assert sorted(origin.offsets) == [0, 8, 16, 24]


@pytest.mark.parametrize("handles", [1, 2])
def test_threads_share_one_fetch(make, handles):
    origin, cache = Origin(16), make(1)
    origin.hook = gate = Gate()
    files = [origin.open(cache) for _ in range(handles)]
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(files[0].read, 0, 8)
        gate.await_fetch()
        files[-1].prefetch(8, 8)
        gate.open()
        assert files[-1].read(8, 8) == origin.data[8:]
        assert first.result() == origin.data[:8]
    assert len(origin.calls) == 1


def test_a_fetch_error_reaches_its_caller_and_is_not_kept(make):
    origin, cache = Origin(16), make(2)
    origin.hook = lambda: 1 / 0
    with origin.open(cache) as file:
        with pytest.raises(ZeroDivisionError):
            file.read(0, 16)
        origin.hook = None
        assert file.read(0, 16) == origin.data
    assert held_blocks(cache) == 1


def test_a_waiter_fetches_for_itself_when_the_first_fetch_fails(make):
    failing, sound, cache, gate = Origin(16), Origin(16), make(2), Gate()
    failing.hook = lambda: (gate(), 1 / 0)
    with ThreadPoolExecutor(1) as pool, sound.open(cache) as waiter:
        first = pool.submit(failing.check, cache)
        gate.await_fetch()
        waiter.prefetch(0, 16)
        gate.open()
        assert waiter.read(0, 16) == sound.data
        assert isinstance(first.exception(), ZeroDivisionError)


@pytest.mark.parametrize(
    "drop", [lambda cache: cache.remove_file("a"), BlockCache.flush], ids=["rm", "flush"]
)
def test_a_block_removed_during_its_fetch_is_delivered_and_not_kept(make, drop, tmp_path):
    origin, cache = Origin(16), make(2)
    origin.hook = gate = Gate()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(origin.check, cache)
        gate.await_fetch()
        drop(cache)
        gate.open()
        reading.result()
    assert (held_blocks(cache), block_files(tmp_path)) == (0, [])


def test_a_new_signature_during_a_fetch_mixes_nothing(make):
    old, new, cache = Origin(16, 1), Origin(16, 2), make(4)
    old.hook = gate = Gate()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(old.check, cache, signature="old")
        gate.await_fetch()
        new.check(cache, signature="new")
        gate.open()
        reading.result()
    new.check(cache, signature="new")


def test_a_file_without_a_signature_is_not_kept_past_its_handle(make):
    origin, cache = Origin(16), make(2)
    origin.check(cache, signature=None)
    assert held_blocks(cache) == 0
    Origin(16, seed=1).check(cache, signature=None)


def test_adjacent_missing_blocks_are_one_request(make):
    origin, cache = Origin(8 * BLOCK), make(8)
    origin.check(cache, 3 * BLOCK, 1)
    origin.check(cache)
    assert sorted(origin.calls) == [(0, 3 * BLOCK), (3 * BLOCK, BLOCK), (4 * BLOCK, 4 * BLOCK)]


def test_streaming_does_not_wash_out_the_memory_tier():
    hot, long, cache = (
        Origin(BLOCK),
        Origin(100 * BLOCK),
        BlockCache(memory_bytes=4 * BLOCK, block_bytes=BLOCK),
    )
    hot.check(cache)
    with long.open(cache, "long") as file:
        file.streaming = True
        assert b"".join(file.read(at, BLOCK) for at in range(0, file.size, BLOCK)) == long.data
    hot.check(cache)
    assert len(hot.calls) == 1


def test_a_block_that_is_read_often_moves_from_disk_to_memory(tmp_path):
    origin, cache = Origin(8 * BLOCK), BlockCache(tmp_path, block_bytes=BLOCK)
    origin.check(cache)
    with origin.open(cache) as file:
        assert {file.read(3, 2) for _ in range(100)} == {origin.data[3:5]}
    assert cache.memory.used_bytes > 0


def test_a_scan_of_twice_the_cache_keeps_half(tmp_path):
    origin, idle = Origin(200 * BLOCK), Origin(100 * BLOCK)
    cache = BlockCache(tmp_path, memory_bytes=0, disk_bytes=100 * ON_DISK, block_bytes=BLOCK)
    idle.check(cache, name="idle")
    fetches = []
    for _ in range(3):  # A new Scan each time, as in a job that is restarted.
        origin.calls.clear()
        scan = Scan("data")
        for offset in range(0, len(origin.data), BLOCK):
            origin.check(cache, offset, BLOCK, scan=scan)
        fetches.append(len(origin.calls))
    assert fetches[0] == 200
    assert max(fetches[1:]) <= 108


def test_a_failed_read_leaves_no_error_for_the_next():
    origin, cache = Origin(8 * BLOCK), BlockCache(block_bytes=BLOCK, connections=4, readahead_bytes=8 * BLOCK)
    together = threading.Barrier(4)

    def outage():
        together.wait(60)
        raise ConnectionError("down")

    origin.hook = outage
    with origin.open(cache) as file:
        with pytest.raises(ConnectionError):
            file.read(0, 8 * BLOCK)
        origin.hook = None
        assert file.read(0, 8 * BLOCK) == origin.data
