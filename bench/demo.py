"""Reads TFRecord shards from an embedded S3 store: a cold epoch, then a warm one in a new process."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

from bench.harness import QUIET_CLOUD, call
from bench.store import Store

RECORDS_PER_SHARD = 2000
IMAGE_BYTES = 16_000


def epoch(pattern: str) -> tuple[int, int, float]:
    import tfio

    features = {"image": tfio.FixedLen([], "bytes"), "label": tfio.FixedLen([], "int64")}
    began = time.perf_counter()
    records = labels = 0
    for batch in tfio.Dataset(pattern, features=features, batch_size=256):
        records += len(batch["image"])
        labels += int(batch["label"].sum())
    return records, labels, time.perf_counter() - began


def timed_epoch() -> tuple[int, int, float]:
    """A tiny file goes first, so that imports and the one-time kernel compilation are not in the figure."""
    epoch("s3://demo/warm-up.tfrecord")
    return epoch("s3://demo/train-*.tfrecord")


def write_shard(store: Store, path: Path, records: int) -> None:
    import tfio

    with tfio.RecordWriter(path) as writer:
        for number in range(records):
            writer.write({"image": os.urandom(IMAGE_BYTES), "label": number % 10})
    store.link(f"demo/{path.name}", path)


def main() -> None:
    from bench import demo  # By this name, unlike __main__, a new process can find the functions.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=16)
    shards = parser.parse_args().shards
    with Store() as store, tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            QUIET_CLOUD, AWS_ENDPOINT_URL=store.endpoint, TFIO_CACHE_DIRECTORY=f"{folder}/cache"
        )
        print(
            f"Writing {shards} shards to a loopback S3 store (20 ms to first byte, 100 MB/s per connection)"
        )
        write_shard(store, Path(folder, "warm-up.tfrecord"), 1)
        for shard in range(shards):
            write_shard(store, Path(folder, f"train-{shard:02}.tfrecord"), RECORDS_PER_SHARD)
        for name in ("cold epoch", "warm epoch, new process"):
            before = store.counts["bytes_sent"]
            records, labels, seconds = call(demo.timed_epoch)
            downloaded = store.counts["bytes_sent"] - before
            print(
                f"{name:>23}: {records} records in {seconds:.2f} s, "
                f"{records * IMAGE_BYTES / seconds / 1e6:5.0f} MB/s, {downloaded / 1e6:.1f} MB downloaded"
            )
            if (records, labels) != (shards * RECORDS_PER_SHARD, shards * RECORDS_PER_SHARD * 4.5):
                raise SystemExit("the epoch did not return what was written")
        if downloaded:
            raise SystemExit("the warm epoch should download nothing; is the disk nearly full?")


if __name__ == "__main__":
    main()
