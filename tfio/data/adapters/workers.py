"""What runs in a DataLoader worker, and the messages to and from it.

The worker is a map-style dataset whose "indexes" are tickets. So each pass's plan reaches it the same way
whether it is new or persistent, and only the main process lists files and counts epochs.
"""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from tfio.data.adapters.tensors import for_sending, pinned, to_tensors
from tfio.data.blocks import Block
from tfio.data.formats.base import Skipped
from tfio.data.lanes import Lane, Step
from tfio.data.pipeline import in_words
from tfio.data.streams import Position
from tfio.data.threads import decoders
from tfio.fs.storage import Storage


class Job(NamedTuple):
    """A worker's part in one pass."""

    finisher: Any
    lane: Lane | None = None

    def packed(self, resident: list[object]) -> bytes:
        """Refers by number to what the worker has had since it started."""
        numbers = {id(item): number for number, item in enumerate(resident)}

        class Packer(pickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                return numbers.get(id(item))

        packed = io.BytesIO()
        Packer(packed).dump(self)
        return packed.getvalue()

    @staticmethod
    def unpacked(packed: bytes, resident: list[object]) -> Job:
        class Unpacker(pickle.Unpickler):
            def persistent_load(self, number: int) -> object:
                return resident[number]

        job: Job = Unpacker(io.BytesIO(packed)).load()
        return job


@dataclass
class Ticket:
    worker: int
    job: bytes | None
    """In a worker's first ticket of a pass."""
    steps: int | list[Any]
    """How many steps to take from its own lane, or the steps to finish."""


@dataclass
class Reply:
    worker: int
    values: list[Any] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    """Its lane's, after each value."""
    skipped: list[tuple[int | None, str]] = field(default_factory=list)
    error: Exception | None = None
    """What came after the values."""
    ended: bool = False
    leftover: Block | None = None
    seconds: float = 0.0
    size_bytes: int = 0

    def pin_memory(self) -> Reply:
        """Called by the DataLoader's pinning thread."""
        self.values = [pinned(to_tensors(value)) for value in self.values]
        return self


class Worker(Dataset[Reply]):
    def __init__(self, resident: list[object]) -> None:
        self._resident = resident
        self._finisher: Any = None
        self._own: Generator[tuple[Step, Any], None, None] | None = None
        self._reply = Reply(0)

    def __getitem__(self, ticket: Ticket) -> Reply:
        info = get_worker_info()
        assert info is not None
        assert info.id == ticket.worker, "a DataLoader hands tickets to its workers in turn"
        self._reply = reply = Reply(ticket.worker)
        began = perf_counter()
        try:
            if ticket.job is not None:
                self._begin(ticket.job, info.num_workers)
            if isinstance(ticket.steps, list):
                finished = self._finisher.finish(ticket.steps, self._report)
            else:
                finished = islice(self._own or (), ticket.steps)
            for step, value in finished:
                sendable, size_bytes = for_sending(value)
                reply.values.append(sendable)
                reply.size_bytes += size_bytes
                if self._own:
                    reply.positions.append(step.locate(step.offset) if step.locate else Position())
            if self._own and len(reply.values) != ticket.steps:
                reply.ended, reply.leftover, self._own = True, self._leftover, None
        except Exception as error:
            reply.error, self._own = _sendable(error, ticket.worker), None
        reply.seconds = perf_counter() - began
        return reply

    def _begin(self, packed: bytes, workers: int) -> None:
        if self._own:
            self._own.close()
        resident = [
            Storage(item.config.shared_among(workers), item.storage_options)
            if isinstance(item, Storage)
            else item
            for item in self._resident
        ]
        self._finisher, lane = Job.unpacked(packed, resident)
        self._leftover: Block | None = None
        self._own = self._finisher.finish(self._steps(lane, workers), self._report) if lane else None

    def _steps(self, lane: Lane, workers: int) -> Iterator[Step]:
        self._leftover = yield from lane.steps(self._finisher.reading, decoders(workers), self._report)

    def _report(self, skipped: Skipped) -> None:
        self._reply.skipped.append(in_words(skipped))


def unchanged(reply: Any) -> Any:
    return reply


def _sendable(error: Exception, worker: int) -> Exception:
    """The error itself if it survives pickling, so that its type and fields reach the training loop."""
    trace = f"in DataLoader worker {worker}:\n{''.join(traceback.format_exception(error))}"
    try:
        sendable: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        sendable = RuntimeError(f"{type(error).__name__}: {error}")
    sendable.add_note(trace)
    return sendable
