"""What a manager deletes, and what it never does."""

import math
import os
import shutil

import pytest

from tests.runs.support import files_in, flip, identify, put, save_steps, state_for
from tfio import CheckpointManager
from tfio.fs.storage import Storage

BEST = {"keep_best": 1, "metric": "loss", "mode": "min"}


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        (BEST, [2, 7]),
        ({**BEST, "keep_best": 2, "mode": "max"}, [3, 6, 7]),
        ({**BEST, "keep_last": 2, "keep_every": 5}, [2, 5, 6, 7]),
        ({**BEST, "keep_last": "all"}, [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_a_step_stays_if_any_rule_keeps_it(tmp_path, rules, kept):
    run = save_steps(CheckpointManager(tmp_path, **rules), range(1, 8), [math.nan, 1, math.inf, 1, 4, 5, 2])
    assert run.steps() == kept
    assert len(os.listdir(tmp_path)) == 2 * len(kept) + bool(rules)


@pytest.mark.parametrize(
    "rules",
    [
        {"keep_last": 0},
        {"keep_last": 1.5},
        {"keep_last": True},
        {"keep_every": -1},
        {"keep_best": 1},
        {"keep_best": 1, "metric": "accuracy"},
        {**BEST, "mode": "best"},
        {"keep_last": 1, "metric": "loss"},
    ],
)
def test_unclear_rules_are_refused(tmp_path, rules):
    with pytest.raises((ValueError, TypeError), match=r"keep_|mode"):
        CheckpointManager(tmp_path, **rules)


def test_rotation_goes_by_step_and_never_takes_the_step_just_saved(tmp_path):
    save_steps(CheckpointManager(tmp_path), [800, 900, 1000])
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))
    run = save_steps(CheckpointManager(tmp_path, keep_last=3), [1100])
    assert run.steps() == [900, 1000, 1100]
    with pytest.raises(FileExistsError, match="below the latest step, 1100"):
        run.save(100, state_for(100))
    run.save(100, state_for(100), overwrite=True)
    assert run.steps() == [100, 900, 1000, 1100]


def test_a_restart_rotates_its_own_steps_and_spares_pinned_best_and_foreign_ones(root):
    first = save_steps(CheckpointManager(root, keep_last=9, **BEST), [1, 2, 3, 10, 11], [5, 1, 5, 5, 5])
    first.pin(10)
    foreign = {
        "ckpt-1.index": b"x",
        "step-00000001.json": b"x",
        "step-00000001/model": b"x",
        "last.ckpt": b"x",
    }
    put(root, foreign)
    run = save_steps(CheckpointManager(root, keep_last=2), [12], [5])
    assert (run.steps(), run.pinned_steps(), run.best_step()) == ([2, 10, 11, 12], [10], 2)
    assert foreign.items() <= files_in(root).items()
    with pytest.raises(FileExistsError, match="pinned"):
        run.save(10, {}, overwrite=True)
    with pytest.raises(FileNotFoundError):
        run.pin(1)
    run.unpin(10)
    assert save_steps(run, [13], [5]).steps() == [2, 12, 13]


def test_a_step_that_is_pinned_while_it_is_being_overwritten_stays(root):
    run = save_steps(CheckpointManager(root), [1])
    with pytest.raises(FileExistsError, match="pinned"), run.saving(1, overwrite=True) as url:
        put(url, {"new": "x"})
        CheckpointManager(root).pin(1)
    assert identify(run.restore()) == (1, 0)
    assert not files_in(url)


def test_rules_are_stored_with_the_run_until_replaced(tmp_path):
    save_steps(CheckpointManager(tmp_path, keep_last=1, keep_every=2), [1, 2])
    assert save_steps(CheckpointManager(tmp_path), [3, 4, 5]).steps() == [2, 4, 5]
    assert save_steps(CheckpointManager(tmp_path, keep_every=0), [6]).steps() == [6]
    save_steps(CheckpointManager(tmp_path, keep_last="all"), [7])
    assert save_steps(CheckpointManager(tmp_path), [8]).steps() == [6, 7, 8]


def test_a_misspelt_metric_deletes_nothing(tmp_path, caplog):
    run = save_steps(CheckpointManager(tmp_path, keep_last=1, **{**BEST, "metric": "los"}), [1, 2], [1, 2])
    assert (run.steps(), run.best_step()) == ([1, 2], None)
    assert "no checkpoint has the metric 'los'; they have: loss" in caplog.text


def test_damaged_rules_delete_nothing(tmp_path, caplog):
    save_steps(CheckpointManager(tmp_path, keep_last=3), [1, 2])
    rules = tmp_path / "retention.tfio.json"
    rules.write_text(rules.read_text().replace('"keep_last":3', '"keep_last":1'))
    assert save_steps(CheckpointManager(tmp_path), [3]).steps() == [1, 2, 3]
    assert "retention.tfio.json" in caplog.text


def test_a_broken_step_is_neither_deleted_nor_counted(tmp_path):
    run = save_steps(CheckpointManager(tmp_path), [1, 2, 3, 4])
    flip(tmp_path / "step-00000003.tfio.json", -5)
    shutil.rmtree(run.url_of(4))
    assert save_steps(CheckpointManager(tmp_path, keep_last=2), [5]).steps() == [2, 3, 4, 5]


@pytest.mark.parametrize("rules", [{"keep_last": 2}, BEST], ids=["last", "best"])
def test_a_step_with_a_cut_or_missing_file_pushes_no_sound_one_out(root, rules):
    run = save_steps(CheckpointManager(root), [1, 2, 3, 4], [4, 3, 2, 1])
    put(run.url_of(3), {"state.safetensors": "cut"})
    Storage().remove(f"{run.url_of(4)}/state.json")
    assert CheckpointManager(root, **BEST).best_step() == 2
    assert save_steps(CheckpointManager(root, **rules), [5], [9]).steps() == [2, 3, 4, 5]


def test_files_that_others_put_into_a_step_stay(root, cli):
    run = save_steps(CheckpointManager(root, keep_last=1), [1])
    folder = run.url_of(1)
    put(folder, {"eval/scores.csv": "1"})
    save_steps(run, [2])
    assert cli("ckpt", "prune", root, "--incomplete-older-than", "0s", "--yes").status == 0
    assert files_in(folder) == {"eval/scores.csv": b"1"}


def test_no_link_leads_deletion_out_of_the_run(tmp_path):
    run = save_steps(CheckpointManager(tmp_path / "run"), [1])
    shutil.move(run.url_of(1), tmp_path / "moved")
    os.symlink(tmp_path / "moved", run.url_of(1))
    put(tmp_path / "data", {"file": "x"})
    with run.saving(2) as url:
        os.symlink(tmp_path / "data", f"{url}/linked")
    before = files_in(tmp_path / "moved")
    os.symlink(tmp_path / "run", tmp_path / "alias")
    save_steps(CheckpointManager(tmp_path / "alias", keep_last=1), [3])
    assert len(os.listdir(tmp_path / "run")) == 3
    assert (files_in(tmp_path / "moved"), files_in(tmp_path / "data")) == (before, {"file": b"x"})


def test_a_failure_to_delete_does_not_fail_the_save(store, caplog):
    store.fault = lambda request: 403 if request.method == "DELETE" or "delete" in request.query else None
    run = save_steps(CheckpointManager("s3://b/run", keep_last=1), [1, 2])
    assert (run.steps(), identify(run.restore())) == ([1, 2], (2, 0))
    assert "could not clean up" in caplog.text
    store.fault = None
    assert save_steps(run, [3]).steps() == [3]


@pytest.mark.parametrize(
    ("rules", "cache"),
    [({}, {}), (BEST, {}), ({}, {"disk_size": 0, "memory_size": 0})],
    ids=["last", "best", "no cache"],
)
def test_the_requests_of_a_save_do_not_grow_with_the_run(store, rules, cache):
    run = CheckpointManager("s3://b/run", keep_last=2, keep_every=2, **rules, config={"cache": cache})
    requests = []
    for step in range(14):
        store.counts.clear()
        run.save(step, {}, metrics={"loss": step})
        requests.append(store.counts["requests"])
    assert run.steps() == [0, 2, 4, 6, 8, 10, 12, 13]
    assert requests[-2:] == requests[4:6]
