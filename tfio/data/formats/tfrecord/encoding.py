"""Turns Python values into serialized Examples and SequenceExamples."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # From here on, rounding gives infinity.
_NUMPY_NUMBERS = (np.integer, np.float32, np.float64)
_pack_float = struct.Struct("<f").pack


def _feature_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="feature.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    kinds = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (name, kind) in enumerate(kinds.items(), 1):
        values = file.message_type.add(name=f"{name}_values")
        values.field.add(name="value", number=1, label=field.LABEL_REPEATED, type=kind)
        feature.field.add(name=f"{name}_list", number=number, type_name=values.name)
    pool = descriptor_pool.DescriptorPool()  # The default pool is shared with TensorFlow.
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Feature"))


_Feature = _feature_class()


def encode_example(
    features: Mapping[Any, Any], sequences: Mapping[Any, Iterable[Any]] | None = None
) -> bytes:
    """An Example or, given `sequences` with one value for each step, a SequenceExample."""
    entries: list[bytes] = []
    lists: list[bytes] = []
    name = None
    try:
        for name, value in features.items():
            # Single numbers are the commonest values, and protobuf's objects cost several times as much.
            if isinstance(value, _NUMPY_NUMBERS):
                value = value.item()
            if type(value) is int and 0 <= value < 1 << 63:
                number = _varint(value)
                entries += _before_number(name, 3, len(number)), number
            elif type(value) is float and abs(value) < _FLOAT32_LIMIT:
                entries += _before_number(name, 2, 4), _pack_float(value)
            else:
                entries.append(_entry(name, _feature(value)))
        for name, steps in (sequences or {}).items():
            if isinstance(steps, str | bytes):
                raise TypeError("a sequence is a list of steps, not a string")
            lists.append(_entry(name, b"".join(_field(1, _feature(step)) for step in steps)))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"feature {name!r}: {error}") from None
    return _field(1, b"".join(entries)) + (_field(2, b"".join(lists)) if lists else b"")


def encode_value(value: Any) -> bytes:
    """The part of a map entry that holds a Feature."""
    return _field(2, _feature(value))


def _varint(value: int) -> bytes:
    spread = size = 0
    while value > 127:
        spread |= (value & 127 | 128) << 8 * size
        value >>= 7
        size += 1
    return (spread | value << 8 * size).to_bytes(size + 1, "little")


def _field(number: int, content: bytes) -> bytes:
    return b"%c%b%b" % (number << 3 | 2, _varint(len(content)), content)


def _entry(name: object, value: bytes) -> bytes:
    return _field(1, _field(1, _key(name)) + _field(2, value))


@functools.lru_cache(maxsize=1 << 14)
def _before_number(name: object, list_number: int, size_bytes: int) -> bytes:
    return _entry(name, _field(list_number, _field(1, bytes(size_bytes))))[:-size_bytes]


def _key(name: object) -> bytes:
    if isinstance(name, str):
        return name.encode()
    if isinstance(name, bytes):
        return name
    raise TypeError(f"a name is a string, not {type(name).__name__}")


def _feature(value: Any) -> bytes:
    if isinstance(value, str | bytes | bytearray | memoryview):
        return _field(1, _field(1, _string(value)))
    if value is None or (isinstance(value, list | tuple) and not value):
        return b""  # Nothing tells its kind, and a Feature without one counts as missing.
    kind, values = _typed(value)
    feature = _Feature()
    getattr(feature, kind).SetInParent()
    getattr(feature, kind).value.extend(values)
    return bytes(feature.SerializeToString())


def _typed(value: Any) -> tuple[str, list[Any]]:
    """The name of a Feature's list, and the values for it, flattened."""
    if isinstance(value, list | tuple) and set(map(type, value)) == {int}:
        return "int64_list", list(value)
    # Python's own values go by way of objects: NumPy would drop a string's trailing NULs, and make
    # strings of the numbers beside it.
    array = np.array(value, object) if isinstance(value, list | tuple) else np.asarray(value)
    if array.dtype.kind in "OSUT":
        items = array.ravel().tolist()
        if all(isinstance(item, str | bytes | bytearray | memoryview) for item in items):
            return "bytes_list", list(map(_string, items))
        if all(isinstance(item, int | np.integer | np.bool) for item in items):
            return "int64_list", list(map(int, items))
        array = np.array(items)
    if array.dtype.kind in "biu":
        return "int64_list", (array.astype(np.int64) if array.dtype.kind == "b" else array).ravel().tolist()
    if not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"an Example holds only integers, only floats or only strings, not {value!r:.80}")
    array = array.astype(np.float64).ravel()
    if (beyond := array[np.isfinite(array) & (abs(array) >= _FLOAT32_LIMIT)]).size:
        raise ValueError(f"{beyond[0]} is too large for float32")
    return "float_list", array.tolist()


def _string(value: str | bytes | bytearray | memoryview) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
