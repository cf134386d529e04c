"""Where `tfio.gfile` promises more than TensorFlow, or something else."""

import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tfio import gfile
from tfio.fs import tf_file


@pytest.fixture(params=["local", "s3"])
def url(request, tmp_path, store):
    """A file that holds b"old"."""
    (tmp_path / "f").write_bytes(b"old")
    return str(tmp_path / "f") if request.param == "local" else store.put("b/f", b"old")


def read(url):
    with gfile.GFile(url, "rb") as file:
        return file.read()


def test_a_flush_publishes_and_an_exception_discards_the_rest(url):
    with pytest.raises(KeyError), gfile.GFile(url, "w") as file:
        file.write("one")
        assert read(url) == b"old"
        for text, published in (("", b"one"), ("two", b"onetwo"), ("three", b"onetwothree")):
            file.write(text)
            file.flush()
            assert read(url) == published
        file.write("x" * 300_000)
        raise KeyError
    assert read(url) == b"onetwothree"


@pytest.mark.parametrize("text", ["", "new"])
def test_an_exception_publishes_nothing(url, text):
    with pytest.raises(KeyError):
        file = gfile.GFile(url, "w")
        try:
            if text:
                file.write(text)
            raise KeyError
        finally:
            file.close()
    assert read(url) == b"old"


WRAPPERS = {
    "text": lambda file: io.TextIOWrapper(file, "utf-8"),
    "gzip": lambda file: gzip.GzipFile(fileobj=file, mode="wb"),
    "zip": lambda file: zipfile.ZipFile(file, "w"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_that_flushes_as_an_exception_closes_it_publishes_nothing(url, wrapper):
    with pytest.raises(KeyError), gfile.GFile(url, "wb") as file, WRAPPERS[wrapper](file):
        file.write(b"half")
        raise KeyError
    assert read(url) == b"old"


@pytest.mark.parametrize("wrapper", ["none", "text", "zip"])
def test_garbage_collection_publishes_nothing_and_warns(url, caplog, wrapper):
    file = gfile.GFile(url, "wb")
    file.write(b"half")
    file = WRAPPERS.get(wrapper, id)(file)
    del file
    assert read(url) == b"old"
    assert caplog.text.count("never closed") == 1


def test_much_written_after_a_flush_waits_on_disk(url, monkeypatch):
    monkeypatch.setattr(tf_file, "_SPOOL_BYTES", 5)
    with gfile.GFile(url, "w") as file:
        for number, text in enumerate(["a", "bcd", "efgh", "ij", "klmnopq"]):
            file.write(text)
            if number in (0, 3):
                file.flush()
        assert read(url) == b"abcdefghij"
    assert read(url) == b"abcdefghijklmnopq"


def test_a_log_can_record_an_exception(url):
    file = gfile.GFile(url, "w")
    try:
        raise KeyError
    except KeyError:
        file.write("crashed")
        file.flush()
        assert read(url) == b"crashed"
    file.close()


def test_append_mode_keeps_what_was_written(url):
    with pytest.raises(KeyError), gfile.GFile(url, "a") as file:
        file.write("1")
        raise KeyError
    gfile.GFile(url, "a").write("2")
    assert read(url) == b"old12"


def test_what_was_flushed_survives_a_kill_and_tensorflow_is_not_loaded(tmp_path):
    script = (
        "import os, sys; from tfio import gfile\n"
        "file = gfile.GFile(sys.argv[1], 'w')\n"
        "for text in 'ab': file.write(text); file.flush()\n"
        "file.write('lost'); assert 'tensorflow' not in sys.modules; os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "log"]).returncode == -9
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("log", b"ab")]


def test_a_handle_reads_its_own_writes(url):
    with gfile.GFile(url, "w+") as file:
        for text in ("one", "two"):
            file.write(text)
            file.flush()
            assert file.read() == text


def test_writing_after_close_does_not_empty_the_file(url):
    with gfile.GFile(url, "w") as file:
        file.write("kept")
    with pytest.raises(ValueError, match="closed"):
        file.write("x")
    file.close()
    assert read(url) == b"kept"


def test_binary_lines_keep_every_byte_and_text_keeps_whole_characters(url):
    with gfile.GFile(url, "wb") as file:
        file.write("€\r\n\u2028b".encode())
    assert list(gfile.GFile(url, "rb")) == ["€\r\n".encode(), "\u2028b".encode()]
    assert gfile.GFile(url).readlines() == list(gfile.GFile(url)) == ["€\n", "\u2028b"]
    assert gfile.GFile(url).read(1) == "€"
    assert len(gfile.GFile(url, "rb").read(1 << 50)) == 9


def test_other_libraries_take_a_gfile(url):
    for save, load, mode in [
        (np.save, lambda file: np.load(file).tolist(), "b"),
        (lambda file, value: np.savez(file, x=value), lambda file: np.load(file)["x"].tolist(), "b"),
        (lambda file, value: pickle.dump(value, file, 0), pickle.load, "b"),
        (lambda file, value: json.dump(value, file), json.load, ""),
    ]:
        with gfile.GFile(url, "w" + mode) as file:
            save(file, [13, 10])
        with gfile.GFile(url, "r" + mode) as file:
            assert load(file) == [13, 10]


def test_a_file_copied_onto_itself_or_a_folder_copied_harms_nothing(url, tmp_path):
    gfile.copy(url, url, overwrite=True)
    with pytest.raises(OSError, match="not a folder"):
        gfile.copy(tmp_path, url, overwrite=True)
    assert read(url) == b"old"


def test_files_and_folders_move_between_stores(store, tmp_path):
    store.put("b/d/f", b"x")
    gfile.rename("s3://b/d", tmp_path / "d")
    gfile.copy(tmp_path / "d" / "f", "s3://b/new/g")
    assert (list(store.objects), store.get("b/new/g")) == ([("b", "new/g")], b"x")


def test_rmtree_follows_no_link(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "f").touch()
    (tmp_path / "link").symlink_to("kept")
    gfile.rmtree(tmp_path / "link")
    assert [path.name for path in tmp_path.rglob("*")] == ["kept", "f"]


def test_a_store_that_is_down_is_not_taken_for_an_empty_one(store):
    store.put("b/d/f", b"x")
    store.fault = lambda request: 403
    assert not gfile.isdir("s3://b/d")
    with pytest.raises(FileNotFoundError):
        gfile.listdir("s3://b/d")
    with pytest.raises(PermissionError):
        gfile.exists("s3://b/d")
    for ask in (gfile.exists, gfile.isdir, gfile.listdir, lambda url: list(gfile.walk(url))):
        with pytest.raises(ConnectionError):
            ask("http://127.0.0.1:9/d")


def test_walk_reports_a_missing_top_and_takes_one_request_for_each_folder(store):
    errors = []
    assert list(gfile.walk("s3://b/missing", onerror=errors.append)) == []
    assert [type(error) for error in errors] == [FileNotFoundError]
    for name in ("a", "b", "s/c", "skipped/d"):
        store.put(f"b/d/{name}", b"")
    store.counts.clear()
    for _, folders, _ in gfile.walk("s3://b/d"):
        folders[:] = [name for name in folders if name != "skipped"]
    assert store.counts["requests"] == 2


def test_matches_are_spelt_as_the_pattern_was(store, tmp_path):
    store.put("b/d/f", b"")
    (tmp_path / "f").touch()
    for folder in ("s3a://b/d", "tfio::s3://b/d", f"file://{tmp_path}"):
        assert gfile.glob([f"{folder}/?", f"{folder}/none*"]) == [f"{folder}/f"]
    assert gfile.glob(tmp_path / "*") == gfile.glob(os.fsencode(tmp_path / "*")) == [str(tmp_path / "f")]


def test_stat_gives_nanoseconds(url):
    found = gfile.stat(url)
    assert (found.length, found.is_directory) == (3, False)
    assert abs(found.mtime_nsec - Path(os.environ["XDG_CONFIG_HOME"]).parent.stat().st_mtime_ns) < 60e9


@pytest.mark.parametrize("mode", ["x", "rt", "rw", ""])
def test_a_bad_mode_is_refused(mode):
    with pytest.raises(OSError, match="the mode must be"):
        gfile.GFile("f", mode)
