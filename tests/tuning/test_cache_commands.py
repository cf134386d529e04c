import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

import tfio
from tfio.cli import cache as commands
from tfio.fs.storage import Storage
from tfio_cache import BlockCache, inspection

BLOCK = 4096


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setenv("TFIO_CACHE_BLOCK_SIZE", str(BLOCK))


def read(url, size=-1, **options):
    with tfio.open(url, **options) as file:
        return file.read(size)


def cached(store, *keys, blocks=2):
    for key in keys:
        read(store.put(f"b/{key}", os.urandom(blocks * BLOCK)))


def listed(cli, *patterns):
    return [
        row["url"].removeprefix("s3://b/") for row in json.loads(cli("cache", "ls", "--json", *patterns).out)
    ]


def block_files(cache_dir):
    return sorted(cache_dir.glob("*/blocks/*/*"))


def change_ledger(cache_dir, statement):
    with closing(sqlite3.connect(next(cache_dir.glob("*/ledger.sqlite")))) as ledger, ledger:
        ledger.execute(statement)


def test_stats_add_up_all_processes(store, cli):
    url = store.put("b/k", bytes(3 * BLOCK))
    job = f"""
import multiprocessing, tfio
def read(): tfio.open({url!r}).read()
read()
worker = multiprocessing.get_context("fork").Process(target=read)
worker.start(); worker.join()"""
    subprocess.run([sys.executable, "-c", job], check=True)
    read(url)
    tfio.get_cache().finish()
    stats = json.loads(cli("cache", "stats", "--json").out)
    assert (stats["misses"], stats["hits"], stats["disk_blocks"]) == (3, 6, 3)
    assert (stats["bytes_read"], stats["bytes_fetched"]) == (9 * BLOCK, store.counts["bytes_sent"])
    assert sum(stats["fetch_latency"].values()) == stats["requests"] == store.counts["GET"]
    assert "66.7%" in cli("cache", "stats").out
    after_reset = json.loads(cli("cache", "stats", "--json", "--reset").out)
    assert (after_reset["hits"], after_reset["disk_blocks"]) == (0, 3)


def test_watch_shows_changes_until_interrupted(store, cli, monkeypatch):
    class Time:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            if self.now:
                raise KeyboardInterrupt
            self.now += seconds
            cached(store, "k")
            tfio.get_cache().finish()

    monkeypatch.setattr(commands, "time", Time())
    assert "reading 4.0 KiB/s, downloading 4.0 KiB/s, hit rate 0.0%" in cli("cache", "stats", "--watch").out
    monkeypatch.setattr(commands, "time", Time())
    lines = cli("cache", "stats", "--watch", "--json").out.splitlines()
    assert [json.loads(line)["misses"] for line in lines] == [2, 4]


def test_stats_and_help_load_no_heavy_library():
    job = """
import atexit, sys
heavy = {"numpy", "fsspec", "rich", "tomlkit", "pyarrow"}
atexit.register(lambda: print("loaded:", heavy & set(sys.modules)))
from tfio.cli import main
main()"""
    for arguments in (["--help"], ["cache", "stats"]):
        out = subprocess.run(
            [sys.executable, "-c", job, *arguments], capture_output=True, text=True, check=True
        )
        assert out.stdout.endswith("loaded: set()\n")


def test_without_a_disk_tier_the_setting_is_named(cli, monkeypatch):
    monkeypatch.setenv("TFIO_CACHE_DISK_SIZE", "0")
    assert "cache.disk_size is 0" in cli("cache", "stats").err


def test_ls_gives_share_age_and_last_use(store, cli):
    cached(store, "whole\x1b[31m")
    with tfio.open(store.put("b/part", bytes(4 * BLOCK))) as file:
        file.seek(3 * BLOCK)
        file.read(1)
    header, part, whole = (line.split() for line in cli("cache", "ls").out.splitlines())
    assert header == ["CACHED", "SIZE", "SHARE", "AGE", "LAST", "USE", "URL"]
    assert part[:5] == ["4.0", "KiB", "16.0", "KiB", "25%"]
    assert (whole[4], whole[-1]) == ("100%", r"s3://b/whole\x1b[31m")
    assert listed(cli, "s3://b/p*") == ["part"]


KEYS = ["a[1]", "ckpt-1/x", "ckpt-1/y/z.tar", "ckpt-10/x", "top.tar"]


@pytest.mark.parametrize(
    ("pattern", "dropped"),
    [
        ("s3a://b/top.tar", [4]),
        ("s3://b/a[1]", [0]),
        ("s3://b/ckpt-1", [1, 2]),
        ("s3://b/ckpt-1/", [1, 2]),
        ("s3://b/ckpt-1*", [1, 2, 3]),
        ("s3://b/*.tar", [4]),
        ("s3://b/**/*.tar", [2, 4]),
        ("s3://b", [0, 1, 2, 3, 4]),
        ("s3://", [0, 1, 2, 3, 4]),
        ("s3://b/ckpt", []),
    ],
)
def test_rm_by_url_folder_or_glob(store, cli, cache_dir, pattern, dropped):
    cached(store, *KEYS, blocks=1)
    assert cli("cache", "rm", "--dry-run", pattern).out.count("Would drop") == len(dropped)
    assert listed(cli) == KEYS
    assert ("Nothing" in cli("cache", "rm", pattern).out) == (not dropped)
    assert listed(cli) == [key for number, key in enumerate(KEYS) if number not in dropped]
    assert len(block_files(cache_dir)) == len(KEYS) - len(dropped)
    assert len(store.objects) == len(KEYS)


def test_rm_reaches_blocks_that_another_cache_holds_only_in_memory(store, cli, cache_dir):
    other = Storage({"cache": {"memory_size": "1MiB"}})

    def touch():
        with other.source(url) as source:
            source.read(0, 1)

    url = store.put("b/folder/k", bytes(BLOCK))
    touch()
    tfio.get_cache().disk.command(lambda ledger: ledger.trim(0))
    touch()
    assert store.counts["bytes_sent"] == BLOCK
    cli("cache", "rm", "s3://b/folder")
    touch()
    assert store.counts["bytes_sent"] == 2 * BLOCK


def test_flush_asks_first(store, cli, cache_dir, monkeypatch):
    cached(store, "k")
    assert "--yes" in cli("cache", "flush").err
    with monkeypatch.context() as patch:
        terminal, typing = os.openpty()[::-1]
        with open(terminal) as stdin, open(typing, "w") as keys:
            patch.setattr(sys, "stdin", stdin)
            print("n", file=keys, flush=True)
            assert cli("cache", "flush").status == 1
    assert len(block_files(cache_dir)) == 2
    assert cli("cache", "flush", "--yes").out == "Dropped 2 blocks.\n"
    assert block_files(cache_dir) == []


def test_prune_drops_the_expired_and_the_excess(store, cli, cache_dir, monkeypatch):
    cached(store, "old", "new")
    change_ledger(cache_dir, "UPDATE blocks SET expires_at = 1 WHERE filename LIKE '%old'")
    assert cli("cache", "prune").status == 0
    assert listed(cli) == ["new"]
    monkeypatch.setenv("TFIO_CACHE_DISK_SIZE", "10KiB")
    tfio.config.default_config.cache_clear()
    assert "1 over the limit" in cli("cache", "prune").out
    assert len(block_files(cache_dir)) == 1


def test_warm_downloads_what_is_missing_once(store, cli):
    cached(store, "data/0")
    contents = {store.put(f"b/data/{n}", data): data for n in (1, 2, 3) for data in [os.urandom(n * 5000)]}
    store.put("b/data/empty", b"")
    store.counts.clear()
    dry = cli("cache", "warm", "--dry-run", "s3://b/data", "s3://b/data/{1..2}").out
    assert "5 files, 37.3 KiB: 29.3 KiB to download" in dry and "They fit" in dry
    assert store.counts["bytes_sent"] == 0
    assert cli("cache", "warm", "s3://b/data/*").status == 0
    assert {url: read(url) for url in contents} == contents
    assert store.counts["bytes_sent"] == 30000
    assert ": 0 B to download" in cli("cache", "warm", "--dry-run", "s3://b/data").out


def test_warm_is_parallel(store, cli):
    for number in range(4):
        store.put(f"b/data/{number}", b"x")
    together = threading.Barrier(4, timeout=10)

    def meet(request):
        if request.method == "GET" and request.key:
            together.wait()

    store.fault = meet
    assert cli("cache", "warm", "s3://b/data").status == 0
    assert not together.broken and len(listed(cli)) == 4


def test_warm_refuses_what_does_not_fit(store, cli, monkeypatch):
    monkeypatch.setenv("TFIO_CACHE_DISK_SIZE", "32KiB")
    url = store.put("b/k", bytes(5 * BLOCK))
    assert "do not fit: they take 40.0 KiB" in cli("cache", "warm", "--dry-run", url).out
    result = cli("cache", "warm", url)
    assert result.status == 1 and "raise cache.disk_size" in result.err and not store.counts["bytes_sent"]


def test_warm_reports_failures_and_skips_local_files(store, cli, tmp_path):
    (tmp_path / "local").write_bytes(b"x")
    assert "cache = true" in cli("cache", "warm", tmp_path / "local").out
    assert "No file matches" in cli("cache", "warm", "s3://b/none*").err
    store.fault = lambda request: 403 if request.method == "GET" else None
    result = cli("cache", "warm", store.put("b/k", b"x"))
    assert result.status == 1 and "s3://b/k" in result.err


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda files, _: flip(files[0], 100), "fails its checksum"),
        (lambda files, _: flip(files[0], -1), "damaged trailer"),
        (lambda files, _: files[0].write_bytes(b""), "damaged footer"),
        (lambda files, _: files[0].write_bytes(files[1].read_bytes()), "another block's data"),
        (lambda _, folder: change_ledger(folder, "DELETE FROM blocks WHERE rowid = 1"), "not in the ledger"),
        (lambda _, folder: change_ledger(folder, "UPDATE blocks SET length = 5 WHERE rowid = 1"), "says 5"),
        (lambda _, folder: change_ledger(folder, "UPDATE totals SET blocks = 9"), "totals say 9 blocks"),
        (lambda _, folder: change_ledger(folder, "ALTER TABLE blocks RENAME TO gone"), "ledger is damaged"),
    ],
    ids=["data", "trailer", "empty", "swapped", "unlisted", "row", "totals", "table"],
)
def test_verify_finds_and_repairs(store, cli, cache_dir, damage, message):
    read(store.put("b/k", os.urandom(3 * BLOCK)), config={"cache": {"disk_size": "7MiB"}})
    assert cli("cache", "verify").out == "3 sound blocks (12.0 KiB), 0 not yet written, 0 problems.\n"
    damage(block_files(cache_dir), cache_dir)
    for _ in range(2):
        result = cli("cache", "verify")
        assert result.status == 1 and message in result.out
    assert cli("cache", "verify", "--repair").status == 0
    verdict = json.loads(cli("cache", "verify", "--json").out)
    assert verdict["problems"] == [] and verdict["sound_blocks"] >= 2
    assert tfio.get_cache().stats().disk_limit_bytes == 7 << 20


def test_a_killed_write_is_not_damage(store, cli, cache_dir):
    cached(store, "k", blocks=3)
    unwritten, half_written, _ = block_files(cache_dir)
    unwritten.unlink()
    half_written.rename(f"{half_written}.tmp").write_bytes(b"half")
    result = cli("cache", "verify")
    assert result.status == 0 and "2 not yet written" in result.out


def test_commands_are_safe_beside_a_running_job(cli, cache_dir):
    job = f"""
import random, select, sys
from tfio.fs.storage import Storage
from tfio_cache import BlockCache
cache = BlockCache({str(cache_dir)!r}, disk_bytes=200_000, memory_bytes=0, block_bytes=1000)
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    n = random.randrange(20)
    with cache.open(f"s3://b/{{n}}", "v", 8000, lambda _, size, n=n: bytes([n]) * size) as file:
        assert file.read(0, 8000) == bytes([n]) * 8000
"""
    disk = BlockCache(cache_dir).disk
    with subprocess.Popen(
        [sys.executable, "-c", job], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reader:
        reader.stdout.readline()
        seen = 0
        while seen < 600:
            verdict = inspection.verify(disk)
            assert verdict.problems == [] and reader.poll() is None
            seen += verdict.sound_blocks
        for arguments in 2 * [["ls"], ["rm", "s3://b/1*"], ["prune"], ["flush", "-y"], ["stats"], ["verify"]]:
            assert cli("cache", *arguments).status == 0
    assert reader.returncode == 0


@pytest.mark.parametrize("command", [["prune"], ["flush", "--yes"]])
def test_copies_left_by_killed_processes_are_swept(store, cli, cache_dir, command):
    job = f"import os, tfio\nwith tfio.local_path({store.put('b/left', b'x')!r}): os._exit(0)"
    subprocess.run([sys.executable, "-c", job], check=True)
    assert list(cache_dir.rglob("left"))
    assert cli("cache", *command).status == 0
    assert not list(cache_dir.rglob("left"))
