import functools
import os
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfio
from tests.data import shards
from tests.data.shards import batches, dataset, flat, saved
from tfio.data.lanes import Lane

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*pin_memory")


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch")


def with_pid(sample):
    return {**sample, "pid": os.getpid()}


@pytest.mark.parametrize("workers", [0, 2])
def test_arrays_become_tensors_and_the_rest_stays(torch, tmp_path, workers):
    wide = pa.FixedSizeListArray.from_arrays(pa.array(np.arange(3 * 40_000, dtype=np.int32)), 40_000)
    pq.write_table(
        pa.table({"id": [0, 1, 2], "list": [[1], [], [2, 3]], "text": list("abc"), "wide": wide}),
        tmp_path / "0.parquet",
    )
    loader = tfio.Dataset(tmp_path, batch_size=3).to_torch(workers, pin_memory=True)
    assert isinstance(loader, torch.utils.data.DataLoader)
    (batch,) = loader
    assert torch.equal(batch["id"], torch.arange(3))
    assert torch.equal(batch["wide"], torch.arange(120_000, dtype=torch.int32).reshape(3, -1))
    assert torch.equal(batch["list"].values, torch.tensor([1, 2, 3]))
    assert (batch["list"].offsets.tolist(), batch["text"]) == ([0, 1, 1, 3], ["a", "b", "c"])
    assert [sample["id"] for sample in tfio.Dataset(tmp_path).to_torch(workers)] == list(torch.arange(3))


def test_missing_integers_are_not_passed_off_as_numbers(tmp_path):
    pq.write_table(pa.table({"label": [1, None]}), tmp_path / "0.parquet")
    with pytest.raises(ValueError, match="'label' has missing values"):
        list(tfio.Dataset(tmp_path, batch_size=2).to_torch())


@pytest.mark.parametrize("workers", range(5))
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_comes_once_over_ranks_and_workers(tmp_path, ranks, workers):
    shards.write(tmp_path, [21, 23, 22, 21])
    for shuffle in (False, True):
        options = {"batch_size": 4, "shuffle": shuffle, "world_size": ranks}
        found = [batches(dataset(tmp_path, rank=rank, **options).to_torch(workers)) for rank in range(ranks)]
        assert sorted(chain(*chain(*found))) == list(range(87))
        assert {len(own) for own in found} == {-(-87 // (4 * ranks))}
        assert {len(batch) for own in found for batch in own[:-2]} == {4}


@pytest.mark.parametrize("counts", [[10, 3, 1], [14]])
@pytest.mark.parametrize(("remainder", "steps"), [("exact", 2), ("drop", 1), ("pad", 2)])
def test_uneven_shards_give_ranks_with_workers_equal_batch_counts(tmp_path, counts, remainder, steps):
    shards.write(tmp_path, counts)
    for rank in range(2):
        loader = dataset(tmp_path, batch_size=4, remainder=remainder, rank=rank, world_size=2).to_torch(2)
        assert len(list(loader)) == steps


@pytest.mark.parametrize("options", [{}, {"partitions": 2}], ids=str)
def test_all_workers_map_even_with_one_shard(tmp_path, options):
    found = list(dataset(shards.write(tmp_path, [60]), batch_size=2, **options).map(with_pid).to_torch(3))
    assert sorted(flat(found)) == list(range(60))
    assert len({int(batch["pid"][0]) for batch in found} - {os.getpid()}) == 3


@pytest.mark.parametrize("persistent", [False, True])
def test_each_pass_is_the_next_epoch(tmp_path, persistent):
    shards.write(tmp_path, [20] * 4)
    loader = dataset(tmp_path, batch_size=4, shuffle=True).to_torch(2, persistent_workers=persistent)
    first = batches(loader)
    abandoned = batches(islice(loader, 3))
    third = batches(loader)
    loader.set_epoch(1)
    second = batches(loader)
    assert second[:3] == abandoned
    assert len({str(epoch) for epoch in (first, second, third)}) == 3
    assert batches(loader) == third
    shards.write(tmp_path, [20] * 6)
    assert sorted(flat(loader)) == list(range(120))


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": None}, {"rank": 1, "world_size": 2}, {"partitions": 4}, {"batches_per_epoch": 30}],
    ids=str,
)
def test_a_loader_resumes_exactly_on_any_number_of_workers(tmp_path, options):
    shards.write(tmp_path, [21, 23, 22, 21])

    def make(workers):
        data = dataset(tmp_path, **{"batch_size": 4, "shuffle": True, "shuffle_buffer": 2000, **options})
        return data.map(lambda sample, rng: {"id": sample["id"] + 100 * rng.integers(99)}, rng=True).to_torch(
            workers
        )

    loader = make(2)
    run = [(shards.ids(batch), saved(loader)) for batch in loader]
    for done, workers in [(0, 2), (4, 3), (7, 0), (len(run) - 2, 2), (len(run) - 1, 2)]:
        later = make(workers)
        later.load_state_dict(run[done][1])
        assert batches(later) == [batch for batch, _ in run[done + 1 :]]


def test_with_partitions_the_order_is_the_same_on_any_workers(tmp_path):
    shards.write(tmp_path, [21, 23, 22, 21])
    make = functools.partial(
        dataset, tmp_path, batch_size=4, shuffle=True, partitions=4, rank=1, world_size=2
    )
    assert batches(make().to_torch(1)) == batches(make().to_torch(3)) == batches(make())


def test_a_mix_has_the_same_batches_and_state_through_workers(tmp_path):
    parts = [
        dataset(shards.write(tmp_path / name, [count]), shuffle=True) for name, count in [("a", 40), ("b", 7)]
    ]
    parts[1] = parts[1].map(lambda sample, rng: {**sample, "id": 100 + rng.integers(1000)}, rng=True)
    expected = batches(tfio.mix(parts, batch_size=4))
    loader, later = (tfio.mix(parts, batch_size=4).to_torch(2) for _ in range(2))
    begun = batches(islice(loader, 6))
    later.load_state_dict(saved(loader))
    assert begun + batches(later) == expected


@pytest.mark.parametrize("counts", [[5] * 20, [100]], ids=["workers read", "workers finish"])
def test_damage_found_by_a_worker_names_url_record_and_offset(store, tmp_path, counts):
    shards.write(tmp_path, counts, "tfrecord")
    name = f"{len(counts) // 2:05d}.tfrecord"
    offset = shards.damage(tmp_path / name, 3)
    make = functools.partial(
        tfio.Dataset, shards.upload(store, tmp_path), features=shards.FEATURES, batch_size=2
    )
    with pytest.raises(tfio.DataLossError, match=rf"s3://b/data/{name}.*record 3\b.*\b{offset}\b"):
        list(make().to_torch(2))
    loader = make(on_error="skip").to_torch(2)
    assert len(flat(loader)) == 99
    assert (loader.skipped.samples, name in loader.skipped.errors[0]) == (1, True)


def test_workers_divide_the_budgets(tmp_path, monkeypatch):
    steps = Lane.steps

    def checked(self, reading, *rest):
        config = reading.storage.config
        assert (config.fetch.connections, config.fetch.readahead, config.cache.memory_size) == (
            8,
            64 << 20,
            64 << 20,
        )
        assert self.streams[0].window.size_bytes == 32 << 20
        return steps(self, reading, *rest)

    monkeypatch.setattr(Lane, "steps", checked)
    assert len(flat(dataset(shards.write(tmp_path, [1] * 4), shuffle=True).to_torch(4))) == 4


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_workers_fill_the_cache_however_they_start(store, tmp_path, start):
    url = shards.upload(store, shards.write(tmp_path, [2000] * 4, padding=200))
    data = tfio.Dataset(url, batch_size=500)
    unfinished = iter(data)
    next(unfinished)
    assert sorted(
        flat(data.map(dict).to_torch(2 if start == "fork" else 1, multiprocessing_context=start))
    ) == list(range(8000))
    assert len(flat(unfinished)) == 7500
    store.counts.clear()
    assert len(flat(tfio.Dataset(url, batch_size=500, config={"cache": {"memory_size": 0}}))) == 8000
    assert store.counts["bytes_sent"] == 0


def test_a_loader_of_ones_own_cannot_silently_repeat_the_data(torch, tmp_path):
    data = dataset(shards.write(tmp_path, [4, 4]))

    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    with pytest.raises(RuntimeError, match="to_torch"):
        list(torch.utils.data.DataLoader(Wrapper(), num_workers=2))
    with pytest.raises(TypeError, match="batch_size= to the dataset"):
        data.to_torch(batch_size=2)


def test_indexed_samples_suit_a_plain_data_loader(torch, tmp_path):
    samples = dataset(shards.write(tmp_path, [9, 9], "tfrecord")).indexed()
    assert sorted(flat(torch.utils.data.DataLoader(samples, 4, shuffle=True, num_workers=2))) == list(
        range(18)
    )
