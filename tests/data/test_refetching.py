"""Bytes that were damaged on the way are fetched again, in every format and by every reader."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfio
from tests.data import shards
from tests.data.shards import flat
from tests.formats.helpers import tar_of
from tests.formats.test_contract import written
from tests.tfrecord.files import example, flipped, framed, ints
from tfio.data import cursor
from tfio.data.formats.framed import Framed
from tfio.data.formats.tar import Tar
from tfio.fs.storage import Storage

IDS = list(range(600))
TABLE = pa.table({"id": IDS})
LINES = "".join(json.dumps({"id": number}) + "\n" for number in IDS).encode()


def arrow_file(out):
    with pa.ipc.new_file(out, TABLE.schema) as writer:
        writer.write_table(TABLE, 100)


PARQUET = written(lambda out: pq.write_table(TABLE, out, 100, compression=None, write_page_checksum=True))
RECORDS = framed(*(example(id=ints(number)) for number in IDS))
TAR = tar_of((f"{number}.id", b"%d" % number) for number in IDS)
NPY = written(lambda out: np.save(out, np.array(IDS, [("id", "i8")])))
DAMAGE = {
    "the first bytes of records without a suffix": ("a", RECORDS, 1),
    "the first bytes of compressed records": ("a", gzip.compress(RECORDS), 0),
    "the magic of Parquet without a suffix": ("a", PARQUET, 1),
    "a record": ("a.tfrecord", RECORDS, 9000),
    "a Parquet footer": ("a.parquet", PARQUET, len(PARQUET) - 1),
    "a Parquet page": (
        "a.parquet",
        PARQUET,
        pq.read_metadata(io.BytesIO(PARQUET)).row_group(3).column(0).dictionary_page_offset + 99,
    ),
    "an Arrow file's end": ("a.arrow", written(arrow_file), len(written(arrow_file)) - 1),
    "a tar header": ("a.tar", TAR, 400 * 1024 + 1),
    "a gzip header": ("a.tar.gz", gzip.compress(TAR), 3),
    "a line": ("a.jsonl", LINES, LINES.index(b'{"id": 400}')),
    "a CSV header": ("a.csv", b"id\n" + b"".join(b"%d\n" % number for number in IDS), 0),
    "a .npy header": ("a.npy", NPY, 2),
}


@pytest.fixture
def small_pieces(monkeypatch):
    """Files are read as large ones are: in several tasks, on other threads."""
    monkeypatch.setattr(cursor, "_SMALL_BYTES", 0)
    monkeypatch.setattr(Framed, "step_bytes", 2000)
    monkeypatch.setattr(Tar, "step_bytes", 100_000)


def damaged_once(store, name, data, position):
    """A URL whose cached copy came with one wrong byte, though the store has the right one."""
    url = store.put(f"b/{name}", data[:position] + bytes([data[position] ^ 0xFF]) + data[position + 1 :])
    Storage().read_bytes(url)
    ((path, _),) = store.objects["b", name].parts
    with open(path, "wb") as file:
        file.write(data)
    store.counts.clear()
    return url


def numbers(samples):
    return [int(np.ravel(sample["id"])[0]) for sample in samples]


@pytest.mark.parametrize("how", ["small", "large", "skipping", "counted", "verified"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_on_the_way_is_fetched_again_once(store, request, cli, damage, how):
    if how != "small":
        request.getfixturevalue("small_pieces")
    _, data, _ = DAMAGE[damage]
    url = damaged_once(store, *DAMAGE[damage])
    for _ in range(2):
        dataset = tfio.Dataset(url, on_error="skip" if how == "skipping" else "raise")
        if how == "verified":
            assert cli("data", "verify", url).out == "0 of 1 files damaged; 600 sound samples\n"
        elif how == "counted":
            assert dataset.count() == 600
        assert numbers(dataset) == IDS
        assert not dataset.skipped.errors
    assert len(data) <= store.counts["bytes_sent"] <= len(data) + (64 << 10)


@pytest.mark.parametrize("damage", ["a record", "a Parquet page", "a tar header", "a line"])
def test_a_shuffle_and_random_access_are_as_without_the_damage(store, small_pieces, damage):
    name, data, position = DAMAGE[damage]
    urls = [store.put(f"b/0{name}", data), damaged_once(store, name, data, position)]
    options = {"shuffle": True, "shuffle_buffer": 5000}
    assert numbers(tfio.Dataset(urls, **options)) == numbers(tfio.Dataset(urls, **options))
    samples = tfio.Dataset(damaged_once(store, name, data, position)).indexed()
    assert numbers(samples[place] for place in range(290, 410, 5)) == IDS[290:410:5]


def test_head_fetches_damaged_records_again(store, cli):
    url = damaged_once(store, "a.tfrecord", RECORDS, 15)
    assert json.loads(cli("data", "head", url, "-n", 2, "--json").out) == [{"id": [0]}, {"id": [1]}]


@pytest.mark.parametrize("trouble", ["cut", "flip"])
@pytest.mark.parametrize("kind", ["tfrecord", "jsonl"])
def test_a_short_or_damaged_block_in_mid_file_is_neither_kept_nor_taken_for_the_end(
    store, tmp_path, kind, trouble
):
    url = shards.upload(store, shards.write(tmp_path, [3000], kind, padding=1000))
    troubles = [trouble]
    store.fault = lambda request: (
        troubles.pop() if troubles and request.headers.get("range", "").startswith("bytes=1048576-") else None
    )
    for _ in range(3):  # The second fetches the blocks that were dropped along with the bad one.
        store.counts.clear()
        assert flat(tfio.Dataset(url)) == list(range(3000))
    assert not troubles and not store.counts["GET"]


def test_samples_from_a_damaged_compressed_stream_are_not_passed_off_as_sound(store, small_pieces):
    data = gzip.compress(b"".join(b"line %d\n" % number for number in range(2000)), 0)
    url = store.put("b/a.txt.gz", flipped(data, data.index(b"line 7")))
    Storage().read_bytes(url)
    with open(store.objects["b", "a.txt.gz"].parts[0][0], "wb") as file:
        file.write(data)
    with pytest.raises(tfio.DataLossError, match="gzip stream is damaged"):
        list(tfio.Dataset(url))
    assert [sample["text"] for sample in tfio.Dataset(url)] == [f"line {number}" for number in range(2000)]


def test_a_file_with_bad_lines_is_not_downloaded_in_every_epoch(store, small_pieces):
    url = store.put("b/a.jsonl", LINES.replace(b'"id": 40', b"nonsense"))
    for _ in range(3):
        store.counts.clear()
        dataset = tfio.Dataset(url, on_error="skip")
        assert len(list(dataset)) == 589
        assert dataset.skipped.samples == 11
    assert not store.counts["GET"]


def test_neither_a_wrong_option_nor_damage_found_without_the_store_costs_the_cached_copy(store):
    tokens, lines = store.put("b/a.bin", bytes(1 << 20)), store.put("b/a.jsonl", LINES + b"nonsense")
    for url in tokens, lines:
        Storage().read_bytes(url)
    with pytest.raises(ValueError, match="pass format="):
        list(tfio.Dataset(tokens))
    store.fault = lambda request: 403 if request.method == "GET" else None
    assert Storage().read_bytes(tokens) == bytes(1 << 20)
    assert numbers(tfio.Dataset(lines, on_error="skip")) == IDS
