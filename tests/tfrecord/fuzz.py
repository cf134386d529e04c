"""Feeds the kernels what Hypothesis draws, and compares them with protobuf's own parser.

For a long run with bounds checks on: NUMBA_BOUNDSCHECK=1 python -m tests.tfrecord.fuzz ROUNDS SEED
"""

import contextlib
import gzip
import random
import struct
import sys
import zlib

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.tfrecord.files import field, framed, payloads, rows, varint
from tfio import DataLossError, FixedLen, VarLen
from tfio.data.formats.tfrecord import TFRecord

NAMES = [b"", b"a", b"b", b"8 bytes.", b"nine byte", b"sixteen bytes...", b"the same 1 at the end"]
NAMES += [b"the same 2 at the end", b"n" * 130]
AWKWARD = [b"", b"\0", b"\x7f", b"\x80", b"\xff" * 9 + b"\x01", varint(2**63 - 1), b"\x33\x34"]
DTYPES = {"bytes_list": "bytes", "float_list": "float32", "int64_list": "int64"}
SCHEMA = """
name: "fuzz.proto" syntax: "proto3"
message_type { name: "B" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "F" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "I" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "B" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "F" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "I" oneof_index: 0 } }
message_type { name: "Steps" field { name: "step" number: 1 label: LABEL_REPEATED type_name: "Feature" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES } field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "ListEntry"
  field { name: "key" number: 1 type: TYPE_BYTES } field { name: "value" number: 2 type_name: "Steps" } }
message_type { name: "Map" field { name: "entry" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Lists" field { name: "entry" number: 1 label: LABEL_REPEATED type_name: "ListEntry" } }
message_type { name: "Example"
  field { name: "context" number: 1 type_name: "Map" } field { name: "lists" number: 2 type_name: "Lists" } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


class Generator(random.Random):
    """Valid messages, in every spelling that protobuf allows."""

    def message(self, *parts):
        if self.random() < 0.05:
            unknown = [b"\x48\x96\x01", b"\x4d1234", b"\x4912345678", field(1000, b"?")]
            parts = self.sample([*parts, self.choice(unknown)], len(parts) + 1)
        return b"".join(parts)

    def some(self, make):
        return [make() for _ in range(self.choice([1] * 12 + [0, 2, 3]))]

    def values(self, kind):
        count = self.choice([1, 1, 1, 1, 0, 2, 2, 7, 40, 150])
        if kind == 1:
            return self.message(
                *(field(1, self.randbytes(self.choice([0, 3, 130]))) for _ in range(count % 9))
            )
        if kind == 2:
            items = [struct.pack("<f", self.randrange(-99, 99) / 4) for _ in range(count)]
        else:
            widest = self.choice([7, 21, 56, 64])
            items = [varint(self.getrandbits(self.randint(1, widest))) for _ in range(count)]
        if self.random() < 0.1:
            return self.message(*((b"\x0d" if kind == 2 else b"\x08") + item for item in items))
        return self.message(field(1, *items))

    def feature(self, name):
        def one_list():
            kind = self.randint(1, 3) if self.random() < 0.03 else len(name) % 3 + 1
            return field(kind, *self.some(lambda: self.values(kind)))

        return self.message(*self.some(one_list))

    def entry(self, sequence):
        name = self.choice(NAMES) + b"[]" * (sequence and self.random() < 0.97)

        def value():
            steps = (field(1, self.feature(name)) for _ in range(self.randrange(4)))
            return field(2, self.message(*steps) if sequence else self.feature(name))

        parts = [field(1, name)] * bool(name or self.random() < 0.5) + self.some(value)
        return field(1, self.message(*(parts[::-1] if self.random() < 0.1 else parts)))

    def example(self):
        def part(number):
            return field(number, self.message(*(self.entry(number == 2) for _ in range(self.randrange(5)))))

        return self.message(*self.some(lambda: part(1)), *[part(2)] * (self.random() < 0.3))

    def mutated(self, data):
        data = bytearray(data)
        for _ in range(self.randint(1, 3)):
            at = self.randrange(len(data) + 1)
            data[at : at + self.choice([0, 1, 1, 1, 9, len(data)])] = self.choice(
                [self.randbytes(1), *AWKWARD]
            )
        return bytes(data)

    def specs(self, suffix):
        specs = {}
        for name in self.sample(NAMES, 3):
            name += suffix
            dtype, default = [("bytes", b"none"), ("float32", 0.5), ("int64", -1)][len(name) % 3]
            shape = self.choice([None, None, None, [], [], [2], [0]])
            specs[name.decode()] = VarLen(dtype) if shape is None else FixedLen(shape, dtype, default)
        return specs


class Misfit(Exception):
    pass


def values_of(feature, dtype, spec=None):
    kind = feature.WhichOneof("kind") if feature is not None else None
    if kind and DTYPES[kind] != dtype:
        raise Misfit
    values = list(getattr(feature, kind).value) if kind else []
    if not isinstance(spec, FixedLen):
        return values
    values = values if kind else list(spec.default) * spec.size
    if len(values) != spec.size:
        raise Misfit
    return values if spec.shape else values[0]


def expected(payload, format):
    """What protobuf makes of a payload, or None if that does not fit the format."""
    message = Example.FromString(payload)
    context, lists = (
        {entry.key.decode(errors="backslashreplace"): entry.value for entry in part.entry}
        for part in (message.context, message.lists)
    )
    row = {}
    try:
        for name, spec in format.features.items():
            row[name] = values_of(context.get(name), spec.dtype, spec)
        for name, spec in format.sequence_features.items():
            row[name] = [values_of(s, spec.dtype, spec) for s in (lists[name].step if name in lists else [])]
        if format.features:
            return row
        for name, feature in context.items():
            if kind := feature.WhichOneof("kind"):
                row[name] = values_of(feature, DTYPES[kind])
        for name, steps in lists.items():
            if kinds := [kind for step in steps.step if (kind := step.WhichOneof("kind"))]:
                if name in row:
                    raise Misfit
                row[name] = [values_of(step, DTYPES[kinds[0]]) for step in steps.step]
    except Misfit:
        return None
    return row


def canonical(row):
    return row and repr(sorted(row.items()))  # So that NaN equals NaN.


scraps = st.binary(max_size=12) | st.sampled_from(AWKWARD + NAMES)
# Well nested, so that the parser gets to the scraps at every depth.
wire = st.recursive(
    scraps,
    lambda inner: st.builds(field, st.integers(1, 3), inner) | st.builds(bytes.__add__, inner, inner),
    max_leaves=6,
)
odd_records = wire | st.builds(
    lambda part, name, value: field(part, field(1, field(1, name), field(2, value))),
    st.integers(1, 2),
    st.sampled_from(NAMES),
    wire,
)
edits = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 9, 1 << 30]), scraps), min_size=1, max_size=3
)


def edited(data, changes):
    data = bytearray(data)
    for share, removed, added in changes:
        at = int(share * len(data))
        data[at : at + removed] = added
    return bytes(data)


def compare(records, format, agreed):
    """Each record comes with whether it may be malformed."""
    found = rows(framed(*(record for record, _ in records)), format, skip_errors=True)
    for (record, mutated), row in zip(records, found, strict=True):
        # A mutated record may be refused; or accepted, if its damage is in a part that is not read.
        if mutated and row is None:
            continue
        with contextlib.suppress(*[DecodeError] * mutated):
            assert canonical(row) == canonical(expected(record, format)), (record, format)
            agreed[mutated] += row is not None


def run(rounds, number):
    """Returns how many valid records, and how many mutated ones, gave the same values as protobuf."""
    agreed = [0, 0]

    # Drawing each byte of 60 records would be far slower, so Hypothesis draws a seed for most of them.
    @seed(number)
    @settings(max_examples=rounds, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32).map(Generator), st.lists(odd_records, max_size=4), edits)
    def fuzz(generator, odd, changes):
        valid = [generator.example() for _ in range(20)]
        mutated = [generator.mutated(generator.choice(valid)) for _ in range(40)]
        mutated += [*odd, edited(valid[0], changes)]
        records = [(record, False) for record in valid] + [(record, True) for record in mutated]
        generator.shuffle(records)
        for format in TFRecord(), TFRecord(generator.specs(b""), sequence_features=generator.specs(b"[]")):
            compare(records, format, agreed)
        for record in mutated[-3:]:  # Alone, a record ends its buffer, and no other lends it a name.
            compare([(record, True)], TFRecord(), agreed)
        for pack in bytes, gzip.compress, zlib.compress:
            damaged = edited(pack(framed(*valid)), changes)
            assert {*payloads(damaged, skip_errors=True)} <= {*valid, None, "rest"}
            with contextlib.suppress(DataLossError):
                found = payloads(damaged)
                assert found == valid[: len(found)]

    fuzz()
    return agreed


if __name__ == "__main__":
    print(*run(*map(int, sys.argv[1:])))
