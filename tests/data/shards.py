"""Shards whose samples are numbered from 0, in each format."""

import gzip
import io
import json
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tfio

FEATURES = {"id": tfio.FixedLen([], "int64")}
FORMATS = ["tfrecord", "jsonl", "jsonl.gz", "csv", "parquet", "arrow", "tar", "npy"]


def write(folder, counts, kind="jsonl", padding=0):
    """Returns the folder. Padding makes each sample larger."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    first = 0
    for number, count in enumerate(counts):
        _write_one(folder / f"{number:05d}.{kind}", range(first, first + count), kind, "x" * padding)
        first += count
    return folder


def _write_one(path, numbers, kind, text):
    table = pa.table(
        {"id": pa.array(numbers, pa.int64()), "text": pa.array([text] * len(numbers), pa.string())}
    )
    if kind == "tfrecord":
        with tfio.RecordWriter(path) as writer:
            for number in numbers:
                writer.write({"id": number, "text": text.encode()})
    elif kind.startswith("jsonl"):
        lines = "".join(json.dumps({"id": number, "text": text}) + "\n" for number in numbers).encode()
        path.write_bytes(gzip.compress(lines) if kind.endswith("gz") else lines)
    elif kind == "csv":
        path.write_text("id,text\n" + "".join(f"{number},t{text}\n" for number in numbers))
    elif kind == "parquet":
        pq.write_table(
            table, path, row_group_size=max(1, len(numbers) // 5), compression="none", use_dictionary=False
        )
    elif kind == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=max(1, len(numbers) // 3))
    elif kind == "npy":
        np.save(path, np.array([(number, 0) for number in numbers], [("id", "i8"), ("other", "f4")]))
    else:
        with tarfile.open(path, "w") as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.id")
                member.size = len(content := str(number).encode() + b" " * len(text))
                archive.addfile(member, io.BytesIO(content))


def dataset(folder, **options):
    if any(Path(folder).glob("*.tfrecord")):
        options.setdefault("features", FEATURES)
    return tfio.Dataset(folder, **options)


def upload(store, folder, prefix="b/data"):
    for path in sorted(Path(folder).iterdir()):
        store.link(f"{prefix}/{path.name}", path)
    return f"s3://{prefix}"


def ids(element):
    """Of a sample or a batch, without its padding."""
    values = element["id"]
    values = values.tolist() if hasattr(values, "tolist") else values
    numbers = [int(value) for value in (values if isinstance(values, list) else [values])]
    mask = np.atleast_1d(element["__mask__"]) if "__mask__" in element else [True] * len(numbers)
    return [number for number, real in zip(numbers, mask, strict=True) if real]


def batches(source):
    return [ids(element) for element in source]


def flat(source):
    return [number for element in source for number in ids(element)]


def saved(source):
    """The state after a trip through JSON."""
    return json.loads(json.dumps(source.state_dict()))


def damage(path, record, part="payload"):
    """Flips a bit in a TFRecord file, and returns the record's offset."""
    data = bytearray(Path(path).read_bytes())
    offset = 0
    for _ in range(record):
        offset += 16 + struct.unpack_from("<Q", data, offset)[0]
    data[offset + (14 if part == "payload" else 9)] ^= 1
    Path(path).write_bytes(data)
    return offset
