"""JSON Lines: one object to a line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfio.data.features import FixedLen, VarLen
from tfio.data.formats.columns import VALUE_TYPES
from tfio.data.formats.framed import Chunk, Window
from tfio.data.formats.json_tables import loads, read_table
from tfio.data.formats.text import BadRecord, Records, TypedText, split, text_chunks
from tfio.fs.source import Source

MAX_DEPTH = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


class JsonLines(TypedText):
    """Column types come from `types`, and otherwise from the start of the first file."""

    name = "jsonl"

    def __init__(self, *, types: Mapping[str, str | pa.DataType] | None = None) -> None:
        super().__init__(types)

    def find_schema(self, source: Source) -> pa.Schema | None:
        records = next(split(Window(source, self.sample_bytes, ahead=False)), None)
        if records is None:
            return None
        found = self._infer(records)
        if not found:
            with records.blamed():
                _object(records)
        kinds = {name: _settled(kind, pa.string()) for name, kind in found.items()}
        for name, feature in (self.selection.features or {}).items():
            if name in found or not isinstance(feature, FixedLen) or feature.default is not None:
                kinds[name] = _for_feature(found.get(name, pa.null()), feature)
        kinds |= self.types
        if not kinds:
            return None
        return pa.schema([(name, kinds[name]) for name in self.selection.among(kinds, source.label)])

    def chunks(self, source: Source, window: Window, row: int) -> Iterator[Chunk]:
        return text_chunks(split(window), row, self._parse)

    def _infer(self, records: Records) -> dict[str, pa.DataType]:
        """Leaves out what does not parse or agree with earlier lines: reading reports it."""
        with suppress(pa.ArrowException):
            if _shallow(records) and _all_objects(records):
                return _types_in(read_table(records.stretch()), records)
        if len(records) > 1:
            first, second = (
                self._infer(half) for half in (records[: len(records) // 2], records[len(records) // 2 :])
            )
            return first | {name: _merged(first.get(name, kind), kind) for name, kind in second.items()}
        with suppress(BadRecord, pa.ArrowException):
            # A column that Arrow cannot hold must not hide the others.
            chosen = {
                name: value
                for name, value in _object(records).items()
                if name in (self.selection.names or ())
            }
            return _types_in(read_table(json.dumps(chosen).encode()), records)
        return {}

    def _parse(self, records: Records) -> pa.RecordBatch:
        schema = self.schema or pa.schema([])
        # Arrow has one rule for fields that the schema lacks, be they other columns or within an object.
        nested = [field for field in schema if field.name not in self.types and _has_objects(field.type)]
        unexpected = "error" if self.selection.names is None else "infer" if nested else "ignore"
        try:
            if not _all_objects(records) or (unexpected == "infer" and not _shallow(records)):
                raise pa.ArrowInvalid("not an object")
            table = read_table(records.stretch(), schema, unexpected, records.block_bytes()).select(
                schema.names
            )
            if len(table) != len(records):
                raise pa.ArrowInvalid("not one object to a line")
            if grown := [field.name for field in nested if table[field.name].type != field.type]:
                raise pa.ArrowInvalid(f"an object in {grown[0]!r} has a new field")
            if unexpected == "infer":
                table = table.cast(schema)
            table.validate(full=True)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise BadRecord(self._explain(records, error) if len(records) == 1 else "") from None
        return self.selection.apply(table.combine_chunks().to_batches()[0], records.label)

    def _explain(self, record: Records, error: Exception) -> str:
        found = _object(record)
        problem = re.sub(r"^JSON parse error: | in row 0$", "", str(error))
        known = self.schema.names if self.schema else []
        for field in self.schema or ():
            try:
                alone = json.dumps({field.name: found.get(field.name)}, ensure_ascii=False).encode()
                read_table(alone, pa.schema([field]), "ignore")
            except UnicodeEncodeError:
                return f"column {field.name!r} has half of a surrogate pair, which is no character"
            except pa.ArrowException:
                problem = f"column {field.name!r} is {field.type}: {problem}"
                break
        if new := [name for name in found if name not in known and self.selection.names is None]:
            problem = f"the field {new[0]!r} is new"
        return (
            f"{problem}. The columns and their types come from the start of {self.schema_label};"
            " state them with JsonLines(types=...), or choose some with columns="
        )


def _all_objects(records: Records) -> bool:
    others = (records.data[records.starts] != ord("{")).nonzero()[0]
    return all(records.raw(row).lstrip().startswith(b"{") for row in others)


def _shallow(records: Records) -> bool:
    """Whether Arrow, which recurses without a limit, may infer these records' types."""
    marks = re.sub(rb"\\.", b"", records.stretch().tobytes()).translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.split(b'"')[::2])
    steps = np.frombuffer(brackets.translate(_STEPS), np.int8)
    return bool(steps.cumsum().max(initial=0) <= MAX_DEPTH)


def _object(record: Records) -> dict[str, object]:
    """The first record, by Python's parser, which says better what is wrong."""
    text = record.text()
    try:
        value = loads(text)
    except RecursionError:
        raise BadRecord(f"values are nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        if text.strip() in ("[", "{") or text.lstrip().startswith("["):
            raise BadRecord(
                "this looks like one JSON document, but JSON Lines has an object to a line"
            ) from None
        where = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"the line is not JSON ({where})") from None
    if not isinstance(value, dict):
        raise BadRecord(
            f"the line is {_KINDS.get(type(value), 'a number')}, but JSON Lines has an object to a line"
        )
    if not _shallow(record[:1]):
        raise BadRecord(f"values are nested more than {MAX_DEPTH} deep")
    return value


def _types_in(table: pa.Table, records: Records) -> dict[str, pa.DataType]:
    kinds = dict(zip(table.schema.names, table.schema.types, strict=True))
    for name, kind in kinds.items():
        # Arrow would round whole numbers past int64, such as hashes, to floats.
        if kind == pa.float64() and (largest := pc.max(table[name]).as_py()) >= 2.0**63:
            row = pc.index(table[name], largest).as_py()
            with suppress(BadRecord):
                kinds[name] = pa.uint64() if isinstance(_object(records[row:]).get(name), int) else kind
    return kinds


def _merged(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema({"": _settled(kind, pa.null())}) for kind in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return first


def _settled(kind: pa.DataType, unseen: pa.DataType) -> pa.DataType:
    """Strings stay strings even if they look like times. `unseen` is the type where no value was."""
    if pa.types.is_list(kind):
        return pa.list_(_settled(kind.value_type, unseen))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _settled(field.type, unseen)) for field in kind])
    return unseen if pa.types.is_null(kind) else pa.string() if pa.types.is_timestamp(kind) else kind


def _has_objects(kind: pa.DataType) -> bool:
    return _has_objects(kind.value_type) if pa.types.is_list(kind) else bool(pa.types.is_struct(kind))


def _for_feature(seen: pa.DataType, feature: FixedLen | VarLen) -> pa.DataType:
    """The feature's values, nested as the file nests them."""
    leaf = pa.string() if feature.dtype == "bytes" else VALUE_TYPES[feature.dtype]
    if pa.types.is_null(seen):
        return leaf if isinstance(feature, FixedLen) and not feature.shape else pa.list_(leaf)
    depth = 0
    while pa.types.is_list(seen):
        seen, depth = seen.value_type, depth + 1
    kind = seen if pa.types.is_boolean(seen) else leaf
    for _ in range(depth):
        kind = pa.list_(kind)
    return kind
