"""Decodes protobuf's wire format, up to one Feature message.

Output goes only where it fits, but is always counted, so that the caller can make room and try again.
"""

from __future__ import annotations

from tfio.data.formats.stream import Bytes
from tfio.data.formats.tfrecord.kernels.jit import BYTES, I64, kernel
from tfio.data.formats.tfrecord.kernels.machine import (
    copy,
    count_ones,
    load8,
    load64,
    shift_right,
    store64,
    trailing_zeros,
    varint_ends,
)
from tfio.data.formats.tfrecord.kernels.views import VIEW_BYTES, store_view

NO_KIND, BYTES_LIST, FLOAT_LIST, INT64_LIST = range(4)  # The field numbers in Feature.
MALFORMED = -1
FIELD_1, FIELD_2 = 0x0A, 0x12  # The tags of length-delimited fields.
TOP_BITS = 0x8080808080808080 - (1 << 64)

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


@kernel(BYTES, I64, I64, inline=True)
def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The value and the position after it, which is past `end` if the varint is cut or too long."""
    value = shift = 0
    while at < end and shift < 64:
        byte = load8(data, at)
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
    return 0, end + 1


@kernel(BYTES, I64, I64)
def _any_field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    tag, start = _varint(data, at, end)
    wire_type = tag & 7
    size = 8 if wire_type == _FIXED64 else 4 if wire_type == _FIXED32 else -1
    if wire_type in (_VARINT, _DELIMITED):
        value, after = _varint(data, start, end)
        start, size = (start, after - start) if wire_type == _VARINT else (after, value)
    if not 8 <= tag < 1 << 32 or not 0 <= size <= end - start:
        return MALFORMED, end, end
    return tag, start, start + size


@kernel(BYTES, I64, I64, inline=True)
def field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, or MALFORMED, and where its content starts and stops."""
    word = load64(data, at)
    stop = at + 2 + (word >> 8 & 127)
    if word & 0x8087 == _DELIMITED and word & 0x78 and stop <= end:
        return word & 127, at + 2, stop
    return _any_field(data, at, end)


@kernel(I64, inline=True)
def short_varint(word: int) -> int:
    """The value of a varint that starts a word and ends in it."""
    ends = ~word & TOP_BITS
    word &= ends ^ (ends - 1)
    word = word & 0x007F007F007F007F | (word & 0x7F007F007F007F00) >> 1
    word = word & 0x00003FFF00003FFF | (word & 0x3FFF00003FFF0000) >> 2
    return word & 0x000000000FFFFFFF | (word & 0x0FFFFFFF00000000) >> 4


@kernel(BYTES, I64, I64, BYTES, I64, inline=True)
def _short_varints(data: Bytes, block: int, end: int, out: Bytes, first: int) -> int:
    """Like `_varints` without a branch per value, but gives up (-1) if one has over 8 bytes."""
    used, start = first, block
    while block < end:
        ends = varint_ends(data, block) & shift_right(-1, max(0, 64 - (end - block)))
        if used + 8 * count_ones(ends) > len(out):
            return -1
        while ends:
            store64(out, used, load64(data, start))
            used += 8
            start = block + trailing_zeros(ends) + 1
            ends &= ends - 1
        block += 64
    too_long = start != end
    for number in range((used - first) >> 3):  # Apart from the loop above, so that it is vectorized.
        word = load64(out, first + 8 * number)
        too_long |= word & TOP_BITS == TOP_BITS
        store64(out, first + 8 * number, short_varint(word))
    return -1 if too_long else used


@kernel(BYTES, I64, I64, BYTES, I64)
def _varints(data: Bytes, at: int, end: int, out: Bytes, used: int) -> int:
    """Appends packed varints to the `used` bytes of `out`. Returns the bytes then used, or MALFORMED."""
    after = _short_varints(data, at, end, out, used) if end - at > 16 else -1
    if after >= 0:
        return after
    while at < end:
        value, at = _varint(data, at, end)
        if used + 8 <= len(out):
            store64(out, used, value)
        used += 8
    return used if at == end else MALFORMED


@kernel(BYTES, I64, I64, I64, BYTES, I64, I64, inline=True)
def _read_list(data: Bytes, at: int, end: int, kind: int, out: Bytes, used: int, data_number: int) -> int:
    while at < end and used != MALFORMED:
        tag, start, at = field(data, at, end)
        size = at - start
        if tag == MALFORMED:
            return MALFORMED
        if kind == INT64_LIST and tag in (FIELD_1, 8 | _VARINT):
            used = _varints(data, start, at, out, used)
        elif kind == FLOAT_LIST and tag in (FIELD_1, 8 | _FIXED32):
            if size & 3:
                return MALFORMED
            if used + size <= len(out):
                copy(out, used, data, start, size)
            used += size
        elif kind == BYTES_LIST and tag == FIELD_1:
            if used + VIEW_BYTES <= len(out):
                store_view(out, used, data, start, size, data_number)
            used += VIEW_BYTES
    return used


@kernel(BYTES, I64, I64, I64, I64, BYTES, I64, I64)
def read_feature(
    data: Bytes, at: int, end: int, holder: int, wanted: int, out: Bytes, first: int, data_number: int
) -> tuple[int, int]:
    """Reads the Feature that the fields tagged `holder` make together, merging them as protobuf does.

    If it has the `wanted` kind, its numbers, or views of its strings, go to `out` from byte `first` on.
    Returns its kind, or MALFORMED, and the bytes then used.
    """
    kind, used = NO_KIND, first
    while at < end:
        tag, inner, at = field(data, at, end)
        if tag == MALFORMED:
            return MALFORMED, 0
        while tag == holder and inner < at:
            list_tag, start, inner = field(data, inner, at)
            if list_tag == MALFORMED:
                return MALFORMED, 0
            if list_tag & 7 != _DELIMITED or list_tag >> 3 > INT64_LIST:
                continue
            if list_tag >> 3 != kind:
                kind, used = list_tag >> 3, first
            if kind == wanted:
                used = _read_list(data, start, inner, kind, out, used, data_number)
                if used == MALFORMED:
                    return MALFORMED, 0
    return kind, used


@kernel(BYTES, I64, I64, inline=True)
def simple_kind(data: Bytes, start: int, stop: int) -> int:
    """The kind of a map's value if it is short and its values are in one field, 6 bytes in; else NO_KIND."""
    size, word = stop - start - 6, load64(data, start)
    shape = size * 0x010001000100 + (FIELD_1 << 32 | 2 << 24 | _DELIMITED << 16 | 4 << 8 | FIELD_2)
    return word >> 19 & 3 if 0 <= size < 124 and word & 0xFFFFFFE7FFFF == shape else NO_KIND
