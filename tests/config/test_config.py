import math
import os
import pickle
import subprocess
import sys
from collections import UserDict, UserList
from pathlib import Path

import pytest

import tfio
from tfio import Config, ConfigError
from tfio.config import CacheSettings, FetchSettings, as_config, default_config, directory

MIB = 1 << 20


def refusal(*args, **tables):
    with pytest.raises(ConfigError) as caught:
        Config(*args, **tables)
    return str(caught.value)


def test_defaults(tmp_path):
    config = Config()
    assert config.cache == CacheSettings(
        str(tmp_path / "home/.cache/tfio"), None, 256 * MIB, MIB, 30 * 86400, 0
    )
    assert config.fetch == FetchSettings(32, 256 * MIB)
    assert not (tmp_path / "home").exists()


def test_code_beats_variables_beat_the_project_beats_the_user(project, user_file, monkeypatch):
    user_file.write_text('[cache]\ndisk_size = "4GB"\nmemory_size = "4MB"\nblock_size = "4KB"\nmax_age = 4')
    (project / "tfio.toml").write_text('[cache]\ndisk_size = "3GB"\nmemory_size = "3MB"\nblock_size = "3KB"')
    monkeypatch.setenv("TFIO_CACHE_DISK_SIZE", "2GB")
    monkeypatch.setenv("TFIO_CACHE_MEMORY_SIZE", "2MB")
    cache = Config(cache={"disk_size": "1GB"}).cache
    assert (cache.disk_size, cache.memory_size, cache.block_size, cache.max_age) == (
        10**9,
        2 * 10**6,
        3000,
        4,
    )


def test_a_mapping_as_hydra_gives_it():
    options = UserDict(client_kwargs=UserDict(region_name="x"), hosts=UserList(["a"]))
    rules = UserList([UserDict(prefix="s3://b/", storage_options=options, max_age=None)])
    config = Config(UserDict(cache=UserDict(disk_size=None, block_size="2MiB"), fetch=None, rule=rules))
    assert (config.cache.disk_size, config.cache.block_size) == (None, 2 * MIB)
    found = config.for_url("s3://b/key").storage_options
    assert (type(found["client_kwargs"]), type(found["hosts"])) == (dict, list)


def test_keywords_and_replace_merge_by_key():
    config = Config({"cache": {"block_size": 10, "max_age": 5}}, cache={"block_size": 20})
    assert (config.cache.block_size, config.cache.max_age) == (20, 5)
    changed = config.replace(cache={"max_age": "never"})
    assert (changed.cache.block_size, changed.cache.max_age, config.cache.max_age) == (20, math.inf, 5)
    with pytest.raises(AttributeError, match="replace"):
        config.cache = changed.cache


def test_sharing_divides_the_budgets_and_keeps_the_rules():
    shared = Config(rule=[{"prefix": "s3://b/", "cache": False}]).shared_among(64)
    assert (shared.cache.memory_size, shared.fetch) == (4 * MIB, FetchSettings(1, 4 * MIB))
    assert shared.for_url("s3://b/k").cache is False


def test_the_default_is_read_once(monkeypatch):
    first = as_config(None)
    monkeypatch.setenv("TFIO_FETCH_CONNECTIONS", "3")
    assert as_config(None) is first is default_config()
    assert as_config({"cache": {"max_age": 1}}).fetch.connections == 32
    assert Config().fetch.connections == 3


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"cache": {"blocksize": 1}}, "unknown key 'cache.blocksize'; did you mean 'cache.block_size'?"),
        ({"cache": {"connections": 1}}, "did you mean 'fetch.connections'?"),
        ({"max_age": 1}, "did you mean 'cache.max_age'?"),
        ({"cahce": {}}, "did you mean 'cache'?"),
        ({"rules": []}, "did you mean 'rule'?"),
        ({"rule": [{"prefx": "s3://b"}]}, "rule 1: unknown key 'prefx'; did you mean 'prefix'?"),
        ({"rule": {"prefix": "s3://b"}}, "[[rule]]"),
        ({"rule": [{"cache": True}]}, "rule 1: prefix: expected"),
        ({"rule": [{"prefix": "s3://b/*"}]}, "wildcards"),
        ({"rule": [{"prefix": "s3://b", "cache": 2}]}, "rule 1: cache = 2: expected true or false"),
        ({"rule": [{"prefix": p, "cache": True} for p in ("s3://b", "s3a://b/")]}, "an earlier rule"),
        ({"cache": "big"}, "cache must be a table"),
        ({"cache": {"block_size": 0}}, "cache.block_size = 0: expected more than 0"),
        ({"cache": {"block_size": "2GiB"}}, "at most 1GiB"),
        ({"cache": {"directory": "s3://b"}}, "local folder"),
        ({"cache": {"directory": "$SCRATCH/x"}}, "$SCRATCH is not expanded"),
        ({"fetch": {"connections": 0}}, "expected 1 to 1024"),
        ({"fetch": {"connections": 1.5}}, "whole number"),
        ({"version": 2, "future": {}}, "version is 2, but this tfio reads settings of version 1"),
    ],
)
def test_mistakes_are_named(tables, message):
    assert message in refusal(tables)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TFIO_CACHE_MAX_AGE", "soon")
    assert refusal().startswith("TFIO_CACHE_MAX_AGE: cache.max_age = 'soon': expected a duration")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("TFIO_CACHE_DIR", "TFIO_CACHE_DIRECTORY"),
        ("TFIO_BLOCK_SIZE", "TFIO_CACHE_BLOCK_SIZE"),
        ("TFIO_FECTH_CONNECTIONS", "TFIO_FETCH_CONNECTIONS"),
        ("TFIO_CONFIG_FILE", "TFIO_CONFIG"),
    ],
)
def test_a_misspelt_variable_is_refused(typed, meant, monkeypatch):
    monkeypatch.setenv(typed, "1")
    assert refusal() == f"unknown variable {typed}; did you mean {meant}?"


def test_empty_and_foreign_variables_are_ignored(monkeypatch):
    before = Config()
    for name in ("TFIO_CACHE_DISK_SIZE", "TFIO_CONFIG", "TFIO_CACHE_NONSENSE"):
        monkeypatch.setenv(name, "")
    for name in ("TFIO_TEST_CACHE", "TFIO_DATAPATH", "TFIO_SERVICE_HOST", "TFIO_PORT_80_TCP"):
        monkeypatch.setenv(name, "x")
    assert Config() == before


def test_each_setting_comes_from_the_longest_prefix_that_has_it():
    config = Config(
        cache={"max_age": 1},
        rule=[
            {"prefix": "s3://b/data/hot-", "max_age": 3},
            {"prefix": "s3://b/", "max_age": 2, "storage_options": {"anon": True}},
            {"prefix": "s3://b/data/", "block_size": 7},
        ],
    )
    found = [config.for_url(url) for url in ("s3://a/k", "s3://b/k", "s3://b/data", "s3://b/data/hot-1")]
    assert [(f.max_age, f.block_size, bool(f.storage_options)) for f in found] == [
        (1, MIB, False),
        (2, MIB, True),
        (2, 7, True),
        (3, 7, True),
    ]


@pytest.mark.parametrize(
    ("prefix", "inside", "outside"),
    [
        ("s3://data", "s3://data/k", "s3://data-public/k"),
        ("https://example.com", "https://example.com/k", "https://example.com.evil/k"),
        ("https://example.com", "https://example.com", "https://example.com@evil/k"),
        ("GCS://b/", "gs://b/k", "s3://b/k"),
        ("s3://", "s3://any/k", "gs://any/k"),
        ("file:///mnt//nfs/", "/mnt/nfs/k", "/mnt/nfs2/k"),
    ],
)
def test_prefixes_are_canonical_and_match_hosts_whole(prefix, inside, outside):
    config = Config(rule=[{"prefix": prefix, "cache": True}])
    assert (config.for_url(inside).cache, config.for_url(outside).cache) == (True, None)


def test_secrets_stay_out_of_reprs_and_errors():
    rule = {"prefix": "https://me:hunter2@host/", "storage_options": {"secret": "hunter2"}}
    config = Config(rule=[rule])
    shown = [repr(config), repr(config.layer), repr(config.for_url("https://me:hunter2@host/k"))]
    shown += [refusal(rule=[rule, rule]), refusal(rule=[{**rule, "storage_options": "hunter2"}])]
    assert "hunter2" not in "".join(shown)


def test_a_pickled_config_ignores_the_receivers_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("TFIO_FETCH_CONNECTIONS", "5")
    sent = pickle.dumps(Config(rule=[{"prefix": "s3://b/", "block_size": 9}]))
    monkeypatch.setenv("TFIO_FETCH_CONNECTIONS", "6")
    monkeypatch.setenv("TFIO_CACHE_BLOCK_SIZE", "6MiB")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "theirs"))
    config = pickle.loads(sent)
    assert (config.fetch.connections, config.cache.block_size) == (5, MIB)
    assert config.for_url("s3://b/k").block_size == 9
    assert config.cache.directory == str(tmp_path / "theirs/tfio")


def test_a_config_travels_with_a_dataset_and_a_file_system(store, tmp_path):
    urls = [store.put(f"b/{name}.txt", b"line\n" * 1000) for name in ("one", "two")]
    config = Config(cache={"directory": tmp_path / "chosen", "block_size": 1000})
    sent = (tfio.Dataset(urls[0], config=config), tfio.filesystem("s3", config=config), urls[1])
    job = "import pickle, sys; ds, fs, url = pickle.load(sys.stdin.buffer); list(ds); fs.cat_file(url)"
    subprocess.run([sys.executable, "-c", job], input=pickle.dumps(sent), check=True)
    assert tfio.get_cache(config).stats().disk_blocks == 10


def test_two_configs_in_one_process(store, tmp_path):
    url = store.put("b/k", bytes(4000))
    configs = [{"cache": {"directory": tmp_path / str(size), "block_size": size}} for size in (1000, 2000)]
    for config in configs:
        with tfio.open(url, config=config) as file:
            assert file.read() == bytes(4000)
    assert [tfio.get_cache(config).stats().disk_blocks for config in configs] == [4, 2]


def test_rules_reach_reads(store, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    rules = [
        {"prefix": "s3://b", "storage_options": store.options},
        {"prefix": "s3://b/fixed/", "stat_max_age": "never", "block_size": 100},
        {"prefix": "s3://b/live/", "cache": False},
    ]
    config = Config(rule=rules)
    requests = {}
    for url in (store.put(f"b/{folder}/k", bytes(300)) for folder in ("fixed", "live")):
        for _ in range(2):
            store.counts.clear()
            with tfio.open(url, config=config) as file:
                assert file.read() == bytes(300)
        requests[url] = (store.counts["requests"] > 0, store.counts["bytes_sent"])
    assert requests == {"s3://b/fixed/k": (False, 0), "s3://b/live/k": (True, 300)}
    assert tfio.get_cache(config).stats().disk_blocks == 3


class TestDefaultDirectory:
    @pytest.fixture(autouse=True)
    def machine(self, tmp_path, monkeypatch):
        self.root, self.name = tmp_path, f"tfio-{os.geteuid()}"
        for name in ("first", "second"):
            (tmp_path / name).mkdir()
        monkeypatch.delenv("TMPDIR", raising=False)
        monkeypatch.setattr(directory, "SCRATCH", (str(tmp_path / "first"), str(tmp_path / "second")))
        monkeypatch.setattr(directory, "MOUNTS", tmp_path / "mounts")

    def chosen(self, **types):
        lines = [f"device {self.root / name} {kind} rw 0 0" for name, kind in types.items()]
        (self.root / "mounts").write_text("\n".join(["device / ext4 rw 0 0", *lines]))
        return Path(Config().cache.directory).relative_to(self.root)

    def test_a_network_home_gives_way_to_private_scratch(self):
        assert self.chosen(home="nfs4") == Path("first", self.name)
        assert (self.root / "first" / self.name).stat().st_mode & 0o777 == 0o700

    def test_a_home_that_cannot_be_written(self):
        (self.root / "home").write_text("not a folder")
        assert self.chosen() == Path("first", self.name)

    def test_a_disk_is_preferred_to_memory(self):
        assert self.chosen(home="lustre", first="tmpfs") == Path("second", self.name)

    def test_a_planted_link_is_not_followed(self):
        (self.root / "first" / self.name).symlink_to(self.root / "project")
        assert self.chosen(home="nfs") == Path("second", self.name)

    def test_without_local_scratch_home_stays(self):
        assert self.chosen(home="nfs", first="nfs", second="nfs") == Path("home/.cache/tfio")
