"""Forecasts a job under many settings, and says which to change and why."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tfio.config import Config
from tfio.fs.caches import get_cache
from tfio.tuning.probe import Speeds
from tfio.tuning.replay import Forecast, replay
from tfio.tuning.traces import Trace
from tfio.tuning.visits import visits_of
from tfio_cache.keys import MIB

BLOCK_SIZES = (64 << 10, 256 << 10, MIB, 4 * MIB, 16 * MIB)
_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1.05)  # Of the working set; the last allows for sampling error.
_WORTHWHILE = 1.25  # Forecasts and probes are rough, so a smaller gain is no reason to change anything.
_SECONDS_PER_BLOCK = 0.0003  # To checksum, list and write one, whatever its size.
_ASSUMED_BYTES_PER_SECOND = 1e9


class Disk(NamedTuple):
    limit_bytes: int
    """In force now."""
    most_bytes: int
    """The largest limit that leaves the disk room for other uses."""


class Change(NamedTuple):
    table: str
    name: str
    value: int
    reason: str


@dataclass
class Advice:
    forecasts: list[Forecast]
    """By block size, then by disk size."""
    current: Forecast
    recommended: Forecast
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, dict[str, int]]:
        """The changes as `Config` takes them."""
        tables: dict[str, dict[str, int]] = {}
        for change in self.changes:
            tables.setdefault(change.table, {})[change.name] = change.value
        return tables


def disk_now(config: Config) -> Disk:
    disk = get_cache(config).disk
    if disk is None:
        return Disk(0, 0)
    usage = disk.usage()
    room = disk.room_bytes(usage)
    return Disk(min(usage.limit_bytes or 0, room), room * 4 // 5)


def forecast(trace: Trace, block_size: int, disk: Disk) -> list[Forecast]:
    """For the given block size and limit, and for those around them that make a difference."""
    largest_file = max(file.size for file in trace.files)
    block_sizes = sorted({block_size, *(size for size in BLOCK_SIZES if size < 4 * largest_file)})
    visits = {size: visits_of(trace, size) for size in block_sizes}
    wanted = [share * visits[block_size].working_set_bytes for share in _SHARES]
    wanted += [_SHARES[-1] * other.working_set_bytes for other in visits.values()]
    disk_sizes = {disk.limit_bytes, *map(_round_up, wanted)}
    if max(disk_sizes) > disk.most_bytes > max(disk.limit_bytes, MIB):
        disk_sizes.add(_round_up(disk.most_bytes / 1.5))
    return [replay(trace, visits[block], size) for block in block_sizes for size in sorted(disk_sizes)]


def _round_up(size_bytes: float) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, ... MiB."""
    power = 1 << int(size_bytes).bit_length()
    return next(
        size for size in (power * 3 // 4, power, MIB) if size >= max(size_bytes, MIB) and not size % MIB
    )


def advise(trace: Trace, config: Config, disk: Disk, speeds: Speeds) -> Advice:
    forecasts = forecast(trace, config.cache.block_size, disk)
    current = next(
        f for f in forecasts if (f.block_size, f.disk_size) == (config.cache.block_size, disk.limit_bytes)
    )
    # The limit is never lowered: the folder is shared with jobs that this trace knows nothing of.
    allowed = [f for f in forecasts if disk.limit_bytes <= f.disk_size <= max(disk)]
    choices = {
        size: _smallest_disk([f for f in allowed if f.block_size == size])
        for size in sorted({f.block_size for f in allowed})
    }
    same_blocks = choices[current.block_size]

    def seconds(option: Forecast, readers: int = trace.processes) -> float:
        return waiting_seconds(option, speeds, config, readers)

    # A trace does not show threads, so a choice must do no harm if each open file has one.
    crowd = min(trace.most_open_handles, trace.processes * config.fetch.connections)
    harmless = [f for f in choices.values() if seconds(f, crowd) <= 1.1 * seconds(same_blocks, crowd)]
    best = min(harmless, key=seconds)
    if seconds(same_blocks) <= _WORTHWHILE * seconds(best):
        best = same_blocks

    advice = Advice(forecasts, current, best)
    if best.disk_size != current.disk_size:
        tight = next(f for f in allowed if f.block_size == best.block_size)
        reason = f"the hit rate rises from {tight.hit_rate:.0%} to {best.hit_rate:.0%}"
        reason += f", and downloads fall by {_saving(tight, best)}"
        advice.changes.append(Change("cache", "disk_size", best.disk_size, reason))
    if best.block_size != current.block_size:
        reason = (
            f"the job waits for {best.stalls:,} requests instead of {same_blocks.stalls:,}"
            if best.block_size > current.block_size
            else f"the job uses little of each block, so downloads fall by {_saving(same_blocks, best)}"
        )
        reason += f"; that is about {seconds(best):.1f} s of waiting instead of {seconds(same_blocks):.1f} s"
        advice.changes.append(Change("cache", "block_size", best.block_size, reason))
        advice.notes.append(
            "Blocks of another size are not reused, so cached files are downloaded once more."
        )
    advice.changes += _connections(speeds, config)
    advice.notes += _notes(trace, config, speeds, advice, seconds(best))
    return advice


def _saving(before: Forecast, after: Forecast) -> str:
    return f"{1 - after.bytes_fetched / max(1, before.bytes_fetched):.0%}"


def _smallest_disk(options: list[Forecast]) -> Forecast:
    least = min(option.bytes_fetched for option in options)
    return next(option for option in options if option.bytes_fetched <= 1.05 * least)


def waiting_seconds(option: Forecast, speeds: Speeds, config: Config, readers: int) -> float:
    """A rough figure for how long fetching takes, good for comparing settings."""
    connections = max(1, min(config.fetch.connections, config.fetch.readahead // option.block_size))
    together = speeds.bytes_per_second.get(config.fetch.connections, _ASSUMED_BYTES_PER_SECOND)
    alone = speeds.connection_bytes_per_second
    stalled = option.stalls * speeds.latency_seconds + option.stalled_bytes / alone
    return (
        stalled / min(readers, max(1, option.stalls))
        + option.requests * speeds.latency_seconds / connections
        + option.bytes_fetched / min(together, connections * alone)
        + option.blocks_fetched * _SECONDS_PER_BLOCK
    )


def _connections(speeds: Speeds, config: Config) -> list[Change]:
    rates, now = speeds.bytes_per_second, config.fetch.connections
    if not rates:
        return []
    best = min(level for level, rate in rates.items() if 1.1 * rate >= max(rates.values()))
    if rates[best] <= _WORTHWHILE * rates[now]:
        return []
    reason = f"the store gave {rates[best] / 1e6:,.0f} MB/s over {best} connections, "
    reason += f"and {rates[now] / 1e6:,.0f} over {now}"
    return [Change("fetch", "connections", best, reason)]


def _notes(trace: Trace, config: Config, speeds: Speeds, advice: Advice, waiting: float) -> list[str]:
    notes = []
    best = advice.recommended
    larger = _smallest_disk([f for f in advice.forecasts if f.block_size == best.block_size])
    if larger.disk_size > best.disk_size and best.bytes_fetched > 1.05 * larger.bytes_fetched:
        remedy = "point cache.directory at a larger disk" if best.disk_size else "turn the disk tier on"
        notes.append(f"Downloads would fall by {_saving(best, larger)} with more room: {remedy}.")
    # Datasets take signatures from one listing; other opens each ask the store.
    asking = [
        handle.file
        for handle in trace.handles
        if handle.scan is None and not config.for_url(trace.files[handle.file].filename).stat_max_age
    ]
    repeats = len(asking) - len(set(asking))
    if repeats * speeds.latency_seconds / trace.processes > max(waiting / 4, 1.0):
        notes.append(
            f"Files were opened again {repeats:,} times, and tfio.open asks the store each time. If they "
            "never change, give them a rule with stat_max_age. Only you can know that, so it is not written."
        )
    return notes
