"""`saving`: other writers, and several ranks, under one commit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs.support import files_in, flip, listed, put, save_steps
from tests.servers import free_port
from tfio import CheckpointManager, DataLossError


def test_another_writers_files_are_committed_together(root):
    run, metrics = save_steps(CheckpointManager(root, keep_last=1), [1]), {}
    files = {"a": b"1", "deep/er/b c%#?.bin": b"22"}
    with run.saving(2, metrics=metrics) as url:
        put(url, files)
        metrics["loss"] = 0.5
        assert run.steps() == [1]
    assert (run.steps(), run.metrics(), run.url_of()) == ([2], {"loss": 0.5}, url)
    assert files_in(url) == {**files, ".tfio-attempt": b""}
    with pytest.raises(ValueError, match=r"url_of\(2\)"):
        run.restore()
    save_steps(run, [3])
    assert not files_in(url)


def test_an_exception_commits_nothing(root):
    run = CheckpointManager(root)
    with pytest.raises(KeyboardInterrupt), run.saving(1) as url:
        put(url, {"a": "1"})
        raise KeyboardInterrupt
    assert not files_in(root)


def test_an_empty_attempt_rotates_nothing_away(root):
    run = save_steps(CheckpointManager(root, keep_last=1), [1])
    with pytest.raises(ValueError, match="nothing was written"), run.saving(2):
        pass
    assert run.steps() == [1]


def test_an_attempt_that_was_pruned_meanwhile_is_not_committed(tmp_path):
    run = CheckpointManager(tmp_path)
    with pytest.raises(DataLossError, match="not committed"), run.saving(1) as url:
        put(url, {"first": "1"})
        shutil.rmtree(url)
        put(url, {"second": "2"})
    assert run.steps() == []


def test_local_files_are_on_disk_before_the_commit(tmp_path, monkeypatch):
    synced, run = set(), CheckpointManager(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda fd: run.steps() or synced.add(os.fstat(fd).st_ino))
    with run.saving(1) as url:
        Path(url, "sub").mkdir()
        Path(url, "sub/file").write_text("x")
    assert {Path(url, name).stat().st_ino for name in ("", "sub", "sub/file")} <= synced


def test_checksums_let_verify_find_damage(root, cli):
    with CheckpointManager(root).saving(1, checksums=True) as url:
        put(url, {"shard": "content", "empty": ""})
    assert cli("ckpt", "verify", root).status == 0
    flip(f"{url}/shard", 2)
    assert cli("ckpt", "verify", root).status == 1


def test_two_ranks_save_with_torch_distributed_checkpoint_and_one_loads(tmp_path, store, cli):
    import torch
    import torch.distributed.checkpoint as dcp

    urls = [str(tmp_path / "run"), "s3://b/run"]
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), *urls]
    ranks = [subprocess.Popen(command, env={**env, "RANK": str(rank)}) for rank in range(2)]
    try:
        assert [rank.wait(150) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for url in urls:
        run = CheckpointManager(url)
        assert list(listed(cli, url)) == ["step-00000002", "step-00000004"]
        state = {"w": torch.zeros(4, 3)}
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(state, checkpoint_id=run.url_of(2))
        assert state["w"].flatten().tolist() == [2.0 * n for n in range(12)]
