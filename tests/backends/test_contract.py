"""What every back end must do."""

import errno
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import tfio
from tests.backends.helpers import BLOCK, forget_memory, payload
from tfio.fs.backends.upload import Upload

ALL = ["local", "memory", "s3", "gcs", "azure", "nginx", "hub", "sftp", "generic"]
DATA = payload(3 * BLOCK + 17)
OTHER = payload(len(DATA), seed=1)
NAMES = ["a b.txt", "ü/名前", "x[1].bin", "st*r", "q?x=1", "h#1", "p%41", "100%", "a+b&c=d", "d:e@f"]


def on(*, but=()):
    return pytest.mark.parametrize("place", [kind for kind in ALL if kind not in but], indirect=True)


everywhere = on()
cached = on(but=["local", "memory"])
writable = on(but=["nginx"])


def listed(place, entries):
    return [entry.url.removeprefix(place.url + "/") + "/" * entry.is_dir for entry in entries]


@everywhere
def test_reads_at_every_edge(place):
    storage = place.storage
    for size in (0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK):
        place.put(f"f{size}", DATA[:size])
        with storage.source(place.at(f"f{size}")) as source:
            assert source.size == size
            for offset in (size + 1, size, max(0, size - 1), size // 2, 0):
                assert source.read(offset, BLOCK + 5) == DATA[:size][offset : offset + BLOCK + 5]


@everywhere
def test_the_public_entry_points_read(place):
    place.put("f", DATA)
    with tfio.open(place.at("f"), storage_options=place.options) as file:
        file.seek(-9, os.SEEK_END)
        assert file.read() == DATA[-9:]
    with tfio.gfile.GFile(place.at("f"), "rb", storage_options=place.options) as file:
        assert file.read() == DATA
    protocol = place.url.rpartition("://")[0] or "file"
    with fsspec.open("tfio::" + place.at("f"), **{protocol: place.options}) as file:
        assert file.read() == DATA


@everywhere
def test_a_dataset_is_read_from_a_pattern_or_a_folder(place):
    for shard in range(3):
        place.put(f"d/part {shard}.txt", f"{shard}a\n{shard}b\n".encode())
    for url in (place.at("d/part *.txt"), place.at("d")):
        lines = [next(iter(row.values())) for row in tfio.Dataset(url, storage_options=place.options)]
        assert lines == ["0a", "0b", "1a", "1b", "2a", "2b"]


@everywhere
def test_missing_files_and_folders_raise_built_in_errors(place):
    storage = place.storage
    place.put("d/f", b"x")
    for ask in (storage.stat, storage.read_bytes, storage.listing):
        with pytest.raises(FileNotFoundError, match="nothing") as caught:
            ask(place.at("nothing"))
        assert type(pickle.loads(pickle.dumps(caught.value))) is FileNotFoundError
    with pytest.raises(IsADirectoryError):
        storage.read_bytes(place.at("d"))
    with pytest.raises(NotADirectoryError):
        storage.listing(place.at("d/f"))
    assert [storage.exists(place.at(name)) for name in ("d", "d/f", "d/g", "e")] == [True, True, False, False]


@everywhere
def test_listings_are_fresh_and_agree_with_stats(place):
    storage = place.storage
    for name in ("d/a1", "d/a2", "d/b", "d/s/a3", "d/s/t/a4", "d2/a5", "d.txt"):
        place.put(name, DATA if name == "d/b" else name.encode())
    assert listed(place, storage.listing(place.at("d"))) == ["d/a1", "d/a2", "d/b", "d/s/"]
    place.put("d/c", b"new")
    place.put("d/a1", b"changed")
    files = storage.listing(place.at("d"), recursive=True)
    assert listed(place, files) == ["d/a1", "d/a2", "d/b", "d/c", "d/s/a3", "d/s/t/a4"]
    for entry, name in zip(files, listed(place, files), strict=True):
        assert (entry.signature, entry.size) == (storage.stat(entry.url).signature, len(place.get(name)))
        assert storage.read_bytes(entry) == place.get(name)
    assert listed(place, storage.glob(place.at("d/a*"))) == ["d/a1", "d/a2"]
    assert listed(place, storage.glob(place.at("*/a[25]"))) == ["d/a2", "d2/a5"]
    assert listed(place, storage.glob(place.at("d/**/a[34]"))) == ["d/s/a3", "d/s/t/a4"]
    assert storage.glob(place.at("nothing/*")) == []


@everywhere
def test_names_are_only_names(place):
    storage = place.storage
    for name in [*NAMES, "x1.bin", "star", "q", "h", "pA"]:
        place.put(name, name.encode())
    found = {
        storage.read_bytes(entry).decode(): entry for entry in storage.listing(place.url, recursive=True)
    }
    assert set(found) == {*NAMES, "x1.bin", "star", "q", "h", "pA"}
    for name in NAMES:
        assert storage.read_bytes(found[name].url) == name.encode()
        if not (place.url.startswith("http") and name in ("q?x=1", "h#1", "p%41")):
            assert found[name].url == place.at(name)


@cached
def test_a_second_read_downloads_nothing_until_the_file_changes(place):
    storage = place.storage
    place.put("f", DATA)
    assert storage.read_bytes(place.at("f")) == DATA
    assert storage.cache.stats().bytes_fetched == len(DATA)
    forget_memory(storage)
    assert storage.read_bytes(place.at("f")) == DATA
    assert storage.cache.stats().bytes_fetched == 0
    place.put("f", OTHER)
    assert storage.read_bytes(place.at("f")) == OTHER


@everywhere
def test_an_open_file_gives_one_version(place):
    storage = place.storage
    place.put("f", DATA)
    with storage.source(place.at("f")) as source:
        assert source.read(0, 10) == DATA[:10]
        place.put("f", OTHER)
        try:
            assert source.read(0, len(DATA)) == DATA
        except tfio.FileChangedError as error:
            assert source.label in str(error)
    assert storage.read_bytes(place.at("f")) == OTHER


@cached
def test_a_file_that_changes_before_the_first_read_is_read_whole(place):
    place.put("f", DATA)
    with place.storage.reader(place.at("f")) as file:
        place.put("f", OTHER + b"longer")
        assert file.read() in (DATA, OTHER + b"longer")


@cached
def test_another_version_is_never_kept_under_a_signature(place):
    storage = place.storage
    place.put("f", DATA)
    entry = storage.stat(place.at("f"))
    place.put("f", OTHER)
    for _ in range(2):
        try:
            assert storage.read_bytes(entry) == DATA
        except tfio.FileChangedError:
            forget_memory(storage)


@cached
def test_threads_read_in_parallel(place):
    data = payload(24 * BLOCK)
    place.put("f", data)
    with place.storage.source(place.at("f")) as source, ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(lambda index: source.read(index * BLOCK, BLOCK), range(24))) == data


FORKING = """
import os, pickle, sys
storage, urls, data, block = pickle.load(sys.stdin.buffer)
for url in urls:
    storage.exists(url)
source = storage.source(urls[0])
assert source.read(0, 9) == data[:9]
source.prefetch(block, block)
children = []
for url in urls[1:3]:
    if not (pid := os.fork()):
        assert source.read(0, 3 * block) == data[: 3 * block]
        assert storage.read_bytes(url) == data
        sys.exit()  # With all the finalizers of a normal exit.
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
assert source.read(0, len(data)) == storage.read_bytes(urls[3]) == data
assert storage.cache.stats().retries == 0
source.close()
"""


@everywhere
def test_forked_children_read_and_leave_the_parent_unharmed(place):
    urls = [place.at(name) for name in "abcd"]
    for name in "abcd":
        place.put(name, DATA)
    script = FORKING
    if place.url.startswith("memory"):
        script = script.replace("storage.exists(url)", "storage.write_bytes(url, data)")
    job = pickle.dumps((place.storage, urls, DATA, BLOCK))
    done = subprocess.run([sys.executable, "-c", script], input=job, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.decode()) == (0, "")


@writable
def test_written_files_arrive_and_are_read_back(place):
    storage = place.storage
    for name in NAMES:
        storage.write_bytes(place.at(f"new/{name}"), name.encode())
        assert place.get(f"new/{name}") == name.encode()
    for data in (DATA, OTHER, b""):
        with tfio.open(place.at("f"), "wb", storage_options=place.options) as file:
            file.write(data)
        assert storage.read_bytes(place.at("f")) == data == place.get("f")


@pytest.fixture
def small_parts(place, monkeypatch):
    """The size of a part, made as small as the store allows."""
    upload = place.storage.resolve(place.url)[0].upload(place.at("f"), exclusive=False)
    upload.abort()
    size = 5 << 20 if place.url.startswith("s3") else 256 << 10
    for kind in (Upload, type(upload)):
        monkeypatch.setattr(kind, "part_bytes", size)
    return size


@writable
def test_a_file_of_several_parts_appears_only_when_it_is_closed(place, small_parts):
    for size in (2 * small_parts, 2 * small_parts + 5):
        data = payload(size, seed=size)
        place.put("f", b"old")
        with place.storage.writer(place.at("f")) as file:
            file.write(data)
            file.flush()
            assert place.get("f") == b"old"
            assert listed(place, place.storage.listing(place.url)) == ["f"]
        assert place.get("f") == data


@writable
def test_an_exception_or_garbage_collection_publishes_nothing(place, small_parts):
    place.put("f", b"old")
    with pytest.raises(KeyError), place.storage.writer(place.at("f")) as file:
        file.write(bytes(small_parts + 200_000))
        raise KeyError
    place.storage.writer(place.at("g")).write(b"never closed")
    gc.collect(0)
    assert (place.get("f"), place.get("g")) == (b"old", None)
    if hasattr(place, "folder"):
        assert os.listdir(place.folder) == ["f"]


# The GCS emulator ignores conditions; test_gcs.py has these on a mock.
@on(but=["nginx", "gcs"])
def test_of_two_exclusive_writers_the_first_to_close_wins(place):
    first, second = (place.storage.writer(place.at("f"), exclusive=True) for _ in range(2))
    first.write(b"first")
    second.write(b"second")
    first.close()
    with pytest.raises(FileExistsError):
        second.close()
    with pytest.raises(FileExistsError):
        place.storage.write_bytes(place.at("f"), b"", exclusive=True)
    assert place.get("f") == b"first"


@writable
def test_appending_keeps_what_is_there(place, small_parts):
    expected = b""
    for data in (b"one", payload(300_000), b"three"):
        with place.storage.writer(place.at("log"), append=True) as file:
            file.write(data)
            file.flush()
            expected += data
            assert place.get("log") == expected


@writable
def test_copying_moving_and_removing(place):
    storage = place.storage
    for name in ("d/x[1]", "d/x1", "d/s/y", "d2/keep"):
        place.put(name, name.encode())
    storage.copy(place.at("d/x[1]"), place.at("c/copy"))
    storage.move(place.at("d"), place.at("e"))
    storage.remove(place.at("e/x[1]"))
    assert listed(place, storage.listing(place.url, recursive=True)) == ["c/copy", "d2/keep", "e/s/y", "e/x1"]
    assert (place.get("c/copy"), place.get("e/s/y")) == (b"d/x[1]", b"d/s/y")
    with pytest.raises(FileNotFoundError):
        storage.remove(place.at("e/x[1]"))
    storage.remove_many([place.at("c/copy"), place.at("c/gone")])
    storage.remove_tree(place.at("e"))
    assert listed(place, storage.listing(place.url, recursive=True)) == ["d2/keep"]
    assert not storage.exists(place.at("e"))


@on(but=["nginx", "hub"])  # The Hub has no empty folders.
def test_empty_folders(place):
    storage = place.storage
    place.put("f", b"x")
    for _ in range(2):
        storage.makedirs(place.at("a/b"))
    assert listed(place, storage.listing(place.at("a"))) == ["a/b/"]
    assert storage.listing(place.at("a/b")) == []
    with pytest.raises(FileExistsError):
        storage.makedirs(place.at("f"))
    storage.remove_folder(place.at("a/b"))
    assert not storage.exists(place.at("a/b"))


def test_http_is_read_only(on_nginx):
    storage = on_nginx.storage
    on_nginx.put("f", b"x")
    for change in (storage.writer, storage.remove, storage.remove_tree, storage.makedirs):
        with pytest.raises(PermissionError, match="only be read") as caught:
            change(on_nginx.at("f"))
        assert caught.value.errno == errno.EROFS
