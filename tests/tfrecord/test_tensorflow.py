"""TensorFlow and tfio read each other's files, and parse them to the same values."""

import numpy as np
import pytest

import tfio
from tfio import FixedLen, VarLen

COMPRESSIONS = pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
FEATURES = {
    "id": FixedLen([], "int64"),
    "weight": FixedLen([], "float32", 1.5),
    "matrix": FixedLen([2, 3], "float32"),
    "pair": FixedLen([2], "bytes", [b"left", b"right"]),
    "image": FixedLen([], "bytes"),
    "tokens": VarLen("int64"),
    "scores": VarLen("float32"),
    "tags": VarLen("bytes"),
}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def samples():
    random = np.random.default_rng(0)
    for number in range(300):
        sample = {
            "id": np.array([number - 100]),
            "weight": random.random(1, np.float32),
            "matrix": random.random(6, np.float32),
            "pair": [b"\0", random.bytes(20)],
            "image": [random.bytes(int(random.integers(5000)))],
            "tokens": random.integers(-(number % 2), 2 ** (number % 63 + 1), random.integers(200)),
            "scores": random.random(random.integers(4), np.float32),
            "tags": [b"tag %d" % tag for tag in range(1 + number % 3)],
        }
        optional = ("weight", "pair", "tokens", "scores", "tags")
        yield {name: value for name, value in sample.items() if name not in optional or random.random() < 0.8}


def their_feature(tf, values):
    if isinstance(values, list):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if values.dtype.kind == "f":
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def their_example(tf, sample):
    features = {name: their_feature(tf, values) for name, values in sample.items()}
    return tf.train.Example(features=tf.train.Features(feature=features))


def their_specs(tf):
    def convert(feature):
        dtype = tf.string if feature.dtype == "bytes" else tf.as_dtype(feature.dtype)
        if isinstance(feature, VarLen):
            return tf.io.RaggedFeature(dtype)
        return tf.io.FixedLenFeature(feature.shape, dtype, feature.default and list(feature.default))

    return {name: convert(feature) for name, feature in FEATURES.items()}


def plain(value):
    if hasattr(value, "to_list"):
        return value.to_list()
    value = value.numpy() if hasattr(value, "numpy") else value
    return value if isinstance(value, list) else value.tolist()


def plainly(batches):
    return [{name: plain(value) for name, value in batch.items()} for batch in batches]


@COMPRESSIONS
def test_their_files_parse_to_what_they_parse(tf, tmp_path, compression):
    path = str(tmp_path / "data-00000-of-00001")
    with tf.io.TFRecordWriter(path, compression) as writer:
        for sample in samples():
            writer.write(their_example(tf, sample).SerializeToString())
    records = tf.data.TFRecordDataset(path, compression)
    assert list(tfio.read_records(path)) == list(records.as_numpy_iterator())
    theirs = [tf.io.parse_example(batch, their_specs(tf)) for batch in records.batch(64)]
    ours = list(tfio.Dataset(path, features=FEATURES, batch_size=64))
    assert plainly(ours) == plainly(theirs)
    assert (ours[0]["matrix"].dtype, ours[0]["id"].dtype) == (np.float32, np.int64)
    assert plainly(tfio.Dataset(path)) == plainly(samples())


@COMPRESSIONS
def test_they_read_our_files(tf, tmp_path, compression):
    path = str(tmp_path / "data")
    expected = [their_example(tf, sample) for sample in samples()]
    with tfio.RecordWriter(path, compression=compression) as writer:
        for sample in samples():
            writer.write(sample)
        writer.write(expected[0])
    records = tf.data.TFRecordDataset(path, compression).as_numpy_iterator()
    assert list(map(tf.train.Example.FromString, records)) == [*expected, expected[0]]


def test_sequence_examples_agree_both_ways(tf, tmp_path):
    messages = []
    with tfio.RecordWriter(tmp_path / "ours") as writer:
        for number in range(1, 6):
            lists = {
                "frames": np.arange(2 * number, dtype=np.float32).reshape(number, 2),
                "words": [[b"word"] * step for step in range(1, number + 1)],
            }
            writer.write({"id": number}, sequences=lists)
            message = tf.train.SequenceExample(context=their_example(tf, {"id": np.array([number])}).features)
            for name, steps in lists.items():
                message.feature_lists.feature_list[name].feature.extend(their_feature(tf, s) for s in steps)
            messages.append(message)
    assert list(map(tf.train.SequenceExample.FromString, tfio.read_records(tmp_path / "ours"))) == messages

    serialized = [message.SerializeToString() for message in messages]
    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        for record in serialized:
            writer.write(record)
    context, lists, lengths = tf.io.parse_sequence_example(
        serialized,
        {"id": tf.io.FixedLenFeature([], tf.int64)},
        {"frames": tf.io.FixedLenSequenceFeature([2], tf.float32), "words": tf.io.RaggedFeature(tf.string)},
    )
    steps = {"frames": FixedLen([2], tf.float32), "words": VarLen(tf.string)}
    format = tfio.TFRecord({"id": FixedLen([], tf.int64)}, sequence_features=steps)
    (batch,) = tfio.Dataset(tmp_path / "theirs", format=format, batch_size=5)
    assert plain(batch["id"]) == plain(context["id"])
    assert plain(batch["words"]) == plain(lists["words"])
    assert plain(batch["frames"].to_dense()) == plain(lists["frames"])
    assert plain(batch["frames"].lengths) == plain(lengths["frames"])
