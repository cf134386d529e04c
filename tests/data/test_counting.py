import pickle

import pytest

import tfio
from tests.data import shards
from tests.data.shards import dataset, flat
from tfio.data.formats.tfrecord import TFRecord


@pytest.mark.parametrize("kind", shards.FORMATS)
def test_count_and_random_access(tmp_path, kind):
    data = dataset(
        shards.write(tmp_path, [300, 1, 40], kind), batch_size=4, shuffle=True, rank=1, world_size=2
    )
    assert data.count() == 341
    assert not hasattr(data, "__len__")
    if kind.endswith("gz"):
        with pytest.raises(ValueError, match=r"00000.jsonl.gz.*compressed"):
            data.indexed()
        return
    samples = pickle.loads(pickle.dumps(data.indexed()))
    assert len(samples) == 341
    assert flat(samples[place] for place in (340, 0, 299, 300, 301, 150, -1)) == [
        340,
        0,
        299,
        300,
        301,
        150,
        340,
    ]
    for place in (341, -342):
        with pytest.raises(IndexError, match="has 341"):
            samples[place]


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], TFRecord.scan_index
    monkeypatch.setattr(
        TFRecord, "scan_index", lambda self, source: scanned.append(source.entry.name) or scan(self, source)
    )
    return scanned


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"remainder": "drop"}, {"remainder": "pad"}], ids=str
)
def test_one_rank_needs_no_scan(tmp_path, scans, options):
    assert len(flat(dataset(shards.write(tmp_path, [6, 6], "tfrecord"), batch_size=4, **options))) == 12
    assert not scans


def test_a_scan_is_remembered_until_the_shard_is_replaced(store, tmp_path, scans):
    url = shards.upload(store, shards.write(tmp_path / "old", [5, 5], "tfrecord"))
    for rank in range(2):
        assert len(flat(tfio.Dataset(url, features=shards.FEATURES, rank=rank, world_size=2))) == 5
    assert sorted(scans) == ["00000.tfrecord", "00001.tfrecord"]
    shards.upload(store, shards.write(tmp_path / "new", [2], "tfrecord"))
    assert flat(tfio.Dataset(url, features=shards.FEATURES).indexed()) == [0, 1, 5, 6, 7, 8, 9]
    assert scans[2:] == ["00000.tfrecord"]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_index_files_spare_the_scan(store, tmp_path, scans, cli, elsewhere):
    url = shards.upload(store, shards.write(tmp_path / "data", [5, 6], "tfrecord"))
    index = tmp_path / "indexes" if elsewhere else None
    assert cli("data", "index", url, *(["--index", index] if index else [])).status == 0
    tfio.get_cache().flush()
    scans.clear()
    assert tfio.Dataset(url, index=index).count() == 11
    assert not scans
