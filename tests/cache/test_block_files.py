"""The block file's format, and its parser."""

import json
import os
import struct
import subprocess
import sys

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.cache.support import KIB, Origin, assert_accounts_match, block_files, content
from tfio_cache import BlockCache, blockfile, inspection
from tfio_cache.keys import Version, block_name

BLOCK = 64 * KIB


def test_block_format_1_is_read_as_it_was_written(tmp_path):
    (tmp_path / "block").write_bytes(
        bytes.fromhex(
            "68699a6eead7bb00232a9a6eead7bb00232a5b2261222c2022222c20227631222c20322c2031365d000000000000"
            "f03f000000000000004000000000000000000200000000000000160000007466696f626c6b317ea9ab2e012822a5"
        )
    )
    found = blockfile.describe(f"{tmp_path}/", "block", verify=True)
    assert found == (Version("a", "", "v1", 2, 16), 0, 1.0, 2.0)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    edits=st.lists(st.tuples(st.integers(-200, 200), st.binary(min_size=1, max_size=9)), max_size=3),
    cut=st.integers(0, 100),
)
def test_a_mutated_block_file_is_refused_or_right(tmp_path_factory, edits, cut):
    path, data = tmp_path_factory.getbasetemp() / "mutated", content(20_000)
    key = Version("a", "", "v1", len(data), BLOCK).encode()
    with path.open("wb") as file:
        blockfile.write(file.fileno(), memoryview(data), key, 0, 1.0, 2.0)
    sound = path.read_bytes()
    mutated = bytearray(sound[: len(sound) - max(0, cut - 80)])
    for at, replacement in edits:
        at %= len(mutated)
        mutated[at : at + len(replacement)] = replacement
    path.write_bytes(mutated)
    try:
        blockfile.describe(f"{path.parent}/", path.name, verify=True)
    except blockfile.DamagedBlockError:
        assert mutated != sound
    else:
        assert mutated == sound


fields = st.sampled_from(["a", "", "\ud800", 0, 1, -1, 2, 16, 1 << 63, 2.0, True, None, [], {}])
plausible = st.tuples(st.just("a"), st.just(""), fields, fields, fields)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(key=(plausible | st.lists(fields, max_size=6)).map(json.dumps), index=st.sampled_from([0, 1, 1 << 63]))
@example(key="[" * 100_000, index=0)
@example(key=json.dumps(["a", "", "v", 1 << 70, 2]), index=0)
def test_nonsense_with_right_checksums_spoils_no_rebuild_or_check(tmp_path_factory, key, index):
    folder = tmp_path_factory.mktemp("sealed")
    Origin(BLOCK).check(cache := BlockCache(folder))
    try:
        name = block_name(Version(*json.loads(key)).digest(), index)
    except (TypeError, RecursionError):
        name = block_name(32 * "0", index)
    (path := folder / "tfio-v1" / "blocks" / name).parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        blockfile.write(file.fileno(), memoryview(b"hi"), key.encode(), index, 1.0, float("inf"))
    assert list(inspection.verify(cache.disk).bad_blocks) == [name]
    (folder / "tfio-v1" / "ledger.sqlite").unlink()
    assert_accounts_match(cache, folder)
    assert block_files(folder)
    assert inspection.verify(cache.disk).problems == []


def test_a_length_past_the_limit_is_refused_under_a_memory_cap(tmp_path):
    size = 1 << 40
    key = Version("a", "", "v1", size, size).encode()
    for name, lengths in [("data", (size, len(key))), ("key", (1, 1 << 31))]:
        with open(tmp_path / name, "wb") as file:
            footer = struct.pack("<ddQQI8s8x", 1, 2, 0, *lengths, b"tfioblk1")
            os.pwrite(file.fileno(), key + footer, size)
    program = """
import resource, pytest
from tfio_cache import blockfile
resource.setrlimit(resource.RLIMIT_AS, (256 << 20,) * 2)
for name in ("data", "key"):
    with pytest.raises(blockfile.DamagedBlockError):
        blockfile.describe("", name, verify=True)"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
