from collections import Counter
from itertools import chain

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tfio
from tests.data import shards
from tests.data.shards import batches, dataset, flat


def on_ranks(folder, ranks, epoch=0, workers=0, **options):
    """Each rank's batches. The workers' lanes are read in this process, in the same order."""
    found = []
    for rank in range(ranks):
        data = dataset(folder, rank=rank, world_size=ranks, **options)
        data.set_epoch(epoch)
        found.append(list(data._next_pass(workers).values()))
    return found


@pytest.mark.parametrize("kind", shards.FORMATS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_format_splits_exactly(tmp_path, kind, shuffle):
    shards.write(tmp_path, [40, 1, 700, 23], kind, padding=500)
    assert flat(dataset(tmp_path, batch_size=50)) == list(range(764))
    ranks = on_ranks(tmp_path, 3, workers=2, batch_size=16, shuffle=shuffle, shuffle_buffer=50_000)
    assert sorted(flat(chain(*ranks))) == list(range(764))
    assert [len(own) for own in ranks] == [16] * 3


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    counts=st.lists(st.integers(0, 25), min_size=1, max_size=6).filter(any),
    ranks=st.integers(1, 3),
    workers=st.integers(0, 4),
    size=st.sampled_from([None, 1, 2, 3, 8]),
    shuffle=st.booleans(),
    remainder=st.sampled_from(["exact", "drop", "pad"]),
    partitions=st.sampled_from([None, None, 6]),
    epoch=st.integers(0, 2),
)
def test_any_layout_follows_its_remainder_rule(
    tmp_path_factory, counts, ranks, workers, size, epoch, **options
):
    folder = shards.write(tmp_path_factory.mktemp("data"), counts)
    total, rows, remainder = sum(counts), size or 1, options["remainder"]
    options.update(batch_size=size, shuffle_buffer=700)
    steps = total // (rows * ranks) if remainder == "drop" else -(-total // (rows * ranks))
    if remainder == "exact" and steps * ranks > total:
        with pytest.raises(ValueError, match='remainder="drop" or remainder="pad"'):
            on_ranks(folder, ranks, epoch, workers, **options)
        return
    found = on_ranks(folder, ranks, epoch, workers, **options)
    seen = flat(chain(*found))
    assert len(set(seen)) == len(seen) == (steps * rows * ranks if remainder == "drop" else total)
    for own in found:
        lengths = [np.size(batch["id"]) for batch in own]
        assert len(lengths) == steps
        assert all(0 < length <= rows for length in lengths)
        assert set(lengths[:-2] if remainder == "exact" else lengths) <= {rows}


@pytest.mark.parametrize("counts", [[10, 3, 1], [14], [17]])
@pytest.mark.parametrize("remainder", ["exact", "drop", "pad"])
def test_uneven_shards_give_equal_batch_counts(tmp_path, counts, remainder):
    one, other = on_ranks(shards.write(tmp_path, counts), 2, workers=2, batch_size=4, remainder=remainder)
    assert len(one) == len(other) == (sum(counts) // 8 if remainder == "drop" else -(-sum(counts) // 8))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"partitions": 2}, {"partitions": 2, "shuffle": True}], ids=str
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_other_samples_are_dropped_each_epoch(tmp_path, ranks, options):
    shards.write(tmp_path, [50, 53])
    kept = [
        frozenset(flat(chain(*on_ranks(tmp_path, ranks, epoch, batch_size=10, remainder="drop", **options))))
        for epoch in range(4)
    ]
    assert [len(epoch) for epoch in kept] == [100] * 4
    assert len(set(kept)) == 4
    assert frozenset().union(*kept) == set(range(103))


def test_padding_repeats_real_samples_under_a_mask(tmp_path):
    *full, last = dataset(shards.write(tmp_path, [6]), batch_size=4, remainder="pad")
    assert full[0]["__mask__"].tolist() == [True] * 4
    assert (last["id"].tolist(), last["__mask__"].tolist()) == ([4, 5, 4, 5], [True, True, False, False])


@pytest.mark.parametrize("options", [{}, {"partitions": 6}, {"batches_per_epoch": 1000}], ids=str)
def test_a_ranks_share_is_the_same_in_every_epoch(tmp_path, options):
    shards.write(tmp_path, [30] * 7)
    first, second = (on_ranks(tmp_path, 3, epoch, batch_size=5, shuffle=True, **options) for epoch in (0, 1))
    for one, other in zip(first, second, strict=True):
        assert flat(one) != flat(other)
        assert set(flat(one)) == set(flat(other))


def test_a_rank_downloads_only_its_share(store, tmp_path):
    url = shards.upload(store, shards.write(tmp_path, [3000] * 8, "parquet", padding=700))
    for _ in range(2):
        assert (
            len(
                flat(
                    tfio.Dataset(
                        url, rank=1, world_size=4, batch_size=100, config={"cache": {"block_size": "64KiB"}}
                    )
                )
            )
            == 6000
        )
    assert store.counts["bytes_sent"] < 0.35 * sum(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_per_epoch_needs_no_count(tmp_path, monkeypatch, shuffle, workers):
    shards.write(tmp_path, [12, 12, 12, 12])
    monkeypatch.setattr(type(dataset(tmp_path).format), "scan_index", None)
    short, long = (
        on_ranks(tmp_path, 2, 0, workers, batch_size=4, shuffle=shuffle, batches_per_epoch=n) for n in (3, 12)
    )
    assert [[len(batch) for batch in batches(own)] for own in short] == [[4] * 3] * 2
    assert len(set(flat(chain(*short)))) == 24
    assert Counter(flat(chain(*long))) == dict.fromkeys(range(48), 2)


def test_batches_per_epoch_with_fewer_files_than_ranks_or_an_empty_share(tmp_path):
    one = on_ranks(shards.write(tmp_path / "one", [12]), 3, batch_size=2, batches_per_epoch=2)
    assert [flat(own) for own in one] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    empty = on_ranks(shards.write(tmp_path / "empty", [3, 0]), 2, batch_size=2, batches_per_epoch=3)
    assert [flat(own) for own in empty] == [[0, 1, 2, 0, 1, 2]] * 2
    with pytest.raises(tfio.DataLossError, match="no sample to repeat"):
        list(dataset(shards.write(tmp_path / "none", [0], "tfrecord"), batches_per_epoch=1))


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
def test_a_job_of_several_ranks_must_say_whether_to_split(tmp_path, monkeypatch, names):
    shards.write(tmp_path, [6])
    assert flat(dataset(tmp_path, distributed=True)) == list(range(6))
    made_before = dataset(tmp_path)
    monkeypatch.setenv(names[0], "1")
    monkeypatch.setenv(names[1], "2")
    for attempt in (lambda: dataset(tmp_path), lambda: iter(made_before)):
        with pytest.raises(ValueError, match=r"distributed=True.*distributed=False.*rank="):
            attempt()
    assert flat(dataset(tmp_path, distributed=True)) == [3, 4, 5]
    assert flat(dataset(tmp_path, distributed=False)) == list(range(6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, "batch_size must be a whole number"),
        ({"shuffle": 1000}, "shuffle_buffer="),
        ({"seed": None}, "seed must be"),
        ({"remainder": "keep"}, "'exact', 'drop', 'pad'"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"rank": 1}, "together"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 0, "world_size": 3, "partitions": 4}, "must divide"),
        ({"partitions": 4, "batches_per_epoch": 1}, "leave out"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfio.Dataset("anywhere", **options)
