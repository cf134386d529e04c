"""The cache never fails a read or changes its result, whatever happens to its folder."""

import errno
import logging
import os
import shutil
import sqlite3
from collections import namedtuple

import pytest

from tests.cache.support import KIB, Clock, Origin, assert_accounts_match, block_files, content
from tfio_cache import BlockCache, disk, inspection

BLOCK = 64 * KIB


def make(directory, **options):
    return BlockCache(directory, **{"memory_bytes": 0, "block_bytes": BLOCK, **options})


def warnings_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


DAMAGE = {
    "a bit of data": lambda path, other: flip(path, 20_000),
    "a bit of a checksum": lambda path, other: flip(path, BLOCK + 3),
    "a bit of the footer": lambda path, other: flip(path, -30),
    "cut": lambda path, other: os.truncate(path, 20_000),
    "emptied": lambda path, other: os.truncate(path, 0),
    "zeroed, as after power loss": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "another block": lambda path, other: shutil.copy(other, path),
    "a folder": lambda path, other: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("span", [(0, 2 * BLOCK), (19_990, 20)])
def test_a_damaged_block_is_fetched_again(tmp_path, caplog, damage, span):
    origin, cache = Origin(2 * BLOCK), make(tmp_path)
    origin.check(cache)
    DAMAGE[damage](*block_files(tmp_path))
    origin.check(cache, *span)
    assert origin.calls[1:] == [(0, BLOCK)]
    assert len(warnings_in(caplog)) == 1


def test_damage_under_an_open_file_is_noticed(tmp_path):
    origin, cache = Origin(BLOCK), make(tmp_path)
    origin.check(cache)
    with origin.open(cache) as file:
        file.read(0, 10)
        flip(block_files(tmp_path)[0], 5)
        assert file.read(0, 10) == origin.data[:10]


@pytest.mark.parametrize("unusable", ["damaged", "expired"])
def test_an_unusable_block_on_a_read_only_disk_is_bypassed(tmp_path, monkeypatch, unusable):
    origin, cache = Origin(BLOCK), make(tmp_path, max_age=5, clock=(clock := Clock()))
    origin.check(cache)
    if unusable == "damaged":
        flip(block_files(tmp_path)[0], 5)
    for name in ("unlink", "rename"):
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    clock.now = 6 if unusable == "expired" else 0
    origin.check(cache)
    assert len(origin.calls) == 2


def test_a_full_then_read_only_then_deleted_folder_gives_right_bytes_and_one_warning(
    tmp_path, monkeypatch, caplog
):
    origin, cache = Origin(4 * BLOCK), make(tmp_path)
    with origin.open(cache) as file:

        def check(index):
            assert file.read(index * BLOCK, BLOCK) == origin.data[index * BLOCK :][:BLOCK]
            cache.finish()

        check(0)
        for index, (call, code) in enumerate([("writev", errno.ENOSPC), ("open", errno.EROFS)], 1):
            with monkeypatch.context() as patch:
                patch.setattr(os, call, failing(code))
                check(index)
            assert_accounts_match(cache, tmp_path)
        shutil.rmtree(tmp_path / "tfio-v1")
        check(3)
        check(0)
    assert len(warnings_in(caplog)) == 1
    origin.check(cache)
    assert_accounts_match(cache, tmp_path)
    assert len(block_files(tmp_path)) == 4


@pytest.mark.parametrize("obstacle", ["a file", "a link", "foreign files", "another owner"])
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, monkeypatch, caplog, obstacle):
    folder = tmp_path / "tfio-v1"
    if obstacle == "a file":
        folder.write_text("mine")
    elif obstacle == "a link":
        (tmp_path / "elsewhere").mkdir()
        folder.symlink_to(tmp_path / "elsewhere")
    else:
        folder.mkdir()
        if obstacle == "foreign files":
            (folder / "thesis.tex").write_text("mine")
        else:
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    before = sorted(tmp_path.rglob("*"))
    cache = make(tmp_path)
    Origin(BLOCK).check(cache)
    with pytest.raises(OSError, match="tfio-v1"):
        cache.flush()
    assert sorted(tmp_path.rglob("*")) == before
    assert len(warnings_in(caplog)) == 1


def test_the_folder_is_private_and_flush_spares_its_neighbours(tmp_path):
    (tmp_path / "neighbour").write_text("mine")
    cache = make(tmp_path)
    Origin(BLOCK).check(cache)
    assert (tmp_path / "tfio-v1").stat().st_mode & 0o777 == 0o700
    cache.flush()
    assert (tmp_path / "neighbour").read_text() == "mine"


def test_a_ledger_row_cannot_delete_outside_the_folder(tmp_path):
    (tmp_path / "precious").write_text("mine")
    cache = make(tmp_path)
    Origin(BLOCK).check(cache)
    cache.disk.command(lambda ledger: ledger.sql("UPDATE blocks SET name = '../../precious'"))
    cache.remove_file("a")
    assert (tmp_path / "precious").exists()


@pytest.mark.parametrize("loss", ["deleted", "garbage", "cut", "emptied"])
def test_a_lost_ledger_is_rebuilt_from_the_folder(tmp_path, loss):
    origin, cache = Origin(3 * BLOCK), make(tmp_path)
    origin.check(cache)
    ledger = tmp_path / "tfio-v1" / "ledger.sqlite"
    if loss == "deleted":
        ledger.unlink()
    else:
        ledger.write_bytes(
            {"garbage": content(50_000), "cut": ledger.read_bytes()[:5000], "emptied": b""}[loss]
        )
    Origin(BLOCK).check(cache, name="b")
    origin.check(cache)
    assert len(origin.calls) == 1
    assert_accounts_match(cache, tmp_path)
    assert cache.remove_file("a") == 3


def test_a_locked_ledger_delays_no_read_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_READER_WAIT_SECONDS", 0.01)
    cache = make(tmp_path)
    Origin(BLOCK).check(cache)
    stopped = sqlite3.connect(tmp_path / "tfio-v1" / "ledger.sqlite", isolation_level=None)
    stopped.execute("BEGIN EXCLUSIVE")
    Origin(50 * BLOCK).check(cache, name="b")
    stopped.close()
    assert len(block_files(tmp_path)) == 1


def test_a_twentieth_of_the_disk_is_left_free(tmp_path, monkeypatch):
    cache = make(tmp_path, disk_bytes=100 * BLOCK)
    usage = namedtuple("usage", "total free")
    spare = 5 * BLOCK

    def disk_usage(_):
        return usage(
            20_000 * BLOCK, 1000 * BLOCK + spare - sum(p.stat().st_size for p in block_files(tmp_path))
        )

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    origin = Origin(20 * BLOCK)
    for index in range(20):
        origin.check(cache, index * BLOCK, 1)
    assert 1 <= len(block_files(tmp_path)) <= 5


def test_default_settings_do_not_shrink_or_expire_what_another_job_keeps(tmp_path):
    clock = Clock()
    Origin(BLOCK).check(make(tmp_path, disk_bytes=2 << 40, max_age=1e9, clock=clock))
    clock.now = 1e8
    script = make(tmp_path, clock=clock)
    Origin(BLOCK).check(script, name="b")
    script.prune()
    assert script.disk.usage()[::2] == (2, 2 << 40)


def test_an_open_file_does_not_keep_evicted_blocks_on_disk(tmp_path):
    origin, cache = Origin(4 * BLOCK), make(tmp_path)
    origin.check(cache)
    with origin.open(cache) as file:
        for index in range(4):
            file.read(index * BLOCK, 1)
        held = list(file._descriptors.values())
        cache.flush()
        assert (len(held), file._descriptors) == (4, {})


def test_a_long_read_shared_among_threads_mends_gaps_and_damage(tmp_path):
    origin, cache = Origin(100 * BLOCK), make(tmp_path)
    origin.check(cache)
    origin.check(cache, 5, 99 * BLOCK)
    assert (origin.fetched_bytes, cache.stats().disk_hits) == (100 * BLOCK, 100)
    files = block_files(tmp_path)
    files[30].unlink()
    flip(files[70], 9)
    origin.check(cache, 5, 100 * BLOCK)
    assert origin.fetched_bytes == 102 * BLOCK


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    "damage",
    ["blocks SET name = NULL", "totals SET charge = -1000000000", "totals SET notes = 1000000000"],
)
def test_a_ledger_with_wrong_values_is_rebuilt(tmp_path, damage):
    origin, cache = Origin(2 * BLOCK), make(tmp_path, disk_bytes=3 * BLOCK)
    origin.check(cache)
    cache.disk.command(lambda ledger: ledger.sql(f"UPDATE {damage}"))
    origin.check(cache, name="b")
    cache.notes.put("b", "count", b"7")
    assert make(tmp_path).notes.get("b", "count") == b"7"
    assert len(block_files(tmp_path)) == 2
    assert_accounts_match(cache, tmp_path)


def test_a_name_that_is_not_utf_8_is_cached_like_any_other(tmp_path):
    origin, cache, name = Origin(BLOCK), make(tmp_path), os.fsdecode(b"caf\xe9")
    for signature in ("v1", name, name):
        origin.check(cache, name=name, signature=signature)
    assert len(origin.calls) == 2
    cache.notes.put(name, "count", b"7")
    assert make(tmp_path).notes.get(name, "count") == b"7"
    assert not inspection.verify(cache.disk).problems
    assert cache.remove_file(name) == 1


def test_a_shortage_of_descriptors_is_not_taken_for_damage(tmp_path, monkeypatch):
    origin, cache = Origin(BLOCK), make(tmp_path)
    origin.check(cache)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(errno.EMFILE))
        patch.setattr(disk.DiskTier, "store", lambda _, deliveries: [False] * len(deliveries))
        origin.check(cache)
    assert (cache.stats().damaged_blocks, len(block_files(tmp_path))) == (0, 1)


def test_a_flush_that_cannot_list_the_blocks_raises(tmp_path, monkeypatch):
    cache = make(tmp_path)
    Origin(BLOCK).check(cache)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", failing(errno.EMFILE))
        with pytest.raises(OSError, match="open files"):
            cache.flush()
    assert_accounts_match(cache, tmp_path)
