import tracemalloc
from itertools import islice

import numpy as np
import pytest

import tfio
from tests.data import shards
from tests.data.shards import dataset, flat
from tfio.data import cursor

CLASSES, PER_CLASS, BATCH = 100, 2048, 256


@pytest.mark.parametrize("options", [{}, {"partitions": 2}], ids=str)
def test_the_order_follows_from_seed_and_epoch(tmp_path, options):
    shards.write(tmp_path, [50] * 4)
    one, same, other = (dataset(tmp_path, shuffle=True, seed=seed, **options) for seed in (1, 1, 2))
    epochs = [flat(one) for _ in range(3)]
    assert epochs == [flat(same) for _ in range(3)]
    assert len({tuple(order) for order in [*epochs, flat(other)]}) == 4
    assert all(sorted(order) == list(range(200)) for order in epochs)
    one.set_epoch(1)
    assert flat(one) == epochs[1]


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "parquet"])
def test_the_order_depends_neither_on_known_counts_nor_on_batches_nor_on_pieces(tmp_path, monkeypatch, kind):
    shards.write(tmp_path, [300, 20, 300], kind, padding=100)
    options = {"shuffle": True, "shuffle_buffer": 20_000, "shuffle_shards": 2}
    order = flat(dataset(tmp_path, **options))
    counted = dataset(tmp_path, batch_size=7, **options)
    counted.count()
    monkeypatch.setattr(cursor, "_SMALL_BYTES", 0)
    assert flat(counted) == order


def test_files_of_one_sample_are_permuted_as_a_whole(tmp_path):
    for number in range(200):
        (tmp_path / str(number // 100)).mkdir(exist_ok=True)
        (tmp_path / str(number // 100) / f"{number}.jpg").write_bytes(b"x")
    first = next(iter(tfio.Dataset(tmp_path, shuffle=True, shuffle_buffer=1, batch_size=100)))
    assert 35 < first["label"].sum() < 65


def write_tokens(path, samples, length):
    np.repeat(np.asarray(samples, np.uint32), length).tofile(path)


def test_one_large_file_is_drawn_from_all_over(tmp_path):
    write_tokens(tmp_path / "all.bin", range(100_000), 8)
    data = tfio.Dataset(
        tmp_path, format=tfio.Tokens("uint32", 8), batch_size=500, shuffle=True, shuffle_buffer=100_000
    )
    order = np.concatenate([batch["tokens"][:, 0] for batch in data])
    assert np.array_equal(np.sort(order), np.arange(100_000))
    assert len(set(order[:500] // 10_000)) >= 7


@pytest.mark.parametrize("options", [{}, {"partitions": 1}], ids=str)
def test_memory_follows_the_buffer_and_not_the_data(tmp_path, options):
    for shard in range(24):
        write_tokens(tmp_path / f"{shard}.bin", range(4096), 256)
    shuffling = {"shuffle": True, "shuffle_buffer": "2MiB", "shuffle_shards": 2}
    data = tfio.Dataset(tmp_path, format=tfio.Tokens("uint32", 256), batch_size=64, **shuffling, **options)
    list(islice(data, 1))
    tracemalloc.start()
    try:
        assert sum(len(batch["tokens"]) for batch in data) == 24 * 4096
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 40 << 20  # Of 96 MiB: three windows, and three pieces for each reader.


@pytest.fixture(scope="module")
def sorted_by_class(tmp_path_factory):
    """The same sorted samples in 100 and in 1,000 shards."""
    labels = np.repeat(np.arange(CLASSES), PER_CLASS)
    folders = {}
    for count in (10, 100, 1000):
        folders[count] = tmp_path_factory.mktemp("sorted")
        for number, part in enumerate(np.array_split(labels, count)):
            write_tokens(folders[count] / f"{number:04d}.bin", part, 64)
    return folders


# These are the figures of docs/datasets.md. A uniform draw gives 92 classes and a distance of 0.25.
@pytest.mark.parametrize(
    ("files", "window_share", "shards_at_once", "classes", "distance"),
    [
        (100, 1, 16, 92, 0.25),
        (100, 1 / 4, 16, 34, 0.67),
        (100, 1 / 50, 16, 18, 0.82),
        (100, 1 / 50, 64, 62, 0.44),
        (100, 1 / 50, 100, 93, 0.25),
        (1000, 1 / 4, 16, 83, 0.33),
        (1000, 1 / 50, 16, 30, 0.72),
        (10, 1 / 4, 16, 32, 0.68),
        (10, 1 / 50, 16, 26, 0.75),
    ],
)
def test_how_close_batches_come_to_a_uniform_draw(
    sorted_by_class, files, window_share, shards_at_once, classes, distance
):
    data = tfio.Dataset(
        sorted_by_class[files],
        format=tfio.Tokens("uint32", 64),
        batch_size=BATCH,
        shuffle=True,
        shuffle_buffer=int(window_share * CLASSES * PER_CLASS * (256 + 40) * 1.001),
        shuffle_shards=shards_at_once,
    )
    shares = np.array([np.bincount(batch["tokens"][:, 0], minlength=CLASSES) / BATCH for batch in data])
    found = (shares > 0).sum(axis=1).mean(), np.abs(shares - 1 / CLASSES).sum(axis=1).mean() / 2
    assert (round(found[0]), round(found[1], 2)) == (classes, distance)
