"""Tells which layout a folder has, and finds the runs below one."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Sequence

from tfio.checkpoint.runs.base import Run, Saved, folder_url, in_parallel, is_local, list_folder
from tfio.checkpoint.runs.lightning import LightningRun
from tfio.checkpoint.runs.native import TfioRun
from tfio.checkpoint.runs.tensorflow import TensorFlowRun
from tfio.checkpoint.runs.trainer import TrainerRun
from tfio.errors import DataLossError
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike

LAYOUTS: tuple[type[Run], ...] = (TfioRun, TensorFlowRun, TrainerRun, LightningRun)
"""A folder has one layout: the first that fits. Files of another are left alone."""


def run_in(
    storage: Storage, url: str, entries: Sequence[Entry], layouts: Sequence[type[Run]] = LAYOUTS
) -> Run | None:
    return next((run for layout in layouts if (run := layout(storage, url, entries)).saves), None)


def open_run(storage: Storage, url: UrlLike) -> Run:
    folder = folder_url(url)
    entries = list_folder(storage, folder)
    if run := run_in(storage, folder, entries):
        return run
    problem = "No checkpoints of tfio, TensorFlow, the Trainer or Lightning are directly in this folder"
    raise FileNotFoundError(
        errno.ENOENT, problem if entries else "The folder is missing or empty", redact(folder)
    )


def latest_url(storage: Storage, url: UrlLike) -> str:
    """Where to load a run's latest checkpoint from. In tfio's layout it examines one step, not all."""
    own = TfioRun(storage, folder_url(url))
    if own.manifests and (saved := own.examined_step(max(own.manifests))) and saved.status == "complete":
        return own.url_of(saved)
    run = open_run(storage, url)
    return run.url_of(sound_latest(run))


def sound_latest(run: Run) -> Saved:
    """An unreadable latest checkpoint is an error: an older one never stands in for it."""
    if run.latest is None:
        raise FileNotFoundError(errno.ENOENT, "the run has no complete checkpoint", run.label)
    if run.latest.status != "complete" or not run.all_sound([run.latest]):
        raise DataLossError(run.latest.spared)
    return run.latest


def find_runs(storage: Storage, url: UrlLike) -> Iterator[Run | OSError]:
    """The runs at or below a folder, and the errors of folders that cannot be read.

    It follows no symbolic link, and does not look inside checkpoints or hidden folders.
    """

    def visit(folder: str) -> tuple[Run | OSError | None, list[str]]:
        try:
            entries = list_folder(storage, folder)
            run = run_in(storage, folder, entries)
        except OSError as error:
            return error, []
        taken = {saved.folder for saved in run.saves} if run else set()
        below = [e.url.rstrip("/") for e in entries if e.is_dir and e.name not in taken and e.name[:1] != "."]
        return run, [url for url in below if url != folder and not (is_local(url) and os.path.islink(url))]

    level = [storage.stat(folder_url(url), fresh=True).url]
    while level:
        visited = in_parallel(visit, level)
        yield from (found for found, _ in visited if found is not None)
        level = [folder for _, below in visited for folder in below]
