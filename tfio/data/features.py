"""How to ask for an Example's features, and the container for rows of differing lengths."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

_DTYPES = {
    **dict.fromkeys(["int64", "int"], "int64"),
    **dict.fromkeys(["float32", "float"], "float32"),
    **dict.fromkeys(["bytes", "string"], "bytes"),
}


def _dtype_name(dtype: object) -> str:
    """Takes a name, a Python or NumPy type, or a NumPy, TensorFlow or torch dtype."""
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or str(dtype)
    if (known := _DTYPES.get(name.removeprefix("torch."))) is None:
        raise ValueError(f'an Example holds "int64", "float32" or "bytes" values, not {name!r}')
    return known


@dataclass(frozen=True, init=False, repr=False)
class FixedLen:
    """A feature with the same number of values in every record.

    `default` stands in where a record lacks the feature: one value for every place, or one for each.
    """

    shape: tuple[int, ...]
    dtype: str
    default: tuple[int | float | bytes, ...] | None
    """Flat: one value, or as many as the shape holds."""

    def __init__(self, shape: int | Sequence[int], dtype: object, default: Any = None) -> None:
        try:
            sizes = tuple(operator.index(size) for size in np.atleast_1d(np.array(shape, object)))
        except TypeError:
            raise TypeError(f"a shape is a list of integers, such as [] or [512], not {shape!r}") from None
        if any(size < 0 for size in sizes):
            raise ValueError(f"the shape {list(sizes)} has a negative size; use VarLen if lengths vary")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", _dtype_name(dtype))
        object.__setattr__(self, "default", None if default is None else self._flat(default))

    @property
    def size(self) -> int:
        """The number of values in one record."""
        return math.prod(self.shape)

    def _flat(self, default: Any) -> tuple[int | float | bytes, ...]:
        values = np.array(default, object).ravel().tolist()
        if len(values) not in (1, self.size):
            raise ValueError(
                f"the default has {len(values)} values, but the shape {list(self.shape)} holds {self.size}"
            )
        return tuple(map(self._typed, values))

    def _typed(self, value: Any) -> int | float | bytes:
        if self.dtype == "bytes" and isinstance(value, str | bytes):
            return value.encode() if isinstance(value, str) else bytes(value)
        if self.dtype == "int64" and isinstance(value, int | np.integer) and -(2**63) <= value < 2**63:
            return int(value)
        if self.dtype == "float32" and isinstance(value, int | float | np.integer | np.floating):
            return float(value)
        raise ValueError(f"the default {value!r} is not of type {self.dtype}")

    def __repr__(self) -> str:
        shown = f'{list(self.shape)}, "{self.dtype}"'
        if self.default is not None:
            shown += f", default={self.default[0] if len(self.default) == 1 else list(self.default)!r}"
        return f"FixedLen({shown})"


@dataclass(frozen=True, init=False, repr=False)
class VarLen:
    """A feature with any number of values. A record that lacks it has none."""

    dtype: str

    def __init__(self, dtype: object) -> None:
        object.__setattr__(self, "dtype", _dtype_name(dtype))

    def __repr__(self) -> str:
        return f'VarLen("{self.dtype}")'


Features = Mapping[str, FixedLen | VarLen]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of differing lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is an array, a list (of `bytes`, say) or another `Ragged`. `offsets` starts at 0.
    """

    values: Any
    offsets: Any

    @property
    def lengths(self) -> Any:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int | slice) -> Any:
        rows = range(len(self))[row]
        if isinstance(rows, int):
            return self.values[int(self.offsets[rows]) : int(self.offsets[rows + 1])]
        if rows.step != 1:
            raise ValueError(f"a slice of a Ragged has step 1, not {rows.step}")
        offsets = self.offsets[rows.start : max(rows.start, rows.stop) + 1]
        return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def tolist(self) -> list[Any]:
        """Nested Python lists."""
        return [row if isinstance(row, list) else row.tolist() for row in self]

    def to_dense(self, pad: Any = 0, length: int | None = None) -> npt.NDArray[Any]:
        """One row of `length` per row, by default the longest. A longer row is an error."""
        if isinstance(self.values, Ragged):
            raise TypeError("to_dense pads one level; this Ragged has more")
        values = np.array(self.values, object) if isinstance(self.values, list) else np.asarray(self.values)
        lengths = np.asarray(self.lengths)
        longest = int(lengths.max(initial=0))
        if length is not None and longest > length:
            raise ValueError(f"a row has {longest} values, more than the length {length}")
        dense = np.empty((len(self), longest if length is None else length, *values.shape[1:]), values.dtype)
        dense.fill(pad)
        dense[np.arange(dense.shape[1]) < lengths[:, None]] = values
        return dense
