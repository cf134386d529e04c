"""All stores behind one object, by URL: what the fsspec, gfile, dataset and checkpoint layers call."""

from __future__ import annotations

import errno
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, cast

from tfio.config import Config, ConfigLike, UrlSettings, as_config
from tfio.errors import FileChangedError
from tfio.fs import columns, globbing
from tfio.fs.appender import open_appender
from tfio.fs.backends import backend_for
from tfio.fs.backends.base import Backend
from tfio.fs.backends.upload import is_unfinished, os_error
from tfio.fs.caches import Cache, all_caches, get_cache
from tfio.fs.entry import Entry
from tfio.fs.opening import open_file
from tfio.fs.reader import RawReader, Reader
from tfio.fs.remembered import forget_files, forget_stat, remembered_listing, remembered_stat
from tfio.fs.retry import retrying
from tfio.fs.source import CachedSource, Source
from tfio.fs.transfer import Progress, Transfer
from tfio.fs.urls import UrlLike, filename_of, join, normalize
from tfio.fs.writer import Writer, bytes_of
from tfio.fs.writing import open_writer, write_whole
from tfio_cache import Scan, Sink, StreamingFetch

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MOVES = 8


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

    def is_cached(self, url: UrlLike) -> bool:
        """Whether reads of this URL go through the cache."""
        backend, _, settings = self.resolve(url)
        return _cached(backend, settings)

    def plain_path(self, url: UrlLike) -> str | None:
        """The path of a local file that does not go through the cache; otherwise None."""
        protocol, canonical = normalize(url)
        return canonical if protocol == "file" and not self.config.for_url(canonical).cache else None

    def stat(self, url: UrlLike, *, fresh: bool = False) -> Entry:
        """Asks the store, unless `stat_max_age` allows an earlier answer about a file and `fresh` is off."""
        backend, canonical, settings = self.resolve(url)
        ask = functools.partial(retrying, lambda: backend.stat(canonical))
        if not settings.stat_max_age or not _cached(backend, settings):
            return ask()
        max_age = 0 if fresh else settings.stat_max_age
        return remembered_stat(self.cache, canonical, backend.origin(canonical), max_age, ask)

    def exists(self, url: UrlLike) -> bool:
        """Whether there is a file or folder. Always fresh. A store that cannot say raises."""
        try:
            self.stat(url, fresh=True)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def listing(self, url: UrlLike, *, recursive: bool = False, remembered: bool = False) -> list[Entry]:
        """A folder's files and folders, by URL; if `recursive`, all the files below it.

        Raises `FileNotFoundError` or `NotADirectoryError` unless it is a folder. Fresh, unless `remembered`
        is on and `stat_max_age` allows an earlier answer.
        """
        backend, canonical, _ = self.resolve(url)
        ask = functools.partial(retrying, lambda: backend.listing(canonical, recursive=recursive))
        return self._listed(canonical, canonical, f"recursive={recursive}", ask, remembered)

    def tree(self, url: UrlLike) -> list[Entry]:
        """All the files and folders below a folder, by URL. Always fresh."""
        backend, canonical, _ = self.resolve(url)
        return self._listed(canonical, canonical, "", lambda: globbing.tree(backend, canonical), False)

    def glob(self, pattern: UrlLike, *, remembered: bool = False) -> list[Entry]:
        """The files and folders that match, by URL; after a last slash, folders. Fresh like `listing`."""
        text = os.fspath(pattern).removeprefix("tfio::")
        backend, canonical, _ = self.resolve(text)
        if not backend.is_pattern(text):
            try:
                return [self.stat(text, fresh=not remembered)]
            except (FileNotFoundError, NotADirectoryError):
                return []
        folder, names = globbing.split_pattern(canonical)
        if canonical.startswith("/") and "://" not in text:
            # The working folder's name is no pattern.
            written, names = globbing.split_pattern(text if "/" in text else f"./{text}")
            folder = normalize(written)[1]
        ask = functools.partial(globbing.matches, backend, folder, names)
        found = self._listed(folder, canonical, "/".join(names), ask, remembered)
        return [entry for entry in found if entry.is_dir] if text.endswith("/") else found

    def _listed(
        self, folder: str, url: str, question: str, ask: Callable[[], list[Entry]], remembered: bool
    ) -> list[Entry]:
        def finished() -> list[Entry]:
            entries = (e for e in ask() if not (e.url.endswith(".tmp") and is_unfinished(e.name)))
            return sorted(entries, key=lambda entry: entry.url)

        backend, _, settings = self.resolve(url if url != folder else folder.removesuffix("/") + "/")
        if not (remembered and settings.stat_max_age and _cached(backend, settings)):
            return finished()
        question = json.dumps([question, backend.origin(url)])
        return remembered_listing(self.cache, folder, question, settings.stat_max_age, finished)

    def source(self, file: UrlLike | Entry, *, fresh: bool = False, scan: Scan | None = None) -> Source:
        """Opens a file for positional reads. Given an entry, it makes no request until it is read."""
        if isinstance(file, Entry):
            return self._source(file, fresh, scan)
        for _ in range(_MOVES):
            with suppress(FileChangedError):  # Replaced between the stat and the open.
                return self._source(self.stat(file, fresh=fresh), fresh, scan)
            fresh = True
        return self._source(self.stat(file, fresh=True), True, scan)

    def _source(self, entry: Entry, fresh: bool, scan: Scan | None) -> Source:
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
            StreamingFetch(functools.partial(self.fetch, entry)),
            origin=backend.origin(canonical),
            block_bytes=settings.block_size,
            max_age=settings.max_age,
            fresh=fresh or not settings.stat_max_age,
            scan=scan,
        )
        return CachedSource(entry, opened)

    def reader(self, file: UrlLike | Entry | Source) -> Reader:
        """A binary `io` object with adaptive read-ahead. It takes over a source that it is given."""
        raw = self._raw_reader(file, False)
        columnar = isinstance(raw.source, CachedSource) and raw.name.endswith(columns.SUFFIXES)
        return (columns.ParquetReader if columnar else Reader)(raw, self)

    def read_bytes(self, file: UrlLike | Entry, *, fresh: bool = False) -> bytes:
        """A whole file. Use `fresh` for manifests and state files."""
        with self._raw_reader(file, fresh) as raw:
            return raw.readall()

    def _raw_reader(self, file: UrlLike | Entry | Source, fresh: bool) -> RawReader:
        source = file if isinstance(file, Source) else self.source(file, fresh=fresh)
        pinned = isinstance(file, Entry | Source)
        reopen = None if pinned else functools.partial(self.source, file, fresh=True)  # type: ignore[arg-type]
        return RawReader(source, self.config.fetch.readahead, reopen)

    def open(
        self,
        url: UrlLike,
        mode: str = "rb",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Like the built-in `open`. Text is UTF-8 by default. A file opened for writing has `abort`."""
        return open_file(self, url, mode, encoding, errors, newline)

    def writer(self, url: UrlLike, *, exclusive: bool = False, append: bool = False) -> Writer:
        """A binary `io` object: `close` publishes it and `abort` discards it. Missing folders are made.

        With `append`, `flush` publishes too, and nothing is ever discarded.
        """
        return cast(Writer, open_appender(self, url)) if append else open_writer(self, url, exclusive)

    def write_bytes(self, url: UrlLike, data: ReadableBuffer, *, exclusive: bool = False) -> None:
        """Writes a whole file. Of several `exclusive` writers, all but one get `FileExistsError`."""
        write_whole(self, url, bytes_of(data), exclusive)

    def remove(self, url: UrlLike) -> None:
        """Removes one file or link. Raises `FileNotFoundError` or `IsADirectoryError` if it is neither."""
        backend, canonical, _ = self.resolve(url)
        if not backend.is_link(canonical) and self.stat(canonical, fresh=True).is_dir:
            raise os_error(errno.EISDIR, canonical)
        self._remove(backend, canonical)

    def _remove(self, backend: Backend, url: str) -> None:
        try:
            retrying(lambda: backend.remove(url))
        finally:
            self.forget(url)

    def remove_many(self, urls: Iterable[UrlLike]) -> None:
        """Removes files in no particular order, in few requests. Those already gone are passed over."""
        groups: dict[Backend, list[str]] = {}
        for url in urls:
            backend, canonical, _ = self.resolve(url)
            groups.setdefault(backend, []).append(canonical)
        for backend, group in groups.items():
            try:
                retrying(functools.partial(backend.remove_many, group))
            finally:
                self.forget(*group)

    def remove_tree(self, url: UrlLike, *, missing_ok: bool = False) -> None:
        """Removes a file, or a folder with all in it. It follows no link, and takes no name for a pattern."""
        backend, canonical, _ = self.resolve(url)
        try:
            is_folder = not backend.is_link(canonical) and self.stat(canonical, fresh=True).is_dir
        except FileNotFoundError:
            if not missing_ok:
                raise
            if not backend.flat:
                return
            is_folder = True  # It may still hold unfinished uploads.
        if not is_folder:
            return self._remove(backend, canonical)
        doomed = {join(canonical, "")}
        try:
            retrying(lambda: doomed.update(backend.remove_tree(canonical)))
        finally:
            self.forget(*doomed)

    def remove_folder(self, url: UrlLike) -> None:
        """Removes a folder that is empty."""
        backend, canonical, _ = self.resolve(url)
        if self.listing(canonical):
            raise os_error(errno.ENOTEMPTY, canonical)
        try:
            retrying(lambda: backend.remove_folder(canonical))
        finally:
            self.forget(join(canonical, ""))

    def makedirs(self, url: UrlLike) -> None:
        """Makes a folder unless it exists; on an object store, by writing a marker. Writers need none."""
        backend, canonical, _ = self.resolve(url)
        try:
            retrying(lambda: backend.makedirs(canonical))
        finally:
            self.forget(join(canonical, ""))

    def copy(self, source: UrlLike | Entry, target: UrlLike, *, progress: Progress | None = None) -> None:
        """Copies a file, or a folder's content, to exactly `target`, replacing files that are there."""
        transfer = Transfer(self, progress)
        transfer.run(
            transfer.plan(source if isinstance(source, Entry) else self.stat(source, fresh=True), target)
        )

    def move(self, source: UrlLike, target: UrlLike, *, progress: Progress | None = None) -> None:
        """Renames where the store can; otherwise copies everything, and only then removes the source."""
        Transfer(self, progress).move(source, target)

    def forget(self, *urls: str) -> None:
        """Drops all that the caches know of these files, and the listings that they are in."""
        resolved = (self.resolve(url) for url in urls)
        known = [url for backend, url, settings in resolved if backend.cached_by_default or settings.cache]
        if known:
            for cache in {self.cache, *all_caches()}:
                forget_files(cache, known)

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

    def fetch(self, entry: Entry, offset: int, size_bytes: int, pieces: Sink) -> None:
        """Downloads a range of that version, past the cache."""
        backend, canonical, settings = self.resolve(entry.url)

        def count_retry() -> None:
            self.cache.counters.retries += 1

        try:
            backend.fetch(entry, offset, size_bytes, pieces, count_retry)
        except FileChangedError:
            if settings.stat_max_age:
                forget_stat(self.cache, canonical, backend.origin(canonical))
            raise


def _cached(backend: Backend, settings: UrlSettings) -> bool:
    return backend.cached_by_default if settings.cache is None else settings.cache
