"""The arrays within a sample or batch, as torch tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tfio.data.features import Ragged

_SHARED_BYTES = 128 << 10  # From this size, shared memory is a quicker way to another process than a pipe.


def to_tensors(value: Any) -> Any:
    """Shares the arrays' memory. What torch has no type for, such as bytes and times, stays as it is."""
    return _walk(value, _tensor)


def pinned(value: Any) -> Any:
    return _walk(value, lambda leaf, _: leaf.pin_memory() if isinstance(leaf, torch.Tensor) else leaf)


def for_sending(value: Any) -> tuple[Any, int]:
    """The value with only its large arrays as tensors, and about how many bytes it holds."""
    size_bytes = 0

    def prepare(leaf: Any, name: object) -> Any:
        nonlocal size_bytes
        if isinstance(leaf, bytes | str):
            size_bytes += len(leaf)
        elif isinstance(leaf, list):
            size_bytes += sum(len(item) if isinstance(item, bytes | str) else 64 for item in leaf)
        else:
            # Of other objects, such as decoded images, it is safest to think that they are large.
            size = getattr(leaf, "nbytes", 8 if isinstance(leaf, int | float | None) else _SHARED_BYTES)
            size_bytes += size
            return _tensor(leaf, name) if size >= _SHARED_BYTES else leaf
        return leaf

    return _walk(value, prepare), size_bytes


def _walk(value: Any, change: Callable[[Any, object], Any], name: object = "the sample") -> Any:
    if type(value) is np.ndarray:
        return change(value, name)
    if isinstance(value, dict):
        return {key: _walk(item, change, key) for key, item in value.items()}
    if isinstance(value, Ragged):
        return Ragged(_walk(value.values, change, name), change(value.offsets, name))
    if isinstance(value, tuple):
        items = [_walk(item, change, name) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray | torch.Tensor):
        return [_walk(item, change, name) for item in value]
    return change(value, name)


def _tensor(leaf: Any, name: object) -> Any:
    if type(leaf) is not np.ndarray:
        if isinstance(leaf, np.ma.MaskedArray):
            raise ValueError(
                f"{name!r} has missing values, which a tensor cannot hold; fill them in with map"
            )
        if not isinstance(leaf, np.ndarray | np.number | np.bool_):
            return leaf
        leaf = np.asarray(leaf)
    if leaf.dtype.kind not in "biufc":
        return leaf
    flags = leaf.flags
    usable = flags.writeable and flags.c_contiguous and leaf.dtype.isnative
    return torch.from_numpy(leaf if usable else np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
