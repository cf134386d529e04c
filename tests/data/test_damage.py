from itertools import chain, islice

import pytest

import tfio
from tests.data import shards
from tests.data.shards import batches, dataset, flat, saved


@pytest.fixture(params=[0, 30_000], ids=["small files", "large files"])
def folder(request, tmp_path):
    """Sample 13 has a bad payload. From 24 on, the third file is lost to a bad length."""
    shards.write(tmp_path, [10] * 4, "tfrecord", padding=request.param)
    shards.damage(tmp_path / "00001.tfrecord", 3)
    shards.damage(tmp_path / "00002.tfrecord", 4, "length")
    return tmp_path


SOUND = [number for number in range(40) if number != 13 and not 24 <= number < 30]


def test_damage_raises_by_default_with_url_record_and_offset(tmp_path):
    shards.write(tmp_path, [5] * 20, "tfrecord")
    offset = shards.damage(tmp_path / "00011.tfrecord", 3)
    seen = []
    with pytest.raises(tfio.DataLossError, match=rf"00011.tfrecord.*record 3\b.*\b{offset}\b"):
        seen += map(shards.ids, dataset(tmp_path, batch_size=5))
    assert list(chain(*seen)) == list(range(55))


@pytest.mark.parametrize("shuffle", [False, True])
def test_skipping_counts_and_reports_what_it_left_out(folder, caplog, shuffle):
    data = dataset(folder, batch_size=4, on_error="skip", shuffle=shuffle)
    for _ in range(2):
        found = batches(data)
        assert sorted(chain(*found)) == SOUND
        assert [len(batch) for batch in found] == [4] * 8 + [1]
        assert (data.skipped.samples, data.skipped.files) == (1, 1)
    assert sorted(message.split(".tfrecord")[0][-5:] for message in data.skipped.errors) == ["00001", "00002"]
    assert sum("skipped" in record.message for record in caplog.records) == 4


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"partitions": 4, "shuffle": True}], ids=str)
@pytest.mark.parametrize("remainder", ["exact", "drop", "pad"])
def test_skipping_keeps_the_ranks_in_step(folder, remainder, options):
    ranks = [
        dataset(
            folder, batch_size=3, on_error="skip", remainder=remainder, rank=rank, world_size=2, **options
        )
        for rank in range(2)
    ]
    one, other = map(list, ranks)
    assert len(one) == len(other)
    if remainder != "exact":
        assert {len(batch["id"]) for batch in one + other} == {3}
    if remainder != "drop":
        assert sorted(flat(one + other)) == SOUND
        assert sum(data.skipped.samples for data in ranks) == 1
        assert sum(data.skipped.files for data in ranks) == 1


@pytest.mark.parametrize("remainder", ["exact", "pad"])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_rank_whose_samples_are_all_damaged_takes_as_many_steps(tmp_path, remainder, mapped):
    shards.write(tmp_path, [6, 6], "tfrecord")
    for record in range(6):
        shards.damage(tmp_path / "00001.tfrecord", record)
    data = dataset(tmp_path, batch_size=2, on_error="skip", remainder=remainder, rank=1, world_size=2)
    data = data.map(dict) if mapped else data
    found = list(data)
    assert (len(found), data.skipped.samples) == (3, 6)
    assert all(len(batch["id"]) and max(batch["id"]) < 6 for batch in found)
    assert len(flat(found)) == (0 if remainder == "pad" else 3)


def test_a_file_that_is_damaged_from_its_start_is_reported(tmp_path):
    shards.write(tmp_path, [4, 4, 4], "parquet")
    (tmp_path / "00001.parquet").write_bytes(b"not parquet at all")
    for options in ({}, {"partitions": 1}):
        data = dataset(tmp_path, on_error="skip", **options)
        assert flat(data) == [0, 1, 2, 3, 8, 9, 10, 11]
        assert (data.skipped.files, "00001.parquet" in data.skipped.errors[0]) == (1, True)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"rank": 0, "world_size": 2}], ids=str)
def test_a_skipping_pass_resumes_exactly(folder, options):
    def make():
        return dataset(folder, batch_size=2, on_error="skip", shuffle_buffer=200, **options)

    data = make()
    run = [(shards.ids(batch), saved(data)) for batch in data]
    for done, (_, state) in enumerate(run):
        later = make()
        later.load_state_dict(state)
        assert batches(later) == [batch for batch, _ in run[done + 1 :]]


@pytest.mark.parametrize("threads", [1, 2])
def test_samples_that_map_fails_on_are_skipped_too(tmp_path, threads):
    def decode(sample):
        if 3 <= sample["id"] < 8:
            raise ValueError("not an image")
        return sample

    def make(**options):
        return dataset(tmp_path, batch_size=2, on_error="skip", **options).map(decode, threads=threads)

    shards.write(tmp_path, [8, 8])
    alone = make()
    assert batches(islice(alone, 3)) == [[0, 1], [2], [8, 9]]
    assert alone.skipped.samples == 5
    assert alone.skipped.errors[0].endswith("00000.jsonl, sample 3")
    assert [len(list(make(rank=rank, world_size=2))) for rank in range(2)] == [4, 4]


def test_a_store_that_refuses_is_not_skipped(store, tmp_path):
    url = shards.upload(store, shards.write(tmp_path, [3, 3], "tfrecord"))
    store.fault = lambda request: 403 if request.key.endswith("1.tfrecord") else None
    with pytest.raises(PermissionError, match=r"00001\.tfrecord"):
        list(tfio.Dataset(url, on_error="skip"))
