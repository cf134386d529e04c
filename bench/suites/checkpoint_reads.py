"""Loading and listing checkpoints."""

from __future__ import annotations

import compileall
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.harness import (
    ROOT,
    Bench,
    call,
    generated,
    resident_mib,
    scratch,
    start,
    timed,
    upload,
    wake_memory,
)

MIB = 1 << 20
SIZE = 512 * MIB
SMALL_TENSORS = 100_000
# The fastest of the settings tried. By default it starts eight clients, which is slow on few cores.
RUNAI_TUNED = {
    "RUNAI_STREAMER_CONCURRENCY": "1",
    "RUNAI_STREAMER_S3_MAX_CONNECTIONS": "64",
    "RUNAI_STREAMER_S3_MAX_INFLIGHT_MIB": "512",
}


def model() -> dict[str, Any]:
    """Shaped like a transformer: one 128 MiB table, then 8 layers of 48 MiB with their small vectors."""
    import numpy as np

    shapes = {"embed.weight": (32_768 - 8 * 12, 1024)}
    for layer in range(8):
        widths = {"qkv": (3072, 1024), "out": (1024, 1024), "up": (4096, 1024), "down": (1024, 4096)}
        for name, shape in widths.items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
            shapes[f"layers.{layer}.{name}.bias"] = shape[:1]
        shapes[f"layers.{layer}.norms"] = (3, 1024)
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


def write_safetensors(folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    save_file(model(), folder / "model.safetensors")
    save_file({"one": np.ones(1, np.float32)}, folder / "tiny.safetensors")
    rows = np.random.default_rng(0).random((SMALL_TENSORS, 64), np.float32)
    save_file({f"experts.{n}.weight": row for n, row in enumerate(rows)}, folder / "many.safetensors")


def write_tensorflow(folder: Path) -> None:
    import tensorflow as tf

    for prefix, tensors in {"model": model(), "tiny": {"one": 1.0}}.items():
        names, values = list(tensors), list(tensors.values())
        tf.raw_ops.SaveV2(
            prefix=str(folder / prefix),
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            tensors=values,
        )


def write_pytorch(folder: Path) -> None:
    import torch

    torch.save({name: torch.from_numpy(array) for name, array in model().items()}, folder / "model.pt")
    torch.save({"one": torch.ones(1)}, folder / "tiny.pt")


def load_tfio(url: str, framework: str = "numpy") -> dict[str, Any]:
    import tfio

    with tfio.open_checkpoint(url) as checkpoint:
        return checkpoint.load(framework=framework)


def load_runai(url: str) -> dict[str, Any]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url)
        return dict(streamer.get_tensors())


def load_s3fs(url: str) -> dict[str, Any]:
    import fsspec
    from safetensors.torch import load_file

    with scratch() as folder:
        fsspec.filesystem("s3").get(url, str(folder / "copy"))
        return load_file(folder / "copy")


def load_safetensors(path: str, backend: str = "mmap") -> dict[str, Any]:
    from safetensors.numpy import load_file

    return load_file(path, backend=backend)


def load_safetensors_torch(path: str) -> dict[str, Any]:
    """The library maps the file and reads nothing; the clone makes the tensors resident, as tfio's are."""
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def load_tensorflow(prefix: str) -> dict[str, Any]:
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def load_pytorch(path: str) -> dict[str, Any]:
    import torch

    return torch.load(path)


LOADERS: dict[str, Callable[[str], dict[str, Any]]] = {
    "tfio": load_tfio,
    "tfio, as torch": functools.partial(load_tfio, framework="torch"),
    "Run:ai streamer": load_runai,
    "Run:ai streamer, tuned": load_runai,
    "s3fs get + load_file": load_s3fs,
    "safetensors.numpy": load_safetensors,
    "safetensors.numpy, pread": functools.partial(load_safetensors, backend="pread"),
    "safetensors.torch": load_safetensors_torch,
    "tf.train.load_checkpoint": load_tensorflow,
    "torch.load": load_pytorch,
}


def warmed(who: str, url: str) -> Callable[[str], dict[str, Any]]:
    """Loads the tiny checkpoint beside `url`, so that imports and connecting are not measured."""
    folder, _, name = url.rpartition("/")
    LOADERS[who](f"{folder}/tiny{Path(name).suffix}")
    return LOADERS[who]


def load_seconds(who: str, url: str, size_bytes: int) -> float:
    """Opening and closing are timed too; freeing the tensors is not."""
    load, tensors = warmed(who, url), {}
    wake_memory(4 * SIZE)  # For the tensors, a copy in the page cache, and buffers.
    seconds = timed(lambda: tensors.update(load(url)))
    assert sum(tensor.nbytes for tensor in tensors.values()) == size_bytes
    return seconds


def digest(url: str) -> int:
    import xxhash

    total = xxhash.xxh3_64()
    for _, array in sorted(load_tfio(url).items()):
        total.update(array)
    return total.intdigest()


def memory_growth(url: str, streaming: bool) -> float:
    import tfio

    warmed("tfio", url)
    before = resident_mib("VmRSS")
    with tfio.open_checkpoint(url) as checkpoint:
        if streaming:
            assert sum(map(lambda pair: pair[1].nbytes, checkpoint.stream())) == SIZE  # noqa: C417
        else:
            checkpoint.load()
    return resident_mib("VmHWM") - before


def command_seconds(*arguments: str, env: dict[str, str] | None = None) -> float:
    command, environment = [sys.executable, "-m", *arguments], {**os.environ, **(env or {})}
    return timed(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))


def run(bench: Bench) -> None:
    def inputs(write: Callable[[Path], None]) -> Path:
        return generated(write.__name__.replace("write_", "checkpoint-"), lambda folder: call(write, folder))

    local, tensorflow, pytorch = map(inputs, (write_safetensors, write_tensorflow, write_pytorch))
    remote = upload(bench.store, local, "checkpoints/safetensors")
    url = f"{remote}/model.safetensors"
    runai = {
        "RUNAI_STREAMER_S3_ENDPOINT": bench.store.endpoint,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }

    def seconds(who: str, at: object, size_bytes: int = SIZE) -> float:
        with bench.new_cache() as env:
            env |= runai | (RUNAI_TUNED if who == "Run:ai streamer, tuned" else {})
            return call(load_seconds, who, str(at), size_bytes, env=env)

    def speeds(at: object, *names: str) -> dict[str, Callable[[], float]]:
        return {name: lambda name=name: SIZE / 1e6 / seconds(name, at) for name in names}

    cold = speeds(url, "tfio, as torch", "Run:ai streamer", "s3fs get + load_file")
    bench.compare("Remote 512 MiB safetensors, cold: peers' defaults", "MB/s", cold, bar=2)
    cold = speeds(url, "tfio, as torch", "Run:ai streamer, tuned")
    note = "One client with 64 connections. tfio also fills its disk cache."
    bench.compare("Remote 512 MiB safetensors, cold: tuned peer", "MB/s", cold, bar=2, note=note)

    def warm() -> float:
        with bench.new_cache() as env:
            return SIZE / 1e6 / [call(load_seconds, "tfio", url, SIZE, env=env) for _ in range(2)][1]

    bench.compare("Remote 512 MiB safetensors, warm, new process", "MB/s", {"tfio": warm})

    def shared() -> float:
        before = bench.store.counts["bytes_sent"]
        with bench.new_cache() as env:
            digests = {result() for result in [start(digest, url, env=env) for _ in range(4)]}
        assert digests == {call(digest, str(local / "model.safetensors"))}
        return (bench.store.counts["bytes_sent"] - before) / (local / "model.safetensors").stat().st_size

    bench.compare("4 processes load it at once", "× its bytes", {"tfio": shared}, better="lower", bar=1.02)

    peers = speeds(tensorflow / "model", "tfio", "tf.train.load_checkpoint")
    bench.compare("Local TensorFlow checkpoint", "MB/s", peers, bar=2, note="Both verify checksums.")
    library = [name for name in LOADERS if name.startswith("safetensors.")]
    peers = speeds(local / "model.safetensors", "tfio", *library)
    bench.compare("Local safetensors", "MB/s", peers, bar=0.8, note="Into memory; a lazy map is not timed.")
    peers = speeds(pytorch / "model.pt", "tfio, as torch", "torch.load")
    bench.compare("Local PyTorch checkpoint", "MB/s", peers, note="Only tfio verifies checksums.")

    many = {
        who: functools.partial(seconds, who, local / "many.safetensors", SMALL_TENSORS * 256)
        for who in ("tfio", *library[:2])
    }
    bench.compare("Local safetensors, 100,000 small tensors", "s", many, better="lower")

    prefix = str(tensorflow / "model")
    inspect = ("tensorflow.python.tools.inspect_checkpoint", "--file_name", prefix)
    listers = {
        "tfio": lambda: command_seconds("tfio", "ckpt", "show", prefix),
        "inspect_checkpoint": lambda: command_seconds(*inspect),
    }
    # TensorFlow's bytecode was compiled when it was installed; a checkout's may not be yet.
    for package in ("tfio", "cache"):
        compileall.compile_dir(ROOT / package, quiet=1)
    bench.compare("tfio ckpt show, whole process", "s", listers, better="lower", bar=10)

    def shown_mib() -> float:
        before = bench.store.counts["bytes_sent"]
        with bench.new_cache() as env:
            command_seconds("tfio", "ckpt", "show", url, env=env)
        return (bench.store.counts["bytes_sent"] - before) / MIB

    work, note = "tfio ckpt show: downloaded of 512 MiB", "The block that holds the header."
    bench.compare(work, "MiB", {"tfio": shown_mib}, better="lower", bar=1, note=note)

    for work, streaming, limit, note in [
        ("Memory of a remote 512 MiB load", False, 1024, "The tensors, and the two budgets of 256 MiB."),
        ("Memory of a remote 512 MiB stream", True, 640, "The largest tensor, and the two budgets."),
    ]:
        growth = {"tfio": functools.partial(bench.cold, memory_growth, url, streaming)}
        bench.compare(work, "MiB", growth, better="lower", bar=limit, note=note)
