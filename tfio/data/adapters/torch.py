"""A `DataLoader` whose batches, epoch and state are a dataset's."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import count, islice
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tfio.data.adapters.tensors import pinned, to_tensors
from tfio.data.adapters.workers import Job, Reply, Ticket, Worker, unchanged
from tfio.data.blocks import NO_ROWS, Block
from tfio.data.lanes import Step
from tfio.data.passes import DatasetPass
from tfio.data.pipeline import Pass, Pipeline, Skips, State

_REFUSED = {
    "batch_size": "batch_size= to the dataset",
    "batch_sampler": "batch_size= to the dataset",
    "shuffle": "shuffle= to the dataset",
    "sampler": "shuffle= and distributed= to the dataset",
    "drop_last": 'remainder="drop" to the dataset',
    "collate_fn": "collate= to the dataset's map()",
    "in_order": "nothing: a state holds only for batches that come in order",
}
_REPLY_SECONDS = 0.02
_REPLY_BYTES = 2 << 20
_REPLY_STEPS = 256


class _Tensors(IterableDataset[Any]):
    """What code that looks at `loader.dataset` finds."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def __iter__(self) -> Iterator[Any]:
        return (to_tensors(value) for value in self.pipeline)


class _Tickets:
    """The sampler of the loader that runs the workers. It hands its items to them in turn."""

    def __init__(self) -> None:
        self.upcoming: list[Iterator[Ticket]] = []

    def __iter__(self) -> Iterator[Ticket]:
        # A generator, as a DataLoader may ask for an iterator twice and use only the second.
        yield from self.upcoming.pop()


class Loader(DataLoader[Any]):
    """Made by `to_torch`. Its state is that of the last batch delivered, however far ahead workers are."""

    def __init__(self, pipeline: Pipeline, num_workers: int, **options: Any) -> None:
        for name in _REFUSED.keys() & options.keys():
            raise TypeError(f"to_torch() takes no {name}=; pass {_REFUSED[name]}")
        super().__init__(_Tensors(pipeline), batch_size=None, num_workers=num_workers, **options)
        self.pipeline = pipeline
        self._pins = self.pin_memory and torch.accelerator.is_available()
        self._tickets = _Tickets()
        self._resident = pipeline._resident()
        self._workers = DataLoader(
            Worker(self._resident),
            batch_size=None,
            sampler=self._tickets,
            num_workers=num_workers,
            collate_fn=unchanged,
            **options,
        )
        self._passes = 0

    @property
    def epoch(self) -> int:
        return self.pipeline.epoch

    @property
    def skipped(self) -> Skips:
        return self.pipeline.skipped

    def set_epoch(self, epoch: int) -> None:
        self.pipeline.set_epoch(epoch)

    def state_dict(self) -> State:
        return self.pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pipeline.load_state_dict(state)

    def __len__(self) -> int:
        raise TypeError("a tfio loader has no length, which could take a scan; see the dataset's count()")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self.num_workers:
            values = iter(self.dataset)
            return (pinned(value) for value in values) if self._pins else values
        self._passes += 1
        begun = self.pipeline._next_pass(self.num_workers)
        return begun.deliver(_Run(self, begun).finished())


class _Pace:
    """A reply costs far more than a small batch does, so small ones travel together."""

    steps = 1

    def learn(self, reply: Reply) -> None:
        growth = min(_REPLY_SECONDS / max(reply.seconds, 1e-6), _REPLY_BYTES / max(reply.size_bytes, 1), 4)
        self.steps = max(1, min(int(growth * len(reply.values)), _REPLY_STEPS))


class _Run:
    """One pass through the workers.

    If the pass has a lane for each worker, each reads its own. Otherwise the order does not split that
    way: this process reads, and the workers map and batch.
    """

    def __init__(self, loader: Loader, begun: Pass) -> None:
        self._loader = loader
        self._pass = begun
        self._number = loader._passes
        self._size = loader.num_workers
        self._pace = _Pace()
        self._replies: Iterator[Reply] = iter(())

    def finished(self) -> Generator[tuple[Any, Any], None, None]:
        begun = self._pass
        try:
            if isinstance(begun, DatasetPass) and len(begun.lanes) == self._size:
                yield from self._read_by_workers(begun)
            else:
                yield from self._read_here()
        finally:
            self._replies = iter(())  # Ends workers that are not persistent.

    def _start(self, tickets: Iterator[Ticket]) -> None:
        self._loader._tickets.upcoming[:] = [tickets]
        self._replies = iter(self._loader._workers)

    def _receive(self) -> Reply | None:
        if self._loader.persistent_workers and self._loader._passes != self._number:
            raise RuntimeError("a later pass has taken over this loader's persistent workers")
        began = perf_counter()
        reply = next(self._replies, None)
        self._pass.waited(perf_counter() - began)
        if reply and reply.values:
            self._pace.learn(reply)
        return reply

    def _values(self, reply: Reply) -> Iterator[Any]:
        for lost, message in reply.skipped:
            self._pass.skips.add(lost, message)
        yield from map(to_tensors, reply.values)
        if reply.error is not None:
            raise reply.error

    def _read_by_workers(self, begun: DatasetPass) -> Iterator[tuple[Any, Any]]:
        jobs = [Job(begun.finisher, lane).packed(self._loader._resident) for lane in begun.lanes]
        self._start(_reading_tickets(jobs, self._pace))
        waiting: list[deque[Reply]] = [deque() for _ in jobs]

        def lane(number: int) -> Generator[tuple[Step, Any], None, Block | None]:
            while True:
                while not waiting[number]:
                    reply = self._receive()
                    assert reply is not None
                    if reply.values or reply.ended or reply.error:
                        waiting[reply.worker].append(reply)
                reply = waiting[number].popleft()
                for place, value in enumerate(self._values(reply)):
                    yield Step(NO_ROWS, 0, 0, number, reply.positions.__getitem__, place), value
                if reply.ended:
                    return reply.leftover

        with closing(begun.merged([lane(number) for number in range(self._size)])) as steps:
            for step in steps:
                if isinstance(step, tuple):
                    yield step
                else:
                    for _, value in begun.finisher.finish([step], begun.skips.report):
                        yield step, pinned(to_tensors(value)) if self._loader._pins else to_tensors(value)

    def _read_here(self) -> Iterator[tuple[Any, Any]]:
        job = Job(self._pass.finisher).packed(self._loader._resident)
        sent: deque[list[Any]] = deque()
        failures: list[Exception] = []
        with closing(self._pass.steps()) as steps:
            self._start(_finishing_tickets(job, self._size, steps, sent, failures, self._pace))
            while reply := self._receive():
                group = sent.popleft()
                for place, value in enumerate(self._values(reply)):
                    yield group[place], value
        if failures:
            raise failures[0]


def _reading_tickets(jobs: list[bytes], pace: _Pace) -> Iterator[Ticket]:
    yield from (Ticket(worker, job, 1) for worker, job in enumerate(jobs))
    while True:
        steps = pace.steps  # The same for a whole round, so that no lane's replies pile up.
        yield from (Ticket(worker, None, steps) for worker in range(len(jobs)))


def _finishing_tickets(
    job: bytes,
    workers: int,
    steps: Iterator[Any],
    sent: deque[list[Any]],
    failures: list[Exception],
    pace: _Pace,
) -> Iterator[Ticket]:
    """An error in reading goes to `failures`, to be raised after the steps that came before it."""
    for number in count():
        group: list[Any] = []
        try:
            for step in islice(steps, pace.steps):
                group.append(step)
        except Exception as error:
            failures.append(error)
        if not group:
            return
        sent.append(group)
        yield Ticket(number % workers, job if number < workers else None, group)
