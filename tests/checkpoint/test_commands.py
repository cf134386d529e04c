"""tfio ckpt show, verify, diff and convert."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file

import tfio
from tests.checkpoint.fuzzing import torch_archive
from tests.checkpoint.making import MIB, assert_same, flip, load, noise, put_folder, write
from tfio.checkpoint import loading

MODEL = {
    "layer.0.w": np.arange(6, dtype=np.float32).reshape(2, 3),
    "layer.1.w": noise(4),
    "step": np.array(7),
}


def strict_json(result):
    return json.loads(result.out, parse_constant=pytest.fail)


def words(result):
    return [line.split() for line in result.out.splitlines()]


def test_show_lists_tensors_and_totals(tmp_path, cli):
    path = write(tmp_path, MODEL)
    shown = cli("ckpt", "show", path)
    assert ["layer.0.w", "float32", "[2,", "3]", "24", "B"] in words(shown)
    assert "safetensors: 3 tensors, 11 elements, 48 B (float32 40 B, int64 8 B)" in shown.out
    report = strict_json(cli("ckpt", "show", path, "--json", "--include", "layer.*", "--exclude", "*.1.*"))
    assert report["tensors"] == [{"name": "layer.0.w", "dtype": "float32", "shape": [2, 3], "bytes": 24}]
    assert report["totals"] == {"tensors": 1, "elements": 6, "bytes": 24}


def test_show_lists_values_and_opaque_objects(tmp_path, cli):
    path = put_folder(tmp_path, {"m.pt": torch_archive()})
    assert ["m", "torch.nn.Module"] in words(cli("ckpt", "show", path))
    assert strict_json(cli("ckpt", "show", path, "--json"))["metadata"]["rest/big"] == 2**70
    assert cli("ckpt", "show", path, "rest/big").out == f"{2**70}\n"


def test_show_downloads_headers_only(store, cli):
    url = store.put("b/m", save({"w": np.zeros(8 * MIB, np.uint8)}))
    assert cli("ckpt", "show", url).status == 0
    assert store.counts["bytes_sent"] == MIB


def test_show_stats(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(loading, "_GROUP_BYTES", 1000)
    long = np.arange(5000, dtype=np.float32)
    tensors = {
        "odd": np.array([1, np.nan, -np.inf, 3, np.nan], ml_dtypes.bfloat16),
        "nans": np.full(2, np.nan),
        "long": long,
        "empty": noise(0),
        "mask": np.array([True, False]),
    }
    rows = strict_json(cli("ckpt", "show", write(tmp_path, tensors), "--stats", "--json"))["tensors"]
    assert {row["name"]: list(row["stats"].values()) for row in rows} == {
        "odd": [1, 3, 2, 2, 1],
        "nans": [None, None, None, 2, 0],
        "long": [0, 4999, 2499.5, 0, 0],
        "empty": [None, None, None, 0, 0],
        "mask": [0, 1, 0.5, 0, 0],
    }
    assert "odd bfloat16 [5] 10 B 1 3 2 2 1".split() in words(cli("ckpt", "show", tmp_path, "--stats"))  # noqa: SIM905


def test_show_one_tensor(tmp_path, cli):
    path = write(tmp_path, MODEL | {"text": np.array([b"\x1b[2J"]), "nan": np.array([np.nan])}, "npz")
    assert "[3., 4., 5.]]" in cli("ckpt", "show", path, "layer.0.w").out
    assert strict_json(cli("ckpt", "show", path, "layer.0.w", "--slice", "[-1, ::2]", "--json"))[
        "values"
    ] == [3, 5]
    assert strict_json(cli("ckpt", "show", path, "nan", "--json"))["values"] == ["nan"]
    assert "\x1b" not in cli("ckpt", "show", path, "text", "--stats").out
    for part in ("9", "open('x')"):
        assert cli("ckpt", "show", path, "layer.0.w", "--slice", part).status == 2
    failed = cli("ckpt", "show", path, "absent")
    assert failed.status == 1
    assert "no tensor 'absent'" in failed.err


def test_names_cannot_drive_the_terminal(tmp_path, cli):
    hostile = write(tmp_path, {"\x1b[2J\nfake": noise(1)}, name="hostile")
    for result in (cli("ckpt", "show", hostile), cli("ckpt", "diff", hostile, write(tmp_path, MODEL))):
        assert r"\x1b[2J\nfake" in result.out


def test_verify_reports_every_damaged_tensor(tmp_path, cli):
    prefix = write(tmp_path, MODEL, "tensorflow")
    assert "OK: 3 tensors in 2 files" in cli("ckpt", "verify", prefix).out
    for offset in (0, -1):
        flip(tmp_path / f"{prefix.name}.data-00000-of-00001", offset)
    result = cli("ckpt", "verify", prefix, "--json")
    assert (result.status, strict_json(result)["ok"]) == (1, False)
    assert [problem.split("'")[1] for problem in strict_json(result)["problems"]] == ["layer.0.w", "step"]


def test_verify_says_when_there_was_nothing_to_check_against(tmp_path, cli):
    path = write(tmp_path, MODEL)
    assert "3 without a stored checksum" in cli("ckpt", "verify", path).out
    path.write_bytes(path.read_bytes()[:-1])
    result = cli("ckpt", "verify", path, "--json")
    assert result.status == 1
    assert "cut short" in strict_json(result)["problems"][0]


def test_a_run_opens_at_its_latest_step_with_its_checksums(tmp_path, cli):
    run = tfio.CheckpointManager(tmp_path / "run")
    for step in (9, 10):
        run.save(step, {"model": {"w": noise(9, seed=step)}})
    assert_same(load(tmp_path / "run"), {"model/w": noise(9, seed=10)})
    assert_same(load(tmp_path / "run/step-00000009"), {"model/w": noise(9, seed=9)})
    assert "all checksums match" in cli("ckpt", "verify", tmp_path / "run").out
    assert "1 changed" in cli("ckpt", "diff", tmp_path / "run/step-00000009", tmp_path / "run").out
    flip(next(tmp_path.glob("run/step-00000010.*/*.safetensors")), -1)
    for command, *rest in (["verify"], ["show", "model/w"], ["convert", tmp_path / "out.npz"]):
        result = cli("ckpt", command, tmp_path / "run", *rest)
        assert result.status == 1
        assert "CRC32C should be" in result.out + result.err
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "rank0.distcp"])
def test_verify_checks_the_files_of_another_writer(tmp_path, cli, name):
    with tfio.CheckpointManager(tmp_path).saving(1) as url, tfio.open(f"{url}/{name}", "wb") as file:
        file.write(save(MODEL))
    assert cli("ckpt", "verify", tmp_path).status == 0
    (path,) = tmp_path.glob(f"*/{name}")
    path.write_bytes(path.read_bytes()[:-1])
    result = cli("ckpt", "verify", tmp_path)
    assert result.status == 1
    assert name in result.out


def test_diff_names_shapes_dtypes_and_values(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(loading, "_GROUP_BYTES", 1000)
    long = np.arange(2000, dtype=np.float32)
    pairs = {
        "same": (np.array([np.nan, np.inf, 0.0]), np.array([np.nan, np.inf, -0.0])),
        "moved": (long, long + (long == 3) * np.float32(0.5) + (long == 1999) * np.float32(0.25)),
        "cast": (long, long.astype(np.float64)),
        "reshaped": (long[:6], long[:6].reshape(2, 3)),
        "large": (np.array([2**62, -(2**63)]), np.array([2**62 + 1, -(2**63)])),
        "unsigned": (np.array([0], np.uint8), np.array([255], np.uint8)),
        "diverged": (np.array([1.0, 2.0]), np.array([np.nan, 5.0])),
        "text": (np.array([b"a", b"b"]), np.array([b"a", b"c"])),
    }
    first = write(tmp_path, {name: pair[0] for name, pair in pairs.items()} | {"old": long}, "tensorflow")
    second = write(tmp_path, {name: pair[1] for name, pair in pairs.items()} | {"new": long}, "npz")
    result = cli("ckpt", "diff", first, second, "--json")
    report = strict_json(result)
    assert (result.status, report["same"], report["only_first"], report["only_second"]) == (
        1,
        1,
        ["old"],
        ["new"],
    )
    assert {row["name"]: (row["differing"], row["largest_difference"]) for row in report["changed"]} == {
        "moved": (2, 0.5),
        "cast": (0, 0),
        "reshaped": (None, None),
        "large": (1, 1),
        "unsigned": (1, 255),
        "diverged": (2, "nan"),
        "text": (1, None),
    }
    text = cli("ckpt", "diff", first, second).out
    assert all(
        part in text for part in ("2 of 2,000 elements, by up to 0.5", "float32 -> float64", "[6] -> [2, 3]")
    )
    assert cli("ckpt", "diff", first, second, "--include", "moved", "--tolerance", "0.5").status == 0
    assert cli("ckpt", "diff", first, second, "--include", "moved", "--no-values").status == 0
    assert cli("ckpt", "diff", first, first).status == 0


@pytest.mark.parametrize("source", ["safetensors", "npz", "tensorflow"])
@pytest.mark.parametrize("target", ["out.safetensors", "out.npz", "out.ckpt"])
def test_convert_between_all_formats(tmp_path, cli, monkeypatch, source, target):
    monkeypatch.setattr(loading, "_GROUP_BYTES", 1000)
    tensors = MODEL | {"bytes": noise(3, "uint8"), "long": noise((70, 30), "float64"), "empty": noise((2, 0))}
    result = cli("ckpt", "convert", write(tmp_path, tensors, source), tmp_path / target, "--json")
    assert strict_json(result)["tensors"] == len(tensors)
    read = {"out.safetensors": load_file, "out.npz": lambda path: dict(np.load(path))}.get(target, load)
    assert_same(read(tmp_path / target), tensors)


def test_convert_filters_casts_and_keeps_metadata(tmp_path, store, cli):
    save_file(MODEL, tmp_path / "in", {"format": "pt"})
    options = [
        "--exclude",
        "*.1.*",
        "--strip-prefix",
        "layer.",
        "--dtype",
        "bfloat16",
        "--dtype",
        "int64=int8",
    ]
    assert (
        cli("ckpt", "convert", tmp_path / "in", "s3://b/out.x", "--format", "safetensors", *options).status
        == 0
    )
    with safe_open(put_folder(tmp_path, {"out": store.get("b/out.x")}) / "out", "np") as file:
        assert file.metadata() == {"format": "pt"}
    expected = {"0.w": MODEL["layer.0.w"].astype(ml_dtypes.bfloat16), "step": np.array(7, np.int8)}
    assert_same(load("s3://b/out.x"), expected)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out.npz", ["--dtype", "float16"], "'big' holds 100000.0, which float16 cannot"),
        ("out.ckpt", ["--dtype", "float8_e4m3fn"], "which float8_e4m3fn cannot"),
        ("out.npz", ["--dtype", "int64=uint8"], "'count' holds -1"),
        ("out.npz", ["--dtype", "int64=float32"], "'count' holds 16777217"),
        ("out.npz", ["--dtype", "int8"], "say what to cast"),
        ("out.npz", ["--dtype", "bf16"], "unknown dtype 'bf16'"),
        ("out.npz", ["--dtype", "bfloat16"], "npz cannot hold 'big'"),
        ("out.safetensors", [], "cannot hold 'x.big', of dtype string; exclude it"),
        ("out.npz", ["--include", "bgi"], "no name matches 'bgi'"),
        ("out.npz", ["--exclude", "*"], "no tensor to write"),
        ("out.npz", ["--strip-prefix", "x."], "would both be named 'big'"),
        ("out.pt", [], "suggests no format"),
        ("model.npz", ["--overwrite"], "part of the source"),
    ],
)
def test_convert_refuses_to_lose_data_and_writes_nothing(tmp_path, cli, target, options, message):
    source = write(
        tmp_path,
        {"big": np.array([1.0, 1e5]), "count": np.array([-1, 2**24 + 1]), "x.big": np.array([b"x"])},
        "npz",
    )
    before = source.read_bytes()
    result = cli("ckpt", "convert", source, tmp_path / target, *options)
    assert result.status == 1
    assert message in result.err
    assert (list(tmp_path.iterdir()), source.read_bytes()) == ([source], before)


@pytest.mark.parametrize("target", ["out.npz", "out"])
def test_convert_overwrites_only_when_asked(tmp_path, cli, target):
    source = write(tmp_path, MODEL)
    assert cli("ckpt", "convert", source, tmp_path / target, "--include", "step").status == 0
    assert "File exists" in cli("ckpt", "convert", source, tmp_path / target).err
    assert list(load(tmp_path / target)) == ["step"]
    assert cli("ckpt", "convert", source, tmp_path / target, "--overwrite").status == 0
    assert_same(load(tmp_path / target), MODEL)


def test_commands_never_hold_a_large_tensor_whole(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(loading, "_GROUP_BYTES", MIB)
    source = write(tmp_path, {"w": np.ones(8 * MIB, np.float32)})
    commands = [
        ["convert", tmp_path / "out", "--dtype", "float16"],
        ["diff", source],
        ["verify"],
        ["show", "--stats"],
    ]
    tracemalloc.start()
    try:
        for command, *rest in commands:
            assert cli("ckpt", command, source, *rest).status == 0
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


def test_the_plain_values_of_a_step_are_shown_but_not_exported(tmp_path, cli):
    groups = [{"lr": 0.1, "betas": (0.9, float("inf"))}]
    state = {"w": np.ones(2), "step": 3, "token": "private", "groups": groups, "by": {np.int64(7): None}}
    tfio.CheckpointManager(tmp_path / "run").save(3, state)
    with tfio.open_checkpoint(tmp_path / "run") as ckpt:
        values = {"groups/0/lr": 0.1, "groups/0/betas": [0.9, float("inf")], "by/7": None}
        assert ckpt.metadata == {"step": 3, "token": "private", **values}
    assert cli("ckpt", "show", tmp_path / "run", "step").out == "3\n"
    target = tmp_path / "out.safetensors"
    assert "token" in strict_json(cli("ckpt", "convert", tmp_path / "run", target, "--json"))["left_out"]
    assert b"private" not in target.read_bytes()


def test_convert_never_overwrites_its_source_under_another_spelling(tmp_path, cli):
    source = tmp_path / "m.safetensors"
    save_file(MODEL, source)
    (tmp_path / "link").symlink_to(tmp_path)
    result = cli(
        "ckpt", "convert", source, tmp_path / "link/m.safetensors", "--overwrite", "--include", "step"
    )
    assert "part of the source" in result.err
    assert load_file(source).keys() == MODEL.keys()
