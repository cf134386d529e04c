"""The half of the fsspec file system that names, lists and describes files."""

from __future__ import annotations

import copy
import errno
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

from fsspec.implementations.chained import ChainedFileSystem

from tfio.config import ConfigLike
from tfio.fs.backends.base import Backend
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, normalize
from tfio.fs.workers import FILES

Info = dict[str, Any]

_FSSPEC_OPTIONS = {"asynchronous", "loop", "use_listings_cache", "listings_expiry_time", "max_paths"}


class Browser(ChainedFileSystem):  # type: ignore[misc]
    """Paths are spelt as the store's own fsspec file system spells them."""

    protocol = "tfio"
    cachable = False  # Instances are cheap, and one that was kept would keep its settings.
    _strip_tokenize_options = ("fo",)

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        *,
        fo: str | None = None,
        config: ConfigLike = None,
        **storage_options: Any,
    ) -> None:
        super().__init__()
        options = {**(target_options or {}), **storage_options}
        self.storage = Storage(config, {name: options[name] for name in options.keys() - _FSSPEC_OPTIONS})
        self.target_protocol = normalize(f"{target_protocol or 'file'}:///")[0]
        self.root_marker = "/" if self.target_protocol in ("file", "memory") else ""
        self._seen: dict[str, Entry] | None = None
        # fsspec needs the class's own versions of these to parse a chained URL.
        self._strip_protocol, self._parent = self._path_of, self._parent_of

    def snapshot(self) -> Self:
        """A copy that remembers what it has listed, for the length of one bulk operation."""
        view = copy.copy(self)
        view.storage, view._seen = self.storage, {}
        return view

    # Names

    def url_of(self, path: UrlLike) -> str:
        text = os.fspath(path).removeprefix("tfio::").removeprefix("tfio://")
        if self.target_protocol == "file":
            return normalize(text or ".")[1]
        if "://" not in text.partition("?")[0]:
            rooted = self.target_protocol in ("memory", "s3", "gs", "az", "hf")
            text = f"{self.target_protocol}://{text.lstrip('/') if rooted else text}"
        url = normalize(text)[1]
        return url if url.startswith("http") or url.endswith("://") else url.rstrip("/")

    def _backend(self, url: str) -> Backend:
        return self.storage.resolve(url)[0]

    def _path_of(self, path: Any) -> Any:
        if isinstance(path, list):
            return [self._path_of(one) for one in path]
        url = self.url_of(path)
        return self._backend(url).path(url)

    def _parent_of(self, path: UrlLike) -> str:
        parent: str = self._path_of(path).rpartition("/")[0]
        return parent or self.root_marker

    def unstrip_protocol(self, name: str) -> str:
        url = self.url_of(name)
        return f"tfio::file://{url}" if url.startswith("/") else f"tfio::{url}"

    def is_pattern(self, path: str) -> bool:
        """Not if a file or folder has that very name."""
        return self._backend(self.url_of(path)).is_pattern(path) and not self.exists(path)

    # Looking

    def entry_at(self, url: str, *, fresh: bool = False) -> Entry:
        if self._seen is None:
            return self.storage.stat(url, fresh=fresh)
        return self._seen.get(url) or self._seen.setdefault(url, self.storage.stat(url, fresh=True))

    def _infos(self, entries: Iterable[Entry]) -> dict[str, Info]:
        infos, backend = {}, None
        for entry in entries:
            backend = backend or self._backend(entry.url)
            if self._seen is not None:
                self._seen[entry.url] = entry
            name = backend.path(entry.url)
            infos[name] = {"name": name, "size": 0, "type": "directory"}
            if not entry.is_dir:
                infos[name].update(size=entry.size, type="file", mtime=entry.mtime, signature=entry.signature)
        return infos

    def info(self, path: UrlLike, refresh: bool = False, **_: Any) -> Info:
        return self._infos([self.entry_at(self.url_of(path), fresh=refresh)]).popitem()[1]

    def _kind(self, path: UrlLike) -> str | None:
        """Unlike in fsspec, a store that cannot answer raises: it is not taken to lack the file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return "directory" if self.entry_at(self.url_of(path)).is_dir else "file"
        return None

    def exists(self, path: UrlLike, **_: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: UrlLike) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: UrlLike) -> bool:
        return self._kind(path) == "file"

    def modified(self, path: UrlLike) -> datetime:
        entry = self.entry_at(self.url_of(path))
        if entry.mtime is None:
            raise OSError(errno.ENOTSUP, "The store gives no modification time", entry.label)
        return datetime.fromtimestamp(entry.mtime, UTC)

    def sizes(self, paths: Iterable[UrlLike]) -> list[int]:
        return list(FILES.map(self.size, paths, self.storage.config.fetch.connections))

    def sign(self, path: UrlLike, expiration: int = 100, **options: Any) -> Any:
        return self._backend(self.url_of(path)).fs.sign(self._path_of(path), expiration=expiration, **options)

    def ls(self, path: UrlLike, detail: bool = True, **_: Any) -> list[Any]:
        url = self.url_of(path)
        try:
            infos = self._infos(self.storage.listing(url))
        except NotADirectoryError:
            infos = self._infos([self.entry_at(url)])
        return list(infos.values() if detail else infos)

    def find(
        self,
        path: UrlLike,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        url = self.url_of(path)
        try:
            entries = [Entry(url, 0, is_dir=True), *self._below(url, maxdepth, withdirs)]
        except FileNotFoundError:
            entries = []
        except NotADirectoryError:
            entries = [self.entry_at(url)] if self.exists(url) else []
        infos = self._infos(entry for entry in entries if withdirs or not entry.is_dir)
        return dict(sorted(infos.items())) if detail else sorted(infos)

    def _below(self, url: str, depth: int | None, withdirs: bool) -> list[Entry]:
        if depth is None:
            return self.storage.tree(url) if withdirs else self.storage.listing(url, recursive=True)
        entries = self.storage.listing(url)
        folders = [entry.url for entry in entries if entry.is_dir and depth > 1]
        deeper = FILES.map(
            lambda at: self._below(at, depth - 1, True), folders, self.storage.config.fetch.connections
        )
        return entries + [entry for found in deeper for entry in found]

    def du(self, path: UrlLike, total: bool = True, maxdepth: int | None = None, **how: Any) -> Any:
        sizes = {name: info["size"] for name, info in self.find(path, maxdepth, detail=True, **how).items()}
        return sum(sizes.values()) if total else sizes

    def glob(self, path: UrlLike, maxdepth: int | None = None, **how: Any) -> Any:
        text = os.fspath(path)
        if "**" in text or maxdepth is not None:
            return super().glob(text, maxdepth, **how)
        pattern = text if self.target_protocol == "file" else self.url_of(text) + "/" * text.endswith("/")
        infos = self._infos(self.storage.glob(pattern))
        return infos if how.get("detail") else list(infos)

    def expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **_: Any,
    ) -> list[str]:
        found: set[str] = set()
        for one in [path] if isinstance(path, str | os.PathLike) else path:
            literal = assume_literal or not self.is_pattern(os.fspath(one))
            with suppress(FileNotFoundError):
                found.update(super().expand_path([one], recursive, maxdepth, literal))
        if not found:
            raise os_error(errno.ENOENT, str(path))
        return sorted(found)
