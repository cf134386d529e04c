"""The cache's statistics for the whole host, and as Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Literal

from tfio.config import ConfigLike, as_config
from tfio.errors import ConfigError, require
from tfio.fs.caches import get_cache
from tfio_cache import BlockCache, Stats, report
from tfio_cache.disk import DiskTier
from tfio_cache.stats import LATENCY_BOUNDS

if TYPE_CHECKING:
    from prometheus_client import Metric

# Name, help, label, and the field of Stats for each of the label's values.
_COUNTERS = [
    ("hits", "Block visits served by the cache.", "tier", {"memory": "memory_hits", "disk": "disk_hits"}),
    ("misses", "Block visits that needed a fetch.", "", {"": "misses"}),
    (
        "bytes",
        "Bytes read by the program, and fetched.",
        "kind",
        {"read": "bytes_read", "fetched": "bytes_fetched"},
    ),
    ("requests", "Requests for blocks.", "", {"": "requests"}),
    ("retries", "Requests for blocks that were repeated.", "", {"": "retries"}),
    (
        "readahead_wasted_bytes",
        "Bytes fetched ahead, then neither read nor kept.",
        "",
        {"": "readahead_wasted_bytes"},
    ),
    (
        "evictions",
        "Blocks dropped.",
        "cause",
        {
            "space": "evicted_for_space",
            "age": "evicted_for_age",
            "removal": "evicted_by_removal",
            "damage": "damaged_blocks",
        },
    ),
    ("data_wait_seconds", "Time that loops over datasets waited for data.", "", {"": "data_wait_seconds"}),
]
_GAUGES = [
    ("used_bytes", "Bytes held.", "tier", {"memory": "memory_used_bytes", "disk": "disk_used_bytes"}),
    ("limit_bytes", "Bytes allowed.", "tier", {"memory": "memory_limit_bytes", "disk": "disk_limit_bytes"}),
    ("disk_blocks", "Blocks on disk.", "", {"": "disk_blocks"}),
    ("readahead_bytes", "Bytes being fetched or waiting for their reader.", "", {"": "readahead_used_bytes"}),
]


def record_wait(cache: BlockCache, seconds: float) -> None:
    """Counts time that a training loop spent waiting for data."""
    cache.counters.data_wait_seconds += seconds
    cache.start_chores()


def disk_of(cache: BlockCache) -> DiskTier:
    """The tier that the host's processes share."""
    if cache.disk is None:
        raise ConfigError("this needs the disk tier, but cache.disk_size is 0")
    return cache.disk


def host_stats(config: ConfigLike = None) -> Stats:
    """The counters of all processes that use this cache directory, with this process's memory gauges.

    Other processes report every two seconds, at the end of a pass over a dataset, and as they exit.
    """
    cache = get_cache(config)
    cache.reporter.report(cache.counters, cache.disk)
    stats = report.host_stats(disk_of(cache)).stats
    stats.memory_used_bytes, stats.memory_limit_bytes = cache.memory.used_bytes, cache.memory.limit_bytes
    stats.readahead_used_bytes = cache.scheduler.used_bytes
    return stats


class Collector:
    """For `prometheus_client.REGISTRY.register`. It does its work only when scraped.

    With `scope="host"` the counters include data-loader workers and all other users of the cache directory.
    """

    def __init__(self, config: ConfigLike = None, *, scope: Literal["process", "host"] = "process") -> None:
        if scope not in ("process", "host"):
            raise ValueError(f"scope must be 'process' or 'host', not {scope!r}")
        self._core = require("prometheus_client.core", "exporting metrics", extra="prometheus")
        self._config = as_config(config)
        self._scope = scope
        if scope == "host":
            disk_of(get_cache(self._config))

    def describe(self) -> Iterator[Metric]:
        return self._metrics(Stats())

    def collect(self) -> Iterator[Metric]:
        if self._scope == "process":
            return self._metrics(get_cache(self._config).stats())
        try:
            return self._metrics(host_stats(self._config))
        except OSError as error:
            # An exception would fail the whole scrape, with the program's other metrics.
            disk_of(get_cache(self._config)).warn(error)
            return iter(())

    def _metrics(self, stats: Stats) -> Iterator[Metric]:
        core = self._core
        for family, table in ((core.CounterMetricFamily, _COUNTERS), (core.GaugeMetricFamily, _GAUGES)):
            for name, meaning, label, fields in table:
                metric = family(f"tfio_{name}", meaning, labels=[label] if label else [])
                for value, field in fields.items():
                    metric.add_metric([value] if label else [], getattr(stats, field))
                yield metric
        bounds = [str(bound).replace("inf", "+Inf") for bound in LATENCY_BOUNDS]
        yield core.HistogramMetricFamily(
            "tfio_fetch_seconds",
            "How long requests for blocks took.",
            buckets=list(zip(bounds, accumulate(stats.fetch_latency), strict=True)),
            sum_value=stats.fetch_seconds,
        )
