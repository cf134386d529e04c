"""Mutates checkpoints and reads them. For a long run: python -m tests.checkpoint.fuzzing SEED ROUNDS

Mutations are made below each format's checksums, so that they reach the parsers.
"""

import functools
import io
import json
import pickle
import random
import re
import resource
import struct
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
from safetensors.numpy import save

import tfio
from tests.checkpoint.making import noise
from tfio.checkpoint.formats import hdf5, leveldb, tensorflow
from tfio.checkpoint.table import TensorInfo
from tfio.crc32c import masked_crc32c

TENSORS = {"w": noise((3, 4)), "n": noise(5, "int64"), "scalar": np.array(True), "empty": noise((0, 2))}
EDGES = [0, 1, 0x7F, 0x80, 0xFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
JSON_ODDITIES = [*EDGES, -1, 1.5, True, None, "", "F32", "../x", [], {}, [[]], [2**40, 2**40], [1] * 70]


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def data_only(value):
    return pickle.dumps(value, 2)[2:-1]


def pickled_tensor(start=0, shape=(3, 4), strides=(4, 1)):
    """What torch writes for a float tensor in the storage "0"."""
    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text("0") + text("cpu") + b"K\x0ctQ"
    layout = b"".join(map(data_only, (start, shape, strides, False)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"ccollections\nOrderedDict\n)RtR"


PICKLE = b"".join(
    [
        *(b"\x80\x02}(", text("w"), pickled_tensor(), text("t"), pickled_tensor(1, (3, 2), (1, 4))),
        *(text("p"), b"ctorch._utils\n_rebuild_parameter\n", pickled_tensor(), b"\x85R"),
        *(
            text("m"),
            b"ctorch.nn\nModule\n)\x81}",
            text("_buffers"),
            b"}",
            text("b"),
            pickled_tensor(),
            b"ssb",
        ),
        *(text("rest"), data_only({1: [2.5, {(1, 2): b"x"}], "s": {3}, "big": 2**70}), b"u."),
    ]
)


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return out.getvalue()


def torch_archive(pickled=PICKLE, compression=zipfile.ZIP_STORED):
    members = {"a/data.pkl": pickled, "a/byteorder": b"little", "a/data/0": TENSORS["w"].tobytes()}
    return zipped(members, compression)


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def bundle():
    """The entries of an index that has strings and a partitioned variable, and its data file."""
    tensors = {**TENSORS, "text": np.array([b"ab", b""], object), "top": noise((1, 2)), "rest": noise((2, 2))}
    infos = [TensorInfo(name, array.dtype, array.shape) for name, array in tensors.items()]
    index = tensorflow.write_data(data := io.BytesIO(), infos, ([array] for array in tensors.values()))
    entries = leveldb.parse_table(index)
    whole = tensorflow._Entry(
        dtype=1, shape=tensorflow._Shape(dim=[{"size": 3}, {"size": 2}]).SerializeToString()
    )
    for name, start, length in [(b"top", 0, 1), (b"rest", 1, 2)]:
        entries[tensorflow._slice_key(b"parts", [(start, length), (0, -1)])] = entries.pop(name)
        whole.slices.add(extent=[{"start": start, "length": length}, {}])
    return {**entries, b"parts": whole.SerializeToString()}, data.getvalue()


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, edge = rng.randrange(len(data) + 1), rng.choice(EDGES)
        length = rng.choice([1, 1, 2, 4, 8])
        donor = rng.randrange(len(data) + 1)
        new = rng.choice(
            [
                rng.randbytes(length),
                rng.randbytes(length),
                edge.to_bytes(8, "little")[:length],
                leveldb.varint(edge),
                str(edge).encode(),
                data[donor : donor + rng.randrange(40)],
                b"",
            ]
        )
        data[at : at + length if rng.random() < 0.95 else len(data)] = new
    return bytes(data)


def mutate_json(rng, value):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice(JSON_ODDITIES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutate_json(rng, value[key])
    return copy


def one_of(change, rng, members):
    name = rng.choice(list(members))
    return {**members, name: change(rng, members[name])}


def safetensors_case(rng):
    data = save(TENSORS, {"format": "np"})
    if rng.random() < 0.3:
        return {"m.safetensors": mutate(rng, data)}
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(mutate_json(rng, json.loads(data[8:end]))).encode()
    return {"m.safetensors": struct.pack("<Q", len(header)) + header + data[end:]}


def sharded_case(rng):
    index = {"weight_map": dict.fromkeys(TENSORS, "s.safetensors")}
    data = (
        mutate(rng, json.dumps(index).encode())
        if rng.random() < 0.5
        else json.dumps(mutate_json(rng, index)).encode()
    )
    return {"m.json": data, "s.safetensors": save(TENSORS)}


def tensorflow_case(rng):
    entries, data = bundle()
    kind = rng.random()
    index = leveldb.build_table((one_of(mutate, rng, entries) if kind < 0.6 else entries).items())
    if 0.6 <= kind < 0.85:  # The framing of the one data block, under a checksum that matches.
        size = leveldb._handle(index[-48:], 0)[0] - 5
        block = mutate(rng, index[:size]).ljust(size, b"\0")[:size] + rng.choice([b"\0", b"\0", b"\1"])
        index = block + struct.pack("<I", masked_crc32c(block)) + index[size + 5 :]
    contents = {"m.index": index, "m.data-00000-of-00001": data}
    return one_of(mutate, rng, contents) if kind >= 0.85 else contents


def state_case(rng):
    state = b'model_checkpoint_path: "m"\nall_model_checkpoint_paths: "\\303\\250"\n'
    state += b"last_preserved_timestamp: 1.5\n"
    entries, data = bundle()
    return {
        "checkpoint": mutate(rng, state),
        "m.index": leveldb.build_table(entries.items()),
        "m.data-00000-of-00001": data,
    }


def pytorch_case(rng):
    kind = rng.random()
    if kind < 0.3:
        return {"m.pt": mutate(rng, torch_archive(compression=rng.choice([0, zipfile.ZIP_DEFLATED])))}
    if kind < 0.5:
        return {
            "m.pt": torch_archive(
                pickled_tensor(*one_of(mutate_json, rng, {0: 0, 1: [3, 4], 2: [4, 1]}).values()) + b"."
            )
        }
    return {"m.pt": torch_archive(mutate(rng, PICKLE))}


def npz_case(rng):
    arrays = {**TENSORS, "f": np.asfortranarray(noise((2, 3), ">f4")), "text": np.array(["ab", "c"])}
    members = {f"{name}.npy": npy(array) for name, array in arrays.items()}
    compression = rng.choice([0, zipfile.ZIP_DEFLATED])
    if rng.random() < 0.5:
        return {"m.npz": mutate(rng, zipped(members, compression))}
    return {"m.npz": zipped(one_of(mutate, rng, members), compression)}


@functools.cache
def hdf5_file():
    """With bfloat16 as Keras stores it, text, and a compressed dataset."""
    with h5py.File(out := io.BytesIO(), "w") as file:
        file["layers/dense/vars/0"], file["layers/dense/vars/1"] = TENSORS["w"], np.zeros(3, "V2")
        file["layers/dense/vars/1"].attrs["dtype"] = "bfloat16"
        file["text"] = "hello"
        file.create_dataset("packed", data=noise((4, 4)), compression="gzip", chunks=(2, 2))
    return out.getvalue()


def hdf5_case(rng):
    """Most of such a file is padding, and none of it can be moved."""
    data = bytearray(hdf5_file())
    at = rng.choice([at for at in range(0, len(data), 8) if any(data[at : at + 8])]) + rng.randrange(8)
    data[at : at + 8] = mutate(rng, data[at : at + 8]).ljust(8, b"\0")[:8]
    return {"m.h5": bytes(data)}


CASES = [safetensors_case, sharded_case, tensorflow_case, state_case, pytorch_case, npz_case]


def exercise(folder, contents):
    """Opens the first file. True if all of it could be read; any error but the documented ones escapes."""
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            tfio.open_checkpoint(folder / next(iter(contents))) as checkpoint,
        ):
            assert sum(info.nbytes for info in checkpoint.infos()) <= 64 << 20
            checkpoint.verify()
            for name, array in checkpoint.load().items():
                assert array.shape == checkpoint.info(name).shape
                if array.ndim:
                    assert checkpoint.slice(name)[..., 1:].shape == array[..., 1:].shape
    except (tfio.DataLossError, FileNotFoundError) as error:
        assert re.search(re.escape(str(folder)), str(error)), error
        return False
    return True


def main(seed, rounds):
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    failures = 0
    hdf5.STALL_SECONDS = 0.5
    for case in (*CASES, hdf5_case):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(seed, seed + rounds):
                began = time.process_time()
                try:
                    exercise(Path(folder), case(random.Random(number)))
                    assert time.process_time() - began < 2, "too slow"
                except Exception as error:
                    failures += 1
                    print(f"{case.__name__}, seed {number}: {error!r:.200}")
    from tests.checkpoint import strategies

    for name in strategies.STRATEGIES:
        with tempfile.TemporaryDirectory() as folder:
            strategies.explore(name, Path(folder), rounds, seed)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
