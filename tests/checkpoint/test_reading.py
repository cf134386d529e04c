"""The mapping, slices and streams, over safetensors and .npz files from the real libraries."""

import gc
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from safetensors.numpy import save_file

import tfio
from tests.checkpoint.making import MIB, assert_same, flip, load, noise, put_folder, sharded, write
from tfio.checkpoint import loading, pieces
from tfio.checkpoint.converting import convert
from tfio.fs.storage import Storage

TENSORS = {
    **{
        dtype: noise((3, 5), dtype)
        for dtype in ("bool", "uint8", "int16", "uint32", "int64", "float16", "complex64")
    },
    "scalar": np.array(2.5),
    "empty": np.empty((0, 3), np.float32),
    "große/名前": noise((200, 300)),
}
FORMATS = ["safetensors", "npz", "tensorflow"]


@pytest.mark.parametrize("format", FORMATS)
def test_every_way_of_reading_gives_the_tensors(tmp_path, format):
    with tfio.open_checkpoint(write(tmp_path, TENSORS, format)) as checkpoint:
        assert (checkpoint.format, len(checkpoint)) == (format, len(TENSORS))
        assert "scalar" in checkpoint
        assert checkpoint.get("absent") is None
        for found in (dict(checkpoint), checkpoint.load(), dict(checkpoint.stream())):
            assert_same(found, TENSORS)
            assert all(a.flags.writeable and a.flags.aligned and a.flags.c_contiguous for a in found.values())
        info = checkpoint.info("int16")
        assert (info.name, info.dtype, info.shape, info.size, info.nbytes) == (
            "int16",
            "int16",
            (3, 5),
            15,
            30,
        )
        assert list(checkpoint.load(["scalar", "bool"])) == ["scalar", "bool"]
        assert [name for name, _ in checkpoint.stream(["scalar", "bool"])] == ["scalar", "bool"]
        assert checkpoint.verify().problems == []
    with pytest.raises(ValueError, match="closed"):
        checkpoint["scalar"]


def test_bfloat16_float8_and_metadata(tmp_path):
    names = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
    tensors = {name: noise((4, 6), getattr(ml_dtypes, name)) for name in names}
    save_file(tensors, tmp_path / "m", metadata={"format": "np"})
    with tfio.open_checkpoint(tmp_path / "m") as checkpoint:
        assert checkpoint.metadata == {"format": "np"}
        assert checkpoint.info("bfloat16").dtype == ml_dtypes.bfloat16
        assert_same(checkpoint.load(), tensors)
        assert_same(dict(checkpoint.stream()), tensors)
        assert_same(checkpoint.slice("bfloat16")[1:, ::2], tensors["bfloat16"][1:, ::2])


def test_mistakes_in_a_call_are_named(tmp_path):
    with tfio.open_checkpoint(write(tmp_path, TENSORS)) as checkpoint:
        with pytest.raises(KeyError, match=r"model\.safetensors has no tensor 'absent'"):
            checkpoint.load(["bool", "absent"])
        with pytest.raises(ValueError, match="'numpy' or 'torch', not 'jax'"):
            checkpoint.stream(framework="jax")
        for index, error in [
            (3, IndexError),
            ((0, 0, 0), IndexError),
            ([0, 1], TypeError),
            (True, TypeError),
        ]:
            with pytest.raises(error):
                checkpoint.slice("bool")[index]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_layouts(tmp_path, save):
    cube = noise((20, 30, 40))
    text = np.array([["añ", ""], ["b", "語"]])
    arrays = {"fortran": np.asfortranarray(cube), "big": cube.astype(">f4"), "days": np.array([3], "M8[D]")}
    save(tmp_path / "a.npz", **arrays, text=text, raw=np.array([b"a\0b"]), objects=np.array([{}]))
    expected = {"fortran": cube, "big": cube, "days": arrays["days"], "raw": np.array([b"a\0b"], object)}
    expected["text"] = np.strings.encode(text, "utf-8").astype(object)
    with tfio.open_checkpoint(tmp_path / "a.npz") as checkpoint:
        assert_same(checkpoint.load(), expected)
        assert checkpoint.opaque == {"objects": "array of pickled objects"}
        assert_same(checkpoint.slice("text")[1], expected["text"][1])


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    basic_indices((12, 30, 40), allow_newaxis=True),
    st.sampled_from(["plain", "fortran", "big"]),
    st.booleans(),
)
def test_a_slice_equals_the_same_index_of_the_array(tmp_path, index, name, compressed):
    cube = noise((12, 30, 40))
    path = tmp_path / f"{compressed}.npz"
    if not path.exists():
        save = np.savez_compressed if compressed else np.savez
        save(path, plain=cube, fortran=np.asfortranarray(cube), big=cube.astype(">f4"))
    with tfio.open_checkpoint(path, config={"cache": {"block_size": 16384}}) as checkpoint:
        found = checkpoint.slice(name)[index]
    assert_same(found, cube[index])
    assert found.flags.writeable


@pytest.mark.parametrize("format", ["npz", "tensorflow"])
@pytest.mark.parametrize("elements", [10, 100_000, 3_000_000], ids=["gathered", "alone", "split"])
def test_a_wrong_bit_is_caught_by_every_whole_read(tmp_path, monkeypatch, format, elements):
    monkeypatch.setattr(loading, "_GROUP_BYTES", MIB)
    tensors = {"a": noise(5), "b": noise(elements, seed=1), "c": noise(5, seed=2)}
    path = write(tmp_path, tensors, format)
    assert_same(load(path), tensors)
    data = max(tmp_path.iterdir(), key=lambda file: (file.suffix != ".index", file.stat().st_size))
    flip(data, data.read_bytes().index(tensors["b"][-4:].tobytes()))
    with tfio.open_checkpoint(path) as checkpoint:
        reads = [
            lambda: checkpoint["b"],
            lambda: checkpoint.slice("b")[:],
            checkpoint.load,
            lambda: list(checkpoint.stream()),
            lambda: [list(runs) for runs in checkpoint.chunks(["b"])],
        ]
        for read in reads:
            with pytest.raises(tfio.DataLossError, match=rf"{data.name}: 'b' .*offset \d+.* should be"):
                read()
        assert_same(checkpoint["c"], tensors["c"])
        (problem,) = checkpoint.verify().problems
        assert "'b'" in problem


def test_a_sharded_folder_opens_by_folder_or_index(tmp_path):
    shards = [{"a": noise(4), "b": noise((2, 3))}, {"c": noise(7, "int64")}]
    folder = put_folder(tmp_path / "model", {**sharded(shards), "optimizer.pt": b"", "config.json": b"{}"})
    for url in (folder, f"{folder}/", folder / "model.safetensors.index.json"):
        assert_same(load(url), shards[0] | shards[1])
    with tfio.open_checkpoint(folder) as checkpoint:
        assert [file.name[-9:] for file in checkpoint.files] == ["ndex.json", "fetensors", "fetensors"]


def test_a_folder_opens_only_if_it_is_clear_which_checkpoint_is_meant(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds nothing"):
        load(tmp_path)
    write(tmp_path, TENSORS, name="first")
    (tmp_path / "._first.safetensors").write_bytes(b"what macOS adds to a copy")
    assert_same(load(tmp_path), TENSORS)
    write(tmp_path, TENSORS, "npz", name="second")
    with pytest.raises(FileNotFoundError, match=r"first\.safetensors, second\.npz\); name one"):
        load(tmp_path)


def test_many_local_shards_use_few_descriptors(tmp_path):
    shards = [{f"t{number}": noise(2, seed=number)} for number in range(200)]
    folder = put_folder(tmp_path / "model", sharded(shards))
    before = len(os.listdir("/dev/fd"))
    with tfio.open_checkpoint(folder) as checkpoint:
        assert_same(checkpoint.load(), {name: array for shard in shards for name, array in shard.items()})
        assert len(os.listdir("/dev/fd")) <= before + 64
    assert len(os.listdir("/dev/fd")) <= before


def test_a_local_checkpoint_outlives_its_replacement(tmp_path):
    path = write(tmp_path, {"a": noise(9)}, "tensorflow")
    with tfio.open_checkpoint(path) as checkpoint:
        for file in tmp_path.iterdir():
            file.unlink()
        write(tmp_path, {"a": noise(9, seed=1)}, "tensorflow")
        assert_same(checkpoint["a"], noise(9))


def test_a_local_file_cut_while_open_is_an_error(tmp_path):
    path = write(tmp_path, TENSORS)
    with tfio.open_checkpoint(path) as checkpoint:
        os.truncate(path, 2000)
        with pytest.raises(tfio.DataLossError, match="cut short"):
            checkpoint.load()


def test_threads_forks_and_pickles_share_a_checkpoint(tmp_path):
    with tfio.open_checkpoint(write(tmp_path, TENSORS, "npz")) as checkpoint:
        with ThreadPoolExecutor(4) as pool:
            assert_same(dict(zip(TENSORS, pool.map(checkpoint.get, TENSORS), strict=True)), TENSORS)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: assert_same(checkpoint.load(), TENSORS)
        )
        child.start()
        child.join()
        assert child.exitcode == 0
        pickled = pickle.dumps(checkpoint)
    with pickle.loads(pickled) as copy:
        assert_same(copy.load(), TENSORS)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_the_tensors_for_a_load_and_a_few_for_a_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_GROUP_BYTES", MIB)
    monkeypatch.setattr(pieces, "PART_BYTES", MIB // 4)
    tensors = {f"t{number}": np.full(MIB, number, np.uint8) for number in range(16)}
    with tfio.open_checkpoint(write(tmp_path, tensors, "npz")) as checkpoint:
        assert peak_bytes(checkpoint.load) < 17 * MIB
        assert peak_bytes(lambda: [array[0] for _, array in checkpoint.stream()]) < 3 * MIB
        assert peak_bytes(checkpoint.verify) < 3 * MIB


@pytest.mark.parametrize("format", ["safetensors", "tensorflow"])
def test_100_000_tensors(tmp_path, format):
    rows = noise((100_000, 2))
    path = write(tmp_path, {f"experts.{number}": row for number, row in enumerate(rows)})
    if format == "tensorflow":
        with tfio.open_checkpoint(path) as checkpoint:
            convert(checkpoint, Storage(), path := tmp_path / "ckpt")
    found = load(path)
    assert_same(np.stack([found[f"experts.{number}"] for number in range(len(rows))]), rows)
    assert gc.isenabled()


def test_checkpoints_compare_by_identity(tmp_path):
    path = write(tmp_path, {"w": noise(4)})
    with tfio.open_checkpoint(path) as first, tfio.open_checkpoint(path) as second:
        assert [first, second].index(second) == 1
        assert len({first, second}) == 2
