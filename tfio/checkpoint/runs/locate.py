"""Leads `open_checkpoint` from a run, or one of its steps, to the file or folder with the tensors."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tfio.checkpoint.runs.base import folder_url, list_folder
from tfio.checkpoint.runs.manifest import ATTEMPT_NAME, MANIFEST_NAME, STEP_NAME, Manifest
from tfio.checkpoint.runs.native import TfioRun, read_manifest
from tfio.checkpoint.runs.state import load_values, open_state
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import join, parent


class Located(NamedTuple):
    url: str
    checksums: dict[str, int] | None = None
    """Each tensor's CRC32C."""
    files: list[tuple[str, int, int | None]] | None = None
    """The URL, size and CRC32C of each file that the step's manifest lists."""
    values: dict[str, Any] | None = None
    """What the state holds beside its tensors."""


def locate(storage: Storage, url: str) -> Located | None:
    """None if the URL is neither a run nor a committed step. A TensorFlow run needs no locating."""
    url = folder_url(url)
    if manifest := step_at(storage, url):
        return _in_step(storage, parent(url), manifest)
    try:
        entries = list_folder(storage, url)
    except OSError:  # Not every store can list; the caller says what it makes of the URL.
        return None
    run = TfioRun(storage, url, entries)
    if run.manifests:
        return _in_step(storage, url, run.latest_manifest())
    if any(map(ATTEMPT_NAME.fullmatch, run.folders)):
        raise FileNotFoundError(errno.ENOENT, "the run has no complete step", run.label)
    return _in_foreign_run(storage, url, entries)


def step_at(storage: Storage, url: str) -> Manifest | None:
    """The manifest of the step that a URL names: as `RUN/step-00000100`, as its manifest or as its folder."""
    name = url.rpartition("/")[2]
    found = STEP_NAME.fullmatch(name) or MANIFEST_NAME.fullmatch(name) or ATTEMPT_NAME.fullmatch(name)
    try:
        manifest = read_manifest(storage, parent(url), int(found[1])) if found else None
    except FileNotFoundError:
        return None
    return None if manifest and ATTEMPT_NAME.fullmatch(name) and manifest.folder != name else manifest


def _in_step(storage: Storage, run: str, manifest: Manifest) -> Located:
    folder = join(run, manifest.folder)
    files = [(join(folder, name), size_bytes, crc) for name, size_bytes, crc in manifest.files]
    if not manifest.has_state:
        return Located(folder, None, files)
    stored = open_state(storage, run, manifest)
    return Located(stored.file.url, stored.checksums, files, load_values(stored))


def has_final_model(names: Iterable[str]) -> bool:
    """The Trainer puts it beside its checkpoints, and that is then what the folder stands for."""
    return any(name.endswith((".safetensors", ".index.json", "model.bin")) for name in names)


def _in_foreign_run(storage: Storage, url: str, entries: Sequence[Entry]) -> Located | None:
    names = [entry.name for entry in entries]
    if has_final_model(names) or not any(n.startswith("checkpoint-") or n.endswith(".ckpt") for n in names):
        return None
    from tfio.checkpoint.runs.discovery import run_in
    from tfio.checkpoint.runs.lightning import LightningRun
    from tfio.checkpoint.runs.trainer import TrainerRun

    run = run_in(storage, url, entries, (TrainerRun, LightningRun))
    return Located(run.url_of(run.latest)) if run and run.latest else None
