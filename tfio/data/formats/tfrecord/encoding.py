"""Turns Python values into serialized Examples and SequenceExamples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
# Each message's fields, numbered from 1; a star marks a repeated one. Maps are spelt as the lists of entries
# that they are on the wire, which keeps their order. An Example is a SequenceExample without lists.
_MESSAGES: dict[str, dict[str, Any]] = {
    "BytesList": {"*value": _Field.TYPE_BYTES},
    "FloatList": {"*value": _Field.TYPE_FLOAT},
    "Int64List": {"*value": _Field.TYPE_INT64},
    "Feature": {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"},
    "Entry": {"key": _Field.TYPE_BYTES, "value": "Feature"},
    "Features": {"*entry": "Entry"},
    "FeatureList": {"*step": "Feature"},
    "ListEntry": {"key": _Field.TYPE_BYTES, "value": "FeatureList"},
    "FeatureLists": {"*entry": "ListEntry"},
    "Example": {"features": "Features", "lists": "FeatureLists"},
}


def _classes() -> tuple[Any, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (spelling, kind) in enumerate(fields.items(), 1):
            label = _Field.LABEL_REPEATED if spelling.startswith("*") else _Field.LABEL_OPTIONAL
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=spelling.lstrip("*"), number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()  # The default pool is shared with TensorFlow.
    pool.Add(file)
    example, entry = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in ("Example", "Entry")
    )
    return example, entry


_Example, _Entry = _classes()
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # From here on, rounding gives infinity.


def encode_example(
    features: Mapping[Any, Any], sequences: Mapping[Any, Iterable[Any]] | None = None
) -> bytes:
    """An Example or, given `sequences` with one value for each step, a SequenceExample."""
    example = _Example()
    add = example.features.entry.add
    name = None
    try:
        for name, value in features.items():
            _fill(add(key=_key(name)).value, value)
        for name, values in (sequences or {}).items():
            if isinstance(values, str | bytes):
                raise TypeError("a sequence is a list of steps, not a string")
            steps = example.lists.entry.add(key=_key(name)).value
            steps.SetInParent()
            for value in values:
                _fill(steps.step.add(), value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"feature {name!r}: {error}") from None
    return example.SerializeToString()  # type: ignore[no-any-return]


def encode_value(value: Any) -> bytes:
    """The part of a map entry that holds a Feature."""
    entry = _Entry()
    _fill(entry.value, value)
    return entry.SerializeToString()  # type: ignore[no-any-return]


def _key(name: object) -> bytes:
    if isinstance(name, str):
        return name.encode()
    if isinstance(name, bytes):
        return name
    raise TypeError(f"a name is a string, not {type(name).__name__}")


def _fill(feature: Any, value: Any) -> None:
    if type(value) is int:
        feature.int64_list.value.append(value)
    elif type(value) is float and abs(value) < _FLOAT32_LIMIT:
        feature.float_list.value.append(value)
    elif isinstance(value, str | bytes | bytearray | memoryview):
        feature.bytes_list.value.append(_string(value))
    elif value is None or (isinstance(value, list | tuple) and not value):
        feature.SetInParent()  # Nothing tells its kind, and a Feature without one counts as missing.
    else:
        kind, values = _typed(value)
        getattr(feature, kind).SetInParent()
        getattr(feature, kind).value.extend(values)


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
