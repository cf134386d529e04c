"""Random copies, moves and removals among awkward names, against a dict; and what is remembered of them."""

import os
import random
import shutil
import uuid
from contextlib import suppress
from fnmatch import fnmatchcase
from types import SimpleNamespace

import fsspec
import pytest

import tfio
from tfio import gfile
from tfio.cli import files as commands
from tfio.fs.backends import local
from tfio.fs.backends.s3 import S3Backend
from tfio.fs.storage import Storage

LIVES = int(os.environ.get("TFIO_TEST_LIVES", 12))
NAMES = ["a", "a", "a", "a", "ab", "a b", "a*", "[a]", "c:"]


@pytest.fixture(params=["local", "memory", "s3"])
def tree(request, tmp_path):
    """A folder, with ways to fill and read it that do not go through tfio."""
    if request.param == "s3":
        store = request.getfixturevalue("store")

        def fill(files):
            store.objects.clear()
            for name, data in files.items():
                store.put(f"b/top/{name}", data)

        def content():
            return {key[4:]: data for _, key in list(store.objects) if (data := store.get(f"b/{key}"))}

        return SimpleNamespace(url="s3://b/top", protocol="s3", fill=fill, content=content, store=store)
    protocol = "file" if request.param == "local" else "memory"
    top = str(tmp_path / "top") if protocol == "file" else f"/{uuid.uuid4().hex}"
    fs = fsspec.filesystem(protocol)

    def clear():
        shutil.rmtree(top, ignore_errors=True) if protocol == "file" else None
        Storage().remove_tree(f"memory:/{top}", missing_ok=True)

    def fill(files):
        clear()
        for name, data in files.items():
            if not name.endswith("/") and not any(other.startswith(name + "/") for other in files):
                fs.makedirs(os.path.dirname(f"{top}/{name}"), exist_ok=True)
                fs.pipe_file(f"{top}/{name}", data)

    def content():
        names = fs.find(top) if protocol == "file" else [n for n in fs.store if n.startswith(top + "/")]
        return {name[len(top) + 1 :]: fs.cat_file(name) for name in names}

    request.addfinalizer(clear)
    url = top if protocol == "file" else f"memory:/{top}"
    return SimpleNamespace(url=url, protocol=protocol, fill=fill, content=content)


def any_name(rng, deepest=3):
    return "/".join(rng.choices(NAMES, k=rng.randint(1, deepest)))


def covered(given, files):
    """The files that an argument can mean."""
    folder = given.rstrip("/")
    exact = {name for name in files if name == given or name.startswith(folder + "/")}
    if exact:
        return exact
    depth = folder.count("/") + 1
    return {name for name in files if fnmatchcase("/".join(name.split("/")[:depth]), folder)}


def operations(tree, sources, target):
    fs, one = tfio.filesystem(tree.protocol), sources[0] if len(sources) == 1 else sources
    return {
        "cp command": lambda: commands.cp([*sources, target], recursive=True),
        "mv command": lambda: commands.mv([*sources, target], recursive=True),
        "rm command": lambda: commands.rm(sources, recursive=True),
        "cp fsspec": lambda: fs.copy(one, target, recursive=True),
        "mv fsspec": lambda: fs.mv(one, target, recursive=True),
        "mv fsspec to a depth": lambda: fs.mv(one, target, recursive=True, maxdepth=2),
        "mv fsspec in pairs": lambda: fs.mv(sources, [*sources[1:], target]),
        "rm fsspec": lambda: fs.rm(one, recursive=True),
        "rm fsspec files": lambda: fs.rm(one),
        "rm fsspec to a depth": lambda: fs.rm(one, recursive=True, maxdepth=1),
        "cp gfile": lambda: gfile.copy(sources[0], target, overwrite=True),
        "mv gfile": lambda: gfile.rename(sources[0], target, overwrite=True),
        "rm gfile": lambda: gfile.rmtree(sources[0]),
    }


def test_nothing_is_lost_that_was_not_named(tree):
    for seed in range(8 * LIVES):
        rng = random.Random(seed)
        tree.fill({any_name(rng, 4) + "/" * (rng.random() < 0.05): b"%d" % n for n in range(8)})
        before = tree.content()
        known = ["/".join(name.split("/")[: rng.randint(1, 3)]).rstrip("/") for name in before] or ["a"]
        *sources, target = (
            rng.choice([*known, any_name(rng, 2), "a/*", "*"]) + "/" * (rng.random() < 0.3)
            for _ in range(rng.choice([2, 2, 3]))
        )
        urls = [f"{tree.url}/{name}" for name in (*sources, target)]
        verb, operation = rng.choice(list(operations(tree, urls[:-1], urls[-1]).items()))
        done = False
        with suppress(OSError):
            operation()
            done = True
        after, story = tree.content(), (seed, verb, sources, target, before)
        sources = sources[:1] if "gfile" in verb else sources
        loose = tree.protocol != "s3" or (
            verb != "rm fsspec" and "fsspec" in verb
        )  # A last slash is dropped.
        named = {name for given in sources for name in covered(given, before)}
        meant = named | {name for given in sources if loose for name in covered(given.rstrip("/"), before)}
        targets = [target, *sources[1:]] if "pairs" in verb else [target]
        assert set(after.values()) <= set(before.values()), story
        for name, data in before.items():
            if after.get(name) == data:
                continue
            replaced = name in after and any(f"{name}/".startswith(t.rstrip("/") + "/") for t in targets)
            assert (replaced and verb[:2] != "rm") or (name in meant and verb[:2] != "cp"), (name, story)
            if (
                name in named
                and verb[:2] != "rm"
                and not (replaced and not surely_taken(verb, name, sources))
            ):
                assert data in after.values(), (name, story)
        if done and verb in ("rm command", "rm fsspec"):
            assert not set(sources) & {name for name in after if not name.endswith("/")}, story


def surely_taken(verb, name, sources):
    """Whether a source file is copied or moved, so that its content must be found afterwards."""
    return "depth" not in verb and any(name == s or (name.startswith(s) and s.endswith("/")) for s in sources)


@pytest.mark.parametrize("remove", ["command", "fsspec", "pattern"])
def test_a_last_slash_spares_the_file_of_that_name(store, cli, remove):
    for key in ("d", "d/x"):
        store.put(f"b/{key}", b"data")
    if remove == "fsspec":
        tfio.filesystem("s3").rm("b/d/", recursive=True)
    else:
        cli("rm", "-r", "s3://b/d/" if remove == "command" else "s3://b/d*/")
    assert list(store.objects) == [("b", "d")]


def test_moving_a_folder_spares_what_was_not_copied(store, cli):
    for key in ("d", "d/x", "d/odd/"):
        store.put(f"b/{key}", b"data")
    assert cli("mv", "-r", "s3://b/d/", "s3://b/e").status == 0
    assert sorted(key for _, key in store.objects) == ["d", "d/odd/", "e/x"]


def test_moves_that_would_replace_each_others_files_are_refused(tree):
    files = {"x/d/f": b"1", "y/d/f": b"2", "d/d/f": b"3", "d/f": b"4"}
    tree.fill(files)
    x, y, d = (f"{tree.url}/{name}" for name in "xyd")
    for refused in (
        lambda: commands.mv([f"{x}/d", f"{y}/d", f"{tree.url}/new/"], recursive=True),
        lambda: commands.mv([f"{d}/", tree.url], recursive=True),
        lambda: commands.cp([f"{d}/", tree.url], recursive=True),
        lambda: tfio.filesystem(tree.protocol).mv([f"{d}/f", f"{x}/d/f"], [f"{x}/d/f", f"{d}/f"]),
    ):
        with pytest.raises(OSError, match=r"same name|moved away|both a source"):
            refused()
        assert tree.content() == files


def trusting(tree):
    return {"rule": [{"prefix": tree.url, "cache": True, "stat_max_age": "never"}]}


@pytest.mark.parametrize("tree", ["local", "s3"], indirect=True)
def test_nothing_outdated_is_remembered(tree, monkeypatch):
    monkeypatch.setattr(local, "SETTLE_SECONDS", -1)
    config = trusting(tree)
    storages = [Storage(config), Storage({**config, "cache": {"memory_size": "1MiB"}})]
    for seed in range(max(1, LIVES // 4)):
        rng, top = random.Random(seed), f"{tree.url}/{seed}"
        names = [f"{folder}/{name}" for folder in ("d", "d/e", "c:") for name in "xy"]
        log = storages[0].open(f"{top}/log", "ab")
        log.flush()
        for step in range(12):
            storage, data = rng.choice(storages), b"%d" % step * (step + 1)
            one, other = (f"{top}/{name}" for name in rng.sample(rng.choice([names, ["d", "d/e", "c:"]]), 2))
            with suppress(OSError):
                match rng.randrange(9):
                    case 0:
                        storage.remove_tree(one)
                    case 1:
                        storage.copy(one, other)
                    case 2:
                        storage.move(one, other)
                    case 3:
                        gfile.rename(one, other, overwrite=True, config=config)
                    case 4:
                        log.write(data)
                        log.flush()
                    case _:
                        with storage.open(f"{top}/{rng.choice(names)}", rng.choice(["wb", "ab"])) as file:
                            file.write(data)
            for reader in storages:
                truth = {entry.url: entry.size for entry in Storage().listing(top, recursive=True)}
                listed = reader.listing(top, recursive=True, remembered=True)
                assert {entry.url: entry.size for entry in listed} == truth, (seed, step)
                for name in [*names, "log"]:
                    found = None
                    with suppress(FileNotFoundError):
                        found = reader.read_bytes(f"{top}/{name}")
                    assert (found or None) == (tree.content().get(f"{seed}/{name}") or None), (
                        seed,
                        step,
                        name,
                    )
        log.close()


TRUSTING = {"cache": {"stat_max_age": "never"}}


def test_a_stat_that_a_write_overtook_is_not_remembered(store, monkeypatch):
    def overtaken(backend, url, head=S3Backend.head):
        entry = head(backend, url)
        monkeypatch.setattr(S3Backend, "head", head)
        Storage().write_bytes(url, b"longer")
        return entry

    store.put("b/f", b"old")
    monkeypatch.setattr(S3Backend, "head", overtaken)
    assert [Storage(TRUSTING).stat("s3://b/f").size for _ in range(2)] == [3, 6]


def test_a_copy_whose_reply_was_lost_is_seen(store, monkeypatch):
    def unanswered(*arguments, copy=S3Backend.copy):
        copy(*arguments)
        raise ConnectionError

    storage = Storage(TRUSTING)
    assert storage.read_bytes(store.put("b/f", b"old")) == b"old"
    monkeypatch.setattr(S3Backend, "copy", unanswered)
    with pytest.raises(ConnectionError):
        storage.copy(store.put("b/g", b"new"), "s3://b/f")
    assert storage.read_bytes("s3://b/f") == b"new"


def test_a_removal_whose_reply_was_lost_is_seen(store, monkeypatch):
    def unanswered(*arguments, remove=S3Backend.remove_many):
        remove(*arguments)
        raise ConnectionError

    storage = Storage(TRUSTING)
    assert storage.read_bytes(store.put("b/d/f", b"old")) == b"old"
    monkeypatch.setattr(S3Backend, "remove_many", unanswered)
    with pytest.raises(ConnectionError):
        storage.remove_tree("s3://b/d")
    with pytest.raises(FileNotFoundError):
        storage.read_bytes("s3://b/d/f")


def test_empty_folders_come_and_go_in_remembered_listings(store):
    storage = Storage(TRUSTING)
    store.put("b/d/f", b"data")
    for change, names in [(storage.exists, "f"), (storage.makedirs, "ef"), (storage.remove_folder, "f")]:
        change("s3://b/d/e")
        assert [entry.name for entry in storage.listing("s3://b/d", remembered=True)] == list(names)
