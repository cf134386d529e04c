"""Listing, removing, copying and moving mean the same on every store."""

import os

import pytest

import tfio
from tfio.fs import caches
from tfio.fs.storage import Storage


def fill(storage, root, *names):
    for name in names:
        storage.write_bytes(f"{root}/{name}", name.encode())


def names(entries, root):
    return [entry.url[len(root) + 1 :] + "/" * entry.is_dir for entry in entries]


def files(storage, root):
    return names(storage.listing(root, recursive=True), root)


@pytest.mark.parametrize("size", [0, 1, 8 << 20, (17 << 20) + 5])
def test_written_files_read_back(storage, root, size):
    data = os.urandom(size)
    storage.write_bytes(f"{root}/a/whole", data)
    with storage.writer(f"{root}/b/pieces") as file:
        for start in range(0, size, 3_000_001):
            file.write(data[start : start + 3_000_001])
        assert file.tell() == size
    assert storage.read_bytes(f"{root}/a/whole") == data == storage.read_bytes(f"{root}/b/pieces")


def test_exclusive_writes_replace_nothing(storage, root):
    late = storage.writer(f"{root}/f", exclusive=True)
    storage.write_bytes(f"{root}/f", b"first", exclusive=True)
    for attempt in (
        late.close,
        lambda: storage.write_bytes(f"{root}/f", b"", exclusive=True),
        lambda: storage.writer(f"{root}/f", exclusive=True),
    ):
        with pytest.raises(FileExistsError):
            attempt()
    assert storage.read_bytes(f"{root}/f") == b"first"


def test_appending(storage, root):
    for line in (b"one", b"two"):
        with storage.writer(f"{root}/logs/f", append=True) as file:
            file.write(line)
    assert storage.read_bytes(f"{root}/logs/f") == b"onetwo"


def test_listings_and_globs(storage, root):
    fill(storage, root, "a1", "a2", "b[1]", "d/x", "d/e/y", "dd/x")
    storage.makedirs(f"{root}/empty")
    assert names(storage.listing(root), root) == ["a1", "a2", "b[1]", "d/", "dd/", "empty/"]
    assert files(storage, root) == ["a1", "a2", "b[1]", "d/e/y", "d/x", "dd/x"]
    assert storage.listing(f"{root}/empty") == []
    for pattern, expected in {
        "a?": ["a1", "a2"],
        "b[[]1]": ["b[1]"],
        "*/x": ["d/x", "dd/x"],
        "d/**": ["d/e/", "d/e/y", "d/x"],
        "**/y": ["d/e/y"],
        "d*/": ["d/", "dd/"],
        "missing/*": [],
        "a1": ["a1"],
    }.items():
        assert names(storage.glob(f"{root}/{pattern}"), root) == expected
    for recursive in (False, True):
        with pytest.raises(FileNotFoundError):
            storage.listing(f"{root}/missing", recursive=recursive)
        with pytest.raises(NotADirectoryError):
            storage.listing(f"{root}/a1", recursive=recursive)


def test_removal_takes_names_literally(storage, root):
    fill(storage, root, "a*", "ab", "d[0-9]/x", "d1/x", "d1x", "q?versionId=1", "q")
    storage.remove(f"{root}/a*")
    storage.remove_tree(f"{root}/d[0-9]")
    storage.remove_many([f"{root}/q?versionId=1", f"{root}/missing"])
    assert files(storage, root) == ["ab", "d1/x", "d1x", "q"]
    with pytest.raises(IsADirectoryError):
        storage.remove(f"{root}/d1")
    with pytest.raises(FileNotFoundError):
        storage.remove(f"{root}/missing")
    storage.remove_tree(f"{root}/d1")
    assert files(storage, root) == ["ab", "d1x", "q"]


def test_copying_and_moving(storage, root, tmp_path):
    fill(storage, root, "d/x", "d/e/y")
    storage.copy(f"{root}/d/x", f"{root}/new/x")
    storage.copy(f"{root}/d", tmp_path / "down")
    storage.move(tmp_path / "down", f"{root}/up")
    storage.move(f"{root}/d", f"{root}/moved")
    storage.move(f"{root}/new/x", f"{root}/x")
    assert files(storage, root) == ["moved/e/y", "moved/x", "up/e/y", "up/x", "x"]
    assert storage.read_bytes(f"{root}/up/e/y") == b"d/e/y"
    assert not (tmp_path / "down").exists()


def test_a_listing_sees_another_clients_changes(storage, store):
    store.put("b/d/old", b"one")
    fs = tfio.filesystem("s3")
    assert (fs.ls("b/d", detail=False), fs.exists("b/d/new"), fs.cat("b/d/old")) == (
        ["b/d/old"],
        False,
        b"one",
    )
    signature = fs.info("b/d/old")["signature"]
    store.put("b/d/new", b"")
    store.put("b/d/old", b"two")
    assert fs.ls("b/d", detail=False) == fs.glob("b/d/*") == fs.find("b/d") == ["b/d/new", "b/d/old"]
    assert (
        fs.exists("b/d/new") and fs.cat("b/d/old") == b"two" and fs.info("b/d/old")["signature"] != signature
    )


def test_s3_keys_are_listed_exactly(storage, s3):
    keys = sorted(["a b", "a+b", "100%25", "é/日本", "<&>", "q?x#y", " edge "])
    fill(storage, s3, *keys)
    listed = storage.listing(s3, recursive=True)
    assert names(listed, s3) == keys and [storage.read_bytes(entry).decode() for entry in listed] == keys
    assert listed == [storage.stat(entry.url) for entry in listed]
    storage.remove_tree(s3)
    assert storage.listing(s3) == []


def test_folder_markers_are_folders(storage, store):
    for key in ("d/", "d/e/", "d/f"):
        store.put(f"b/{key}", b"")
    assert names(storage.listing("s3://b/d"), "s3://b/d") == ["e/", "f"]
    assert files(storage, "s3://b") == ["d/f"] and storage.stat("s3://b/d/e").is_dir
    with pytest.raises(OSError, match="not empty"):
        storage.remove_folder("s3://b/d")
    storage.remove_folder("s3://b/d/e")
    storage.move("s3://b/d", "s3://b/moved")
    assert list(store.objects) == [("b", "moved/f")]


def test_large_listings_take_few_requests(storage, store):
    for number in range(2500):
        store.publish("b", f"d/{number % 200}/{number}", [])
    store.publish("b", "d/other", [])
    assert len(storage.glob("s3://b/d/*/*5")) == 250 and store.counts["requests"] <= 5
    store.log.clear()
    assert len(storage.glob("s3://b/d/oth*")) == 1 and [r.query["prefix"] for r in store.log] == ["d/oth"]
    store.counts.clear()
    storage.remove_tree("s3://b/d")
    assert not store.objects and store.counts["requests"] <= 10


def test_refusals_are_not_taken_for_absence(storage, store):
    store.put("b/f", b"")
    store.fault = lambda request: 403
    fs = tfio.filesystem("s3")
    for ask in (storage.exists, storage.listing, storage.remove, fs.exists, fs.isfile, fs.find):
        with pytest.raises(PermissionError, match="s3://b/f"):
            ask("s3://b/f")
    with pytest.raises(PermissionError):
        storage.glob("s3://b/*")


def test_links_are_listed_but_never_removed_through(storage, tmp_path):
    fill(storage, tmp_path, "outside/kept", "d/f")
    for name, target in {"link": "../outside", "loop": ".", "broken": "nowhere"}.items():
        (tmp_path / "d" / name).symlink_to(target)
    assert files(storage, f"{tmp_path}/d") == ["broken", "f", "link/kept"]
    with pytest.raises(FileNotFoundError):
        storage.move(tmp_path / "d", f"memory://{tmp_path.name}")
    (tmp_path / "d/broken").unlink()
    storage.move(tmp_path / "d", f"memory://{tmp_path.name}")
    assert files(storage, str(tmp_path)) == ["outside/kept"]


def test_wildcards_in_the_working_folder_are_not_a_pattern(storage, tmp_path, monkeypatch):
    fill(storage, tmp_path, "run[1]/a.txt", "run1/b.txt")
    monkeypatch.chdir(tmp_path / "run[1]")
    assert [entry.name for entry in storage.glob("*.txt") + storage.glob("a.txt")] == ["a.txt", "a.txt"]


def test_a_move_keeps_a_source_that_was_written_meanwhile(storage, store, tmp_path):
    store.put("b/d/f", b"data")
    with pytest.raises(tfio.FileChangedError, match="late was written during the move"):
        storage.move("s3://b/d", tmp_path / "d", progress=lambda _: store.put("b/d/late", b""))
    assert len(store.objects) == 2


def test_a_copy_uses_the_cache_without_filling_it(storage, store, tmp_path):
    data = os.urandom(3_000_000)
    store.put("b/f", data)
    for name, downloads in (("cold", 1), ("again", 2), ("warm", 3)):
        if name == "warm":
            storage.read_bytes("s3://b/f")
        storage.copy("s3://b/f", tmp_path / name)
        assert ((tmp_path / name).read_bytes(), store.counts["bytes_sent"]) == (data, downloads * len(data))


TRUSTING = {"cache": {"stat_max_age": "never"}}


def test_own_changes_are_seen_whatever_stat_max_age_says(store):
    trusting, other = Storage(TRUSTING), Storage()

    def seen():
        listed = trusting.glob("s3://b/d/**/*.txt", remembered=True)
        return {entry.name: trusting.read_bytes(entry.url) for entry in listed}

    other.write_bytes("s3://b/d/e/a.txt", b"1")
    assert seen() == {"a.txt": b"1"}
    other.write_bytes("s3://b/d/e/a.txt", b"2")
    assert seen() == {"a.txt": b"2"}
    other.move("s3://b/d/e/a.txt", "s3://b/d/e/b.txt")
    assert seen() == {"b.txt": b"2"}
    with other.writer("s3://b/d/e/b.txt", append=True) as file:
        file.write(b"3")
    assert seen() == {"b.txt": b"23"}
    other.remove_tree("s3://b/d")
    assert seen() == {}
    for name in "ab":
        with pytest.raises(FileNotFoundError):
            trusting.stat(f"s3://b/d/e/{name}.txt")


def test_remembered_listings_work_offline(store):
    store.put("b/d/f", b"data")

    def read_all():
        caches._caches.clear()  # As in a new process.
        storage = Storage(TRUSTING)
        found = storage.glob("s3://b/d/*", remembered=True) + storage.glob("s3://b/d/f", remembered=True)
        found += storage.listing("s3://b/d", recursive=True, remembered=True)
        return [storage.read_bytes(entry) for entry in found]

    assert read_all() == [b"data"] * 3
    store.put("b/d/g", b"more")
    store.counts.clear()
    assert read_all() == [b"data"] * 3 and not store.counts
    assert (
        len(Storage(TRUSTING).glob("s3://b/d/*")) == len(Storage().glob("s3://b/d/*", remembered=True)) == 2
    )


def test_a_remembered_listing_goes_when_a_file_in_it_has_changed(store):
    storage = Storage(TRUSTING)
    store.put("b/d/f", b"old")
    [entry] = storage.listing("s3://b/d", remembered=True)
    store.put("b/d/f", b"new")
    with pytest.raises(tfio.FileChangedError):
        storage.read_bytes(entry)
    assert storage.read_bytes(storage.listing("s3://b/d", remembered=True)[0]) == b"new"


def test_an_unusable_cache_fails_no_write(store, tmp_path):
    (tmp_path / "file").touch()
    storage = Storage({"cache": {"directory": f"{tmp_path}/file/cache", "stat_max_age": "never"}})
    for data in (b"one", b"two"):
        storage.write_bytes("s3://b/f", data)
        assert storage.read_bytes("s3://b/f") == data
