"""Epochs for training: against litdata and MosaicML Streaming, shuffled, beyond the cache, and resumed."""

from __future__ import annotations

import functools
import itertools
import os
import site
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from bench.harness import (
    WORK,
    Bench,
    Result,
    call,
    generated,
    scratch,
    store_counts,
    upload,
    wake_memory,
)
from bench.suites.tfrecord import FORTY_SCALARS, SCALARS

SHARD_BYTES = 32 << 20
LENGTH = 1024
WORKERS = (os.cpu_count() or 1, 0)  # None last: once used here, litdata's fastest client is lost to forks.

# Without their declared dependencies, which would replace torch; the rest comes from this environment.
PEERS = {
    "litdata": [
        "litdata==0.2.78",
        "lightning-utilities",
        "obstore",
        "tifffile",
        "filelock",
        "tqdm",
        "pillow",
    ],
    "MosaicML Streaming": [
        *["mosaicml-streaming==0.13.0", "Brotli", "catalogue", "cramjam", "python-snappy", "zstd"],
        *["filelock", "tqdm", "pillow"],
    ],
}


@dataclass(frozen=True)
class Case:
    name: str
    count: int
    batch_size: int

    def samples(self) -> Iterator[dict[str, Any]]:
        import numpy as np

        random = np.random.default_rng(0)
        for number in range(self.count):
            if self.name == "tokens":
                yield {"tokens": random.integers(50_257, size=LENGTH, dtype=np.uint16)}
            else:
                yield {"image": random.bytes(int(random.integers(60_000, 160_000))), "label": number % 1000}


IMAGES = Case("images", 4096, 64)
TOKENS = Case("tokens", 32_768, 256)
FIRST = Case("first", 4, 2)  # Read before timing, so that imports and connecting are left out.
CASES = {"110 KB images": IMAGES, f"{LENGTH:,} tokens": TOKENS}


def python_of(who: str) -> str | Path:
    if who not in PEERS:
        return sys.executable
    folder = WORK / "envs" / PEERS[who][0]
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", *PEERS[who]], check=True)
        shared = "".join(f"{path}\n" for path in site.getsitepackages())
        next(folder.glob("lib/*/site-packages")).joinpath("shared.pth").write_text(shared)
        ready.touch()
    return python


def prepare() -> None:
    """Makes the peers' environments, which takes the network."""
    for who in PEERS:
        python_of(who)


def import_mosaic() -> Any:
    """It imports vision and text helpers that reading does not use."""
    absent = [
        "torchvision",
        "torchvision.datasets",
        "torchvision.transforms",
        "torchvision.transforms.functional",
    ]
    absent += [
        "transformers",
        "transformers.feature_extraction_utils",
        "transformers.tokenization_utils_base",
    ]
    absent += [
        "transformers.models",
        "transformers.models.auto",
        "transformers.models.auto.tokenization_auto",
    ]
    sys.modules.update({name: MagicMock(VisionDataset=type("VisionDataset", (), {})) for name in absent})
    os.environ["S3_ENDPOINT_URL"] = os.environ.get("AWS_ENDPOINT_URL", "")
    import streaming

    return streaming


def write(who: str, case: Case, folder: Path) -> None:
    """The same samples, in each contender's own format and in shards of one size."""
    tokens = case.name == "tokens"
    if who == "litdata":
        import litdata
        from litdata.streaming.cache import Cache

        sizing = {"chunk_size": SHARD_BYTES // 2, "item_loader": litdata.TokensLoader()}
        cache = Cache(str(folder), **(sizing if tokens else {"chunk_bytes": SHARD_BYTES}))
        for number, sample in enumerate(case.samples()):
            cache[number] = sample["tokens"] if tokens else sample
        cache.done()
        cache.merge()
    elif who == "MosaicML Streaming":
        columns = {"tokens": f"ndarray:uint16:{LENGTH}"} if tokens else {"image": "bytes", "label": "int"}
        with import_mosaic().MDSWriter(out=str(folder), columns=columns, size_limit=SHARD_BYTES) as writer:
            for sample in case.samples():
                writer.write(sample)
    else:
        import tfio

        samples, per_shard = case.samples(), SHARD_BYTES // (2 * LENGTH if tokens else 110_000)
        for shard in range(-(-case.count // per_shard)):
            own = itertools.islice(samples, per_shard)
            if tokens:
                (folder / f"{shard:05}.bin").write_bytes(
                    b"".join(sample["tokens"].tobytes() for sample in own)
                )
                continue
            with tfio.RecordWriter(folder / f"{shard:05}.tfrecord") as writer:
                for sample in own:
                    writer.write(sample)


def folder_of(who: str, case: Case) -> Path:
    name = f"training-{who.split()[0].lower()}-{case.name}"
    return generated(name, lambda folder: call(write, who, case, folder, python=python_of(who)))


def our_dataset(case: Case, url: str, **options: Any) -> Any:
    import tfio

    if case.name == "tokens":
        return tfio.Dataset(url, format=tfio.Tokens("uint16", LENGTH), batch_size=case.batch_size, **options)
    features = {"image": tfio.FixedLen([], "bytes"), "label": tfio.FixedLen([], "int64")}
    return tfio.Dataset(url, features=features, batch_size=case.batch_size, **options)


def loader_of(who: str, case: Case, url: str, cache: Path, workers: int) -> Iterable[Any]:
    """Shuffled batches of tensors."""
    keep = {"num_workers": workers, "persistent_workers": workers > 0}
    if who == "tfio":
        config = {"cache": {"directory": str(cache)}}
        return our_dataset(case, url, shuffle=True, config=config).to_torch(**keep)
    if who == "litdata":
        import litdata

        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # The store has no TLS.
        item_loader = litdata.TokensLoader(block_size=LENGTH) if case.name == "tokens" else None
        dataset = litdata.StreamingDataset(
            url, cache_dir=str(cache), item_loader=item_loader, shuffle=True, max_pre_download=16
        )
        return litdata.StreamingDataLoader(dataset, batch_size=case.batch_size, **keep)
    streaming = import_mosaic()
    dataset = streaming.StreamingDataset(
        remote=url,
        local=str(cache),
        shuffle=True,
        batch_size=case.batch_size,
        predownload=None if workers else case.count,
    )
    return streaming.StreamingDataLoader(dataset, batch_size=case.batch_size, **keep)


def rate(case: Case, batches: Callable[[], Iterable[Any]]) -> float:
    """Thousands of samples a second."""
    began = time.perf_counter()
    columns = (next(iter(batch.values())) if isinstance(batch, dict) else batch for batch in batches())
    count = sum(map(len, columns))
    seconds = time.perf_counter() - began
    assert count == case.count, (count, case.count)
    return count / 1e3 / seconds


def two_epochs(who: str, case: Case, url: str, workers: int) -> tuple[float, float]:
    """A cold one, making the loader included, and a warm one."""
    with scratch() as cache:
        loader = functools.cache(lambda: loader_of(who, case, url, cache, workers))
        rates = []
        for _ in range(2):
            if case != FIRST:
                wake_memory()
            rates.append(rate(case, loader))
        return rates[0], rates[1]


def with_retries(who: str, case: Case, url: str, workers: int) -> tuple[float, float]:
    """Now and then, MosaicML Streaming finds a sample missing from a shard that it has just downloaded."""
    for _ in range(3 if who == "MosaicML Streaming" else 0):
        try:
            return two_epochs(who, case, url, workers)
        except IndexError as error:
            print(f"{who} failed, and runs again: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
    return two_epochs(who, case, url, workers)


def epochs(
    who: str, urls: dict[Case, str], workers: tuple[int, ...]
) -> dict[tuple[Case, int], tuple[float, float]]:
    import warnings

    warnings.simplefilter("ignore")
    first, found = urls.pop(FIRST), {}
    for count in workers:
        two_epochs(who, FIRST, first, count)
        found |= {(case, count): with_retries(who, case, url, count) for case, url in urls.items()}
    return found


def against_peers(bench: Bench) -> None:
    works = {
        (case, warm): f"Shuffled training samples, {name}, {'warm' if warm else 'cold'}"
        for name, case in CASES.items()
        for warm in (False, True)
    }
    cases = list({case: None for (case, _), work in works.items() if bench.wants(work)})
    if not cases:
        return
    found: dict[str, list[dict[tuple[Case, int], tuple[float, float]]]] = {
        who: [] for who in ("tfio", *PEERS)
    }
    for _, who in itertools.product(range(bench.rounds), found):
        folders = {case: folder_of(who, case) for case in (FIRST, *cases)}
        urls = {case: upload(bench.store, folder, f"bench/{folder.name}") for case, folder in folders.items()}
        found[who].append(call(epochs, who, urls, WORKERS if who in PEERS else (0,), python=python_of(who)))
    for (case, warm), work in works.items():
        if case in cases:
            best = {
                who: [max(rates[warm] for key, rates in run.items() if key[0] == case) for run in runs]
                for who, runs in found.items()
            }
            note = f"Peers: the better of {WORKERS[0]} DataLoader workers and none."
            bench.record(Result(work, "k samples/s", best, bar=2, note=note))


def warm_rate(case: Case, url: str, shuffle: bool, workers: int | None = None) -> float:
    dataset = our_dataset(case, url, shuffle=shuffle)
    if workers is not None:
        dataset = dataset.to_torch(workers, persistent_workers=workers > 0)
    rate(case, lambda: dataset)
    wake_memory()
    return rate(case, lambda: dataset)


def warm_scalars(url: str, count: int, shuffle: bool) -> float:
    import tfio

    features = {name: tfio.FixedLen(shape, dtype) for name, (shape, dtype) in SCALARS.items()}
    dataset = tfio.Dataset(url, features=features, batch_size=256, shuffle=shuffle)
    case = Case("scalars", count, 256)
    rate(case, lambda: dataset)
    wake_memory()
    return rate(case, lambda: dataset)


def shuffled_against_ordered(bench: Bench) -> None:
    def url_of(case: Case) -> str:
        return upload(bench.store, folder_of("tfio", case), f"bench/warm-{case.name}")

    def scalars(shuffle: bool) -> float:
        case = FORTY_SCALARS
        url = upload(bench.store, case.folder(), "bench/warm-scalars")
        return bench.cold(warm_scalars, url, case.shards * case.per_shard, shuffle)

    def measure(case: Case, *how: Any) -> float:
        return bench.cold(warm_rate, case, url_of(case), *how)

    measures = {name: functools.partial(measure, case) for name, case in CASES.items()} | {
        "40 scalars": scalars
    }
    for name, rate_of in measures.items():
        orders = {"shuffled": functools.partial(rate_of, True), "ordered": functools.partial(rate_of, False)}
        bench.compare(f"Shuffled against ordered, {name}, warm", "k samples/s", orders, bar=0.5)
    loaders = {f"{n} workers": functools.partial(measure, TOKENS, True, n) for n in (0, 2)}
    bench.compare(f"Through a DataLoader, {LENGTH:,} tokens, warm", "k samples/s", loaders)


def hits_after_first_epoch(url: str, size_bytes: int, shuffle: bool) -> float:
    """By the bytes that the store did not have to send."""
    dataset = our_dataset(IMAGES, url, shuffle=shuffle, config={"cache": {"disk_size": size_bytes // 2}})
    rate(IMAGES, lambda: dataset)
    before = store_counts()["bytes_sent"]
    for _ in range(3):
        rate(IMAGES, lambda: dataset)
    return 100 * (1 - (store_counts()["bytes_sent"] - before) / (3 * size_bytes))


def write_hundred_shards(folder: Path) -> None:
    import tfio

    for shard in range(100):
        with tfio.RecordWriter(folder / f"{shard:05}.tfrecord") as writer:
            for _ in range(RESUMED.count // 100):
                writer.write({"image": os.urandom(50_000), "label": shard})


RESUMED = Case("resumed", 8000, 40)


def state_at_nine_tenths(url: str, shuffle: bool) -> Any:
    dataset = our_dataset(RESUMED, url, shuffle=shuffle)
    for _ in itertools.islice(dataset, RESUMED.count // RESUMED.batch_size * 9 // 10):
        pass
    return dataset.state_dict()


def bytes_per_unfinished_byte(url: str, shuffle: bool, state: Any) -> float:
    before = store_counts()["bytes_sent"]
    dataset = our_dataset(RESUMED, url, shuffle=shuffle)
    dataset.load_state_dict(state)
    unfinished = {shard for batch in dataset for shard in batch["label"].tolist()}
    return (store_counts()["bytes_sent"] - before) / sum(dataset.shards[shard].size for shard in unfinished)


def run(bench: Bench) -> None:
    against_peers(bench)
    shuffled_against_ordered(bench)

    def hits(shuffle: bool) -> float:
        folder = folder_of("tfio", IMAGES)
        size_bytes = sum(path.stat().st_size for path in folder.iterdir())
        return bench.cold(
            hits_after_first_epoch, upload(bench.store, folder, "bench/twice"), size_bytes, shuffle
        )

    def resume(shuffle: bool) -> float:
        url = upload(bench.store, generated("training-resumed", write_hundred_shards), "bench/resumed")
        return bench.cold(
            bytes_per_unfinished_byte, url, shuffle, bench.cold(state_at_nine_tenths, url, shuffle)
        )

    for shuffle, order in ((False, "ordered"), (True, "shuffled")):
        work = f"Data twice the cache's size, epochs 2 to 4, {order}"
        bench.compare(work, "% hits", {"tfio": functools.partial(hits, shuffle)}, bar=42)
        work, unit = f"Resume at 90% of 100 shards, {order}", "bytes downloaded per byte of unfinished shards"
        bench.compare(work, unit, {"tfio": functools.partial(resume, shuffle)}, better="lower", bar=1)
