"""Turns chunks of Examples into Arrow batches."""

from __future__ import annotations

import functools
import math
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfio.data.features import FixedLen, VarLen
from tfio.data.formats.base import Piece, Skipped
from tfio.data.formats.tfrecord.chunks import Chunk
from tfio.data.formats.tfrecord.encoding import encode_example, encode_value
from tfio.data.formats.tfrecord.kernels import SLACK_BYTES
from tfio.data.formats.tfrecord.kernels import columns as kernels
from tfio.data.formats.tfrecord.kernels.columns import (
    BUFFERS,
    PRESENT,
    ROWS,
    STEPS,
    VALUES,
    Columns,
    Integers,
)
from tfio.data.formats.tfrecord.kernels.views import VIEW_BYTES
from tfio.data.formats.tfrecord.kernels.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST, MALFORMED
from tfio.errors import DataLossError

MAX_UNDECLARED_FEATURES = 1 << 16

_KINDS = {"bytes": BYTES_LIST, "float32": FLOAT_LIST, "int64": INT64_LIST}
_DTYPES = {kind: dtype for dtype, kind in _KINDS.items()}
_TYPES = {"bytes": pa.binary_view(), "float32": pa.float32(), "int64": pa.int64()}
_WIDTHS = {"bytes": VIEW_BYTES, "float32": 4, "int64": 8}
_SEED = secrets.randbits(63)  # So that no file can be made whose names all collide in a hash table.
_SPARE_BYTES = 64


class FeatureError(DataLossError, ValueError):
    """A sound record does not hold what was asked for."""


class Column(NamedTuple):
    name: bytes
    feature: FixedLen | VarLen
    sequence: bool

    @property
    def title(self) -> str:
        return self.name.decode(errors="backslashreplace")


class Parser:
    """Parses one set of features. Safe across threads. With `nullable`, an absent feature is a null."""

    def __init__(self, columns: Sequence[Column], *, nullable: bool = False) -> None:
        self._columns = sorted(columns, key=lambda column: column.sequence)  # The order in a message.
        self._nullable = nullable
        self._types = [_nested_types(column) for column in self._columns]
        self._schema = pa.schema([(c.title, t[-1]) for c, t in zip(self._columns, self._types, strict=True)])
        self._layout, self._table = _empty_table(len(columns))
        self._describe()

        layout = self._layout
        sequence, variable = layout["key"] & 1 == 1, layout["size"] == kernels.VARIABLE
        # Bytes per row in the buffers whose size is known beforehand.
        self._per_row = np.zeros((len(columns), BUFFERS))
        self._per_row[:, PRESENT] = nullable / 8
        self._per_row[:, ROWS] = 8 * sequence
        self._per_row[:, STEPS] = 8 * (variable & ~sequence)
        widths = np.array([_WIDTHS[column.feature.dtype] for column in self._columns])
        self._per_row[:, VALUES] = widths * layout["size"] * ~(variable | sequence)
        self._grows = np.zeros(self._per_row.shape, bool)
        self._grows[:, STEPS] = variable & sequence
        self._grows[:, VALUES] = variable | sequence
        needed = self._grows | (self._per_row > 0)
        needed[:, VALUES] = True
        self._needed = np.flatnonzero(needed)
        self._spare = _SPARE_BYTES * needed
        # What the buffers that grow took per byte of the last chunk. Only a guess, so threads may race.
        self._per_byte = np.zeros(self._per_row.shape)
        self.row_bytes = int(self._per_row.sum() + (layout["default_stop"] - layout["default_start"]).sum())
        """The output that even an empty record may give."""

    def _describe(self) -> None:
        """Fills the kernel's table, by showing it a message that has every name."""
        message = encode_example(
            {column.name: None for column in self._columns if not column.sequence},
            {column.name: [] for column in self._columns if column.sequence},
        )
        features = [column.feature for column in self._columns]
        defaults = list(map(_encode_default, features))
        names = np.frombuffer(bytearray().join([message, *defaults, bytes(SLACK_BYTES)]), np.uint8)
        layout, self._names = self._layout, names
        kernels.locate(names, 0, len(message), layout, self._table, names, _SEED, 0)
        ends = np.cumsum([len(message), *map(len, defaults)])
        layout["default_start"], layout["default_stop"] = ends[:-1], ends[1:]
        layout["kind"] = [_KINDS[feature.dtype] for feature in features]
        layout["size"] = [f.size if isinstance(f, FixedLen) else kernels.VARIABLE for f in features]

    def parse(self, chunk: Chunk, skip_errors: bool) -> list[Piece]:
        layout = self._layout.copy()
        chunk_bytes = int(chunk.bounds[-1] - chunk.bounds[0])
        buffers: list[pa.Buffer | None] = [None] * self._per_row.size
        sizes = self._per_row * len(chunk) + self._per_byte * chunk_bytes + self._spare
        _resize(buffers, layout, self._needed, sizes.astype(np.int64))
        record = row = 0
        skipped: list[tuple[int, DataLossError]] = []
        while True:
            outcome, reached, culprit = kernels.parse(
                chunk.data, chunk.bounds, record, row, layout, self._table, self._names, _SEED
            )
            record, row = reached, row + reached - record
            if outcome == kernels.DONE:
                break
            if outcome == kernels.NO_ROOM:
                full = self._grows & (layout["used"] > layout["room"])
                _resize(buffers, layout, np.flatnonzero(full), 2 * layout["used"])
                continue
            error = self._error(chunk.place(record), outcome, culprit, layout)
            if not skip_errors:
                raise error
            skipped.append((row, error))
            record += 1
        kernels.measure(layout, row)
        self._per_byte = layout["used"] * self._grows * (1.125 / chunk_bytes)
        return _with_gaps(self._batch(chunk, buffers, layout, row), skipped)

    def _batch(
        self, chunk: Chunk, buffers: list[pa.Buffer | None], layout: Columns, rows: int
    ) -> pa.RecordBatch:
        arrays = []
        build = pa.Array.from_buffers
        strings = pa.py_buffer(chunk.data), pa.py_buffer(self._names)
        for number, used in enumerate(layout["used"].tolist()):
            (_, feature, sequence), types = self._columns[number], self._types[number]
            present, row_offsets, step_offsets, values = buffers[BUFFERS * number : BUFFERS * (number + 1)]
            steps, count = used[STEPS] // 8 - 1, used[VALUES] // _WIDTHS[feature.dtype]
            array = build(
                types[0], count, [None, values, *strings] if feature.dtype == "bytes" else [None, values], 0
            )
            if isinstance(feature, VarLen):
                array = build(
                    types[1], steps, [None if sequence else present, step_offsets], children=[array]
                )
            elif feature.shape:
                for depth, kind in enumerate(types[1 : len(feature.shape) + 1], 1):
                    count = steps * math.prod(feature.shape[:-depth])
                    array = build(kind, count, [None], 0, children=[array])
            if sequence:
                array = build(types[-1], rows, [present, row_offsets], children=[array])
            arrays.append(array)
        if not arrays:
            return pa.RecordBatch.from_struct_array(build(pa.struct([]), rows, [None], children=[]))
        batch = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        if self._nullable:  # A name may have come from a record that is not among these.
            return batch.select([number for number, array in enumerate(arrays) if array.null_count < rows])
        return batch

    def _error(self, place: str, outcome: int, culprit: int, layout: Columns) -> DataLossError:
        if culprit < 0:
            return DataLossError(
                f"{place}: the payload is not an Example; format=tfio.TFRecord(raw=True) gives it as bytes"
            )
        column, found = self._columns[culprit], int(layout["found"][culprit])
        subject = f"{place}: feature {column.title!r}"
        if outcome == MALFORMED:
            return DataLossError(f"{subject} is not a well-formed Feature message")
        if column.sequence:
            subject = f"{subject} has a step that"
        if outcome == kernels.MISSING:
            return FeatureError(f"{subject} is missing, and {column.feature} has no default")
        if outcome == kernels.WRONG_KIND:
            return FeatureError(f"{subject} holds {_DTYPES[found]}, but {column.feature.dtype} was expected")
        wanted = f"{column.feature} takes {layout['size'][culprit]}"
        return FeatureError(f"{subject} has {found} value{'s' * (found != 1)}, but {wanted}")


def parse_undeclared(chunk: Chunk, skip_errors: bool) -> list[Piece]:
    """Every feature that the records hold, as variable lists. A new batch starts where a type changes."""
    pieces: list[Piece] = []
    while len(chunk):
        try:
            columns, count = _survey(chunk)
        except FeatureError as error:
            if not skip_errors:
                raise
            pieces.append(Skipped(1, error))
            count = 1
        else:
            pieces += _parser_for(columns).parse(chunk.part(0, count), skip_errors)
        chunk = chunk.part(count, len(chunk))
    return pieces


def _survey(chunk: Chunk) -> tuple[tuple[tuple[bytes, int, bool], ...], int]:
    """The names, kinds and sequence flags in the first records of a chunk, and how many those are."""
    for capacity in (1 << 8, 1 << 12, MAX_UNDECLARED_FEATURES):
        layout, table = _empty_table(capacity)
        outcome, count = kernels.survey(chunk.data, chunk.bounds, layout, table, _SEED)
        if outcome == kernels.DONE:
            break
    if not count:
        raise FeatureError(
            f"{chunk.place(0)}: it has over {MAX_UNDECLARED_FEATURES} features; choose some with features="
        )
    view = chunk.data.data
    found = layout[["name", "key", "kind"]][layout["kind"] != 0].tolist()
    columns = sorted((view[at : at + key // 2].tobytes(), kind, key % 2 == 1) for at, key, kind in found)
    if twice := [name for name, uses in Counter(column[0] for column in columns).items() if uses > 1]:
        if count > 1:
            return _survey(chunk.part(0, count // 2))
        raise FeatureError(
            f"{chunk.place(0)}: {twice[0].decode(errors='backslashreplace')!r} names both a feature and a"
            " feature list; choose one with features= or sequence_features="
        )
    return tuple(columns), count


@functools.lru_cache(maxsize=8)
def _parser_for(columns: tuple[tuple[bytes, int, bool], ...]) -> Parser:
    features = {kind: VarLen(dtype) for kind, dtype in _DTYPES.items()}
    return Parser([Column(name, features[kind], sequence) for name, kind, sequence in columns], nullable=True)


def _encode_default(feature: FixedLen | VarLen) -> bytes:
    if isinstance(feature, VarLen) or feature.default is None:
        return b""
    values = np.array(feature.default, object if feature.dtype == "bytes" else feature.dtype)
    return encode_value(np.broadcast_to(values, feature.size))


def _empty_table(count: int) -> tuple[Columns, Integers]:
    # Mostly empty, since each collision is a mispredicted branch wherever the order of names varies.
    slots = min(16 << count.bit_length(), max(1 << 14, 2 << count.bit_length()))
    return np.zeros(count, kernels.COLUMN), np.zeros(slots, np.int64)


def _nested_types(column: Column) -> list[pa.DataType]:
    """The type of the values, and of each level of lists around them."""
    types = [_TYPES[column.feature.dtype]]
    if isinstance(column.feature, FixedLen):
        for size in reversed(column.feature.shape):
            types.append(pa.list_(types[-1], size))
    for _ in range(isinstance(column.feature, VarLen) + column.sequence):
        types.append(pa.large_list(types[-1]))
    return types


def _resize(buffers: list[pa.Buffer | None], layout: Columns, chosen: Integers, sizes: Integers) -> None:
    """Gives the chosen buffers their new sizes, and keeps their content."""
    chosen_sizes = sizes.ravel()[chosen]
    addresses = []
    for number, size in zip(chosen.tolist(), chosen_sizes.tolist(), strict=True):
        # Arrow's pool reuses pages, but a call to it gives up the GIL, which small buffers do not repay.
        buffer = pa.allocate_buffer(size) if size > 1 << 16 else pa.py_buffer(np.empty(size, np.uint8))
        if (old := buffers[number]) is not None:
            memoryview(buffer)[: old.size] = memoryview(old)
        buffers[number] = buffer
        addresses.append(buffer.address)
    places = np.divmod(chosen, BUFFERS)
    layout["address"][places], layout["room"][places] = addresses, chosen_sizes


def _with_gaps(batch: pa.RecordBatch, skipped: list[tuple[int, DataLossError]]) -> list[Piece]:
    """Puts a `Skipped` before each of the given rows."""
    pieces: list[Piece] = []
    done = 0
    for row, error in skipped:
        if row > done:
            pieces.append(batch.slice(done, row - done))
        pieces.append(Skipped(1, error))
        done = row
    if done < batch.num_rows:
        pieces.append(batch.slice(done) if done else batch)
    return pieces
