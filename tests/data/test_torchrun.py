import json
import socket
import sys

import numpy as np
import pytest

import tfio
from tests.data import jobs, shards


def test_a_job_of_two_ranks_is_killed_and_resumed(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    url = shards.write(tmp_path / "data", [30, 3, 1, 23], "tfrecord")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def launch(die_at):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = [
                "--master-addr=127.0.0.1",
                f"--master-port={free.getsockname()[1]}",
                "--local-addr=127.0.0.1",
            ]
        torchrun = [
            *(jobs.without_network() or ()),
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *meeting,
        ]
        status, output = jobs.run(*torchrun, "-m", "tests.data.jobs", "train", url, tmp_path, die_at)
        assert (status != 0) == bool(die_at) and "Signal 9" * bool(die_at) in output, output
        return [json.loads((tmp_path / f"notes-{die_at}-{rank}").read_text()) for rank in range(2)]

    killed, resumed = launch(7), launch(0)

    # The unbroken run, worked out here.
    expected = []
    for rank in range(2):
        options = {"batch_size": 4, "shuffle": True, "shuffle_buffer": 1000, "rank": rank, "world_size": 2}
        loader = tfio.Dataset(url, features=shards.FEATURES, **options).to_torch(2)
        expected.append(shards.batches(loader) + shards.batches(loader))
    weight = 0.0
    for step, pair in enumerate(zip(*expected, strict=True), 1):
        weight -= 0.1 * np.mean(
            [np.mean(2 * (weight * x - 1) * x) for x in (np.array(ids) / 50 for ids in pair)]
        )
        for notes, steps in ((killed, range(1, 8)), (resumed, range(6, 17))):
            found = [own.get(str(step)) for own in notes]
            assert found == (
                [[ids, pytest.approx(weight, rel=1e-4)] for ids in pair] if step in steps else [None] * 2
            )
    assert step == 16

    assert [len(own["scanned"]) for own in killed] == [2, 2]
    assert not set(killed[0]["scanned"]) & set(killed[1]["scanned"])
    for own in killed:
        assert "distributed=True" in own["unsaid"]
        assert "the ranks see different files" in own["different"]
        assert "data/none" in own["missing"]
