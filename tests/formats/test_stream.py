import random
import zlib

import pytest

from tests.formats.helpers import COMPRESSORS, source_of
from tfio import DataLossError
from tfio.data.formats.stream import open_stream, sniff
from tfio.fs.storage import Storage

KINDS = {
    "gzip": COMPRESSORS[".gz"],
    "zstd": COMPRESSORS[".zst"],
    "bzip2": COMPRESSORS[".bz2"],
    "xz": COMPRESSORS[".xz"],
    "zlib": zlib.compress,
}
CONTENT = random.Random(0).randbytes(150_000) + b"a" * 1_200_000


def drain(stream):
    return b"".join(iter(lambda: stream.read(500_001), b""))


@pytest.mark.parametrize("kind", KINDS)
def test_joined_members_read_as_one(kind):
    data = KINDS[kind](CONTENT) + KINDS[kind](b"") + KINDS[kind](b"end")
    assert sniff(data[:10]) == (None if kind == "zlib" else kind)
    stream = open_stream(source_of(data), compression=kind)
    assert drain(stream) == CONTENT + b"end"
    assert stream.position == len(CONTENT) + 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_or_extended_stream_is_data_loss(kind):
    data = KINDS[kind](CONTENT)
    for bad in (data[:-1], data[:5], data[:70_000], data + data[:1], data + b"something else entirely"):
        with pytest.raises(DataLossError, match=f"memory://file: the {kind} stream is (cut short|damaged)"):
            drain(open_stream(source_of(bad), compression=kind))


def test_what_precedes_damage_is_delivered_first():
    stream = open_stream(source_of(KINDS["gzip"](b"good") + b"\x1f\x8b"), compression="gzip")
    assert stream.read(100) == b"good"
    with pytest.raises(DataLossError, match="after 4 decompressed bytes"):
        stream.read(100)


def test_zeros_may_pad_gzip():
    assert drain(open_stream(source_of(KINDS["gzip"](b"abc") + bytes(200_000)), compression="gzip")) == b"abc"


def test_a_local_file_that_shrinks_is_data_loss(tmp_path):
    (path := tmp_path / "a").write_bytes(bytes(1000))
    with Storage().source(path) as source:
        path.write_bytes(bytes(10))
        with pytest.raises(DataLossError, match="ends at byte 10, but had 1000"):
            drain(open_stream(source))


def test_a_range_fetches_only_its_blocks(store):
    data = random.Random(1).randbytes(6 << 20)
    store.put("b/a", data)
    with Storage().source("s3://b/a") as source:
        assert drain(open_stream(source, offset=(2 << 20) + 5, end=4 << 20)) == data[(2 << 20) + 5 : 4 << 20]
    assert store.counts["bytes_sent"] == 2 << 20
