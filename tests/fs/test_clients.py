"""Real clients on `tfio::s3://`. Each reads twice, and the second time downloads nothing."""

import io
import threading
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfio

VALUES = np.arange(5000)


def twice(store, read):
    first = read()
    sent = store.counts["bytes_sent"]
    assert sent and np.array_equal(first, VALUES) and np.array_equal(read(), VALUES)
    assert store.counts["bytes_sent"] == sent


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet"])
def test_pandas(store, name):
    import pandas as pd

    frame, url = pd.DataFrame({"x": VALUES}), f"tfio::s3://b/{name}"
    frame.to_csv(url) if "csv" in name else frame.to_parquet(url)
    twice(store, lambda: (pd.read_csv if "csv" in name else pd.read_parquet)(url)["x"])


def test_pyarrow_dataset(store):
    import pyarrow.dataset as ds

    fs, path = fsspec.url_to_fs("tfio::s3://b/table")
    table = pa.table({"x": VALUES, "part": VALUES // 2000})
    ds.write_dataset(
        table, path, filesystem=fs, format="parquet", partitioning=["part"], partitioning_flavor="hive"
    )
    assert (
        ds.dataset(path, filesystem=fs, partitioning="hive").count_rows(filter=ds.field("part") == 2) == 1000
    )
    twice(store, lambda: np.sort(ds.dataset(path, filesystem=fs).to_table()["x"]))


def test_zarr(store):
    import zarr

    zarr.create_array("tfio::s3://b/z", shape=VALUES.shape, chunks=(500,), shards=(2000,), dtype="i8")[:] = (
        VALUES
    )
    twice(store, lambda: zarr.open_array("tfio::s3://b/z", mode="r")[:])
    assert zarr.open_array("tfio::s3://b/z", mode="r")[2600] == 2600


def through_file(store, mode, write, read):
    with fsspec.open("tfio::s3://b/f", mode) as file:
        write(file)

    def read_back():
        with fsspec.open("tfio::s3://b/f") as file:
            return read(file)

    twice(store, read_back)


def test_h5py(store):
    import h5py

    def write(file):
        with h5py.File(file, "w") as data:
            data["x"] = VALUES

    def read(file):
        with h5py.File(file) as data:
            return data["x"][:]

    through_file(store, "w+b", write, read)


def test_numpy(store):
    through_file(store, "wb", lambda file: np.savez(file, x=VALUES), lambda file: np.load(file)["x"])


def test_zipfile(store):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x", VALUES.tobytes())

    through_file(
        store, "wb", write, lambda file: np.frombuffer(zipfile.ZipFile(file).read("x"), VALUES.dtype)
    )


def test_torch(store):
    import torch

    through_file(
        store,
        "wb",
        lambda file: torch.save(torch.tensor(VALUES), file),
        lambda file: torch.load(file).numpy(),
    )


def test_dask_with_worker_processes(store):
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    import dask
    import dask.dataframe as dd
    import pandas as pd

    frame = dd.from_pandas(pd.DataFrame({"x": VALUES}), npartitions=3)
    with (
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
        dask.config.set(scheduler="processes", pool=pool),
    ):
        frame.to_parquet("tfio::s3://b/parquet")
        frame.to_csv("tfio::s3://b/csv/*.csv")
        assert dd.read_csv("tfio::s3://b/csv/*.csv", blocksize=9000)["x"].sum().compute() == VALUES.sum()
        twice(store, lambda: dd.read_parquet("tfio::s3://b/parquet")["x"].compute())


def test_one_of_fifty_columns_fetches_only_its_blocks_concurrently(store):
    block, rng, out = 4096, np.random.default_rng(0), io.BytesIO()
    table = pa.table({f"c{column}": rng.random(12_000) for column in range(50)})
    pq.write_table(table, out, row_group_size=1000)
    store.put("b/t.parquet", data := out.getvalue())
    metadata = pq.read_metadata(out)
    chunks = [metadata.row_group(group).column(7) for group in range(12)]
    spans = [(chunk.dictionary_page_offset, chunk.total_compressed_size) for chunk in chunks]
    footer = max(64 << 10, metadata.serialized_size + 8)
    spans.append((len(data) - footer, footer))
    needed = {i for start, size in spans for i in range(start // block, (start + size - 1) // block + 1)}
    later = threading.Event()

    def hold_third_group(request):
        """It is served only once the fourth has been asked for."""
        first = (
            int(request.headers.get("range", "bytes=0-").removeprefix("bytes=").partition("-")[0]) // block
        )
        if first == spans[3][0] // block:
            later.set()
        elif first == spans[2][0] // block and not later.wait(20):
            return 403

    store.fault = hold_third_group
    fs = tfio.filesystem("s3", config={"cache": {"block_size": block}})
    with fs.open("b/t.parquet") as file:
        assert pq.ParquetFile(file, pre_buffer=False).read(["c7"], use_threads=False) == table.select(["c7"])
    assert store.counts["bytes_sent"] <= len(needed) * block
