"""`mix`: draws from several datasets by weight."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from tfio.data.dataset import Dataset
from tfio.data.finishing import Finisher, Report
from tfio.data.lanes import Step
from tfio.data.options import one_of, whole_number
from tfio.data.passes import DatasetPass
from tfio.data.pipeline import Pass, Pipeline, Skips, State
from tfio.data.spans import Purpose, generator

Until = Literal["all", "first", "forever"]

_DRAWS = 4096  # Made at a time, by a generator of their own, so that resuming replays no more than these.
_LAP_EPOCHS = 1 << 32  # A dataset that starts over does so with an epoch that no pass of its own will have.
_SAMPLES_AT_ONCE = 32  # Enough to occupy the threads of `map`.


def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | None = None,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    until: Until = "all",
) -> Mix:
    """Takes each next element from a dataset drawn by weight. Every rank draws the same datasets.

    The elements are the datasets' samples or whole batches; `batch_size` makes batches of mixed samples.
    With `until="all"`, datasets start over until each has run out once; with "first", an epoch ends when
    one runs out; with "forever", never.
    """
    return Mix(datasets, weights, seed, batch_size, until)


class Mix(Pipeline):
    """Made by `mix`. It has epochs and a state of its own, and leaves those of its datasets alone."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        weights: Sequence[float] | None,
        seed: int,
        batch_size: int | None,
        until: Until,
    ) -> None:
        super().__init__()
        if isinstance(datasets, Pipeline) or not all(isinstance(dataset, Dataset) for dataset in datasets):
            raise TypeError("mix takes a list of tfio.Dataset objects")
        weights = [1.0] * len(datasets) if weights is None else [float(weight) for weight in weights]
        if len(weights) != len(datasets):
            raise ValueError(f"there are {len(datasets)} datasets but {len(weights)} weights")
        if not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
            raise ValueError(f"weights must be finite, at least 0, and not all 0, unlike {weights}")
        one_of("until", until, "all", "first", "forever")
        batched = {dataset._options.batch_size is not None for dataset in datasets}
        if len(batched) > 1 or (batch_size and True in batched):
            raise ValueError("give batch_size= to all of the datasets, or else to none of them and to mix")
        self.datasets = [dataset for dataset, weight in zip(datasets, weights, strict=True) if weight]
        self.weights = [weight / math.fsum(weights) for weight in weights if weight]
        self.seed = whole_number("seed", seed)
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, least=1)
        self.until = until

    def _begin(self, epoch: int, state: State | None, workers: int) -> MixPass:
        return MixPass(self, epoch, state)

    def _settings(self) -> State:
        return {"weights": list(self.weights), "seed": self.seed, "until": self.until}

    def _identity(self) -> State:
        return {"mix": self._settings(), "datasets": [dataset._identity() for dataset in self.datasets]}

    def _check(self, state: State) -> None:
        if state.get("mix") != self._settings():
            raise ValueError(f"the state was made for the mix {state.get('mix')}, not {self._settings()}")
        for number, dataset in enumerate(self.datasets):
            dataset._check(_state_of(number, state))

    def _resident(self) -> list[object]:
        return [item for dataset in self.datasets for item in dataset._resident()]


def _state_of(number: int, state: State) -> State:
    position = state["position"] and state["position"]["datasets"][number]
    return {**state["datasets"][number], "position": position}


class Drawn(NamedTuple):
    dataset: int
    epoch: int
    step: Step


class MixStep:
    __slots__ = ("drawn", "passes")

    def __init__(self, drawn: list[Drawn], passes: Sequence[DatasetPass] = ()) -> None:
        self.drawn = drawn
        self.passes = passes
        """The datasets' passes as they were after the last draw."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MixStep, (self.drawn,)


@dataclass
class MixFinisher:
    finishers: list[Finisher]
    batch_size: int | None

    def finish(self, steps: Iterable[MixStep], report: Report) -> Generator[tuple[MixStep, Any], None, None]:
        threaded = any(stage.threads > 1 for finisher in self.finishers for stage in finisher.stages)
        alone = self.batch_size or self.finishers[0].options.batch_size or not threaded
        upcoming = iter(steps)
        while group := list(islice(upcoming, 1 if alone else _SAMPLES_AT_ONCE)):
            values = self._values([drawn for step in group for drawn in step.drawn], report)
            if not self.batch_size:
                yield from zip(group, values, strict=True)
            else:
                samples = [value for value in values if value is not None]
                yield group[0], self.finishers[0].batch(samples) if samples else None

    def shapes(self, step: MixStep) -> tuple[bool, set[str] | None]:
        if self.batch_size:
            return True, None if any(stage.collate for stage in self.finishers[0].stages) else set()
        return self.finishers[0].options.batch_size is not None, None

    def _values(self, draws: list[Drawn], report: Report) -> list[Any]:
        steps: dict[tuple[int, int], list[Step]] = {}
        for drawn in draws:
            steps.setdefault(drawn[:2], []).append(drawn.step)
        values: dict[tuple[int, int], Iterator[tuple[Step, Any]]] = {}
        for (number, epoch), own in steps.items():
            self.finishers[number].epoch = epoch
            values[number, epoch] = iter(list(self.finishers[number].finish(own, report)))
        return [next(values[drawn[:2]])[1] for drawn in draws]


class MixPass(Pass):
    def __init__(self, mixed: Mix, epoch: int, state: State | None) -> None:
        self.epoch = epoch
        self.skips = Skips()
        self._mix = mixed
        position = state and state["position"]
        self._draws: int = position["draws"] if position else 0
        laps = position["laps"] if position else [0] * len(mixed.datasets)
        self._passes: Sequence[DatasetPass] = [
            self._lap(number, lap, state and _state_of(number, state)) for number, lap in enumerate(laps)
        ]
        tags = mixed.batch_size is not None
        self.finisher = MixFinisher(
            [replace(own.finisher, tags=tags) for own in self._passes], mixed.batch_size
        )

    def _lap(self, number: int, lap: int, state: State | None = None) -> DatasetPass:
        return self._mix.datasets[number]._begin(self.epoch + lap * _LAP_EPOCHS, state, 0, self.skips)

    def steps(self) -> Generator[MixStep, None, None]:
        passes = list(self._passes)
        sources = [begun.steps() for begun in passes]
        drawn: list[Drawn] = []
        snapshot = tuple(passes)
        try:
            for number in self._choices():
                step = next(sources[number], None)
                if step is None:
                    laps = [begun.epoch // _LAP_EPOCHS for begun in passes]
                    laps[number] += 1
                    if self._mix.until == "first" or (self._mix.until == "all" and all(laps)):
                        break
                    passes[number] = begun = self._lap(number, laps[number])
                    sources[number], snapshot = begun.steps(), tuple(passes)
                    if (step := next(sources[number], None)) is None:
                        raise ValueError(
                            f"{self._mix.datasets[number]!r} gives nothing, so it cannot be mixed"
                        )
                drawn.append(Drawn(number, passes[number].epoch, step))
                if len(drawn) == (self._mix.batch_size or 1):
                    yield MixStep(drawn, snapshot)
                    drawn = []
            if drawn:
                yield MixStep(drawn, snapshot)
        finally:
            for source in sources:
                source.close()

    def _choices(self) -> Iterator[int]:
        first, skip = divmod(self._draws, _DRAWS)
        edges = np.cumsum(self._mix.weights)[:-1]
        for round in count(first):
            chances = generator(self._mix.seed, Purpose.MIXING, self.epoch, round).random(_DRAWS)
            yield from np.searchsorted(edges, chances[skip:], "right").tolist()
            skip = 0

    def advance(self, step: MixStep) -> None:
        self._draws += len(step.drawn)
        self._passes = step.passes
        for number, epoch, own in step.drawn:
            if step.passes[number].epoch == epoch:
                step.passes[number].advance(own)

    def identity(self) -> State:
        return {"mix": self._mix._settings(), "datasets": [begun.identity() for begun in self._passes]}

    def position(self) -> State:
        return {
            "draws": self._draws,
            "laps": [begun.epoch // _LAP_EPOCHS for begun in self._passes],
            "datasets": [begun.position() for begun in self._passes],
        }

    def waited(self, seconds: float) -> None:
        self._passes[0].waited(seconds)
