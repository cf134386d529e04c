"""Checkpoints for tests that need no framework, and a strict comparison."""

import json

import numpy as np
from safetensors.numpy import save, save_file

import tfio
from tfio.checkpoint.converting import convert
from tfio.fs.storage import Storage

MIB = 1 << 20


def noise(shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def assert_same(found, expected):
    """Of two arrays, or two dicts of them: dtypes, shapes and bits."""
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected)
        for name in expected:
            assert_same(found[name], expected[name])
        return
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert (
        found.tolist() == expected.tolist()
        if found.dtype == object
        else found.tobytes() == expected.tobytes()
    )


def load(url, **options):
    with tfio.open_checkpoint(url, **options) as checkpoint:
        return checkpoint.load()


def write(folder, tensors, format="safetensors", name="model"):
    """Returns the path to open. tfio itself writes the TensorFlow format, as other tests vouch for."""
    path = folder / f"{name}.{format}"
    if format == "safetensors":
        save_file(tensors, path)
    elif format == "npz":
        np.savez(path, **tensors)
    else:
        source = write(folder, tensors, "npz", "source")
        with tfio.open_checkpoint(source) as checkpoint:
            convert(checkpoint, Storage(), path, format=format)
        source.unlink()
    return path


def sharded(shards):
    """The content of each file of a sharded model, as Transformers writes it."""
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    homes = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    index = json.dumps({"metadata": {"total_size": 0}, "weight_map": homes}).encode()
    return {**dict(zip(names, map(save, shards), strict=True)), "model.safetensors.index.json": index}


def put_folder(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return folder


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
