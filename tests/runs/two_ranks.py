"""What each of two ranks runs. It fails if anything is not as expected."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import tfio


def write(url):
    with tfio.open(f"{url}/file", "wb") as file:
        file.write(b"x")


def exercise(run, mesh, rank):
    for step in (1, 2):
        shard = step * torch.arange(12.0).reshape(4, 3).chunk(2)[rank]
        state = {"w": DTensor.from_local(shard, mesh, [Shard(0)])}
        with run.saving(step) as url:
            dcp.save(state, checkpoint_id=url)
        assert (run.latest_step(), run.url_of()) == (step, url)
    with pytest.raises(TypeError, match="inside saving"):
        run.save(3, state)
    with pytest.raises(FileExistsError, match="overwrite=True"), run.saving(2):
        pass
    for failing in (0, 1):
        expected = ZeroDivisionError if rank == failing else RuntimeError
        with pytest.raises(expected, match="on purpose"), run.saving(3) as url:
            write(url)
            dist.barrier()
            if rank == failing:
                raise ZeroDivisionError("on purpose")
        dist.barrier()
        assert run.latest_step() == 2
    dist.barrier()
    if rank == 1:
        with run.saving(4, distributed=False) as url:
            write(url)


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    for url in sys.argv[1:]:
        run = tfio.CheckpointManager(url, keep_last=2)
        exercise(run, mesh, rank)
    dist.barrier()
    if rank == 0:
        dist.group.WORLD.get_group_store().set_timeout(datetime.timedelta(seconds=0.05))
        with pytest.raises(TimeoutError, match="distributed=False"), run.saving(5) as url:
            write(url)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
