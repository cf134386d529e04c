"""Version 1 of the run layout, byte for byte, and what is refused."""

import codecs
import contextlib
import json
import math
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runs.support import files_in, put, save_steps
from tfio import CheckpointManager, DataLossError
from tfio.checkpoint.runs import attempt
from tfio.checkpoint.runs.documents import MAX_DOCUMENT_BYTES, seal
from tfio.crc32c import crc32c

FOLDER = "step-00000007.0123456789ab"
MANIFEST = "step-00000007.tfio.json"
TREE = f"{FOLDER}/state.json"
VERSION_1 = {
    "retention.tfio.json": b'{"format":"tfio-retention","version":1,"crc32c":637137132,"content":'
    b'{"keep_best":1,"keep_last":2,"metric":"loss","mode":"min"}}\n',
    MANIFEST: b'{"format":"tfio-manifest","version":1,"crc32c":4209360133,"content":{"files":['
    b'{"crc32c":785741822,"name":"state.safetensors","size":68},'
    b'{"crc32c":1552251136,"name":"state.json","size":310}],"folder":"step-00000007.0123456789ab",'
    b'"has_state":true,"metrics":{"loss":0.25,"norm":"nan"},"step":7,"time":1800000000.5}}\n',
    "step-00000007.tfio-pin": b"",
    f"{FOLDER}/.tfio-attempt": b"",
    TREE: b'{"format":"tfio-state","version":1,"crc32c":1467181063,"content":{"checksums":{"w":2993148305},'
    b'"header":{"crc32c":2128739699,"size":64},"tree":{"items":[["w",{"tensor":"w","type":"numpy"}],'
    b'[3,{"items":[0.5,null,{"text":"YQ==","type":"bytes"},[{"text":"inf","type":"float"}]],'
    b'"type":"tuple"}]],"type":"dict"}}}\n',
    f"{FOLDER}/state.safetensors": b"8\0\0\0\0\0\0\0"
    b'{"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}  \1\0\2\0',
}


def content_of(name):
    return json.loads(VERSION_1[name])["content"]


@pytest.fixture
def run(tmp_path):
    put(tmp_path, VERSION_1)
    return CheckpointManager(tmp_path)


def test_version_1_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "time", SimpleNamespace(time=lambda: 1800000000.5))
    monkeypatch.setattr(attempt, "new_attempt_name", lambda step: FOLDER)
    run = CheckpointManager(tmp_path, keep_last=2, keep_best=1, metric="loss", mode="min")
    state = {"w": np.array([1, 2], "i2"), 3: (0.5, None, b"a", [math.inf])}
    run.save(7, state, metrics={"loss": 0.25, "norm": math.nan})
    run.pin(7)
    assert files_in(tmp_path) == VERSION_1


def test_version_1_is_read(run):
    state = run.restore()
    assert (state["w"].tolist(), state[3]) == ([1, 2], (0.5, None, b"a", [math.inf]))
    assert (run.best_step(), run.pinned_steps(), repr(run.metrics())) == (
        7,
        [7],
        "{'loss': 0.25, 'norm': nan}",
    )


def test_a_manifest_that_an_editor_reformatted_is_still_read(run, tmp_path):
    text = json.dumps(json.loads(VERSION_1[MANIFEST]), indent=2).replace("\n", "\r\n")
    put(tmp_path, {MANIFEST: codecs.BOM_UTF8 + text.encode()})
    assert run.restore()["w"].tolist() == [1, 2]


@pytest.mark.parametrize("name", [MANIFEST, TREE, "retention.tfio.json"])
def test_a_newer_version_is_refused(run, tmp_path, name):
    put(tmp_path, {name: VERSION_1[name].replace(b'"version":1', b'"version":2')})
    with pytest.raises(DataLossError, match=r"version 2.*upgrade tfio"):
        run.restore(run.best_step() or 7)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (VERSION_1[MANIFEST][:99], "not valid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"[" * 100_000, "not valid JSON"),
        (VERSION_1["retention.tfio.json"], "not a tfio manifest"),
        (VERSION_1[MANIFEST].replace(b"0.25", b"0.15"), "damaged or edited"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_named_with_its_cause(run, tmp_path, data, cause):
    put(tmp_path, {MANIFEST: data})
    with pytest.raises(DataLossError, match=f"{MANIFEST}.*{cause}"):
        run.restore()


def test_an_absurdly_large_manifest_is_not_read(run, tmp_path):
    os.truncate(tmp_path / MANIFEST, MAX_DOCUMENT_BYTES + 1)
    with pytest.raises(DataLossError, match="limit"):
        run.restore()


@pytest.mark.parametrize(
    "change",
    [
        {"folder": "../other"},
        {"folder": "step-00000008.0123456789ab"},
        {"step": 8},
        {"files": [{"name": "../precious", "size": 1, "crc32c": None}]},
        {"files": [{"name": "/precious", "size": 1, "crc32c": None}]},
    ],
)
def test_a_manifest_that_points_elsewhere_is_neither_loaded_nor_deleted_by(run, tmp_path, change):
    run.unpin(7)
    put(tmp_path, {MANIFEST: seal("manifest", content_of(MANIFEST) | change), "precious": "x"})
    before = files_in(tmp_path)
    with pytest.raises(DataLossError, match="malformed"):
        run.restore()
    assert save_steps(run, [8, 9, 10], [0.1, 0.2, 0.3]).steps() == [7, 8, 9, 10]
    assert before.items() <= files_in(tmp_path).items()


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], rng)
        return value
    nodes = [
        {"type": kind, "items": [[[], 1]], "text": "?", "shape": [1 << 60]}
        for kind in ("dict", "set", "objects")
    ]
    odd_tensor = {"type": "numpy", "tensor": "w", "dtype": rng.choice(["O", "U99999999", "?", 1])}
    return rng.choice(
        [None, -1, 1 << 2000, 0.5, "", "w", "..", "os.system", [], {}, [[]], odd_tensor, *nodes]
    )


def test_well_sealed_nonsense_gives_only_documented_errors(run, tmp_path):
    rng, refused = random.Random(0), 0
    for trial in range(240):
        tree = seal("state", mutated(content_of(TREE), rng)) if trial % 3 else VERSION_1[TREE]
        manifest = content_of(MANIFEST)
        manifest["files"][1].update(size=len(tree), crc32c=crc32c(tree))
        for name in (TREE, MANIFEST):
            os.unlink(tmp_path / name)
        (tmp_path / TREE).write_bytes(tree)
        (tmp_path / MANIFEST).write_bytes(seal("manifest", manifest if trial % 3 else mutated(manifest, rng)))
        refused += 1
        with contextlib.suppress(DataLossError):
            run.restore()
            refused -= 1
    assert 120 < refused < 240
