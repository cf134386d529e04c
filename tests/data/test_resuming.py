import json
import shutil
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tfio
from tests.data import shards
from tests.data.shards import batches, dataset, flat, saved


def resumed(make, state):
    data = make()
    data.load_state_dict(state)
    return data


@pytest.mark.parametrize("kind", shards.FORMATS)
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": True, "rank": 1, "world_size": 2}], ids=str
)
def test_every_format_resumes_exactly(tmp_path, kind, options):
    shards.write(tmp_path, [900, 3, 700, 60], kind, padding=400)

    def make():
        return dataset(tmp_path, batch_size=64, shuffle_buffer=100_000, shuffle_shards=2, **options)

    data = make()
    run = [(shards.ids(batch), saved(data)) for batch in data]
    for done in range(0, len(run), 4):
        assert batches(resumed(make, run[done][1])) == [batch for batch, _ in run[done + 1 :]]


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    counts=st.lists(st.integers(0, 20), min_size=1, max_size=6).filter(lambda counts: sum(counts) > 4),
    workers=st.integers(0, 3),
    batch_size=st.sampled_from([2, 3, 5]),
    shuffle=st.booleans(),
    remainder=st.sampled_from(["exact", "drop", "pad"]),
    mode=st.sampled_from([{}, {}, {"partitions": 4}, {"batches_per_epoch": 11}]),
    world_size=st.integers(1, 2),
    epoch=st.integers(0, 1),
    stride=st.integers(1, 3),
)
def test_a_run_broken_again_and_again_is_the_unbroken_one(
    tmp_path_factory, counts, workers, mode, epoch, stride, **options
):
    folder = shards.write(tmp_path_factory.mktemp("data"), counts)

    def make():
        return dataset(
            folder, rank=options["world_size"] - 1, shuffle_buffer=600, shuffle_shards=2, **mode, **options
        )

    data = make()
    data.set_epoch(epoch)
    state = saved(data)
    try:
        unbroken = batches(data._next_pass(workers).values())
    except ValueError as error:
        assert "the same number" in str(error)
        return
    found = []
    while state["epoch"] == epoch:
        data = resumed(make, state)
        found += batches(islice(data._next_pass(0 if found else workers).values(), stride))
        state = saved(data)
    assert found == unbroken


def test_epochs_go_on_from_a_state(tmp_path):
    def make():
        return dataset(shards_folder, batch_size=4, shuffle=True)

    shards_folder = shards.write(tmp_path, [6, 6])
    data = make()
    states, epochs = [saved(data)], []
    for _ in range(3):
        epochs.append(batches(data))
        states.append(saved(data))
    assert [state["epoch"] for state in states] == [0, 1, 2, 3]
    assert batches(resumed(make, states[1])) == epochs[1]

    data.set_epoch(1)
    next(iter(data))
    later = resumed(make, saved(data))
    assert (later.epoch, later.state_dict()) == (1, data.state_dict())
    later.set_epoch(1)
    assert (batches(later), batches(later)) == (epochs[1][1:], epochs[2])
    other = resumed(make, saved(data))
    other.set_epoch(0)
    assert batches(other) == epochs[0]


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 20}], ids=str)
@pytest.mark.parametrize("shuffle", [False, True])
def test_one_ranks_state_serves_all(tmp_path, shuffle, options):
    shards.write(tmp_path, [31, 20, 9, 40])

    def make(rank):
        return dataset(
            tmp_path, batch_size=4, shuffle=shuffle, shuffle_buffer=900, rank=rank, world_size=2, **options
        )

    first = make(0)
    list(islice(first, 9))
    second = resumed(lambda: make(1), saved(first))
    assert batches(resumed(lambda: make(1), saved(second))) == batches(make(1))[9:]
    assert batches(second) == batches(make(1))[9:]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("sizes", [(6, 12, 3), (5, 5, 5)], ids=["one global batch size", "one size per rank"])
def test_partitions_resume_on_4_then_2_then_8_ranks(tmp_path, shuffle, sizes):
    shards.write(tmp_path, [170, 33, 90, 1, 107])
    options = {"partitions": 8, "shuffle": shuffle, "shuffle_buffer": 9000}
    order = flat(dataset(tmp_path, **options))
    assert sorted(order) == list(range(401))
    state, done = None, 0
    for ranks, size, steps in zip((4, 2, 8), sizes, (3, 5, None), strict=True):
        job = [
            dataset(tmp_path, batch_size=size, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        for data in job if state else ():
            data.load_state_dict(state)
        for step in zip(*(batches(islice(data, steps)) for data in job), strict=True):
            together = list(chain(*step))
            assert sorted(together) == sorted(order[done : done + len(together)])
            done += len(together)
        state = saved(job[0])
    assert done == 401


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "partitions": 2}], ids=str)
def test_resuming_downloads_only_unfinished_shards(store, tmp_path, options):
    url = shards.upload(store, shards.write(tmp_path / "data", [200] * 100, "tfrecord"))

    def make():
        return tfio.Dataset(url, features=shards.FEATURES, batch_size=100, shuffle_buffer=30_000, **options)

    data = make()
    list(islice(data, 180))
    state = saved(data)
    assert len(json.dumps(state)) < 700
    later = resumed(make, state)
    if "partitions" in options:
        later.count()
    tfio.get_cache().flush()
    store.log = []
    unfinished = {number // 200 for number in flat(later)}
    assert {
        int(r.key[5:10]) for r in store.log if r.method == "GET" and r.key.endswith("tfrecord")
    } == unfinished
    assert len(unfinished) <= 32


def test_a_state_for_other_files_is_refused(store, tmp_path):
    local = shards.write(tmp_path / "data", [4, 4])
    url = shards.upload(store, local)
    states = saved(dataset(local)), saved(tfio.Dataset(url))
    shutil.copytree(local, tmp_path / "copy")
    dataset(tmp_path / "copy").load_state_dict(states[0])

    loaded = resumed(lambda: tfio.Dataset(url), states[1])
    (local / "00001.jsonl").write_text((local / "00001.jsonl").read_text().replace("7", "9"))
    shards.upload(store, local)
    for attempt in (
        lambda: dataset(local).load_state_dict(states[0]),
        lambda: dataset(shards.write(tmp_path / "more", [4, 4, 1])).load_state_dict(states[0]),
        lambda: tfio.Dataset(url).load_state_dict(states[1]),
        lambda: iter(loaded),
    ):
        with pytest.raises(ValueError, match="made for other files"):
            attempt()


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"shuffle": False}, {"batch_size": 3}, {"shuffle_shards": 2}, {"world_size": 2}],
    ids=str,
)
def test_a_state_for_another_order_is_refused(tmp_path, change):
    options = {"shuffle": True, "batch_size": 2, "rank": 0, "world_size": 1}
    data = dataset(shards.write(tmp_path, [8]), **options)
    next(iter(data))
    with pytest.raises(ValueError, match=f"made with {next(iter(change))}="):
        dataset(tmp_path, **options | change).load_state_dict(saved(data))


def test_what_is_no_state_or_too_new_is_refused(tmp_path):
    data = dataset(shards.write(tmp_path, [8]))
    with pytest.raises(ValueError, match="upgrade tfio"):
        data.load_state_dict({**saved(data), "version": 2})
    for state in ({}, None, {"model": 1}):
        with pytest.raises(ValueError, match="not a state"):
            data.load_state_dict(state)
    data.load_state_dict({**saved(data), "epoch": np.int64(3)})
    assert data.epoch == 3


STORED = """{"version": 1, "files": {"count": 3, "bytes": 404, "digest": "d061f0716fedebde95034b2a203e4056"},
"order": {"shuffle": true, "seed": 0, "partitions": %s, "shuffle_buffer": 600, "shuffle_shards": 2},
"epoch": 0, "position": %s}"""
STREAMED = """{"world_size": 1, "batch_size": 3, "remainder": "exact", "batches_per_epoch": null, "rank": 0,
"steps": 3, "lanes": [[1, [[0, 4], [0, 3]], 2]], "last_lane": 0, "leftover_steps": 0}"""
COUNTED = '{"samples": 9, "lanes": 1, "expansion": 3}'


@pytest.mark.parametrize(
    ("stored", "rest"),
    [
        (STORED % ("null", STREAMED), [12, 10, 8, 4, 13, 16, 17, 11, 15]),
        (STORED % (2, COUNTED), [8, 17, 9, 1, 10, 2, 11, 16, 4]),
    ],
    ids=["streamed", "counted"],
)
def test_a_stored_state_of_version_1_goes_on_as_it_did(tmp_path, stored, rest):
    state = json.loads(stored)
    data = dataset(shards.write(tmp_path, [5, 7, 6]), batch_size=3, **state["order"])
    data.load_state_dict(state)
    assert flat(data) == rest
