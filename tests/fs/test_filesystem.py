"""The fsspec interface, beyond what fsspec's own suite covers."""

import gzip
import os
import pickle
import subprocess
import sys
import threading
import zipfile

import fsspec
import pytest
from fsspec.callbacks import Callback

import tfio
from tests.fs.test_storage import files, fill

BLOCK = 1 << 20


@pytest.fixture
def fs(root):
    return tfio.filesystem(root.partition("://")[0] if "://" in root else "file")


def test_looking_matches_the_stores_own_file_system(fs, storage, root):
    fill(storage, root, "a.txt", "d/b.txt", "d/e/c", ".hidden")
    own = fsspec.url_to_fs(root, skip_instance_cache=True, use_listings_cache=False)[0]
    for ask in (
        lambda fs: sorted(fs.ls(root, detail=False)),
        lambda fs: fs.ls(f"{root}/a.txt", detail=False),
        lambda fs: [(top, sorted(folders), sorted(names)) for top, folders, names in fs.walk(root)],
        lambda fs: [fs.find(f"{root}/{name}") for name in ("", "d", "a.txt", "missing")],
        lambda fs: [fs.find(f"{root}/d", maxdepth, withdirs=True) for maxdepth in (None, 1, 2)],
        lambda fs: [fs.glob(f"{root}/{pattern}") for pattern in ("*", "*/*.txt", "d/**", "**/c", "*/", "d")],
        lambda fs: [fs.du(root), fs.sizes([f"{root}/a.txt"]), fs.info(f"{root}/d")["type"]],
        lambda fs: [
            fs.cat(f"{root}/*.txt"),
            fs.head(f"{root}/a.txt", 2),
            fs.read_block(f"{root}/a.txt", 1, 9),
        ],
        lambda fs: [
            fs.cat_file(f"{root}/a.txt", start=a, end=b) for a, b in ((1, 3), (-2, None), (None, -1))
        ],
        lambda fs: [fs.modified(f"{root}/a.txt").timestamp() // 1, fs._parent(f"{root}/d/e")],
    ):
        assert ask(fs) == ask(own)


def test_chained_urls_and_pickling(store, monkeypatch):
    store.put("b/f.gz", gzip.compress("é\n".encode()))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    for options in (store.options, {"s3": store.options}):
        opener = pickle.loads(
            pickle.dumps(fsspec.open("tfio::s3://b/f.gz", "rt", compression="infer", **options))
        )
        with opener as file:
            assert file.read() == "é\n"
    assert opener.full_name == "tfio::s3://b/f.gz"
    assert store.counts["GET"] == 1
    with opener.fs.open("b/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x", "inner")
    with fsspec.open("zip://x::tfio::s3://b/a.zip", s3=store.options) as file:
        assert file.read() == b"inner"


def test_cat_ranges_is_merged_parallel_and_of_one_version(store):
    data = os.urandom(12 * BLOCK)
    store.put("b/f", data)
    both = threading.Barrier(2)

    def meet(request):
        if request.method == "GET":
            both.wait(20)

    store.fault = meet
    starts = [9 * BLOCK + 5, *range(0, 1000, 10), 12 * BLOCK + 1, 7]
    ends = [start + 5 for start in starts[:-1]] + [3]
    fs = tfio.filesystem("s3")
    assert fs.cat_ranges(["b/f"] * len(starts), starts, ends) == [
        data[a:b] for a, b in zip(starts, ends, strict=True)
    ]
    assert (store.counts["HEAD"], store.counts["GET"], both.broken) == (1, 2, False)
    found = fs.cat_ranges(["b/missing", "b/f"], 0, 2)
    assert isinstance(found[0], FileNotFoundError) and found[1] == data[:2]
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges(["b/missing"], 0, 2, on_error="raise")


def test_cat_ranges_beyond_the_read_ahead_budget(store):
    data = os.urandom(9 * BLOCK)
    store.put("b/f", data)
    fs = tfio.filesystem("s3", config={"fetch": {"readahead": 2 * BLOCK}})
    assert fs.cat_ranges(["b/f"] * 2, [4 * BLOCK, 1], [None, 5 * BLOCK]) == [
        data[4 * BLOCK :],
        data[1 : 5 * BLOCK],
    ]
    assert store.counts["bytes_sent"] == len(data)


def test_cat_of_many_files(fs, storage, root):
    fill(storage, root, "a", "d/b")
    a, b, missing = (fs._strip_protocol(f"{root}/{name}") for name in ("a", "d/b", "missing"))
    assert fs.cat(root, recursive=True) == fs.cat([a, b, missing], on_error="omit") == {a: b"a", b: b"d/b"}
    assert isinstance(fs.cat([missing], on_error="return")[missing], FileNotFoundError)
    mapper = fs.get_mapper(root)
    mapper.setitems({"x": b"1", "y/z": b"2"})
    mapper.delitems(["a", "x"])
    assert dict(mapper) == {"d/b": b"d/b", "y/z": b"2"}


def test_transactions(fs, storage, root):
    with pytest.raises(KeyError), fs.transaction:
        fs.write_text(f"{root}/a", "a")
        raise KeyError
    with fs.transaction:
        fs.write_text(f"{root}/b", "b")
        fs.pipe({f"{root}/c": b"c"})
        assert files(storage, root) == []
    with fs.open(f"{root}/d", "wb", autocommit=False) as file:
        file.write(b"d")
    assert files(storage, root) == ["b", "c"]
    file.commit()
    assert fs.cat(f"{root}/d") == b"d"


def test_compressed_logs_can_be_appended_to(fs, root):
    for line in ("one\n", "two\n"):
        with fs.open(f"{root}/log.gz", "a", compression="infer") as file:
            file.write(line)
    assert gzip.decompress(fs.cat(f"{root}/log.gz")) == b"one\ntwo\n"


def test_mv_removes_only_what_it_moved(fs, storage, root):
    fill(storage, root, "d/a", "d/e/b", "x1", "x2", "into/kept")
    fs.mv(f"{root}/d", f"{root}/shallow/", recursive=True, maxdepth=1)
    fs.mv(f"{root}/x*", f"{root}/into/")
    fs.mv(f"{root}/d", f"{root}/into", recursive=True)
    assert files(storage, root) == ["into/d/e/b", "into/kept", "into/x1", "into/x2", "shallow/a"]
    with pytest.raises(OSError, match="the same"):
        fs.mv(f"{root}/into/x1", f"{root}/into/")
    fs.mv(f"{root}/into/*", f"{root}/out/", recursive=True)
    assert files(storage, root) == ["out/d/e/b", "out/kept", "out/x1", "out/x2", "shallow/a"]


def test_rm_prefers_the_very_name(fs, storage, root):
    fill(storage, root, "d[1]/x", "d1/x", "e/a", "e/f/b", "g1", "g2")
    fs.rm(f"{root}/d[1]", recursive=True)
    fs.rm(f"{root}/e", recursive=True, maxdepth=1)
    fs.rm(f"{root}/g*")
    assert files(storage, root) == ["d1/x", "e/f/b"]
    for path, error in ((f"{root}/d1", IsADirectoryError), (f"{root}/missing", FileNotFoundError)):
        with pytest.raises(error):
            fs.rm(path)


def test_an_empty_path_removes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("", [""]):
        with pytest.raises(FileNotFoundError):
            tfio.filesystem().rm(path, recursive=True)


def test_get_counts_files_and_stays_in_its_folder(store, tmp_path):
    fs, callback = tfio.filesystem("s3"), Callback()
    for key in ("d/a", "d/b", "bad/a", "bad/../../x"):
        store.put(f"b/{key}", b"data")
    fs.get("b/d/*", tmp_path / "out", callback=callback)
    assert (callback.size, callback.value, store.counts["GET"]) == (2, 2, 2)
    with pytest.raises(ValueError, match="outside the destination"):
        fs.get("b/bad", tmp_path / "out/bad", recursive=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "out"]


def test_options_that_would_change_the_result_are_refused(store):
    fs = tfio.filesystem("s3")
    fs.open("b/f", "wb", block_size=5, cache_type="none").close()
    with pytest.raises(TypeError, match="version_id"):
        fs.cat_file("b/f", version_id="1")


def test_importing_is_light_and_a_missing_extra_is_named():
    script = """if 1:
        import sys, tfio
        tfio.open, tfio.filesystem
        assert not {"tensorflow", "torch", "numpy", "pyarrow", "fsspec"} & set(sys.modules)
        sys.modules["s3fs"] = None
        tfio.open("s3://b/f")
    """
    last_line = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and "tfio[s3]" in last_line
