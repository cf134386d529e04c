"""What every layout of a run offers: its checkpoints, pins, and deletion that stays inside the folder."""

from __future__ import annotations

import errno
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

from tfio.checkpoint.runs.checked_files import stat_listed
from tfio.checkpoint.runs.manifest import MARKER_NAME, StoredFile, stays_inside
from tfio.checkpoint.runs.retention import Retention
from tfio.errors import DataLossError, FileChangedError
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, join, normalize
from tfio.fs.workers import FILES

PIN_SUFFIX = ".tfio-pin"
THREADS = 16

A = TypeVar("A")
B = TypeVar("B")


@dataclass
class Saved:
    """A checkpoint in a run, or the remains of one."""

    name: str
    step: int | None
    time: float | None
    """When it was committed; if it is incomplete, when it was last written to."""
    files: tuple[StoredFile, ...]
    """Relative to the run. In a complete checkpoint the first is the one that makes it so."""
    status: Literal["complete", "incomplete", "unreadable"] = "complete"
    folder: str | None = None
    """The subfolder that is its alone, if it has one."""
    metrics: dict[str, float] = field(default_factory=dict)
    latest: bool = False
    best: bool = False
    """Whether the run itself records it as its best, or as one of them."""
    pinned: bool = False
    spared: str = ""
    """Why else pruning must leave it alone. If it is unreadable, this is the error."""
    rotates: bool = True
    """Whether it counts among the last or best few. A second name for a checkpoint does not."""
    examined: bool = False
    """Whether its files have been looked at, beyond the one that makes it complete."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Run(ABC):
    """A run as one listing of its folder found it. Making one changes nothing."""

    layout: ClassVar[str]
    marker: ClassVar[str] = MARKER_NAME
    """The file that shows who wrote a checkpoint's folder, and so is deleted last."""

    def __init__(self, storage: Storage, url: str, entries: Sequence[Entry] | None = None) -> None:
        self.storage = storage
        self.url = url
        self.label = redact(url)
        entries = list_folder(storage, url) if entries is None else entries
        self.files = {entry.name: entry for entry in entries if not entry.is_dir}
        self.folders = {entry.name: entry for entry in entries if entry.is_dir}
        self._saves: list[Saved] | None = None

    @abstractmethod
    def survey(self) -> list[Saved]:
        """The checkpoints of this layout, oldest first; none if the folder is not such a run."""

    @property
    def saves(self) -> list[Saved]:
        if self._saves is None:
            self._saves = self.survey()
            for saved in self._saves:
                saved.pinned = self.is_pinned(saved)
        return self._saves

    @property
    def latest(self) -> Saved | None:
        return next((saved for saved in self.saves if saved.latest), None)

    def retention(self) -> Retention:
        """The rules that are stored with the run."""
        return Retention()

    def url_of(self, saved: Saved) -> str:
        """What to load it from."""
        return join(self.url, saved.folder or saved.name)

    def find(self, wanted: str) -> Saved:
        """A checkpoint by its name, by its step, or by the word `latest`."""
        found = [s for s in self.saves if wanted in (s.name, s.folder, *(f.name for f in s.files[:1]))]
        if not found and wanted == "latest":
            found = [saved for saved in self.saves if saved.latest]
        if not found and wanted.isdecimal():
            found = [s for s in self.saves if s.step == int(wanted)]
            found = [s for s in found if s.status != "incomplete"] or found
        if not found:
            raise FileNotFoundError(errno.ENOENT, f"the run has no checkpoint {wanted!r}", self.label)
        if len(found) > 1:
            names = ", ".join(saved.name for saved in found)
            raise ValueError(f"{self.label}: step {wanted} could mean any of {names}; give one of the names")
        return found[0]

    def all_sound(self, saves: Iterable[Saved]) -> bool:
        """Examines each once. One whose files are missing or cut, as after half a copy, turns unreadable."""
        unknown = {saved.name: saved for saved in saves if not saved.examined}.values()
        flaws = in_parallel(self.flaw, unknown)
        for saved, flaw in zip(unknown, flaws, strict=True):
            saved.examined = True
            if flaw:
                saved.status, saved.spared = "unreadable", flaw
        return not any(flaws)

    def flaw(self, saved: Saved) -> str:
        """What is wrong with a checkpoint that looks complete, going by sizes and headers; else nothing."""
        from tfio.checkpoint.runs.examining import examinable, examine

        def look_at(file: StoredFile) -> None:
            examine(self.storage, stat_listed(self.storage, self.url, file), checksums=False)

        names = examinable(file.name for file in saved.files)
        try:
            in_parallel(look_at, (file for file in saved.files if file.name in names))
        except (DataLossError, FileChangedError) as error:
            return str(error)
        return ""

    def is_pinned(self, saved: Saved) -> bool:
        return saved.name + PIN_SUFFIX in self.files

    def pin(self, name: str) -> None:
        self.write(name + PIN_SUFFIX, b"")

    def unpin(self, name: str) -> None:
        self.delete([name + PIN_SUFFIX])

    def remove(self, saves: Sequence[Saved]) -> None:
        """A kill midway leaves incomplete saves, never a complete-looking checkpoint with files missing."""
        if saves:
            self.withdraw([saved for saved in saves if saved.status != "incomplete"])
            self.erase(saves)

    def withdraw(self, saves: Sequence[Saved]) -> None:
        """Stops them from counting as complete."""
        self.delete(saved.files[0].name for saved in saves)

    def erase(self, saves: Sequence[Saved]) -> None:
        """Deletes the files that `withdraw` leaves."""
        names = [file.name for saved in saves for file in saved.files[saved.status != "incomplete" :]]
        self.delete(name for name in names if not name.endswith("/" + self.marker))
        in_parallel(self._drop_folder, [saved.folder for saved in saves if saved.folder is not None])

    def adopt(self, saved: Saved) -> None:
        """Makes a checkpoint part of the run, once all its files have been copied in."""

    def write(self, name: str, data: bytes) -> None:
        """Replaces a file of the run."""
        url = join(self.url, name)
        if is_local(url) and os.path.islink(url):  # Writing through it would change the run that it leads to.
            beside = join(self.url, f".{name}.{secrets.token_hex(6)}")
            self.storage.write_bytes(beside, data)
            os.rename(beside, url)
        else:
            self.storage.write_bytes(url, data)

    def delete(self, names: Iterable[str]) -> None:
        """Deletes files of the run, by relative name."""
        self.storage.remove_many([join(self.url, name) for name in self._inside(names)])

    def _inside(self, names: Iterable[str]) -> list[str]:
        """Leaves out the files that a symbolic link on the way puts elsewhere."""
        plain = [name for name in names if stays_inside(name)]
        if not is_local(self.url):
            return plain
        root = os.path.realpath(self.url)
        folders = {os.path.dirname(join(root, name)) for name in plain}
        real = {folder for folder in folders if os.path.realpath(folder) == folder}
        return [name for name in plain if os.path.dirname(join(root, name)) in real]

    def _drop_folder(self, folder: str) -> None:
        """Files that someone else put into it stay, and the folder is then theirs."""
        marker = f"{folder}/{self.marker}"
        if set(self._inside(file.name for file in self.described(self.files_below(folder)))) - {marker}:
            self.delete([marker])
        else:
            self.storage.remove_tree(join(self.url, folder), missing_ok=True)

    def files_below(self, folder: str) -> list[Entry]:
        return list_folder(self.storage, join(self.url, folder), recursive=True)

    def described(self, entries: Iterable[Entry]) -> tuple[StoredFile, ...]:
        return tuple(StoredFile(relative(entry.url, self.url), entry.size) for entry in entries)


def folder_url(url: UrlLike) -> str:
    canonical = normalize(url)[1]
    return canonical if canonical.endswith("://") else canonical.rstrip("/") or "/"


def relative(url: str, folder: str) -> str:
    prefix = redact(join(folder, ""))
    if not (label := redact(url)).startswith(prefix):
        raise OSError(f"{prefix}: the store listed {label}, which is not inside it")
    return label[len(prefix) :]


def is_local(url: str) -> bool:
    return url.startswith("/")


def list_folder(storage: Storage, url: str, *, recursive: bool = False) -> list[Entry]:
    """A missing folder is an empty one, as it is on an object store."""
    try:
        return storage.listing(url, recursive=recursive)
    except FileNotFoundError:
        return []


def last_written(entries: Iterable[Entry]) -> float | None:
    return max((entry.mtime for entry in entries if entry.mtime is not None), default=None)


def mark_latest(saves: list[Saved]) -> list[Saved]:
    """Sorts by step, never by name or by time, which a copy resets."""
    saves.sort(key=lambda s: (s.step is not None, s.step or 0, s.time or 0, s.name))
    for saved in [s for s in saves if s.status != "incomplete" and s.step is not None][-1:]:
        saved.latest = True
    return saves


def in_parallel(work: Callable[[A], B], items: Iterable[A], threads: int = THREADS) -> list[B]:
    listed = list(items)
    return list(FILES.map(work, listed, threads) if len(listed) > 1 else map(work, listed))
