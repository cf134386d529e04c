"""Small files, each of which is one sample, labelled by the folder that it is in."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tfio.data.formats.arrays import numbers, packed, strings
from tfio.data.formats.base import ShardIndex, Task
from tfio.data.formats.columns import Columnar, listed
from tfio.data.formats.stream import allocate, read_exactly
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
        kinds = {"path": pa.large_string(), "data": pa.large_binary(), "label": pa.int64()}
        if not self.classes:
            del kinds["label"]
        self.schema = None
        self.schema = self.chosen(pa.schema(kinds), self._root)
        self._labels = {}
        if "label" not in self.schema.names:
            return
        places = {name: number for number, name in enumerate(self.classes)}
        for folder, top in sorted(tops.items()):
            names = [top, *(reversed(folder.split("/")) if self._given else ())]
            if (name := next((name for name in names if name in places), None)) is None:
                raise ValueError(
                    f"the files in {folder} are in none of the class folders {listed(self.classes)};"
                    ' narrow the pattern, or leave out the label with columns=["path", "data"]'
                )
            self._labels[folder] = places[name]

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
            yield lambda: [self.read_together([source])[0]]

    def read_together(self, sources: Sequence[Source]) -> tuple[pa.RecordBatch, list[int]]:
        assert self.schema is not None
        columns = []
        for name in self.schema.names:
            if name == "data":
                columns.append(_contents(sources))
            elif name == "path":
                columns.append(
                    strings([os.fsencode(source.label.removeprefix(self._root)) for source in sources])
                )
            else:
                folders = [source.label.rpartition("/")[0] + "/" for source in sources]
                columns.append(numbers(np.array([self._labels[folder] for folder in folders], np.int64)))
        batch = pa.RecordBatch.from_arrays(columns, schema=self.schema)
        return self.selection.apply(batch, sources[0].label), [1] * len(sources)


def _contents(sources: Sequence[Source]) -> pa.Array:
    sizes = [source.size for source in sources]
    data = rest = allocate(sum(sizes))
    for source in sources:
        source.stream()
        read_exactly(source, 0, rest[: source.size])
        rest = rest[source.size :]
    return packed(data, sizes, pa.large_binary())
