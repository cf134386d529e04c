"""What samples and batches hold, for each kind of column, with and without `map`."""

import datetime
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfio
from tests.data import shards
from tests.data.shards import dataset, flat, saved
from tfio.data import columns

ROWS = 60


def column(make, kind, gaps=False):
    return pa.array([None if gaps and row % 4 == 1 else make(row) for row in range(ROWS)], kind)


KINDS = {
    "int": (lambda row: 2**60 + row, pa.int64()),
    "small": (lambda row: row, pa.uint16()),
    "bool": (lambda row: row % 3 == 0, pa.bool_()),
    "text": (lambda row: "é" * row, pa.string()),
    "bytes": (lambda row: b"\0" * row, pa.large_binary()),
    "view": (lambda row: b"\0" * row, pa.binary_view()),
    "category": (lambda row: str(row % 3), pa.dictionary(pa.int32(), pa.string())),
    "list": (lambda row: list(range(row % 5)), pa.list_(pa.int32())),
    "long list": (lambda row: list(range(200 + row)), pa.large_list(pa.int32())),
    "list with gaps": (lambda row: [row, None], pa.list_(pa.int32())),
    "texts": (lambda row: ["a"] * (row % 3), pa.list_(pa.string())),
    "lists": (lambda row: [[row], [], [1, 2]][: row % 4], pa.list_(pa.list_(pa.int8()))),
    "matrix": (lambda row: [[row, 1], [2, 3], [4, 5]], pa.list_(pa.list_(pa.int16(), 2), 3)),
    "pair with gaps": (lambda row: [row, None if row % 7 else 1], pa.list_(pa.int16(), 2)),
    "pair of texts": (lambda row: [str(row), "b"], pa.list_(pa.string(), 2)),
    "struct": (lambda row: {"a": row, "b": "x"}, pa.struct({"a": pa.int64(), "b": pa.string()})),
    "map": (lambda row: [("k", row)], pa.map_(pa.string(), pa.int64())),
    "time": (lambda row: datetime.datetime(2020, 1, 1 + row % 28), pa.timestamp("us")),
}


def plain(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_column_keeps_its_values_through_slicing_joining_and_permuting(name, gaps):
    array = column(*KINDS[name], gaps)
    places = np.random.default_rng(0).permutation(ROWS)
    parts = [columns.from_arrow(array[a:b]) for a, b in [(0, 1), (1, 2), (2, 2), (2, 23), (23, ROWS)]]
    moved = columns.scatter(parts, places, np.argsort(places))
    found = [plain(columns.as_sample(moved, place)) for place in places]
    if name == "pair with gaps" and gaps:
        found = [None if row == [None, None] else row for row in found]
    assert found == array.to_pylist()
    whole = np.broadcast_to(columns.row_bytes(array), ROWS)
    assert np.array_equal(np.broadcast_to(columns.row_bytes(array[23:]), ROWS - 23), whole[23:])


@pytest.mark.parametrize("mapped", [False, True])
def test_each_kind_of_column_has_one_form_in_a_batch(tmp_path, mapped):
    table = {
        "number": pa.array([1, 2, 3, None], pa.int32()),
        "real": [0.5, 1.5, None, 2.5],
        "text": ["a", "b", None, "d"],
        "list": [[1], [2], None, [3, 4]],
        "fixed": pa.array([[1, 2]] * 4, pa.list_(pa.uint8(), 2)),
    }
    pq.write_table(pa.table(table), tmp_path / "0.parquet")
    data = tfio.Dataset(tmp_path, batch_size=2)
    whole, gapped = data.map(lambda sample: sample) if mapped else data
    assert type(whole["number"]) is np.ndarray
    assert whole["number"].dtype == gapped["number"].dtype == np.int32
    assert gapped["number"].tolist() == [3, None]
    np.testing.assert_array_equal(gapped["real"], [np.nan, 2.5])
    assert gapped["text"] == [None, "d"]
    assert isinstance(whole["list"], tfio.Ragged)
    assert (gapped["list"].values.tolist(), gapped["list"].offsets.tolist()) == ([3, 4], [0, 0, 2])
    assert (whole["fixed"].shape, whole["fixed"].dtype) == ((2, 2), np.uint8)
    whole["fixed"] += 1
    assert gapped["fixed"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_examples_have_the_features_that_their_records_hold(tmp_path, shuffle):
    for number, extra in enumerate([{"a": [1.5, 2.5]}, {"b": b"x"}]):
        with tfio.RecordWriter(tmp_path / f"{number}.tfrecord") as writer:
            writer.write({"id": number, **extra})
    samples = sorted(tfio.Dataset(tmp_path, shuffle=shuffle), key=shards.ids)
    assert [{name: plain(value) for name, value in sample.items()} for sample in samples] == [
        {"id": [0], "a": [1.5, 2.5]},
        {"id": [1], "b": [b"x"]},
    ]
    assert sorted(sorted(batch) for batch in tfio.Dataset(tmp_path, shuffle=shuffle, batch_size=1)) == [
        ["a", "id"],
        ["b", "id"],
    ]
    (batch,) = tfio.Dataset(tmp_path, shuffle=shuffle, batch_size=2)
    assert sorted(batch["b"].tolist()) == [[], [b"x"]]


def test_a_column_of_two_types_is_refused_by_name_and_file(tmp_path):
    for number, value in enumerate([1, 1.5]):
        with tfio.RecordWriter(tmp_path / f"{number}.tfrecord") as writer:
            writer.write({"x": value})
    with pytest.raises(ValueError, match=r"'x' is a list of int64 in .*0.tfrecord.* float32 in .*1.tfrecord"):
        list(tfio.Dataset(tmp_path, batch_size=2))


def test_map_makes_a_new_dataset_and_runs_per_sample_in_order(tmp_path):
    data = dataset(shards.write(tmp_path, [5, 5]), batch_size=4)
    seen = []
    mapped = data.map(lambda s: seen.append(s["id"]) or {"id": s["id"] * 2}).map(
        lambda s: {"id": s["id"] + 1}
    )
    assert flat(mapped) == list(range(1, 20, 2))
    assert seen == flat(data) == list(range(10))


def test_results_are_batched_by_their_type(tmp_path):
    def spread(sample):
        number = int(sample["id"])
        return np.full((2, 3), number, np.float32), {
            "list": [7] * number,
            "name": str(number),
            "flag": number > 0,
        }

    data = dataset(shards.write(tmp_path, [3]), batch_size=3)
    ((stacked, rest),) = data.map(spread)
    assert (stacked.shape, stacked.dtype) == ((3, 2, 3), np.float32)
    assert (rest["list"].tolist(), rest["name"]) == ([[], [7], [7, 7]], ["0", "1", "2"])
    assert rest["flag"].tolist() == [False, True, True]
    with pytest.raises(ValueError, match=r"'x' has the shape \(0,\) .* \(1,\) .* pad it"):
        list(data.map(lambda sample: {"x": np.zeros(sample["id"])}))
    assert list(data.map(lambda sample: sample["id"], collate=sum)) == [3]


@pytest.mark.parametrize("batch_size", [None, 8])
def test_threads_overlap_and_keep_the_order(tmp_path, batch_size):
    together = threading.Barrier(4, timeout=20)

    def meet(sample):
        together.wait()
        return sample

    assert flat(
        dataset(shards.write(tmp_path, [20, 20]), batch_size=batch_size).map(meet, threads=4)
    ) == list(range(40))


def test_augmentation_follows_seed_epoch_and_sample(tmp_path):
    shards.write(tmp_path, [10, 10])

    def make(threads=1, **options):
        data = dataset(tmp_path, batch_size=3, **options)
        return data.map(lambda sample, rng: {**sample, "noise": rng.random()}, rng=True, threads=threads)

    def noise(data):
        return {
            n: value for batch in data for n, value in zip(shards.ids(batch), batch["noise"], strict=True)
        }

    data = make()
    first, second = noise(data), noise(data)
    assert len({*first.values(), *second.values(), *noise(make(seed=1)).values()}) == 60
    assert noise(make(threads=3, shuffle=True)) == first
    assert noise(make(rank=1, world_size=2)).items() < first.items()
    assert make().indexed()[13]["noise"] == first[13]
    data.set_epoch(1)
    next(iter(data))
    later = make()
    later.load_state_dict(saved(data))
    assert noise(later) == {number: second[number] for number in range(3, 20)}


@pytest.mark.parametrize("threads", [1, 2])
def test_an_error_in_map_names_the_sample(tmp_path, threads):
    data = dataset(shards.write(tmp_path, [4, 4]))
    samples = iter(data.map(lambda sample: 1 // (6 - int(sample["id"])), threads=threads))
    assert [next(samples) for _ in range(6)] == [0, 0, 0, 0, 0, 1]
    with pytest.raises(ZeroDivisionError, match=r"00001.jsonl, sample 2"):
        next(samples)
    with pytest.raises(TypeError, match="returned None"):
        list(dataset(tmp_path, on_error="skip").map(lambda sample: None, threads=threads))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_large_values_are_bytes_wherever_they_were_kept(tmp_path, shuffle, batch_size):
    def content(number):
        return bytes([number]) * (20_000 if number < 40 or number % 2 else 3)

    for shard in range(3):
        with tfio.RecordWriter(tmp_path / f"{shard}.tfrecord") as writer:
            for number in range(20 * shard, 20 * shard + 20):
                writer.write({"id": number, "image": content(number)})
    features = {**shards.FEATURES, "image": tfio.FixedLen([], "bytes")}
    data = dataset(tmp_path, features=features, shuffle=shuffle, batch_size=batch_size)
    steps = pickle.loads(pickle.dumps(list(data._begin(0, None, 0).steps())))
    for elements in (list(data), [step.block.batch(step.start, step.stop) for step in steps]):
        images = [e["image"] if isinstance(e["image"], list) else [e["image"]] for e in elements]
        assert {type(image) for some in images for image in some} == {bytes}
        assert [image for some in images for image in some] == [content(number) for number in flat(elements)]
