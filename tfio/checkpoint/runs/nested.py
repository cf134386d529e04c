"""Splits nested state into a JSON tree and named arrays, and puts it together again. Nothing is pickled."""

from __future__ import annotations

import base64
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from tfio.checkpoint import dtypes
from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.dtypes import Array, DType
from tfio.checkpoint.table import MAX_DEPTH, TensorInfo
from tfio.errors import require

_INLINE_BYTES = 1024  # Longer byte strings are stored as tensors.
_BYTE = np.dtype(np.uint8)
_AS_IN_JSON = {type(None), bool, str}
_MAPPINGS: dict[str, type[Any]] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, type[Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}

Framework = Literal["numpy", "torch"]
Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""


class Flattened:
    """The tree is a copy of the state; the arrays are the caller's own until `snapshot`."""

    def __init__(self, state: Any) -> None:
        self.tensors: list[TensorInfo] = []
        self._values: dict[str, Any] = {}
        self._uses = Counter(["__metadata__"])  # safetensors reserves this name.
        with collector_paused(True):  # Its size is not known yet.
            self.tree = self._encode(state, ())

    def array(self, tensor: TensorInfo) -> Array:
        """A tensor as it is stored. One on an accelerator is copied to the host at each call."""
        value = self._values[tensor.name]
        array: Array = value if isinstance(value, np.ndarray) else dtypes.from_torch(value)
        return array if array.dtype == tensor.dtype else dtypes.bytes_of(array).reshape(tensor.shape)

    def snapshot(self) -> None:
        """After this, the caller may change its state."""
        for tensor in self.tensors:
            value, array = self._values[tensor.name], self.array(tensor)
            copied = not isinstance(value, np.ndarray) and value.device.type != "cpu"
            self._values[tensor.name] = array if copied else array.copy()

    def _encode(self, value: Any, place: Place) -> Any:
        kind = type(value)
        if kind in _AS_IN_JSON:
            return value
        if kind is int:
            return value if value.bit_length() <= 64 else {"type": "int", "text": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"type": "float", "text": str(value)}
        if len(place) > MAX_DEPTH:
            raise ValueError(
                f"{_spell(place[:4])}... is nested over {MAX_DEPTH} levels deep, or contains itself"
            )
        if dtypes.is_torch_tensor(value):
            return self._torch_tensor(value, place)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, place)
        if isinstance(value, Mapping):
            return self._mapping(value, place)
        if (torch := sys.modules.get("torch")) and kind in (torch.Size, torch.dtype, torch.device):
            plain = list(value) if kind is torch.Size else str(value).removeprefix("torch.")
            return {"type": f"torch.{kind.__name__}", "value": plain}
        if isinstance(value, list):
            return self._items(value, place)
        for name, base in _COLLECTIONS.items():
            if isinstance(value, base):
                limit = {"maxlen": value.maxlen} if base is deque else {}
                return {"type": name, "items": self._items(value, place), **limit}
        return self._leaf(value, place)

    def _items(self, values: Any, place: Place) -> list[Any]:
        return [self._encode(value, (*place, index)) for index, value in enumerate(values)]

    def _mapping(self, mapping: Mapping[Any, Any], place: Place) -> dict[str, Any]:
        name = next((name for name, base in _MAPPINGS.items() if isinstance(mapping, base)), "dict")
        items = [[self._encode(k, (*place, k)), self._encode(v, (*place, k))] for k, v in mapping.items()]
        node = {"type": name, "items": items}
        # torch hangs its modules' versions on a state dict, and `load_state_dict` acts on them.
        if name == "OrderedDict" and (versions := getattr(mapping, "_metadata", None)) is not None:
            node["metadata"] = self._encode(versions, (*place, "_metadata"))
        return node

    def _leaf(self, value: Any, place: Place) -> Any:
        if isinstance(value, bytes | bytearray):
            name = "bytes" if isinstance(value, bytes) else "bytearray"
            if len(value) <= _INLINE_BYTES:
                return {"type": name, "text": base64.b64encode(value).decode()}
            return self._add(name, np.frombuffer(value, _BYTE), _BYTE, place)
        if isinstance(value, complex | Path):
            return {"type": "path" if isinstance(value, Path) else "complex", "text": str(value)}
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return self._encode(int(value) if isinstance(value, int) else float(value), place)
        if hasattr(value, "__array__") and hasattr(value, "dtype") and not hasattr(value, "index"):
            return self._numpy(np.asarray(value), place)  # JAX and TensorFlow, but not pandas.
        remedy = "its state_dict()" if hasattr(value, "state_dict") else "plain values and arrays"
        raise _unsupported(place, f"a {type(value).__qualname__}", f"save {remedy} instead")

    def _numpy(self, value: Any, place: Place) -> dict[str, Any]:
        if hasattr(value, "mask"):
            raise _unsupported(place, "a masked array", "save its data and its mask instead")
        array = np.asarray(value)
        if array.dtype == object:
            return {"type": "objects", "shape": list(array.shape), "items": self._items(array.flat, place)}
        if not array.dtype.itemsize or array.dtype.hasobject:
            raise _unsupported(place, f"an array of {array.dtype}", "convert it to a list")
        return self._add("scalar" if isinstance(value, np.generic) else "numpy", array, array.dtype, place)

    def _torch_tensor(self, tensor: Any, place: Place) -> dict[str, Any]:
        torch = sys.modules["torch"]
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            remedy = "write sharded state with torch.distributed.checkpoint, inside saving()"
            raise _unsupported(place, f"a {type(tensor).__qualname__}", remedy)
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise _unsupported(place, "a sparse, quantized, nested or meta tensor", "save dense tensors")
        try:
            dtype = dtypes.dtype_of_torch(tensor)
        except TypeError:
            raise _unsupported(place, f"a tensor of {tensor.dtype}", "view it as integers") from None
        node = self._add("torch", tensor, dtype, place)
        if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):  # That test is slow.
            node["parameter"] = True
        if tensor.requires_grad:
            node["requires_grad"] = True
        return node

    def _add(self, kind: str, value: Any, dtype: DType, place: Place) -> dict[str, Any]:
        name = wanted = "/".join(map(str, place)).encode(errors="backslashreplace").decode() or "state"
        while self._uses[name]:  # The keys 1 and "1" are spelt alike, and so are "a/b" and "a", "b".
            self._uses[wanted] += 1
            name = f"{wanted}~{self._uses[wanted]}"
        self._uses[name] = 1
        self._values[name] = value
        node: dict[str, Any] = {"type": kind, "tensor": name}
        if dtype in dtypes.TO_SAFETENSORS:
            self.tensors.append(TensorInfo(name, dtype, tuple(value.shape)))
        else:
            self.tensors.append(TensorInfo(name, _BYTE, (*value.shape, dtype.itemsize)))
            described = dtypes.name_of(dtype) if dtypes.is_number(dtype) else dtype_to_descr(dtype)
            if not _same(_dtype_from(described), dtype):
                raise _unsupported(place, f"an array of {dtype}", "view it as integers")
            node["dtype"] = self._encode(described, place)
        return node


def _same(first: DType, second: DType) -> bool:
    return first == second and (first.names is not None or first.type is second.type)


def _dtype_from(described: Any) -> DType:
    named = isinstance(described, str) and described in dtypes.BY_NAME
    return dtypes.BY_NAME[described] if named else descr_to_dtype(described)


def _spell(place: Place) -> str:
    return "state" + "".join(f"[{key!r:.80}]" for key in place)


def _unsupported(place: Place, what: str, remedy: str) -> TypeError:
    return TypeError(f"{_spell(place)} is {what}, which a checkpoint cannot hold; {remedy}")


def tensor_names(node: Any) -> Iterator[str]:
    """The tensors that a tree, or a part of one, refers to."""
    pending = [node]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            pending += (node.get("items"), node.get("metadata"))
            if "tensor" in node:
                yield node["tensor"]


def branches(tree: Any) -> dict[Any, Any]:
    """The part of the tree under each string or integer key of its top level."""
    if type(tree) is not dict or tree["type"] not in _MAPPINGS:
        return {}
    return {key: node for key, node in tree["items"] if isinstance(key, str | int)}


def plain_values(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is not stored as a tensor, named as tensors are. A list of plain values is one value."""
    items = node if type(node) is list else node.get("items") if type(node) is dict else None
    if type(node) is dict and node["type"] in _MAPPINGS:
        children = [(_key_text(key), child) for key, child in node["items"]]
    elif items and any(
        type(i) is list or (type(i) is dict and {"items", "tensor"} & i.keys()) for i in items
    ):
        children = [(str(index), child) for index, child in enumerate(items)]
    else:
        if type(node) is not dict or "tensor" not in node:
            yield path or "state", rebuild(node if items is None else items, {}, "numpy")
        return
    for key, child in children:
        yield from plain_values(child, f"{path}/{key}" if path else key)


def _key_text(key: Any) -> str:
    """A key such as a NumPy integer is stored as a tensor, and the last part of its name spells it."""
    name = next(tensor_names(key), None)
    return str(rebuild(key, {}, "numpy")) if name is None else name.rpartition("/")[2]


def rebuild(tree: Any, arrays: Mapping[str, Array], framework: Framework | None = None) -> Any:
    """The state that `tree` describes. It takes over the arrays."""

    def build(node: Any) -> Any:
        if type(node) is list:
            return [build(item) for item in node]
        if type(node) is not dict:
            return node
        kind = node["type"]
        if "tensor" in node:
            array = arrays[node["tensor"]]
            if "dtype" in node:
                array = array.reshape(-1).view(_dtype_from(build(node["dtype"]))).reshape(array.shape[:-1])
            return _from_array(node, array, framework)
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]({build(key): build(value) for key, value in node["items"]})
            if "metadata" in node:
                mapping._metadata = build(node["metadata"])
            return mapping
        if kind in _COLLECTIONS:
            items = build(node["items"])
            return deque(items, node["maxlen"]) if kind == "deque" else _COLLECTIONS[kind](items)
        if kind == "objects":
            return np.fromiter(build(node["items"]), object).reshape(node["shape"])
        if kind.startswith("torch."):
            return _torch_value(kind, node["value"], framework)
        return _FROM_TEXT[kind](node["text"])

    return build(tree)


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "path": Path,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
}


def _torch() -> Any:
    return sys.modules.get("torch") or require("torch", "restoring torch state without framework='numpy'")


def _from_array(node: dict[str, Any], array: Array, framework: Framework | None) -> Any:
    kind = node["type"]
    if kind == "scalar":
        return array[()]
    if kind in ("bytes", "bytearray"):
        return bytes(array.data) if kind == "bytes" else bytearray(array.data)
    if (framework or kind) == "numpy" or array.dtype not in dtypes.IN_TORCH:
        return array
    torch, requires_grad = _torch(), bool(node.get("requires_grad"))
    tensor = dtypes.to_torch(array)
    if node.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _torch_value(kind: str, value: Any, framework: Framework | None) -> Any:
    if framework == "numpy":
        return tuple(value) if kind == "torch.Size" else value
    torch = _torch()
    if kind == "torch.dtype":
        return {name: found for name, found in vars(torch).items() if type(found) is torch.dtype}[value]
    return {"torch.Size": torch.Size, "torch.device": torch.device}[kind](value)
