"""`tfio.local_path`: a real file or folder for tools that cannot take a URL.

Beside the block cache lies a private folder of copies:

    NAME.lock       whoever uses the copy holds a shared `flock` on it; made first and removed last
    NAME/turn       locked by the process that is downloading
    NAME/partial/   the download under way, renamed to
    NAME/whole/     when it is complete

NAME stands for the versions of all the files, so the ranks of a job share one copy. The kernel drops the
locks of a process that dies, and whoever finds a copy unlocked removes it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tfio.config import Config, ConfigLike, as_config
from tfio.errors import FileChangedError
from tfio.fs.backends.clients import digest, failure
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, normalize
from tfio.fs.workers import FILES

_FOLDER_NAME = "tfio-copies-v1"
_LOCK_NAME = re.compile(r"[0-9a-f]{32}\.lock")
_TRIES = 3
_CHUNK_BYTES = 1 << 20
_FREE_SHARE = 0.05


@contextmanager
def local_path(
    url: UrlLike, *, config: ConfigLike = None, storage_options: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """Gives the path of a read-only copy of a file or folder, which lasts until the block ends.

    A local path is given as it is. The copy is filled through the cache. One that a killed process
    leaves behind is removed by the next call.
    """
    protocol, canonical = normalize(url)
    if protocol == "file":
        os.stat(canonical)
        yield canonical
        return
    storage = Storage(config, storage_options)
    root = _root(storage.config)
    _sweep(root)
    for tries_left in reversed(range(_TRIES)):
        with ExitStack() as held:
            try:
                top, files = _plan(storage, canonical, fresh=tries_left < _TRIES - 1)
                folder = held.enter_context(_holding(root, _name(storage, top, files)))
                path = _fill(storage, folder, top, files)
            except FileChangedError:
                if not tries_left:
                    raise
                continue
            yield str(path)
            return


def remove_unused_copies(config: ConfigLike = None) -> None:
    """Removes the copies that killed processes left behind."""
    for root in _places(as_config(config)):
        with suppress(OSError):
            _check_private(root)
            _sweep(root)


def _places(config: Config) -> list[Path]:
    spare = Path(tempfile.gettempdir(), f"{_FOLDER_NAME}-{os.geteuid()}")
    return [Path(config.cache.directory, _FOLDER_NAME).absolute(), spare]


def _root(config: Config) -> Path:
    usual, spare = _places(config)
    with suppress(OSError):
        return _made(usual)
    return _made(spare)


def _made(root: Path) -> Path:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(root)
    return root


def _check_private(root: Path) -> None:
    found = root.lstat()
    ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077
    if not ours or not os.access(root, os.W_OK):
        raise PermissionError(errno.EPERM, "not a private, writable folder of this user", str(root))


def _plan(storage: Storage, url: str, *, fresh: bool) -> tuple[str, dict[str, Entry]]:
    """The copy's own name, and each file by its path from beside the copy."""
    entry = storage.stat(url, fresh=fresh)
    spelt = unquote if url.startswith(("http://", "https://")) else str
    top = spelt(entry.name)
    top = top if _is_plain(top) else "data"
    if not entry.is_dir:
        return top, {top: entry}
    prefix = entry.label.rstrip("/") + "/"
    files: dict[str, Entry] = {}
    for file in storage.listing(url, recursive=True):
        if file.is_dir:
            continue
        names = [spelt(name) for name in file.label.removeprefix(prefix).split("/")]
        if not file.label.startswith(prefix) or not all(map(_is_plain, names)):
            raise failure(errno.EINVAL, file.url, "this name cannot be a path inside a local folder")
        files["/".join([top, *names])] = file
    for path, file in files.items():
        if any(str(above) in files for above in Path(path).parents):
            raise failure(errno.ENOTDIR, file.url, "a folder of this file is also the name of another file")
    return top, files


def _is_plain(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def _name(storage: Storage, top: str, files: dict[str, Entry]) -> str:
    if not all(file.cacheable for file in files.values()):
        return os.urandom(16).hex()
    versions = [
        (path, file.label, storage.resolve(file.url)[0].origin(file.url), file.signature, file.size)
        for path, file in files.items()
    ]
    return digest(top, versions)


def _open_lock(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


@contextmanager
def _holding(root: Path, name: str) -> Iterator[Path]:
    """Keeps the folder of this name from being removed; the last to leave removes it."""
    owner = os.getpid()
    while True:
        lock = _open_lock(root / f"{name}.lock")
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock).st_nlink:  # Else a sweep came between opening and locking.
                (root / name).mkdir(exist_ok=True)
                yield root / name
                return
        finally:
            if os.getpid() == owner:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would leave it to forked children.
            os.close(lock)
            _sweep(root)


def _sweep(root: Path) -> None:
    for path in root.glob("*.lock"):
        if _LOCK_NAME.fullmatch(path.name):
            with suppress(OSError), open(path, "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock.fileno()).st_nlink:
                    with suppress(FileNotFoundError):
                        shutil.rmtree(path.with_suffix(""))
                    path.unlink()


def _fill(storage: Storage, folder: Path, top: str, files: dict[str, Entry]) -> Path:
    partial, whole = folder / "partial", folder / "whole"
    turn = _open_lock(folder / "turn")
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not whole.exists():
            shutil.rmtree(partial, ignore_errors=True)
            _check_room(folder, sum(file.size for file in files.values()))
            (partial if top in files else partial / top).mkdir(parents=True)
            _download(storage, partial, files)
            partial.rename(whole)
    finally:
        fcntl.flock(turn, fcntl.LOCK_UN)
        os.close(turn)
    return whole / top


def _check_room(folder: Path, size_bytes: int) -> None:
    disk = shutil.disk_usage(folder)
    # On a disk that is fuller than the cache would leave it, small copies must still work.
    room = max(disk.free - int(disk.total * _FREE_SHARE), disk.free // 2)
    if size_bytes > room:
        reason = f"the copy needs {size_bytes} bytes, and there is room for {room}; set cache.directory"
        raise OSError(errno.ENOSPC, reason, str(folder.parent))


def _download(storage: Storage, folder: Path, files: dict[str, Entry]) -> None:
    stopping = False

    def fetch(path: str) -> None:
        entry, target = files[path], folder / path
        buffer = memoryview(bytearray(min(entry.size + 1, _CHUNK_BYTES)))
        with storage.reader(entry) as source, open(target, "xb") as copy:
            while not stopping and (found := source.readinto(buffer)):
                copy.write(buffer[:found])
            os.fchmod(copy.fileno(), 0o400)

    # Not in the threads: one that outlives an interrupt must not bring the folder back.
    for above in {(folder / path).parent for path in files}:
        above.mkdir(parents=True, exist_ok=True)
    try:
        list(FILES.map(fetch, files, storage.config.fetch.connections))
    finally:
        stopping = True
