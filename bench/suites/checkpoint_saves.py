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
STREAMED, PIPED, ON_DISK = "torch.save on s3fs", "torch.save, s3fs pipe", "torch.save, fsync"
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
    if who == ON_DISK:
        with open(path, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
    elif who == PIPED:  # Parallel parts, at the price of a second copy in memory.
        torch.save(state, buffer := io.BytesIO())
        fs.pipe_file(path, buffer.getvalue(), chunksize=16 * MIB)
    else:
        with fs.open(path, "wb") as file:
            torch.save(state, file)


def save_seconds(who: str, url: str, kind: str) -> float:
    state, save = make_state(kind), saver(who, url)
    wake_memory()
    return timed(lambda: save(1, state))


def blocked_seconds(who: str, url: str, kind: str) -> float:
    import tfio

    state, run = make_state(kind), tfio.CheckpointManager(url)
    run.save(0, {})
    kept = []
    wake_memory()
    if who == "tfio":
        with run:
            return timed(lambda: run.save(1, state, background=True))
    # Faster than torch's clone, as NumPy asks for huge pages.
    return timed(lambda: kept.extend(tensor.numpy().copy() for tensor in state["model"].values()))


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
    saved: dict[tuple[bool, str], str] = {}  # The newest save of each kind, by whether tfio wrote it.

    def forget(url: str) -> None:
        for key in [key for key in bench.store.objects if f"s3://{key[0]}/{key[1]}".startswith(url)]:
            bench.store.let_go(bench.store.objects.pop(key))

    def save(who: str, kind: str) -> float:
        if old := saved.get((who == "tfio", kind)):
            forget(old)
        saved[who == "tfio", kind] = url = f"s3://saves/{uuid.uuid4().hex}"
        return bench.cold(save_seconds, who, url, kind)

    def restore(who: str, kind: str) -> float:
        if (who == "tfio", kind) not in saved:
            save(who if who == "tfio" else PIPED, kind)
        return bench.cold(restore_seconds, who, saved[who == "tfio", kind], kind)

    def background(who: str, kind: str) -> float:
        seconds = bench.cold(blocked_seconds, who, "s3://saves/background", kind)
        forget("s3://saves/background")
        return seconds

    def local(who: str, kind: str) -> float:
        with scratch() as folder:
            return bench.cold(save_seconds, who, str(folder), kind)

    def compare(title: str, work: Callable[[str, str], float], kind: str, *peers: str, **how: Any) -> None:
        contenders = {who: lambda who=who: 1000 * work(who, kind) for who in ("tfio", *peers)}
        bench.compare(title, "ms", contenders, better="lower", **how)

    bench.store.buckets.add("saves")
    compare("Save 512 MiB to the store", save, "model", STREAMED, PIPED, bar=2)
    compare("A background save of 512 MiB blocks for", background, "model", "a copy in memory", bar=0.5)
    compare("Restore 512 MiB from the store, cold", restore, "model", "torch.load on s3fs")
    compare("Save 512 MiB to a local disk", local, "model", ON_DISK)
    compare("Save 20,000 small tensors to the store", save, "many", STREAMED)
    compare("Restore 20,000 small tensors, cold", restore, "many", "torch.load on s3fs")
    compare("Save 4 KiB to the store", save, "tiny", STREAMED)
    forget("s3://saves/")
