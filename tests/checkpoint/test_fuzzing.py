"""A quick, seeded run of the fuzzer, and crafted files that pass each stated limit."""

import random
import struct
import tracemalloc
import zipfile

import pytest

import tfio
from tests.checkpoint import fuzzing
from tests.checkpoint.fuzzing import PICKLE, npy, pickled_tensor, text, torch_archive, zipped
from tests.checkpoint.making import MIB, load, noise, put_folder
from tfio.checkpoint.formats import leveldb, tensorflow
from tfio.crc32c import masked_crc32c


@pytest.mark.parametrize("case", fuzzing.CASES, ids=lambda case: case.__name__)
def test_only_documented_errors_come_out(tmp_path, case):
    readable = [fuzzing.exercise(tmp_path, case(random.Random(seed))) for seed in range(400)]
    assert 0 < sum(readable) < len(readable)


def test_the_unmutated_pickle_is_sound(tmp_path):
    assert list(load(put_folder(tmp_path, {"m.pt": torch_archive(PICKLE)}))) == ["w", "t", "p", "m/b"]


def safetensors(header):
    return {"m.safetensors": struct.pack("<Q", len(header)) + header}


def pickled(body):
    return {"m.pt": torch_archive(b"\x80\x02" + body + b".")}


def table_of(block, compression=b"\0"):
    def sealed(stored):
        return stored + struct.pack("<I", masked_crc32c(stored))

    handle = b"\0" + leveldb.varint(len(block))
    index = bytes([0, 1, len(handle)]) + b"k" + handle + struct.pack("<II", 0, 1)
    footer = b"\0\0" + leveldb.varint(len(block) + 5) + leveldb.varint(len(index))
    return {"m.index": sealed(block + compression) + sealed(index + b"\0") + footer.ljust(40) + leveldb.MAGIC}


def bundle_with(change):
    entries, data = fuzzing.bundle()
    return {
        "m.index": leveldb.build_table((entries | change(entries)).items()),
        "m.data-00000-of-00001": data,
    }


def header(**fields):
    return lambda _: {b"": tensorflow._Header(**fields).SerializeToString()}


def inflated_claim():
    data = bytearray(zipped({"a.npy": npy(noise(3))}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 2**32 - 2)
    return {"m.npz": bytes(data)}


DOUBLINGS = b"]]aq\0" + b"h\0h\0\x86q\0" * 60
GROWING_KEYS = b"".join(leveldb.varint(100 * n) + b"\x64\0" + b"k" * 100 for n in range(3000))
BOMBS = {
    "header length": (lambda: {"m.safetensors": struct.pack("<Q", 2**62) + b"{}"}, "limit is 100000000"),
    "nested JSON": (lambda: safetensors(b'{"a":' + b"[" * 100_000), "not valid JSON"),
    "rank": (
        lambda: safetensors(b'{"a":{"dtype":"U8","shape":[%s0],"data_offsets":[0,0]}}' % (b"1," * 64)),
        "malformed",
    ),
    "shape": (
        lambda: safetensors(b'{"a":{"dtype":"U8","shape":[99999999999],"data_offsets":[0,99999999999]}}'),
        "cut short",
    ),
    "Snappy length": (lambda: table_of(leveldb.varint(90_000_000) + b"x", b"\1"), "claims to unpack"),
    "shard count": (lambda: bundle_with(header(num_shards=2**31 - 1)), "limit is 99999"),
    "newer version": (lambda: bundle_with(header(version={"min_consumer": 2})), "reader of version 2"),
    "repeated entries": (lambda: bundle_with(lambda old: {b"again": old[b"w"]}), "take more bytes"),
    "pickled length": (lambda: pickled(b"\x8e" + struct.pack("<Q", 2**40)), "claims 1099511627776 bytes"),
    "nested pickle": (lambda: pickled(b")" + b"\x85" * 20_000), "limit of 100"),
    "unfolding pickle": (lambda: pickled(DOUBLINGS), "128 times its size"),
    "repeated tensor": (
        lambda: pickled(b"(" + pickled_tensor(0, (1 << 23,), (0,)) + b"q\1" + b"h\1" * 999 + b"t"),
        "1032 times",
    ),
    "past its storage": (lambda: pickled(pickled_tensor(1)), "reaches past"),
    "deflate ratio": (inflated_claim, "claims 4294967294 bytes"),
    "npy shape": (
        lambda: {
            "m.npz": zipped({"a.npy": npy(noise(3)).replace(b"(3,), }" + b" " * 11, b"(999999999999,), }")})
        },
        "cannot hold",
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_past_a_limit_is_refused_with_no_large_allocation(tmp_path, name):
    make, message = BOMBS[name]
    put_folder(tmp_path, contents := make())
    tracemalloc.start()
    try:
        with pytest.raises(tfio.DataLossError, match=message):
            load(tmp_path / next(iter(contents)))
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


def test_index_keys_that_grow_without_end_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(leveldb, "MAX_HEADER_BYTES", MIB)
    with pytest.raises(tfio.DataLossError, match="unpack to more than the limit"):
        load(put_folder(tmp_path, table_of(GROWING_KEYS + struct.pack("<II", 0, 1))))


def test_a_huge_memo_index_and_a_deep_key_cost_nothing(tmp_path):
    body = b"}r\xff\xff\xff\x7f)" + b"\x85" * 200_000 + text("value") + b"s"
    with tfio.open_checkpoint(put_folder(tmp_path, pickled(body))) as checkpoint:
        assert checkpoint.metadata == {"<tuple>": "value"}
