"""The arguments of a dataset that decide its samples' order and batching, checked once."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Literal

Remainder = Literal["exact", "drop", "pad"]
OnError = Literal["raise", "skip"]


@dataclass(frozen=True)
class Options:
    batch_size: int | None
    shuffle: bool
    seed: int
    shuffle_buffer: int
    shuffle_shards: int
    remainder: Remainder
    partitions: int | None
    batches_per_epoch: int | None
    on_error: OnError

    def __post_init__(self) -> None:
        for name in ("batch_size", "partitions", "batches_per_epoch", "shuffle_buffer", "shuffle_shards"):
            if getattr(self, name) is not None or name.startswith("shuffle"):
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        object.__setattr__(self, "seed", whole_number("seed", self.seed))
        if self.shuffle not in (True, False):
            raise ValueError(f"shuffle is True or False, not {self.shuffle!r}; shuffle_buffer= sets its size")
        object.__setattr__(self, "shuffle", bool(self.shuffle))
        one_of("remainder", self.remainder, "exact", "drop", "pad")
        one_of("on_error", self.on_error, "raise", "skip")
        if self.partitions and self.batches_per_epoch:
            raise ValueError("partitions= needs the samples counted, so leave out batches_per_epoch=")

    @property
    def step_rows(self) -> int:
        return self.batch_size or 1


def whole_number(name: str, value: Any, *, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def one_of(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")
