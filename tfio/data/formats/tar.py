"""WebDataset shards: tar files in which adjacent members with one key make a sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tfio.data.formats.arrays import strings, views
from tfio.data.formats.base import Piece
from tfio.data.formats.columns import Selection, listed
from tfio.data.formats.framed import Chunk, Framed, Window
from tfio.data.formats.stream import Bytes
from tfio.data.formats.tar_members import BLOCK_BYTES, MAX_SAMPLE_BYTES, BadTar, Member, Walk, text_of
from tfio.errors import DataLossError

if TYPE_CHECKING:
    from tfio.fs.source import Source

KEY = "__key__"
MAX_FIELDS = 4096
"""Different extensions in one shard."""
_MAX_SPAN_BYTES = 3 * MAX_SAMPLE_BYTES  # A sample is known to be whole only once the member after it is.
_MAX_CELLS = 1 << 20  # Rows times columns of a batch, most of which are nulls if samples share no fields.

_Fields = dict[bytes, tuple[int, int]]
"""Where each extension's content starts and ends."""


class Tar(Framed):
    """Gives `__key__` and one `bytes` value per extension, in lower case; null where a sample lacks one."""

    name = "tar"
    light = True
    step_bytes = 2 << 20  # Members are copied out while they are still in the core's cache.

    def find_schema(self, source: Source) -> pa.Schema | None:
        """Samples may differ in their fields, so this only catches a choice of which none is there."""
        if chosen := set(self.selection.names or ()) - {KEY}:
            chunk = next(self.chunks(source, Window(source, 1 << 20, ahead=False), 0), None)
            if not isinstance(chunk, _Samples):
                return None
            found = list(map(text_of, chunk.fields(0, len(chunk.offsets))))
            if chosen.isdisjoint(found):
                self.selection.among([KEY, *found], source.label)
        return pa.schema([])

    def chunks(self, source: Source, window: Window, row: int) -> Iterator[Chunk]:
        grouping = _Grouping(row)
        used = 0
        try:
            while True:
                window.advance(used, _MAX_SPAN_BYTES)
                walk = Walk(window, 0)
                try:
                    grouping.add(walk.files(), window.offset)
                    grouping.check_open(walk, window.offset)
                    finished = walk.ended or window.last
                    if (
                        finished
                        and not walk.ended
                        and (walk.position < len(window.data) or not window.partial)
                    ):
                        raise BadTar(window.offset + walk.position, "the file is cut short")
                except _BadOrder:
                    raise  # The samples before it are likely incomplete, too.
                except BadTar:
                    yield from grouping.take(window, self.selection)
                    raise
                if finished:
                    grouping.close_sample(window.offset)
                yield from grouping.take(window, self.selection)
                if finished:
                    _check_end(window, walk.position)
                    break
                used = grouping.reopen(walk.position)
        except BadTar as bad:
            raise DataLossError(
                f"{source.label}: record {grouping.row} at offset {bad.offset}: {bad}"
            ) from None
        if grouping.unnamed and not grouping.row:
            raise DataLossError(
                f"{source.label}: has no samples, since members such as {text_of(grouping.unnamed)!r}"
                " have no extension to name a field by"
            )


class _BadOrder(BadTar):
    pass


class _Grouping:
    """Gathers members into samples."""

    def __init__(self, row: int) -> None:
        self.row = row
        """The number of the open sample."""
        self.unnamed = b""
        """A member that was passed over for having no extension."""
        self._key: bytes | None = None
        self._first = 0
        self._fields: _Fields = {}
        self._closed: list[tuple[bytes, int, _Fields]] = []
        self._seen: dict[bytes, frozenset[bytes]] = {}
        self._shapes: dict[tuple[bytes, ...], frozenset[bytes]] = {}  # So that samples share their sets.
        self._extensions: set[bytes] = set()

    def add(self, members: Iterable[Member], window_offset: int) -> None:
        fields = self._fields
        for name, first, start, end in members:
            folder, slash, base = name.rpartition(b"/")
            key, dot, extension = base.partition(b".")
            if not (key and dot):  # No extension, or a hidden file such as macOS adds.
                if key:
                    self.unnamed = name
                continue
            if slash:
                key = folder + slash + key
            extension = extension.lower()
            if key != self._key:
                self.close_sample(window_offset)
                self._key, self._first, fields = key, first, self._fields
            elif extension in fields:
                raise BadTar(window_offset + first, f"the sample has {text_of(name)!r} twice")
            elif end - self._first > MAX_SAMPLE_BYTES:
                raise BadTar(window_offset + first, f"a sample is over the limit of {MAX_SAMPLE_BYTES} bytes")
            fields[extension] = (start, end)

    def check_open(self, walk: Walk, window_offset: int) -> None:
        """Refuses a sample by the headers seen so far, before the window grows to hold more of it."""
        if self._key is None:
            return
        if len(self._fields) > MAX_FIELDS:
            raise BadTar(window_offset + self._first, f"there are over {MAX_FIELDS} different extensions")
        size_bytes = walk.reach - self._first
        folder, slash, base = walk.upcoming.rpartition(b"/")
        key, dot, _ = base.partition(b".")
        if size_bytes > MAX_SAMPLE_BYTES and dot and folder + slash + key == self._key:
            problem = f"a sample is over the limit of {MAX_SAMPLE_BYTES} bytes"
        elif size_bytes > _MAX_SPAN_BYTES:
            problem = f"the sample after this one ends over the limit of {_MAX_SPAN_BYTES} bytes further on"
        else:
            return
        raise BadTar(window_offset + self._first, problem)

    def close_sample(self, window_offset: int) -> None:
        key, fields = self._key, self._fields
        if key is None:
            return
        shape = self._shapes.get(tuple(fields))
        if shape is None:
            shape = self._shapes[tuple(fields)] = frozenset(fields)
            self._extensions |= shape
            if KEY.encode() in shape:
                raise BadTar(window_offset + self._first, f"a member has the extension {KEY}")
            if len(self._extensions) > MAX_FIELDS:
                raise BadTar(window_offset + self._first, f"there are over {MAX_FIELDS} different extensions")
        # A key may come again as a whole sample, but not as the rest of one.
        if (earlier := self._seen.setdefault(key, shape)) is not shape and earlier != shape:
            before, here = (listed(sorted(map(text_of, names))) for names in (earlier, shape))
            raise _BadOrder(
                window_offset + self._first,
                f"the members of the sample {text_of(key)!r} are not adjacent: {before} came earlier,"
                f" and {here} here; make the archive with tar --sort=name",
            )
        self._closed.append((key, self._first, fields))
        self._key, self._fields = None, {}
        self.row += 1

    def reopen(self, position: int) -> int:
        """Forgets the open sample, and returns where the next window must start to find it again."""
        start = position if self._key is None else self._first
        self._key, self._fields = None, {}
        return start

    def take(self, window: Window, selection: Selection) -> Iterator[Chunk]:
        closed, self._closed = self._closed, []
        if closed:
            yield _Samples(window.label, window.data, window.offset, closed, selection)


class _Samples(Chunk):
    def __init__(
        self,
        label: str,
        data: Bytes,
        offset: int,
        samples: list[tuple[bytes, int, _Fields]],
        selection: Selection,
    ) -> None:
        self._keys, firsts, self._samples = zip(*samples, strict=True)
        self.offsets = np.array(firsts, np.int64) + offset
        self._label = label
        self._data = data
        self._selection = selection

    def fields(self, start: int, stop: int) -> list[bytes]:
        return list(dict.fromkeys(chain.from_iterable(self._samples[start:stop])))

    def decode(self, start: int, stop: int, skip_errors: bool) -> list[Piece]:
        names = self._selection.names
        fields = (
            self.fields(start, stop) if names is None else [name.encode() for name in names if name != KEY]
        )
        if stop - start > 1 and (stop - start) * len(fields) > _MAX_CELLS:
            middle = (start + stop) // 2
            return self.decode(start, middle, skip_errors) + self.decode(middle, stop, skip_errors)
        samples = self._samples[start:stop]
        columns = {KEY: strings(self._keys[start:stop])}
        for field in fields:
            columns[text_of(field)] = views(self._data, [sample.get(field) for sample in samples])
        return [self._selection.apply(pa.record_batch(columns), self._label)]


def _check_end(window: Window, position: int) -> None:
    """Only zeros may follow the end marker. Reading on also reaches a compressed file's checksum."""
    while True:
        rest = window.data[position:]
        if rest.any():
            start = position + int(rest.astype(bool).argmax()) // BLOCK_BYTES * BLOCK_BYTES
            raise BadTar(
                window.offset + start,
                "data follows the end of the archive; either part of it was overwritten with zeros,"
                " or archives were joined with cat, where tar --concatenate is needed",
            )
        if window.last:
            return
        window.advance(len(window.data), _MAX_SPAN_BYTES)
        position = 0
