"""Element types: what each format calls them, and moving arrays between NumPy and torch without a copy."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import ml_dtypes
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

BY_NAME: dict[str, DType] = {t.numpy: np.dtype(getattr(ml_dtypes, t.numpy, t.numpy)) for t in _TYPES}
TO_SAFETENSORS = {BY_NAME[t.numpy]: t.safetensors for t in _TYPES if t.safetensors}
FROM_SAFETENSORS = {code: dtype for dtype, code in TO_SAFETENSORS.items()}
TO_TENSORFLOW = {BY_NAME[t.numpy]: t.tensorflow for t in _TYPES if t.tensorflow} | {STRING: 7}
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
FROM_TENSORFLOW = {code: dtype for dtype, code in TO_TENSORFLOW.items()} | {
    code: BY_NAME[name] for code, name in _QUANTIZED.items()
}
IN_TORCH = {BY_NAME[t.numpy]: t.numpy for t in _TYPES if t.in_torch}
"""torch's names are NumPy's."""

_ADDED_TO_NUMPY = {BY_NAME[t.numpy] for t in _TYPES if hasattr(ml_dtypes, t.numpy)}
_FLOATS = {dtype for name, dtype in BY_NAME.items() if "float" in name}
_NAMES = {dtype: name for name, dtype in BY_NAME.items()} | {STRING: "string"}


def name_of(dtype: DType) -> str:
    return _NAMES.get(dtype) or str(dtype)


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_number(dtype: DType) -> bool:
    return dtype in _NAMES and dtype != STRING


def is_added(dtype: DType) -> bool:
    """Whether the type comes from ml_dtypes, so that NumPy's own formats and bridges do not know it."""
    return dtype in _ADDED_TO_NUMPY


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
    if array.dtype in _ADDED_TO_NUMPY:
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, IN_TORCH[array.dtype]))
    return torch.from_numpy(array)


def dtype_of_torch(tensor: Any) -> DType:
    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype not in IN_TORCH or dtype is None:
        raise TypeError(f"tensors of {tensor.dtype} have no NumPy equivalent")
    return dtype


def from_torch(tensor: Any) -> Array:
    """An array that shares the tensor's memory if that is on the CPU; otherwise a copy."""
    dtype = dtype_of_torch(tensor)
    if dtype in _ADDED_TO_NUMPY:
        tensor = tensor.detach().view(getattr(sys.modules["torch"], f"uint{8 * dtype.itemsize}"))
    array: Array = tensor.numpy(force=True)
    return array.view(dtype)
