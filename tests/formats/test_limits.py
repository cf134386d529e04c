import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REFUSALS = {
    "long.tfrecord": "DataLossError: .*over the limit of 2000000000",
    "long.tfrecord.gz": "DataLossError: .*over the limit of 2000000000",
    "claimed.tfrecord.gz": "DataLossError: .*cut short",
    "names.tfrecord": "FeatureError: .*over 65536 features",
    "member.tar": "DataLossError: .*over the limit of 1073741824",
    "member.tar.gz": "DataLossError: .*over the limit of 1073741824",
    "claimed.tar.gz": "DataLossError: .*cut short",
    "sample.tar": "DataLossError: .*a sample is over the limit of 1073741824",
    "pax.tar": "DataLossError: .*over the limit of 1048576",
    "headers.tar": "DataLossError: .*extended headers are over the limit of 2097152",
    "fields.tar": "DataLossError: .*over 4096 different extensions",
    "nested.jsonl": "DataLossError: .*nested more than 64 deep",
    "header.npy": "DataLossError: .*not a .npy file",
    "window.txt.xz": "DataLossError: .*window over the limit",
    "window.txt.zst": "DataLossError: .*window over the limit",
    "many.bin": "ValueError: .*over the limit of 137,438,953,472",
    "range-{0..99999999999..2}": "ValueError: .*the limit is 10,000,000",
    "list-" + "{a,b}" * 24: "ValueError: .*the limit is 10,000,000",
    "open-quote.csv.gz": "DataLossError: .*line 3.* over the limit of 4194304 lines",
    "endless.txt": "DataLossError: .*over the limit of 268435456",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_input_past_each_limit_is_refused_under_a_memory_cap(tmp_path):
    # Arrow's own allocator and glibc's arenas reserve address space by the GiB, which would hide the cap.
    environment = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-m", "tests.formats.limits", tmp_path]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, timeout=100))
    assert found.keys() == REFUSALS.keys()
    assert {name: text for name, text in found.items() if not re.match(REFUSALS[name], text)} == {}
