import logging
import math
import shutil

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import tfio
from tfio import metrics
from tfio_cache import BlockCache, Stats, report

CONFIG = {"cache": {"block_size": 1000, "disk_size": "1MiB"}}


def read(url):
    with tfio.open(url, config=CONFIG) as file:
        return file.read()


def zeros(cache, name="f"):
    with cache.open(name, "v", 10, lambda _, size: bytes(size)) as file:
        file.read(0, 10)


def test_counters_subtract_and_gauges_stay():
    before = Stats(misses=2, disk_blocks=2)
    before.record_fetch(0.02)
    after = before + Stats(misses=1, disk_hits=3)
    after.disk_blocks = 3
    after.record_fetch(60)
    change = after - before
    assert (change.misses, change.hit_rate, change.disk_blocks) == (1, 0.75, 3)
    assert (sum(before.fetch_latency), sum(change.fetch_latency)) == (1, 1)
    assert [after.latency_bound(0.5), after.latency_bound(1), Stats().latency_bound(1)] == [
        0.025,
        math.inf,
        None,
    ]
    assert Stats.from_counters(after.counters()) == after


def test_the_collector_exports_counters_gauges_and_latency(store):
    registry = CollectorRegistry()
    registry.register(metrics.Collector(CONFIG))
    url = store.put("b/k", bytes(3000))
    failures = ["cut"]
    store.fault = lambda request: failures.pop() if request.method == "GET" and failures else None
    read(url)
    read(url)
    cache = tfio.get_cache(CONFIG)
    metrics.record_wait(cache, 1.5)

    def sample(name, **labels):
        return registry.get_sample_value(f"tfio_{name}", labels)

    assert (
        sample("hits_total", tier="memory") + sample("hits_total", tier="disk") == sample("misses_total") == 3
    )
    assert (sample("bytes_total", kind="read"), sample("bytes_total", kind="fetched")) == (6000, 3000)
    assert (sample("retries_total"), sample("data_wait_seconds_total")) == (1, 1.5)
    assert (sample("used_bytes", tier="disk"), sample("limit_bytes", tier="disk")) == (3 * 4096, 1 << 20)
    assert sample("fetch_seconds_count") == sample("requests_total") > 0 < sample("fetch_seconds_sum")
    cache.remove_file(url)
    assert (sample("evictions_total", cause="removal"), sample("disk_blocks")) == (3, 0)
    assert b"# TYPE tfio_fetch_seconds histogram" in generate_latest(registry)


def test_the_host_scope_includes_other_users_of_the_folder(cache_dir):
    other = BlockCache(cache_dir)
    zeros(other)
    other.finish()
    zeros(tfio.get_cache(), "g")
    found = {}
    for scope in ("process", "host"):
        registry = CollectorRegistry()
        registry.register(metrics.Collector(scope=scope))
        found[scope] = registry.get_sample_value("tfio_misses_total")
    assert found == {"process": 1, "host": 2}
    with pytest.raises(ValueError, match="scope"):
        metrics.Collector(scope="cluster")


def test_an_unusable_folder_does_not_fail_a_scrape(cache_dir):
    cache_dir.write_text("not a folder")
    assert list(metrics.Collector(scope="host").collect()) == []
    assert list(metrics.Collector().collect())


def test_each_count_is_reported_once(cache_dir):
    cache = BlockCache(cache_dir)
    for _ in range(3):
        zeros(cache)
        cache.finish()
        cache.finish()
    assert report.host_stats(cache.disk).stats == cache.stats()


def test_counting_does_not_bring_back_a_deleted_folder(cache_dir):
    cache = BlockCache(cache_dir)
    zeros(cache)
    cache.finish()
    shutil.rmtree(cache_dir)
    metrics.record_wait(cache, 1)
    cache.finish()
    assert cache.stats().data_wait_seconds == 1 and not cache_dir.exists()


def test_a_loop_over_a_dataset_records_its_wait(store):
    assert len(list(tfio.Dataset(store.put("b/k.txt", b"line\n" * 10)))) == 10
    assert tfio.get_cache().stats().data_wait_seconds > 0


def test_logging_is_silent_but_for_warnings(store, caplog, capfd):
    failures = ["cut"]
    store.fault = lambda request: failures.pop() if request.method == "GET" and failures else None
    with caplog.at_level(logging.INFO, "tfio"):
        read(store.put("b/k", bytes(100)))
    assert [record.levelname for record in caplog.records if record.name.startswith("tfio")] == ["INFO"]
    assert capfd.readouterr() == ("", "") and not logging.getLogger("tfio").handlers
