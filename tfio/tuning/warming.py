"""Downloads files into the cache ahead of their use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tfio.data.shards import find_shards
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import filename_of
from tfio.fs.workers import FILES
from tfio.metrics import disk_of
from tfio_cache.database import charge
from tfio_cache.inspection import cached_versions
from tfio_cache.keys import Version

_CHUNK_BYTES = 1 << 20


@dataclass
class Plan:
    capacity_bytes: int
    """The cache's limit, or what its disk has room for if that is less."""
    files: list[Entry] = field(default_factory=list)
    skipped: dict[str, list[Entry]] = field(default_factory=dict)
    """Files that the cache would not keep, by reason."""
    total_bytes: int = 0
    missing_bytes: int = 0
    disk_bytes: int = 0
    """What the files take in the cache, with checksums."""
    evicted_bytes: int = 0

    @property
    def fits(self) -> bool:
        return self.disk_bytes <= self.capacity_bytes


def plan(storage: Storage, patterns: Sequence[str]) -> Plan:
    """Lists the files, and downloads nothing."""
    disk = disk_of(storage.cache)
    usage = disk.usage()
    result = Plan(min(usage.limit_bytes or 0, disk.room_bytes(usage)))
    cached = {file.digest: file.cached_bytes for file in cached_versions(disk)}
    for entry in dict.fromkeys(find_shards(storage, patterns)):
        backend, url, settings = storage.resolve(entry.url)
        if not storage.is_cached(url):
            reason = "they are read directly, unless a rule says cache = true"
        elif not settings.max_age:
            reason = "max_age is 0 for them"
        elif not entry.cacheable:
            reason = "the store cannot tell their versions apart (or they changed within 2 s)"
        else:
            version = Version(
                filename_of(url), backend.origin(url), entry.signature or "", entry.size, settings.block_size
            )
            result.files.append(entry)
            result.total_bytes += entry.size
            result.missing_bytes += entry.size - cached.get(version.digest(), 0)
            result.disk_bytes += _bytes_on_disk(version)
            continue
        result.skipped.setdefault(reason, []).append(entry)
    result.evicted_bytes = max(0, usage.used_bytes + result.missing_bytes - result.capacity_bytes)
    return result


def _bytes_on_disk(version: Version) -> int:
    whole, rest = divmod(version.size, version.block_size)
    key = version.encode()
    return whole * charge(version.block_size, key) + (charge(rest, key) if rest else 0)


def warm(storage: Storage, plan: Plan, advance: Callable[[int], None] = lambda _: None) -> None:
    """Reads each file through the cache, which also checks and renews what is there already."""

    def read(entry: Entry) -> None:
        buffer = bytearray(min(entry.size, _CHUNK_BYTES))
        with storage.reader(entry) as file:
            while found := file.readinto(buffer):
                advance(found)

    list(FILES.map(read, plan.files, storage.config.fetch.connections))
    storage.drain()
