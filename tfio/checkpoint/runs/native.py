"""tfio's own layout: a manifest for each step, and a folder for each attempt to save one."""

from __future__ import annotations

import errno
import functools
from collections.abc import Sequence
from contextlib import suppress

from tfio.checkpoint.runs.base import Run, Saved, in_parallel, last_written, list_folder, mark_latest
from tfio.checkpoint.runs.documents import read_document, seal
from tfio.checkpoint.runs.manifest import (
    ATTEMPT_NAME,
    MANIFEST_NAME,
    MARKER_NAME,
    RETENTION_NAME,
    Manifest,
    StoredFile,
    manifest_name,
    step_name,
)
from tfio.checkpoint.runs.retention import Retention
from tfio.errors import DataLossError
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import join


def read_manifest(storage: Storage, run: str, step: int, listed: Entry | None = None) -> Manifest:
    """Asks the store, unless a listing has just done so."""
    try:
        file = listed or storage.stat(join(run, manifest_name(step)), fresh=True)
        return read_document(storage, file, "manifest", functools.partial(Manifest.decode, step=step))
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, f"the run has no complete step {step}", redact(run)) from None


def saved_from(manifest: Manifest, manifest_bytes: int) -> Saved:
    inside = (*manifest.files, StoredFile(MARKER_NAME, 0))
    files = (
        StoredFile(manifest_name(manifest.step), manifest_bytes),
        *(file._replace(name=f"{manifest.folder}/{file.name}") for file in inside),
    )
    name, step = step_name(manifest.step), manifest.step
    return Saved(name, step, manifest.time, files, folder=manifest.folder, metrics=manifest.metrics)


class TfioRun(Run):
    layout = "tfio"

    def __init__(self, storage: Storage, url: str, entries: Sequence[Entry] | None = None) -> None:
        entries = list_folder(storage, url) if entries is None else entries
        names = [entry.name for entry in entries]
        # A listing is no snapshot: while one step replaces another, it can miss the manifests of both.
        if any(map(ATTEMPT_NAME.fullmatch, names)) and not any(map(MANIFEST_NAME.fullmatch, names)):
            entries = list_folder(storage, url)
        super().__init__(storage, url, entries)
        found = ((MANIFEST_NAME.fullmatch(name), file) for name, file in self.files.items())
        self.manifests = dict(sorted((int(match[1]), file) for match, file in found if match))
        """By step, in order."""

    def survey(self) -> list[Saved]:
        committed = [saved for saved in in_parallel(self.examined_step, self.manifests) if saved]
        used = {saved.folder for saved in committed}
        others = [name for name in self.folders if name not in used and ATTEMPT_NAME.fullmatch(name)]
        attempts = [saved for saved in in_parallel(self._attempt, others) if saved]
        unreadable = {saved.step for saved in committed if saved.status == "unreadable"}
        for saved in attempts:
            saved.spared = "its step's manifest is unreadable" if saved.step in unreadable else ""
        with suppress(DataLossError):  # Whoever needs the rules hears of it.
            for saved in self.retention().best([s for s in committed if s.status == "complete"]):
                saved.best = True
        return mark_latest(committed + attempts)

    def committed(self) -> list[Saved]:
        """The steps that have a manifest, in order."""
        return [saved for saved in in_parallel(self.committed_step, self.manifests) if saved]

    def flaw(self, saved: Saved) -> str:
        now = None if saved.step is None else self.examined_step(saved.step)
        return now.spared if now else f"{join(self.label, saved.name)}: it has just been deleted"

    def latest_manifest(self) -> Manifest:
        if not self.manifests:
            raise FileNotFoundError(errno.ENOENT, "the run has no complete step", self.label)
        step = max(self.manifests)
        try:
            return read_manifest(self.storage, self.url, step, self.manifests[step])
        except FileNotFoundError:  # Rotated away since the listing.
            if step in (now := TfioRun(self.storage, self.url)).manifests:
                raise
            return now.latest_manifest()

    def retention(self) -> Retention:
        file = self.files.get(RETENTION_NAME)
        if file is None:
            return Retention()
        return read_document(self.storage, file, "retention", lambda rules: Retention(**rules))

    def store_retention(self, retention: Retention) -> None:
        self.write(RETENTION_NAME, seal("retention", retention.given))

    def committed_step(self, step: int) -> Saved | None:
        """None if it has been deleted since the listing."""
        file = self.manifests[step]
        try:
            manifest = read_manifest(self.storage, self.url, step, file)
            if manifest.folder not in self.folders and not self.files_below(manifest.folder):
                missing, manifest = manifest.folder, read_manifest(self.storage, self.url, step)
                if manifest.folder == missing:
                    raise DataLossError(f"{file.label}: its folder {missing} is missing")
        except FileNotFoundError:
            return None
        except DataLossError as error:
            files = self.described([file])
            return Saved(step_name(step), step, file.mtime, files, "unreadable", spared=str(error))
        return saved_from(manifest, file.size)

    def examined_step(self, step: int) -> Saved | None:
        """An unfinished copy can hold a manifest without its files, and must not push a sound step out."""
        saved = self.committed_step(step)
        if saved is None or saved.folder is None:
            return saved
        saved.examined = True
        there = {file[:2] for file in self.described(self.files_below(saved.folder))}
        if lost := [file for file in saved.files[1:-1] if file[:2] not in there]:  # Not the marker.
            with suppress(FileNotFoundError, DataLossError):
                if read_manifest(self.storage, self.url, step).folder == saved.folder:
                    saved.status = "unreadable"
                    saved.spared = f"{join(self.label, lost[0].name)}: missing, or not of its listed size"
                    return saved
            # It was rotated away or overwritten meanwhile.
            now = TfioRun(self.storage, self.url)
            return now.committed_step(step) if step in now.manifests else None
        return saved

    def _attempt(self, name: str) -> Saved | None:
        entries = self.files_below(name)
        files = self.described(entries)
        # An empty folder is one whose writer died before the marker, or whose deleter died after it.
        if files and f"{name}/{MARKER_NAME}" not in (file.name for file in files):
            return None
        step = int(name.removeprefix("step-").partition(".")[0])
        time = last_written(entries or [self.folders[name]])
        return Saved(name, step, time, files, "incomplete", folder=name)
