"""A writer is killed at each of its operations in turn: no part of a file is ever visible."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading

import pytest

from tfio.fs.backends import local_upload
from tfio.fs.backends.upload import Upload, is_unfinished

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

NEW = random.Random(0).randbytes(300_000)


def stream(storage, root):
    with storage.writer(f"{root}/f") as file:
        file.write(NEW[:200_000])
        file.write(NEW[200_000:])


def append(storage, root):
    with storage.writer(f"{root}/f", append=True) as file:
        file.write(NEW)


def update(storage, root):
    with storage.open(f"{root}/f", "r+b") as file:
        file.write(NEW)


BEFORE = {"f": b"old", "source": NEW}
WORK = {
    "stream": (stream, {"f": NEW, "source": NEW}),
    "update": (update, {"f": NEW, "source": NEW}),
    "append": (append, {"f": b"old" + NEW, "source": NEW}),
    "create": (lambda s, root: s.write_bytes(f"{root}/d/g", NEW, exclusive=True), {**BEFORE, "d/g": NEW}),
    "copy": (lambda s, root: s.copy(f"{root}/source", f"{root}/f"), {"f": NEW, "source": NEW}),
    "move": (lambda s, root: s.move(f"{root}/source", f"{root}/f"), {"f": NEW}),
}


def kill_at_each_step(storage, root, name, run):
    """`run(step, action)` runs the action in a child, and gives its exit code."""
    work, after = WORK[name]
    allowed = [BEFORE, after, {**BEFORE, **after}]  # A move may be killed between its copy and its removal.
    for step in itertools.count():
        storage.remove_tree(root, missing_ok=True)
        for file, data in BEFORE.items():
            storage.write_bytes(f"{root}/{file}", data)
        status = run(step, lambda: work(storage, root))
        found = {e.url[len(root) + 1 :]: storage.read_bytes(e) for e in storage.listing(root, recursive=True)}
        assert found in allowed, f"killed at step {step}"
        if status != -signal.SIGKILL:
            assert (status, found == after, step > 0) == (0, True, True)
            return


@pytest.mark.parametrize("unnamed", [True, False])
@pytest.mark.parametrize("name", WORK)
def test_killed_local_writes(storage, tmp_path, monkeypatch, name, unnamed):
    if not unnamed:
        monkeypatch.setattr(local_upload, "_UNNAMED", 0)
    changes = {"open", "write", "fsync", "link", "rename", "unlink", "mkdir", "fchmod", "close"}

    def run(step, action):
        calls = itertools.count()

        def before_call(frame, event, function):
            if event == "c_call" and function.__name__ in changes and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        child = multiprocessing.get_context("fork").Process(
            target=lambda: (sys.setprofile(before_call), action())
        )
        child.start()
        child.join()
        for path in (tmp_path / "root").rglob("*"):
            if is_unfinished(path.name) and local_upload._UNNAMED:
                assert path.read_bytes() == NEW
        return child.exitcode

    kill_at_each_step(storage, f"{tmp_path}/root", name, run)


@pytest.mark.parametrize("name", WORK)
def test_killed_s3_writes(storage, store, monkeypatch, name):
    monkeypatch.setattr(Upload, "part_bytes", 200_000)

    def run(step, action):
        """The child dies once `step` requests have been served, and the next is never served."""
        assert not store.uploads  # Removing the folder has cleared what the last child left.
        requests, started = itertools.count(), threading.Event()
        child = multiprocessing.get_context("fork").Process(target=action)

        def kill(request):
            if next(requests) >= step:
                started.wait()
                child.kill()
                return "reset"

        store.fault = kill
        child.start()
        started.set()
        child.join()
        store.fault = None
        return child.exitcode

    kill_at_each_step(storage, "s3://b/root", name, run)
