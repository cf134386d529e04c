"""Listing, removing, copying and moving mean the same on every store."""

import os

import pytest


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
