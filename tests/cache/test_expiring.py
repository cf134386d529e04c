import pytest

from tests.cache.support import Clock
from tfio_cache import NEVER, BlockCache, ExpiringLRUCache


def test_inserting_renews_age_and_a_hit_does_not():
    clock = Clock(1)
    cache = ExpiringLRUCache(1, 10, clock)
    cache.insert("k", 41)
    clock.now = 2
    cache.insert("k", 42)
    clock.now = 3
    assert cache.lookup("k") == 42
    clock.now = 4
    assert cache.lookup("k") is None
    cache.insert("k", 43)
    found = []
    for clock.now in (4, 5, 6):
        found.append(cache.lookup("k"))
    assert found == [43, 43, None]


@pytest.mark.parametrize(("max_age", "max_entries"), [(0, 4), (1, 0)])
def test_zero_keeps_nothing(max_age, max_entries):
    cache, values = ExpiringLRUCache(max_age, max_entries, Clock()), iter(range(9))
    assert [cache.lookup_or_compute("a", lambda: next(values)) for _ in range(2)] == [0, 1]


def test_the_least_recently_used_entry_goes_first():
    cache, values = ExpiringLRUCache(2, 4, Clock()), iter(range(9))
    found = [cache.lookup_or_compute(key, lambda: next(values)) for key in "aabcdebcda"]
    assert found == [0, 0, 1, 2, 3, 4, 1, 2, 3, 5]


def test_delete_says_whether_an_entry_was_there_even_if_expired():
    clock = Clock()
    cache = ExpiringLRUCache(1, 4, clock)
    cache.insert("a", 1)
    clock.now = 9
    assert [cache.delete("a"), cache.delete("a")] == [True, False]


def test_clear_empties():
    cache = ExpiringLRUCache(NEVER, 4)
    for key in "abcd":
        cache.insert(key, 1)
    cache.clear()
    assert [cache.lookup(key) for key in "abcd"] == [None] * 4


def test_failures_and_values_computed_across_a_removal_are_not_stored():
    cache = ExpiringLRUCache(NEVER, 4)
    with pytest.raises(ZeroDivisionError):
        cache.lookup_or_compute("a", lambda: 1 / 0)
    assert cache.lookup_or_compute("a", lambda: cache.clear() or "outdated") == "outdated"
    assert cache.lookup("a") is None


def test_notes_are_shared_expire_and_go_with_their_file(tmp_path):
    clock = Clock()
    one, other = (BlockCache(tmp_path, clock=clock) for _ in range(2))
    one.notes.put("a", "count", b"7")
    clock.now = 5
    assert [other.notes.get("a", "count", max_age) for max_age in (5, 4)] == [b"7", None]
    one.remove_file("a")
    assert other.notes.get("a", "count") is None


def test_a_damaged_note_is_not_returned(tmp_path):
    BlockCache(tmp_path).notes.put("a", "count", b"1234567")
    ledger = tmp_path / "tfio-v1" / "ledger.sqlite"
    ledger.write_bytes(ledger.read_bytes().replace(b"1234567", b"7654321"))
    BlockCache(tmp_path).disk.database.disconnect()
    assert BlockCache(tmp_path).notes.get("a", "count") is None
