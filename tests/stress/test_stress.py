import json
import os
import shutil
import subprocess
import sys

import pytest

from bench.harness import ROOT
from tests.stress.run import UNSHARE


@pytest.mark.timeout(400)
def test_no_wrong_byte_hang_or_stray_error_under_stress():
    allowed = shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0
    if not allowed and not os.environ.get("TFIO_TEST_ALL_SERVERS"):
        pytest.skip("needs a mount namespace for its tmpfs")
    done = subprocess.run(
        [sys.executable, "-m", "tests.stress.run"], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    counts = json.loads(done.stdout)
    assert counts["reads"] > 100
    assert all(
        counts[name] for name in ("kill", "stop", "overwrite", "damage_block", "damage_ledger", "fill_disk")
    )
