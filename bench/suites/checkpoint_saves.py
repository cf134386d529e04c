"""Saving and restoring a run's steps."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from typing import Any

from bench.harness import Bench, scratch, timed, wake_memory

MIB = 1 << 20
SHAPES = {
    "model": [(8192, 2048), *[(2048, 2048)] * 16, *[(1024, 1024)] * 47, *[(4096,)] * 256],
    "many": [(16, 16)] * 20_000,
    "tiny": [(16, 16)] * 4,
}
"""Of float32 tensors. The model has 512 MiB."""
S3FS_CONFIG = {
    "max_pool_connections": 32,
    "request_checksum_calculation": "when_required",
    "s3": {"payload_signing_enabled": False},
}


def make_state(kind: str) -> dict[str, Any]:
    import torch

    noise = torch.rand(max(torch.Size(shape).numel() for shape in SHAPES[kind]))
    tensors = [noise[: torch.Size(shape).numel()].reshape(shape) + n for n, shape in enumerate(SHAPES[kind])]
    return {"model": {f"layers.{n}.weight": tensor for n, tensor in enumerate(tensors)}, "step": 1}


def saver(who: str, url: str) -> Callable[[int, dict[str, Any]], None]:
    """Imports a contender and connects it, by saving step 0."""
    if who == "tfio":
        import tfio

        save = tfio.CheckpointManager(url).save
    else:
        save = functools.partial(torch_save, who, url)
    save(0, {})
    return save


def torch_save(who: str, url: str, step: int, state: dict[str, Any]) -> None:
    import io
    import os

    import fsspec
    import torch

    path = f"{url}/{step}.pt"
    fs = fsspec.filesystem("s3", config_kwargs=S3FS_CONFIG, max_concurrency=32) if "s3fs" in who else None
    if who == "torch.save, fsync":
        with open(path, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
    elif who == "torch.save, s3fs pipe":  # Parallel parts, at the price of a second copy in memory.
        torch.save(state, buffer := io.BytesIO())
        fs.pipe_file(path, buffer.getvalue(), chunksize=16 * MIB)
    else:
        with fs.open(path, "wb") as file:
            torch.save(state, file)


def save_seconds(who: str, url: str, kind: str) -> float:
    state, save = make_state(kind), saver(who, url)
    wake_memory()
    return timed(lambda: save(1, state))


def blocked_seconds(who: str, url: str) -> float:
    import tfio

    state, run = make_state("model"), tfio.CheckpointManager(url)
    run.save(0, {})
    kept = []
    wake_memory()
    if who == "tfio":
        with run:
            return timed(lambda: run.save(1, state, background=True))
    # NumPy's copy is the faster one, as it asks for huge pages.
    copy = (lambda t: t.clone()) if who == "torch clone" else (lambda t: t.numpy().copy())
    return timed(lambda: kept.extend(map(copy, state["model"].values())))


def restore_seconds(who: str, url: str, kind: str) -> float:
    import io

    import fsspec
    import torch

    import tfio

    def load(step: int) -> Any:
        if who == "tfio":
            return tfio.CheckpointManager(url).restore(step)
        fs = fsspec.filesystem("s3", config_kwargs=S3FS_CONFIG, max_concurrency=32)
        return torch.load(io.BytesIO(fs.cat_file(f"{url}/{step}.pt", chunksize=16 * MIB)))

    found = [load(0)]
    wake_memory()
    seconds = timed(lambda: found.append(load(1)))
    assert [tuple(tensor.shape) for tensor in found[1]["model"].values()] == SHAPES[kind]
    return seconds


def run(bench: Bench) -> None:
    def forget(url: str) -> None:
        for key in [key for key in bench.store.objects if f"s3://{key[0]}/{key[1]}".startswith(url)]:
            bench.store.let_go(bench.store.objects.pop(key))

    def remote(work: Callable[..., float], who: str, *args: str) -> float:
        url = f"s3://saves/{uuid.uuid4().hex}"
        try:
            if work is restore_seconds:
                bench.cold(save_seconds, who if who == "tfio" else piped, url, *args)
            return 1000 * bench.cold(work, who, url, *args)
        finally:
            forget(url)

    def compare(title: str, work: Callable[..., float], peers: list[str], *args: str, **how: Any) -> None:
        contenders = {who: functools.partial(remote, work, who, *args) for who in ("tfio", *peers)}
        bench.compare(title, "ms", contenders, better="lower", **how)

    def local(who: str) -> float:
        with scratch() as folder:
            return 1000 * bench.cold(save_seconds, who, str(folder), "model")

    bench.store.buckets.add("saves")
    streamed, piped = "torch.save on s3fs", "torch.save, s3fs pipe"
    compare("Save 512 MiB to the store", save_seconds, [streamed, piped], "model", bar=2)
    copies = ["torch clone", "NumPy copy"]
    compare("A background save of 512 MiB blocks for", blocked_seconds, copies, bar=0.5)
    compare("Restore 512 MiB from the store, cold", restore_seconds, ["torch.load, s3fs"], "model")
    on_disk = {who: functools.partial(local, who) for who in ("tfio", "torch.save, fsync")}
    bench.compare("Save 512 MiB to a local disk", "ms", on_disk, better="lower")
    compare("Save 20,000 small tensors to the store", save_seconds, [streamed], "many")
    compare("Restore 20,000 small tensors, cold", restore_seconds, ["torch.load, s3fs"], "many")
    compare("Save 4 KiB to the store", save_seconds, [streamed], "tiny")
