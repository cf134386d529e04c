"""One epoch of each dataset format but TFRecord, through `tfio.Dataset`.

Each contender is timed from making its dataset to its last sample, after its imports and a first connection.
"""

from __future__ import annotations

import gzip
import io
import json
import os
import tarfile
import time
import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Bench, call, generated, store_counts, upload, wake_memory

BATCH = 256
TAR_SHARDS = 8
PHOTOS, PHOTO_BYTES = 4000, 110_000
THUMBNAILS, THUMBNAIL_BYTES = 32_000, 3000
FILES, FILE_BYTES = 2000, 100_000
TABLE_SHARDS, ROWS = 8, 400_000
TOKEN_ROWS, TOKEN_LENGTH = 65_536, 2048


def make_tars(count: int, size_bytes: int) -> Callable[[Path], None]:
    def make(folder: Path) -> None:
        sizes = np.random.default_rng(0).integers(size_bytes // 2, size_bytes * 3 // 2, count)
        for shard, numbers in enumerate(np.array_split(np.arange(count), TAR_SHARDS)):
            with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
                for number in numbers:
                    for extension, data in (
                        ("cls", b"%d" % (number % 1000)),
                        ("jpg", os.urandom(sizes[number])),
                    ):
                        member = tarfile.TarInfo(f"{number:08d}.{extension}")
                        member.size = len(data)
                        archive.addfile(member, io.BytesIO(data))

    return make


def make_files(folder: Path) -> None:
    for number in range(FILES):
        (folder / f"class{number % 10}").mkdir(exist_ok=True)
        (folder / f"class{number % 10}" / f"{number}.jpg").write_bytes(os.urandom(FILE_BYTES))


def make_tables(folder: Path) -> None:
    """Short documents with a little metadata, in each format."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    draw = np.random.default_rng(0)
    words = np.array(
        ["".join(draw.choice(list("etaoinshrdlu"), n)) for n in draw.integers(2, 9, 20_000)], object
    )
    count = ROWS // TABLE_SHARDS
    for shard in range(TABLE_SHARDS):
        lengths = draw.integers(10, 90, count)
        texts = np.split(words[draw.zipf(1.2, lengths.sum()) % len(words)], lengths.cumsum()[:-1])
        table = pa.table(
            {
                "id": np.arange(count) + shard * count,
                "text": [" ".join(text) for text in texts],
                "label": draw.integers(0, 10, count),
                "score": draw.random(count).round(4),
            }
        )
        pyarrow.parquet.write_table(table, folder / f"{shard}.parquet", row_group_size=10_000)
        pyarrow.csv.write_csv(table, folder / f"{shard}.csv")
        lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()
        (folder / f"{shard}.jsonl").write_bytes(lines)
        (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(lines, 1))


def make_tokens(folder: Path) -> None:
    (folder / "train.bin").write_bytes(os.urandom(2 * TOKEN_ROWS * TOKEN_LENGTH))


def rate(epoch: Callable[[], Iterable[int]], expected: int) -> float:
    """Samples a second. `epoch` gives the size of each batch."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    wake_memory(768 << 20)
    began = time.perf_counter()
    total = sum(epoch())
    seconds = time.perf_counter() - began
    assert total == expected, (total, expected)
    return total / seconds


def tfio_epoch(url: str, column: str, expected: int, options: dict[str, Any]) -> float:
    import tfio

    for module in ("csv", "files", "jsonl", "parquet", "tar", "tokens"):
        import_module(f"tfio.data.formats.{module}")
    dataset = tfio.Dataset
    tfio.open("s3://formats/small").read()
    batched = "batch_size" in options
    return rate(
        lambda: (len(item[column]) if batched else column in item for item in dataset(url, **options)),
        expected,
    )


def webdataset_epoch(names: list[str], expected: int, workers: int) -> float:
    """Over HTTP, its quickest way to the store: `pipe:aws s3 cp` would start Python for each shard."""
    import torch.utils.data
    import webdataset

    urls = [f"{os.environ['AWS_ENDPOINT_URL']}/{name}" for name in names]
    cache = os.path.join(os.environ["TFIO_CACHE_DIRECTORY"], "webdataset")
    os.makedirs(cache, exist_ok=True)

    def epoch() -> Iterable[int]:
        samples = webdataset.WebDataset(urls, cache_dir=cache, shardshuffle=False)
        if not workers:
            return ("jpg" in sample for sample in samples)
        batches = samples.to_tuple("jpg", "cls").batched(64)
        return (len(images) for images, _ in torch.utils.data.DataLoader(batches, None, num_workers=workers))

    return rate(epoch, expected)


class S3Files:
    def __init__(self, url: str) -> None:
        import s3fs

        self.paths = s3fs.S3FileSystem().find(url)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> dict[str, Any]:
        import s3fs

        path = self.paths[number]
        return {
            "data": s3fs.S3FileSystem().cat_file(path, max_concurrency=1),
            "label": int(path.split("/")[-2][-1]),
        }


def s3fs_epoch(url: str) -> float:
    import s3fs
    from torch.utils.data import DataLoader

    s3fs.S3FileSystem().cat_file("formats/small")
    return rate(lambda: (len(batch["data"]) for batch in DataLoader(S3Files(url), 64, num_workers=4)), FILES)


def datasets_epoch(builder: str, paths: list[str], output: str) -> float:
    """`output` is "numpy", or "arrow" with each batch converted here to what tfio gives."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.path.join(os.environ["TFIO_CACHE_DIRECTORY"], "hf"))
    import datasets

    datasets.disable_progress_bars()

    def batches(files: list[str]) -> Iterable[Any]:
        stream = datasets.load_dataset(builder, data_files=files, split="train", streaming=True)
        for batch in stream.with_format(output).iter(BATCH):
            if output == "arrow":
                batch = {
                    name: column.to_numpy()
                    for name, column in zip(batch.column_names, batch.columns, strict=True)
                }
            yield batch

    next(iter(batches(paths[:1])))  # It imports its builders on first use.
    return rate(lambda: (len(batch["text"]) for batch in batches(paths)), ROWS)


def memmap_epoch(path: str) -> float:
    def epoch() -> Iterable[int]:
        tokens = np.memmap(path, np.uint16, "r").reshape(-1, TOKEN_LENGTH)
        return (len(np.array(tokens[start : start + BATCH])) for start in range(0, len(tokens), BATCH))

    return rate(epoch, TOKEN_ROWS)


def compare_warm(
    bench: Bench,
    work: str,
    contenders: dict[str, tuple[Any, ...]],
    *,
    fill: Iterable[tuple[Any, ...]] = (),
    **how: Any,
) -> None:
    """Each contender is a function and its arguments. `fill`, or else tfio, first fills the cache."""
    if bench.wants(work):
        with bench.new_cache() as env:
            for run in fill or [contenders["tfio"]]:
                call(*run, env=env)
            runs = {name: lambda run=run: call(*run, env=env) for name, run in contenders.items()}
            bench.compare(work, "samples/s", runs, **how)


def compare_cold(bench: Bench, work: str, contenders: dict[str, tuple[Any, ...]], **how: Any) -> None:
    bench.compare(
        work, "samples/s", {name: lambda run=run: bench.cold(*run) for name, run in contenders.items()}, **how
    )


def run_tars(bench: Bench) -> None:
    """Workers hide the store's latency and share the parsing, but passing large images back costs more."""
    for name, count, size_bytes, warm_workers in (
        ("photos", PHOTOS, PHOTO_BYTES, 0),
        ("thumbnails", THUMBNAILS, THUMBNAIL_BYTES, 4),
    ):
        url = upload(bench.store, generated(f"tar-{name}", make_tars(count, size_bytes)), f"formats/{name}")
        names = [f"formats/{name}/{shard}.tar" for shard in range(TAR_SHARDS)]
        ours = (tfio_epoch, f"{url}/*.tar", "jpg", count, {})
        cold, warm = (
            {"tfio": ours, f"webdataset, {workers} workers": (webdataset_epoch, names, count, workers)}
            for workers in (4, warm_workers)
        )
        work = f"WebDataset shards, {size_bytes // 1000} KB images"
        if name == "photos":
            compare_cold(bench, f"{work}, cold", cold, bar=3)
        compare_warm(bench, f"{work}, warm", warm, fill=cold.values(), bar=3)


def run_files(bench: Bench) -> None:
    url = upload(bench.store, generated("small-files", make_files), "formats/files")
    ours = (tfio_epoch, url, "data", FILES, {"batch_size": 64})
    compare_cold(
        bench, "2,000 files of 100 KB, cold", {"tfio": ours, "s3fs, 4 workers": (s3fs_epoch, url)}, bar=5
    )
    work = "2,000 files of 100 KB, warm"
    if bench.wants(work):
        with bench.new_cache() as env:
            call(*ours, env=env)

            def requests() -> float:
                before = store_counts()["requests"]
                call(*ours, env=env)
                return (store_counts()["requests"] - before) / FILES

            bench.compare(work, "samples/s", {"tfio": lambda: call(*ours, env=env)})
            bench.compare(
                f"{work}: requests", "per file", {"tfio": requests}, better="lower", bar=0.01, note="listings"
            )


def run_tables(bench: Bench) -> None:
    folder = generated("tables", make_tables)
    url = upload(bench.store, folder, "formats/tables")
    for work, suffix, builder, bar in (
        ("Parquet", "parquet", "parquet", 2),
        ("JSON Lines", "jsonl", "json", 2),
        ("JSON Lines, gzip", "jsonl.gz", "json", None),
        ("CSV", "csv", "csv", None),
    ):
        paths = sorted(map(str, folder.glob(f"*.{suffix}")))
        contenders = {"tfio": (tfio_epoch, f"{url}/*.{suffix}", "text", ROWS, {"batch_size": BATCH})}
        for output in ("arrow", "numpy") if suffix == "parquet" else ("arrow",):
            contenders[f"datasets, local, {output}"] = (datasets_epoch, builder, paths, output)
        compare_warm(bench, f"{work}, batches of {BATCH}, warm", contenders, bar=bar)


def run_tokens(bench: Bench) -> None:
    from tfio import Tokens

    path = generated("tokens", make_tokens) / "train.bin"
    url = upload(bench.store, path, "formats/train.bin")
    ours = (
        tfio_epoch,
        url,
        "tokens",
        TOKEN_ROWS,
        {"batch_size": BATCH, "format": Tokens("uint16", TOKEN_LENGTH)},
    )
    compare_cold(bench, "A token file, cold", {"tfio": ours})
    compare_warm(
        bench, "A token file, warm", {"tfio": ours, "numpy.memmap, local": (memmap_epoch, str(path))}
    )


def run(bench: Bench) -> None:
    bench.store.put("formats/small", b"small")
    for part in (run_tars, run_files, run_tables, run_tokens):
        part(bench)
