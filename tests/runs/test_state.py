"""Nested state comes back as it went in."""

import collections
import datetime
import enum
import json
import random
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tfio
from tfio.checkpoint.runs.nested import Flattened, rebuild


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert_same(found.tolist(), expected.tolist())
        else:
            assert found.tobytes() == expected.tobytes()
    elif type(expected).__name__ in ("Tensor", "Parameter"):
        facts = [(t.dtype, t.shape, t.requires_grad, repr(t.tolist())) for t in (found, expected)]
        assert facts[0] == facts[1]
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(found) == repr(expected)


@pytest.fixture
def run(tmp_path):
    return tfio.CheckpointManager(tmp_path / "run")


def again(run, state, **how):
    run.save((run.latest_step() or 0) + 1, state, **how)
    return run.restore()


keys = st.none() | st.integers() | st.text(max_size=3) | st.tuples(st.integers(0, 2), st.booleans())
tensors = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = keys | st.floats() | st.binary() | st.complex_numbers() | tensors
states = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(states)
@settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
def test_any_state_survives_flattening(state):
    flat = Flattened(state)
    flat.snapshot()
    stored = {tensor.name: flat.array(tensor) for tensor in flat.tensors}
    assert_same(rebuild(json.loads(json.dumps(flat.tree, allow_nan=False)), stored), state)


@pytest.mark.parametrize("background", [False, True])
def test_every_kind_of_value(run, background):
    state = {
        "plain": [
            None,
            True,
            0,
            -0.0,
            1.0,
            10**5000 // 10**4000,
            float("nan"),
            -float("inf"),
            "é\udcff\0",
            1j,
        ],
        "keys": {1: "int", "1": "str", (2, "x"): "tuple", None: "none", 2.5: "float", b"k": "bytes"},
        "containers": [
            (),
            ((1,),),
            {3},
            frozenset({"a"}),
            collections.deque([1], 4),
            collections.Counter(a=2),
        ],
        "bytes": [b"\0\xff", bytes(range(256)) * 9, bytearray(b"x"), bytearray(2000)],
        "layouts": [np.arange(24).reshape(2, 3, 4).T, np.arange(9)[::-2], np.zeros((0, 3)), np.array(7)],
        "dtypes": [
            np.array([1, 2], dtype)
            for dtype in (
                ml_dtypes.bfloat16,
                ml_dtypes.float8_e5m2,
                ml_dtypes.int4,
                ">i4",
                "c16",
                "U3",
                "M8[s]",
            )
        ],
        "records": np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", (2,))]),
        "objects": np.array([[b"a\0", b""]], object),
        "scalars": [np.float64(0.1), np.int8(-1), np.bool_(True), np.complex128(1j), np.str_("s")],
        "path": Path("a/b"),
        "type": "tuple",
        "tensor": "not one",
    }
    assert_same(again(run, state, background=background), state)


@pytest.mark.parametrize("state", [None, 3, {}, np.arange(3), [np.arange(3)], {"": np.arange(2)}])
def test_the_state_need_not_be_a_dict(run, state):
    assert_same(again(run, state), state)


def test_tensors_whose_names_collide_stay_apart(run):
    keys = ["a/b", 1, "1", "1~2", "__metadata__", "\udcff"]
    state = {key: np.array([index]) for index, key in enumerate(keys)} | {"a": {"b": np.array([9])}}
    assert_same(again(run, state), state)


def test_subclasses_come_back_as_their_base(run):
    point = collections.namedtuple("Point", "x y")
    state = [
        point(1, 2),
        collections.defaultdict(list, a=[1]),
        enum.IntEnum("E", "A").A,
        enum.StrEnum("S", "b").b,
    ]
    assert_same(again(run, state), [(1, 2), {"a": [1]}, 1, "b"])


@pytest.mark.parametrize("value", [object(), len, datetime.date(2020, 1, 1), np.ma.masked_array([1], [True])])
def test_what_cannot_be_stored_is_refused_before_anything_is_written(run, tmp_path, value):
    with pytest.raises(TypeError, match=r"state\['model'\]\[1\] is a"):
        run.save(1, {"model": [0, value]})
    assert not (tmp_path / "run").exists()


def test_a_cycle_is_refused(run):
    state = {"a": []}
    state["a"].append(state)
    with pytest.raises(ValueError, match="contains itself"):
        run.save(1, state)


def test_the_deepest_state_allowed_comes_back(run):
    state = 0
    for _ in range(100):
        state = {"a": state}
    assert again(run, state) == state


def test_random_generators_resume(run):
    generators = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)
    saved = again(
        run, [generators[0].getstate(), generators[1].bit_generator.state, generators[2].get_state()]
    )
    expected = [generator.random() for generator in generators]
    generators[0].setstate(saved[0])
    generators[1].bit_generator.state = saved[1]
    generators[2].set_state(saved[2])
    assert [generator.random() for generator in generators] == expected


def test_a_dataset_resumes(run, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(40)))

    def dataset():
        return tfio.Dataset(tmp_path / "rows.jsonl", batch_size=4, shuffle=True, seed=1)

    first, second = dataset(), dataset()
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    restored = again(run, {"data": state})["data"]
    assert_same(restored, state)
    second.load_state_dict(restored)
    rest = [batch["id"].tolist() for batch in batches]
    assert len(rest) == 9
    assert [batch["id"].tolist() for batch in second] == rest


def test_torch_training_resumes_exactly(run):
    import torch

    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().sum().backward()
            optimizer.step()
            schedule.step()

    first, second = build(), build()
    train(*first)
    state = {"parts": [part.state_dict() for part in first], "rng": torch.get_rng_state()}
    restored = again(run, state)
    assert_same(restored, state)
    assert restored["parts"][0]._metadata == state["parts"][0]._metadata
    train(*first)
    for part, saved in zip(second, restored["parts"], strict=True):
        part.load_state_dict(saved)
    torch.set_rng_state(restored["rng"])
    train(*second)
    assert_same(second[0].state_dict(), first[0].state_dict())


@pytest.mark.parametrize("background", [False, True])
def test_torch_tensors_of_every_kind(run, background):
    import torch

    base = torch.arange(6.0).reshape(2, 3)
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128, torch.uint16
    state = [
        *(base.to(dtype).T for dtype in dtypes),
        *(base, base, base[1, 1], base[:0], base[:1].expand(4, 3), (base * 1j).conj(), base[0, 0].bfloat16()),
        *(torch.nn.Parameter(base), torch.nn.Parameter(base, False), base.clone().requires_grad_()),
        *(torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")),
    ]
    assert_same(again(run, state, background=background), state)
    for refused in (base.to_sparse(), base.to("meta"), torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match="cannot hold"):
            run.save(9, [refused])


def test_safetensors_opens_what_the_manager_wrote(run):
    import torch
    from safetensors.torch import load_file

    model = {"flag": torch.tensor([True] * 3), "w": torch.randn(3, 5).bfloat16(), "n": torch.tensor(4)}
    run.save(1, {"model": model, "odd": np.array([1j]), "step": 1})
    found = load_file(f"{run.url_of(1)}/state.safetensors")
    assert found.pop("odd").shape == (1, 16)
    assert_same(dict(sorted(found.items())), {f"model/{name}": model[name] for name in sorted(model)})


def test_torch_state_is_restored_without_torch(run, tmp_path):
    import torch

    run.save(1, {"w": torch.ones(2).bfloat16(), "size": torch.Size([2]), "array": np.ones(1)})
    assert isinstance(run.restore(framework="torch")["array"], torch.Tensor)
    code = f"""
import sys, tfio
state = tfio.CheckpointManager({str(tmp_path / "run")!r}).restore(framework="numpy")
print(state["w"].dtype, state["size"], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "bfloat16 (2,) False\n"


def test_one_key_fetches_only_its_tensors(store):
    run = tfio.CheckpointManager("s3://b/run")
    run.save(1, {"model": {"w": np.ones(9)}, "optimizer": np.zeros(1 << 20)})
    assert_same(run.restore(key="model"), {"w": np.ones(9)})
    assert store.counts["bytes_sent"] < 2 << 20
    with pytest.raises(KeyError, match="only \\['model', 'optimizer'\\]"):
        run.restore(key="modle")
