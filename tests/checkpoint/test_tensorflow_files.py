"""TensorFlow's and Keras's checkpoints, written and read back by the real libraries."""

import shutil
import struct
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pyarrow
import pytest

import tfio
from tests.checkpoint.making import assert_same, flip, load, noise, write
from tfio.checkpoint import loading
from tfio.checkpoint.formats import leveldb
from tfio.crc32c import masked_crc32c

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
STRINGS = np.array([[b"", b"ends in zeros\0\0"], [b"\xff" * 300, "語".encode()]], object)
NUMBERS = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
)
EVERY_DTYPE = {
    **{name: noise((2, 3), name) for name in NUMBERS.split()},
    **{name: noise(4, getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
    "strings": STRINGS,
    "no strings": np.empty((0, 2), object),
    "one string": np.array(b"text", object),
    "scalar": np.array(7, np.int64),
    "empty": np.empty((3, 0), np.float32),
}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def save(tf, prefix, named, slices=None):
    names, values = zip(*named, strict=True)
    tensors = [tf.constant(v, tf.string) if getattr(v, "dtype", None) == object else v for v in values]  # noqa: E721
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=slices or [""] * len(names), tensors=tensors
    )
    return prefix


def restore(tf, prefix, like):
    dtypes = [tf.string if a.dtype.hasobject else tf.as_dtype(a.dtype) for a in like.values()]
    found = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=list(like), shape_and_slices=[""] * len(like), dtypes=dtypes
    )
    return {name: np.asarray(t.numpy(), like[name].dtype) for name, t in zip(like, found, strict=True)}


def test_every_dtype_by_prefix_index_or_data_file(tf, tmp_path):
    prefix = save(tf, tmp_path / "model.ckpt", EVERY_DTYPE.items())
    for suffix in ("", ".index", ".data-00000-of-00001"):
        assert_same(load(f"{prefix}{suffix}"), EVERY_DTYPE)


def test_quantized_and_narrow_integers(tf, tmp_path):
    narrow = np.array([-8, 7, 0], ml_dtypes.int4)
    prefix = save(tf, tmp_path / "q", [("q", tf.constant([-3, 4], tf.qint8)), ("narrow", narrow)])
    assert_same(load(prefix), {"q": np.array([-3, 4], np.int8), "narrow": narrow})


def test_a_variant_is_opaque(tf, tmp_path):
    variant = tf.raw_ops.EmptyTensorList(element_shape=[1], max_num_elements=-1, element_dtype=tf.float32)
    with tfio.open_checkpoint(save(tf, tmp_path / "v", [("list", variant), ("a", noise(2))])) as checkpoint:
        assert (list(checkpoint), list(checkpoint.opaque)) == (["a"], ["list"])
        with pytest.raises(KeyError, match=r"opaque .*variant"):
            checkpoint["list"]


def test_a_damaged_string_is_caught(tf, tmp_path):
    prefix = save(tf, tmp_path / "s", [("strings", STRINGS)])
    for offset in (1, 6, 20):  # A length, their checksum, a string.
        flip(tmp_path / "s.data-00000-of-00001", offset)
        with pytest.raises(tfio.DataLossError, match="'strings'"):
            load(prefix)
        flip(tmp_path / "s.data-00000-of-00001", offset)


def test_partitioned_variables_over_several_shards(tf, tmp_path, monkeypatch, cli):
    table = noise((10_067, 70))
    parts = [
        [("rows", table[67:], "10067 70 67,10000:-"), ("grid", table[:, :3], "10067 70 -:0,3")],
        [("rows", table[:67], "10067 70 0,67:-"), ("grid", table[:9000, 3:], "10067 70 0,9000:3,67")],
        [("grid", table[9000:, 3:], "10067 70 9000,1067:3,67"), ("text", STRINGS[:, :1], "2 2 -:0,1")],
        [("text", STRINGS[:, 1:], "2 2 -:1,1")],
    ]
    prefixes = [
        str(save(tf, tmp_path / f"part{number}", [entry[:2] for entry in part], [entry[2] for entry in part]))
        for number, part in enumerate(parts)
    ]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=prefixes, destination_prefix=str(tmp_path / "all"))
    expected = {"rows": table, "grid": table, "text": STRINGS}
    with tfio.open_checkpoint(tmp_path / "all") as checkpoint:
        assert len(checkpoint.files) == 5
        assert_same(checkpoint.load(), expected)
        for name in ("rows", "grid"):
            for index in (np.s_[60:70], np.s_[::-7, 1:5], np.s_[9000], np.s_[:67], np.s_[5, 5]):
                assert_same(checkpoint.slice(name)[index], table[index])
        assert_same(checkpoint.slice("text")[1], STRINGS[1])
    monkeypatch.setattr(loading, "_GROUP_BYTES", 100_000)
    assert cli("ckpt", "convert", tmp_path / "all", tmp_path / "joined").status == 0
    assert_same(restore(tf, tmp_path / "joined", expected), expected)


def test_slices_that_leave_a_hole_are_refused(tf, tmp_path):
    prefix = save(tf, tmp_path / "p", [("v", noise(2)), ("v", noise(2))], ["4 0,2", "4 1,2"])
    with pytest.raises(tfio.DataLossError, match="slices of 'v' do not cover"):
        load(prefix)


def test_a_variable_split_by_shard_size(tf, tmp_path):
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=5000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    prefix = tf.train.Checkpoint(v=tf.Variable(noise((50, 70)))).write(str(tmp_path / "c"), options)
    with tfio.open_checkpoint(prefix) as checkpoint:
        assert len(checkpoint.info(f"v{VALUE}").pieces) > 1
        assert_same(checkpoint[f"v{VALUE}"], noise((50, 70)))


def with_snappy(index):
    """The same table with every other data block compressed."""
    footer = index[-48:]
    out, handles = bytearray(), b""

    def append(block, compress):
        stored = pyarrow.compress(block, "snappy", asbytes=True) + b"\1" if compress else block + b"\0"
        handle = leveldb.varint(len(out)) + leveldb.varint(len(stored) - 1)
        out.extend(stored + struct.pack("<I", masked_crc32c(stored)))
        return handle

    top = leveldb._block(index, *leveldb._handle(footer, leveldb._handle(footer, 0)[2])[:2])
    for number, (key, old) in enumerate(leveldb._entries(top)):
        new = append(leveldb._block(index, *leveldb._handle(old, 0)[:2]), number % 2 == 0)
        handles += b"\0" + leveldb.varint(len(key)) + leveldb.varint(len(new)) + key + new
    assert number > 0
    restarts = struct.pack("<II", 0, 1)
    ends = append(restarts, False) + append(handles + restarts, True)
    return bytes(out) + ends.ljust(40, b"\0") + leveldb.MAGIC


def test_an_index_of_several_blocks_some_of_them_snappy(tf, tmp_path):
    tensors = {f"{number:04}/{'layer/' * 100}": np.array(number, np.int32) for number in range(600)}
    prefix = save(tf, tmp_path / "big", tensors.items())
    index = tmp_path / "big.index"
    assert_same(load(prefix), tensors)
    index.write_bytes(with_snappy(index.read_bytes()))
    assert len(tf.train.list_variables(str(prefix))) == len(tensors)
    assert_same(load(prefix), tensors)


def test_a_folder_opens_at_the_latest_in_its_state_file_even_after_a_move(tf, tmp_path):
    variable = tf.Variable(0)
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(v=variable), str(tmp_path / "run"), 3, None, "modèl"
    )
    for step in (9, 10):
        variable.assign(step)
        manager.save(step)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert load(moved)[f"v{VALUE}"] == load(moved / "checkpoint")[f"v{VALUE}"] == 10


def test_a_copy_with_absolute_paths_reads_its_own_files(tf, tmp_path):
    prefix = save(tf, tmp_path / "run/ckpt-1", [("v", noise(3))])
    tf.compat.v1.train.update_checkpoint_state(str(tmp_path / "run"), str(prefix))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert str(prefix) in (tmp_path / "copy/checkpoint").read_text()
    save(tf, prefix, [("v", noise(3, seed=1))])
    assert_same(load(tmp_path / "copy"), {"v": noise(3)})


def test_a_saved_model(tf, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(noise((2, 2)))
    tf.saved_model.save(module, str(tmp_path))
    for url in (tmp_path, tmp_path / "saved_model.pb"):
        assert_same(load(url)[f"w{VALUE}"], noise((2, 2)))


def test_tensorflow_restores_every_dtype_that_convert_wrote(tf, tmp_path, cli):
    many = {f"{number:04}/{'layer/' * 100}": np.array(number, np.int32) for number in range(600)}
    prefix = save(tf, tmp_path / "in", (EVERY_DTYPE | many).items())
    assert cli("ckpt", "convert", prefix, tmp_path / "out").status == 0
    assert_same(restore(tf, tmp_path / "out", EVERY_DTYPE | many), EVERY_DTYPE | many)


def test_tensorflow_restores_objects_and_safetensors_that_were_converted(tf, tmp_path, cli):
    prefix = tf.train.Checkpoint(v=tf.Variable(noise(5))).write(str(tmp_path / "in"))
    assert cli("ckpt", "convert", prefix, tmp_path / "out").status == 0
    restored = tf.train.Checkpoint(v=tf.Variable(np.zeros(5, np.float32)))
    restored.read(str(tmp_path / "out")).assert_consumed()
    assert_same(restored.v.numpy(), noise(5))

    assert "Left out" in cli("ckpt", "convert", prefix, tmp_path / "v.safetensors").out
    assert_same(load(tmp_path / "v.safetensors"), {f"v{VALUE}": noise(5)})
    assert cli("ckpt", "convert", write(tmp_path, {"w": noise(3)}), tmp_path / "w.ckpt").status == 0
    assert_same(tf.train.load_checkpoint(str(tmp_path / "w.ckpt")).get_tensor("w"), noise(3))


@pytest.fixture(scope="module")
def model(tf):
    layers = [tf.keras.Input([40]), tf.keras.layers.Dense(300), tf.keras.layers.Dense(2, dtype="bfloat16")]
    return tf.keras.Sequential(layers)


def weights_of(model):
    names = [f"layers/{layer}/vars/{number}" for layer in ("dense", "dense_1") for number in (0, 1)]
    return dict(zip(names, model.get_weights(), strict=True))


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.weights.json"])
def test_keras_weights(model, tmp_path, name):
    sharding = {"max_shard_size": 48_500 / 2**30} if name.endswith("json") else {}
    (model.save if name.endswith("keras") else model.save_weights)(tmp_path / name, **sharding)
    expected = weights_of(model)
    with tfio.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.format == "keras"
        assert_same(checkpoint.load(), expected)
        assert_same(checkpoint.slice("layers/dense/vars/0")[:, 7], expected["layers/dense/vars/0"][:, 7])


def test_the_checksum_of_a_keras_archive_is_verified(model, tmp_path):
    model.save(path := tmp_path / "m.keras")
    flip(path, path.read_bytes().index(model.get_weights()[0].tobytes()))
    with tfio.open_checkpoint(path) as checkpoint:
        for read in (checkpoint.load, lambda: list(checkpoint.stream())):
            with pytest.raises(tfio.DataLossError, match=r"model\.weights\.h5.* CRC32 should be"):
                read()
        assert len(checkpoint.verify().problems) == 1


def test_a_cut_or_repacked_keras_file_is_explained(model, tmp_path):
    model.save_weights(path := tmp_path / "m.weights.h5")
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, "model.weights.h5")
    with pytest.raises(tfio.DataLossError, match="unzip it"):
        load(tmp_path / "m.keras")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(tfio.DataLossError, match=r"m\.weights\.h5: .*cut short"):
        load(path)


def test_hdf5_layouts_and_nothing_from_other_files(tmp_path):
    (tmp_path / "secret").write_bytes(b"12345678")
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["secret"] = noise(2)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("packed", data=noise((50, 60)), compression="gzip", chunks=(7, 7))
        file.create_dataset("swapped", data=noise(300_000, ">f8"), chunks=(999,))
        file["fixed"], file["words"] = np.array([b"ab", b""]), [["a", "bcd"], ["", "e"]]
        file["big"], file["text"], file["empty"] = noise(5, ">f8"), "héllo", np.empty((0, 2), np.int8)
        file["link"] = h5py.ExternalLink(tmp_path / "other.h5", "secret")
        file.create_dataset("external", (8,), "u1", external=[(tmp_path / "secret", 0, 8)])
        file.create_dataset("unwritten", (1 << 40,), "f4", chunks=(10,))
    expected = {"packed": noise((50, 60)), "big": noise(5, "f8"), "empty": np.empty((0, 2), np.int8)}
    expected |= {"swapped": noise(300_000, "f8"), "fixed": np.array([b"ab", b""], object)}
    expected["words"] = np.array([[b"a", b"bcd"], [b"", b"e"]], object)
    with tfio.open_checkpoint(tmp_path / "m.h5") as checkpoint:
        assert_same(checkpoint.load(), {**expected, "text": np.array("héllo".encode(), object)})
        assert sorted(checkpoint.opaque) == ["external", "unwritten"]
