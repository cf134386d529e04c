"""The same random operations on `tf.io.gfile` and on `tfio.gfile` give the same results and files."""

import errno
import os
import random
import uuid
from pathlib import Path

import pytest

from tfio import gfile

NAMES = ["a", "b", "c.txt", ".h", "x[1]", "ü z"]
PATTERNS = [
    "*",
    "**",
    "?",
    "a",
    "*.txt",
    "[ab]",
    "[^a]",
    "[!a-b]*",
    r"x\[1\]",
    "x[1]",
    "x[[]*",
    "[[:alpha:]]",
]
TEXTS = ["", "a", "two\nlines\n", "no end", "é€\n", "\n\n", "dos\r\nmac\r"]


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def tensorflow_name(error):
    """The map that docs/migrating.md gives."""
    return {
        errno.ENOENT: "NotFoundError",
        errno.EEXIST: "AlreadyExistsError",
        errno.EACCES: "PermissionDeniedError",
        errno.EISDIR: "FailedPreconditionError",
        errno.ENOTDIR: "FailedPreconditionError",
        errno.ENOTEMPTY: "FailedPreconditionError",
        errno.EINVAL: "InvalidArgumentError",
        errno.ERANGE: "OutOfRangeError",
    }[error.errno]


def outcome(tf, action, *arguments):
    try:
        return action(*arguments)
    except tf.errors.OpError as error:
        return type(error).__name__
    except OSError as error:
        return tensorflow_name(error)


def snapshot(api, root):
    """Each file's bytes, and None for each folder."""
    found = {}
    for folder, folders, files in api.walk(root):
        found |= {f"{folder}/{name}".removeprefix(root): None for name in folders}
        for name in files:
            with api.GFile(f"{folder}/{name}", "rb") as file:
                found[f"{folder}/{name}".removeprefix(root)] = file.read()
    return found


def perform(api, root, verb, path, other, flag, text):
    url, target = f"{root}/{path}", f"{root}/{other}"
    match verb:
        case "w" | "a":
            with api.GFile(url, verb) as file:
                return file.write(text) if text else None
        case "read":
            return api.GFile(url).read()
        case "stat":
            found = api.stat(url)
            return found.is_directory or found.length
        case "listdir":
            return sorted(api.listdir(url))
        case "walk":
            rows = [(top.removeprefix(root), sorted(a), sorted(b)) for top, a, b in api.walk(url, flag)]
            return sorted(rows), rows and rows[0 if flag else -1]
        case "glob":
            return sorted(match.removeprefix(root) for match in api.glob(url))
        case "copy" | "rename":
            return getattr(api, verb)(url, target, overwrite=flag)
    return getattr(api, verb)(url)


def choose(chance, root):
    verbs = "w w w a read stat listdir walk glob glob copy rename exists isdir mkdir makedirs remove rmtree"
    verb = chance.choice(verbs.split())
    present = [str(path.relative_to(root)) for path in sorted(Path(root).rglob("*"))]

    def path():
        start = [chance.choice(present)] if present and chance.random() < 0.7 else []
        return "/".join(start + chance.choices(NAMES, k=chance.choice([0, 0, 1] if start else [1, 1, 2])))

    first = "/".join(chance.choices(PATTERNS, k=chance.choice([1, 1, 2]))) if verb == "glob" else path()
    return verb, first, path(), chance.random() < 0.5, chance.choice(TEXTS)


def harms_tensorflow(root, verb, path, other, *_):
    """TensorFlow empties a file that is copied onto itself, and the target when a folder is copied."""
    return verb == "copy" and (path == other or os.path.isdir(f"{root}/{path}"))


@pytest.mark.parametrize("seed", range(12))
def test_operations_on_a_local_disk(tf, tmp_path, seed):
    chance, theirs, ours = random.Random(seed), str(tmp_path / "theirs"), str(tmp_path / "ours")
    os.mkdir(theirs)
    os.mkdir(ours)
    for _ in range(120):
        step = choose(chance, theirs)
        if not harms_tensorflow(theirs, *step):
            expected = outcome(tf, perform, tf.io.gfile, theirs, *step)
            assert outcome(tf, perform, gfile, ours, *step) == expected, step
    assert snapshot(gfile, ours) == snapshot(tf.io.gfile, theirs)


def needs_real_folders(root, verb, path, other, *_):
    """An object store asks for no parent folder, and lets a file be named like a folder."""
    if verb in ("w", "a", "mkdir", "copy", "rename"):
        made = Path(root, other if verb in ("copy", "rename") else path)
        return not made.parent.is_dir() or (verb == "w" and made.is_dir())
    return False


@pytest.mark.parametrize(("kind", "seed"), [("memory", 0), ("memory", 12), ("s3", 2), ("s3", 3)])
def test_operations_on_a_store_match_tensorflow_on_a_local_disk(tf, tmp_path, store, kind, seed):
    chance, theirs = random.Random(seed), str(tmp_path)
    ours = "s3://b" if kind == "s3" else f"memory://{uuid.uuid4().hex}"
    gfile.makedirs(ours)
    for _ in range(100):
        step = choose(chance, theirs)
        below_a_file = any(above.is_file() for above in Path(theirs, step[1]).parents)
        if not (harms_tensorflow(theirs, *step) or needs_real_folders(theirs, *step) or below_a_file):
            expected = outcome(tf, perform, tf.io.gfile, theirs, *step)
            assert outcome(tf, perform, gfile, ours, *step) == expected, step
    assert snapshot(gfile, ours) == snapshot(tf.io.gfile, theirs)


def file_steps(chance, mode):
    """Writes are flushed, since when TensorFlow's buffer spills is not part of its interface."""
    steps = []
    for _ in range(chance.randrange(12)):
        steps += chance.choice(
            [
                [("read", chance.choice([0, 1, 4, 99]))],
                [("read",)],
                [("readline",)],
                [("readlines",)],
                [("tell",)],
                [("size",)],
                [("seek", chance.randrange(-6, 12), chance.choice([0, 0, 1, 2, 3]))],
                [("write", chance.choice(["text\n", b"bytes", ""])), ("flush",)],
            ]
        )
    if "+" in mode:  # TensorFlow's reader keeps what it has buffered from before a write.
        steps.sort(key=lambda step: step[0] not in ("write", "flush"))
    return [*steps, ("close",)]


@pytest.mark.parametrize("mode", [kind + b for kind in ("r", "w", "a", "r+", "w+", "a+") for b in ("", "b")])
def test_file_modes(tf, tmp_path, store, mode):
    chance = random.Random(mode)
    for number in range(25):
        old = chance.choice(
            [None, b"", b"one\ntwo\n\nend", b"x\n" * 9] + [b"a\r\nb\rc\n"] * ("b" not in mode)
        )
        urls = [str(tmp_path / f"theirs{number}"), str(tmp_path / f"ours{number}")]
        urls += [f"s3://b/{number}"] * (number < 5)
        steps, results = file_steps(chance, mode), []
        for api, url in zip([tf.io.gfile, gfile, gfile], urls, strict=False):
            if old is not None:
                store.put(url[5:], old) if url.startswith("s3") else Path(url).write_bytes(old)
            file = api.GFile(url, mode)
            said = []
            for name, *arguments in steps:
                said.append(outcome(tf, getattr(file, name), *arguments))
                if said[-1] == "OutOfRangeError":  # TensorFlow has moved to the end by then.
                    file.seek(0)
                if name == "tell" and not file.mode.strip("wab"):  # It has opened the file for writing.
                    file.flush()
            results.append((said, outcome(tf, api.GFile(url, "rb").read)))
        assert results[1:] == [results[0]] * (len(urls) - 1), (old, steps)


def test_patterns(tf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["a", "b", "ab", "-", "!", "]", "[", "^", "*", "?", "\\", "a]", "[a", ".a", "1", "a-b"]:
        Path(name).touch()
    chance = random.Random(0)
    pieces = ["a", "b", "-", "!", "^", "[", "[", "]", "]", "*", "?", r"\*", r"\]", r"\\", "[:digit:]"]
    for _ in range(3000):
        pattern = "".join(chance.choices(pieces, k=chance.randint(1, 5)))
        if "-[:" not in pattern and pattern.rfind("[") < pattern.rfind("]") + ("[" not in pattern) * 9:
            assert sorted(gfile.glob(pattern)) == sorted(tf.io.gfile.glob(pattern)), pattern


def test_every_name_is_there(tf):
    assert {name for name in dir(tf.io.gfile) if not name.startswith("_")} == set(gfile.__all__)
    assert set(tf.io.gfile.get_registered_schemes()) <= set(gfile.get_registered_schemes())
    assert {name for name in dir(tf.io.gfile.GFile) if not name.startswith("_")} <= set(dir(gfile.GFile("f")))
    for parts in [("a", "b"), ("gs://a/", "b", "c"), ("a", "/b"), ("gs://a", ""), (Path("a"), "b")]:
        assert gfile.join(*parts) == tf.io.gfile.join(*parts)
