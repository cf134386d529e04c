"""Chooses the cache's directory when no setting names one."""

from __future__ import annotations

import functools
import os
import re
import stat
from pathlib import Path

from platformdirs import user_cache_dir

MOUNTS = "/proc/self/mounts"
SCRATCH = ("/var/tmp", "/tmp")
_REMOTE = re.compile(
    r"nfs\d*|cifs|smb\w*|lustre|gpfs|beegfs|ceph|glusterfs|afs|9p|panfs|wekafs|fuse\.(?!fuse-overlayfs).*"
)
_IN_MEMORY = ("tmpfs", "ramfs")


def default_directory() -> str:
    """The user's cache folder, or private local scratch if that is on the network or cannot be written."""
    return _choose(user_cache_dir("tfio"), (os.environ.get("TMPDIR", ""), *SCRATCH))


@functools.cache
def _choose(preferred: str, scratch: tuple[str, ...]) -> str:
    if _usable(preferred):
        return preferred
    bases = [base for base in scratch if os.path.isabs(base) and os.path.isdir(base) and _usable(base)]
    for base in sorted(bases, key=lambda base: _file_system(base) in _IN_MEMORY):
        folder = os.path.join(base, f"tfio-{os.geteuid()}")
        if _make_private(folder):
            return folder
    return preferred


def _usable(path: str) -> bool:
    existing = next(p for p in (Path(path), *Path(path).absolute().parents) if os.path.exists(p))
    writable = existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
    return writable and not _REMOTE.fullmatch(_file_system(path))


def _make_private(folder: str) -> bool:
    """The name is easy to guess, so another user may have taken it."""
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022


def _file_system(path: str) -> str:
    """The type of the file system that holds a path; empty where the system does not list its mounts."""
    try:
        lines = os.fsdecode(Path(MOUNTS).read_bytes()).splitlines()
    except OSError:
        return ""
    # A later mount hides an earlier one at the same place.
    types = {fields[1].replace(r"\040", " "): fields[2] for fields in map(str.split, lines) if fields[2:]}
    real = Path(os.path.realpath(path))
    return next((types[str(folder)] for folder in (real, *real.parents) if str(folder) in types), "")
