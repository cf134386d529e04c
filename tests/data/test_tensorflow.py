from itertools import islice

import numpy as np
import pytest

import tfio
from tests.data import shards
from tests.data.shards import batches, dataset, saved


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def test_a_gradient_tape_loop_trains(tf, tmp_path):
    points = np.random.default_rng(0).normal(size=(400, 3))
    for shard, part in enumerate(np.split(points, 4)):
        with tfio.RecordWriter(tmp_path / f"{shard}.tfrecord") as writer:
            for point in part:
                writer.write({"x": point, "y": point @ [1, -2, 3]})
    features = {"x": tfio.FixedLen([3], "float32"), "y": tfio.FixedLen([], "float32")}
    data = tfio.Dataset(tmp_path, features=features, batch_size=32, shuffle=True).to_tf()
    assert data.element_spec == {"x": tf.TensorSpec([None, 3]), "y": tf.TensorSpec([None])}
    weights = tf.Variable(tf.zeros(3))
    for _ in range(4):
        for batch in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.linalg.matvec(batch["x"], weights) - batch["y"]) ** 2)
            weights.assign_sub(0.1 * tape.gradient(loss, weights))
    np.testing.assert_allclose(weights.numpy(), [1, -2, 3], atol=0.01)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_bytes_and_lists_of_any_length(tf, tmp_path, batch_size):
    records = [{"raw": b"a\0" * n, "ids": list(range(n)), "tags": [b"t"] * (n // 2)} for n in range(5)]
    with tfio.RecordWriter(tmp_path / "0.tfrecord") as writer:
        for record in records:
            writer.write({name: value for name, value in record.items() if value != []})
    features = {"raw": tfio.FixedLen([], "bytes"), "ids": tfio.VarLen("int64"), "tags": tfio.VarLen("bytes")}
    data = tfio.Dataset(tmp_path, features=features, batch_size=batch_size).to_tf()
    assert isinstance(data.element_spec["ids"], tf.RaggedTensorSpec if batch_size else tf.TensorSpec)
    rows = data.unbatch() if batch_size else data
    assert [
        {name: np.array(value.numpy(), object).tolist() for name, value in row.items()} for row in rows
    ] == records


def test_passes_are_epochs_and_the_state_is_that_of_the_last_batch_taken(tf, tmp_path):
    shards.write(tmp_path, [20, 20])
    plain, source, later = (dataset(tmp_path, batch_size=4, shuffle=True) for _ in range(3))
    expected = [batches(plain) for _ in range(2)]
    data = source.to_tf()
    assert batches(data.as_numpy_iterator()) == expected[0]
    begun = batches(islice(data.as_numpy_iterator(), 3))
    later.load_state_dict(saved(source))
    assert begun + batches(later.to_tf().as_numpy_iterator()) == expected[1]


def test_tuples_from_map_and_a_signature_of_ones_own(tf, tmp_path):
    data = dataset(shards.write(tmp_path, [4]), batch_size=1).map(lambda s: (np.ones(s["id"] + 1), s["id"]))
    assert data.to_tf().element_spec[0] == tf.TensorSpec([None, 1], tf.float64)
    signature = tf.TensorSpec([None, None], tf.float64), tf.TensorSpec([None], tf.int64)
    assert [ones.shape[1] for ones, _ in data.to_tf(signature)] == [1, 2, 3, 4]
