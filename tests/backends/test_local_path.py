"""`tfio.local_path`."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import tfio
from tests.backends.helpers import payload
from tfio.fs.local_copy import remove_unused_copies

DATA = payload(200_000)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.fixture
def copies(cache_dir):
    return lambda: list(cache_dir.glob("tfio-copies-v1/*"))


@pytest.mark.parametrize("place", ["memory", "s3", "gcs", "azure", "nginx", "hub", "sftp"], indirect=True)
def test_files_and_folders_keep_their_names_and_go_with_the_block(place, copies):
    files = {"config.json": b"{}", "sub dir/ü #1.bin": DATA, "empty": b""}
    for name, data in {**{f"model/{name}": data for name, data in files.items()}, "model2/x": b"x"}.items():
        place.put(name, data)
    for url in (place.at("model"), place.at("model/")):
        with tfio.local_path(url, storage_options=place.options) as path:
            assert (Path(path).name, contents(path)) == ("model", files)
    with tfio.local_path(place.at("model/config.json"), storage_options=place.options) as path:
        assert (Path(path).name, Path(path).read_bytes()) == ("config.json", b"{}")
    assert copies() == []


def test_a_local_path_is_given_as_it_is(tmp_path):
    with tfio.local_path(tmp_path) as path:
        assert path == str(tmp_path)
    assert tmp_path.exists()
    with pytest.raises(FileNotFoundError), tfio.local_path(tmp_path / "missing"):
        pass


def test_a_second_copy_comes_from_the_cache_until_the_file_changes(store):
    url = store.put("b/f", DATA)
    for _ in range(2):
        with tfio.local_path(url) as path:
            assert Path(path).read_bytes() == DATA
    assert store.counts["bytes_sent"] == len(DATA)
    with tfio.local_path(url) as old, tfio.local_path(store.put("b/f", DATA[::-1])) as new:
        assert (Path(old).read_bytes(), Path(new).read_bytes()) == (DATA, DATA[::-1])


def test_users_at_the_same_time_share_one_copy(store, copies):
    def use(_):
        with tfio.local_path(url) as path:
            together.wait(20)
            return path, Path(path).read_bytes()

    url, together = store.put("b/f", DATA), Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        [(_, data)] = set(pool.map(use, range(4)))
    assert (data, copies()) == (DATA, [])


def test_an_exception_or_a_failed_download_leaves_nothing(store, copies):
    store.put("b/d/f", DATA)
    store.fault = lambda request: 403 if request.method == "GET" else None
    with pytest.raises(PermissionError), tfio.local_path("s3://b/d"):
        pass
    assert copies() == []
    store.fault = None
    with pytest.raises(tfio.FileChangedError, match="mine"), tfio.local_path("s3://b/d"):
        raise tfio.FileChangedError("mine")
    assert copies() == []


def test_a_folder_that_changes_while_it_is_copied_is_copied_again(store):
    def overwrite(request):
        if request.method == "GET":
            store.fault = None
            store.put("b/d/f", b"new")

    store.put("b/d/f", b"old")
    store.fault = overwrite
    with tfio.local_path("s3://b/d") as path:
        assert contents(path) == {"f": b"new"}


@pytest.mark.parametrize("clean_up", ["the next call", "on request"])
def test_a_copy_is_kept_while_its_process_lives_and_removed_after_a_kill(site, copies, clean_up):
    def sweep():
        if clean_up == "on request":
            return remove_unused_copies()
        with tfio.local_path(site.put("other", b"x")):
            pass

    script = "import sys, tfio\nwith tfio.local_path(sys.argv[1]) as path: print(path, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, site.put("f", DATA)], **pipes) as holder:
        path = Path(holder.stdout.readline().strip())
        sweep()
        assert path.read_bytes() == DATA
        holder.send_signal(signal.SIGKILL)
        holder.wait()
    assert path.exists()
    sweep()
    assert copies() == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_leaves_the_block_does_not_remove_the_copy(store):
    with (block := tfio.local_path(store.put("b/f", DATA))) as path:
        if not (pid := os.fork()):
            try:
                block.__exit__(None, None, None)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        assert Path(path).read_bytes() == DATA


@pytest.mark.parametrize(
    "keys", [["../../../../../escaped"], ["a/../b"], ["/escaped"], ["./a"], ["a", "a/b"]]
)
def test_keys_that_are_no_paths_inside_the_folder_are_refused(store, cache_dir, copies, keys):
    for key in keys:
        store.put(f"b/d/{key}", b"x")
    with pytest.raises(OSError, match=r"cannot be a path|name of another file"), tfio.local_path("s3://b/d"):
        pass
    assert copies() == list(cache_dir.parent.rglob("escaped")) == []


def test_an_escaped_slash_in_a_url_is_no_way_out(site, cache_dir):
    site.put("../../../../escaped", DATA)
    with tfio.local_path(f"{site.url}/..%2F..%2F..%2F..%2Fescaped") as path:
        assert Path(path).resolve().is_relative_to(cache_dir.resolve() / "tfio-copies-v1")


def test_a_copy_that_would_not_fit_is_refused_before_it_starts(store, monkeypatch):
    usage = shutil.disk_usage(".")._replace(total=10**6, free=len(DATA))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=f"needs {len(DATA)} bytes"), tfio.local_path(store.put("b/f", DATA)):
        pass
    assert store.counts["GET"] == 0


def test_a_folder_of_copies_that_is_not_private_is_not_used(store, cache_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "elsewhere").mkdir(0o700)
    cache_dir.mkdir()
    (cache_dir / "tfio-copies-v1").symlink_to(tmp_path / "elsewhere")
    with tfio.local_path(store.put("b/f", DATA)) as path:
        assert Path(path).is_relative_to(tmp_path / f"tfio-copies-v1-{os.geteuid()}")
        assert Path(path).stat().st_mode & 0o777 == 0o400
