"""Copies runs and single checkpoints between stores. A copy counts as complete only once it is verified."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tfio.checkpoint.files import real_url
from tfio.checkpoint.finding import SAVED_MODEL_NAMES
from tfio.checkpoint.formats.shards import beside
from tfio.checkpoint.formats.tf_state import STATE_NAME
from tfio.checkpoint.reader import open_with
from tfio.checkpoint.runs.base import (
    PIN_SUFFIX,
    Run,
    Saved,
    folder_url,
    in_parallel,
    is_local,
    list_folder,
    relative,
)
from tfio.checkpoint.runs.checked_files import checksum_of, copy_verified, stat_listed
from tfio.checkpoint.runs.discovery import run_in
from tfio.checkpoint.runs.examining import examinable, examine
from tfio.checkpoint.runs.locate import has_final_model, step_at
from tfio.checkpoint.runs.manifest import MARKER_NAME, RETENTION_NAME, StoredFile
from tfio.checkpoint.runs.native import TfioRun
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import join, parent

_FILES_AT_ONCE = 8
_WRITTEN_LAST = ("trainer_state.json", "saved_model.pb", "checkpoint", ".metadata", ".index.json", ".index")

OnCopied = Callable[[int], None]


@dataclass
class _File:
    source: Entry
    target: str
    crc32c: int | None = None
    exists: bool = False
    same: bool = False


@dataclass
class Copy:
    """What to copy. Planning it changes nothing."""

    storage: Storage
    target: str
    groups: dict[str, list[_File]]
    """Each checkpoint's files by its name; the one that makes it complete comes first."""
    run: Run | None = None
    saves: list[Saved] = field(default_factory=list)
    whole: bool = False
    left_out: list[str] = field(default_factory=list)
    """What else is in the folder of a run that is copied whole."""

    @property
    def size(self) -> int:
        return sum(file.source.size for files in self.groups.values() for file in files)

    def carry_out(self, *, overwrite: bool, on_copied: OnCopied) -> dict[str, bool]:
        """Says of each checkpoint whether it was copied, or was there already."""
        in_parallel(self._compare, [file for files in self.groups.values() for file in files], _FILES_AT_ONCE)
        clashes = {name: f for name, files in self.groups.items() for f in files if f.exists and not f.same}
        if clashes and not overwrite:
            problem = "A different file is already there; pass --overwrite to replace it"
            raise FileExistsError(errno.EEXIST, problem, redact(next(iter(clashes.values())).target))
        for files in self.groups.values():  # Before anything is replaced.
            self._examine(files)
        if self.run is not None:
            self._into_run(self.run, set(clashes), on_copied)
        for name in self.groups.keys() - {saved.name for saved in self.saves}:
            files = self.groups[name]
            if name in clashes and len(files) > 1:  # So that a kill leaves no mix that looks complete.
                self.storage.remove_many([files[0].target])
                files[0].exists = files[0].same = False
            self._send(files, on_copied)
        return {name: not all(file.same for file in files) for name, files in self.groups.items()}

    def _into_run(self, source: Run, clashes: set[str], on_copied: OnCopied) -> None:
        entries = list_folder(self.storage, self.target)
        # A folder has one layout, so one run would hide the other.
        if (there := run_in(self.storage, self.target, entries)) and there.layout != source.layout:
            problem = f"The folder holds a {there.layout} run, so it cannot take a {source.layout} one"
            raise FileExistsError(errno.EEXIST, problem, there.label)
        run = there or type(source)(self.storage, self.target, entries)
        replaced = {saved.name: saved for saved in run.saves if saved.name in clashes}
        if pinned := [name for name, saved in replaced.items() if saved.pinned]:
            raise PermissionError(f"{run.label}: {', '.join(pinned)} is pinned; unpin it to overwrite it")
        for saved in self.saves:
            files, old = self.groups[saved.name], replaced.get(saved.name)
            if old and old.folder == saved.folder and len(files) > 1:  # The two cannot be there side by side.
                run.remove([old])
                old, files = None, [_File(file.source, file.target, file.crc32c) for file in files]
            self._send(files, on_copied)
            run.adopt(saved)
            if old and old.folder != saved.folder:
                run.erase([old])
            if saved.pinned:
                run.pin(saved.name)
        # Checkpoints that were already there must not come under another run's rules.
        if self.whole and all(s.name in self.groups for s in run.saves if s.status != "incomplete"):
            rules = source.retention()
            if rules.given and isinstance(run, TfioRun) and RETENTION_NAME not in run.files:
                run.store_retention(rules)

    def _examine(self, files: list[_File]) -> None:
        """Where no manifest has a checksum, the file's own are all that can tell a damaged source."""
        urls = examinable(file.source.label for file in files)
        for file in files:
            if file.crc32c is None and (file.source.label in urls or len(files) == 1):
                examine(self.storage, file.source, checksums=True)

    def _compare(self, file: _File) -> None:
        try:
            there = self.storage.stat(file.target, fresh=True)
        except FileNotFoundError:
            return
        file.exists = True
        if there.size == file.source.size and not there.is_dir:
            expected = checksum_of(self.storage, file.source) if file.crc32c is None else file.crc32c
            file.same = checksum_of(self.storage, there) == expected

    def _send(self, files: list[_File], on_copied: OnCopied) -> None:
        def send(file: _File) -> None:
            if file.same:
                return on_copied(file.source.size)
            if file.exists and is_local(file.target) and os.path.islink(file.target):
                os.unlink(file.target)  # Such as last.ckpt: what it leads to is another checkpoint.
            copy_verified(
                self.storage, file.source, file.target, file.crc32c, replace=file.exists, on_copied=on_copied
            )

        markers = [file for file in files[1:] if file.source.name == MARKER_NAME]
        for stage in (markers, [file for file in files[1:] if file.source.name != MARKER_NAME], files[:1]):
            in_parallel(send, stage, _FILES_AT_ONCE)


def plan_copy(storage: Storage, source: str, target: str, wanted: Sequence[str] = ()) -> Copy:
    """A run's complete checkpoints, or those `wanted`; otherwise the one checkpoint that `source` names."""
    url, folder = folder_url(source), folder_url(target)
    if real_url(url) == real_url(folder):
        raise ValueError(f"{redact(url)} is both the source and the target")
    if not wanted and (manifest := step_at(storage, url)):
        url, wanted = parent(url), [str(manifest.step)]
    if posixpath.basename(url) in SAVED_MODEL_NAMES and storage.exists(url):
        url = parent(url)
    is_folder = _is_folder(storage, url)
    entries = list_folder(storage, url) if is_folder else []
    if run := run_in(storage, url, entries):
        return _plan_run(run, folder, wanted)
    if wanted:
        raise ValueError(f"{redact(url)} is not a run, so it has no steps to choose from")
    files = _folder_files(storage, url) if is_folder else _checkpoint_files(storage, url)
    if len(files) == 1 and not is_folder and _names_file(storage, target, files[0][1]):
        return Copy(storage, folder, {files[0][1]: [_File(files[0][0], folder)]})
    planned = [_File(file, join(folder, name)) for file, name in files]
    return Copy(storage, folder, {posixpath.basename(redact(url)): planned})


def _plan_run(run: Run, target: str, wanted: Sequence[str]) -> Copy:
    chosen = {run.find(name).name for name in wanted}
    saves = [s for s in run.saves if (s.name in chosen if wanted else s.status != "incomplete")]
    run.all_sound(saved for saved in saves if saved.status == "complete")
    if broken := [saved for saved in saves if saved.status != "complete"]:
        raise ValueError(f"{run.label}: {broken[0].name} is {broken[0].status}. {broken[0].spared}".strip())
    if not saves:
        raise FileNotFoundError(errno.ENOENT, "the run has no complete checkpoint", run.label)

    def plan(file: StoredFile) -> _File:
        if file.name.endswith("/" + MARKER_NAME):  # Some tools leave hidden files out of a copy.
            return _File(Entry(join(run.url, file.name), 0), join(target, file.name), 0)
        return _File(stat_listed(run.storage, run.url, file), join(target, file.name), file.crc32c)

    planned = iter(in_parallel(plan, [file for saved in saves for file in saved.files]))
    groups = {saved.name: [next(planned) for _ in saved.files] for saved in saves}
    if wanted:
        return Copy(run.storage, target, groups, run, saves)
    taken = {file.name.partition("/")[0] for saved in saves for file in saved.files}
    taken |= {RETENTION_NAME, *(saved.name + PIN_SUFFIX for saved in saves)}
    taken |= {STATE_NAME} if run.layout == "tensorflow" else set()
    others = [(file, name) for name, file in run.files.items() if name not in taken]
    # The folder stands for that model when it is opened, so a copy without it would load other weights.
    if run.layout == "trainer" and has_final_model(run.files):
        groups["final model"] = [_File(file, join(target, name)) for file, name in _last_first(others)]
        taken.update(run.files)
    left_out = sorted({*run.files, *run.folders} - taken)
    return Copy(run.storage, target, groups, run, saves, whole=True, left_out=left_out)


def _folder_files(storage: Storage, url: str) -> list[tuple[Entry, str]]:
    """All of a model's folder, with its configuration and vocabulary."""
    files = [(file, relative(file.url, url)) for file in list_folder(storage, url, recursive=True)]
    if not any(name == ".metadata" for _, name in files):  # torch.distributed.checkpoint's.
        open_with(storage, url).close()
    return _last_first(files)


def _last_first(files: list[tuple[Entry, str]]) -> list[tuple[Entry, str]]:
    """Puts the file that makes the rest look complete in front."""
    ranks = {name: [*map(name.endswith, _WRITTEN_LAST), True].index(True) for _, name in files}
    return sorted(files, key=lambda file: ranks[file[1]])


def _checkpoint_files(storage: Storage, url: str) -> list[tuple[Entry, str]]:
    with open_with(storage, url) as checkpoint:
        files = list(checkpoint.files)
    graph = beside(files[0].url, files[0].name.removesuffix(".index") + ".meta", quoted=True)
    if checkpoint.format == "tensorflow" and storage.exists(graph):
        files.append(storage.stat(graph, fresh=True))
    return [(file, relative(file.url, parent(files[0].label))) for file in files]


def _names_file(storage: Storage, target: str, name: str) -> bool:
    suffix = posixpath.splitext(name)[1]
    return bool(suffix) and target.endswith(suffix) and not _is_folder(storage, target)


def _is_folder(storage: Storage, url: str) -> bool:
    return storage.exists(url) and storage.stat(url, fresh=True).is_dir
