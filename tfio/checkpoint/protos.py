"""Protobuf messages declared in Python. Each set has a pool of its own: TensorFlow has the default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def declare(messages: Mapping[str, Mapping[str, tuple[int, str]]]) -> dict[str, Any]:
    """Makes a proto3 class for each message, given as `{field: (number, type)}`.

    A type is a scalar such as "int64" or the name of another message, after "repeated " or "optional "
    (which lets `HasField` work) if need be. Declare a map as repeated entries, and an enum as "int32".
    """
    file = descriptor_pb2.FileDescriptorProto(name="tfio.proto", package="tfio", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            label, _, kind = declared.rpartition(" ")
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if label == "repeated" else _Field.LABEL_OPTIONAL
            if label == "optional":
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field_name}")
            if kind in messages:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".tfio.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tfio.{name}")) for name in messages
    }
