"""Every `tfio` command, with inputs for it and a way to press Ctrl-C while it waits or works."""

from __future__ import annotations

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bench.harness import upload
from bench.store import Store

TFIO = [sys.executable, "-m", "tfio"]
LEDGER, SETTINGS = "ledger", "settings"
COMMANDS = {
    "ls -r s3://b/data": "LIST",
    "stat s3://b/data/0.tfrecord": "HEAD",
    "cat s3://b/model.safetensors": "GET",
    "cp -r s3://b/data down": "GET",
    "cp inputs/model.safetensors s3://b/up": "PUT",
    "mv s3://b/model.safetensors s3://b/moved": "PUT",
    "rm -r s3://b/data": "POST",
    "cache stats": LEDGER,
    "cache ls": LEDGER,
    "cache warm s3://b/data": "GET",
    "cache rm s3://b/data": LEDGER,
    "cache prune": LEDGER,
    "cache flush --yes": LEDGER,
    "cache verify": LEDGER,
    "data scan s3://b/data --epochs 3": "GET",
    "data head s3://b/data/{0..3}.tfrecord": "GET",
    "data schema s3://b/data": "GET",
    "data verify s3://b/data": "GET",
    "data index s3://b/data": "PUT",
    "ckpt ls s3://b/run": "GET",
    "ckpt latest s3://b/run": "GET",
    "ckpt show s3://b/run --stats": "GET",
    "ckpt verify s3://b/run": "GET",
    "ckpt diff s3://b/run s3://b/model.safetensors": "GET",
    "ckpt cp s3://b/run s3://b/copy": "PUT",
    "ckpt convert s3://b/model.safetensors s3://b/model.npz": "PUT",
    "ckpt pin s3://b/run 2": "PUT",
    "ckpt unpin s3://b/run 1": "LIST",
    "ckpt rm s3://b/run 2 --yes": "GET",
    "ckpt prune s3://b/run --keep-last 1 --yes": "GET",
    "ckpt graph s3://b/saved_model.pb": "GET",
    "config show": SETTINGS,
    "config check": SETTINGS,
    "tune --trace trace": "GET",
}
"""Each with something that it is sure to wait for: a kind of request, the ledger or its settings file."""


class Ending(NamedTuple):
    status: int
    seconds: float
    """From Ctrl-C to the end of the process."""
    errors: str


def make_inputs(folder: Path, size_bytes: int) -> None:
    """A dataset, a run and a model, each of about this size."""
    import numpy as np
    from safetensors.numpy import save_file

    import tfio

    for shard in range(4):
        with tfio.RecordWriter(folder / "data" / f"{shard}.tfrecord") as writer:
            for number in range(size_bytes // 4 // 10_000):
                writer.write({"label": number, "image": os.urandom(10_000)})
    run = tfio.CheckpointManager(folder / "run")
    for step in (1, 2, 3):
        state = {f"w{number}": np.full(size_bytes // 64, step, "f4") for number in range(16)}
        run.save(step, state)
    run.pin(1)
    save_file(state, folder / "model.safetensors")
    (folder / "saved_model.pb").write_bytes(bytes(100))


def lay_out(store: Store, inputs: Path, folder: Path) -> None:
    """Makes the commands' inputs appear in the store and in a working folder."""
    upload(store, inputs, "b")
    (folder / "inputs").symlink_to(inputs)


def make_trace(folder: Path) -> None:
    """For `tfio tune`, in a working folder that is laid out."""
    job = [*TFIO, "cat", "s3://b/model.safetensors"]
    env = {**os.environ, "TFIO_TRACE": "trace", "TFIO_CACHE_DISK_SIZE": "0"}
    subprocess.run(job, cwd=folder, env=env, stdout=subprocess.DEVNULL, check=True)


@contextmanager
def stalling(store: Store, method: str) -> Iterator[Callable[[int], bool]]:
    """From the first request of a kind, the store answers nothing."""
    stalled, over = threading.Event(), threading.Event()

    def stall(request: object) -> str | None:
        if request.method == method:
            stalled.set()
        return "reset" if stalled.is_set() and over.wait() else None

    store.fault = stall
    try:
        yield lambda _: stalled.is_set()
    finally:
        store.fault = None
        over.set()


@contextmanager
def locking(cache_folder: Path) -> Iterator[Callable[[int], bool]]:
    """Holds the ledger, as a stopped process would."""
    from tfio_cache import BlockCache

    cache = BlockCache(cache_folder)
    cache.disk.usage()
    path = Path(cache.disk.folder.path, "ledger.sqlite")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield lambda pid: _has_open(pid, path.with_name("locks"))


@contextmanager
def piping(folder: Path) -> Iterator[Callable[[int], bool]]:
    """The settings file is a pipe that nobody writes to."""
    os.mkfifo(path := folder / "piped.toml")
    with open(path, "r+b", buffering=0):
        yield lambda pid: _has_open(pid, path)


def _has_open(pid: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return any(link.readlink() == path for link in Path(f"/proc/{pid}/fd").iterdir())
    return False


def interrupt(command: str, folder: Path, ready: Callable[[int], bool], env: dict[str, str]) -> Ending | None:
    """Presses Ctrl-C once `ready(pid)` holds. None if the command ends before that."""
    with subprocess.Popen(
        [*TFIO, *command.split()],
        cwd=folder,
        env={**os.environ, **env},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            while not ready(child.pid):
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.005)
                    return None
            child.send_signal(signal.SIGINT)
            began = time.perf_counter()
            errors = child.communicate(timeout=20)[1]  # Sooner than any wait would give up by itself.
            return Ending(child.returncode, time.perf_counter() - began, errors)
        finally:
            child.kill()


def interrupt_waiting(command: str, wait: str, store: Store, folder: Path) -> Ending | None:
    """Presses Ctrl-C while the command waits for a kind of request, the ledger or its settings."""
    env = {"TFIO_CACHE_DIRECTORY": str(folder / "cache")}
    if command.startswith("tune"):
        make_trace(folder)
    if wait == SETTINGS:
        obstacle, command = piping(folder), f"--config piped.toml {command}"
    else:
        obstacle = locking(folder / "cache") if wait == LEDGER else stalling(store, wait)
    with obstacle as ready:
        return interrupt(command, folder, ready, env)
