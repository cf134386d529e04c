"""tfio as an fsspec file system, which is also what `tfio::` before a URL gives."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterable, Mapping
from typing import IO, Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.utils import isfilelike

from tfio.fs import bulk
from tfio.fs.backends.upload import os_error
from tfio.fs.browsing import Browser
from tfio.fs.opening import CompressedWriter, as_text
from tfio.fs.ranges import read_ranges, read_spans
from tfio.fs.transfer import Transfer
from tfio.fs.urls import UrlLike
from tfio.fs.workers import FILES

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


class TfioFileSystem(Browser):
    """Safe across threads and forks, and can be pickled."""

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
        if compression is not None and "+" in mode:
            raise ValueError(f"a compressed file cannot be both read and written, as the mode {mode!r} asks")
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
        return file if "b" in mode else as_text(file, mode, *text)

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
        files: dict[Any, Any] = path if isinstance(path, dict) else {path: value}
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
