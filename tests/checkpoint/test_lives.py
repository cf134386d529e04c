"""Many short lives of a checkpoint or a run, each compared with a dict; and what a long one leaves behind."""

import gc
import itertools
import os
import pickle
import random
import threading

import numpy as np
import pytest

import tfio
from bench.harness import upload
from tests.checkpoint.making import assert_same, load, noise, write

LIVES = int(os.environ.get("TFIO_TEST_LIVES", "60"))


def random_index(rng, shape):
    def part(length):
        ends = [rng.choice([None, rng.randint(-length - 1, length + 1)]) for _ in range(2)]
        return (
            rng.randrange(length)
            if length and rng.random() < 0.3
            else slice(*ends, rng.choice([1, 1, 3, -2]))
        )

    return tuple(map(part, shape[: rng.randint(0, len(shape))]))


def live(rng, checkpoint, tensors):
    """Streams stay half-read while other reads go on."""
    streams = []
    for _ in range(rng.randint(1, 10)):
        names = rng.sample(list(tensors), rng.randint(1, len(tensors)))
        match rng.choice(
            ["get", "slice", "slice", "load", "chunks", "stream", "next", "next", "drop", "pickle"]
        ):
            case "get":
                assert_same(checkpoint[names[0]], tensors[names[0]])
            case "slice":
                index = random_index(rng, tensors[names[0]].shape)
                assert_same(checkpoint.slice(names[0])[index], tensors[names[0]][index])
            case "load":
                assert_same(checkpoint.load(names), {name: tensors[name] for name in names})
            case "chunks":
                for name, runs in zip(names[: rng.randint(1, 5)], checkpoint.chunks(names), strict=False):
                    assert b"".join(run.tobytes() for run in runs) == tensors[name].tobytes()
            case "stream":
                streams.append(zip(names, checkpoint.stream(names), strict=True))
            case "next" if streams:
                for name, pair in itertools.islice(rng.choice(streams), rng.randint(1, 3)):
                    assert_same(dict([pair]), {name: tensors[name]})
            case "drop" if streams:
                streams.pop()
            case "pickle":
                checkpoint = pickle.loads(pickle.dumps(checkpoint))
    assert not checkpoint.verify().problems


def test_no_read_depends_on_those_before_it(tmp_path, store, monkeypatch):
    for seed in range(LIVES):
        rng = random.Random(seed)
        for name in (
            "loading._GROUP_BYTES",
            "pieces.PART_BYTES",
            "pieces._SMALL_BYTES",
            "pieces._BATCH_BYTES",
        ):
            monkeypatch.setattr(f"tfio.checkpoint.{name}", rng.choice([1000, 9000, 70_000]))
        for name in ("schedule._STEP_BYTES", "schedule._BYTES_PER_THREAD", "pieces._STRIDE_BYTES"):
            monkeypatch.setattr(f"tfio.checkpoint.{name}", rng.choice([4096, 1 << 16]))
        tensors = {}
        for number in range(rng.randint(1, 6)):
            shape = [rng.choice([0, 1, 3, 7, 20, 20, 31, 31]) for _ in range(rng.randint(0, 3))]
            tensors[f"t{number}"] = np.array(noise(shape or 1, rng.choice(["u1", "f2", "f8"]), seed + number))
        (folder := tmp_path / str(seed)).mkdir()
        url = path = write(folder, tensors, rng.choice(["safetensors", "npz", "tensorflow"]))
        if rng.random() < 0.8:
            url = f"{upload(store, folder, f'b/{seed}')}/{path.name}"
        cache = {"block_size": 4096, **rng.choice([{}, {"disk_size": 0}, {"disk_size": 0, "memory_size": 0}])}
        config = {"cache": cache, "fetch": {"readahead": rng.choice([1 << 15, 1 << 20])}}
        with tfio.open_checkpoint(url, config=config) as checkpoint:
            live(rng, checkpoint, tensors)


def test_a_run_keeps_what_its_rules_say_whatever_came_before():
    for seed in range(LIVES):
        rng, url = random.Random(seed), f"memory://lives-{os.urandom(8).hex()}"
        losses, pins, last, best, every = {}, set(), 0, 0, 0
        for _ in range(rng.randint(1, 10)):
            rules = rng.choice([{}, {}, {"keep_last": rng.randint(1, 3)}, {"keep_every": rng.choice([0, 3])}])
            if rng.random() < 0.2:
                rules |= {"keep_best": rng.randint(0, 2), "metric": "loss", "mode": "min"}
            step, loss = rng.choice([rng.randrange(9), max(losses, default=0) + 1]), rng.randrange(4)
            if step in pins:
                continue
            with tfio.CheckpointManager(url, **rules) as run:
                run.save(step, [loss], metrics={"loss": loss}, overwrite=True, background=rng.random() < 0.3)
            losses[step] = loss
            last, every = rules.get("keep_last", last), rules.get("keep_every", every)
            best = rules.get("keep_best", best)
            if last or best or every:
                steps = sorted(losses)
                kept = {step, *pins, *steps[-(last or 1) :], *sorted(steps, key=losses.get)[:best]}
                losses = {n: losses[n] for n in steps if n in kept or (every and n % every == 0)}
            assert {n: run.restore(n)[0] for n in run.steps()} == losses, seed
            if rng.random() < 0.2:
                run.pin(step)
                pins.add(step)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_saves_and_opens_leave_no_descriptor_thread_or_object_behind(tmp_path):
    run = tfio.CheckpointManager(tmp_path, keep_last=2)

    def usage_after(steps):
        for step in steps:
            run.save(step, {"a": noise(3), "b": noise(3)}, background=step % 2)
            run.restore()
            load(tmp_path)
            next(tfio.open_checkpoint(tmp_path).stream())  # Neither is closed.
        gc.collect()
        return np.array([len(os.listdir("/proc/self/fd")), threading.active_count(), len(gc.get_objects())])

    before = usage_after(range(20))
    assert (usage_after(range(20, 120)) - before <= [0, 16, 500]).all()
