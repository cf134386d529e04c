"""Saves, overwrites, prunes and copies are killed at every operation on the store in turn."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
import threading

import pytest
import safetensors.numpy

from tests.checkpoint.making import load
from tests.runs.support import files_in, identify, put, save_steps, state_for, tensorflow_run, trainer_run
from tfio import CheckpointManager, open_checkpoint
from tfio.checkpoint.converting import convert
from tfio.checkpoint.runs.copying import plan_copy
from tfio.checkpoint.runs.discovery import open_run
from tfio.checkpoint.runs.pruning import carry_out, plan_pruning
from tfio.checkpoint.runs.retention import Retention
from tfio.fs.backends.upload import Upload
from tfio.fs.storage import Storage

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CHANGES = {"os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "open"}


def kill_locally(action, number):
    """Runs an action in a child that gets SIGKILL at its nth change to the disk. False if it got through."""
    if not (child := os.fork()):
        countdown = itertools.count(number, -1)

        def watch(event, arguments):
            changes = event in CHANGES and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if changes and not next(countdown):
                os.kill(os.getpid(), signal.SIGKILL)

        status = 1
        try:
            sys.addaudithook(watch)
            action()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def kill_on_store(store, action, number):
    """Cuts a client off for good at its nth change, which is all that a store sees of a kill."""
    changes, lock = itertools.count(), threading.Lock()
    dead = False

    def fault(request):
        nonlocal dead
        with lock:
            dead = dead or (request.method in ("PUT", "POST", "DELETE") and next(changes) == number)
            return 403 if dead else None

    store.fault = fault
    with contextlib.suppress(PermissionError):
        action()
    store.fault = None
    return dead


def assert_no_file_is_partial(url):
    """Also in the folders of incomplete saves."""
    for name, data in files_in(url).items():
        if name.endswith(".json"):
            json.loads(data)
        elif name.endswith(".safetensors"):
            safetensors.numpy.load(data)


@pytest.fixture
def after_each_kill(root, request, monkeypatch):
    """Yields the URL of a copy of `root/start`, after each way in which an action on it can be cut short."""
    monkeypatch.setattr(Upload, "part_bytes", 700)  # So that the tensors take a multipart upload.
    store = request.getfixturevalue("store") if root.startswith("s3:") else None

    def each(action, least):
        start = files_in(f"{root}/start")
        for number in itertools.count():
            url = f"{root}/{number}"
            if store:
                for name, data in start.items():
                    store.put(f"{url.removeprefix('s3://')}/{name}", data)
                killed = kill_on_store(store, lambda url=url: action(url), number)
            else:
                shutil.copytree(f"{root}/start", url)
                killed = kill_locally(lambda url=url: action(url), number)
            assert_no_file_is_partial(url)
            yield url
            if not killed:
                break
        assert number >= least

    return each


def prune(url, keep_last=None, incomplete_before=0):
    def plan(run):
        return plan_pruning(run, run.saves, Retention(keep_last), incomplete_before)

    carry_out(plan(open_run(Storage(), url)), plan)


def assert_only_whole_steps_remain_after_cleaning(url):
    prune(url, incomplete_before=float("inf"))
    run = CheckpointManager(url)
    assert [identify(run.restore(step))[0] for step in run.steps()] == run.steps()
    assert len(files_in(url).keys() - {"retention.tfio.json"}) == 4 * len(run.steps())


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_a_killed_save_leaves_the_old_or_the_new_step_and_can_be_done_again(
    root, after_each_kill, background
):
    def save(url):
        with CheckpointManager(url, keep_last=1) as run:
            run.save(20, state_for(20), background=background)

    save_steps(CheckpointManager(f"{root}/start"), [10])
    seen = []
    for url in after_each_kill(save, 8):
        run = CheckpointManager(url)
        seen.append(identify(run.restore())[0])
        if seen[-1] == 10:
            first_try = {name.partition("/")[0] for name in files_in(url)}
            run.save(20, state_for(20, 1))
            assert identify(run.restore()) == (20, 1)
            assert run.url_of().rpartition("/")[2] not in first_try
        assert_only_whole_steps_remain_after_cleaning(url)
    assert seen == sorted(seen)
    assert (seen[0], run.steps()) == (10, [20])


def test_a_killed_overwrite_leaves_the_old_or_the_new_version(root, after_each_kill):
    save_steps(CheckpointManager(f"{root}/start", keep_last=1), [10])
    seen = []
    for url in after_each_kill(
        lambda url: CheckpointManager(url).save(10, state_for(10, 1), overwrite=True), 8
    ):
        seen.append(identify(CheckpointManager(url).restore()))
        assert_only_whole_steps_remain_after_cleaning(url)
    assert seen == sorted(seen)
    assert set(seen) == {(10, 0), (10, 1)}


def test_a_killed_writer_inside_saving_leaves_no_file_in_the_next_try(root, after_each_kill):
    def write(url, files):
        with CheckpointManager(url).saving(20) as folder:
            put(folder, files)

    save_steps(CheckpointManager(f"{root}/start"), [10])
    for url in after_each_kill(lambda url: write(url, {"a": "first", "b": "first"}), 4):
        run, expected = CheckpointManager(url), {"a": b"first", "b": b"first"}
        if run.latest_step() == 10:
            write(url, expected := {"a": b"second"})
        assert files_in(run.url_of(20)) == {**expected, ".tfio-attempt": b""}


def test_a_killed_prune_leaves_only_whole_steps(root, after_each_kill):
    save_steps(CheckpointManager(f"{root}/start"), [1, 2, 3])
    for url in after_each_kill(lambda url: prune(url, 1), 4):
        assert identify(CheckpointManager(url).restore()) == (3, 0)
        assert_only_whole_steps_remain_after_cleaning(url)
    assert CheckpointManager(url).steps() == [3]


def test_a_killed_prune_keeps_tensorflows_state_file_true(root, after_each_kill):
    tensorflow_run(f"{root}/start", [1, 2, 3])
    for url in after_each_kill(lambda url: prune(url, 1), 3):
        files = files_in(url)
        assert b'model_checkpoint_path: "ckpt-3"' in files["checkpoint"]
        assert load(url)["w"][0] == 3
        for name in ("ckpt-1", "ckpt-2", "ckpt-3"):
            assert name.encode() not in files["checkpoint"] or f"{name}.index" in files
            assert f"{name}.index" not in files or f"{name}.data-00000-of-00001" in files
    assert len(files) == 3


def test_a_killed_prune_leaves_no_trainer_checkpoint_that_only_looks_complete(root, after_each_kill):
    trainer_run(f"{root}/start", {1: 0.5, 2: 0.5})
    for url in after_each_kill(lambda url: prune(url, 1), 3):
        assert load(url)["w"][0] == 2
        files = files_in(f"{url}/checkpoint-1")
        assert "trainer_state.json" not in files or len(files) == 5
        prune(url, 1, float("inf"))
        assert {name.partition("/")[0] for name in files_in(url)} == {"checkpoint-2"}


def test_a_killed_copy_shows_only_whole_steps_and_can_be_resumed(root, after_each_kill):
    def copy(url):
        plan_copy(Storage(), f"{root}/source", url).carry_out(overwrite=False, on_copied=lambda _: None)

    save_steps(CheckpointManager(f"{root}/start"), [1])
    save_steps(CheckpointManager(f"{root}/source"), [2])
    for url in after_each_kill(copy, 4):
        assert identify(CheckpointManager(url).restore()) in ((1, 0), (2, 0))
        copy(url)
        assert files_in(url) == files_in(f"{root}/start") | files_in(f"{root}/source")


def test_a_killed_copy_of_a_tensorflow_run_leaves_a_latest_checkpoint_that_loads(root, after_each_kill):
    def copy(url):
        plan_copy(Storage(), f"{root}/source", url).carry_out(overwrite=False, on_copied=lambda _: None)

    tensorflow_run(f"{root}/start", [1])
    tensorflow_run(f"{root}/source", [2])
    for url in after_each_kill(copy, 3):
        assert load(url)["w"][0] in (1, 2)
        copy(url)
        assert load(url)["w"][0] == 2


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.index"])
def test_a_killed_conversion_leaves_its_target_whole_or_absent(root, after_each_kill, name):
    def write(url):
        with open_checkpoint(url) as source:
            convert(source, Storage(), f"{url}/out/{name}")

    save_steps(CheckpointManager(f"{root}/start"), [1])
    found = [
        load(f"{url}/out/{name}")["w"][0] if name in files_in(f"{url}/out") else None
        for url in after_each_kill(write, 2)
    ]
    assert set(found) == {None, 10}
