"""The commit protocol. It needs only that a file appears whole or not at all, and can be created exclusively.

1. An attempt fills a folder that nobody else uses.
2. Creating the step's manifest commits it. An overwrite replaces the manifest, in one write as well.
3. Only then is anything deleted, and a step's manifest goes before its files.
"""

from __future__ import annotations

import errno
import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tfio.checkpoint.runs.base import PIN_SUFFIX, Saved, in_parallel, is_local, list_folder, relative
from tfio.checkpoint.runs.manifest import (
    MARKER_NAME,
    RETENTION_NAME,
    Manifest,
    StoredFile,
    manifest_name,
    new_attempt_name,
    stays_inside,
    step_name,
)
from tfio.checkpoint.runs.native import TfioRun, read_manifest, saved_from
from tfio.checkpoint.runs.pruning import plan_pruning
from tfio.checkpoint.runs.retention import Retention, UnknownMetricError
from tfio.errors import DataLossError
from tfio.fs.entry import redact
from tfio.fs.storage import Storage
from tfio.fs.urls import join

_log = logging.getLogger("tfio")


class Attempt:
    """One try at saving a step. Making it checks that the step may be saved, and writes nothing."""

    def __init__(self, storage: Storage, run: str, step: int, *, overwrite: bool) -> None:
        self._storage = storage
        self._run = TfioRun(storage, run)
        self._step = step
        self._overwrite = overwrite
        self._folder = new_attempt_name(step)
        self._may_be_committed = False
        self.url = join(run, self._folder)
        latest = max(self._run.manifests, default=-1)
        if step <= latest and not overwrite:
            problem = "exists" if step in self._run.manifests else f"is below the latest step, {latest}"
            raise self._refusal(f"{problem}; pass overwrite=True to save it anyway")
        if step in self._run.manifests and step_name(step) + PIN_SUFFIX in self._run.files:
            raise self._refusal("is pinned; unpin it to overwrite it")

    @contextmanager
    def open(self) -> Iterator[str]:
        """Yields the folder to fill and commit. An exception removes it, if it is sure to be uncommitted."""
        try:
            self._storage.write_bytes(join(self.url, MARKER_NAME), b"")
            yield self.url
        except BaseException:
            if not self._may_be_committed:
                with suppress(OSError):  # What stays behind is an incomplete save, as after a kill.
                    self._run.erase([self._as_incomplete()])
            raise

    def written(self) -> list[StoredFile]:
        """What is in the folder now."""
        entries = list_folder(self._storage, self.url, recursive=True)
        files = {name: StoredFile(name, e.size) for e in entries if (name := relative(e.url, self.url))}
        if files.pop(MARKER_NAME, None) is None:
            raise DataLossError(
                f"{redact(self.url)}: {MARKER_NAME} is gone, so the folder was deleted or replaced during "
                f"the save; step {self._step} was not committed"
            )
        if odd := [name for name in files if not stays_inside(name)]:
            raise ValueError(f"{redact(self.url)}: a manifest cannot hold the file name {odd[0]!r}")
        return list(files.values())

    def flush(self, files: Iterable[StoredFile]) -> None:
        """Puts another writer's local files on disk, so that a power cut cannot outlast the manifest."""
        if is_local(self.url):
            paths = [join(self.url, file.name) for file in files]
            folders = {
                path[:end] for path in paths for end in range(len(self.url), len(path)) if path[end] == "/"
            }
            for path in (*paths, *folders):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def commit(self, files: Iterable[StoredFile], metrics: dict[str, float], *, has_state: bool) -> None:
        manifest = Manifest(self._step, self._folder, time.time(), metrics, tuple(files), has_state)
        replaced = None
        if self._overwrite:
            with suppress(FileNotFoundError, DataLossError):
                replaced = read_manifest(self._storage, self._run.url, self._step)
        if replaced and self._storage.exists(join(self._run.url, step_name(self._step) + PIN_SUFFIX)):
            raise self._refusal("was pinned during this save; unpin it to overwrite it")
        self._publish(manifest)
        if replaced is not None:
            with self._tidying():
                self._run.erase([saved_from(replaced, 0)])

    def rotate(self, given: Retention) -> None:
        """Stores the rules that were given, and deletes what no rule keeps. Call it after `commit`."""
        if not given.given and RETENTION_NAME not in self._run.files:
            return
        with self._tidying():
            run = TfioRun(self._storage, self._run.url)
            stored = run.retention()
            rules = given.over(stored)
            if rules != stored:
                run.store_retention(rules)
            if rules.deletes:
                run.remove(self._doomed(run, rules))

    def _doomed(self, run: TfioRun, rules: Retention) -> list[Saved]:
        """Only ranking by a metric takes every manifest; the other rules go by the listing."""
        named = (Saved(step_name(step), step, None, ()) for step in run.manifests)
        saves = run.committed() if rules.keep_best else list(named)
        for saved in saves:
            saved.examined = saved.step == self._step
        doomed = {saved.step for saved in plan_pruning(run, saves, rules).doomed} - {self._step}
        steps = [step for step in run.manifests if step in doomed]
        return [saved for saved in in_parallel(run.committed_step, steps) if saved and saved.folder]

    def _publish(self, manifest: Manifest) -> None:
        url = join(self._run.url, manifest_name(self._step))
        data = manifest.encode()
        self._may_be_committed = True
        try:
            if self._overwrite:
                self._run.write(manifest_name(self._step), data)
            else:
                self._storage.write_bytes(url, data, exclusive=True)
        except OSError as error:
            # The write may have landed though its reply was lost; a retry then collides with it.
            try:
                found = self._storage.read_bytes(url, fresh=True)
            except OSError:
                raise error from None
            if found == data:
                return
            if not isinstance(error, FileExistsError):
                raise
            self._may_be_committed = False
            raise self._refusal("was committed by another writer during this save") from None

    def _as_incomplete(self) -> Saved:
        files = self._run.described(self._run.files_below(self._folder))
        return Saved(self._folder, self._step, None, files, "incomplete", folder=self._folder)

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """The step is safe by now, so a failure to delete must not stop the training."""
        try:
            yield
        except (OSError, UnknownMetricError) as error:
            _log.warning("%s: saved step %d, but could not clean up: %s", self._run.label, self._step, error)

    def _refusal(self, problem: str) -> FileExistsError:
        return FileExistsError(errno.EEXIST, f"step {self._step} {problem}", self._run.label)
