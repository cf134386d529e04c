"""fsspec's in-memory store. It has no sound signature, so a reader takes a snapshot instead of caching."""

from __future__ import annotations

from typing import Any

from fsspec.implementations.memory import MemoryFileSystem

from tfio.fs.backends.base import Backend, changed
from tfio.fs.entry import Entry
from tfio.fs.source import BytesSource


class MemoryBackend(Backend):
    cached_by_default = False

    def connect(self) -> MemoryFileSystem:
        return MemoryFileSystem()

    def url(self, path: str) -> str:
        return "memory://" + path.lstrip("/")

    def entry(self, url: str, info: dict[str, Any]) -> Entry:
        file = self.fs.store.get(self.path(url))
        if file is None:
            return Entry(url, 0, is_dir=True)
        return Entry(url, info["size"], file.created.isoformat(), file.modified.timestamp(), settled=False)

    def read(self, entry: Entry, offset: int, size_bytes: int, pieces: list[bytes]) -> None:
        pieces.append(self.direct(entry).read(offset, size_bytes))

    def direct(self, entry: Entry) -> BytesSource:
        file = self.fs.store.get(self.path(entry.url))
        data = file.getvalue() if file is not None else b""
        if file is None or (file.created.isoformat(), len(data)) != (entry.signature, entry.size):
            raise changed(entry)
        return BytesSource(entry, data)
