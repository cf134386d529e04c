"""Example batches from local TFRecord files, against the best of several tf.data set-ups."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness import Bench, Result, call, generated, scratch, timed, wake_memory

Spec = dict[str, tuple[list[int] | None, str]]
"""Each feature's shape (None: any length) and type."""

SCALARS: Spec = {f"feature_{number}": ([], "float32" if number % 2 else "int64") for number in range(40)}
LONG_NAMES: Spec = {
    f"user/history/aggregates/{name}/mean_over_30_days": kind for name, kind in SCALARS.items()
}
SPARSE: Spec = {f"slot_{number}": (None, "int64") for number in range(200)}
TOKENS: Spec = {"ids": ([512], "int64"), "label": ([], "int64")}
IMAGES: Spec = {"image": ([], "bytes"), "label": ([], "int64")}


def scalars(spec: Spec, random: Any) -> dict[str, Any]:
    """Integers of one to three bytes, unpredictably."""
    return {
        name: int(2 ** random.uniform(0, 20)) if dtype == "int64" else random.random()
        for name, (_, dtype) in spec.items()
    }


def reordered(spec: Spec, random: Any) -> dict[str, Any]:
    items = list(scalars(spec, random).items())
    return dict(items[place] for place in random.permutation(len(items)))


def sparse(spec: Spec, random: Any) -> dict[str, Any]:
    names = random.choice(list(spec), 20, replace=False)
    return {name: random.integers(1 << 40, size=random.integers(1, 6)) for name in names}


def tokens(spec: Spec, random: Any) -> dict[str, Any]:
    return {"ids": random.integers(50_257, size=512), "label": int(random.integers(1000))}


def images(spec: Spec, random: Any) -> dict[str, Any]:
    return {"image": random.bytes(int(random.integers(60_000, 160_000))), "label": int(random.integers(1000))}


@dataclass(frozen=True)
class Case:
    name: str
    spec: Spec
    record: Callable[[Spec, Any], dict[str, Any]]
    shards: int
    per_shard: int
    batch_size: int = 256
    gzip: bool = False

    def folder(self) -> Path:
        return generated(f"tfrecord-{self.name}", self.write)

    def write(self, folder: Path) -> None:
        import numpy as np

        import tfio
        from tfio.data.formats.tfrecord.encoding import encode_example

        random = np.random.default_rng(0)
        distinct = min(
            self.shards * self.per_shard, 8192
        )  # Too many for a branch predictor or gzip to learn.
        records = itertools.cycle(encode_example(self.record(self.spec, random)) for _ in range(distinct))
        for shard in range(self.shards):
            with tfio.RecordWriter(
                folder / f"{shard:05}", compression="gzip" if self.gzip else None
            ) as writer:
                for record in itertools.islice(records, self.per_shard):
                    writer.write(record)


def our_dataset(case: Case) -> Iterable[Any]:
    import tfio

    features = {
        name: tfio.VarLen(dtype) if shape is None else tfio.FixedLen(shape, dtype)
        for name, (shape, dtype) in case.spec.items()
    }
    return tfio.Dataset(case.folder(), features=features, batch_size=case.batch_size)


def their_datasets(case: Case) -> dict[str, Callable[[], Any]]:
    """tf.data may give the records in any order, and its batches are not converted to NumPy."""
    import tensorflow as tf

    files = sorted(map(str, case.folder().iterdir()))
    auto = tf.data.AUTOTUNE
    types = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}
    features = {
        name: tf.io.RaggedFeature(types[dtype])
        if shape is None
        else tf.io.FixedLenFeature(shape, types[dtype])
        for name, (shape, dtype) in case.spec.items()
    }

    def records(files: Any, **options: Any) -> Any:
        return tf.data.TFRecordDataset(files, compression_type="GZIP" if case.gzip else "", **options)

    def parsed(records: Any, **options: Any) -> Any:
        batches = records.batch(case.batch_size)
        return batches.map(lambda batch: tf.io.parse_example(batch, features), **options)

    def interleaved(readers: int, **options: Any) -> Any:
        # Each input is a group of files, so that tiny shards too make full batches.
        groups = tf.reshape(files, [8, -1]) if len(files) % 8 == 0 else [files]
        return tf.data.Dataset.from_tensor_slices(groups).interleave(
            lambda group: parsed(records(group, **options)),
            cycle_length=readers,
            num_parallel_calls=readers,
            deterministic=False,
        )

    twice_the_cores = 2 * (os.cpu_count() or 1)
    setups = {
        "parallel parse": lambda: parsed(records(files), num_parallel_calls=auto, deterministic=False),
        "parse inside interleave": lambda: interleaved(auto),
        "the same, more readers": lambda: interleaved(twice_the_cores),
    }
    if not case.gzip:
        setups["the same, unbuffered"] = lambda: interleaved(twice_the_cores, buffer_size=0)
    return {name: lambda make=make: make().prefetch(auto) for name, make in setups.items()}


def rate(case: Case, dataset: Iterable[Any]) -> float:
    """Thousands of records a second, over whole passes, after a moment to warm up."""
    wake_memory(256 << 20)
    warm = time.perf_counter() + 0.2
    for _ in dataset:
        if time.perf_counter() > warm:
            break
    total = case.shards * case.per_shard
    passes, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < 0.4:
        assert sum(1 for _ in dataset) >= total / case.batch_size
        passes += 1
    return passes * total / seconds / 1e3


def ours(cases: list[Case]) -> list[float]:
    return [rate(case, our_dataset(case)) for case in cases]


def theirs(cases: list[Case]) -> list[float]:
    return [max(rate(case, make()) for make in their_datasets(case).values()) for case in cases]


def first_batch(who: str, case: Case) -> float:
    """The time of day at which it came, so that the exit is not counted."""
    next(iter(our_dataset(case) if who == "tfio" else their_datasets(case)["parallel parse"]()))
    return time.time()


def seconds_to_first_batch(who: str) -> float:
    began = time.time()
    return call(first_batch, who, FORTY_SCALARS) - began


def one_by_one(who: str, writing: bool) -> float:
    """Thousands of records a second, through the interfaces that take one record at a time."""
    import numpy as np

    random = np.random.default_rng(0)
    samples = [scalars(SCALARS, random) for _ in range(1000)] * 5
    shard = str(min(FORTY_SCALARS.folder().iterdir()))
    if who == "tfio":
        import tfio

        read, open_writer, encode = tfio.read_records, tfio.RecordWriter, lambda sample: sample
    else:
        import tensorflow as tf

        read, open_writer = tf.compat.v1.io.tf_record_iterator, tf.io.TFRecordWriter  # Faster than tf.data.

        def encode(sample: dict[str, Any]) -> bytes:
            example = tf.train.Example()
            features = example.features.feature
            for name, value in sample.items():
                (features[name].int64_list if type(value) is int else features[name].float_list).value.append(
                    value
                )
            return example.SerializeToString()

    def write(folder: Path) -> None:
        with open_writer(str(folder / "shard")) as writer:
            for sample in samples:
                writer.write(encode(sample))

    if writing:
        with scratch() as folder:
            return len(samples) / 1e3 / min(timed(lambda: write(folder)) for _ in range(2))
    return FORTY_SCALARS.per_shard / 1e3 / min(timed(lambda: sum(1 for _ in read(shard))) for _ in range(3))


FORTY_SCALARS = Case("scalars", SCALARS, scalars, 8, 32_768)
ROWS = {
    "40 scalars": (FORTY_SCALARS, 5),
    "512 tokens": (Case("tokens", TOKENS, tokens, 8, 24_576), 2),
    "110 KB images": (Case("images", IMAGES, images, 8, 512, batch_size=32), 1.5),
    "512 tokens, gzip": (Case("gzip", TOKENS, tokens, 8, 8192, gzip=True), None),
    "40 long names in varying order": (Case("long-names", LONG_NAMES, reordered, 8, 12_288), None),
    "20 of 200 sparse features": (Case("sparse-slots", SPARSE, sparse, 8, 2560), None),
    "10,000 shards of 10 records": (Case("tiny", SCALARS, scalars, 10_000, 10), None),
    "one shard of 512 MiB": (Case("huge", TOKENS, tokens, 1, 380_000), None),
}


def run(bench: Bench) -> None:
    rows = {work: row for title, row in ROWS.items() if bench.wants(work := f"TFRecord batches: {title}")}
    cases = [case for case, _ in rows.values()]
    for case in cases:
        for path in case.folder().iterdir():
            with path.open("rb") as file:  # Into the page cache, or the first contender would pay for that.
                while file.read(1 << 20):
                    pass
    # One process measures every row of a round, since importing TensorFlow takes as long as a row.
    rounds = [(call(ours, cases), call(theirs, cases)) for _ in range(bench.rounds if cases else 0)]
    for number, (work, (_, bar)) in enumerate(rows.items()):
        samples = {who: [r[side][number] for r in rounds] for side, who in enumerate(["tfio", "tf.data"])}
        bench.record(Result(work, "thousand records/s", samples, bar=bar))

    for work, writing in ("payloads by read_records", False), ("RecordWriter, 40 scalars", True):
        measures = {who: functools.partial(call, one_by_one, who, writing) for who in ("tfio", "TensorFlow")}
        bench.compare(f"TFRecord: {work}", "thousand records/s", measures)

    if bench.wants(work := "TFRecord: first batch in a new process, imports included"):
        call(first_batch, "tfio", FORTY_SCALARS)  # Kernels compile once per install.
        measures = {who: functools.partial(seconds_to_first_batch, who) for who in ("tfio", "tf.data")}
        bench.compare(work, "s", measures, better="lower", bar=1)
