"""What a dataset and a mix have in common: epochs, their state, and the adapters to frameworks."""

from __future__ import annotations

import json
import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tfio.data.formats.base import Skipped
from tfio.data.options import whole_number
from tfio.errors import require

if TYPE_CHECKING:
    from tfio.data.adapters.torch import Loader

STATE_VERSION = 1

State = dict[str, Any]

_KEPT_ERRORS = 100
_log = logging.getLogger("tfio")


@dataclass
class Skips:
    """What `on_error="skip"` has left out of a pass, on this rank."""

    samples: int = 0
    files: int = 0
    """Files that were given up partway, with an unknown number of samples lost."""
    errors: list[str] = field(default_factory=list)
    """The first hundred, which are also logged as warnings."""

    def add(self, count: int | None, message: str) -> None:
        self.samples += count or 0
        self.files += count is None
        if len(self.errors) < _KEPT_ERRORS:
            self.errors.append(message)
            lost = "the rest of a file" if count is None else f"{count} sample{'s' * (count != 1)}"
            _log.warning("skipped %s: %s", lost, message)

    def report(self, skipped: Skipped) -> None:
        self.add(*in_words(skipped))


def in_words(skipped: Skipped) -> tuple[int | None, str]:
    error = skipped.error
    return skipped.count, ", ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


class Finishing(Protocol):
    def finish(self, steps: Iterable[Any], report: Callable[[Skipped], None]) -> Generator[Any, None, None]:
        """Each step with its value, which is None if nothing of it is left."""

    def shapes(self, step: Any) -> tuple[bool, set[str] | None]:
        """Whether values are batches, and which of their arrays may change shape; None if any may."""


class Pass(ABC):
    """One epoch on one rank. Its steps may be made ahead; its position moves only as they are delivered."""

    epoch: int
    finisher: Finishing
    skips: Skips
    done = False

    @abstractmethod
    def steps(self) -> Generator[Any, None, None]: ...

    @abstractmethod
    def advance(self, step: Any) -> None: ...

    @abstractmethod
    def identity(self) -> State:
        """What a state must agree on: the data, and the settings that decide its order."""

    @abstractmethod
    def position(self) -> State: ...

    @abstractmethod
    def waited(self, seconds: float) -> None:
        """Records time that the training loop spent without data."""

    def values(self) -> Generator[Any, None, None]:
        with closing(self.steps()) as steps:
            yield from self.deliver(self.finisher.finish(steps, self.skips.report))

    def deliver(self, finished: Generator[tuple[Any, Any], None, None]) -> Generator[Any, None, None]:
        advance = self.advance
        with closing(finished):
            for step, value in finished:
                advance(step)
                if value is not None:
                    yield value
        self.done = True


class Pipeline(ABC):
    """Not safe across threads. Each pass is the next epoch, and the latest pass is the one in the state."""

    def __init__(self) -> None:
        self._next_epoch = 0
        self._loaded: State | None = None  # The state that the next pass resumes.
        self._latest: Pass | None = None
        self._pid = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    @abstractmethod
    def _begin(self, epoch: int, state: State | None, workers: int) -> Pass:
        """Pins the files and plans a pass, which reads nothing until its steps are asked for."""

    @abstractmethod
    def _identity(self) -> State: ...

    @abstractmethod
    def _check(self, state: State) -> None:
        """Raises unless the state was made for this data."""

    @abstractmethod
    def _resident(self) -> list[object]:
        """Its functions and storages. Workers get them as they start, so that a fork need not pickle them."""

    def __iter__(self) -> Iterator[Any]:
        torch_data = sys.modules.get("torch.utils.data")
        if torch_data and self._pid != os.getpid() and torch_data.get_worker_info():
            raise RuntimeError(
                "each DataLoader worker would read the whole dataset, and the same epoch every time; "
                "use dataset.to_torch(num_workers=...), which splits it"
            )
        return self._next_pass().values()

    def _next_pass(self, workers: int = 0) -> Pass:
        self._latest = begun = self._begin(self._next_epoch, self._loaded, workers)
        self._next_epoch, self._loaded = self._next_epoch + 1, None
        return begun

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next."""
        return self._latest.epoch if self._latest and not self._latest.done else self._next_epoch

    @property
    def skipped(self) -> Skips:
        """What the latest pass has left out."""
        return self._latest.skips if self._latest else Skips()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. A state that was just loaded for that epoch still holds."""
        self._next_epoch, self._latest = whole_number("epoch", epoch), None
        if self._loaded and self._loaded["epoch"] != epoch:
            self._loaded = None

    def state_dict(self) -> State:
        """The position after the last batch that was delivered. Small, and fit for JSON."""
        if self._loaded:
            return _copied(self._loaded)
        latest = self._latest
        return {
            "version": STATE_VERSION,
            **(latest.identity() if latest else self._identity()),
            "epoch": self.epoch,
            "position": latest.position() if latest and not latest.done else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a state. One made for other files, or another order, is refused."""
        if not isinstance(state, Mapping) or not {"version", "epoch", "position"} <= state.keys():
            raise ValueError("this is not a state that state_dict() returned")
        loaded = _copied(state)
        if whole_number("the state's version", loaded["version"]) > STATE_VERSION:
            raise ValueError(
                f"the state is of version {loaded['version']}, "
                f"and this tfio reads up to {STATE_VERSION}; upgrade tfio"
            )
        self._check(loaded)
        self._next_epoch, self._loaded, self._latest = whole_number("epoch", loaded["epoch"]), loaded, None

    def to_torch(self, num_workers: int = 0, **options: Any) -> Loader:
        """A `DataLoader` of tensors, which shares this object's epoch and state.

        The options are the DataLoader's own, such as `pin_memory` and `persistent_workers`.
        """
        require("torch", "to_torch()")
        from tfio.data.adapters.torch import Loader

        return Loader(self, num_workers, **options)

    def to_tf(self, signature: Any = None) -> Any:
        """A `tf.data.Dataset`, of which each pass is this object's next epoch.

        The `signature` is by default that of the first element, with the batch and list lengths left open.
        """
        from tfio.data.adapters.tensorflow import to_tf

        return to_tf(self, signature)


def _copied(state: Mapping[str, Any]) -> State:
    # A checkpoint may give numbers back as NumPy scalars.
    copy: State = json.loads(json.dumps(dict(state), default=lambda value: value.tolist()))
    return copy
