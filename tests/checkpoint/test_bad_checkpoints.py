"""Files as they really go wrong: each gets an error with the path and the likely cause."""

import gzip
import json
import pickle
import re

import pytest

import tfio
from tests.checkpoint.fuzzing import torch_archive, zipped
from tests.checkpoint.making import assert_same, load, noise, put_folder, sharded, write

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 440473133\n"
IMPOSTORS = {
    "Git LFS pointer": POINTER,
    "HTML page": b"\n<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>",
    "store's error reply": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "empty": b"",
}
NAMES = "m.safetensors m.safetensors.index.json m.index m.pt m.ckpt m.keras m.weights.h5 m.npz checkpoint"
SHARDS = [{"a": noise(3)}, {"b": noise(4)}]
SECOND = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("cause", IMPOSTORS)
def test_something_else_in_a_checkpoints_place(tmp_path, name, cause):
    path = put_folder(tmp_path, {name: IMPOSTORS[cause]}) / name
    cause = "empty|names no checkpoint" if cause == "empty" else cause
    with pytest.raises(tfio.DataLossError, match=f"{re.escape(str(path))}: .*({cause})"):
        load(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(b"weights"), "gzip"),
        (pickle.dumps({"a": 1}), "bare pickle"),
        (zipped({"notes.txt": b""}), "holds notes.txt"),
        (b"just some text", "starts with b'just some text'"),
    ],
    ids=["gzip", "pickle", "zip", "text"],
)
def test_other_kinds_of_file_are_named(tmp_path, data, cause):
    with pytest.raises(tfio.DataLossError, match=cause):
        load(put_folder(tmp_path, {"m.pt": data}))


@pytest.mark.parametrize("format", ["safetensors", "npz", "tensorflow", "pytorch"])
def test_a_cut_file_is_refused_when_it_is_opened(tmp_path, format):
    if format == "pytorch":
        path = put_folder(tmp_path, {"m.pt": torch_archive()}) / "m.pt"
    else:
        path = write(tmp_path, {"a": noise(50), "b": noise(50)}, format)
    for file in list(tmp_path.iterdir()):
        whole = file.read_bytes()
        for size in (5, 20, len(whole) // 2, len(whole) - 1):
            file.write_bytes(whole[:size])
            with pytest.raises(tfio.DataLossError, match=f"{re.escape(str(file))}: .*cut short"):
                tfio.open_checkpoint(path)
        file.write_bytes(whole)


def test_a_missing_or_replaced_shard_is_named(tmp_path):
    put_folder(tmp_path, sharded(SHARDS) | {SECOND: POINTER})
    with pytest.raises(tfio.DataLossError, match=f"{SECOND}: .*Git LFS"):
        tfio.open_checkpoint(tmp_path)
    put_folder(tmp_path, {SECOND: sharded([{}, {"other": noise(4)}])[SECOND]})
    with pytest.raises(tfio.DataLossError, match=r"'b' is not in .* different saves"):
        tfio.open_checkpoint(tmp_path)
    (tmp_path / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match=f"needs this shard.*{SECOND}"):
        tfio.open_checkpoint(tmp_path)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="their index is missing"):
        tfio.open_checkpoint(tmp_path)


@pytest.mark.parametrize("elements", [3, 300])
def test_missing_parts_of_a_tensorflow_checkpoint_are_named(tmp_path, elements):
    prefix = write(tmp_path, {"a": noise(elements)}, "tensorflow")
    data = tmp_path / f"{prefix.name}.data-00000-of-00001"
    data.write_bytes(POINTER)
    with pytest.raises(tfio.DataLossError, match=f"{data.name}: .*Git LFS"):
        load(prefix)
    data.rename(tmp_path / "other.data-00000-of-00001")
    with pytest.raises(FileNotFoundError, match=f"needs this shard.*{data.name}"):
        tfio.open_checkpoint(prefix)
    with pytest.raises(FileNotFoundError, match=r"needs this index.*other\.index"):
        tfio.open_checkpoint(tmp_path / "other.data-00000-of-00001")
    with pytest.raises(FileNotFoundError, match=r"No such checkpoint.*absent"):
        tfio.open_checkpoint(tmp_path / "absent")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "ckpt-7"\n')
    with pytest.raises(FileNotFoundError, match=r"as the latest, but it is missing.*ckpt-7"):
        tfio.open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "form", ["../{name}", "{folder}/{name}", "file://{folder}/{name}", "sub/../../{name}"]
)
def test_an_index_cannot_point_outside_its_folder(tmp_path, form):
    names = [write(tmp_path, SHARDS[0], format).name for format in ("safetensors", "tensorflow")]
    file, prefix = (form.format(folder=tmp_path, name=name) for name in names)
    index = json.dumps({"weight_map": {"a": file}}).encode()
    with pytest.raises(tfio.DataLossError, match=f"{INDEX}: .*not a file inside its folder"):
        tfio.open_checkpoint(put_folder(tmp_path / "model", {INDEX: index}))
    state = f'model_checkpoint_path: "{prefix}"'.encode()
    with pytest.raises(tfio.DataLossError, match=r"checkpoint: .*outside its folder"):
        tfio.open_checkpoint(put_folder(tmp_path / "run", {"checkpoint": state}))


def test_indexes_saved_by_a_windows_editor(tmp_path):
    contents = sharded(SHARDS)
    edited = json.dumps(json.loads(contents[INDEX]), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert list(load(put_folder(tmp_path / "model", contents | {INDEX: edited}))) == ["a", "b"]
    write(tmp_path, SHARDS[0], "tensorflow")
    state = 'model_checkpoint_path: "C:\\\\runs\\\\model.tensorflow"\r\n'.encode("utf-8-sig")
    assert_same(load(put_folder(tmp_path, {"checkpoint": state})), SHARDS[0])


def test_a_safetensors_header_must_account_for_every_byte(tmp_path):
    path = write(tmp_path, {"a": noise(2), "b": noise(2)})
    whole = path.read_bytes()
    damage = {
        "appended": whole + b"\0",
        "expected a tensor at data offset": whole.replace(b'"b"', b'"a"'),
        "needs 16 bytes but has 8": whole.replace(b"F32", b"F64"),
    }
    for message, data in damage.items():
        path.write_bytes(data)
        with pytest.raises(tfio.DataLossError, match=message):
            tfio.open_checkpoint(path)
    path.write_bytes(whole.replace(b"F32", b"F99", 1))
    with tfio.open_checkpoint(path) as checkpoint:
        assert (list(checkpoint), list(checkpoint.opaque)) == (["b"], ["a"])


@pytest.mark.parametrize(
    "names",
    [
        "model.bin",
        "weights.bin training_args.bin",
        "model.bin optimizer.pt",
        "adapter_model.bin other.pt",
        "best.pt tokens.bin",
        "optimizer.pt",
    ],
)
def test_a_folder_stands_for_its_only_weights(tmp_path, names):
    with tfio.open_checkpoint(put_folder(tmp_path, dict.fromkeys(names.split(), torch_archive()))) as found:
        assert found.files[0].name == names.split()[0]
