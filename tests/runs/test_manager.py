"""Saving, restoring and watching a run."""

import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import tfio
from tests.runs.support import files_in, flip, identify, listed, put, save_steps, state_for
from tfio import CheckpointManager, DataLossError
from tfio.checkpoint import manager


@pytest.mark.parametrize("root", ["local", "s3", "memory", "server"], indirect=True)
def test_a_run_from_start_to_end(root):
    run = CheckpointManager(root, keep_last=2)
    assert (run.steps(), run.latest_step()) == ([], None)
    with pytest.raises(FileNotFoundError, match="no complete step"):
        run.restore()
    save_steps(run, [0, 9, 10], [3, 2, 1])
    run.save(10, state_for(10, 1), overwrite=True, metrics={"loss": np.float32(0.5)})
    assert (run.steps(), run.latest_step(), run.metrics()) == ([9, 10], 10, {"loss": 0.5})
    assert (identify(run.restore()), identify(run.restore(9))) == ((10, 1), (9, 0))
    assert len(files_in(root)) == 2 * 4 + 1
    with pytest.raises(FileNotFoundError, match="no complete step 0"):
        run.restore(0)


def test_saving_at_or_below_the_latest_step_needs_overwrite(root):
    run = save_steps(CheckpointManager(root), [5])
    before = files_in(root)
    for step, how in [(5, {}), (4, {}), (5, {"background": True})]:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            run.save(step, {}, **how)
    with pytest.raises(FileExistsError, match="overwrite=True"), run.saving(5):
        pass
    run.wait()
    assert files_in(root) == before


@pytest.mark.parametrize("step", [-1, 1.0, "1", True, None, 1 << 63])
def test_a_step_is_a_whole_number(tmp_path, step):
    with pytest.raises((TypeError, ValueError), match="step must be"):
        CheckpointManager(tmp_path).save(step, {})


@pytest.mark.parametrize("metrics", [{"loss": "0.1"}, {"loss": None}, {1: 2}, {"loss": np.ones(2)}])
def test_a_metric_is_one_number(tmp_path, metrics):
    with pytest.raises(TypeError, match="one number"):
        CheckpointManager(tmp_path).save(1, {}, metrics=metrics)


def test_steps_are_ordered_as_numbers(tmp_path):
    steps = [0, 99_999_999, 100_000_000, (1 << 63) - 1]
    run = CheckpointManager(tmp_path)
    for step in steps:
        run.save(np.int64(step), step)
    assert (run.steps(), run.restore()) == (steps, steps[-1])


def test_a_file_is_no_run(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"x")
    with pytest.raises(NotADirectoryError):
        CheckpointManager(tmp_path / "model.pt").latest_step()


def test_a_store_that_refuses_is_not_an_empty_run(store):
    store.fault = lambda request: 403
    with pytest.raises(PermissionError):
        CheckpointManager("s3://b/run").latest_step()


@pytest.mark.parametrize("root", ["local", "s3", "server"], indirect=True)
def test_of_two_writers_of_one_step_one_wins(root):
    with pytest.raises(FileExistsError, match="another writer"), CheckpointManager(root).saving(1) as url:
        put(url, {"mine": "x"})
        save_steps(CheckpointManager(root), [1])
    assert identify(CheckpointManager(root).restore()) == (1, 0)
    assert len(files_in(root)) == 4


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_commit_whose_reply_is_lost_still_counts(store, overwrite):
    store.fault = lambda request: "cut" if request.method == "PUT" and "tfio.json" in request.key else None
    run = CheckpointManager("s3://b/run", storage_options={"config_kwargs": {"retries": {"max_attempts": 0}}})
    run.save(1, state_for(1), overwrite=overwrite)
    assert identify(run.restore()) == (1, 0)


def test_a_failed_save_leaves_nothing(store):
    store.fault = lambda request: 403 if request.key.endswith("state.json") else None
    with pytest.raises(PermissionError):
        CheckpointManager("s3://b/run").save(1, np.zeros(3 << 20))
    assert not store.objects
    assert not store.uploads


def test_a_save_whose_commit_is_in_doubt_keeps_its_files(store, cli):
    store.fault = lambda request: 403 if "tfio.json" in request.key else None
    with pytest.raises(PermissionError):
        CheckpointManager("s3://b/run").save(1, state_for(1))
    assert [saved["status"] for saved in listed(cli, "s3://b/run").values()] == ["incomplete"]


def test_latest_step_sees_another_clients_changes_at_once(store):
    config = {"cache": {"directory": os.environ["TFIO_CACHE_DIRECTORY"], "stat_max_age": "never"}}
    watcher = CheckpointManager("s3://b/run", config=config)
    other = CheckpointManager("s3://b/run", config={"cache": {"disk_size": 0}})
    save_steps(other, [1])
    assert identify(watcher.restore()) == identify(watcher.restore(1)) == (1, 0)
    other.save(1, state_for(1, 1), overwrite=True)
    assert identify(watcher.restore(1)) == (1, 1)
    save_steps(other, [2])
    assert watcher.latest_step() == 2
    with tfio.open_checkpoint("s3://b/run", config=config) as opened:
        assert opened["w"][0] == 20


def test_restore_moves_on_if_its_step_is_rotated_away(store):
    trainer = save_steps(CheckpointManager("s3://b/run", keep_last=1), [1])

    def rotate_once(request):
        if request.key.endswith("state.safetensors") and request.method == "GET":
            store.fault = None
            save_steps(trainer, [2])

    store.fault = rotate_once
    assert identify(CheckpointManager("s3://b/run").restore()) == (2, 0)


@pytest.mark.parametrize(
    ("name", "offset"),
    [
        ("state.safetensors", -1),
        ("state.safetensors", 10),
        ("state.json", 100),
        ("../step-00000002.tfio.json", -5),
    ],
)
def test_damage_is_found_and_no_older_step_stands_in(tmp_path, name, offset):
    run = save_steps(CheckpointManager(tmp_path), [1, 2])
    flip(f"{run.url_of(2)}/{name}", offset)
    with pytest.raises(DataLossError, match=name.removeprefix("../")):
        run.restore()
    with pytest.raises(DataLossError), tfio.open_checkpoint(tmp_path) as opened:
        opened.load()
    assert identify(run.restore(1)) == (1, 0)
    run.save(2, state_for(2, 1), overwrite=True)
    assert identify(run.restore()) == (2, 1)


def test_a_missing_or_cut_file_is_named(tmp_path):
    run = save_steps(CheckpointManager(tmp_path), [1, 2])
    os.unlink(f"{run.url_of(1)}/state.json")
    os.truncate(f"{run.url_of(2)}/state.safetensors", 100)
    with pytest.raises(DataLossError, match=r"state\.json.*missing"):
        run.restore(1)
    with pytest.raises(DataLossError, match="the file has 100"):
        run.restore(2)


@pytest.mark.parametrize("name", ["tfio.json", "state.json", "state.safetensors"])
def test_damage_in_transit_is_fetched_again(store, name):
    run = save_steps(CheckpointManager("s3://b/run"), [1])
    flips = ["flip"]
    store.fault = lambda r: flips.pop() if flips and r.method == "GET" and r.key.endswith(name) else None
    assert identify(run.restore()) == (1, 0)
    assert not flips


def test_open_checkpoint_takes_a_run_or_a_step(root):
    run = save_steps(CheckpointManager(root), [1, 2])
    urls = {root: 20, f"{root}/step-00000001": 10, f"{root}/step-00000001.tfio.json": 10, run.url_of(1): 10}
    for url, value in urls.items():
        with tfio.open_checkpoint(url) as opened:
            assert opened["w"][0] == value
            assert not opened.verify().unchecked


def test_a_run_copied_to_a_bucket_loads_and_opening_it_changes_nothing(tmp_path, store):
    save_steps(CheckpointManager(tmp_path), [1, 2, 3])
    put("s3://b/run", {**files_in(tmp_path), "step-00000000.0123456789ab/theirs": "x", "4/theirs": "x"})
    store.log.clear()
    run = CheckpointManager("s3://b/run", keep_last=1)
    assert (run.steps(), identify(run.restore())) == ([1, 2, 3], (3, 0))
    assert {request.method for request in store.log} <= {"GET", "HEAD", "LIST"}
    save_steps(run, [4])
    assert run.steps() == [4]
    assert {"step-00000000.0123456789ab/theirs", "4/theirs"} <= files_in("s3://b/run").keys()


@pytest.mark.parametrize("copy_file", [shutil.copy, os.symlink])
def test_rotating_a_copy_leaves_the_original_alone(tmp_path, copy_file):
    save_steps(CheckpointManager(tmp_path / "a", keep_last=5), [1, 2])
    before = files_in(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=copy_file)
    copy = CheckpointManager(tmp_path / "b", keep_last=1)
    copy.save(2, state_for(2, 1), overwrite=True)
    assert save_steps(copy, [3]).steps() == [3]
    assert files_in(tmp_path / "a") == before


def test_a_background_save_returns_before_the_upload_with_a_snapshot(store):
    go_on = threading.Event()
    store.fault = lambda request: None if request.method != "PUT" or go_on.wait(30) else 500
    state = state_for(1)
    with CheckpointManager("s3://b/run") as run:
        run.save(1, state, background=True)
        state["w"][:] = state["step"] = -1
        assert run.steps() == pickle.loads(pickle.dumps(run)).steps() == []
        go_on.set()
    assert identify(CheckpointManager("s3://b/run").restore()) == (1, 0)


@pytest.mark.parametrize(
    "then", [lambda run: run.wait(), lambda run: run.save(2, {}), lambda run: run.restore()]
)
def test_a_background_failure_surfaces_once(store, caplog, then):
    store.fault = lambda request: 403 if request.key.endswith(".safetensors") else None
    run = CheckpointManager("s3://b/run")
    run.save(1, state_for(1), background=True)
    with pytest.raises(PermissionError) as caught:
        then(run)
    assert "background save of step 1" in caught.value.__notes__[0]
    assert "background save of step 1" in caplog.text
    store.fault = None
    assert save_steps(run, [1]).steps() == [1]


def test_a_background_save_is_finished_at_exit_and_ignored_by_a_forked_child(store):
    code = """
import os, numpy, tfio
run = tfio.CheckpointManager("s3://b/run")
run.save(1, numpy.ones(3 << 20), background=True)
if not os.fork():
    run.wait()
    os._exit(0)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert CheckpointManager("s3://b/run").restore().sum() == 3 << 20


def test_wait_for_new_gives_each_latest_step_once(tmp_path, monkeypatch):
    now, coming = [0.0], {10: [1], 15: [2, 3]}

    def sleep(seconds):
        now[0] += seconds
        save_steps(CheckpointManager(tmp_path), coming.pop(now[0], []))

    monkeypatch.setattr(manager, "sleep", sleep)
    monkeypatch.setattr(manager, "monotonic", lambda: now[0])
    run = CheckpointManager(tmp_path)
    assert list(iter(lambda: run.wait_for_new(timeout=12), None)) == [1, 3]
    assert now == [27]
    assert (run.wait_for_new(2, timeout=0), run.wait_for_new(3, timeout=0)) == (3, None)


def test_a_steps_two_files_are_sent_at_once_and_neither_outlasts_a_failure(store):
    both = threading.Barrier(2, timeout=30)

    def fail_the_tensors(request):
        if request.method == "PUT" and "/state." in request.key:
            both.wait()
            return 403 if request.key.endswith(".safetensors") else None

    store.fault = fail_the_tensors
    with pytest.raises(PermissionError):
        CheckpointManager("s3://b/run").save(1, state_for(1))
    assert (store.objects, both.broken) == ({}, False)
