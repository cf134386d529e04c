"""Builds records byte by byte, and reads them through the format alone."""

import struct

import pyarrow as pa

from tfio.data.formats.tfrecord import TFRecord, layout
from tfio.fs.entry import Entry
from tfio.fs.source import BytesSource

LABEL = "memory://shard"


def framed(*payloads):
    return b"".join(layout.header(len(payload)) + payload + layout.footer(payload) for payload in payloads)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def source_of(data):
    return BytesSource(Entry(LABEL, len(data), None, 0), data)


def pieces(data, format=None, **options):
    """Batches, checked by Arrow, and `Skipped`s."""
    found = [piece for task in (format or TFRecord()).read(source_of(data), **options) for piece in task()]
    for piece in found:
        if isinstance(piece, pa.RecordBatch):
            piece.validate(full=True)
    return found


def rows(data, format=None, **options):
    """A dict for each record; None for one that was skipped, and "rest" if the rest of the file was."""
    found = []
    for piece in pieces(data, format, **options):
        if isinstance(piece, pa.RecordBatch):
            found += [{k: v for k, v in row.items() if v is not None} for row in piece.to_pylist()]
        else:
            found += ["rest"] if piece.count is None else [None] * piece.count
    return found


def payloads(data, **options):
    return [
        row["record"] if isinstance(row, dict) else row for row in rows(data, TFRecord(raw=True), **options)
    ]


def varint(value):
    value &= (1 << 64) - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, *contents):
    content = b"".join(contents)
    return varint(number << 3 | 2) + varint(len(content)) + content


def ints(*values):
    return field(3, field(1, *map(varint, values)))


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))


def strings(*values):
    return field(1, *(field(1, value) for value in values))


def entry(name, *values):
    return field(1, field(1, name.encode()), *(field(2, value) for value in values))


def example(**features):
    return field(1, *(entry(name, feature) for name, feature in features.items()))


def feature_lists(**lists):
    return field(2, *(entry(name, b"".join(field(1, s) for s in steps)) for name, steps in lists.items()))
