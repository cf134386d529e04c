"""Suggests a `features=` block for the columns of a table."""

from __future__ import annotations

import json
from collections.abc import Sequence

import pyarrow as pa

from tfio.data.features import FixedLen, VarLen

_DEFAULTS: dict[str, object] = {"int64": 0, "float32": 0.0, "bytes": b""}


def suggest_features(batches: Sequence[pa.RecordBatch]) -> str:
    """Python source that fits these samples. Comments give each column's own type."""
    table = pa.concat_tables(
        [pa.table(batch) for batch in batches] or [pa.table({})], promote_options="permissive"
    )
    lines = []
    for name in table.schema.names:
        column = table[name].combine_chunks()
        note = (
            str(column.type)
            .replace("large_", "")
            .replace("_view", "")
            .replace("item: ", "")
            .replace("element: ", "")
        )
        if column.null_count:
            note += f"; in {len(column) - column.null_count} of {len(column)} samples"
        note = note if note.isprintable() else ascii(note)
        feature = _feature_for(column)
        line = (
            f"# {json.dumps(name)}: {note}; read it with columns="
            if feature is None
            else f"{json.dumps(name)}: tfio.{feature},  # {note}"
        )
        lines.append(f"    {line}\n")
    return f"features={{\n{''.join(lines)}}}"


def _feature_for(column: pa.Array) -> FixedLen | VarLen | None:
    values = column.storage if isinstance(column, pa.ExtensionArray) else column
    sizes: list[int | None] = []  # None where they vary.
    while isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        found = values.value_lengths().drop_null().unique().to_pylist()
        sizes.append(found[0] if len(found) == 1 and found[0] else None)
        values = values.flatten()
    dtype = _dtype_for(values.type)
    if dtype is None or (None in sizes and len(sizes) > 1):
        return None
    if None in sizes:
        return VarLen(dtype)
    shape = getattr(column.type, "shape", None) or [size for size in sizes if size]
    return FixedLen(shape, dtype, _DEFAULTS[dtype] if column.null_count else None)


def _dtype_for(kind: pa.DataType) -> str | None:
    if pa.types.is_boolean(kind) or (pa.types.is_integer(kind) and kind != pa.uint64()):
        return "int64"
    if pa.types.is_floating(kind):
        return "float32"
    return (
        "bytes"
        if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary_view())
        else None
    )
