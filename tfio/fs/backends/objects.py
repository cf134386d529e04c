"""What flat object stores have in common: folders are prefixes, and an empty one is a marker object."""

from __future__ import annotations

import errno
import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tfio.fs.backends.base import Backend
from tfio.fs.backends.upload import Upload, os_error
from tfio.fs.entry import Entry
from tfio.fs.retry import retrying
from tfio.fs.workers import PARTS
from tfio_cache import Sink


class ObjectStore(Backend):
    flat = True

    def split(self, url: str) -> tuple[str, str]:
        """The bucket and the key, which is taken as it is."""
        bucket, _, key = url.partition("://")[2].partition("/")
        return bucket, key

    def address_of(self, url: str) -> str:
        """One text for all the URLs that name an object."""
        return "/".join([self.protocol, self.origin(url).rstrip("/"), *self.split(url)])

    @abstractmethod
    def head(self, url: str) -> Entry:
        """The object with exactly this key."""

    @abstractmethod
    def scan(self, folder: str, start: str, *, recursive: bool, first_only: bool = False) -> Iterator[Entry]:
        """What the store lists at `folder` + `start`. Folders and markers keep the slash at their end."""

    def buckets(self) -> list[str]:
        raise os_error(errno.ENOTSUP, f"{self.protocol}://")

    def make_bucket(self, url: str) -> None:
        raise os_error(errno.ENOTSUP, url)

    def remove_bucket(self, url: str) -> None:
        raise os_error(errno.ENOTSUP, url)

    @abstractmethod
    def new_upload(self, url: str, exclusive: bool, replacing: Entry | None) -> Upload:
        """With `replacing`, publishing over any other version raises `FileChangedError`."""

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        return self.stat(url)

    def stat(self, url: str) -> Entry:
        bucket, key = self.split(url)
        refusal: OSError = os_error(errno.ENOENT, url)
        if key and not key.endswith("/"):
            try:
                return self.head(url)
            except (FileNotFoundError, PermissionError) as error:  # A policy may cover only what is below.
                refusal = error
        if bucket and not any(self.scan(_slashed(url), "", recursive=False, first_only=True)) and key:
            raise refusal
        return Entry(url.rstrip("/") if bucket else url, 0, is_dir=True)

    def listing(self, url: str, *, recursive: bool) -> list[Entry]:
        found = self.starting_with(url, "", recursive=recursive)
        if not found and not self.stat(url).is_dir:
            raise os_error(errno.ENOTDIR, url)
        return found

    def starting_with(self, folder: str, start: str, *, recursive: bool) -> list[Entry]:
        if not self.split(folder)[0]:
            urls = [f"{self.protocol}://{name}" for name in self.buckets()]
            if recursive:
                return [entry for url in urls for entry in self.listing(url, recursive=True)]
            return [Entry(url, 0, is_dir=True) for url in urls]
        own = _slashed(folder)
        found = {
            entry.url: Entry(entry.url[:-1], 0, is_dir=True) if entry.url.endswith("/") else entry
            for entry in self.scan(own, start, recursive=recursive)
            if not (entry.url.endswith("/") and (recursive or entry.url in (own, own + "/")))
        }
        return list(found.values())

    def upload(self, url: str, *, exclusive: bool) -> Upload:
        if not self.split(url)[1]:
            raise os_error(errno.EISDIR, url)
        return self.new_upload(url, exclusive, None)

    def append(self, entry: Entry, tail: memoryview) -> bool:
        """Rewrites the object, but never over another appender's work."""
        upload = self.new_upload(entry.url, False, entry)
        size = entry.size + len(tail)
        step = upload.part_bytes * (1 + size // (upload.part_bytes * 10_000))
        try:
            if size <= step:
                whole = self._joined(entry, tail, 0, size)
                retrying(lambda: upload.put(whole))
                return True
            retrying(upload.start)
            for index, offset in enumerate(range(0, size, step)):
                part = self._joined(entry, tail, offset, min(offset + step, size))
                retrying(functools.partial(upload.send, index, part))
            retrying(upload.commit)
        except BaseException:
            with suppress(OSError):
                upload.abort()
            raise
        return True

    def _joined(self, entry: Entry, tail: memoryview, start: int, end: int) -> memoryview:
        """A part of the object as it will be."""
        part = memoryview(bytearray(end - start))
        old_bytes = max(0, min(end, entry.size) - start)
        part[old_bytes:] = tail[max(0, start - entry.size) : max(0, end - entry.size)]
        self.fetch(entry, start, old_bytes, Sink([part[:old_bytes]]))
        return part

    def remove_many(self, urls: Sequence[str]) -> None:
        def remove(url: str) -> None:
            with suppress(FileNotFoundError):
                retrying(lambda: self.remove(url))

        list(PARTS.map(remove, urls, self.connections))

    def remove_tree(self, url: str) -> Iterable[str]:
        """A bucket is emptied, and stays."""
        if not self.split(url)[0]:
            raise os_error(errno.EPERM, url)
        urls = [entry.url for entry in self.scan(_slashed(url), "", recursive=True)]
        yield from urls
        self.remove_many([url for url in urls if not url.endswith("/")])
        # Where folders are real, only an empty one can be removed.
        for marker in sorted((url for url in urls if url.endswith("/")), reverse=True):
            self.remove_marker(marker)
        if self.split(url)[1]:
            self.remove_marker(_slashed(url))

    def remove_markers(self, folder: str) -> None:
        """Removes those in and of a folder, and nothing that holds data."""
        found = {entry.url: entry.size for entry in self.scan(_slashed(folder), "", recursive=True)}
        if self.split(folder)[1]:
            found.setdefault(_slashed(folder), 0)
        for marker in sorted((url for url in found if url.endswith("/") and not found[url]), reverse=True):
            self.remove_marker(marker)

    def remove_marker(self, marker: str) -> None:
        self.remove_many([marker])

    def remove_folder(self, url: str) -> None:
        marker = _slashed(url)
        if any(entry.url != marker for entry in self.scan(marker, "", recursive=False)):
            raise os_error(errno.ENOTEMPTY, url)
        if self.split(url)[1]:
            self.remove_marker(marker)
        else:
            self.remove_bucket(url)

    def makedirs(self, url: str) -> None:
        """Marks a folder with an empty object. Makes a bucket only if that is what the URL names."""
        try:
            if not self.stat(url.rstrip("/")).is_dir:
                raise os_error(errno.EEXIST, url)
        except FileNotFoundError:
            if self.split(url)[1]:
                self.new_upload(_slashed(url), False, None).put(memoryview(b""))
            else:
                self.make_bucket(url)


def _slashed(folder: str) -> str:
    return folder.removesuffix("/") + "/"
