"""What users get from each format."""

import subprocess
import sys

import numpy as np
import pytest

import tfio
from tests.formats.helpers import tar_of, write
from tests.formats.test_contract import COUNT, FILES, options_for


def plain(sample):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in sample.items()}


@pytest.mark.parametrize(
    "name", [name for name in FILES if not name.endswith((".zst", ".bz2", ".xz", ".tsv"))]
)
def test_ranks_share_each_format_exactly(store, name):
    data, expected = FILES[name]
    urls = [store.put(f"b/{number}-{name}", data) for number in range(2)]
    options = options_for(name)
    assert list(map(plain, tfio.Dataset(urls, **options))) == expected * 2
    shares = [tfio.Dataset(urls, rank=rank, world_size=3, shuffle=True, **options) for rank in range(3)]
    found = [plain(sample) for share in shares for sample in share]
    assert sorted(map(repr, found)) == sorted(map(repr, expected * 2))
    if not name.endswith((".gz", "coded-stream.arrow")):
        assert plain(shares[0].indexed()[COUNT + 123]) == expected[123]


def test_a_tar_sample_has_only_its_own_fields(tmp_path):
    path = write(tmp_path / "a.tar", tar_of([("0.a", b"x" * 13), ("1.b", b"y" * 12)]))
    assert list(tfio.Dataset(path)) == [{"__key__": "0", "a": b"x" * 13}, {"__key__": "1", "b": b"y" * 12}]
    (batch,) = tfio.Dataset(path, batch_size=2)
    assert batch == {"__key__": ["0", "1"], "a": [b"x" * 13, None], "b": [None, b"y" * 12]}


def test_a_warm_epoch_of_small_files_makes_no_request_for_each(store):
    for number in range(60):
        store.put(f"b/images/{'ab'[number % 2]}/{number}.png", b"%d" % number)
    dataset = tfio.Dataset("s3://b/images", batch_size=60, shuffle=True)
    list(dataset)
    store.counts.clear()
    (batch,) = dataset
    assert store.counts["requests"] <= 4
    assert sorted(map(int, batch["data"])) == list(range(60))
    assert batch["label"].tolist() == [int(data) % 2 for data in batch["data"]]
    assert dataset.format.classes == ["a", "b"]


def test_tokens_come_as_a_writable_matrix(tmp_path):
    path = write(tmp_path / "a.bin", np.arange(9, dtype=np.uint16).tobytes())
    (batch,) = tfio.Dataset(path, format=tfio.Tokens("uint16", 3, stride=2), batch_size=4)
    batch["tokens"][0, 2] = 99
    assert batch["tokens"].dtype == np.uint16
    assert batch["tokens"].tolist() == [[0, 1, 99], [2, 3, 4], [4, 5, 6], [6, 7, 8]]


def test_reading_imports_neither_pandas_nor_numba(tmp_path):
    paths = [
        write(tmp_path / name, FILES[name][0]) for name in ("a.tar", "a.jsonl", "a.csv", "a.parquet", "a.npy")
    ]
    script = (
        "import sys, tfio; [list(tfio.Dataset(path, batch_size=8)) for path in sys.argv[1:]];"
        "print({'pandas', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True) == "set()\n"
