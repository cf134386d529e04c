import pickle
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import tfio
from tests.formats.helpers import write
from tfio.data import indexes
from tfio.data.formats.lines import Lines
from tfio.data.indexes import Indexes
from tfio.data.survey import Survey
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage

URL = "s3://b/d/a.txt"


class Counting(Lines):
    scans = 0

    def scan_index(self, source):
        self.scans += 1
        return super().scan_index(source)


def known(url=URL, format=None, location=None):
    """As a new process on a new host finds it."""
    storage = Storage()
    storage.cache.flush()
    return Indexes(storage, format or Lines(), location).known(storage.stat(url))


def index_files(store):
    return sorted(f"{bucket}/{key}" for bucket, key in store.objects if key.endswith(".tfidx"))


def test_one_scan_serves_every_later_reader_on_the_host(store):
    store.put("b/d/a.txt", b"a\nb\n")
    entry, format = Storage().stat(URL), Counting()
    first = Indexes(Storage(), format)
    assert first.known(entry) is None
    assert first.get(entry).count == 2
    store.counts.clear()
    assert Indexes(Storage(), format).get(entry).offsets.tolist() == [0]
    assert pickle.loads(pickle.dumps(first)).known(entry).count == 2
    assert (format.scans, store.counts["requests"]) == (1, 0)


@pytest.mark.parametrize("location", [None, "s3://b/elsewhere"])
def test_a_replaced_shard_gives_its_new_records_and_length_and_never_the_old_index(store, location):
    store.put("b/d/a.txt", b"aaa\nbbb\n")
    Survey(URL).write_indexes(index=location)
    dataset = tfio.Dataset(URL, index=location)
    assert (dataset.count(), dataset.indexed()[1], known(location=location).count) == (2, {"text": "bbb"}, 2)
    store.put("b/d/a.txt", b"a\nb\nc\nd\n")  # Of the same size.
    assert (dataset.count(), dataset.indexed()[1]) == (4, {"text": "b"})
    assert [sample["text"] for sample in dataset] == list("abcd")
    assert known(location=location) is None


def test_index_files_spare_a_new_host_the_scan_and_stay_out_of_the_dataset(store):
    for number in range(5):
        store.put(f"b/d/{number}.txt", b"x" * 9999 + b"\nb\n")
    Survey("s3://b/d").write_indexes()
    assert [name.rpartition("/")[0] for name in index_files(store)] == ["b/d/.tfio-index"] * 5
    tfio.get_cache().flush()
    dataset = tfio.Dataset("s3://b/d", format="text")
    store.counts.clear()
    assert dataset.count() == 10
    assert store.counts["bytes_sent"] < 9999
    assert len(dataset.shards) == len(tfio.Dataset("s3://b/d/**").shards) == 5


def test_finding_that_there_are_no_index_files_takes_no_request_for_each_shard(store):
    for number in range(20):
        store.put(f"b/d/{number}.txt", b"a")
    entries, found = Storage().listing("s3://b/d"), Indexes(Storage(), Lines())
    store.counts.clear()
    assert [found.known(entry) for entry in entries] == [None] * 20
    assert store.counts["requests"] <= 3


def test_shards_of_one_name_share_a_folder_of_indexes(store):
    urls = [store.put("b/x/a.txt", b"a\nb"), store.put("b/y/a.txt", b"abc")]
    Survey(urls).write_indexes(index="s3://b/i")
    assert [known(url, location="s3://b/i").count for url in urls] == [2, 1]


def test_an_index_is_not_used_for_options_that_number_samples_differently(store):
    store.put("b/d/a.txt", b"a\n\nb\n")
    Survey(URL).write_indexes()
    assert Indexes(Storage(), Lines(keep_blank=True)).get(Storage().stat(URL)).count == 3


def test_a_damaged_index_file_is_ignored_and_then_replaced(store):
    store.put("b/d/a.txt", b"a\nb\n")
    Survey(URL).write_indexes()
    (name,) = index_files(store)
    store.put(name, store.get(name).replace(b'"count": 2', b'"count": 3'))
    assert known() is None
    assert [Survey(URL).write_indexes()[0].outcome for _ in range(2)] == ["written", "up to date"]


def test_a_files_own_metadata_needs_no_index_file(tmp_path):
    pq.write_table(pa.table({"x": [1, 2, 3]}), tmp_path / "a.parquet")
    (result,) = Survey(tmp_path).write_indexes()
    assert (result.samples, result.outcome) == (3, "not needed")
    assert not (tmp_path / ".tfio-index").exists()


def test_a_file_that_is_still_being_written_gets_no_index(tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt", "a\n")
    monkeypatch.setattr(indexes, "sleep", lambda _: path.write_text("b\n"))
    with pytest.raises(ValueError, match="is still being written"):
        Survey(path).write_indexes()


SUBJECT = {"format": "text", "name": "a.txt", "signature": "s", "size": 9}
VERSION_1 = (
    b"TFIOINDX\x01\0\0\0\x70\0\0\0"
    b'{"count": 5, "offsets": 2, "rows": 2, '
    b'"shard": {"format": "text", "name": "a.txt", "signature": "s", "size": 9}}'
    b"\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0"
    b"\x0f\x13\x49\xad\xb4\x73\x55\x85"
)


def test_version_1_is_pinned():
    index = indexes.decode(VERSION_1, SUBJECT, "label")
    assert (index.count, index.rows.tolist(), index.offsets.tolist()) == (5, [0, 3], [0, 6])
    assert indexes.encode(index, SUBJECT) == VERSION_1
    assert indexes.decode(VERSION_1, SUBJECT | {"signature": "t"}, "label") is None
    url = Indexes(Storage(), Lines()).url_for(Entry("s3://b/d/a.txt", 9, "s"))
    assert url == "s3://b/d/.tfio-index/a.txt.c75260e3a9b66613.tfidx"


def test_a_newer_version_is_refused():
    body = VERSION_1[:8] + struct.pack("<I", 2) + VERSION_1[12:-8]
    with pytest.raises(ValueError, match=r"label: .*version 2.*upgrade tfio"):
        indexes.decode(body + xxhash.xxh3_64_digest(body), SUBJECT, "label")
