"""Statistics of tensors, and differences between two checkpoints, a few megabytes at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfio.checkpoint import dtypes
from tfio.checkpoint.dtypes import Array
from tfio.checkpoint.reader import Checkpoint
from tfio.checkpoint.table import TensorInfo

_STEP = 1 << 17  # Elements. Temporaries of this size stay in the processor's cache.


class Stats(NamedTuple):
    """The range and mean are of the finite elements; for complex numbers, of their magnitudes."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nans: int = 0
    infs: int = 0


def statistics(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, Stats]:
    """For those of the named tensors that hold numbers."""
    chosen = [info.name for info in checkpoint.infos() if info.name in names and dtypes.is_number(info.dtype)]
    with np.errstate(all="ignore"):
        return dict(zip(chosen, map(_stats, checkpoint.chunks(chosen)), strict=True))


def _stats(runs: Iterable[Array]) -> Stats:
    lows, highs, total, count, nans, infs = [], [], 0.0, 0, 0, 0
    for step in _steps(runs):
        values = np.abs(step) if step.dtype.kind == "c" else _usual(step)
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            nans += int(np.isnan(values).sum())
            infs += int(np.isinf(values).sum())
            if not (values := values[np.isfinite(values)]).size:
                continue
            low, high = values.min().item(), values.max().item()
        lows.append(low)
        highs.append(high)
        total += float(values.sum(dtype=np.float64))
        count += values.size
    return Stats(min(lows), max(highs), total / count, nans, infs) if count else Stats(nans=nans, infs=infs)


def _steps(runs: Iterable[Array]) -> Iterator[Array]:
    return (run[at : at + _STEP] for run in runs for at in range(0, run.size, _STEP))


def _usual(values: Array) -> Array:
    """The same numbers, in a type that NumPy computes with quickly."""
    if dtypes.is_added(values.dtype) or values.dtype == np.float16:
        return values.astype(np.float32)
    return values.view(np.uint8) if values.dtype == np.bool_ else values


class Change(NamedTuple):
    first: TensorInfo
    second: TensorInfo
    differing: int | None = None
    """How many elements differ by more than the tolerance; None if they were not compared."""
    largest: float | None = None
    """The largest absolute difference; NaN if only one side has a NaN somewhere; None if not numbers."""


@dataclass
class Difference:
    only_first: list[str]
    only_second: list[str]
    changed: list[Change] = field(default_factory=list)
    same: int = 0

    def __bool__(self) -> bool:
        return bool(self.only_first or self.only_second or self.changed)


def diff(
    first: Checkpoint,
    second: Checkpoint,
    names: Collection[str],
    *,
    values: bool = True,
    tolerance: float = 0,
) -> Difference:
    """Compares the named tensors. NaN equals NaN; a change of dtype counts even if the values agree."""
    found = Difference(
        [name for name in first if name in names and name not in second],
        [name for name in second if name in names and name not in first],
    )
    pairs = [(a, second.info(a.name)) for a in first.infos() if a.name in names and a.name in second]
    compared = [a.name for a, b in pairs if values and _comparable(a, b)]
    with np.errstate(all="ignore"):
        gaps = {
            name: _gap(ours, theirs, tolerance)
            for name, ours, theirs in zip(
                compared, first.chunks(compared), second.chunks(compared), strict=True
            )
        }
    for a, b in pairs:
        change = Change(a, b, *gaps.get(a.name, ()))
        if change.differing or (a.dtype, a.shape) != (b.dtype, b.shape):
            found.changed.append(change)
        else:
            found.same += 1
    return found


def _comparable(a: TensorInfo, b: TensorInfo) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or all(map(dtypes.is_number, (a.dtype, b.dtype))))


def _gap(ours: Iterable[Array], theirs: Iterable[Array], tolerance: float) -> tuple[int, float | None]:
    differing, largest = 0, None
    for a, b in _side_by_side(_steps(ours), _steps(theirs)):
        if a.dtype == dtypes.STRING:
            differing += int(np.count_nonzero(a != b))
        elif not dtypes.is_number(a.dtype):
            differing += int(np.count_nonzero(a.view(f"V{a.itemsize}") != b.view(f"V{b.itemsize}")))
        else:
            distances = _distances(a, b)
            differing += int(np.count_nonzero(~(distances <= tolerance)))
            largest = (
                float(distances.max(initial=0)) if not largest else float(distances.max(initial=largest))
            )
    return differing, largest


def _distances(a: Array, b: Array) -> Array:
    """Of the elements that are not equal."""
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return np.empty(0)
    a, b = _usual(a), _usual(b)
    unequal = (a != b) & ((a == a) | (b == b))
    a, b = a[unequal], b[unequal]
    common = np.result_type(a, b)
    if common.kind in "iu":  # As floats, large neighbours would be equal.
        gaps: Array = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
        return gaps.astype(np.float64)
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":
        return np.abs(a.astype(object) - b.astype(object)).astype(np.float64)  # type: ignore[no-any-return]
    wide = np.result_type(common, np.float64)
    return np.abs(a.astype(wide) - b.astype(wide))  # type: ignore[no-any-return]


def _side_by_side(ours: Iterator[Array], theirs: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    """Cuts two equally long runs at the same places, and uses both up so that they are verified."""
    a, b = next(ours, None), next(theirs, None)
    while a is not None and b is not None:
        count = min(a.size, b.size)
        yield a[:count], b[:count]
        a = a[count:] if count < a.size else next(ours, None)
        b = b[count:] if count < b.size else next(theirs, None)
