"""Small files, each of which is one sample, labelled by the folder that it is in."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tfio.data.formats.base import Piece, ShardIndex, Task
from tfio.data.formats.columns import Columnar, listed
from tfio.errors import DataLossError
from tfio.fs.source import Source

if TYPE_CHECKING:
    from tfio.fs.entry import Entry
    from tfio.fs.storage import Storage

_ONE = ShardIndex(1)


class Files(Columnar):
    """Gives `path`, `data` and, if the files are in class folders, `label`: the class's place in `classes`.

    By default the classes are the sorted names of the folders right below the one that holds all the files.
    """

    name = "files"
    fixed_index = _ONE

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        if isinstance(classes, str) or (classes is not None and len(set(classes)) < len(classes)):
            raise ValueError(f"classes is a list of different folder names, not {classes!r}")
        self._given = None if classes is None else list(classes)
        self.classes: list[str] = self._given or []
        self._root = ""
        self._labels: dict[str, int] = {}  # By the folder that a file is in.

    def fit(self, storage: Storage, entries: Sequence[Entry]) -> None:
        folders = {entry.label.rpartition("/")[0] + "/" for entry in entries}
        shared = os.path.commonprefix(list(folders))  # noqa: RUF071 (commonpath would merge the slashes of "://")
        self._root = shared.rpartition("/")[0] + "/"
        tops = {folder: folder[len(self._root) :].partition("/")[0] for folder in folders}
        self.classes = self._given or sorted(set(tops.values()) - {""})
        kinds = {"path": pa.string(), "data": pa.large_binary(), "label": pa.int64()}
        if not self.classes:
            del kinds["label"]
        self.schema = None
        self.schema = self.chosen(pa.schema(kinds), self._root)
        self._labels = {}
        if "label" not in self.schema.names:
            return
        numbers = {name: number for number, name in enumerate(self.classes)}
        for folder, top in sorted(tops.items()):
            names = [top, *(reversed(folder.split("/")) if self._given else ())]
            if (name := next((name for name in names if name in numbers), None)) is None:
                raise ValueError(
                    f"the files in {folder} are in none of the class folders {listed(self.classes)};"
                    ' narrow the pattern, or leave out the label with columns=["path", "data"]'
                )
            self._labels[folder] = numbers[name]

    def quick_index(self, source: Source) -> ShardIndex:
        return _ONE

    def scan_index(self, source: Source) -> ShardIndex:
        return _ONE

    def seekable(self, index: ShardIndex) -> bool:
        return True

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        if start == 0 and "data" in (self.selection.names or ["data"]):
            source.stream()
            source.prefetch(0, source.size)

    def read(
        self,
        source: Source,
        *,
        start: int = 0,
        stop: int | None = None,
        index: ShardIndex | None = None,
        skip_errors: bool = False,
    ) -> Iterator[Task]:
        if start == 0 and stop != 0:
            yield lambda: [self.sample(source)]

    def sample(self, source: Source) -> Piece:
        assert self.schema is not None
        columns = []
        for name in self.schema.names:
            if name == "data":
                columns.append(_content(source))
            elif name == "path":
                path = source.label.removeprefix(self._root)
                columns.append(pa.array([path.encode(errors="backslashreplace")], pa.string()))
            else:
                columns.append(pa.array([self._labels[source.label.rpartition("/")[0] + "/"]], pa.int64()))
        return self.selection.apply(pa.RecordBatch.from_arrays(columns, schema=self.schema), source.label)


def _content(source: Source) -> pa.Array:
    data = pa.allocate_buffer(source.size)
    source.stream()
    if (found := source.readinto(0, data)) < source.size:
        raise DataLossError(f"{source.label}: ends at byte {found}, but had {source.size} when opened")
    edges = pa.py_buffer(np.array([0, source.size], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, edges, data])
