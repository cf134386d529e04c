"""Programs for the tests of torchrun and Ray, and the means to run them off the network."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import tfio

ROOT = Path(__file__).parents[2]


def run(*command, timeout=150):
    """Runs in a process group of its own, none of which outlives the call."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


def without_network():
    """A prefix that gives a command only a loopback interface of its own, or None where there is no such."""
    if not shutil.which("unshare") or not shutil.which("ip"):
        return None
    prefix = ["unshare", "-rn" if os.getuid() else "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else None


def train(url, folder, die_at):
    """Two epochs of DDP, from the checkpoint if there is one. Each rank logs its batches."""
    import torch
    import torch.distributed as dist

    from tests.data import shards
    from tfio.data.formats.tfrecord import TFRecord

    dist.init_process_group("gloo")
    rank, folder = dist.get_rank(), Path(folder)
    notes = {"scanned": []}
    scan = TFRecord.scan_index
    TFRecord.scan_index = lambda self, source: (
        notes["scanned"].append(source.entry.name) or scan(self, source)
    )

    def make(urls, **options):
        config = {"cache": {"directory": str(folder / f"cache-{rank}")}}
        return tfio.Dataset(
            urls, features=shards.FEATURES, batch_size=4, shuffle=True, config=config, **options
        )

    for name, attempt in {
        "unsaid": lambda: make(url),
        "different": lambda: make(f"{url}/0000{{0..{rank + 1}}}.tfrecord", distributed=True),
        "missing": lambda: make(url + "/none" * rank, distributed=True),
    }.items():
        try:
            iter(attempt())
        except Exception as error:
            notes[name] = str(error)

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    loader, step = make(url, distributed=True, shuffle_buffer=1000).to_torch(2), 0
    if (folder / "checkpoint").exists():
        state = json.loads((folder / "checkpoint").read_text())
        loader.load_state_dict(state["data"])
        step, model.weight.data = state["step"], torch.tensor(state["weight"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    while loader.epoch < 2:
        for batch in loader:
            model.zero_grad()
            (parallel(batch["id"][:, None] / 50) - 1).square().mean().backward()
            model.weight.data -= 0.1 * model.weight.grad
            step += 1
            notes[step] = [shards.ids(batch), model.weight.item()]
            (folder / f"notes-{die_at}-{rank}").write_text(json.dumps(notes))
            if rank == 0 and step % 5 == 0:
                state = {"data": loader.state_dict(), "step": step, "weight": model.weight.tolist()}
                (folder / "checkpoint").write_text(json.dumps(state))
            dist.barrier()
            if step == int(die_at):
                os.killpg(0, signal.SIGKILL)  # With its workers: torchrun gives each rank a group.
    dist.destroy_process_group()


def on_ray(folder):
    """Reads twice on two nodes that each have a cache folder, and writes down what happened."""
    import ray
    from ray.cluster_utils import Cluster

    from bench.store import Store
    from tests.data import shards

    folder = Path(folder)
    with Store(latency_seconds=0, bytes_per_second=None) as store:
        os.environ["AWS_ENDPOINT_URL"] = store.endpoint
        url = shards.upload(store, folder / "data")
        cluster = Cluster()
        try:
            for node in range(2):
                os.environ["TFIO_CACHE_DIRECTORY"] = str(folder / f"node-{node}")
                cluster.add_node(
                    num_cpus=1,
                    node_ip_address="127.0.0.1",
                    object_store_memory=100 << 20,
                    include_dashboard=False,
                )
            os.environ["TFIO_CACHE_DIRECTORY"] = str(folder / "driver")
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
            data = tfio.Dataset(url, columns=["id"], shuffle=True, batch_size=7)

            def meet(sample):
                """Waits for a task on the other node, so that both surely read."""
                import time

                own = Path(os.environ["TFIO_CACHE_DIRECTORY"]).name
                (folder / f"seen-{own}").touch()
                deadline = time.monotonic() + 60
                while len(list(folder.glob("seen-*"))) < 2 and time.monotonic() < deadline:
                    time.sleep(0.05)
                return {"id": sample["id"], "cache": own}

            mapped = data.map(meet).to_ray(tasks=4).take_all()
            plain = data.to_ray().take_all()
        finally:
            ray.shutdown()
            cluster.shutdown()
    (folder / "found").write_text(json.dumps({"mapped": mapped, "plain": plain}, default=int))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
