"""Makes a batch of samples that `map` has changed. A value's type decides, never the batch's luck."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tfio.data.columns import running_total
from tfio.data.features import Ragged

Collate = Callable[[list[Any]], Any]


def collate(samples: Sequence[Any], ragged: Collection[str] = (), name: str = "the sample") -> Any:
    """Numbers and arrays are stacked, lists become a `Ragged`, and all else stays a list.

    Dicts and tuples are batched field by field. The arrays under the keys in `ragged` may differ in length.
    """
    present = [sample for sample in samples if sample is not None]
    if not present:
        return list(samples)
    first = present[0]
    if isinstance(first, list | Ragged):
        return _ragged(samples, name)
    if isinstance(first, Mapping) and len(present) == len(samples):
        keys = dict.fromkeys(chain.from_iterable(samples))
        fields = ((key, [sample.get(key) for sample in samples]) for key in keys)
        return {
            key: _ragged(values, repr(key)) if key in ragged else collate(values, name=repr(key))
            for key, values in fields
        }
    if isinstance(first, tuple) and len(present) == len(samples):
        items = [collate(values, name=f"item {at}") for at, values in enumerate(zip(*samples, strict=True))]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    if isinstance(first, np.number | np.bool_ | np.datetime64 | np.timedelta64 | int | float):
        return _numbers(samples, present)
    torch = sys.modules.get("torch")
    if isinstance(first, np.ndarray) or (torch and isinstance(first, torch.Tensor)):
        shapes = {None if sample is None else tuple(sample.shape) for sample in samples}
        if len(shapes) > 1:
            one, other, *_ = sorted(map(str, shapes))
            raise ValueError(
                f"{name} has the shape {one} in one sample of a batch and {other} in another; pad it in map, "
                "return it as a list to get a Ragged, or pass collate= to map"
            )
        return (
            np.stack(samples) if isinstance(first, np.ndarray) else sys.modules["torch"].stack(list(samples))
        )
    return list(samples)


def _numbers(samples: Sequence[Any], present: list[Any]) -> Any:
    values = np.array(present)
    if values.dtype.kind in "OSU":
        return list(samples)
    if len(present) == len(samples):
        return values
    missing = np.array([sample is None for sample in samples])
    filled = np.zeros(len(samples), values.dtype)
    filled[~missing] = values
    return (
        np.where(missing, np.nan, filled) if values.dtype.kind == "f" else np.ma.MaskedArray(filled, missing)
    )


def _ragged(samples: Sequence[Any], name: str) -> Ragged:
    rows = [() if sample is None else sample for sample in samples]
    offsets = running_total([len(row) for row in rows])
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    if arrays and sum(map(len, arrays)) == offsets[-1]:
        return Ragged(np.concatenate(arrays), offsets)
    values = list(chain.from_iterable(rows))
    if any(isinstance(row, Ragged) for row in rows):
        return Ragged(_ragged(values, name), offsets)
    return Ragged(collate(values, name=name), offsets)
