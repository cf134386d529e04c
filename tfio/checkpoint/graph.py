"""The graph in a SavedModel or a `.meta` file: operations, functions and signatures, without TensorFlow."""

from __future__ import annotations

import errno
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from tfio.checkpoint.dtypes import FROM_TENSORFLOW, name_of
from tfio.checkpoint.finding import SAVED_MODEL_NAMES, find, step_at
from tfio.checkpoint.formats.diagnosis import CUT_SHORT, HEAD_BYTES, damaged, impostor
from tfio.checkpoint.formats.shards import split_query
from tfio.checkpoint.protos import declare
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, join, normalize

MAX_GRAPH_BYTES = (2 << 30) - 1  # Protobuf's own limit.
_HANDLES = {20: "resource", 21: "variant"}
_REFERENCE = 100  # Added to a dtype's number for TensorFlow 1's reference variables.
_VALUES = {"s": (2, "bytes"), "i": (3, "int64"), "f": (4, "float"), "b": (5, "bool"), "type": (6, "int32")}
_VALUES |= {"shape": (7, "Shape"), "tensor": (8, "Tensor")}

_MESSAGES = declare(
    {
        "SavedModel": {"schema_version": (1, "int64"), "meta_graphs": (2, "repeated MetaGraph")},
        "MetaGraph": {
            "info": (1, "Info"),
            "graph": (2, "Graph"),
            "signatures": (5, "repeated NamedSignature"),
        },
        "Info": {"tags": (4, "repeated string"), "version": (5, "string")},
        "Graph": {"nodes": (1, "repeated Node"), "library": (2, "Library")},
        "Library": {"functions": (1, "repeated Function")},
        "Function": {"head": (1, "Head"), "nodes": (3, "repeated Node")},
        "Head": {"name": (1, "string"), "inputs": (2, "repeated Arg"), "outputs": (3, "repeated Arg")},
        "Arg": {"name": (1, "string"), "type": (3, "int32"), "type_attr": (4, "string")},
        "Node": {
            "name": (1, "string"),
            "op": (2, "string"),
            "inputs": (3, "repeated string"),
            "device": (4, "string"),
            "attrs": (5, "repeated NamedAttr"),
        },
        "NamedAttr": {"key": (1, "string"), "value": (2, "Attr")},
        "Attr": {
            **{name: (number, f"optional {kind}") for name, (number, kind) in _VALUES.items()},
            "list": (1, "List"),
            "placeholder": (9, "optional string"),
            "func": (10, "Func"),
        },
        "List": {
            **{name: (number, f"repeated {kind}") for name, (number, kind) in _VALUES.items()},
            "func": (9, "repeated Func"),
        },
        "Func": {"name": (1, "string")},
        "Tensor": {"dtype": (1, "int32"), "shape": (2, "Shape")},
        "Shape": {"dims": (2, "repeated Dim"), "unknown_rank": (3, "bool")},
        "Dim": {"size": (1, "int64")},
        "NamedSignature": {"key": (1, "string"), "value": (2, "Signature")},
        "Signature": {
            "inputs": (1, "repeated NamedPort"),
            "outputs": (2, "repeated NamedPort"),
            "method": (3, "string"),
        },
        "NamedPort": {"key": (1, "string"), "value": (2, "Port")},
        "Port": {"name": (1, "string"), "dtype": (2, "int32"), "shape": (3, "Shape")},
    }
)


class Operation(NamedTuple):
    name: str
    op: str
    function: str | None
    """The function whose body it is in; None in the main graph."""
    inputs: list[str]
    device: str


class Function(NamedTuple):
    name: str
    inputs: dict[str, str]
    """Each argument's dtype."""
    outputs: dict[str, str]
    operations: int


class Port(NamedTuple):
    """An input or output of a signature."""

    tensor: str
    dtype: str
    shape: list[int | None] | None
    """None stands for what is unknown."""


class Signature(NamedTuple):
    name: str
    method: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Graph:
    """One meta graph. A SavedModel has one for each set of tags."""

    def __init__(self, message: Any) -> None:
        self._message = message
        self.tags: list[str] = list(message.info.tags)
        self.tensorflow_version: str = message.info.version

    def operations(self) -> list[Operation]:
        """Those of the main graph, then those of each function."""
        return [_operation(node, function) for node, function in self._nodes()]

    def find(self, name: str) -> list[tuple[Operation, dict[str, Any]]]:
        """Each operation of this name, with its attributes. The name of a tensor, `op:0`, does too."""
        name = name.removeprefix("^").partition(":")[0]
        return [
            (
                _operation(node, function),
                dict(sorted({a.key: _attribute(a.value) for a in node.attrs}.items())),
            )
            for node, function in self._nodes()
            if node.name == name
        ]

    def functions(self) -> list[Function]:
        found = [
            Function(f.head.name, _arguments(f.head.inputs), _arguments(f.head.outputs), len(f.nodes))
            for f in self._message.graph.library.functions
        ]
        return sorted(found, key=lambda function: function.name)

    def signatures(self) -> list[Signature]:
        found = [
            Signature(each.key, each.value.method, _ports(each.value.inputs), _ports(each.value.outputs))
            for each in self._message.signatures
        ]
        return sorted(found, key=lambda signature: signature.name)

    def _nodes(self) -> Iterator[tuple[Any, str | None]]:
        graph = self._message.graph
        yield from ((node, None) for node in graph.nodes)
        yield from ((node, f.head.name) for f in graph.library.functions for node in f.nodes)


def read_graphs(storage: Storage, url: UrlLike) -> list[Graph]:
    """Takes a SavedModel, a checkpoint's prefix or `.meta` file, or a run or step that holds one of them."""
    file = _find(storage, normalize(url)[1])
    if file.name.endswith(".pbtxt"):
        raise ValueError(f"{file.label} is in protobuf's text form; tfio reads only the binary one")
    if file.size > MAX_GRAPH_BYTES:
        raise damaged(file, f"it has {file.size} bytes, and no graph has over {MAX_GRAPH_BYTES}")
    data = storage.read_bytes(file)
    cause = "it holds no graph"
    try:
        if file.name.endswith(".meta"):
            messages = [_MESSAGES["MetaGraph"].FromString(data)]
        else:
            model = _MESSAGES["SavedModel"].FromString(data)
            messages = list(model.meta_graphs) if model.schema_version else []
        if messages and all(message.HasField("graph") for message in messages):
            return [Graph(message) for message in messages]
    except DecodeError:
        cause = f"it is something else, or {CUT_SHORT}"
    raise damaged(file, f"not a SavedModel or meta graph: {impostor(data[:HEAD_BYTES]) or cause}")


def _find(storage: Storage, url: str) -> Entry:
    for candidate in _candidates(storage, url):
        if storage.exists(candidate) and not (file := storage.stat(candidate)).is_dir:
            return file
    problem = "No saved_model.pb or .meta file; TensorFlow 2 keeps graphs in SavedModels only"
    raise FileNotFoundError(errno.ENOENT, problem, redact(url))


def _candidates(storage: Storage, url: str) -> Iterator[str]:
    step = step_at(storage, url)
    path, query = split_query(step.url if step else url)
    yield f"{path.removesuffix('.index')}.meta{query}"
    if step is None and not path.endswith(("/checkpoint", ".index")):
        yield url
    yield from (join(path, name) + query for name in SAVED_MODEL_NAMES)
    with suppress(FileNotFoundError):
        path, query = split_query(find(storage, path + query, step)[0].url)
        yield f"{path.removesuffix('.index')}.meta{query}"


def _operation(node: Any, function: str | None) -> Operation:
    return Operation(node.name, node.op, function, list(node.inputs), node.device)


def _dtype(number: int) -> str:
    if _REFERENCE < number < 2 * _REFERENCE:
        return f"{_dtype(number - _REFERENCE)}_ref"
    if number in FROM_TENSORFLOW:
        return name_of(FROM_TENSORFLOW[number])
    return _HANDLES.get(number, f"dtype {number}" if number else "none")


def _shape(shape: Any) -> list[int | None] | None:
    return None if shape.unknown_rank else [dim.size if dim.size >= 0 else None for dim in shape.dims]


def _arguments(arguments: Any) -> dict[str, str]:
    return {argument.name: argument.type_attr or _dtype(argument.type) for argument in arguments}


def _ports(ports: Any) -> dict[str, Port]:
    named = sorted(((port.key, port.value) for port in ports), key=lambda pair: pair[0])
    return {key: Port(port.name, _dtype(port.dtype), _shape(port.shape)) for key, port in named}


def _attribute(attribute: Any) -> Any:
    """As a plain value. Of a constant, that is its dtype and shape."""
    for field, value in attribute.ListFields():
        if field.name == "list":
            return [_plain(kind.name, item) for kind, items in value.ListFields() for item in items]
        return _plain(field.name, value)
    return None


def _plain(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="backslashreplace")
        case "f":
            return value if math.isfinite(value) else str(value)
        case "type":
            return _dtype(value)
        case "shape":
            return _shape(value)
        case "tensor":
            return {"dtype": _dtype(value.dtype), "shape": _shape(value.shape)}
        case "func":
            return value.name
    return value
