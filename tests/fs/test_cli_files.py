"""`tfio ls`, `cat`, `cp`, `mv`, `rm` and `stat`."""

import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

from tests.fs.test_storage import files, fill
from tfio.cli.files import _complete

TFIO = [sys.executable, "-m", "tfio"]


def test_ls_and_stat(cli, storage, root):
    fill(storage, root, "a.txt", "d/b.txt", "d/e/c")
    assert cli("ls", root).out.split() == [f"{root}/a.txt", f"{root}/d/"]
    assert cli("ls", "-r", f"{root}/d").out.split() == [f"{root}/d/b.txt", f"{root}/d/e/c"]
    assert cli("ls", f"{root}/d/*").out.split() == [f"{root}/d/b.txt", f"{root}/d/e/"]
    assert cli("ls", "-l", f"{root}/a.txt").out.splitlines()[1].split()[:2] == ["5", "B"]
    listed = json.loads(cli("ls", "--json", root).out)
    assert [(row["type"], row["size"]) for row in listed] == [("file", 5), ("folder", None)]
    assert json.loads(cli("stat", "--json", f"{root}/a.txt").out) == listed[:1]
    assert listed[0]["signature"] in cli("stat", f"{root}/a.txt").out


def test_names_stay_text(cli, store):
    store.put("b/\x1b[31m\n[b]x", b"")
    assert cli("ls", "s3://b").out == "s3://b/\\x1b[31m\\n[b]x\n"


def test_cat_and_standard_streams(cli, storage, root, monkeypatch):
    fill(storage, root, "a1", "a2", "a[1]")
    assert cli("cat", f"{root}/a?", f"{root}/a[1]").out == "a1a2a[1]"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"piped")))
    cli("cp", "-", f"{root}/in")
    assert cli("cp", f"{root}/in", "-").out == "piped"


@pytest.mark.parametrize("command", ["cp", "mv"])
@pytest.mark.parametrize(
    ("sources", "target", "arrived"),
    [
        (["a"], "new", ["new"]),
        (["a"], "new/", ["new/a"]),
        (["a"], "old", ["old/a"]),
        (["a*"], "new", ["new/a"]),
        (["a", "d/x"], "new", ["new/a", "new/x"]),
        (["d"], "new", ["new/e/y", "new/x"]),
        (["d"], "old", ["old/d/e/y", "old/d/x"]),
        (["d/"], "old", ["old/e/y", "old/x"]),
    ],
)
def test_where_files_go(cli, storage, root, command, sources, target, arrived):
    before = ["a", "d/x", "d/e/y", "old/kept"]
    fill(storage, root, *before)
    done = cli(command, "-r", *(f"{root}/{name}" for name in [*sources, target]))
    assert (done.status, done.out, done.err) == (0, "", "")
    moved = {storage.read_bytes(f"{root}/{name}").decode() for name in arrived} if command == "mv" else set()
    assert files(storage, root) == sorted({*before, *arrived} - moved)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ls @missing", "No such file"),
        ("ls @z*", "nothing matches"),
        ("cat @d", "Is a directory"),
        ("cp @a", "one source and a target"),
        ("cp @d @new", "pass -r"),
        ("cp @a @a", "the same"),
        ("cp @a @missing @new/", "No such file"),
        ("cp -r @d @d/e", "inside itself"),
        ("cp -r @d @a", "is a file"),
        ("mv @a @d/a @new/", "same name"),
        ("mv @d/a @d", "the same"),
        ("mv -r @d @d/e", "inside itself"),
        ("rm @a @d", "pass -r"),
        ("rm @a @missing", "No such file"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(cli, storage, root, arguments, message):
    fill(storage, root, "a", "d/a")
    done = cli(*(word.replace("@", f"{root}/") for word in arguments.split()))
    assert (done.status, done.out, done.err.count("\n")) == (1, "", 1) and message in done.err
    assert files(storage, root) == ["a", "d/a"]


def test_rm(cli, storage, root):
    fill(storage, root, "a1", "a[1]", "b1", "b2", "d/x", "dd/x")
    assert cli("rm", "-r", "--dry-run", f"{root}/d").out.split() == [f"{root}/d/x", f"{root}/d"]
    assert len(files(storage, root)) == 6
    assert cli("rm", "-rf", *(f"{root}/{name}" for name in ("a[1]", "b*", "d", "missing"))).status == 0
    assert files(storage, root) == ["a1", "dd/x"]


def test_rm_guards_buckets_dots_and_links(cli, store, tmp_path, monkeypatch):
    store.put("b/f", b"")
    assert "--yes" in cli("rm", "-r", "s3://b/").err and store.objects
    assert cli("rm", "-r", "--yes", "s3://b").status == 0 and not store.objects and "b" in store.buckets
    (tmp_path / "real").mkdir()
    (tmp_path / "real/f").touch()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path)
    assert [cli("rm", "-r", name).status for name in (".", "real/..", "", "link/")] == [1, 1, 1, 0]
    assert [path.name for path in tmp_path.rglob("*")] == ["real", "f"]


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/x", "./x", ".."])
@pytest.mark.parametrize(
    "arguments", [("cp", "-r", "s3://b/d"), ("mv", "-r", "s3://b/d"), ("cp", "-r", "s3://b/d/**")]
)
def test_keys_cannot_leave_the_target_folder(cli, store, tmp_path, key, arguments):
    store.put(f"b/d/{key}", b"data")
    store.put("b/d/-fine", b"data")
    done = cli(*arguments, tmp_path / "one/two")
    assert done.status == 1 and "cannot be a path within" in done.err
    assert (list(tmp_path.iterdir()), len(store.objects)) == ([], 2)


def test_a_download_takes_one_request_for_each_file(cli, store, tmp_path):
    for number in range(30):
        store.put(f"b/d/{number % 3}/{number}", b"%d" % number)
    assert cli("cp", "-r", "s3://b/d/", tmp_path).status == 0
    assert store.counts["requests"] - store.counts["LIST"] == 30
    assert [(tmp_path / f"{n % 3}/{n}").read_text() for n in range(30)] == list(map(str, range(30)))


def test_completion(store, tmp_path, monkeypatch):
    for key in ("data/x", "date.txt", "dat$(x)", "other"):
        store.put(f"b/{key}", b"")
    assert _complete("s3://b/dat") == ["s3://b/data/", "s3://b/date.txt"]
    assert _complete("s3://missing/") == []
    (tmp_path / "here").touch()
    env = {
        **os.environ,
        "_TFIO_COMPLETE": "complete_bash",
        "COMP_WORDS": f"tfio cat {tmp_path}/h",
        "COMP_CWORD": "2",
    }
    assert subprocess.run(TFIO, env=env, capture_output=True, text=True).stdout == f"{tmp_path}/here\n"


@pytest.mark.parametrize("command", ["cat", "ls"])
def test_a_closed_pipe_is_quiet(tmp_path, command):
    (tmp_path / "f").write_bytes(b"data")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*TFIO, command, tmp_path / "f"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""


def test_a_terminal_gets_a_progress_bar(cli, tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(bytes(2048))
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(ours, "rb", 0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        cli("cp", tmp_path / "f", tmp_path / "g")
        assert b"copying" in screen.read(4096)


@pytest.mark.parametrize("command", ["cat", "down", "up"])
def test_ctrl_c_does_not_wait_for_a_stalled_store(store, tmp_path, command):
    for name in "fg":
        store.put(f"b/d/{name}", bytes(3 << 20))
        (tmp_path / name).write_bytes(bytes(9 << 20))
    stalled, over = threading.Event(), threading.Event()

    def stall(request):
        if request.method in ("GET", "PUT"):
            stalled.set()
            over.wait(60)
            return "reset"

    store.fault = stall
    arguments = {
        "cat": ["cat", "s3://b/d/f"],
        "down": ["cp", "-r", "s3://b/d", tmp_path / "down"],
        "up": ["mv", tmp_path / "f", "s3://b/up/"],
    }
    with subprocess.Popen(
        [*TFIO, *arguments[command]], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert stalled.wait(60)
            child.send_signal(signal.SIGINT)
            output = child.communicate(timeout=10)  # Sooner than any request gives up.
        finally:
            child.kill()
            over.set()
    assert (child.returncode, output) == (130, (b"", b""))
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["f", "g"]
    assert (len(store.objects), store.uploads) == (2, {})
