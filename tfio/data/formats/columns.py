"""Choosing columns, and keeping their types the same in every shard."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from tfio.data.features import Features, FixedLen, VarLen
from tfio.data.formats.arrays import numbers, shaped
from tfio.data.formats.base import Format
from tfio.data.formats.refetching import examine
from tfio.errors import DataLossError

if TYPE_CHECKING:
    from tfio.fs.entry import Entry
    from tfio.fs.source import Source
    from tfio.fs.storage import Storage

TASK_BYTES = 4 << 20
VALUE_TYPES = {"int64": pa.int64(), "float32": pa.float32(), "bytes": pa.binary()}
_DAMAGED_FILES_TRIED = 16
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass(frozen=True)
class Selection:
    """The `columns=` or `features=` of a dataset. Features choose columns too, and convert them."""

    names: tuple[str, ...] | None = None
    features: Features | None = None

    def among(self, found: Collection[str], label: str) -> list[str]:
        """The chosen names, all of which a file must have."""
        for name in self.names or ():
            if name not in found:
                raise ValueError(f"{label}: has no column {name!r}; it has {listed(found)}")
        return list(found if self.names is None else self.names)

    def apply(self, batch: pa.RecordBatch, label: str) -> pa.RecordBatch:
        if self.names is None:
            return batch
        batch = batch.select(self.among(batch.schema.names, label))
        if self.features is None:
            return batch
        columns = {}
        for name, feature in self.features.items():
            try:
                columns[name] = _as_feature(batch[name], feature)
            except (ValueError, pa.ArrowException) as error:
                raise ValueError(
                    f"{label}: column {name!r}, of type {batch[name].type}, does not fit {feature}: {error}"
                ) from None
        return pa.record_batch(columns)


class Columnar(Format):
    """A format whose columns are settled once for a whole dataset, before any worker starts."""

    selection = Selection()
    schema: pa.Schema | None = None
    """The chosen columns, typed as in the first file that has samples. None if no file has."""
    schema_label = ""

    def fitted(self, storage: Storage, entries: Sequence[Entry], selection: Selection) -> Self:
        """A copy for these files."""
        fitted = copy.copy(self)
        if selection.names is not None:
            fitted.selection, fitted.schema = selection, None
        fitted.fit(storage, entries)
        return fitted

    def fit(self, storage: Storage, entries: Sequence[Entry]) -> None:
        """Passes over damaged files: reading them reports it, or skips them if the user said so."""
        damage: list[DataLossError] = []
        for entry in entries:
            if self.schema is not None or len(damage) == _DAMAGED_FILES_TRIED:
                break
            try:
                self.schema, self.schema_label = examine(storage, entry, self.find_schema), entry.label
            except DataLossError as error:
                damage.append(error)
        if self.schema is None and damage:
            raise damage[0]

    def find_schema(self, source: Source) -> pa.Schema | None:
        """None if the file has nothing to tell it by."""
        return None

    def check_names(self, found: Collection[str], label: str) -> list[str]:
        """The columns to read from a file. Unless some were chosen, it must have no others."""
        if len(set(found)) < len(found):
            twice = {name for name in found if list(found).count(name) > 1}
            if self.selection.names is None or twice.intersection(self.selection.names):
                raise ValueError(f"{label}: has more than one column named {listed(sorted(twice))}")
        names = self.selection.among(found, label)
        if self.schema is None:
            return names
        if odd := set(names).symmetric_difference(self.schema.names):
            raise ValueError(
                f"{label} and {self.schema_label} differ in the columns {listed(sorted(odd))};"
                " choose those that they share with columns="
            )
        return list(self.schema.names)

    def chosen(self, found: pa.Schema, label: str) -> pa.Schema:
        """The types that a file's chosen columns are read as, if they agree with the first file's."""
        names = self.check_names(found.names, label)
        schema = pa.schema([(name, _decoded(found.field(name).type)) for name in names])
        if self.schema is None or self.selection.features is not None:
            return schema
        for ours, first in zip(schema, self.schema, strict=True):
            if not _alike(ours.type, first.type):
                raise ValueError(
                    f"{label}: column {ours.name!r} is {ours.type}, but {first.type} in {self.schema_label};"
                    " convert it with features=, or leave it out with columns="
                )
        return self.schema

    def finish(self, batch: pa.RecordBatch, schema: pa.Schema, label: str) -> pa.RecordBatch:
        """A batch as the dataset gets it. `schema` is from `chosen`."""
        if not batch.schema.equals(schema):
            batch = batch.select(schema.names).cast(schema)
        return self.selection.apply(batch.replace_schema_metadata(), label)


def listed(names: Collection[str], most: int = 20) -> str:
    shown = ", ".join(map(repr, list(names)[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


@contextmanager
def as_damage(where: str, file: Any = None) -> Iterator[None]:
    """Turns what Arrow's readers raise into `DataLossError`, unless the cause is a failed read of `file`."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if file is not None and file.error is not None:
            raise file.error from None
        raise DataLossError(f"{where}: {str(error).strip()}") from None


def _decoded(kind: pa.DataType) -> pa.DataType:
    """Dictionaries and views only say how values are stored."""
    if pa.types.is_dictionary(kind):
        return _decoded(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _alike(found: pa.DataType, first: pa.DataType) -> bool:
    """Whether users could not tell two types apart. A column of nothing but nulls fits any."""
    if found == first or pa.types.is_null(found):
        return True
    if isinstance(found, _LISTS) and isinstance(first, _LISTS):
        same_size = getattr(found, "list_size", None) == getattr(first, "list_size", None)
        return same_size and _alike(found.value_type, first.value_type)
    if pa.types.is_struct(found) and pa.types.is_struct(first):
        return found.names == first.names and all(
            _alike(ours.type, theirs.type) for ours, theirs in zip(found, first, strict=True)
        )
    return {found, first} in ({pa.string(), pa.large_string()}, {pa.binary(), pa.large_binary()})


def _as_feature(column: pa.Array, feature: FixedLen | VarLen) -> pa.Array:
    kind = VALUE_TYPES[feature.dtype]
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_binary_view(column.type):
        column = column.cast(pa.large_binary())
    if not isinstance(column.type, _LISTS):
        rows = numbers(np.arange(len(column) + 1, dtype=np.int32))
        column = pa.ListArray.from_arrays(rows, column, mask=column.is_null())
    if isinstance(feature, VarLen):
        return column.cast(pa.list_(kind)).fill_null([])
    values = column.flatten()
    lengths = column.value_lengths().drop_null()
    size = 1
    while True:
        found = lengths.unique().to_pylist()
        if len(found) > 1:
            raise ValueError(f"some rows have {found[0]} values, and others {found[1]}")
        size *= found[0] if found else feature.size
        if not isinstance(values.type, _LISTS) or not len(values):
            break
        lengths = values.value_lengths().fill_null(0)
        values = values.flatten()
    if size != feature.size:
        raise ValueError(f"a row has {size} values")
    # Rounding to float32 is what was asked for; cutting a fraction off is not.
    values = values.cast(kind, safe=feature.dtype != "float32") if len(values) else pa.array([], kind)
    if column.null_count:
        if feature.default is None:
            raise ValueError("a row has no value, and the feature no default")
        default = pa.array(feature.default * (size // len(feature.default)), kind)
        rows = pa.FixedSizeListArray.from_arrays(pa.concat_arrays([default, values]), size)
        present = column.is_valid().to_numpy(zero_copy_only=False)
        values = rows.take(present.cumsum() * present).flatten()
    return shaped(values, feature.shape)
