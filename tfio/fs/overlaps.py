"""Refuses copies and moves whose sources and targets overlap, however their URLs are spelt."""

from __future__ import annotations

import errno
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tfio.fs.backends.objects import ObjectStore
from tfio.fs.entry import Entry, redact

if TYPE_CHECKING:
    from tfio.fs.storage import Storage

Pairs = Sequence[tuple[Entry, str]]


def _above(place: str) -> Iterator[str]:
    while "/" in place:
        yield (place := place.rpartition("/")[0])


class Places:
    """For the length of one command."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._real_folder = functools.cache(os.path.realpath)

    def of(self, url: str, *, follow: bool = True) -> str:
        """One text for all the spellings of a URL. Without `follow`, a link is a place of its own."""
        if url.startswith("/"):
            folder, name = os.path.split(url)
            if name == ".." or (follow and os.path.islink(url)):
                return os.path.realpath(url).rstrip("/")
            return os.path.join(self._real_folder(folder), name).rstrip("/")
        backend, url, _ = self._storage.resolve(url)
        if isinstance(backend, ObjectStore):
            return backend.address_of(url).rstrip("/")
        if backend.protocol in ("sftp", "ssh"):  # Whoever logs in.
            server = f"{backend.options.get('host')}:{backend.options.get('port', 22)}".lower()
            return f"sftp/{server}{os.path.normpath('/' + backend.path(url).lstrip('/'))}".rstrip("/")
        return (backend.url(backend.path(url)) if backend.protocol == "memory" else url).rstrip("/")

    def check_apart(self, source: Entry, target: str) -> None:
        one, other = self.of(source.url), self.of(target)
        if one == other:
            raise OSError(errno.EINVAL, "The source and the target are the same", source.label)
        if source.is_dir and other.startswith(one + "/"):
            raise OSError(errno.EINVAL, "A folder cannot go inside itself", source.label)

    def check_copies(self, pairs: Pairs) -> None:
        """Copies run at once, so one that replaced another's source could come first."""
        files = [pair for pair in pairs if not pair[0].is_dir]
        if len(files) > 1 and {entry.url[0] == "/" for entry, _ in files} & {
            url[0] == "/" for _, url in files
        }:
            sources = {self.of(entry.url) for entry, _ in files}
            for _, target in files:
                if self.of(target) in sources:
                    raise OSError(errno.EINVAL, "This is both a source and a target", redact(target))

    def meet(self, routes: Pairs) -> bool:
        """Whether any target is, holds or lies in a source or another target."""
        targets = [self.of(target) for _, target in routes]
        named = Counter(targets) + Counter({self.of(entry.url, follow=False) for entry, _ in routes})
        holding = {folder for place in named for folder in _above(place)}
        return any(
            named[place] > 1 or place in holding or any(folder in named for folder in _above(place))
            for place in targets
        )

    def check_moves(self, sources: Sequence[Entry], pairs: Pairs) -> None:
        """The sources will be removed, so nothing may go there."""
        files = {self.of(entry.url, follow=False) for entry in sources if not entry.is_dir}
        folders = {self.of(entry.url, follow=False) for entry in sources if entry.is_dir}
        taken: dict[str, Entry] = {}
        for entry, target in (pair for pair in pairs if not pair[0].is_dir):
            place = self.of(target)
            if place in files or place in folders or not folders.isdisjoint(_above(place)):
                raise OSError(errno.EINVAL, "This target is among what is being moved away", redact(target))
            if (other := taken.setdefault(place, entry)).url != entry.url:
                raise FileExistsError(f"{other.label} and {entry.label} would get the same name")
