"""A quick, seeded run of the fuzzers, and crafted files that pass each stated limit."""

import json
import random
import subprocess
import sys
import time
import tracemalloc

import pytest

import tfio
from bench.harness import ROOT
from tests.checkpoint import bombs, fuzzing, strategies
from tests.checkpoint.bombs import BOMBS, pickled
from tests.checkpoint.fuzzing import PICKLE, pickled_tensor, text, torch_archive
from tests.checkpoint.making import MIB, load, put_folder


@pytest.mark.parametrize("case", fuzzing.CASES, ids=lambda case: case.__name__)
def test_only_documented_errors_come_out(tmp_path, case):
    readable = [fuzzing.exercise(tmp_path, case(random.Random(seed))) for seed in range(400)]
    assert 0 < sum(readable) < len(readable)


def test_the_unmutated_pickle_is_sound(tmp_path):
    assert list(load(put_folder(tmp_path, {"m.pt": torch_archive(PICKLE)}))) == ["w", "t", "p", "m/b"]


@pytest.mark.parametrize("name", strategies.STRATEGIES)
def test_only_documented_errors_come_out_of_generated_files(tmp_path, name):
    readable = strategies.explore(name, tmp_path, 150, 0)
    assert 0 < sum(readable) < len(readable)


@pytest.fixture(scope="module")
def under_a_memory_cap(tmp_path_factory):
    command = [sys.executable, "-m", bombs.__name__, tmp_path_factory.mktemp("bombs")]
    return json.loads(
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, timeout=100).stdout
    )


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_past_a_limit_is_refused_quickly_under_a_memory_cap(under_a_memory_cap, name):
    outcome, processor_seconds = under_a_memory_cap[name]
    assert outcome.startswith("DataLossError") and BOMBS[name][1] in outcome
    assert processor_seconds < 5


@pytest.mark.parametrize("name", bombs.SMALL)
def test_a_small_file_past_a_limit_causes_no_large_allocation(tmp_path, name):
    path = bombs.write(tmp_path, name)
    tracemalloc.start()
    try:
        with pytest.raises(tfio.DataLossError):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("function", [b"c_codecs\nencode\n(", pickled_tensor()[:-2]], ids=["bytes", "tensor"])
def test_a_call_with_many_arguments_can_be_shared(tmp_path, function):
    """It would take minutes to go through the arguments each time."""
    body = b"(" + function + b"N" * 300_000 + b"tRq\0" + b"h\0" * 20_000 + b"t"
    began = time.process_time()
    with tfio.open_checkpoint(put_folder(tmp_path, pickled(body))) as checkpoint:
        assert len(checkpoint) + len(checkpoint.opaque) == 20_001
    assert time.process_time() - began < 10


def test_a_huge_memo_index_and_a_deep_key_cost_nothing(tmp_path):
    body = b"}r\xff\xff\xff\x7f)" + b"\x85" * 200_000 + text("value") + b"s"
    with tfio.open_checkpoint(put_folder(tmp_path, pickled(body))) as checkpoint:
        assert checkpoint.metadata == {"<tuple>": "value"}
