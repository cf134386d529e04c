"""fsspec's operations on many files: its rules say where each goes, and `Transfer` takes it there."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem

from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.transfer import Transfer, check_apart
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
    planner = _Planner(fs)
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
        check_apart(entry, canonical)
        return None if entry.is_dir and backend.flat and method != "mv" else (entry, canonical)

    return [found for found in FILES.map(pair, planner.urls, fs.storage.config.fetch.connections) if found]


def run(fs: TfioFileSystem, pairs: Pairs, callback: Any, *, exclusive: bool = False) -> None:
    """The callback counts files."""
    callback.set_size(len(pairs))
    Transfer(fs.storage, exclusive=exclusive).run(pairs, lambda: callback.relative_update(1))


def move(fs: TfioFileSystem, source: Any, target: Any, *, maxdepth: int | None, recursive: bool) -> None:
    """Only what has been copied is removed."""
    storage = fs.storage
    if maxdepth is None and not isinstance(source, list | tuple) and not fs.is_pattern(os.fspath(source)):
        source, target = os.fspath(source), os.fspath(target)
        url, destination = fs.url_of(source), fs.url_of(target)
        if not source.endswith("/") and (target.endswith("/") or fs.isdir(target)):
            destination = join(destination, url.rpartition("/")[2])
        return storage.move(url, destination)
    pairs = plan(fs, "mv", source, target, recursive=recursive, maxdepth=maxdepth)
    if maxdepth is not None:
        pairs = [pair for pair in pairs if not pair[0].is_dir]
    folders = {entry.url for entry, _ in pairs if entry.is_dir}
    tops = [(entry.url, url) for entry, url in pairs if parent(entry.url) not in folders]
    if len({url for _, url in tops}) < len(tops):
        raise FileExistsError(f"several files would be moved to one name in {target}")
    list(FILES.map(lambda pair: storage.move(*pair), tops, storage.config.fetch.connections))


def remove(fs: TfioFileSystem, path: Any, *, recursive: bool, maxdepth: int | None) -> None:
    """Of a list, what is already gone is passed over."""
    storage, view = fs.storage, fs.snapshot()
    paths = _as_text(path)
    if paths == []:
        return
    if "" in ([paths] if isinstance(paths, str) else paths):
        raise FileNotFoundError("an empty path names nothing to remove")
    urls = [fs.url_of(one) for one in view.expand_path(paths)]
    single = isinstance(paths, str) and urls == [fs.url_of(paths)]
    if recursive and maxdepth is None:
        trees = FILES.map(lambda url: storage.remove_tree(url, missing_ok=not single), _outermost(urls), 8)
        list(trees)
    elif recursive:
        for url in urls:
            _remove_to_depth(storage, storage.stat(url, fresh=True), maxdepth or 0)
    elif single:
        storage.remove(urls[0])
    else:
        storage.remove_many(urls)


def _outermost(urls: list[str]) -> list[str]:
    named = set(urls)
    return [url for url in urls if parent(url) not in named or url == "/"]


def _remove_to_depth(storage: Storage, entry: Entry, depth: int) -> None:
    if not entry.is_dir or storage.resolve(entry.url)[0].is_link(entry.url):
        return storage.remove_many([entry.url])
    for child in storage.listing(entry.url) if depth else ():
        _remove_to_depth(storage, child, depth - 1)
    with suppress(FileNotFoundError):
        if not storage.listing(entry.url):
            storage.remove_folder(entry.url)
