"""Checkpoints that the real torch wrote."""

import argparse
import collections
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tfio
from tests.checkpoint.making import MIB, assert_same, flip, load, noise, write


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def saved(torch, tmp_path):
    def save(value, name="model.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


def assert_equal(torch, found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        bits = [
            t.detach().reshape(-1).clone(memory_format=torch.contiguous_format) for t in (found[name], tensor)
        ]
        assert torch.equal(*(t.view(torch.uint8) for t in bits)), name


@pytest.mark.parametrize("protocol", [2, 5])
def test_every_dtype(torch, saved, protocol):
    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    )
    names += " complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    tensors = {name: (torch.rand(3, 4) * 50).to(getattr(torch, name)) for name in names.split()}
    with tfio.open_checkpoint(saved(tensors, pickle_protocol=protocol)) as checkpoint:
        assert_equal(torch, checkpoint.load(framework="torch"), tensors)
        assert_equal(torch, dict(checkpoint.stream(framework="torch")), tensors)
        assert [array.dtype.name for array in checkpoint.load().values()] == list(tensors)
        assert checkpoint.verify() == ([], 0)


def repack(path, compression):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("repacked"), "w", compression) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    return path.with_name("repacked")


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_views_of_shared_storage(torch, saved, compression):
    base = torch.rand(200, 300)
    tensors = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "rows": base[5:9],
        "sparse picks": base[3::7, 10::9],
        "expanded": base[0].expand(4, -1),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": base[3, 4],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(torch.rand(3)),
    }
    path = saved(tensors)
    with tfio.open_checkpoint(path if compression is None else repack(path, compression)) as checkpoint:
        assert_equal(torch, checkpoint.load(framework="torch"), tensors)
        for name in ("transposed", "sparse picks", "expanded", "rows"):
            assert_same(checkpoint.slice(name)[1:, ::-3], tensors[name].numpy()[1:, ::-3])


class Hyperparameters(dict):
    """Like Lightning's AttributeDict."""


def test_a_lightning_checkpoint(torch, saved):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    path = saved(
        {
            "global_step": 2**70,
            "state_dict": model.state_dict(),
            "optimizer_states": [optimizer.state_dict()],
            "callbacks": {"ModelCheckpoint{'mode': 'min'}": {"best_model_score": torch.tensor(0.25)}},
            "hyper_parameters": Hyperparameters(lr=0.1, tag=b"\xff", args=argparse.Namespace(a=1)),
            "milestones": collections.Counter([3]),
            "shape": torch.Size([2, 3]),
            "sparse": torch.eye(2).to_sparse(),
            "conjugate": torch.rand(2, dtype=torch.complex64).conj(),
        },
        "epoch=1.ckpt",
    )
    with tfio.open_checkpoint(path) as checkpoint:
        state = {f"state_dict/{name}": tensor for name, tensor in model.state_dict().items()}
        assert_equal(torch, checkpoint.load(state, framework="torch"), state)
        assert_same(
            checkpoint["optimizer_states/0/state/1/exp_avg"], optimizer.state[model[0].bias]["exp_avg"]
        )
        assert checkpoint["callbacks/ModelCheckpoint{'mode': 'min'}/best_model_score"] == 0.25
        assert checkpoint.metadata.items() >= {("global_step", 2**70), ("hyper_parameters/tag", b"\xff")}
        assert checkpoint.metadata["optimizer_states/0/param_groups/0/betas"] == (0.9, 0.999)
        assert (checkpoint.metadata["shape"], checkpoint.metadata["milestones/3"]) == ((2, 3), 1)
        assert checkpoint.opaque["hyper_parameters/args"] == "argparse.Namespace"
        assert sorted(checkpoint.opaque) == ["conjugate", "hyper_parameters/args", "sparse"]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_is_run(torch, saved, tmp_path):
    with tfio.open_checkpoint(
        saved({"w": torch.ones(2), "trap": MakesAFolder(tmp_path / "ran")})
    ) as checkpoint:
        assert list(checkpoint.load()) == ["w"]
        assert checkpoint.opaque == {"trap": "posix.mkdir"}
    assert not (tmp_path / "ran").exists()


def test_a_whole_module_is_opaque_but_its_tensors_are_named_as_in_its_state_dict(torch, saved):
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 2, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    )
    with tfio.open_checkpoint(saved(model)) as checkpoint:
        assert_equal(torch, checkpoint.load(framework="torch"), model.state_dict())
        assert checkpoint.opaque == {"object": "torch.nn.modules.container.Sequential"}


def test_a_bare_tensor_clashing_names_and_cycles(torch, saved):
    assert list(load(saved(torch.ones(2)))) == ["tensor"]
    tree = {1: torch.tensor(1), "1": torch.tensor(2), "a/b": torch.tensor(3), "a": {"b": torch.tensor(4)}}
    tree["self"] = tree
    with tfio.open_checkpoint(saved(tree)) as checkpoint:
        assert checkpoint.load() == {"1": 1, "1~2": 2, "a/b": 3, "a/b~2": 4}
        assert list(checkpoint.opaque) == ["self"]


def test_a_vast_expansion_is_not_allocated(torch, saved):
    with tfio.open_checkpoint(saved({"vast": torch.ones(1).expand(1 << 40)})) as checkpoint:
        assert checkpoint.load() == {}
        assert "expands 4 bytes" in checkpoint.opaque["vast"]


@pytest.mark.parametrize("view", [False, True])
def test_a_wrong_bit_is_caught(torch, saved, view):
    tensor = torch.rand(100)
    path = saved({"w": tensor[:50] if view else tensor})
    flip(path, path.read_bytes().index(tensor.numpy().tobytes()))
    with pytest.raises(tfio.DataLossError, match="CRC32 should be"):
        load(path)


def test_a_file_saved_without_checksums(torch, saved, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    with tfio.open_checkpoint(saved({"w": torch.ones(3)})) as checkpoint:
        assert checkpoint["w"].tolist() == [1, 1, 1]
        assert checkpoint.verify() == ([], 1)


def test_cut_and_old_files_are_explained(torch, saved):
    path = saved({"w": torch.ones(3000)})
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(tfio.DataLossError, match=r"model\.pt: .*cut short"):
        load(path)
    with pytest.raises(tfio.DataLossError, match=r"before 1\.6"):
        load(saved({"w": torch.ones(3)}, _use_new_zipfile_serialization=False))


def test_opening_downloads_only_both_ends(torch, saved, store):
    tensors = {f"t{number}": torch.full([MIB // 8], number) for number in range(12)} | {"none": torch.ones(0)}
    with tfio.open_checkpoint(store.link("b/m.pt", saved(tensors))) as checkpoint:
        assert store.counts["bytes_sent"] <= 2 * MIB
        assert_equal(torch, checkpoint.load(["t5"], framework="torch"), {"t5": tensors["t5"]})
    assert store.counts["bytes_sent"] <= 4 * MIB


def test_shards_with_an_index(torch, saved, tmp_path):
    homes = {
        name: saved({name: torch.ones(2)}, f"pytorch_model-0000{name}-of-00002.bin").name for name in "12"
    }
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert list(load(tmp_path)) == ["1", "2"]


def test_what_torch_has_no_dtype_for_stays_an_array(torch, tmp_path):
    with tfio.open_checkpoint(write(tmp_path, {"a": noise(2), "s": np.array([b"x"])}, "npz")) as checkpoint:
        assert [type(value) for value in checkpoint.load(framework="torch").values()] == [
            torch.Tensor,
            np.ndarray,
        ]


def test_safetensors_opens_what_convert_wrote(torch, saved, tmp_path, cli):
    from safetensors.torch import load_file

    tensors = {"w": torch.rand(3, 3).T, "n": torch.arange(3), "mask": torch.ones(3, dtype=torch.bool)}
    path = saved({"state_dict": tensors, "other": torch.ones(1), "epoch": 3})
    options = ["--include", "state_dict/*", "--strip-prefix", "state_dict/", "--dtype", "bfloat16"]
    assert cli("ckpt", "convert", path, tmp_path / "m.safetensors", *options).status == 0
    found = load_file(tmp_path / "m.safetensors")
    assert_equal(torch, {name: found[name] for name in tensors}, tensors | {"w": tensors["w"].bfloat16()})


def test_show_imports_no_framework_and_nothing_heavy(torch, saved, tmp_path):
    paths = [saved({"w": torch.ones(2, dtype=torch.bfloat16)})]
    paths += [write(tmp_path, {"w": noise(2)}, format) for format in ("safetensors", "npz", "tensorflow")]
    script = """if True:
        import sys
        from tfio.cli import app
        for path in sys.argv[1:]:
            app(["ckpt", "show", path], standalone_mode=False)
        print(*sys.modules)"""
    out = subprocess.run(
        [sys.executable, "-c", script, *paths], check=True, capture_output=True, text=True
    ).stdout
    assert "bfloat16" in out
    assert not {"torch", "tensorflow", "numba", "pyarrow", "h5py", "ml_dtypes"} & set(out.split())
