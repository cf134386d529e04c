"""Which of a job's processes this is, and how they tell each other things. Never imports torch itself."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tfio.data.options import whole_number

T = TypeVar("T")

# Under Slurm, the step's count: a batch script's own commands have SLURM_NTASKS too, but run alone.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1
    connected: bool = False
    """The ranks are those of torch's process group, and can use it."""

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Each connected rank's result. If any fails, all do, so that none is left waiting."""
        if not self.connected:
            return [work()]
        outcome: tuple[T | None, str | None]
        failure = None
        try:
            outcome = (work(), None)
        except Exception as error:
            failure, outcome = error, (None, f"{type(error).__name__}: {error}")
        outcomes: list[Any] = [None] * self.world_size
        distributed = _process_group()
        distributed.all_gather_object(outcomes, outcome, group=_cpu_group(distributed))
        if failure is not None:
            raise failure
        for number, (_, message) in enumerate(outcomes):
            if message:
                raise RuntimeError(f"rank {number} could not start on the dataset: {message}")
        return [result for result, _ in outcomes]


def find_rank(distributed: bool | None, rank: int | None, world_size: int | None) -> Rank:
    if rank is not None or world_size is not None:
        if rank is None or world_size is None or distributed is False:
            raise ValueError("pass rank= and world_size= together, and without distributed=False")
        number, size = whole_number("rank", rank), whole_number("world_size", world_size, least=1)
        if number >= size:
            raise ValueError(f"rank must be below world_size, but they are {number} and {size}")
        return Rank(number, size)
    if distributed is False:
        return Rank()
    job, origin = _job()
    if distributed is None and job.world_size > 1:
        raise ValueError(
            f"this process is one of {job.world_size} ranks ({origin}): pass distributed=True to split the "
            "dataset among them, distributed=False to read all of it on each, or rank= and world_size="
        )
    return job


def _job() -> tuple[Rank, str]:
    if distributed := _process_group():
        size = distributed.get_world_size()
        return Rank(distributed.get_rank(), size, connected=size > 1), "torch.distributed says so"
    for rank_name, size_name in _LAUNCHERS:
        number, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if number.isdecimal() and size.isdecimal() and int(number) < int(size):
            return Rank(int(number), int(size)), f"{size_name}={size}"
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        return Rank(jax.process_index(), jax.process_count()), "jax.distributed says so"
    return Rank(), ""


def _process_group() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _cpu_group(distributed: Any) -> Any:
    """NCCL would move the objects through whichever GPU is current, which may be another rank's."""
    if "gloo" in distributed.get_backend():
        return None
    if distributed.group.WORLD not in _side_groups:
        _side_groups[distributed.group.WORLD] = distributed.new_group(backend="gloo")
    return _side_groups[distributed.group.WORLD]
