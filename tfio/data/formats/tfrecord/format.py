"""TFRecord files as a dataset format."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tfio.data.features import Features, FixedLen, VarLen
from tfio.data.formats.base import Format, Light, Piece, ShardIndex, Skipped, Task
from tfio.errors import DataLossError
from tfio.fs.source import Source

if TYPE_CHECKING:
    from tfio.data.formats.tfrecord.chunks import Chunk

_INDEX_STEP_BYTES = (
    32 << 10
)  # A random read passes over no more than this, and an index is 0.05% of its file.
_TASK_OUTPUT_BYTES = 32 << 20  # Defaults and sparse features can make a batch far larger than its records.


class TFRecord(Format):
    """Examples and SequenceExamples; or with `raw`, any payloads, in the column "record".

    `features` are read from an Example or a SequenceExample's context, and `sequence_features` from each step
    of its feature lists. With neither, samples have all that the records hold.
    """

    name = "tfrecord"
    refetches = True  # Its records' checksums let it go on even within a compressed file.

    def __init__(
        self,
        features: Features | None = None,
        *,
        sequence_features: Features | None = None,
        raw: bool = False,
    ) -> None:
        self.features = _checked("features", features)
        self.sequence_features = _checked("sequence_features", sequence_features)
        self.raw = raw
        declared = features is not None or sequence_features is not None
        if raw and declared:
            raise ValueError("raw=True gives payloads unparsed, so it takes no features")
        if declared and not self.features and not self.sequence_features:
            raise ValueError("features is empty; leave it out to get every feature")
        if both := self.features.keys() & self.sequence_features.keys():
            raise ValueError(f"{min(both)!r} is in both features and sequence_features")

        # The kernels load here, not on import, which detecting a format must be spared; and not on a
        # background thread, where a fork could catch the compiler holding its lock.
        from tfio.data.formats.tfrecord import chunks

        self._chunks = chunks
        self._chunk_records = chunks.CHUNK_RECORDS
        self._parse: Callable[[Chunk, bool], list[Piece]] = lambda chunk, _: [chunk.to_batch()]
        if not raw:
            from tfio.data.formats.tfrecord.parser import Column, Parser, parse_undeclared

            self._parse = parse_undeclared
        if declared:
            parser = Parser(
                [
                    Column(name.encode(), feature, name in self.sequence_features)
                    for name, feature in (self.features | self.sequence_features).items()
                ]
            )
            self._parse = parser.parse
            self._chunk_records = min(self._chunk_records, _TASK_OUTPUT_BYTES // (parser.row_bytes + 1) + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(TFRecord, **self._arguments()), ()

    def __repr__(self) -> str:
        return f"TFRecord({', '.join(f'{name}={value!r}' for name, value in self._arguments().items())})"

    def _arguments(self) -> dict[str, Any]:
        return {
            name: value for name in ("features", "sequence_features", "raw") if (value := getattr(self, name))
        }

    def read(
        self,
        source: Source,
        *,
        start: int = 0,
        stop: int | None = None,
        index: ShardIndex | None = None,
        skip_errors: bool = False,
    ) -> Iterator[Task]:
        for found in self._chunks.read_chunks(
            source,
            start=start,
            stop=stop,
            index=index,
            skip_errors=skip_errors,
            chunk_records=self._chunk_records,
        ):
            if isinstance(found, Skipped):
                yield functools.partial(list, [found])
            else:
                task = functools.partial(self._parse, found, skip_errors)
                yield Light(task) if found.has_large_records else task

    def read_together(self, sources: Sequence[Source]) -> tuple[pa.RecordBatch, list[int]] | None:
        with contextlib.suppress(DataLossError):  # Reading them one by one will say which file it is.
            joined = self._chunks.join_files(sources, self._chunk_records)
            if joined and len(joined[0]) and len(batches := self._parse(joined[0], False)) == 1:
                return batches[0], joined[1]
        return None

    def warm(self, source: Source, *, start: int = 0, index: ShardIndex | None = None) -> None:
        if start == 0:
            super().warm(source)
        else:
            source.prefetch(self._chunks.byte_range(start, None, index)[1], self._chunks.CHUNK_BYTES)

    def scan_index(self, source: Source) -> ShardIndex:
        """A record with a damaged payload is counted. Damage that hides the rest of the file is raised."""
        count, step, compressed = 0, 0, False
        rows, offsets = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        for found in self._chunks.read_chunks(source, skip_errors=True):
            if isinstance(found, Skipped):
                if found.count is None:
                    raise found.error
                count += found.count
                continue
            starts = found.bounds[:-1] + found.base
            steps = starts // _INDEX_STEP_BYTES
            firsts = np.flatnonzero(np.diff(steps, prepend=step))
            rows.append(firsts + count)
            offsets.append(starts[firsts])
            count, step, compressed = count + len(found), steps[-1], bool(found.origin.compression)
        if compressed:
            return ShardIndex(count)
        return ShardIndex(count, np.concatenate(rows), np.concatenate(offsets))


def _checked(argument: str, features: Features | None) -> dict[str, FixedLen | VarLen]:
    if not isinstance(features, Mapping | None):
        raise TypeError(
            f"{argument} is a dict from names to tfio.FixedLen or tfio.VarLen, not {features!r:.80}"
        )
    for name, feature in (features or {}).items():
        if not isinstance(name, str) or not isinstance(feature, FixedLen | VarLen):
            raise TypeError(
                f"{argument} maps strings to tfio.FixedLen or tfio.VarLen, but has {name!r}: {feature!r:.80}"
            )
    return dict(features or {})
