"""Writes are whole or absent, through every wrapper and whatever ends them."""

import gc
import gzip
import io
import os
import random
import stat
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import tfio
from tfio.fs import parts
from tfio.fs.backends import local_upload
from tfio.fs.backends.upload import Upload
from tfio.fs.storage import Storage

PART = 64 << 10
LARGE = random.Random(0).randbytes(5 * PART + 7)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(Upload, "part_bytes", PART)


@pytest.fixture(params=["local", "local, named", "memory", "s3"])
def url(request, tmp_path, monkeypatch, storage):
    """A file that holds b"old". The test must leave nothing beside it."""
    if request.param == "local, named":
        monkeypatch.setattr(local_upload, "_UNNAMED", 0)
    store = request.getfixturevalue("store") if request.param == "s3" else None
    url = {"memory": f"memory://{tmp_path.name}/f", "s3": "s3://b/f"}.get(request.param, f"{tmp_path}/f")
    storage.write_bytes(url, b"old")
    yield url
    parts.UNFINISHED.finish()
    assert set(os.listdir(tmp_path)) <= {"f"}
    assert store is None or not store.uploads


def through_fsspec(url, *args, **options):
    return fsspec.open(f"tfio::{url}" if "://" in url else f"tfio::file://{url}", *args, **options)


def fs_open(url, *args, **options):
    return through_fsspec(url).fs.open(url, *args, **options)


WRAPPERS = {
    "binary": lambda url: tfio.open(url, "wb"),
    "text": lambda url: tfio.open(url, "w"),
    "update": lambda url: tfio.open(url, "r+b"),
    "own text wrapper": lambda url: io.TextIOWrapper(tfio.open(url, "wb"), "ascii"),
    "own buffer": lambda url: io.BufferedWriter(tfio.open(url, "wb")),
    "fsspec": lambda url: through_fsspec(url, "wb"),
    "fsspec gzip text": lambda url: through_fsspec(url, "wt", compression="gzip"),
    "fs.open gzip": lambda url: fs_open(url, "wb", compression="gzip"),
    "fs.open gzip text": lambda url: fs_open(url, "w", compression="gzip"),
}


def fill(file):
    file.write(LARGE.hex() if isinstance(file, io.TextIOBase) else LARGE.hex().encode())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_only_a_deliberate_close_publishes(storage, url, wrapper, caplog):
    with pytest.raises(KeyError), WRAPPERS[wrapper](url) as file:
        fill(file)
        file.flush()
        raise KeyError
    assert storage.read_bytes(url) == b"old"

    caplog.clear()
    fill(WRAPPERS[wrapper](url).__enter__())
    assert "was not written: it was never closed" in caplog.text
    assert storage.read_bytes(url) == b"old"

    with WRAPPERS[wrapper](url) as file:
        fill(file)
        assert storage.read_bytes(url) == b"old"
    written = storage.read_bytes(url)
    assert (gzip.decompress(written) if "gzip" in wrapper else written) == LARGE.hex().encode()


def test_collected_wrappers_publish_nothing(storage, url):
    class Finalized:
        def __del__(self):
            self.file.close()

    class Stream(io.RawIOBase):
        def close(self):
            self.file.close()

    for kind in (Finalized, Stream):
        wrapper = kind()
        wrapper.file = kept = tfio.open(url, "wb")
        fill(kept)
        del wrapper
        assert kept.closed
    cycle = [tfio.open(url, "w")]
    cycle.append(cycle)
    fill(cycle[0])
    del cycle
    gc.collect(1)
    assert storage.read_bytes(url) == b"old"


def test_a_close_during_a_new_exception_warns(storage, url, caplog):
    file = tfio.open(url, "wb")
    try:
        raise KeyError
    except KeyError:
        file.close()
        assert "closed while handling KeyError" in caplog.text
        assert storage.read_bytes(url) == b"old"
        with tfio.open(url, "w") as report:  # Opened while the exception was already active.
            report.write("report")
    assert storage.read_bytes(url) == b"report"


@pytest.mark.parametrize("mode", ["wb", "w"])
def test_abort(storage, url, mode):
    with tfio.open(url, mode) as file:
        fill(file)
        file.abort()
        with pytest.raises(ValueError, match="closed"):
            fill(file)
    assert storage.read_bytes(url) == b"old"


def test_a_failure_while_pandas_writes_publishes_nothing(storage, store):
    import pandas as pd

    class Unprintable:
        def __str__(self):
            raise KeyError

    frame = pd.DataFrame({"x": [*range(5000), Unprintable()]})
    for name in ("f.csv", "f.csv.gz", "f.csv.zip"):
        store.put(f"b/{name}", b"old")
        with pytest.raises(KeyError):
            frame.to_csv(f"tfio::s3://b/{name}", chunksize=100)
        assert store.get(f"b/{name}") == b"old"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_publishes_nor_aborts(storage, url):
    with tfio.open(url, "wb") as file:
        file.write(LARGE)
        for action in (file.close, file.abort, lambda: file.write(LARGE)):
            if not (child := os.fork()):
                try:
                    action()
                    os._exit(0)
                finally:
                    os._exit(sys.exception().errno)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if action == file.abort else 9)
        assert storage.read_bytes(url) == b"old"
        file.write(b"end")
    assert storage.read_bytes(url) == LARGE + b"end"


def test_exit_aborts_open_writers_and_flushes_appenders(store, monkeypatch):
    monkeypatch.setenv(
        "AWS_ENDPOINT_URL", store.endpoint.replace("127.0.0.1", "localhost")
    )  # Needs a look-up.
    script = """if 1:
        import tfio
        writer = tfio.open("s3://b/f", "wb")
        writer.write(bytes(9 << 20))
        log = tfio.open("s3://b/log", "a")
        print("last words", file=log)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "s3://b/f was not written: it was never closed\n")
    assert (list(store.objects), store.uploads, store.get("b/log")) == ([("b", "log")], {}, b"last words\n")


def test_append_keeps_what_was_written(storage, url):
    with pytest.raises(KeyError), tfio.open(url, "a") as file:
        print(" one", end="", file=file, flush=True)
        assert storage.read_bytes(url) == b"old one"
        file.write(" two")
        raise KeyError
    tfio.open(url, "ab").write(b" three")
    assert storage.read_bytes(url) == b"old one two three"


def test_concurrent_appenders_lose_nothing(store, storage):
    def log(name):
        with tfio.open("s3://b/log", "a") as file:
            for number in range(4):
                print(name, number, file=file, flush=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(log, "abc"))
    assert sorted(store.get("b/log").decode().splitlines()) == [f"{a} {n}" for a in "abc" for n in range(4)]


def test_large_appends_and_copies_stay_in_the_store(s3, storage, monkeypatch):
    monkeypatch.setattr(Upload, "part_bytes", 5 << 20)
    for module in ("s3", "s3_upload"):
        monkeypatch.setattr(f"tfio.fs.backends.{module}.COPY_PART_BYTES", 10 << 20)
    data = LARGE * 35
    for piece in (b"short", data, b"tail"):
        with tfio.open(f"{s3}/log", "ab") as file:
            file.write(piece)
    monkeypatch.setattr(Storage, "source", None)
    storage.copy(f"{s3}/log", f"{s3}/copy")
    assert storage.resolve(s3)[0].fs.cat_file(f"{s3}/copy") == b"short" + data + b"tail"


@pytest.mark.parametrize("mode", ["rb", "r+b", "w+b", "a+b", "ab", "wb", "r", "r+", "w+", "a+"])
def test_modes_match_the_built_in_open(storage, url, tmp_path_factory, mode):
    plain = tmp_path_factory.mktemp("plain") / "f"
    rng = random.Random(mode)
    plain.write_bytes(content := b"one\ntwo\nthree\n" * 5)
    storage.write_bytes(url, content)
    with open(plain, mode) as model, tfio.open(url, mode) as file:
        assert (file.readable(), file.writable(), file.mode.replace("wb+", "rb+")) == (
            model.readable(),
            model.writable(),
            model.mode.replace("wb+", "rb+"),  # Python 3.15 tells these apart.
        )
        for _ in range(30):
            choices = [("tell",)]
            if model.readable():
                choices += [("read", 5), ("readline",), ("seek", rng.randrange(40)), ("seek", 0, os.SEEK_END)]
            if model.writable():
                choices += [("write", b"new\n" if "b" in mode else "new\n"), ("flush",)] * 2
            name, *arguments = rng.choice(choices)
            assert getattr(file, name)(*arguments) == getattr(model, name)(*arguments)
    assert storage.read_bytes(url) == plain.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"mode": "rw"}, ValueError),
        ({"mode": "wbt"}, ValueError),
        ({"mode": "wb", "encoding": "ascii"}, ValueError),
        ({"mode": "w", "encoding": "no such"}, LookupError),
        ({"mode": "x"}, FileExistsError),
    ],
)
def test_bad_arguments_change_nothing(storage, tmp_path, arguments, error):
    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(error):
        tfio.open(tmp_path / "f", **arguments)
    assert (tmp_path / "f").read_bytes() == b"old"


def test_folders_and_missing_files_are_refused(root):
    for path, mode, error in [("f", "r+b", FileNotFoundError), ("d/", "wb", IsADirectoryError)]:
        with pytest.raises(error):
            tfio.open(f"{root}/{path}", mode)
    for mode in ("rb", "wb", "ab"):
        with pytest.raises(IsADirectoryError):
            tfio.open(root, mode)


def test_streams_serve_numpy_and_zipfile(url):
    import numpy as np

    with tfio.open(url, "wb") as file:
        np.save(file, np.arange(100_000))
    with tfio.open(url) as file:
        assert (np.load(file) == np.arange(100_000)).all()
    with tfio.open(url, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", LARGE)
    with tfio.open(url) as file:
        assert zipfile.ZipFile(file).read("a") == LARGE


@pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=len)
def test_an_exclusive_create_survives_a_lost_reply(store, storage, data):
    def lose_first_reply(request):
        if "if-none-match" in request.headers and ("b", request.key) not in store.objects:
            return "cut"

    store.fault = lose_first_reply
    for key in ("first", "second"):  # The first request to a bucket takes another route.
        storage.write_bytes(f"s3://b/{key}", data, exclusive=True)
        with pytest.raises(FileExistsError):
            storage.write_bytes(f"s3://b/{key}", data, exclusive=True)
        assert (store.get(f"b/{key}"), store.uploads) == (data, {})


def test_one_of_many_exclusive_writers_wins(storage, root):
    def attempt(number):
        try:
            storage.write_bytes(f"{root}/lock", b"%d" % number, exclusive=True)
        except FileExistsError:
            return None
        return b"%d" % number

    with ThreadPoolExecutor(8) as pool:
        assert [won for won in pool.map(attempt, range(8)) if won] == [storage.read_bytes(f"{root}/lock")]


@pytest.mark.parametrize("trouble", [500, "reset"])
def test_parts_are_retried(store, storage, trouble):
    failed = set()

    def fail_once(request):
        if (number := request.query.get("partNumber")) and number not in failed:
            failed.add(number)
            return trouble

    store.fault = fail_once
    storage.write_bytes("s3://b/f", LARGE)
    assert (len(failed), store.get("b/f")) == (6, LARGE)


def test_a_swallowed_write_error_still_publishes_nothing(store):
    store.put("b/f", b"old")
    store.fault = lambda request: 403 if request.query.get("partNumber") == "2" else None
    file = tfio.open("s3://b/f", "wb", config={"fetch": {"readahead": PART}})
    with pytest.raises(PermissionError, match="s3://b/f"):
        for _ in range(100):
            file.write(LARGE)
    with pytest.raises(OSError, match="earlier failure"):
        file.close()
    assert (file.closed, store.get("b/f"), store.uploads) == (True, b"old", {})


def test_uploads_run_in_parallel_within_one_budget(store):
    three, seen = threading.Barrier(3), []

    def meet(request):
        if "partNumber" in request.query:
            seen.append(parts.BUDGET.used_bytes)
            if len(seen) <= 3:
                three.wait(20)

    store.fault = meet
    storage = Storage({"fetch": {"readahead": 3 * PART}})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: storage.write_bytes(f"s3://b/{name}", LARGE), "wxyz"))
    assert max(seen) == 3 * PART and not three.broken
    assert all(store.get(f"b/{name}") == LARGE for name in "wxyz")


def test_a_buffer_may_be_reused_as_soon_as_write_returns(storage, url):
    buffer = bytearray(LARGE)
    with tfio.open(url, "wb") as file:
        file.write(buffer)
        buffer[:] = LARGE[::-1]
        file.write(buffer)
        buffer.clear()
    assert storage.read_bytes(url) == LARGE + LARGE[::-1]


def test_uploads_carry_a_checksum_and_the_storage_options(store, storage):
    storage.write_bytes("s3://b/f", LARGE)
    assert all("x-amz-checksum-crc32" in r.headers for r in store.log if r.method == "PUT")
    encrypting = Storage(None, {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}})
    store.log.clear()
    for data in (LARGE, b"small", b"small"):
        encrypting.write_bytes("s3://b/f", data)
    firsts = [r for r in store.log if "uploadId" not in r.query]
    assert [r.headers["x-amz-server-side-encryption"] for r in firsts] == ["AES256"] * 3


def test_local_writes_treat_links_and_permissions_as_open_does(storage, tmp_path):
    (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "real").chmod(0o710)
    (tmp_path / "link").symlink_to("real")
    storage.write_bytes(tmp_path / "link", b"new")
    storage.copy(tmp_path / "real", tmp_path / "copy")
    storage.write_bytes(tmp_path / ("n" * 255), b"")
    (tmp_path / "plain").touch()
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("real", "copy", "n" * 255, "plain")]
    assert modes[:3] == [0o710, 0o710, modes[3]]


def test_a_pipe_is_written_in_place(storage, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        with tfio.open(tmp_path / "pipe", "w") as file:
            file.write("through")
    assert received.result() == b"through" and (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("write", ["write_bytes", "copy"])
def test_local_data_is_synced_before_its_name_and_the_name_after(storage, tmp_path, monkeypatch, write):
    target, synced = tmp_path / "f", []
    storage.write_bytes("memory://source", b"data")
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), target.exists()))
    )
    storage.copy("memory://source", target) if write == "copy" else storage.write_bytes(target, b"data")
    assert synced == [(False, False), (True, True)]
