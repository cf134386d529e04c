"""fsspec's operations on many files: its rules say where each goes, and `Transfer` takes it there."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem

from tfio.fs.backends.upload import os_error
from tfio.fs.entry import Entry
from tfio.fs.overlaps import Places
from tfio.fs.storage import Storage
from tfio.fs.transfer import Transfer, exact_url
from tfio.fs.urls import join, normalize, parent
from tfio.fs.workers import FILES

if TYPE_CHECKING:
    from tfio.fs.filesystem import TfioFileSystem

Pairs = list[tuple[Entry, str]]


class _Planner:
    """Stands in for the file system in fsspec's own methods: it notes each copy instead of making it."""

    def __init__(self, fs: TfioFileSystem) -> None:
        self.view = fs.snapshot()
        self.expand_path = self.view.expand_path
        self.isdir = self.view.isdir
        self._strip_protocol = fs._strip_protocol
        self.urls: list[tuple[str, str]] = []

    def get_file(self, source: str, target: str, **_: Any) -> None:
        self.urls.append((self.view.url_of(source), os.fspath(target)))

    def put_file(self, source: str, target: str, **_: Any) -> None:
        self.urls.append((normalize(source)[1], self.view.url_of(target)))

    def cp_file(self, source: str, target: str, **_: Any) -> None:
        self.urls.append((self.view.url_of(source), self.view.url_of(target)))


def _as_text(paths: Any) -> Any:
    return [os.fspath(path) for path in paths] if isinstance(paths, list | tuple) else os.fspath(paths)


def plan(
    fs: TfioFileSystem, method: str, source: Any, target: Any, *, missing_ok: bool = False, **how: Any
) -> Pairs:
    planner, places = _Planner(fs), Places(fs.storage)
    getattr(AbstractFileSystem, "copy" if method == "mv" else method)(
        planner, _as_text(source), _as_text(target), **how
    )

    def pair(urls: tuple[str, str]) -> tuple[Entry, str] | None:
        try:
            entry = planner.view.entry_at(urls[0])
        except FileNotFoundError:
            if missing_ok:
                return None
            raise
        backend, canonical, _ = fs.storage.resolve(urls[1])
        places.check_apart(entry, canonical)
        return None if entry.is_dir and backend.flat and method != "mv" else (entry, canonical)

    return [found for found in FILES.map(pair, planner.urls, fs.storage.config.fetch.connections) if found]


def run(fs: TfioFileSystem, pairs: Pairs, callback: Any, *, exclusive: bool = False) -> None:
    """The callback counts files."""
    callback.set_size(len(pairs))
    Transfer(fs.storage, exclusive=exclusive).run(pairs, lambda: callback.relative_update(1))


def _named(fs: TfioFileSystem, path: str) -> str:
    """On an object store a last slash is kept: it tells a folder from a file of the same name."""
    url = fs.url_of(path)
    return join(url, "") if path.endswith("/") and fs.storage.resolve(url)[0].flat else url


def move(fs: TfioFileSystem, source: Any, target: Any, *, maxdepth: int | None, recursive: bool) -> None:
    """Only what has been copied is removed."""
    storage = fs.storage
    if maxdepth is None and not isinstance(source, list | tuple) and not fs.is_pattern(os.fspath(source)):
        source, target = os.fspath(source), os.fspath(target)
        url, destination = _named(fs, source), fs.url_of(target)
        if not source.endswith("/") and (target.endswith("/") or fs.isdir(target)):
            destination = join(destination, url.rpartition("/")[2])
        return storage.move(url, destination)
    pairs = plan(fs, "mv", source, target, recursive=recursive, maxdepth=maxdepth)
    if maxdepth is not None:
        pairs = [pair for pair in pairs if not pair[0].is_dir]
    folders = {entry.url for entry, _ in pairs if entry.is_dir}
    tops = [(entry, url) for entry, url in pairs if parent(entry.url) not in folders]
    if len({url for _, url in tops}) < len(tops):
        raise FileExistsError(f"several files would be moved to one name in {target}")
    Transfer(storage).check_moves(tops)
    list(
        FILES.map(
            lambda pair: storage.move(exact_url(storage, pair[0]), pair[1]),
            tops,
            storage.config.fetch.connections,
        )
    )


def remove(fs: TfioFileSystem, path: Any, *, recursive: bool, maxdepth: int | None) -> None:
    """Of a list, what is already gone is passed over."""
    storage, view = fs.storage, fs.snapshot()
    paths = _as_text(path)
    if paths == []:
        return
    if "" in ([paths] if isinstance(paths, str) else paths):
        raise FileNotFoundError("an empty path names nothing to remove")
    urls = _expanded(view, [paths] if isinstance(paths, str) else paths)
    single = isinstance(paths, str) and urls == [_named(fs, paths)]
    if recursive and maxdepth is None:
        trees = FILES.map(
            lambda url: storage.remove_tree(url, missing_ok=not single), _outermost(storage, urls), 8
        )
        list(trees)
    elif recursive:
        for url in urls:
            _remove_to_depth(storage, storage.stat(url, fresh=True), maxdepth or 0)
    elif single:
        storage.remove(urls[0])
    else:
        storage.remove_many(url for url in urls if not url.endswith("/"))


def _expanded(view: TfioFileSystem, paths: list[str]) -> list[str]:
    urls: set[str] = set()
    for path in paths:
        with suppress(FileNotFoundError):
            slash = "/" * path.endswith("/")
            found = view.glob(path) if view.is_pattern(path) else [view.url_of(path)]
            urls.update(_named(view, one + slash) for one in found)
    if not urls:
        raise os_error(errno.ENOENT, str(paths[0] if len(paths) == 1 else paths))
    return sorted(urls)


def _outermost(storage: Storage, urls: list[str]) -> list[str]:
    named = set(urls)

    def is_named_folder(url: str) -> bool:
        return url + "/" in named or (
            url in named and storage.exists(url) and storage.stat(url, fresh=True).is_dir
        )

    folders = set(filter(is_named_folder, set(map(parent, urls))))
    return [url for url in urls if parent(url) not in folders or url == "/"]


def _remove_to_depth(storage: Storage, entry: Entry, depth: int) -> None:
    if not entry.is_dir or storage.resolve(entry.url)[0].is_link(entry.url):
        return storage.remove_many([entry.url])
    for child in storage.listing(entry.url) if depth else ():
        _remove_to_depth(storage, child, depth - 1)
    with suppress(FileNotFoundError):
        if not storage.listing(exact_url(storage, entry)):
            storage.remove_folder(exact_url(storage, entry))
