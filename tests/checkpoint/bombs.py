"""Crafted files that pass each stated limit. Run as a module, it opens them all under a cap on memory."""

import json
import resource
import struct
import sys
import time
import zipfile
from pathlib import Path

from tests.checkpoint import fuzzing
from tests.checkpoint.fuzzing import npy, pickled_tensor, text, torch_archive, zipped
from tests.checkpoint.making import MIB, load, noise, put_folder
from tfio.checkpoint.formats import leveldb, tensorflow
from tfio.checkpoint.graph import read_graphs
from tfio.crc32c import masked_crc32c
from tfio.fs.storage import Storage


def safetensors(header):
    return {"m.safetensors": struct.pack("<Q", len(header)) + header}


def pickled(body):
    return {"m.pt": torch_archive(b"\x80\x02" + body + b".")}


def sealed(stored):
    return stored + struct.pack("<I", masked_crc32c(stored))


def table_of(block, compression=b"\0"):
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


def growing_block_keys():
    """Empty blocks, each listed under a longer key than the one before."""
    empty, index = sealed(bytes(5)), bytearray()
    for n in range(40_000):
        handle = leveldb.varint(n * len(empty)) + b"\4"
        index += leveldb.varint(100 * n) + bytes([100, len(handle)]) + b"k" * 100 + handle
    footer = b"\0\0" + leveldb.varint(40_000 * len(empty)) + leveldb.varint(len(index) + 4)
    return {"m.index": empty * 40_000 + sealed(bytes(index + bytes(5))) + footer.ljust(40) + leveldb.MAGIC}


def repeated_slice(_):
    """An empty slice with a long entry, which would be parsed each time that it is named."""
    shape = tensorflow._Shape(dim=[{"size": 0}]).SerializeToString()
    whole = tensorflow._Entry(dtype=1, shape=shape, slices=[{"extent": [{}]}] * 100_000)
    part = tensorflow._Entry(shape=bytes(4 * MIB))
    return {b"x": whole.SerializeToString(), tensorflow._slice_key(b"x", [(0, -1)]): part.SerializeToString()}


def module(group, members):
    return b"cm\nM\n)\x81}" + text(group) + b"}(" + members + b"usb"


def modules_in_buffers():
    """Each kind of nesting stays below the limit by itself."""
    body = b"N"
    for level in range(3000):
        body = module("_modules" if level % 60 else "_buffers", text("a") + body)
    return pickled(body)


def large_directory():
    end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, 1 << 30, 0, 0)
    return {"m.pt": (b"PK\3\4", 1 << 30, end)}


def large_pickle():
    """Its directory is moved to where a pickle of 1 GiB would end."""
    data = bytearray(zipped({"a/data.pkl": b""}))
    at = data.index(b"PK\1\2")
    struct.pack_into("<II", data, at + 20, 1 << 30, 1 << 30)
    struct.pack_into("<I", data, len(data) - 6, at + (1 << 30))
    return {"m.pt": (data[:at], at + (1 << 30), data[at:])}


def sparse(name, size_bytes, head=b""):
    return lambda: {name: (head, size_bytes, b"\n")}


DOUBLINGS = b"]]aq\0" + b"h\0h\0\x86q\0" * 60
GROWING_KEYS = b"".join(leveldb.varint(100 * n) + b"\x64\0" + b"k" * 100 for n in range(3000))
SMALL = {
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
    "npy header": (
        lambda: {"m.npz": zipped({"a.npy": b"\x93NUMPY\2\0\0\0\0\x7f" + bytes(MIB)})},
        "limit is 10000",
    ),
    "nested metadata": (
        lambda: safetensors(b'{"__metadata__":{"a":%b}}' % (b"[" * 600 + b"]" * 600)),
        "limit of 100",
    ),
}
BOMBS = SMALL | {
    "growing keys": (
        lambda: table_of(GROWING_KEYS + struct.pack("<II", 0, 1)),
        "unpack to more than the limit",
    ),
    "growing block keys": (growing_block_keys, "unpack to more than the limit"),
    "repeated slice": (lambda: bundle_with(repeated_slice), "listed twice"),
    "pickled integer": (
        lambda: pickled(b"\x8b" + struct.pack("<I", 1025) + bytes(1025)),
        "claims 1025 bytes",
    ),
    "nested modules": (modules_in_buffers, "limit of 100"),
    "long module names": (
        lambda: pickled(module("_modules", text("k" * MIB) + b"q\0N" + b"h\0N" * 300_000)),
        "128 times its size",
    ),
    "compressed pickle": (
        lambda: {"m.pt": torch_archive(b"]" * 30_000_000 + b".", zipfile.ZIP_DEFLATED)},
        "32 times",
    ),
    "large pickle": (large_pickle, "limit is 100000000"),
    "large zip directory": (large_directory, "limit is 100000000"),
    "large header": (sparse("m.safetensors", 2 << 30, struct.pack("<Q", 1 << 30)), "limit is 100000000"),
    "large TensorFlow index": (sparse("m.index", 1 << 30), "limit is 100000000"),
    "large JSON index": (sparse("m.json", 1 << 30), "limit is 100000000"),
    "large state file": (sparse("checkpoint", 1 << 30, b'model_checkpoint_path: "m"'), "limit is 16777216"),
    "large manifest": (sparse("step-00000001.tfio.json", 1 << 30), "is 268435456"),
    "large graph": (sparse("saved_model.pb", 2 << 30), "no graph has over"),
}


def write(folder, name):
    """A content in three parts is a sparse file: its start, the offset of its end, and its end."""
    contents = BOMBS[name][0]()
    put_folder(
        folder / name, {file: data[0] if type(data) is tuple else data for file, data in contents.items()}
    )
    for file, data in contents.items():
        if type(data) is tuple:
            with open(folder / name / file, "r+b") as out:
                out.seek(data[1])
                out.write(data[2])
    return folder / name / next(iter(contents))


def main(folder):
    """Prints each file's error and processor time, as JSON."""
    paths = {name: write(folder, name) for name in BOMBS}
    import pyarrow  # noqa: F401  Its libraries take more address space than the cap leaves.

    if sys.platform == "linux":
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 256 * MIB,) * 2)
    outcomes = {}
    for name, path in paths.items():
        began, outcome = time.process_time(), "it was read"
        try:
            read_graphs(Storage(), path) if path.suffix == ".pb" else load(path)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error!s:.1000}"
        outcomes[name] = outcome, time.process_time() - began
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
