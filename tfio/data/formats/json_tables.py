"""JSON text as Arrow tables: Arrow's parser, and the two cases that it refuses though Python writes them."""

from __future__ import annotations

import json
import re

import pyarrow as pa
import pyarrow.json
from pyarrow import types

_STRING_OR_NAN = re.compile(rb'("(?:[^"\\\n]++|\\.)*+"?)|NaN')


def read_table(
    data: object, schema: pa.Schema | None = None, unexpected: str = "infer", block_bytes: int = 0
) -> pa.Table:
    """Raises `ArrowInvalid`. Fields that the schema lacks are `unexpected`: "infer", "ignore" or "error"."""
    buffer = pa.py_buffer(data)
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(buffer),
            pyarrow.json.ReadOptions(use_threads=False, block_size=block_bytes or buffer.size + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=unexpected),
        )
    except pa.ArrowInvalid as error:
        text = buffer.to_pybytes()
        if "CAPACITY" in str(error) and b"\n" not in text:  # Some releases stop at a megabyte a line.
            return _long_line(text, schema, unexpected)
        # NaN is not JSON, but it is what Python writes for a missing number.
        plain = _STRING_OR_NAN.sub(lambda found: found[1] or b"null", text) if b"NaN" in text else text
        if plain == text:
            raise
    return read_table(plain, schema, unexpected, 2 * block_bytes)


def loads(text: str) -> object:
    """Python's parser, held to what `read_table` takes."""
    return json.loads(text, parse_constant=_constant)


def _constant(name: str) -> None:
    if name != "NaN":
        raise ValueError(f"JSON has no {name}")


def _long_line(text: bytes, schema: pa.Schema | None, unexpected: str) -> pa.Table:
    try:
        row = loads(text.decode())
        if not isinstance(row, dict):
            raise ValueError("not an object")
        if schema is None:
            return pa.Table.from_pylist([row])
        if unexpected == "error" and row.keys() - set(schema.names):
            raise ValueError("unexpected field")
        for field in schema:
            # Left to itself, Arrow would cut 1.5 to an integer, and drop an object's new fields.
            if not _fits(seen := pa.infer_type([row.get(field.name)]), field.type):
                raise ValueError(f"column {field.name!r} has a value of type {seen}")
        return pa.Table.from_pylist([row], schema)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise pa.ArrowInvalid(str(error)) from None


def _fits(seen: pa.DataType, kind: pa.DataType) -> bool:
    if types.is_list(seen):
        return hasattr(kind, "value_type") and _fits(seen.value_type, kind.value_type)
    if types.is_struct(seen):
        return bool(types.is_struct(kind)) and all(
            field.name in kind.names and _fits(field.type, kind.field(field.name).type) for field in seen
        )
    if types.is_integer(seen) or types.is_floating(seen):
        return bool(types.is_floating(kind) or (types.is_integer(seen) and types.is_integer(kind)))
    return bool(types.is_null(seen) or seen == kind or (seen, kind) == (pa.string(), pa.large_string()))
