"""Trains a small classifier on scikit-learn's handwritten digits, read as shards from any store.

    python train_digits.py s3://bucket/digits

It writes the shards if they are not there, and saves a checkpoint beside them every 50 steps. Stop it at
any moment and run it again: it goes on with the batch after the last checkpoint.
"""

import argparse

import numpy as np
import torch
from sklearn.datasets import load_digits

import tfio
from tfio import gfile

FEATURES = {"pixels": tfio.FixedLen([8, 8], "float32"), "label": tfio.FixedLen([], "int64")}
SHARDS = 8


def write_shards(url):
    """Every fifth image is held out. The others are sorted by class, so training relies on the shuffle."""
    digits = load_digits()
    numbers = np.arange(len(digits.target))
    training = sorted(numbers[numbers % 5 > 0], key=lambda number: digits.target[number])
    parts = {f"train-{shard}": part for shard, part in enumerate(np.array_split(training, SHARDS))}
    for name, part in {**parts, "test": numbers[::5]}.items():
        with tfio.RecordWriter(f"{url}/{name}.tfrecord") as writer:
            for number in part:
                writer.write({"pixels": digits.images[number] / 16, "label": digits.target[number]})


def add_noise(sample, rng):
    return {**sample, "pixels": sample["pixels"] + 0.1 * rng.standard_normal((8, 8), np.float32)}


def train(url, epochs, workers):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    dataset = tfio.Dataset(
        f"{url}/train-*.tfrecord", features=FEATURES, batch_size=32, shuffle=True, remainder="drop"
    )
    loader = dataset.map(add_noise, rng=True).to_torch(num_workers=workers, persistent_workers=workers > 0)

    run = tfio.CheckpointManager(f"{url}/run", keep_last=2)
    step = run.latest_step() or 0
    if step:
        state = run.restore(step)
        model.load_state_dict(state["model"])
        loader.load_state_dict(state["data"])
        print(f"resuming after step {step}, in epoch {loader.epoch}")

    while loader.epoch < epochs:
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
            optimizer.step()
            step += 1
            if step % 50 == 0:
                run.save(step, {"model": model.state_dict(), "data": loader.state_dict()})
    return model


def accuracy(model, url):
    held_out = tfio.Dataset(f"{url}/test.tfrecord", features=FEATURES, batch_size=256)
    right = sum(
        (model(batch["pixels"]).argmax(1) == batch["label"]).sum().item() for batch in held_out.to_torch()
    )
    return right / held_out.count()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="a folder for the shards and checkpoints, local or remote")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    url = arguments.url.rstrip("/")
    if not gfile.exists(f"{url}/test.tfrecord"):
        write_shards(url)
    print(f"accuracy {accuracy(train(url, arguments.epochs, arguments.workers), url):.4f}")


if __name__ == "__main__":
    main()
