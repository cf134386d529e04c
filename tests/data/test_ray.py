import json
import sys
import tempfile

import pytest

from tests.data import jobs, shards


def test_ray_data_reads_on_two_nodes_with_a_cache_each(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    # Ray looks for cloud metadata services and listens on every interface.
    prefix = jobs.without_network()
    if prefix is None:
        pytest.skip("needs a network namespace")
    shards.write(tmp_path / "data", [50] * 8, "parquet")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # The path of a socket has a limited length.
        monkeypatch.setenv("RAY_TMPDIR", short)
        status, output = jobs.run(*prefix, sys.executable, "-m", "tests.data.jobs", "on_ray", tmp_path)
    assert status == 0, output
    found = json.loads((tmp_path / "found").read_text())
    assert sorted(shards.flat(found["mapped"])) == sorted(shards.flat(found["plain"])) == list(range(400))
    assert shards.flat(found["plain"]) != list(range(400))
    assert {row["cache"] for row in found["mapped"]} == {"node-0", "node-1"}
    for node in ("node-0", "node-1"):
        assert any(path.is_file() for path in (tmp_path / node).glob("**/blocks/*/*"))
