"""Parses Examples and SequenceExamples into the buffers of Arrow columns.

Each record is first searched for its features, and these are then decoded in the order of the columns.
So the last of two entries with one name wins, and the order within the file costs few mispredictions.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import numpy.typing as npt

from tfio.data.formats.stream import Bytes
from tfio.data.formats.tfrecord.kernels.jit import BYTES, I64, kernel
from tfio.data.formats.tfrecord.kernels.machine import (
    buffers_of,
    load8,
    load32,
    load64,
    prefetch,
    shift_right,
    store8,
    store32,
    store64,
)
from tfio.data.formats.tfrecord.kernels.wire import (
    BYTES_LIST,
    FIELD_1,
    FIELD_2,
    FLOAT_LIST,
    INT64_LIST,
    MALFORMED,
    NO_KIND,
    TOP_BITS,
    field,
    read_feature,
    short_varint,
    simple_kind,
)
from tfio.data.formats.tfrecord.layout import FOOTER_BYTES, HEADER_BYTES

DONE, NO_ROOM, MISSING, WRONG_KIND, WRONG_SIZE = range(5)  # With MALFORMED, what a kernel can come to.
VARIABLE = -1

# A column's buffers. A step is one Feature: a sequence has any number in a row, other columns have one.
PRESENT = 0  # A bit for each row; only where features are not declared.
ROWS = 1  # Offsets from rows to steps; only for sequences.
STEPS = 2  # Offsets from steps to values; only if the size is VARIABLE.
VALUES = 3  # Numbers, or views of strings in the records (buffer 0) or in the defaults (buffer 1).
BUFFERS = 4

COLUMN = np.dtype(
    [
        ("key", np.int64),  # Twice the length of the name, plus 1 for a sequence.
        ("head", np.int64),  # The name's first and last 8 bytes.
        ("tail", np.int64),
        ("follower", np.int64),  # The column that came next in the last record.
        ("start", np.int64),  # The fields that hold the feature in the current record. Both 0 if none do.
        ("stop", np.int64),
        ("kind", np.int64),
        ("size", np.int64),  # Values in each step, or VARIABLE.
        ("name", np.int64),  # Positions in `names`, as are the next two.
        ("default_start", np.int64),
        ("default_stop", np.int64),
        ("found", np.int64),  # The kind or the number of values that did not fit the column.
        ("address", np.int64, BUFFERS),
        ("room", np.int64, BUFFERS),  # In bytes, as is `used`, which exceeds it when there is NO_ROOM.
        ("used", np.int64, BUFFERS),
    ],
    align=True,
)
Columns = npt.NDArray[np.void]
Integers = npt.NDArray[np.int64]

_COLUMN = numba.from_dtype(COLUMN)
_COLUMNS, _INTEGERS = _COLUMN[::1], I64[::1]
_buffer = buffers_of(_COLUMN, "address", "room")
_MIXER = 0x9E3779B97F4A7C15 - (1 << 64)


@kernel(BYTES, I64, I64, inline=True)
def _ends(data: Bytes, name: int, size: int) -> tuple[int, int]:
    if size < 8:
        return load64(data, name) & ((1 << 8 * size) - 1), 0
    return load64(data, name), load64(data, name + size - 8)


@kernel(_COLUMN, BYTES, I64, I64, BYTES, inline=True)
def _is_named(column: Any, data: Bytes, name: int, key: int, names: Bytes) -> bool:
    size = key >> 1
    head, tail = _ends(data, name, size)
    if (column.key ^ key) | (column.head ^ head) | (column.tail ^ tail):
        return False
    at = 8
    while at < size - 8 and load64(data, name + at) == load64(names, column.name + at):
        at += 8
    return at >= size - 8


@kernel(BYTES, I64, I64, _COLUMNS, _INTEGERS, BYTES, I64, I64, inline=True)
def _find(
    data: Bytes, name: int, key: int, columns: Any, table: Integers, names: Bytes, seed: int, new: int
) -> int:
    """The number of a name's column, or -1. Given a `new` number, an unknown name gets that column.

    `table` is a hash table of column numbers plus 1. It has a power of 2 of slots, and is never full.
    """
    size = key >> 1
    head, tail = _ends(data, name, size)
    mixed = (head ^ seed) * _MIXER + key
    at = 8
    while at < size - 8:
        mixed = (mixed ^ shift_right(mixed, 32) ^ load64(data, name + at)) * _MIXER
        at += 8
    mixed = (mixed ^ shift_right(mixed, 32) ^ tail) * _MIXER
    slot = shift_right((mixed ^ shift_right(mixed, 32)) * _MIXER, 40)
    while table[slot & (len(table) - 1)]:
        number = table[slot & (len(table) - 1)] - 1
        if _is_named(columns[np.uint64(number)], data, name, key, names):
            return number  # type: ignore[no-any-return]
        slot += 1
    if 0 <= new < len(columns):
        column = columns[new]
        column.key, column.head, column.tail, column.name, column.size = key, head, tail, name, VARIABLE
        table[slot & (len(table) - 1)] = new + 1
    return new


@kernel(BYTES, I64, I64, _COLUMNS, _INTEGERS, BYTES, I64, I64, exported=True)
def locate(
    data: Bytes, at: int, end: int, columns: Any, table: Integers, names: Bytes, seed: int, known: int
) -> tuple[int, int]:
    """Sets `start` and `stop` of the columns that one message has features for.

    `known` is -1 to pass over other features. Otherwise it counts the columns in use, other features get the
    next ones, and `names` must be `data`. Returns the outcome and the new count.
    """
    previous, misses = len(columns) - 1, 0 if len(columns) else 2
    while at < end:
        part, entry, at = field(data, at, end)
        if part == MALFORMED or (part >> 3 == 1 and part != FIELD_1):
            return MALFORMED, known
        while entry < at and part in (FIELD_1, FIELD_2):
            prefetch(data, entry + 1024)
            word = load64(data, entry)
            name, size = entry + 4, word >> 24 & 127
            start, stop = name + size, entry + 2 + (word >> 8 & 127)
            if not (  # Most entries are under 128 bytes, and hold a name and then a value.
                word & 0x80FF80FF == FIELD_1 << 16 | FIELD_1
                and start + 2 <= stop <= at
                and load32(data, start) & 0xFFFF == (stop - start - 2) << 8 | FIELD_2
            ):
                tag, start, stop = field(data, entry, at)
                inner, size = start, 0
                while tag == FIELD_1 and inner < stop:
                    inner_tag, content, inner = field(data, inner, stop)
                    if inner_tag == FIELD_1:
                        name, size = content, inner - content
                    elif inner_tag == MALFORMED:
                        tag = MALFORMED
                if tag == MALFORMED:
                    return MALFORMED, known
                if tag != FIELD_1:
                    entry = stop
                    continue
            entry = stop
            key = 2 * size + (part == FIELD_2)
            # Most files keep one order of names, and a right guess is cheaper than hashing.
            number = columns[np.uint64(previous)].follower if misses < 2 else known
            if number == known or not _is_named(columns[np.uint64(number)], data, name, key, names):
                number = _find(data, name, key, columns, table, names, seed, known)
                misses += 1
                if misses <= 2 and 0 <= number < len(columns):
                    columns[previous].follower = number
            if number == len(columns):
                return NO_ROOM, known
            if number >= 0:
                known += number == known
                previous = number
                column = columns[np.uint64(number)]
                column.start, column.stop = start, stop
    return DONE, known


@kernel(I64, inline=True)
def _width_bits(kind: int) -> int:
    """The logarithm of one value's size in bytes."""
    return 4 if kind == BYTES_LIST else 2 if kind == FLOAT_LIST else 3


@kernel(_COLUMN, I64, inline=True)
def _rewind(column: Any, row: int) -> None:
    """Sets `used` to what the rows before this one fill. It drops whatever a failed record left."""
    step = load64(_buffer(column, ROWS), 8 * row) if column.key & 1 else row
    count = load64(_buffer(column, STEPS), 8 * step) if column.size == VARIABLE else step * column.size
    column.used[STEPS], column.used[VALUES] = 8 * step + 8, count << _width_bits(column.kind)


@kernel(BYTES, I64, I64, I64, _COLUMN, BYTES)
def _append_step(data: Bytes, start: int, stop: int, holder: int, column: Any, names: Bytes) -> int:
    """Appends the Feature in the fields tagged `holder`, or else the default. Sets `found` to its kind."""
    steps, values, used = _buffer(column, STEPS), _buffer(column, VALUES), column.used
    first = used[VALUES]
    kind, last = NO_KIND, first
    if stop:
        kind, last = read_feature(data, start, stop, holder, column.kind, values, first, 0)
    if kind == NO_KIND and column.size != VARIABLE:
        start, stop = column.default_start, column.default_stop
        kind, last = read_feature(names, start, stop, FIELD_2, column.kind, values, first, 1)
        if kind == NO_KIND:
            return MISSING
    column.found = kind
    if kind != column.kind and kind != NO_KIND:
        return MALFORMED if kind == MALFORMED else WRONG_KIND
    bits = _width_bits(column.kind)
    if column.size == VARIABLE:
        if used[STEPS] + 8 <= len(steps):
            store64(steps, used[STEPS], last >> bits)
    elif (last - first) >> bits != column.size:
        column.found = (last - first) >> bits
        return WRONG_SIZE
    used[STEPS], used[VALUES] = used[STEPS] + 8, last
    return DONE


@kernel(BYTES, I64, I64, _COLUMN, BYTES)
def _append_row(data: Bytes, at: int, end: int, column: Any, names: Bytes) -> int:
    """Appends a Feature, or all of a FeatureList. `found` stays NO_KIND if nothing in it has a kind."""
    if not column.key & 1:
        return _append_step(data, at, end, FIELD_2, column, names)
    kinds = NO_KIND
    while at < end:  # `locate` has checked the fields at this level.
        tag, step, at = field(data, at, end)
        while tag == FIELD_2 and step < at:
            step_tag, _, stop = field(data, step, at)
            if step_tag == MALFORMED:
                return MALFORMED
            if step_tag == FIELD_1:
                outcome = _append_step(data, step, stop, FIELD_1, column, names)
                if outcome:
                    return outcome
                kinds |= column.found
            step = stop
    column.found = kinds
    return DONE


@kernel(BYTES, I64, I64, _COLUMN, I64, inline=True)
def _append_number(data: Bytes, start: int, stop: int, column: Any, row: int) -> bool:
    """The short way for the commonest feature, one packed number. False if it is anything else."""
    size = stop - start - 6
    if not 0 < size <= 8 or column.key & 1 or simple_kind(data, start, stop) != column.kind:
        return False
    count, values, steps = row, _buffer(column, VALUES), _buffer(column, STEPS)
    if column.size == VARIABLE:
        count = load64(steps, 8 * row)
        store64(steps, 8 * row + 8, count + 1)
    elif column.size != 1:
        return False
    word = load64(data, start + 6)
    prefetch(values, (count << column.kind) + 128)  # There are more columns than the CPU follows by itself.
    if column.kind == FLOAT_LIST and size == 4 and 4 * count + 4 <= len(values):
        store32(values, 4 * count, word)
        return True
    one_varint = (~word & TOP_BITS) << (64 - 8 * size) == -1 << 63
    if column.kind == INT64_LIST and one_varint and 8 * count + 8 <= len(values):
        store64(values, 8 * count, short_varint(word))
        return True
    return False


@kernel(BYTES, _INTEGERS, I64, I64, _COLUMNS, _INTEGERS, BYTES, I64, exported=True)
def parse(
    data: Bytes,
    bounds: Integers,
    record: int,
    row: int,
    columns: Any,
    table: Integers,
    names: Bytes,
    seed: int,
) -> tuple[int, int, int]:
    """Appends records from `record` on, from `row` on. Buffers with one entry per row must have room.

    Returns the outcome, the record that it stopped at, and the column at fault, if any.
    """
    for column in columns:
        column.start = column.stop = 0
        if row == 0:
            for offsets in range(ROWS, VALUES):
                if column.room[offsets] >= 8:
                    store64(_buffer(column, offsets), 0, 0)
    while record + 1 < len(bounds):
        start, stop = bounds[record] + HEADER_BYTES, bounds[record + 1] - FOOTER_BYTES
        outcome, _ = locate(data, start, stop, columns, table, names, seed, -1)
        if outcome:
            return outcome, record, -1
        for number in range(len(columns)):
            column = columns[number]
            start, stop = column.start, column.stop
            column.start = column.stop = 0
            if _append_number(data, start, stop, column, row):
                present = True
            elif not stop and column.size == VARIABLE and not column.key & 1:
                steps = _buffer(column, STEPS)
                store64(steps, 8 * row + 8, load64(steps, 8 * row))
                present = False
            else:
                _rewind(column, row)
                fault = _append_row(data, start, stop, column, names)
                if fault:
                    return fault, record, number
                used, room = column.used, column.room
                if column.key & 1:
                    store64(_buffer(column, ROWS), 8 * row + 8, (used[STEPS] >> 3) - 1)
                if used[VALUES] > room[VALUES] or 0 < room[STEPS] < used[STEPS]:
                    outcome = NO_ROOM  # The rest of the record still runs, to learn what all columns need.
                present = column.found != NO_KIND
            if column.room[PRESENT]:
                bits, bit = _buffer(column, PRESENT), row & 7
                store8(bits, row >> 3, load8(bits, row >> 3) & ((1 << bit) - 1) | present << bit)
        if outcome:
            return outcome, record, -1
        record += 1
        row += 1
    return DONE, record, -1


@kernel(_COLUMNS, I64, exported=True)
def measure(columns: Any, rows: int) -> None:
    """Sets `used` to what so many rows fill."""
    for column in columns:
        _rewind(column, rows)


@kernel(BYTES, _INTEGERS, _COLUMNS, _INTEGERS, I64, exported=True)
def survey(data: Bytes, bounds: Integers, columns: Any, table: Integers, seed: int) -> tuple[int, int]:
    """Fills zeroed `columns` with the names and kinds in the first records. Damage is left for `parse`.

    It stops before a record that has too many names (NO_ROOM), changes a kind, or would make the columns far
    larger than the records. Returns the outcome and the number of records that the columns cover.
    """
    known = 0
    for record in range(len(bounds) - 1):
        start, stop = bounds[record] + HEADER_BYTES, bounds[record + 1] - FOOTER_BYTES
        outcome, known = locate(data, start, stop, columns, table, data, seed, known)
        if outcome == NO_ROOM:
            return NO_ROOM, record
        if record * known > 8 * (stop - bounds[0]):
            return DONE, record
        for number in range(known):
            column = columns[number]
            start, stop = column.start, column.stop
            column.start = column.stop = 0
            if not stop or (column.kind == simple_kind(data, start, stop) != NO_KIND and not column.key & 1):
                continue
            kind, column.kind = column.kind, NO_KIND  # So that any kind is reported, and nothing decoded.
            fault = _append_row(data, start, stop, column, data)
            found = column.found if fault == WRONG_KIND else kind
            if fault == MALFORMED and not kind:
                found = BYTES_LIST  # Any kind will do, but `parse` would not look at a name without one.
            column.kind = kind or found
            if found != column.kind:
                return DONE, record
    return DONE, len(bounds) - 1
