"""Parquet and Arrow IPC."""

import io
import threading

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import tfio
from tests.formats.helpers import fitted, pieces, read, rows_of, source_of
from tfio import DataLossError, FixedLen, VarLen
from tfio.data.formats.parquet import Parquet
from tfio.fs.storage import Storage

WRITERS = {"parquet": pq.write_table, "arrow": pyarrow.feather.write_feather}


@pytest.fixture(params=WRITERS)
def shards(request, tmp_path):
    def make(*tables):
        paths = [tmp_path / f"{n}.{request.param}" for n in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            WRITERS[request.param](pa.table(table), path)
        return paths

    return make


def parquet_of(table, **options):
    out = io.BytesIO()
    pq.write_table(pa.table(table), out, **options)
    return out.getvalue()


def test_columns_come_in_the_order_chosen_whatever_their_names(shards):
    paths = shards({"a": [{"b": 1}], "a.b": [2], "c": [[3]]})
    assert list(read(*paths, columns=["c", "a.b"])[0].items()) == [("c", [3]), ("a.b", 2)]
    assert read(*paths, columns=["a"]) == [{"a": {"b": 1}}]
    with pytest.raises(ValueError, match=r"has no column 'd'; it has 'a', 'a\.b', 'c'"):
        fitted(*paths, columns=["d"])


def test_a_type_that_differs_between_shards_is_refused_even_when_skipping(shards):
    paths = shards({"x": [1], "y": [1]}, {"x": [1.5], "y": [2]})
    with pytest.raises(ValueError, match=r"1\.\w+: column 'x' is double, but int64 in .*0\.\w+"):
        read(*paths, skip_errors=True)
    assert read(*paths, features={"x": FixedLen([], "float32")}) == [{"x": 1.0}, {"x": 1.5}]
    assert read(*paths, columns=["y"]) == [{"y": 1}, {"y": 2}]


def test_ways_of_storing_one_type_do_not_count_as_differences(shards):
    paths = shards(
        {"s": pa.array(["a"]).dictionary_encode(), "l": [[1]]},
        {"l": pa.array([[2]], pa.large_list(pa.int64())), "s": pa.array(["b"], pa.large_string())},
        {"s": [None], "l": [[]]},
    )
    format = fitted(*paths)
    for path in paths:
        with Storage().source(path) as source:
            assert [batch.schema for batch in pieces(format, source)] == [format.schema]
    assert read(*paths) == [{"s": "a", "l": [1]}, {"s": "b", "l": [2]}, {"s": None, "l": []}]


def test_features_convert_columns(shards):
    paths = shards({"m": [[[1, 2], [3, 4]], None], "n": pa.array([1, None], pa.int8()), "v": [[0.5], None]})
    features = {
        "m": FixedLen([2, 2], "int64", [5, 6, 7, 8]),
        "n": FixedLen([], "int64", -1),
        "v": VarLen("float32"),
    }
    assert read(*paths, features=features) == [
        {"m": [1, 2, 3, 4], "n": 1, "v": [0.5]},
        {"m": [5, 6, 7, 8], "n": -1, "v": []},
    ]


@pytest.mark.parametrize(
    ("values", "feature", "message"),
    [
        ([[1], [1, 2]], FixedLen([2], "int64"), "some rows have 1 values, and others 2"),
        ([[1, 2, 3]], FixedLen([2], "int64"), "a row has 3 values"),
        ([1, None], FixedLen([], "int64"), "no default"),
        ([1.5], FixedLen([], "int64"), "truncated"),
    ],
)
def test_a_column_that_does_not_fit_its_feature_is_named(shards, values, feature, message):
    with pytest.raises(ValueError, match=f"column 'x'.*does not fit FixedLen.*{message}"):
        read(*shards({"x": values}), features={"x": feature})


def test_one_column_of_fifty_fetches_only_its_blocks_and_the_footer_all_at_once(store, monkeypatch):
    monkeypatch.setenv("TFIO_CACHE_BLOCK_SIZE", "64KiB")
    table = {f"c{n}": np.arange(32_000) + n for n in range(50)}
    data = parquet_of(table, row_group_size=8000, compression=None, use_dictionary=False)
    store.put("b/a.parquet", data)
    format = fitted("s3://b/a.parquet", columns=["c7"])
    chunks = [pq.read_metadata(io.BytesIO(data)).row_group(n).column(7) for n in range(4)]
    ranges = [(c.data_page_offset, c.data_page_offset + c.total_compressed_size) for c in chunks]
    blocks = {
        b
        for start, end in [*ranges, (len(data) - 65536, len(data))]
        for b in range(start >> 16, (end - 1 >> 16) + 1)
    }
    with Storage().source("s3://b/a.parquet") as source:
        declared, prefetch = [], source.prefetch
        source.prefetch = lambda start, size: declared.append((start, start + size)) or prefetch(start, size)
        tasks = format.read(source)
        first = next(tasks)
        assert declared == ranges
        assert [v for task in (first, *tasks) for batch in task() for v in batch["c7"].to_pylist()] == list(
            table["c7"]
        )
    assert store.counts["bytes_sent"] <= len(blocks) << 16 < len(data) / 15


def test_the_chunks_of_one_column_are_in_flight_together(store):
    table = {f"c{n}": np.arange(32_000) + n for n in range(50)}
    data = parquet_of(table, row_group_size=8000, compression=None, use_dictionary=False)
    dataset = tfio.Dataset(
        store.put("b/a.parquet", data),
        columns=["c7"],
        batch_size=32_000,
        config={"cache": {"block_size": "128KiB"}},
    )
    assert dataset.format.name == "parquet"  # The footer is cached from here on.
    waiting, all_four = set(), threading.Event()

    def answer_none_before_all_groups_are_asked_for(request):
        if request.method == "GET":
            waiting.add(int(request.headers["range"][6:].partition("-")[0]) * 4 // len(data))
            if len(waiting) == 4:
                all_four.set()
            return None if all_four.wait(10) else 403

    store.fault = answer_none_before_all_groups_are_asked_for
    (batch,) = dataset
    assert batch["c7"].tolist() == table["c7"].tolist()
    assert store.counts["bytes_sent"] < len(data) / 9


def test_a_damaged_row_group_is_named_or_skipped_alone():
    data = bytearray(
        parquet_of({"x": range(300)}, row_group_size=100, compression=None, write_page_checksum=True)
    )
    offset = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0).dictionary_page_offset
    data[offset + 100] ^= 1
    with pytest.raises(DataLossError, match=f"record 100, in row group 1 at offset {offset}: .*CRC"):
        rows_of(Parquet(), source_of(data))
    rows = rows_of(Parquet(), source_of(data), start=99, stop=201, skip_errors=True)
    assert (rows[0], rows[1].count, rows[2:]) == ({"x": 99}, 100, [{"x": 200}])


def test_a_stream_cut_between_batches_is_an_error(tmp_path):
    with pa.ipc.new_stream(path := tmp_path / "a.arrow", pa.schema({"x": pa.int64()})) as writer:
        writer.write(pa.record_batch({"x": [1]}))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(DataLossError, match=r"record 1 .*no end marker"):
        read(path)
