"""Runs that TensorFlow, the Trainer and Lightning wrote."""

import os
import shutil

import pytest

import tfio
from tests.checkpoint.fuzzing import torch_archive
from tests.checkpoint.making import load
from tests.runs.support import files_in, flip, listed, put, report, tensorflow_run, trainer_run


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def tensorflow_manager(tf, folder, steps=(), keep=None):
    checkpoint = tf.train.Checkpoint(value=tf.Variable(0))
    manager = tf.train.CheckpointManager(checkpoint, str(folder), max_to_keep=keep)
    for step in steps:
        checkpoint.value.assign(step)
        manager.save(step)
    return manager


def names(manager):
    return [os.path.basename(path) for path in manager.checkpoints]


def test_tensorflow_goes_on_after_rm_and_prune(tf, tmp_path, cli):
    tensorflow_manager(tf, tmp_path, [1, 2, 9, 10, 11])
    assert report(cli, "latest", tmp_path)["url"] == tf.train.latest_checkpoint(tmp_path)
    cli("ckpt", "rm", tmp_path, 1, 11, "-y")
    manager = tensorflow_manager(tf, tmp_path)
    assert names(manager) == ["ckpt-2", "ckpt-9", "ckpt-10"]
    manager.restore_or_initialize()
    assert manager.checkpoint.value.numpy() == 10
    cli("ckpt", "prune", tmp_path, "--keep-last", 2, "-y")
    assert names(tensorflow_manager(tf, tmp_path, [12], keep=2)) == ["ckpt-10", "ckpt-12"]
    assert len(os.listdir(tmp_path)) == 5
    cli("ckpt", "rm", tmp_path, 10, 12, "-y")
    assert os.listdir(tmp_path) == []


def test_tensorflow_loads_a_copied_run_or_prefix(tf, tmp_path, cli):
    tensorflow_manager(tf, tmp_path / "a", [1, 2])
    cli("ckpt", "cp", tmp_path / "a", tmp_path / "b")
    assert names(tensorflow_manager(tf, tmp_path / "b")) == ["ckpt-1", "ckpt-2"]
    cli("ckpt", "cp", tmp_path / "a/ckpt-1", tmp_path / "c")
    assert tf.train.load_variable(str(tmp_path / "c/ckpt-1"), "value/.ATTRIBUTES/VARIABLE_VALUE") == 1


def test_pruning_a_copy_with_absolute_paths_leaves_the_original_alone(tf, tmp_path, cli):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.Variable(1).initializer)
        saver = tf.compat.v1.train.Saver()
        for step in (1, 2, 3):
            saver.save(session, str(tmp_path / "a/modèle.ckpt"), step)
    before = files_in(tmp_path / "a")
    assert str(tmp_path).encode() in before["checkpoint"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    cli("ckpt", "prune", tmp_path / "b", "--keep-last", 1, "-y")
    assert files_in(tmp_path / "a") == before
    assert len(os.listdir(tmp_path / "b")) == 4
    assert tf.train.latest_checkpoint(tmp_path / "b") == str(tmp_path / "b/modèle.ckpt-3")


def test_only_what_tensorflows_state_file_records_rotates(root, cli):
    tensorflow_run(root, [0])
    tensorflow_run(root, [10, 1, 5])
    put(root, {"vectors.index": "x", "ckpt-7.data-00000-of-00001": "x", "ckpt-8_temp/part": "x"})
    found = {name: (saved["status"], saved["latest"]) for name, saved in listed(cli, root).items()}
    expected = {f"ckpt-{step}": ("complete", step == 5) for step in (0, 10, 1, 5)}
    assert found == expected | dict.fromkeys(["ckpt-7", "ckpt-8_temp"], ("incomplete", False))
    cli("ckpt", "pin", root, 10)
    cli("ckpt", "prune", root, "--keep-last", 1, "--incomplete-older-than", "0s", "-y")
    assert list(listed(cli, root)) == ["ckpt-0", "ckpt-10", "ckpt-5"]
    assert {"vectors.index", "ckpt-10.data-00000-of-00001"} <= files_in(root).keys()


@pytest.mark.parametrize("poll", ["latest", "open_checkpoint"])
def test_a_rewritten_state_file_is_seen_at_once(store, cli, monkeypatch, poll):
    monkeypatch.setenv("TFIO_CACHE_STAT_MAX_AGE", "never")
    monkeypatch.setenv("TFIO_CACHE_MAX_AGE", "never")
    tensorflow_run("s3://b/run", [1, 2])
    for step in (1, 2):
        store.put("b/run/checkpoint", f'model_checkpoint_path: "ckpt-{step}"\r\n'.encode())
        store.objects["b", "run/checkpoint"] = store.objects["b", "run/checkpoint"]._replace(mtime=1e9)
        if poll == "latest":
            assert report(cli, "latest", "s3://b/run")["step"] == step
        else:
            assert load("s3://b/run")["w"][0] == step


def test_a_trainer_run(root, cli):
    trainer_run(root, {500: 0.9, 1000: 0.1, 1500: 0.5, 2000: 0.7, 2500: 0.8}, best=1000)
    others = {"checkpoint-1/model.safetensors": "mine", "checkpoint-best/x": "x", "runs/events": "x"}
    put(root, {**others, "checkpoint-3000/training_args.bin": "x", "checkpoint-3500/trainer_state.json": "{"})
    found = listed(cli, root)
    assert found["checkpoint-500"]["metrics"] == {"loss": 2.5, "eval_loss": 0.9}
    assert [name for name, saved in found.items() if saved["best"]] == ["checkpoint-1000"]
    assert report(cli, "latest", root)["url"] == f"{root}/checkpoint-2500"
    with tfio.open_checkpoint(root) as opened:
        assert opened["w"][0] == 2500
    cli("ckpt", "prune", root, "--keep-best", 2, "--metric", "eval_loss", "--mode", "min", "-y")
    assert [saved["step"] for saved in listed(cli, root).values()] == [1, 1000, 1500, 2500, 3000, 3500]
    cli("ckpt", "prune", root, "--keep-last", 1, "--incomplete-older-than", "0s", "-y")
    assert [saved["step"] for saved in listed(cli, root).values()] == [1, 1000, 2500, 3500]
    assert others.keys() <= files_in(root).keys()


def test_a_linked_trainer_checkpoint_loses_only_its_link(tmp_path, cli):
    before = files_in(trainer_run(tmp_path / "a", {1: 0.5}))
    trainer_run(tmp_path / "b", {2: 0.5})
    os.symlink(tmp_path / "a/checkpoint-1", tmp_path / "b/checkpoint-1")
    cli("ckpt", "rm", tmp_path / "b", 1, "-y")
    assert (os.listdir(tmp_path / "b"), files_in(tmp_path / "a")) == (["checkpoint-2"], before)


def lightning_run(folder, losses, monitor="val_loss"):
    """The files that Lightning's ModelCheckpoint leaves, four steps to an epoch."""
    import torch

    scores = {}
    for epoch, loss in enumerate(losses):
        name = f"epoch={epoch}-step={4 * epoch + 4}.ckpt"
        scores[f"/elsewhere/{name}"] = torch.tensor(loss)
        callback = {
            "monitor": monitor,
            "best_model_path": min(scores, key=scores.get),
            "best_k_models": scores,
        }
        content = {
            "epoch": epoch,
            "global_step": 4 * epoch + 4,
            "pytorch-lightning_version": "2.6.6",
            "state_dict": {"w": torch.tensor([epoch])},
            "callbacks": {f"ModelCheckpoint{{'monitor': {monitor!r}, 'mode': 'min'}}": callback},
        }
        for each in (name, "last.ckpt"):
            with tfio.open(f"{folder}/{each}", "wb") as file:
                torch.save(content, file)
    with tfio.open(f"{folder}/plain.ckpt", "wb") as file:
        torch.save({"global_step": 1}, file)


def test_a_lightning_run(root, cli):
    lightning_run(root, [1.0, 0.25, 0.5, 0.75], monitor="val/loss")
    put(root, {"cut.ckpt": b"PK\x03\x04"})
    found = listed(cli, root)
    assert found["epoch=2-step=12.ckpt"]["metrics"] == {"epoch": 2, "val/loss": 0.5}
    assert (found["cut.ckpt"]["status"], report(cli, "latest", root)["step"]) == ("unreadable", 16)
    with tfio.open_checkpoint(root) as opened:
        assert opened["state_dict/w"][0] == 3
    assert "could mean" in cli("ckpt", "rm", root, 16, "-y").err
    cli("ckpt", "prune", root, "--keep-last", 1, "--incomplete-older-than", "0s", "-y")
    kept = {"epoch=1-step=8.ckpt", "epoch=3-step=16.ckpt", "last.ckpt", "plain.ckpt", "cut.ckpt"}
    assert files_in(root).keys() == kept


def test_what_last_ckpt_links_to_stays(tmp_path, cli):
    lightning_run(tmp_path, [0.1, 0.2, 0.3], monitor=None)
    os.unlink(tmp_path / "last.ckpt")
    os.symlink("epoch=1-step=8.ckpt", tmp_path / "last.ckpt")
    cli("ckpt", "prune", tmp_path, "--keep-last", 1, "-y")
    assert listed(cli, tmp_path).keys() == {"epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"}


@pytest.fixture
def saved_model(tf, tmp_path):
    model = tf.Module()
    model.weight = tf.Variable([[1.0], [2.0]])
    spec = tf.TensorSpec([None, 2], name="x")
    model.serve = tf.function(lambda x: {"y": tf.matmul(x, model.weight, name="product")}, [spec])
    tf.saved_model.save(model, tmp_path / "model", signatures=model.serve)
    return tmp_path / "model"


def test_the_graph_of_a_saved_model_is_as_tensorflow_reads_it(tf, saved_model, store, cli):
    from tensorflow.core.protobuf import saved_model_pb2

    (meta,) = saved_model_pb2.SavedModel.FromString((saved_model / "saved_model.pb").read_bytes()).meta_graphs
    functions = meta.graph_def.library.function
    nodes = [*meta.graph_def.node, *(node for function in functions for node in function.node_def)]
    cli("ckpt", "cp", saved_model, "s3://b/model")
    (graph,) = report(cli, "graph", "s3://b/model", "--ops", "--functions", "--signatures")["graphs"]
    assert (graph["tags"], graph["tensorflow_version"]) == (["serve"], tf.__version__)
    found = [(each["name"], each["op"], each["inputs"]) for each in graph["operations"]]
    assert found == [(node.name, node.op, list(node.input)) for node in nodes]
    assert {f["name"]: (list(f["inputs"]), f["operations"]) for f in graph["functions"]} == {
        f.signature.name: ([argument.name for argument in f.signature.input_arg], len(f.node_def))
        for f in functions
    }
    x = {"tensor": "serving_default_x:0", "dtype": "float32", "shape": [None, 2]}
    assert graph["signatures"][-1]["inputs"] == {"x": x}
    assert "[?, 1]" in cli("ckpt", "graph", saved_model).out
    assert "resource" in cli("ckpt", "graph", saved_model, "--functions", "--operations").out
    assert "product: MatMul, in function" in cli("ckpt", "graph", saved_model, "product").out
    assert "no operation 'sum'" in cli("ckpt", "graph", saved_model, "sum").err


def test_graph_follows_a_run_to_its_step(saved_model, root, cli):
    with tfio.CheckpointManager(f"{root}/own").saving(7) as url:
        put(url, files_in(saved_model))
    for name in ("own", "own/step-00000007", "own/step-00000007.tfio.json"):
        assert report(cli, "graph", f"{root}/{name}") == report(cli, "graph", saved_model)
    for step in (1, 2):  # A meta graph with this version, and no operation.
        put(f"{root}/tf", {f"ckpt-{step}.meta": b"\x0a\x03\x2a\x01%d\x12\x00" % step})
    tensorflow_run(f"{root}/tf", [1, 2])
    for name, version in {"tf": "2", "tf/checkpoint": "2", "tf/ckpt-1.index": "1"}.items():
        assert report(cli, "graph", f"{root}/{name}")["graphs"][0]["tensorflow_version"] == version
    tfio.CheckpointManager(f"{root}/own").save(8, {})
    assert "No saved_model.pb" in cli("ckpt", "graph", f"{root}/own").err


def test_an_operation_of_a_meta_file(tf, tmp_path, cli):
    with tf.Graph().as_default(), tf.device("/cpu:0"):
        image = tf.compat.v1.placeholder(tf.bfloat16, [None, 4, 4, 1], "image")
        tf.nn.conv2d(image, tf.ones([2, 2, 1, 3], tf.bfloat16, "filter"), 2, "SAME", name="conv")
        tf.compat.v1.train.export_meta_graph(str(tmp_path / "model-1.meta"))

    def find(name):
        return report(cli, "graph", tmp_path / "model-1", name)["graphs"][0]["found"][0]

    conv = find("conv:0")
    assert (conv["op"], conv["inputs"], conv["device"]) == ("Conv2D", ["image", "filter"], "/device:CPU:0")
    expected = {"T": "bfloat16", "padding": "SAME", "strides": [1, 2, 2, 1], "use_cudnn_on_gpu": True}
    assert expected.items() <= conv["attributes"].items()
    assert find("filter")["attributes"]["value"] == {"dtype": "bfloat16", "shape": [2, 2, 1, 3]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs", "Git LFS"),
        (b"\x08\x01\x12\x7f\x0a", "cut short"),
        (None, "No saved"),
    ],
)
def test_a_bad_graph_is_named_with_its_cause(tmp_path, cli, content, cause):
    put(tmp_path, {} if content is None else {"saved_model.pb": content})
    result = cli("ckpt", "graph", tmp_path)
    assert result.status == 1 and cause in result.err and str(tmp_path) in result.err


def test_verify_reads_the_files_beside_the_weights(root, cli):
    trainer_run(f"{root}/trainer", {1: 0.5})
    damaged = {"trainer": "trainer/checkpoint-1", "trainer/checkpoint-1": "trainer/checkpoint-1"}
    for name, others in {"one": ["model.pt"], "several": ["a.pt", "b.pt"]}.items():
        with tfio.CheckpointManager(f"{root}/{name}").saving(1) as url:
            put(url, dict.fromkeys([*others, "optimizer.pt"], torch_archive()))
        damaged[name] = url.removeprefix(f"{root}/")
    assert all(report(cli, "verify", f"{root}/{name}")["ok"] for name in damaged)
    for folder in set(damaged.values()):
        flip(f"{root}/{folder}/optimizer.pt", 150)
    for name in damaged:
        result = cli("ckpt", "verify", f"{root}/{name}")
        assert result.status == 1 and "optimizer.pt: " in result.out


def test_the_trainers_optimizer_does_not_stand_in_for_missing_weights(tmp_path):
    (trainer_run(tmp_path, {1: 0.5}) / "checkpoint-1/model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="No checkpoint that tfio reads"):
        tfio.open_checkpoint(tmp_path)
