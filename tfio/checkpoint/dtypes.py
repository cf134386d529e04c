"""Element types: what each format calls them, and moving arrays between NumPy and torch without a copy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tfio.errors import require

Array = NDArray[Any]
DType = np.dtype[Any]

STRING: DType = np.dtype(object)
"""String tensors are object arrays of `bytes`."""


class _Names(NamedTuple):
    numpy: str
    safetensors: str | None
    tensorflow: int | None
    in_torch: bool = True


_TYPES = [
    _Names("bool", "BOOL", 10),
    _Names("uint8", "U8", 4),
    _Names("uint16", "U16", 17),
    _Names("uint32", "U32", 22),
    _Names("uint64", "U64", 23),
    _Names("int8", "I8", 6),
    _Names("int16", "I16", 5),
    _Names("int32", "I32", 3),
    _Names("int64", "I64", 9),
    _Names("float16", "F16", 19),
    _Names("bfloat16", "BF16", 14),
    _Names("float32", "F32", 1),
    _Names("float64", "F64", 2),
    _Names("complex64", "C64", 8),
    _Names("complex128", None, 18),
    _Names("float8_e5m2", "F8_E5M2", 24),
    _Names("float8_e4m3fn", "F8_E4M3", 25),
    _Names("float8_e4m3fnuz", "F8_E4M3FNUZ", 26),
    _Names("float8_e5m2fnuz", "F8_E5M2FNUZ", 28),
    _Names("float8_e8m0fnu", "F8_E8M0", None),
    _Names("float8_e4m3b11fnuz", None, 27, in_torch=False),
    _Names("int4", None, 29, in_torch=False),
    _Names("uint4", None, 30, in_torch=False),
    _Names("int2", None, 31, in_torch=False),
    _Names("uint2", None, 32, in_torch=False),
    _Names("float4_e2m1fn", None, 33, in_torch=False),
]

_ADDED = {t.numpy for t in _TYPES if not hasattr(np, t.numpy)}

STORED: dict[str, DType] = {
    t.numpy: np.dtype([(t.numpy, "u2" if t.numpy == "bfloat16" else "u1")] if t.numpy in _ADDED else t.numpy)
    for t in _TYPES
}
"""By name. Importing ml_dtypes takes longer than listing a checkpoint does, so tables hold stand-ins for its
types: records of the same width. `resolve` gives the type itself, and everything else here takes either."""

_NAMES = {dtype: name for name, dtype in STORED.items()} | {STRING: "string"}
_V = TypeVar("_V")


def _known_name(dtype: DType) -> str | None:
    name = _NAMES.get(dtype)
    if name is None and dtype.type.__name__ in _ADDED and dtype.isnative:
        return dtype.type.__name__
    return name


def resolve(dtype: DType) -> DType:
    return _added_type(_NAMES[dtype]) if dtype.names and dtype in _NAMES else dtype


@functools.cache
def _added_type(name: str) -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


class _ByName(Mapping[str, DType]):
    def __getitem__(self, name: str) -> DType:
        return resolve(STORED[name])

    def __iter__(self) -> Iterator[str]:
        return iter(STORED)

    def __len__(self) -> int:
        return len(STORED)


class _ByDType(Generic[_V]):
    def __init__(self, by_name: dict[str, _V]) -> None:
        self._by_name = by_name

    def __contains__(self, dtype: DType) -> bool:
        return _known_name(dtype) in self._by_name

    def __getitem__(self, dtype: DType) -> _V:
        return self._by_name[name_of(dtype)]


BY_NAME = _ByName()
TO_SAFETENSORS = _ByDType({t.numpy: t.safetensors for t in _TYPES if t.safetensors})
FROM_SAFETENSORS = {t.safetensors: STORED[t.numpy] for t in _TYPES if t.safetensors}
TO_TENSORFLOW = _ByDType({t.numpy: t.tensorflow for t in _TYPES if t.tensorflow} | {"string": 7})
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
FROM_TENSORFLOW = {
    **{t.tensorflow: STORED[t.numpy] for t in _TYPES if t.tensorflow},
    **{code: STORED[name] for code, name in _QUANTIZED.items()},
    7: STRING,
}
IN_TORCH = _ByDType({t.numpy: t.numpy for t in _TYPES if t.in_torch})
"""torch's names are NumPy's."""


def name_of(dtype: DType) -> str:
    return _known_name(dtype) or str(dtype)


def is_float(dtype: DType) -> bool:
    return "float" in (_known_name(dtype) or "")


def is_number(dtype: DType) -> bool:
    return _known_name(dtype) in STORED


def is_added(dtype: DType) -> bool:
    """Whether the type comes from ml_dtypes, so that NumPy's own formats and bridges do not know it."""
    return _known_name(dtype) in _ADDED


def bytes_of(array: Array) -> Array:
    """The elements in C order as flat uint8: a view if the array is contiguous, else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def is_torch_tensor(value: object) -> bool:
    """Never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_torch(array: Array) -> Any:
    """A tensor that shares the array's memory."""
    torch = sys.modules.get("torch") or require("torch", "loading torch tensors")
    if array.dtype not in IN_TORCH:
        raise TypeError(f"torch has no dtype like {name_of(array.dtype)}")
    if is_added(array.dtype):
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, IN_TORCH[array.dtype]))
    return torch.from_numpy(array)


def dtype_of_torch(tensor: Any) -> DType:
    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or dtype not in IN_TORCH:
        raise TypeError(f"tensors of {tensor.dtype} have no NumPy equivalent")
    return dtype


def from_torch(tensor: Any) -> Array:
    """An array that shares the tensor's memory if that is on the CPU; otherwise a copy."""
    dtype = dtype_of_torch(tensor)
    if is_added(dtype):
        tensor = tensor.detach().view(getattr(sys.modules["torch"], f"uint{8 * dtype.itemsize}"))
    array: Array = tensor.numpy(force=True)
    return array.view(dtype)
