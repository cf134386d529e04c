import gc
import gzip
import os
import pickle
import zlib

import numpy as np
import pytest

import tfio
from tests.tfrecord.files import example, flipped, framed, ints, rows

RECORDS = [b"record %03d" % number for number in range(100)]
EACH = len(framed(RECORDS[0]))


def written(path, *records, **options):
    with tfio.RecordWriter(path, **options) as writer:
        for record in records:
            writer.write(record)
    return path.read_bytes()


def test_the_stored_bytes_are_pinned(tmp_path):
    stored = "0e00000000000000c5e5693f0a0c0a0a0a016112051a030a0103"
    assert written(tmp_path / "a", {"a": 3}).hex()[:-8] == stored
    assert written(tmp_path / "b", b"").hex() == "000000000000000029039807d8ea82a2"


@pytest.mark.parametrize(
    ("name", "options", "unpack"),
    [
        ("a.tfrecord", {}, bytes),
        ("a.gz", {}, gzip.decompress),
        ("a.zlib", {}, zlib.decompress),
        ("a.gz", {"compression": None}, bytes),
        ("a.zlib", {"compression": "GZIP"}, gzip.decompress),
    ],
)
def test_compression_follows_the_name_when_writing_and_the_content_when_reading(
    tmp_path, name, options, unpack
):
    records = [b"", os.urandom(300_000), *RECORDS]
    assert unpack(written(tmp_path / name, *records, **options)) == framed(*records)
    assert list(tfio.read_records(tmp_path / name)) == records


def test_python_values_become_features(tmp_path):
    cases = [
        (-3, [-3]),
        (True, [1]),
        (0.5, [0.5]),
        (float("inf"), [float("inf")]),
        ("é", ["é".encode()]),
        (bytearray(b"a\0"), [b"a\0"]),
        ([b"a\0", "b"], [b"a\0", b"b"]),
        ([1, 2.5], [1.0, 2.5]),
        ([[1, 2], [np.int8(3), 2**63 - 1]], [1, 2, 3, 2**63 - 1]),
        (np.eye(2, dtype=np.uint8), [1, 0, 0, 1]),
        (np.float16(2), [2.0]),
        (np.array(["a", "bc"]), [b"a", b"bc"]),
        (np.zeros(0), []),
        (range(2), [0, 1]),
        ([], None),
        (None, None),
    ]
    found = rows(written(tmp_path / "a", *({"x": value} for value, _ in cases)))
    assert repr([row.get("x") for row in found]) == repr([values for _, values in cases])


@pytest.mark.parametrize("value", [2**63, [0, 2**63], np.uint64(2**63), 1e39, [1, b"a"], [1, None], {}, 1j])
def test_a_value_that_cannot_be_stored_is_refused_and_spoils_nothing(tmp_path, value):
    with tfio.RecordWriter(tmp_path / "a") as writer:
        with pytest.raises((TypeError, ValueError), match="feature 'x'"):
            writer.write({"fine": 1, "x": value})
        with pytest.raises(TypeError, match="not str"):
            writer.write("text")
        writer.write(b"kept")
    assert list(tfio.read_records(tmp_path / "a")) == [b"kept"]


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_an_exception_or_a_forgotten_writer_publishes_nothing(tmp_path, name):
    old = written(tmp_path / name, b"old")
    with pytest.raises(KeyError), tfio.RecordWriter(tmp_path / name) as writer:
        writer.write(os.urandom(1 << 20))
        raise KeyError
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    tfio.RecordWriter(tmp_path / name).write(os.urandom(1 << 20))
    gc.collect()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_a_missing_file_is_reported_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError):
        tfio.read_records(tmp_path / "absent")


def test_the_records_before_damage_arrive(tmp_path):
    (tmp_path / "a").write_bytes(flipped(framed(*RECORDS), 7 * EACH + 15))
    found = []
    with pytest.raises(tfio.DataLossError, match="record 7"):
        found.extend(tfio.read_records(tmp_path / "a"))
    assert found == RECORDS[:7]


def test_a_file_replaced_before_its_first_record_is_read_anew(store):
    store.put("b/a", framed(b"old"))
    records = tfio.read_records("s3://b/a")
    store.put("b/a", framed(b"newer"))
    assert list(records) == [b"newer"]


def test_records_make_the_round_trip_through_a_real_server(s3):
    with tfio.RecordWriter(f"{s3}/train-0.tfrecord") as writer:
        for number in range(10):
            writer.write({"id": number, "tags": ["a"] * number})
    features = {"id": tfio.FixedLen([], "int64"), "tags": tfio.VarLen("bytes")}
    (batch,) = tfio.Dataset(f"{s3}/train-*.tfrecord", features=features, batch_size=16)
    assert batch["id"].tolist() == batch["tags"].lengths.tolist() == list(range(10))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("trouble", ["flip", "cut"])
def test_a_damaged_or_short_block_is_fetched_again_once(store, pack, trouble):
    store.put("b/a", pack(framed(*RECORDS)))
    gets = []

    def first_get_fails(request):
        if request.method == "GET":
            gets.append(request)
            return trouble if len(gets) == 1 else None

    store.fault = first_get_fails
    for _ in range(2):
        assert list(tfio.read_records("s3://b/a")) == RECORDS
        assert len(gets) == 2


def test_a_file_damaged_in_the_store_is_fetched_only_twice(store):
    data = framed(*RECORDS)
    for number in 3, 30, 60:
        data = flipped(data, number * EACH + 15)
    store.put("b/a", data)
    dataset = tfio.Dataset("s3://b/a", format=tfio.TFRecord(raw=True), on_error="skip")
    assert len(list(dataset)) == 97
    assert store.counts["bytes_sent"] == 2 * len(data)


@pytest.fixture
def shards(tmp_path):
    """20 shards of 10 Examples, each of which takes 30 bytes."""
    for shard in range(20):
        records = [example(x=ints(number)) for number in range(10)]
        (tmp_path / f"{shard:02}.tfrecord").write_bytes(framed(*records))
    return tmp_path


def damage(path, position):
    path.write_bytes(flipped(path.read_bytes(), position))


def test_one_damaged_shard_of_twenty_is_named_with_its_record_and_offset(shards, cli):
    damage(shards / "13.tfrecord", 4 * 30 + 15)
    place = "13.tfrecord: record 4 at offset 120"
    with pytest.raises(tfio.DataLossError, match=place) as caught:
        list(tfio.Dataset(shards, batch_size=8))
    assert place in str(pickle.loads(pickle.dumps(caught.value)))
    with pytest.raises(tfio.DataLossError, match=place):
        list(tfio.Dataset(shards, batch_size=8).to_torch(num_workers=2))
    result = cli("data", "verify", shards)
    assert result.status == 1
    assert place in result.out + result.err


def test_a_dataset_skips_and_counts_a_bad_payload_and_a_bad_length(shards):
    damage(shards / "03.tfrecord", 4 * 30 + 15)
    damage(shards / "07.tfrecord", 6 * 30)
    dataset = tfio.Dataset(shards, on_error="skip")
    assert len(list(dataset)) == 200 - 1 - 4
    assert (dataset.skipped.samples, dataset.skipped.files) == (1, 1)
