"""All stores behind one object, by URL: what the fsspec, gfile, dataset and checkpoint layers call."""

from __future__ import annotations

import errno
import functools
import json
from collections.abc import Mapping
from typing import Any

from tfio.config import Config, ConfigLike, UrlSettings, as_config
from tfio.errors import FileChangedError
from tfio.fs.backends import Backend, backend_for
from tfio.fs.caches import Cache, get_cache
from tfio.fs.entry import Entry
from tfio.fs.reader import RawReader, Reader
from tfio.fs.retry import TransientError, retrying
from tfio.fs.source import CachedSource, Source
from tfio.fs.urls import UrlLike, filename_of, normalize
from tfio_cache import Scan


class Storage:
    """A configuration and storage options. Cheap to make, picklable, and safe across threads and forks."""

    def __init__(self, config: ConfigLike = None, storage_options: Mapping[str, Any] | None = None) -> None:
        self.config: Config = as_config(config)
        self.storage_options = dict(storage_options or {})

    @property
    def cache(self) -> Cache:
        return get_cache(self.config)

    def resolve(self, url: UrlLike) -> tuple[Backend, str, UrlSettings]:
        """The back end, the canonical URL and the settings for a URL."""
        protocol, canonical = normalize(url)
        settings = self.config.for_url(canonical)
        options = {**settings.storage_options, **self.storage_options}
        return backend_for(protocol, canonical, options, self.config.fetch.connections), canonical, settings

    def stat(self, url: UrlLike, *, fresh: bool = False) -> Entry:
        """Asks the store, unless `stat_max_age` allows an earlier answer about a file and `fresh` is off."""
        backend, canonical, settings = self.resolve(url)
        if not settings.stat_max_age or not _cached(backend, settings):
            return retrying(lambda: backend.stat(canonical))
        subject = (filename_of(canonical), f"stat {backend.origin(canonical)}")
        note = None if fresh else self.cache.notes.get(*subject, settings.stat_max_age)
        if note:
            return Entry(canonical, *json.loads(note))
        entry = retrying(lambda: backend.stat(canonical))
        note = json.dumps([entry.size, entry.signature, entry.mtime]).encode() if entry.cacheable else b""
        self.cache.notes.put(*subject, b"" if entry.is_dir else note)
        return entry

    def listing(self, url: UrlLike, *, recursive: bool = False) -> list[Entry]:
        """A folder's files and folders, by URL; if `recursive`, all the files below it. Always fresh."""
        backend, canonical, _ = self.resolve(url)
        return sorted(retrying(lambda: backend.listing(canonical, recursive=recursive)), key=lambda e: e.url)

    def glob(self, pattern: UrlLike) -> list[Entry]:
        """The files and folders that match, by URL. Always fresh."""
        backend, canonical, _ = self.resolve(pattern)
        return sorted(retrying(lambda: backend.glob(canonical)), key=lambda entry: entry.url)

    def source(self, file: UrlLike | Entry, *, fresh: bool = False, scan: Scan | None = None) -> Source:
        """Opens a file for positional reads. Given an entry, it makes no request until it is read."""
        entry = file if isinstance(file, Entry) else self.stat(file, fresh=fresh)
        if entry.is_dir:
            raise IsADirectoryError(errno.EISDIR, "Is a directory", entry.label)
        backend, canonical, settings = self.resolve(entry.url)
        cached = _cached(backend, settings)
        if not (cached and entry.cacheable) and (direct := backend.direct(entry)):
            return direct
        opened = self.cache.open(
            filename_of(canonical),
            entry.signature if cached and entry.cacheable else None,
            entry.size,
            functools.partial(self._fetch, entry),
            origin=backend.origin(canonical),
            block_bytes=settings.block_size,
            max_age=settings.max_age,
            fresh=fresh or not settings.stat_max_age,
            scan=scan,
        )
        return CachedSource(entry, opened)

    def reader(self, file: UrlLike | Entry | Source) -> Reader:
        """A binary `io` object with adaptive read-ahead. It takes over a source that it is given."""
        source = file if isinstance(file, Source) else self.source(file)
        reopen = (
            None if isinstance(file, Entry | Source) else functools.partial(self.source, file, fresh=True)
        )
        return Reader(RawReader(source, self.config.fetch.readahead, reopen), self)

    def read_bytes(self, file: UrlLike | Entry, *, fresh: bool = False) -> bytes:
        """A whole file. Use `fresh` for manifests and state files."""
        source = self.source(file, fresh=fresh)
        reopen = None if isinstance(file, Entry) else functools.partial(self.source, file, fresh=True)
        with RawReader(source, self.config.fetch.readahead, reopen) as raw:
            return raw.readall()

    def recall(self, entry: Entry, kind: str) -> bytes | None:
        """What `remember` stored for this version of a file, from any process on the host."""
        return self.cache.notes.get(*self._subject(entry, kind)) if entry.cacheable else None

    def remember(self, entry: Entry, kind: str, value: bytes) -> None:
        """Keeps something derived from a file, such as its record count, for as long as there is room."""
        if entry.cacheable:
            self.cache.notes.put(*self._subject(entry, kind), value)

    def drain(self) -> None:
        """Waits until all that has been read is in the disk cache."""
        self.cache.finish()

    def _subject(self, entry: Entry, kind: str) -> tuple[str, str]:
        backend, canonical, _ = self.resolve(entry.url)
        return filename_of(canonical), json.dumps(
            [kind, backend.origin(canonical), entry.signature, entry.size]
        )

    def _fetch(self, entry: Entry, offset: int, size_bytes: int) -> list[bytes]:
        backend, canonical, settings = self.resolve(entry.url)
        pieces: list[bytes] = []

        def fetch_rest() -> None:
            done = sum(map(len, pieces))
            if done < size_bytes:
                backend.read(entry, offset + done, size_bytes - done, pieces)
            if (done := sum(map(len, pieces))) < size_bytes:
                raise TransientError(f"{entry.label}: asked for {size_bytes} bytes at {offset}, got {done}")

        def count_retry() -> None:
            self.cache.counters.retries += 1

        try:
            retrying(fetch_rest, count_retry)
        except FileChangedError:
            if settings.stat_max_age:
                self.cache.notes.put(filename_of(canonical), f"stat {backend.origin(canonical)}", b"")
            raise
        return pieces


def _cached(backend: Backend, settings: UrlSettings) -> bool:
    return backend.cached_by_default if settings.cache is None else settings.cache
