"""What the tests of runs share."""

import io
import json
import os

import numpy as np

from tests.checkpoint.fuzzing import torch_archive
from tfio.checkpoint.formats.tensorflow import write_data
from tfio.checkpoint.table import TensorInfo
from tfio.fs.storage import Storage


def state_for(step, version=0):
    return {"step": step, "version": version, "w": np.full(300, step * 10 + version, np.float32)}


def identify(state):
    """The step and version of a restored state, whose tensor must agree with them."""
    np.testing.assert_array_equal(state["w"], state_for(state["step"], state["version"])["w"])
    return state["step"], state["version"]


def save_steps(run, steps, losses=None):
    for index, step in enumerate(steps):
        run.save(step, state_for(step), metrics=losses and {"loss": losses[index]})
    return run


def files_in(url):
    """The content of every file below a folder, by relative name."""
    storage, url = Storage(), os.fspath(url)
    if not storage.exists(url):
        return {}
    entries = storage.listing(url, recursive=True)
    return {entry.url[len(url) + 1 :]: storage.read_bytes(entry) for entry in entries}


def put(folder, files):
    for name, data in files.items():
        Storage().write_bytes(f"{folder}/{name}", data.encode() if isinstance(data, str) else data)


def flip(url, offset):
    data = bytearray(Storage().read_bytes(url, fresh=True))
    data[offset] ^= 1
    Storage().write_bytes(url, data)


def report(cli, *arguments):
    """The JSON of a `tfio ckpt` command that must succeed."""
    result = cli("ckpt", *arguments, "--json")
    assert result.status == 0, result.err

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(result.out, parse_constant=refuse)


def listed(cli, url):
    return {saved["name"]: saved for saved in report(cli, "ls", url)["checkpoints"]}


def trainer_run(folder, losses, best=None):
    """The files that Transformers' Trainer leaves, for `{step: eval_loss}`."""
    history = []
    for step, loss in losses.items():
        history += [{"loss": 2.5, "step": step}, {"eval_loss": loss, "eval_runtime": 0.1, "step": step}]
        known = best if best and best <= step else None
        state = {
            "best_global_step": known,
            "best_model_checkpoint": known and f"/elsewhere/out/checkpoint-{known}",
            "global_step": step,
            "log_history": history,
        }
        header = b'{"w":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}}'
        weights = len(header).to_bytes(8, "little") + header + step.to_bytes(4, "little")
        files = {"config.json": "{}", "model.safetensors": weights, "training_args.bin": "arguments"}
        put(
            f"{folder}/checkpoint-{step}",
            {**files, "optimizer.pt": torch_archive(), "trainer_state.json": json.dumps(state)},
        )
    return folder


def tensorflow_run(folder, steps, prefix=""):
    """The files that tf.train.CheckpointManager leaves."""
    lines = [f'model_checkpoint_path: "{prefix}ckpt-{steps[-1]}"']
    lines += [f'all_model_checkpoint_paths: "{prefix}ckpt-{step}"' for step in steps]
    for step in steps:
        weights = np.full(3, step)
        index = write_data(data := io.BytesIO(), [TensorInfo("w", weights.dtype, (3,))], [[weights]])
        put(folder, {f"ckpt-{step}.index": index, f"ckpt-{step}.data-00000-of-00001": data.getvalue()})
    put(folder, {"checkpoint": "\n".join(lines)})
    return folder
