"""A stand-in for `tf.io.gfile`, on every store and through the cache. It does not need TensorFlow.

Errors are `OSError`s. Each function also takes `config=` and `storage_options=`.
"""

from __future__ import annotations

import errno
import glob as local_glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from stat import S_ISDIR
from typing import Any, NamedTuple, TypedDict, Unpack

from tfio.config import ConfigLike
from tfio.fs.backends.upload import is_unfinished, os_error
from tfio.fs.entry import redact
from tfio.fs.storage import Storage
from tfio.fs.tf_file import GFile, InvalidArgumentError, PathLike, require_parent
from tfio.fs.tf_patterns import respell
from tfio.fs.transfer import forget_renamed
from tfio.fs.urls import normalize, parent

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]

_MAGIC = re.compile(r"[*?[\\]")
_NO_FOLDER = (FileNotFoundError, NotADirectoryError)


class _How(TypedDict, total=False):
    config: ConfigLike
    storage_options: Mapping[str, Any] | None


class FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


def _local(url: str) -> str | None:
    """The path, if the URL names a local file. Questions about those go straight to the system."""
    if ":" not in url and not url.startswith("~"):
        return url
    protocol, canonical = normalize(url)
    return canonical if protocol == "file" else None


def stat(path: PathLike, **how: Unpack[_How]) -> FileStatistics:
    """`mtime_nsec` is 0 where the store keeps no time."""
    url = os.fsdecode(path)
    if (local := _local(url)) is not None:
        found = os.stat(local)
        return FileStatistics(found.st_size, found.st_mtime_ns, S_ISDIR(found.st_mode))
    entry = Storage(**how).stat(url, fresh=True)
    return FileStatistics(entry.size, round((entry.mtime or 0) * 1e6) * 1000, entry.is_dir)


def exists(path: PathLike, **how: Unpack[_How]) -> bool:
    """A store that cannot say raises."""
    url = os.fsdecode(path)
    local = _local(url)
    return Storage(**how).exists(url) if local is None else os.access(local, os.F_OK)


def isdir(path: PathLike, **how: Unpack[_How]) -> bool:
    """False also for a path that is denied; but a store that cannot be reached raises."""
    url = os.fsdecode(path)
    if (local := _local(url)) is not None:
        return os.path.isdir(local)
    try:
        return stat(url, **how).is_directory
    except (*_NO_FOLDER, PermissionError):
        return False


def _children(url: str, how: _How) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder's."""
    try:
        if (local := _local(url)) is None:
            return [(entry.name, entry.is_dir) for entry in Storage(**how).listing(url)]
        with os.scandir(local) as found:
            return [(child.name, _leads_to_folder(child)) for child in found if not is_unfinished(child.name)]
    except (*_NO_FOLDER, PermissionError) as error:
        if isinstance(error, PermissionError) and isdir(url, **how):
            raise
        raise FileNotFoundError(errno.ENOENT, f"Not a folder ({error.strerror})", redact(url)) from None


def _leads_to_folder(child: os.DirEntry[str]) -> bool:
    return os.path.isdir(child) if child.is_symlink() else child.is_dir()


def listdir(path: PathLike, **how: Unpack[_How]) -> list[str]:
    """Bare names, in any order. Anything but a folder raises `FileNotFoundError`."""
    return [name for name, _ in _children(os.fsdecode(path), how)]


def walk(
    top: PathLike,
    topdown: bool = True,
    onerror: Callable[[OSError], object] | None = None,
    **how: Unpack[_How],
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each folder with the names of its folders and files. A missing one goes to `onerror`."""
    url = os.fsdecode(top)
    try:
        children = _children(url, how)
    except FileNotFoundError as error:
        if onerror is not None:
            onerror(error)
        return
    folders = [name for name, is_folder in children if is_folder]
    here = url, folders, [name for name, is_folder in children if not is_folder]
    if topdown:
        yield here
    for name in folders:
        yield from walk(posixpath.join(url, name), topdown, onerror, **how)
    if not topdown:
        yield here


def glob(pattern: PathLike | Iterable[PathLike], **how: Unpack[_How]) -> list[str]:
    """Takes `*`, `?`, `[...]`, `[^...]` and backslash escapes, none of which matches a slash."""
    patterns = [pattern] if isinstance(pattern, str | bytes | os.PathLike) else pattern
    return [match for one in patterns for match in _matches(os.fsdecode(one), how)]


def _matches(pattern: str, how: _How) -> list[str]:
    magic = _MAGIC.search(pattern)
    if magic is None or (pattern.startswith(("http://", "https://")) and "?" in pattern):
        return [pattern] if exists(pattern, **how) else []
    cut = pattern.rfind("/", 0, magic.start()) + 1
    folder = pattern[:cut] or "./"
    names = [respell(name) for name in pattern[cut:].split("/") if name]
    if (local := _local(folder)) is not None:
        found = local_glob.glob("/".join(names), root_dir=local, include_hidden=True)
        return [folder + path for path in sorted(found) if not is_unfinished(path.rpartition("/")[2])]
    entries = Storage(**how).glob(folder + "/".join(names))
    return [folder + "/".join(entry.url.split("/")[-len(names) :]) for entry in entries]


def mkdir(path: PathLike, **how: Unpack[_How]) -> None:
    """Accepts a name that exists. The parent must exist, except on an object store."""
    url = os.fsdecode(path)
    if (local := _local(url)) is not None:
        with suppress(FileExistsError):
            os.mkdir(local or ".")
        return
    storage = Storage(**how)
    backend, canonical, _ = storage.resolve(url)
    if not backend.flat and not storage.stat(parent(canonical) + "/", fresh=True).is_dir:
        raise os_error(errno.ENOTDIR, url)
    with suppress(FileExistsError):
        storage.makedirs(url)


def makedirs(path: PathLike, **how: Unpack[_How]) -> None:
    """Makes the parents too, and accepts a folder that exists."""
    url = os.fsdecode(path)
    try:
        if (local := _local(url)) is not None:
            os.makedirs(local or ".", exist_ok=True)
        else:
            Storage(**how).makedirs(url)
    except FileExistsError:
        raise os_error(errno.ENOTDIR, url) from None


def remove(path: PathLike, **how: Unpack[_How]) -> None:
    """Removes one file or link."""
    Storage(**how).remove(os.fsdecode(path))


def rmtree(path: PathLike, **how: Unpack[_How]) -> None:
    """Removes a folder with all in it, or a file. It follows no link."""
    try:
        Storage(**how).remove_tree(os.fsdecode(path))
    except NotADirectoryError:
        raise os_error(errno.ENOENT, os.fsdecode(path)) from None


def _refuse_existing(url: str, overwrite: bool, how: _How) -> None:
    if not overwrite and exists(url, **how):
        raise os_error(errno.EEXIST, url)


def copy(src: PathLike, dst: PathLike, overwrite: bool = False, **how: Unpack[_How]) -> None:
    """Copies one file, also between stores. `dst` names the copy, which arrives whole or not at all."""
    source, target, storage = os.fsdecode(src), os.fsdecode(dst), Storage(**how)
    _refuse_existing(target, overwrite, how)
    entry = storage.stat(source, fresh=True)
    require_parent(storage, target)
    if overwrite and isdir(target, **how):
        raise os_error(errno.EISDIR, target)
    if entry.is_dir:
        raise InvalidArgumentError(errno.EINVAL, "Only a file can be copied, not a folder", entry.label)
    if normalize(source) != normalize(target):
        storage.copy(entry, target)


def rename(src: PathLike, dst: PathLike, overwrite: bool = False, **how: Unpack[_How]) -> None:
    """Moves a file or folder. With `overwrite`, a file replaces a file, and a folder an empty folder."""
    source, target, storage = os.fsdecode(src), os.fsdecode(dst), Storage(**how)
    _refuse_existing(target, overwrite, how)
    if (old := _local(source)) is not None and (new := _local(target)) is not None:
        try:
            os.rename(old, new)
            return forget_renamed(storage, old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
    is_folder = storage.stat(source, fresh=True).is_dir
    if normalize(source) == normalize(target):
        return
    require_parent(storage, target)
    if is_folder and normalize(target)[1].startswith(posixpath.join(normalize(source)[1], "")):
        raise InvalidArgumentError(errno.EINVAL, "A folder cannot go inside itself", redact(source))
    if overwrite and storage.exists(target):
        if isdir(target, **how) != is_folder:
            raise os_error(errno.ENOTDIR if is_folder else errno.EISDIR, target)
        if is_folder and storage.listing(target):
            raise os_error(errno.ENOTEMPTY, target)
    storage.move(source, target)


def join(path: PathLike, *paths: PathLike) -> str:
    return posixpath.join(os.fsdecode(path), *map(os.fsdecode, paths))


def get_registered_schemes() -> list[str]:
    """The protocols that fsspec knows. Some need a package that may not be installed."""
    import fsspec

    return sorted({"", "ram", *fsspec.available_protocols()})
