"""What every format owes the pipeline."""

import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfio
from tests.formats.helpers import COMPRESSORS, fitted, rows_of, source_of, tar_of, write
from tfio.data.formats.base import Skipped
from tfio.data.indexes import Indexes
from tfio.fs.storage import Storage

COUNT = 300
TABLE = pa.table({"id": range(COUNT), "text": [f'é,"\n{"x" * (n % 17)}' for n in range(COUNT)]})
GRID = np.arange(COUNT * 4, dtype=np.uint16).reshape(COUNT, 4)


def written(write_to):
    out = io.BytesIO()
    write_to(out)
    return out.getvalue()


def ipc(new, table=TABLE, **options):
    def write_to(out):
        with new(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table.slice(0, 0))
            writer.write_table(table, 37)

    return written(write_to)


CODED = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
SAMPLES = [{"__key__": f"{n}", "a": b"a" * n, "b": b"%d" % n} for n in range(COUNT)]
FRAMED = {
    "a.tar": (tar_of((f"{s['__key__']}.{e}", s[e]) for s in SAMPLES for e in "ab"), SAMPLES),
    "a.txt": (
        "".join(f"é{n}\r\n\n" for n in range(COUNT)).encode(),
        [{"text": f"é{n}"} for n in range(COUNT)],
    ),
    "a.jsonl": ("\n".join(map(json.dumps, TABLE.to_pylist())).encode(), TABLE.to_pylist()),
    "a.csv": (TABLE.to_pandas().to_csv(index=False).encode(), TABLE.to_pylist()),
    "a.tsv": (TABLE.to_pandas().to_csv(index=False, sep="\t").encode(), TABLE.to_pylist()),
}
FILES = {
    **FRAMED,
    **{
        name + suffix: (COMPRESSORS[suffix](data), rows)
        for name, (data, rows) in FRAMED.items()
        for suffix in (".gz", ".zst", *((".bz2", ".xz") if name == "a.tar" else ()))
    },
    "a.parquet": (written(lambda out: pq.write_table(TABLE, out, row_group_size=70)), TABLE.to_pylist()),
    "file.arrow": (ipc(pa.ipc.new_file), TABLE.to_pylist()),
    "coded-file.feather": (ipc(pa.ipc.new_file, CODED, compression="lz4"), TABLE.to_pylist()),
    "stream.arrow": (ipc(pa.ipc.new_stream), TABLE.to_pylist()),
    "coded-stream.arrow": (ipc(pa.ipc.new_stream, CODED), TABLE.to_pylist()),
    "a.npy": (written(lambda out: np.save(out, GRID)), [{"data": row} for row in GRID.tolist()]),
    "fortran.npy": (
        written(lambda out: np.save(out, np.asfortranarray(GRID))),
        [{"data": r} for r in GRID.tolist()],
    ),
    "a.bin": (GRID.tobytes(), [{"tokens": row} for row in GRID.tolist()]),
}
UNSEEKABLE = (".gz", ".zst", ".bz2", ".xz", "coded-stream.arrow")


def options_for(name):
    return {"format": tfio.Tokens("uint16", 4)} if name.endswith(".bin") else {}


@pytest.mark.parametrize("name", FILES)
def test_any_range_gives_exactly_its_samples_with_or_without_an_index(name, tmp_path, task_bytes):
    data, expected = FILES[name]
    task_bytes(20_000 if ".tar" in name else 600)
    path = write(tmp_path / name, data)
    format, storage = fitted(path, **options_for(name)), Storage()
    index = Indexes(storage, format).get(storage.stat(path))
    assert index.count == COUNT
    assert format.seekable(index) == (not name.endswith(UNSEEKABLE))
    draw = random.Random(name)
    ranges = [(0, None), (0, 0), (0, COUNT), (COUNT - 1, None), (COUNT, None), (70, 140), (5, COUNT + 9)]
    with storage.source(path) as source:
        for start, stop in ranges + [sorted(draw.sample(range(COUNT), 2)) for _ in range(4)]:
            for known in (index, None):
                format.warm(source, start=start, index=known)
                assert rows_of(format, source, start=start, stop=stop, index=known) == expected[start:stop]


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(("txt", "csv", "tsv"))])
def test_a_cut_file_is_an_error_or_a_reported_skip(name, tmp_path):
    data, expected = FILES[name]
    format = fitted(write(tmp_path / name, data), **options_for(name))
    cut = source_of(data[: len(data) // 2 | 1], f"memory://{name}")
    with pytest.raises(tfio.DataLossError, match=f"memory://{name}"):
        rows_of(format, cut)
    *rows, skipped = rows_of(format, cut, skip_errors=True)
    assert isinstance(skipped, Skipped)
    assert rows == expected[: len(rows)]


@pytest.mark.parametrize("name", FILES)
def test_a_failed_fetch_is_never_taken_for_damage(name, tmp_path, task_bytes):
    task_bytes(20_000 if ".tar" in name else 600)
    data, _ = FILES[name]
    format = fitted(write(tmp_path / name, data), **options_for(name))

    def failing_at(failure):
        source = source_of(data, f"memory://{name}")
        source.calls, readinto = 0, source.readinto

        def counted(offset, buffer):
            source.calls += 1
            if source.calls == failure:
                raise tfio.FileChangedError("replaced")
            return readinto(offset, buffer)

        source.readinto = counted
        return source

    rows_of(format, sound := failing_at(None))
    for failure in {1, 2, sound.calls // 2 + 1, sound.calls} - {sound.calls + 1}:
        with pytest.raises(tfio.FileChangedError):
            rows_of(format, failing_at(failure), skip_errors=True)
