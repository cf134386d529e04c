"""Suggests feature specifications from a sample of records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from tfio.data.features import FixedLen, VarLen
from tfio.data.formats.tfrecord.format import TFRecord
from tfio.fs.source import Source

_DTYPES = {pa.binary_view(): "bytes", pa.float32(): "float32", pa.int64(): "int64"}


@dataclass
class _Seen:
    records: int = 0
    dtypes: set[str] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)


def infer_features(sources: Iterable[Source], limit: int = 1000) -> str:
    """Arguments for `tfio.Dataset`, as Python source, that fit the first `limit` records."""
    seen: dict[tuple[bool, str], _Seen] = {}
    total = 0
    for batch in _batches(sources, limit):
        total += batch.num_rows
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            sequence = pa.types.is_large_list(column.type.value_type)
            entry = seen.setdefault((sequence, name), _Seen())
            entry.records += len(column) - column.null_count
            steps = column.flatten() if sequence else column
            entry.dtypes.add(_DTYPES[steps.type.value_type])
            entry.sizes.update(steps.value_lengths().drop_null().unique().to_pylist())
    lines: dict[bool, str] = {False: "", True: ""}
    for (sequence, name), entry in sorted(seen.items()):
        lines[sequence] += f"    {_literal(name)}: {_suggest(entry, total, sequence)}\n"
    features = f"features={{\n{lines[False]}}}"
    if not lines[True]:
        return features
    return f"format=tfio.TFRecord({features}, sequence_features={{\n{lines[True]}}})"


def _batches(sources: Iterable[Source], limit: int) -> Iterator[pa.RecordBatch]:
    for source in sources:
        for task in TFRecord().read(source, stop=limit):
            for batch in task():
                assert isinstance(batch, pa.RecordBatch)
                limit -= batch.num_rows
                yield batch
        if limit <= 0:
            return


def _literal(name: str) -> str:
    return f'"{name}"' if repr(name) == f"'{name}'" and '"' not in name else repr(name)


def _suggest(entry: _Seen, total: int, sequence: bool) -> str:
    dtype, least, most = min(entry.dtypes), min(entry.sizes), max(entry.sizes)
    notes = []
    if entry.records < total:
        notes.append(f"in {entry.records} of {total} records")
    if least < most:
        notes.append(f"{least} to {most} values")
    if len(entry.dtypes) > 1:
        notes.append(f"its type varies: {', '.join(sorted(entry.dtypes))}")
    fixed = least == most > 0 and (sequence or entry.records == total)
    feature = FixedLen([] if most == 1 else [most], dtype) if fixed else VarLen(dtype)
    return f"tfio.{feature}," + (f"  # {'; '.join(notes)}" if notes else "")
