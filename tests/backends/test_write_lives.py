"""Short random lives of files that are written while the store fails, against a byte string."""

import asyncio
import gzip
import io
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tfio
from tests.backends.conftest import Place
from tests.backends.gcs import Gcs
from tests.backends.mock import Response
from tfio import gfile
from tfio.fs import appender, retry, tf_file, writing
from tfio.fs.backends import gcs, memory, s3
from tfio.fs.backends.azure import AzureBackend
from tfio.fs.backends.upload import Upload
from tfio.fs.retry import TransientError

LIVES = int(os.environ.get("TFIO_TEST_LIVES", 6))
FAILING = ["failing_s3", "failing_gcs", "failing_azure"]


class Weather:
    """Says what happens to each request. Before some, `rival` runs, and meets no fault."""

    def __init__(self):
        self.script = iter(())
        self.rival = None
        self._turn = threading.Lock()

    def __call__(self):
        if not self._turn.acquire(blocking=False):
            return None
        try:
            event = next(self.script, None)
            return self.rival() if event == "rival" else event
        finally:
            self._turn.release()

    def storm(self, rng, *more):
        """Faults come in spells, so that some outlast the retries."""
        spells = [[None]] * 4 + [[503], ["reset"], ["cut"], ["cut"] + [503] * 30, *more]
        self.script = iter([event for _ in range(20) for event in rng.choice(spells)])

    def calm(self):
        self.script = iter(())


@pytest.fixture(autouse=True)
def weather(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _, result=None: sleep(0, result))
    monkeypatch.setattr(retry, "ATTEMPTS", 3)
    for owner, name, size in [
        (Upload, "part_bytes", 32),
        (gcs._GcsUpload, "part_bytes", 32),
        (gcs, "_CHUNK_BYTES", 16),
        (s3, "LEAST_PART_BYTES", 24),
        (appender, "BUFFER_BYTES", 16),
        (appender, "CHUNK_BYTES", 16),
        (writing, "BUFFER_BYTES", 16),
        (writing, "CHUNK_BYTES", 16),
        (tf_file, "_SPOOL_BYTES", 20),
        (tf_file, "_CHUNK_BYTES", 8),
    ]:
        monkeypatch.setattr(owner, name, size)
    return Weather()


@pytest.fixture
def on_failing_s3(store, weather):
    store.fault = lambda request: weather()
    return Place(
        "s3://b",
        lambda key, data: store.put(f"b/{key}", data),
        lambda key: store.get(f"b/{key}") if ("b", key) in store.objects else None,
        {"config_kwargs": {"retries": {"total_max_attempts": 1}}},
    )


@pytest.fixture
def on_failing_gcs(weather):
    def before(request):
        event = weather()
        if event == "cut":
            mock.answer(request)
        if event in ("cut", "reset"):
            raise ConnectionResetError
        return event and Response(event)

    with Gcs() as mock:
        mock.before, mock.chunk_bytes = before, 16
        yield Place("gs://b", mock.put, lambda key: mock.objects.get(key, [None])[0], mock.options)


@pytest.fixture
def on_failing_azure(on_azure, weather, monkeypatch):
    def failing(*arguments, call=AzureBackend.call, **how):
        event = weather()
        result = call(*arguments, **how) if event in (None, "cut") else None
        if event:
            raise TransientError(event)
        return result

    monkeypatch.setattr(AzureBackend, "call", failing)
    return on_azure


def works(action, *arguments):
    try:
        action(*arguments)
    except ConnectionError:
        return False
    except OSError as error:
        if isinstance(error, FileExistsError | tfio.FileChangedError):
            raise
        return False
    return True


def opened(place, name, mode):
    if mode.startswith("gfile "):
        return gfile.GFile(place.at(name), mode[6:], storage_options=place.options)
    protocol = place.url.rpartition("://")[0] or "file"
    compression = "gzip" if mode.startswith("gzip ") else None
    return tfio.filesystem(protocol, **place.options).open(
        place.at(name), mode.removeprefix("gzip "), compression=compression
    )


@pytest.mark.parametrize("place", ["local", "memory", *FAILING], indirect=True)
def test_a_file_is_the_old_or_the_new_one(place, weather):
    modes = ["wb", "w", "xb", "r+b", "w+b", "gzip wb"]
    for seed in range(LIVES):
        rng, name, mode = random.Random(seed), f"f{seed}", modes[seed % len(modes)]
        old = None if mode == "xb" else rng.randbytes(rng.randrange(80))
        if old is not None:
            place.put(name, old)
        model, file = io.BytesIO(old if mode == "r+b" else b""), opened(place, name, mode)
        weather.storm(rng)
        sound = True
        for _ in range(rng.randrange(5)):
            data = rng.randbytes(rng.randrange(30)).hex()
            if "+" in mode:
                assert file.seek(at := rng.randrange(90)) == model.seek(at)
                assert file.read(size := rng.randrange(20)) == model.read(size)
            model.write(data.encode())
            sound &= works(file.write, data if mode == "w" else data.encode())
            if rng.random() < 0.3:
                sound &= works(file.flush)
            assert place.get(name) == old
        closed = works(file.close)
        weather.calm()
        works(file.close)
        found = place.get(name)
        assert sound or not closed, seed
        if closed or found != old:
            assert (gzip.decompress(found) if "gzip" in mode else found) == model.getvalue(), seed


@pytest.mark.parametrize("place", ["local", "memory", *FAILING], indirect=True)
def test_appends_appear_exactly_once(place, weather):
    modes = ["ab", "a", "a+b", "gfile a", "gfile w", "gzip ab"]
    for seed in range(LIVES):
        rng, name, mode = random.Random(seed), f"f{seed}", modes[seed % len(modes)]
        ours, theirs = [], []

        def rival(name=name, theirs=theirs):
            theirs.append(b"rival %d\n" % len(theirs))
            with opened(place, name, "ab") as other:
                other.write(theirs[-1])

        if place.url.startswith("az:"):  # Azurite creates no blob exclusively over another's staged blocks.
            place.put(name, b"")
        file, weather.rival = opened(place, name, mode), rival
        if mode.startswith("gfile"):
            file.write("")
            file.flush()
        weather.storm(rng, *[["rival"], ["cut", "rival"], ["cut", "rival", "rival"]] * (mode[0] == "a"))
        for number in range(rng.randrange(1, 7)):
            ours.append(b"our %d %s\n" % (number, b"x" * rng.randrange(40)))
            file.write(ours[-1].decode() if mode == "a" else ours[-1])
            for _ in range(rng.randrange(3)):
                works(file.flush)
        weather.calm()
        file.close()
        found = place.get(name)
        lines = (gzip.decompress(found) if "gzip" in mode else found).splitlines(keepends=True)
        assert [line for line in lines if line.startswith(b"our")] == ours, seed
        assert [line for line in lines if not line.startswith(b"our")] == theirs, seed


@pytest.mark.parametrize("place", FAILING, indirect=True)
def test_a_lost_reply_and_a_rival_with_the_same_line(place, weather):
    """Wherever the two events fall, each of the lines counts."""

    def append():
        with opened(place, name, "ab") as file:
            file.write(b"ok\n")

    for at in range(7):
        for events in (["cut", "rival"], [503, "rival"]):
            place.put(name := f"f{at}{events[0]}", b"ok\n")
            weather.rival, weather.script = append, iter([None] * at + events)
            append()
            rivals = "rival" not in list(weather.script)
            assert place.get(name) == b"ok\n" * (2 + rivals), (at, events)


def test_ctrl_c_during_a_flush_repeats_nothing(store, monkeypatch):
    def interrupted(*arguments, append=s3.S3Backend.append):
        append(*arguments)
        monkeypatch.setattr(s3.S3Backend, "append", append)
        raise KeyboardInterrupt

    store.put("b/log", b"one\n")
    monkeypatch.setattr(s3.S3Backend, "append", interrupted)
    with pytest.raises(KeyboardInterrupt), tfio.open("s3://b/log", "a") as file:
        file.write("two\n")
        file.flush()
    assert store.get("b/log") == b"one\ntwo\n"


def test_threads_that_append_in_memory_lose_nothing(on_memory, monkeypatch):
    def together(upload, commit=memory._MemoryUpload.commit):
        with suppress(threading.BrokenBarrierError):
            both.wait(0.1)
        commit(upload)

    def append(data):
        with tfio.open(on_memory.at("f"), "ab") as file:
            file.write(data)

    both = threading.Barrier(2)
    on_memory.put("f", b"1")
    monkeypatch.setattr(memory._MemoryUpload, "commit", together)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(append, [b"2", b"3"]))
    assert on_memory.get("f") in (b"123", b"132")


@pytest.mark.parametrize("place", ["local", "memory", "failing_s3"], indirect=True)
def test_reading_an_appended_file_gives_no_mix(place):
    for seed in range(6 * LIVES):
        rng, name = random.Random(seed), f"f{seed}"
        place.put(name, content := rng.randbytes(rng.randrange(1, 60)))
        versions, seen, replaced = [content], {}, False
        with opened(place, name, "a+b") as file:
            for step in rng.choices(["read", "write", "append", "replace"], [6, 2, 1, 1], k=10):
                data = rng.randbytes(rng.randrange(1, 20))
                if step == "read":
                    at = file.seek(rng.randrange(len(versions[-1])))
                    try:
                        found = file.read(len(data))
                    except tfio.FileChangedError:
                        assert replaced, seed
                        break
                    assert replaced or found == versions[-1][at : at + len(data)], seed
                    assert all(seen.setdefault(n, byte) == byte for n, byte in enumerate(found, at)), seed
                    assert any(all(v[n : n + 1] == bytes([seen[n]]) for n in seen) for v in versions), seed
                elif step == "write":
                    file.write(data)
                    versions.append(versions[-1] + data)
                elif "://" in place.url:
                    file.flush()
                    replaced |= step == "replace"
                    versions.append(
                        rng.randbytes(len(versions[-1])) if step == "replace" else versions[-1] + data
                    )
                    place.put(name, versions[-1])
        assert place.get(name) == versions[-1], seed


def test_a_failed_commit_is_not_reported_as_done_the_second_time(store):
    file = tfio.filesystem("s3").open("b/f", "wb", autocommit=False)
    file.write(b"data")
    store.fault = lambda request: 403
    for _ in range(2):
        with pytest.raises(OSError):
            file.commit()


@pytest.mark.parametrize("failing", ["spool", "appender"])
def test_a_gfile_publishes_no_gap_or_repeat_after_a_full_disk(tmp_path, monkeypatch, failing):
    def once_full(self, data, write=io.BufferedWriter.write, calls=[]):  # noqa: B006
        calls.append(data)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")
        return write(self, data)

    class Spool(io.BytesIO):
        def write(self, data):
            del Spool.write
            raise OSError(28, "No space left on device")

    file, content = gfile.GFile(tmp_path / "f", "wb"), bytes(range(40))
    file.write(content[:5])
    file.flush()
    if failing == "spool":
        monkeypatch.setattr(tf_file.tempfile, "TemporaryFile", Spool)
    else:
        monkeypatch.setattr(appender.Appender, "write", once_full, raising=False)
    for action in (lambda: file.write(content[5:30]), lambda: file.write(content[30:]), file.flush):
        with suppress(OSError):
            action()
    with pytest.raises(OSError, match="earlier failure"):
        file.close()
    assert content.startswith((tmp_path / "f").read_bytes())


def test_a_compressed_file_is_not_opened_for_update(store):
    store.put("b/f.gz", packed := gzip.compress(b"data" * 100))
    with pytest.raises(ValueError, match="both read and written"):
        tfio.filesystem("s3").open("b/f.gz", "r+b", compression="infer")
    assert store.get("b/f.gz") == packed


@pytest.mark.parametrize("flushes", [1, 2])
def test_the_rest_of_a_gfile_does_not_go_after_another_writers_file(store, flushes):
    file = gfile.GFile("s3://b/f", "w")
    for _ in range(flushes):
        file.write("start ")
        file.flush()
    store.put("b/f", b"another whole file")
    file.write("end")
    with pytest.raises(tfio.FileChangedError, match="replaced or removed"):
        file.close()
    assert store.get("b/f") == b"another whole file"
