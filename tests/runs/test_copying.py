"""`tfio ckpt cp`."""

import numpy as np
import pytest
from safetensors.numpy import save

from tests.checkpoint.fuzzing import TENSORS, torch_archive
from tests.runs.support import (
    files_in,
    flip,
    identify,
    put,
    report,
    save_steps,
    state_for,
    tensorflow_run,
    trainer_run,
)
from tfio import CheckpointManager


@pytest.mark.parametrize("root", ["local", "s3", "server"], indirect=True)
def test_a_run_goes_to_another_store_and_back(tmp_path, root, cli):
    run = save_steps(CheckpointManager(tmp_path / "a", keep_last=3), [1, 2])
    run.pin(1)
    whole = files_in(tmp_path / "a")
    put(tmp_path / "a/step-00000003.0123456789ab", {".tfio-attempt": "", "state.json": ""})
    assert report(cli, "cp", tmp_path / "a", root)["copied"] == ["step-00000001", "step-00000002"]
    save_steps(run, [3])
    again = report(cli, "cp", tmp_path / "a", root, "--step", 2, "--step", "latest")
    assert (again["unchanged"], again["copied"]) == (["step-00000002"], ["step-00000003"])
    assert cli("ckpt", "cp", root, tmp_path / "b").status == 0
    assert whole.items() <= files_in(tmp_path / "b").items()
    assert identify(CheckpointManager(tmp_path / "b").restore()) == (3, 0)


def test_rules_do_not_travel_with_one_step_or_into_another_run(tmp_path, cli):
    save_steps(CheckpointManager(tmp_path / "a", keep_last=2), [5, 6])
    save_steps(CheckpointManager(tmp_path / "c"), [1])
    cli("ckpt", "cp", tmp_path / "a/step-00000005", tmp_path / "b")
    cli("ckpt", "cp", tmp_path / "a", tmp_path / "c")
    assert [CheckpointManager(tmp_path / name).steps() for name in "bc"] == [[5], [1, 5, 6]]
    assert [report(cli, "ls", tmp_path / name)["retention"] for name in "bc"] == [{}, {}]


def test_a_different_step_is_replaced_only_on_request(tmp_path, cli):
    save_steps(CheckpointManager(tmp_path / "a"), [1, 2])
    target = CheckpointManager(tmp_path / "b")
    target.save(2, state_for(2, 1))
    target.pin(2)
    before = files_in(tmp_path / "b")
    assert "--overwrite" in cli("ckpt", "cp", tmp_path / "a", tmp_path / "b").err
    assert "pinned" in cli("ckpt", "cp", tmp_path / "a", tmp_path / "b", "--overwrite").err
    assert "both the source" in cli("ckpt", "cp", tmp_path / "b", f"{tmp_path}/a/../b/", "--overwrite").err
    assert files_in(tmp_path / "b") == before
    target.unpin(2)
    assert cli("ckpt", "cp", tmp_path / "a", tmp_path / "b", "--overwrite").status == 0
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")
    flip(f"{target.url_of(2)}/state.safetensors", -1)
    assert cli("ckpt", "cp", tmp_path / "a", tmp_path / "b", "--overwrite").status == 0
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_a_damaged_source_is_not_copied(tmp_path, cli):
    run = save_steps(CheckpointManager(tmp_path / "a"), [1])
    flip(f"{run.url_of(1)}/state.safetensors", -1)
    assert "state.safetensors: the file is damaged" in cli("ckpt", "cp", tmp_path / "a", tmp_path / "b").err
    assert CheckpointManager(tmp_path / "b").steps() == []


def test_a_copy_that_reads_back_wrong_is_not_committed(tmp_path, store, cli):
    save_steps(CheckpointManager(tmp_path), [1])
    store.fault = lambda r: "flip" if r.method == "GET" and r.key.endswith(".safetensors") else None
    assert "the copy is damaged" in cli("ckpt", "cp", tmp_path, "s3://b/run").err
    store.fault = None
    assert CheckpointManager("s3://b/run").steps() == []
    assert cli("ckpt", "cp", tmp_path, "s3://b/run").status == 0


def test_a_tensorflow_run_gets_a_state_file_of_its_own(tmp_path, root, cli):
    tensorflow_run(tmp_path / "a", [1, 9, 5], prefix=f"{tmp_path}/a/")
    cli("ckpt", "cp", tmp_path / "a", root)
    assert [saved["step"] for saved in report(cli, "ls", root)["checkpoints"]] == [1, 9, 5]
    assert b"/" not in files_in(root)["checkpoint"]
    cli("ckpt", "cp", tmp_path / "a", tmp_path / "b", "--step", 9)
    cli("ckpt", "cp", tmp_path / "a", tmp_path / "b", "--step", 1)
    assert report(cli, "latest", tmp_path / "b")["step"] == 9


def test_a_trainer_checkpoint_is_replaced_whole(tmp_path, cli):
    trainer_run(tmp_path / "a", {1: 0.5})
    put(trainer_run(tmp_path / "b", {1: 0.7}), {"checkpoint-1/scaler.pt": "x"})
    assert cli("ckpt", "cp", tmp_path / "a", tmp_path / "b", "--overwrite").status == 0
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_a_single_file_and_a_model_folder(tmp_path, store, cli):
    model = {"model.safetensors": save({"w": np.ones(3)}), "config.json": b"{}", "tokenizer/vocab": b"a"}
    put(tmp_path, {**{f"model/{name}": data for name, data in model.items()}, "other/notes": "x"})
    cli("ckpt", "cp", tmp_path / "model", "s3://b/model")
    assert files_in("s3://b/model") == model
    cli("ckpt", "cp", tmp_path / "model/model.safetensors", "s3://b/one")
    cli("ckpt", "cp", tmp_path / "model/model.safetensors", "s3://b/one/renamed.safetensors")
    assert files_in("s3://b/one").keys() == {"model.safetensors", "renamed.safetensors"}
    for source in ("other", "missing", "model/config.json"):
        assert cli("ckpt", "cp", tmp_path / source, "s3://b/none").status == 1
    assert not files_in("s3://b/none")


def test_a_trainer_runs_final_model_is_copied_with_it(tmp_path, root, cli):
    source = trainer_run(tmp_path / "a", {1: 0.5, 2: 0.4})
    put(source, {"model.safetensors": save({"final": np.ones(3)}), "config.json": "{}"})
    assert report(cli, "cp", source, root)["copied"] == ["checkpoint-1", "checkpoint-2", "final model"]
    assert files_in(root) == files_in(source)
    put(source, {"model.safetensors": save({"final": np.zeros(3)})})
    assert "--overwrite" in cli("ckpt", "cp", source, root).err
    assert report(cli, "cp", source, root, "--overwrite")["copied"] == ["final model"]
    assert files_in(root) == files_in(source)
    assert report(cli, "cp", source, tmp_path / "b", "--step", 1)["copied"] == ["checkpoint-1"]


def test_what_a_copy_of_a_run_leaves_out_is_named(tmp_path, cli):
    save_steps(CheckpointManager(tmp_path / "a", keep_last=2), [1]).pin(1)
    put(tmp_path / "a", {"config.yaml": "x", "logs/events": "x"})
    assert report(cli, "cp", tmp_path / "a", tmp_path / "b")["left_out"] == ["config.yaml", "logs"]
    assert "config.yaml, logs" in cli("ckpt", "cp", tmp_path / "a", tmp_path / "b").out
    assert report(cli, "cp", tensorflow_run(tmp_path / "c", [1]), tmp_path / "d")["left_out"] == []


def test_a_run_is_not_copied_into_one_of_another_layout(tmp_path, cli):
    save_steps(CheckpointManager(tmp_path / "a"), [1])
    tensorflow_run(tmp_path / "b", [1])
    before = files_in(tmp_path)
    assert "holds a tensorflow run" in cli("ckpt", "cp", tmp_path / "a", tmp_path / "b").err
    assert "holds a tfio run" in cli("ckpt", "cp", tmp_path / "b", tmp_path / "a").err
    assert files_in(tmp_path) == before


def test_a_saved_model_is_copied_whole_when_its_graph_is_named(tmp_path, cli):
    put(tmp_path, {"w.safetensors": save({"w": np.ones(3)}), "a/saved_model.pb": "graph"})
    cli("ckpt", "convert", tmp_path / "w.safetensors", tmp_path / "a/variables/variables")
    assert cli("ckpt", "cp", tmp_path / "a/saved_model.pb", tmp_path / "b").status == 0
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_a_half_copied_step_does_not_push_a_sound_one_out(root, cli):
    run = save_steps(CheckpointManager(root), [1, 2, 3])
    put(run.url_of(3), {"state.safetensors": "cut"})
    statuses = [saved["status"] for saved in report(cli, "ls", root)["checkpoints"]]
    assert statuses == ["complete", "complete", "unreadable"]
    report(cli, "prune", root, "--keep-last", 1, "-y")
    assert run.steps() == [2, 3]
    report(cli, "rm", root, 3, "-y")
    assert not [name for name in files_in(root) if name.startswith("step-00000003")]
    assert identify(run.restore()) == (2, 0)


def test_an_empty_tensorflow_index_does_not_push_a_sound_one_out(tmp_path, cli):
    put(tensorflow_run(tmp_path, [1, 2, 3]), {"ckpt-3.index": ""})
    assert report(cli, "prune", tmp_path, "--keep-last", 1, "-y")["runs"][0]["deleted"] == ["ckpt-1"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ckpt-3.data-00000-of-00001", b"cut"),
        ("ckpt-3.index", b"cut"),
        ("checkpoint-3/model.safetensors", b"cut"),
        ("checkpoint-3/model.safetensors", None),
        ("checkpoint-3/optimizer.pt", torch_archive()[:-30]),
        ("checkpoint-3/optimizer.pt", b""),
        ("checkpoint-3/model.safetensors.index.json", b'{"weight_map": {"w": "gone.safetensors"}}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_half_copied_foreign_checkpoint_is_neither_counted_nor_copied(tmp_path, cli, name, content):
    run = tmp_path / "a"
    trainer_run(run, dict.fromkeys([1, 2, 3], 0.5)) if "/" in name else tensorflow_run(run, [1, 2, 3])
    (run / name).unlink() if content is None else put(run, {name: content})
    assert "is unreadable" in cli("ckpt", "cp", run, tmp_path / "b").err
    (deleted,) = report(cli, "prune", run, "--keep-last", 1, "-y")["runs"][0]["deleted"]
    assert deleted.endswith("-1")


def write_step(folder):
    with CheckpointManager(folder).saving(1) as url:
        put(url, {"model.pt": torch_archive()})


def write_npz(folder):
    folder.mkdir()
    np.savez_compressed(folder / "m.npz", w=np.random.default_rng(0).random(200))


STORAGE = torch_archive().index(TENSORS["w"].tobytes())
SOURCES = {
    "TensorFlow run": (lambda folder: tensorflow_run(folder, [1]), "", "*.data-*", 0),
    "TensorFlow prefix": (lambda folder: tensorflow_run(folder, [1]), "ckpt-1", "*.data-*", 0),
    "Trainer run": (lambda folder: trainer_run(folder, {1: 0.5}), "", "*/optimizer.pt", STORAGE),
    "model folder": (lambda folder: put(folder, {"model.bin": torch_archive()}), "", "*", STORAGE),
    "file of any name": (lambda folder: put(folder, {"weights": torch_archive()}), "weights", "*", STORAGE),
    "compressed": (write_npz, "m.npz", "*", 700),
    "another writer's step": (write_step, "", "*/model.pt", STORAGE),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_that_fails_its_own_checksums_is_not_copied_and_replaces_nothing(tmp_path, cli, kind):
    write, name, pattern, offset = SOURCES[kind]
    write(source := tmp_path / "a")
    report(cli, "cp", source / name, tmp_path / "b")
    before = files_in(tmp_path / "b")
    flip(damaged := next(source.glob(pattern)), offset)
    for target in ("b", "c"):
        result = cli("ckpt", "cp", source / name, tmp_path / target, "--overwrite")
        assert result.status == 1 and f"{damaged}: " in result.err and "is damaged" in result.err
    assert (files_in(tmp_path / "b"), files_in(tmp_path / "c")) == (before, {})


def test_files_of_unknown_formats_are_copied_as_they_are(tmp_path, cli):
    others = {"vectors.index": "x", "tokens.bin": "", "old.pt": b"\x80\x02", "__0_0.distcp": b"PK\3\4"}
    put(tmp_path / "a", {"model.safetensors": save({"w": np.ones(3)}), **others})
    report(cli, "cp", tmp_path / "a", tmp_path / "b")
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_a_tensorflow_checkpoint_is_copied_from_a_url_with_a_query(tmp_path, store, cli):
    put(tensorflow_run("s3://b/run", [1]), {"ckpt-1.meta": "graph"})
    report(cli, "cp", f"{store.endpoint}/b/run/ckpt-1?token=x", tmp_path)
    assert files_in(tmp_path).keys() == files_in("s3://b/run").keys() - {"checkpoint"}
