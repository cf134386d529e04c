"""Checks everything that a URL names: a checkpoint's tensors, and the files that a step's manifest lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tfio.checkpoint import loading
from tfio.checkpoint.checksums import Checksum
from tfio.checkpoint.files import Files
from tfio.checkpoint.finding import BESIDE_WEIGHTS, NoCheckpointError, step_at
from tfio.checkpoint.reader import open_with
from tfio.checkpoint.runs.examining import examinable, examine
from tfio.checkpoint.runs.locate import Located
from tfio.checkpoint.table import Piece, Table
from tfio.errors import DataLossError
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, join, normalize


class Report(NamedTuple):
    problems: list[str]
    files: int = 0
    bytes: int = 0
    tensors: int = 0
    unchecked: int = 0
    """How many tensors, or else files, could be read but have no stored checksum."""


def verify_url(storage: Storage, url: UrlLike, on_read: Callable[[int], None] | None = None) -> Report:
    """Damage is reported, not raised."""
    listed = step = None
    try:
        step = step_at(storage, url)
        if step and step.files:
            # Where each tensor has a checksum, there is no need to read its file twice.
            listed = _verify_files(storage, step.files, on_read, read=step.checksums is None)
            if listed.problems:
                return listed
        with open_with(storage, step.url if step else url, step) as checkpoint:
            problems, unchecked = checkpoint.verify(on_read)
    except DataLossError as error:
        return Report([str(error)])
    except NoCheckpointError:
        if listed is None:
            raise
        return listed._replace(problems=_beside(storage, url, step, []))
    problems += _beside(storage, url, step, checkpoint.files)
    if listed:
        return Report(problems, listed.files, listed.bytes, len(checkpoint), listed.unchecked and unchecked)
    size_bytes = sum(file.size for file in checkpoint.files)
    return Report(problems, len(checkpoint.files), size_bytes, len(checkpoint), unchecked)


def _beside(storage: Storage, url: UrlLike, step: Located | None, done: list[Entry]) -> list[str]:
    """The damage in a step's other files, or in the Trainer's beside a model, by their own checksums."""
    folder = normalize(step.url if step else url)[1]
    if step and step.files:
        urls = examinable(url for url, _, crc in step.files if crc is None)
    elif done and done[0].url.startswith(join(folder, "")):
        urls = {entry.url for entry in storage.listing(folder) if BESIDE_WEIGHTS.fullmatch(entry.name)}
    else:
        return []
    problems = []
    for other in sorted(urls - {file.url for file in done}):
        try:
            examine(storage, storage.stat(other, fresh=True), checksums=True)
        except DataLossError as error:
            problems.append(str(error))
    return problems


def _verify_files(
    storage: Storage,
    listed: list[tuple[str, int, int | None]],
    on_read: Callable[[int], None] | None,
    *,
    read: bool,
) -> Report:
    problems = []
    table = Table("files")
    for url, size_bytes, crc in listed:
        try:
            file = storage.stat(url, fresh=True)
        except FileNotFoundError:
            problems.append(f"{redact(url)}: the manifest lists it, but it is missing")
            continue
        if file.size != size_bytes:
            problems.append(f"{file.label}: the manifest says {size_bytes} bytes, but it has {file.size}")
        elif read or not file.name.endswith(".safetensors"):
            table.spans.append(
                (file.name, Piece(file, 0, size_bytes, None if crc is None else Checksum(crc)))
            )
    with Files(storage) as files:
        problems += loading.verify(files, table, on_read).problems
    unchecked = sum(crc is None for _, _, crc in listed)
    return Report(problems, len(listed), sum(size for _, size, _ in listed), 0, unchecked)
