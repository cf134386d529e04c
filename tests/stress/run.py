"""Eight processes read through one small cache while everything around them goes wrong.

    python -m tests.stress.run [--seconds N] [--seed N] [--tls]

The cache is on a small tmpfs, in a mount namespace of the run's own. The seed fixes each actor's choices,
though not how the actors interleave.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from bench.harness import QUIET_CLOUD
from bench.store import Store, self_signed
from tests.stress import worker

PROCESSES = 8
BLOCK_BYTES = 64 << 10
LIMIT_BYTES = 4 << 20
MARGIN_BYTES = PROCESSES * 4 * BLOCK_BYTES  # Far less than the margin that the documentation allows.
UNSHARE = ["unshare", "--map-root-user", "--mount"]


class Run:
    def __init__(self, folder, store, seed):
        self.folder, self.store, self.seed = folder, store, seed
        self.rng, self.store_rng = random.Random(seed), random.Random(-seed)
        self.disk = folder / "disk"
        self.cache = self.disk / "tfio-v1"
        self.done = Counter()
        self.stopped = {}  # Workers, and when each is to go on.
        self.commands = []
        self.errors = open(folder / "errors", "a")  # noqa: SIM115
        (folder / "board").write_bytes(bytes(4096))
        self.board = worker.open_board(folder)
        os.environ.update(
            QUIET_CLOUD,
            AWS_ENDPOINT_URL=store.endpoint,
            TFIO_CACHE_DIRECTORY=str(self.disk),
            TFIO_CACHE_DISK_SIZE=str(LIMIT_BYTES),
            TFIO_CACHE_BLOCK_SIZE=str(BLOCK_BYTES),
            TFIO_CACHE_MEMORY_SIZE=str(8 * BLOCK_BYTES),
            TFIO_FETCH_READAHEAD=str(32 * BLOCK_BYTES),
            TFIO_FETCH_CONNECTIONS="4",
        )
        for key in range(worker.OBJECTS):
            self.overwrite(key)
        store.fault = self.store_fault
        self.workers = [self.start_worker() for _ in range(PROCESSES)]

    def start_worker(self):
        self.done["start"] += 1
        command = [
            sys.executable,
            "-m",
            "tests.stress.worker",
            self.folder,
            f"{self.seed} {self.done['start']}",
        ]
        return subprocess.Popen(command, stderr=self.errors)

    def store_fault(self, request):
        roll = self.store_rng.random()
        if roll < 0.005:
            threading.Event().wait(self.store_rng.uniform(0, 1.5))
        return self.store_rng.choice([503, "reset", "cut"]) if roll > 0.97 else None

    def overwrite(self, key=None):
        key = self.rng.randrange(worker.OBJECTS) if key is None else key
        version = max(self.board[: worker.OBJECTS]) + 1
        with self.store.lock:
            self.store.put(f"stress/{key}", worker.version_bytes(version))
            self.store.objects["stress", str(key)] = self.store.objects["stress", str(key)]._replace(
                etag=f'"{version}"'
            )
        self.board[key] = version

    def kill(self):
        victim = self.workers.pop(self.rng.randrange(PROCESSES))
        assert victim.poll() is None, "a worker failed"
        victim.kill()
        victim.wait()
        self.workers.append(self.start_worker())

    def stop(self):
        victim = self.rng.choice(self.workers)
        victim.send_signal(signal.SIGSTOP)
        self.stopped[victim] = time.monotonic() + self.rng.choice([0.1, 0.1, 0.5, 3])

    def block_files(self):
        return [Path(folder) / name for folder, _, names in os.walk(self.cache / "blocks") for name in names]

    def damage(self, path):
        """Overwrites part of a file, cuts it or deletes it."""
        how = self.rng.choice(["overwrite", "cut", "delete"])
        with open(path, "r+b", buffering=0) as file:
            at = self.rng.randrange(os.fstat(file.fileno()).st_size + 1)
            if how == "overwrite":
                os.pwrite(file.fileno(), self.rng.randbytes(self.rng.choice([1, 5000])), at)
            else:
                file.truncate(at) if how == "cut" else path.unlink()

    def damage_block(self):
        if files := self.block_files():
            self.damage(self.rng.choice(files))

    def damage_ledger(self):
        self.damage(self.cache / "ledger.sqlite")

    def delete_folder(self):
        shutil.rmtree(self.cache, ignore_errors=True)

    def fill_disk(self):
        with open(self.disk / "ballast", "wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass

    def free_disk(self):
        (self.disk / "ballast").unlink()

    def remove(self):
        self.command("rm", f"s3://stress/{self.rng.randrange(worker.OBJECTS)}")

    def flush(self):
        self.command("flush", "--yes")

    def command(self, *arguments):
        # On a full or vanishing disk a command may fail with a message; a traceback fails the run.
        command = [sys.executable, "-m", "tfio", "cache", *arguments]
        self.commands.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=self.errors))

    def used_bytes(self):
        total = 0
        for path in self.block_files():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def step(self, damaging):
        weights = {
            "overwrite": 12,
            "damage_block": 40,
            "free_disk": 12,
            "stop": 5,
            "kill": 3,
            "damage_ledger": 3,
        }
        weights |= {"fill_disk": 3, "remove": 2, "flush": 2, "delete_folder": 1}
        if not damaging:
            weights |= {"damage_block": 0, "damage_ledger": 0, "delete_folder": 0}
        name = self.rng.choices(list(weights), list(weights.values()))[0]
        self.done[name] += 1
        with contextlib.suppress(OSError):
            getattr(self, name)()
        for victim, until in list(self.stopped.items()):
            if time.monotonic() > until:
                victim.send_signal(signal.SIGCONT)
                del self.stopped[victim]
        assert all(process.poll() is None for process in self.workers), "a worker failed"
        used = self.used_bytes()
        self.done["most bytes on disk"] = max(self.done["most bytes on disk"], used)
        assert used <= LIMIT_BYTES + MARGIN_BYTES, f"{used} bytes on disk"

    def go_on(self, seconds, damaging):
        pause, deadline = threading.Event(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.step(damaging)
            pause.wait(0.06)

    def calm_down(self):
        (self.disk / "ballast").unlink(missing_ok=True)
        for process in self.workers:
            process.send_signal(signal.SIGCONT)

    def finish(self):
        self.board[worker.STOP] = 1
        self.calm_down()
        assert [process.wait(2 * worker.HANG_SECONDS) for process in self.workers] == [0] * PROCESSES
        assert {process.wait(worker.HANG_SECONDS) for process in self.commands} <= {0, 1}
        assert "Traceback" not in (self.folder / "errors").read_text()

    def verify(self, *options):
        return subprocess.run(
            [sys.executable, "-m", "tfio", "cache", "verify", *options], capture_output=True, text=True
        )


def stress(folder, seconds, seed, tls):
    context = None
    if tls:
        context, os.environ["AWS_CA_BUNDLE"] = self_signed(folder)
    with Store(latency_seconds=0.001, bytes_per_second=None, tls=context) as store:
        run = Run(folder, store, seed)
        try:
            run.go_on(0.8 * seconds, damaging=True)
            # What was damaged on purpose is mended beside the readers; any damage after that is tfio's own.
            run.calm_down()
            run.verify("--repair")
            run.go_on(0.2 * seconds, damaging=False)
            run.finish()
            assert (checked := run.verify()).returncode == 0, checked.stdout + checked.stderr
            assert run.used_bytes() <= LIMIT_BYTES
        except BaseException:
            print((folder / "errors").read_text()[-20_000:], file=sys.stderr)
            raise
        finally:
            run.board[worker.STOP] = 1
            for process in run.workers + run.commands:
                process.kill()
        counts = {"reads": worker.READS, "changes seen": worker.CHANGES, "forks": worker.FORKS}
        return {name: run.board[slot] for name, slot in counts.items()} | run.done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder is None:
        with tempfile.TemporaryDirectory() as folder:
            again = [sys.executable, "-m", "tests.stress.run", *sys.argv[1:], "--folder", folder]
            sys.exit(subprocess.run([*UNSHARE, *again]).returncode)
    (arguments.folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", arguments.folder / "disk"], check=True)
    print(json.dumps(stress(arguments.folder, arguments.seconds, arguments.seed, arguments.tls)))


if __name__ == "__main__":
    main()
