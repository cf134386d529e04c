"""tfio as an fsspec file system, which is also what `tfio::` before a URL gives."""

from __future__ import annotations

import copy
import errno
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import IO, Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.chained import ChainedFileSystem
from fsspec.utils import isfilelike

from tfio.config import ConfigLike
from tfio.fs import bulk
from tfio.fs.backends import Backend
from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry
from tfio.fs.opening import CompressedWriter, as_text
from tfio.fs.ranges import read_ranges, read_spans
from tfio.fs.storage import Storage
from tfio.fs.transfer import Transfer
from tfio.fs.urls import UrlLike, normalize
from tfio.fs.workers import FILES

Info = dict[str, Any]

_FSSPEC_OPTIONS = {"asynchronous", "loop", "use_listings_cache", "listings_expiry_time", "max_paths"}
_TUNING = {
    "block_size",
    "cache_options",
    "cache_type",
    "concurrency",
    "fill_cache",
    "max_concurrency",
    "size",
}


def _refuse(options: Mapping[str, Any]) -> None:
    """Others' tuning is ignored. What would change the result, such as a version or an ACL, must not be."""
    if unknown := sorted(name for name in options.keys() - _TUNING if options[name] is not None):
        raise TypeError(f"tfio does not take {', '.join(unknown)} for one file; use the storage options")


class TfioFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """Paths are spelt as the store's own fsspec file system spells them. Safe across threads and forks."""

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

    def snapshot(self) -> TfioFileSystem:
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
        for one in map(os.fspath, [path] if isinstance(path, str | os.PathLike) else path):
            literal = assume_literal or not self.is_pattern(one)
            with suppress(FileNotFoundError):
                found.update(super().expand_path([one], recursive, maxdepth, literal))
        if not found:
            raise os_error(errno.ENOENT, str(path))
        return sorted(found)

    # Reading and writing

    def open(
        self,
        path: UrlLike,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: object = None,
        compression: str | None = None,
        **options: Any,
    ) -> IO[Any]:
        text = [options.pop(name, None) for name in ("encoding", "errors", "newline")]
        held = not options.pop("autocommit", not self._intrans)
        _refuse(options)
        url = self.url_of(path)
        compression = get_compression(url, compression)
        file: Any = self.storage.open(url, mode.replace("t", "").replace("b", "") + "b")
        if not file.writable() and not hasattr(file, "size"):
            file.size = os.fstat(file.fileno()).st_size
        if held and file.writable() and "a" not in mode:
            file.raw.held = True
            if self._intrans:
                self.transaction.files.append(file)
        if compression is not None:
            packed = compr[compression](file, mode="w" if file.writable() else "r")
            file = CompressedWriter(packed, file) if file.writable() else packed
        return file if "b" in mode else as_text(file, mode, *text)  # type: ignore[no-any-return]

    def cat_file(
        self, path: UrlLike, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        _refuse(options)
        if start is None and end is None:
            return self.storage.read_bytes(self.url_of(path))
        return read_spans(self.storage, self.url_of(path), [(start, end)])[0]

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: object = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[Any]:
        _refuse(options)
        if not isinstance(paths, list):
            raise TypeError(f"paths must be a list, not {type(paths).__name__}")
        starts, ends = (at if isinstance(at, Iterable) else [at] * len(paths) for at in (starts, ends))
        found = read_ranges(self.storage, list(map(self.url_of, paths)), list(zip(starts, ends, strict=True)))
        for result in found if on_error != "return" else ():
            if isinstance(result, OSError):
                raise result
        return found

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        view = self.snapshot()
        paths = view.expand_path(path, recursive)
        if not isinstance(path, list) and paths == [self._path_of(path)]:
            return self.cat_file(paths[0], **options)
        folders = {url for url, entry in (view._seen or {}).items() if entry.is_dir}
        paths = [one for one in paths if self.url_of(one) not in folders]
        bounds = options.pop("start", None), options.pop("end", None)
        found = self.cat_ranges(
            paths, *bounds, on_error="raise" if on_error == "raise" else "return", **options
        )
        pairs = zip(paths, found, strict=True)
        return {one: data for one, data in pairs if on_error == "return" or not isinstance(data, OSError)}

    def pipe_file(self, path: UrlLike, value: bytes, mode: str = "overwrite", **options: Any) -> None:
        _refuse(options)
        if not self._intrans:
            return self.storage.write_bytes(self.url_of(path), value, exclusive=mode == "create")
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def pipe(self, path: Any, value: bytes | None = None, **options: Any) -> None:
        files = path if isinstance(path, dict) else {path: value}
        connections = self.storage.config.fetch.connections
        list(FILES.map(lambda name: self.pipe_file(name, files[name], **options), files, connections))

    # Copying

    def _copy_one(self, source: str, target: str, callback: Any, *, exclusive: bool = False) -> None:
        entry = self.storage.stat(source)
        if not entry.is_dir:
            callback.set_size(entry.size)
            transfer = Transfer(self.storage, callback.relative_update, exclusive=exclusive)
            transfer.run(transfer.plan(entry, target))
        elif not self._backend(target).flat:
            self.storage.makedirs(target)

    def get_file(
        self,
        rpath: UrlLike,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        _refuse(options)
        if outfile is None and not isfilelike(lpath):
            return self._copy_one(self.url_of(rpath), os.fspath(lpath), callback)
        with self.open(rpath) as file:
            shutil.copyfileobj(file, lpath if outfile is None else outfile, self.blocksize)

    def put_file(
        self,
        lpath: UrlLike,
        rpath: UrlLike,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        _refuse(options)
        self._copy_one(os.fspath(lpath), self.url_of(rpath), callback, exclusive=mode == "create")

    def cp_file(self, path1: UrlLike, path2: UrlLike, **options: Any) -> None:
        _refuse(options)
        self._copy_one(self.url_of(path1), self.url_of(path2), DEFAULT_CALLBACK)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        _refuse(options)
        bulk.run(self, bulk.plan(self, "get", rpath, lpath, recursive=recursive, maxdepth=maxdepth), callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        exclusive = options.pop("mode", None) == "create"
        _refuse(options)
        pairs = bulk.plan(self, "put", lpath, rpath, recursive=recursive, maxdepth=maxdepth)
        bulk.run(self, pairs, callback, exclusive=exclusive)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        _refuse(options)
        missing_ok = on_error == "ignore" or (on_error is None and recursive)
        pairs = bulk.plan(
            self, "copy", path1, path2, recursive=recursive, maxdepth=maxdepth, missing_ok=missing_ok
        )
        bulk.run(self, pairs, DEFAULT_CALLBACK)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> None:
        _refuse(options)
        if path1 != path2:
            bulk.move(self, path1, path2, recursive=recursive, maxdepth=maxdepth)

    # Removing, and folders

    def rm_file(self, path: UrlLike) -> None:
        self.storage.remove(self.url_of(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        bulk.remove(self, path, recursive=recursive, maxdepth=maxdepth)

    def _is_prefix(self, url: str) -> bool:
        """An object store has no folders to make or remove, other than its buckets."""
        return self._backend(url).flat and "/" in url.partition("://")[2]

    def mkdir(self, path: UrlLike, create_parents: bool = True, **_: Any) -> None:
        if not (create_parents or self._is_prefix(self.url_of(path)) or self.isdir(self._parent(path))):
            raise os_error(errno.ENOENT, self.url_of(path))
        self.makedirs(path)

    def makedirs(self, path: UrlLike, exist_ok: bool = False) -> None:
        url = self.url_of(path)
        if not self._is_prefix(url):
            if not exist_ok and self.exists(url):
                raise os_error(errno.EEXIST, url)
            self.storage.makedirs(url)

    def rmdir(self, path: UrlLike) -> None:
        self.storage.remove_folder(self.url_of(path))
