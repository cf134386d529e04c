"""`tfio ckpt` on tfio's own runs."""

import math
import os
import sys
import time

import pytest
import typer

from tests.runs.support import (
    files_in,
    flip,
    listed,
    put,
    report,
    save_steps,
    state_for,
    tensorflow_run,
    trainer_run,
)
from tfio import CheckpointManager
from tfio.fs.storage import Storage

BROKEN = "step-00000009.0123456789ab"


def leave_incomplete(url):
    put(f"{url}/{BROKEN}", {".tfio-attempt": "", "state.json": "12345"})


@pytest.fixture
def answer(monkeypatch):
    """Puts a terminal in front of the command, where a function answers its question."""

    def install(function):
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
        monkeypatch.setattr(typer, "confirm", lambda *_, **__: function())

    return install


def test_ls_and_latest_show_steps_sizes_metrics_pins_and_incomplete_saves(root, cli):
    run = CheckpointManager(root, keep_best=3, metric="loss", mode="min")
    save_steps(run, [1, 2], [0.25, math.nan]).pin(2)
    leave_incomplete(root)
    found = report(cli, "ls", root)
    facts = [
        (s["step"], s["status"], s["metrics"], s["best"], s["pinned"], s["latest"])
        for s in found["checkpoints"]
    ]
    assert facts == [
        (1, "complete", {"loss": 0.25}, True, False, False),
        (2, "complete", {"loss": "nan"}, False, True, True),
        (9, "incomplete", {}, False, False, False),
    ]
    size_bytes = sum(len(data) for name, data in files_in(root).items() if name.startswith("step"))
    assert found["total"] == {"checkpoints": 2, "incomplete": 1, "size": size_bytes}
    assert all(abs(saved["time"] - time.time()) < 180 for saved in found["checkpoints"])
    assert found["retention"] == {"keep_best": 3, "metric": "loss", "mode": "min"}
    text = cli("ckpt", "ls", root).out
    assert all(
        part in text for part in ("2 checkpoints and 1 incomplete save", "loss=0.25", "latest, pinned")
    )
    assert report(cli, "latest", root) == found["checkpoints"][1]
    assert cli("ckpt", "latest", root, "--url").out == f"{run.url_of(2)}\n"
    assert BROKEN in cli("ckpt", "latest", root).out


def test_latest_fails_without_a_sound_latest_step(tmp_path, cli):
    assert "missing or empty" in cli("ckpt", "latest", tmp_path).err
    leave_incomplete(tmp_path)
    assert "no complete checkpoint" in cli("ckpt", "latest", tmp_path).err
    save_steps(CheckpointManager(tmp_path), [1, 2])
    flip(tmp_path / "step-00000002.tfio.json", -5)
    result = cli("ckpt", "latest", tmp_path, "--url")
    assert (result.status, result.out) == (1, "")
    assert "step-00000002.tfio.json" in result.err


@pytest.mark.parametrize("options", [[], ["--url"], ["--json"]], ids=str)
def test_latest_names_no_checkpoint_with_a_cut_file(root, cli, options):
    cut = {
        "tfio": save_steps(CheckpointManager(f"{root}/tfio"), [1, 2]).url_of(2) + "/state.safetensors",
        "tf": tensorflow_run(f"{root}/tf", [1, 2]) + "/ckpt-2.data-00000-of-00001",
        "trainer": trainer_run(f"{root}/trainer", {1: 0.5, 2: 0.5}) + "/checkpoint-2/model.safetensors",
    }
    for run, url in cut.items():
        Storage().write_bytes(url, b"cut")
        result = cli("ckpt", "latest", f"{root}/{run}", *options)
        assert (result.status, result.out) == (1, "")
        assert url in result.err


def test_the_latest_url_looks_at_one_step_only(store, cli):
    save_steps(CheckpointManager("s3://b/run"), [1, 2, 3])
    store.counts.clear()
    assert cli("ckpt", "latest", "s3://b/run", "--url").out.startswith("s3://b/run/step-00000003.")
    assert store.counts["requests"] == 3


def test_names_stay_text(tmp_path, cli):
    CheckpointManager(tmp_path / "\x1b[2J*").save(1, {}, metrics={"\x1b[31m\n": 1})
    assert cli("ckpt", "ls", "-r", tmp_path).out.count("\\x1b") == 2


@pytest.mark.parametrize("command", [["rm", "1"], ["prune", "--keep-last", "1"]])
def test_deletion_shows_its_plan_and_needs_consent(root, cli, answer, command):
    run, command = save_steps(CheckpointManager(root), [1, 10]), ["ckpt", command[0], root, *command[1:]]
    before = files_in(root)
    dry, unasked = cli(*command, "--dry-run", "--yes"), cli(*command)
    assert (dry.status, unasked.status) == (0, 1)
    assert "DELETE" in dry.out and "Would delete 1 checkpoint," in dry.out and "--yes" in unasked.err
    (plan,) = report(cli, *command[1:], "--dry-run")["runs"]
    assert ([saved["step"] for saved in plan["delete"]], plan["deleted"]) == ([1], [])

    def decline():
        raise typer.Abort

    answer(decline)
    assert cli(*command).status == 1
    assert files_in(root) == before
    answer(lambda: True)
    assert report(cli, *command[1:])["runs"][0]["deleted"] == ["step-00000001"]
    assert run.steps() == [10]
    assert len(files_in(root)) == 4


def test_what_changes_while_the_question_waits_is_left_alone(tmp_path, cli, answer):
    run = save_steps(CheckpointManager(tmp_path), [1, 2, 3, 4])
    saving = run.saving(5)
    put(saving.__enter__(), {"file": "x"})

    def meanwhile():
        run.pin(1)
        run.save(2, state_for(2, 1), overwrite=True)
        saving.__exit__(None, None, None)

    answer(meanwhile)
    assert "Left 3" in cli("ckpt", "prune", tmp_path, "--keep-last", 1, "--incomplete-older-than", "0s").out
    assert run.steps() == [1, 2, 4, 5]
    assert "file" in files_in(run.url_of(5))


def test_prune_spares_pins_and_the_recorded_best(tmp_path, cli):
    run = CheckpointManager(tmp_path, keep_last=9, keep_best=1, metric="loss", mode="min")
    save_steps(run, range(1, 9), [5, 1, 2, 5, 5, 5, 9, 5]).pin(1)

    def kept(*options):
        (plan,) = report(cli, "prune", tmp_path, "--dry-run", *options)["runs"]
        return {saved["step"]: saved["reason"] for saved in plan["keep"]}

    always = {1: "pinned", 2: "recorded best", 8: "latest"}
    assert kept("--keep-last", 2) == always | {7: "last 2", 8: "last 2"}
    assert kept("--keep-every", 3) == always | {3: "every 3", 6: "every 3"}
    assert kept("--keep-best", 2) == always | {3: "best loss"}
    assert kept("--keep-best", 1, "--metric", "loss", "--mode", "max") == always | {7: "best loss"}
    assert len(kept()) == 8
    for options, cause in [
        (["--keep-best", 1, "--metric", "other"], "--mode"),
        (["--keep-best", 1, "--metric", "other", "--mode", "max"], "they have: loss"),
        (["--keep-last", 0], "--keep-last"),
        (["--keep-last", 1, "--metric", "loss"], "--keep-best"),
        (["--incomplete-older-than", "soon"], "duration"),
        (["--incomplete-older-than", "7"], "unit"),
    ]:
        result = cli("ckpt", "prune", tmp_path, "--yes", *options)
        assert result.status and cause in result.err
    assert len(run.steps()) == 8


def test_prune_without_options_applies_the_stored_rules(tmp_path, cli):
    run = save_steps(CheckpointManager(tmp_path, keep_last=1), [1])
    run.pin(1)
    save_steps(run, [2]).unpin(1)
    assert "Nothing to delete" in cli("ckpt", "prune", tmp_path, "--incomplete-older-than", "1d").out
    assert cli("ckpt", "prune", tmp_path, "-y").status == 0
    assert run.steps() == [2]


def test_incomplete_saves_go_only_by_age(tmp_path, cli):
    save_steps(CheckpointManager(tmp_path), [1])
    leave_incomplete(tmp_path)
    os.utime(tmp_path / BROKEN / ".tfio-attempt", (0, 0))
    cli("ckpt", "prune", tmp_path, "--keep-last", 1, "-y")
    cli("ckpt", "prune", tmp_path, "--incomplete-older-than", "1h", "-y")
    assert BROKEN in listed(cli, tmp_path)
    os.utime(tmp_path / BROKEN / "state.json", (0, 0))
    cli("ckpt", "prune", tmp_path, "--incomplete-older-than", "1h", "-y")
    assert list(listed(cli, tmp_path)) == ["step-00000001"]


def test_pruning_an_incomplete_save_ends_its_upload(store, cli):
    leave_incomplete("s3://b/run")
    store.uploads["id"] = ("b", f"run/{BROKEN}/state.safetensors", {})
    assert cli("ckpt", "prune", "s3://b/run", "--incomplete-older-than", "0s", "-y").status == 0
    assert (store.objects, store.uploads) == ({}, {})


def test_the_files_of_an_unreadable_manifest_are_not_taken_for_residue(tmp_path, cli):
    save_steps(CheckpointManager(tmp_path), [1, 2])
    flip(tmp_path / "step-00000002.tfio.json", -5)
    options = "--keep-last", 1, "--incomplete-older-than", "0s", "-y"
    assert "Nothing to delete" in cli("ckpt", "prune", tmp_path, *options).out


def test_pin_unpin_and_rm_take_steps_names_and_urls(root, cli):
    run = save_steps(CheckpointManager(root), [1, 2, 3, 4])
    leave_incomplete(root)
    assert report(cli, "pin", root, "1", "latest") == {"pinned": ["step-00000001", "step-00000004"]}
    cli("ckpt", "pin", run.url_of(2))
    assert run.pinned_steps() == [1, 2, 4]
    for arguments, cause in [
        ([root, 3, 1], "pinned"),
        ([root, 3, 7], "no checkpoint '7'"),
        ([root], "its steps"),
    ]:
        assert cause in cli("ckpt", "rm", *arguments, "-y").err
    assert cli("ckpt", "rm", f"{root}/3", "-y").status == 1
    assert len(run.steps()) == 4
    cli("ckpt", "unpin", root, "step-00000001")
    cli("ckpt", "rm", f"{root}/step-00000001", "-y")
    cli("ckpt", "rm", root, 3, BROKEN, "-y")
    assert list(listed(cli, root)) == ["step-00000002", "step-00000004"]


def test_many_runs_of_any_layout_with_totals(root, cli):
    save_steps(CheckpointManager(f"{root}/a"), [1, 2])
    tensorflow_run(f"{root}/a/inner/tf", [1, 2, 3])
    trainer_run(f"{root}/b/out", {5: 1.0, 10: 2.0})
    put(root, {"data/shard.index": "x", "data/checkpoint-1/notes": "x"})
    found = report(cli, "ls", "-r", root)
    assert [run["layout"] for run in found["runs"]] == ["tfio", "tensorflow", "trainer"]
    size_bytes = sum(run["total"]["size"] for run in found["runs"])
    assert found["total"] == {"runs": 3, "checkpoints": 7, "incomplete": 0, "size": size_bytes}
    assert "Total: 7 checkpoints in 3 runs" in cli("ckpt", "ls", "-r", root).out
    assert "Deleted 4 checkpoints in 3 runs" in cli("ckpt", "prune", "-r", root, "--keep-last", 1, "-y").out
    assert report(cli, "ls", "-r", root)["total"]["checkpoints"] == 3
    assert len(files_in(f"{root}/data")) == 2


def test_many_runs_follow_no_link_and_go_on_past_a_broken_run(tmp_path, cli):
    outside = save_steps(CheckpointManager(tmp_path / "outside"), [1, 2])
    inside = save_steps(CheckpointManager(tmp_path / "all/good"), [1, 2])
    put(tensorflow_run(tmp_path / "all/bad", [1]), {"checkpoint": "<html>"})
    os.symlink(tmp_path / "outside", tmp_path / "all/link")
    result = cli("ckpt", "prune", "-r", tmp_path / "all", "--keep-last", 1, "-y")
    assert (result.status, outside.steps(), inside.steps()) == (1, [1, 2], [2])
    assert "HTML" in result.err
    assert cli("ckpt", "ls", "-r", tmp_path / "misspelt").status == 1
