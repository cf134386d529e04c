"""From what a user names (a file, a prefix, a folder, a run) to the file that describes one checkpoint."""

from __future__ import annotations

import errno
import posixpath
import re
from typing import TYPE_CHECKING

from tfio.checkpoint.formats.diagnosis import HEAD_BYTES, damaged
from tfio.checkpoint.formats.shards import beside, split_query, stays_inside
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, join, normalize, parent

if TYPE_CHECKING:
    from tfio.checkpoint.runs.locate import Located

_TF_PART = re.compile(r"\.(data-\d{5}-of-\d{5}|meta)$")
_NUMBERED_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_STATE = "checkpoint"
SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL = "variables/variables.index"
# In the order in which Transformers looks for them.
_MODEL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
INDEX_SUFFIXES = (".safetensors.index.json", ".bin.index.json", ".weights.json")
_FILE_SUFFIXES = (".safetensors", ".index", ".keras", ".h5", ".npz", ".pt", ".pth", ".ckpt")
BESIDE_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pt|pth|bin)")
"""What the Trainer saves beside a model."""


class NoCheckpointError(FileNotFoundError):
    """A folder is there, but no one checkpoint in it is of a format that tfio reads."""


def find(storage: Storage, url: UrlLike, step: Located | None = None) -> tuple[Entry, Located | None]:
    """The file to read, and the step of a run that it belongs to. Given a `step`, it looks for no other."""
    canonical = normalize(url)[1]
    entry = _stat(storage, canonical)
    if entry and not _may_be_run(entry):
        return _from_file(storage, entry), step
    path, query = split_query(canonical)
    if entry is None and (index := _stat(storage, f"{path}.index{query}")):
        return index, step
    if step is None and (step := _locate(storage, canonical)):
        return find(storage, step.url, step)
    if entry is None:
        problem = "No such checkpoint, neither as a file or folder nor as a TensorFlow prefix"
        raise FileNotFoundError(errno.ENOENT, problem, redact(canonical))
    return _from_folder(storage, entry) if entry.is_dir else entry, step


def step_at(storage: Storage, url: UrlLike) -> Located | None:
    """The step that a URL names, or the latest if it names a run."""
    entry = _stat(storage, normalize(url)[1])
    return _locate(storage, normalize(url)[1]) if entry is None or _may_be_run(entry) else None


def _may_be_run(entry: Entry) -> bool:
    return entry.is_dir or entry.name.endswith(".tfio.json")


def _locate(storage: Storage, url: str) -> Located | None:
    from tfio.checkpoint.runs.locate import locate

    return locate(storage, url)


def _stat(storage: Storage, url: str) -> Entry | None:
    try:
        return storage.stat(url)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _from_file(storage: Storage, file: Entry) -> Entry:
    """A part of a TensorFlow checkpoint stands for the whole."""
    if file.name == _STATE and (index := _from_state(storage, file.url)):
        return index
    if file.name in SAVED_MODEL_NAMES:
        name = _SAVED_MODEL
    elif _TF_PART.search(file.name):
        name = _TF_PART.sub(".index", file.name)
    else:
        return file
    url = beside(file.url, name, quoted=True)
    if index := _stat(storage, url):
        return index
    raise FileNotFoundError(errno.ENOENT, f"{file.name} needs this index, but it is missing", redact(url))


def _from_folder(storage: Storage, folder: Entry) -> Entry:
    listed = storage.listing(folder.url)
    files = {entry.name: entry for entry in listed if not entry.is_dir and not entry.name.startswith(".")}
    for name in SAVED_MODEL_NAMES:
        if name in files:
            return _from_file(storage, files[name])
    if _STATE in files and (index := _from_state(storage, files[_STATE].url)):
        return index
    names = [name for name in _MODEL_NAMES if name in files][:1]
    others = [name for name in files if not BESIDE_WEIGHTS.fullmatch(name)]
    # Many things that are no checkpoint end in .bin, so that suffix counts only where no other does.
    for suffixes in (INDEX_SUFFIXES, _FILE_SUFFIXES, ".bin"):
        names = names or [name for name in others if name.endswith(suffixes)]
    if (
        "trainer_state.json" not in files
    ):  # Otherwise the weights are missing, and nothing stands in for them.
        names = names or [name for name in files if name.endswith(_FILE_SUFFIXES)]
    if any(_NUMBERED_SHARD.search(name) for name in names):
        problem = f"The folder has shards such as {names[0]}, but their index is missing"
        raise FileNotFoundError(errno.ENOENT, problem, folder.label)
    if len(names) > 1:
        problem = f"The folder holds {len(names)} checkpoints ({', '.join(names[:10])}); name one"
        raise NoCheckpointError(errno.ENOENT, problem, folder.label)
    if names:
        return storage.stat(files[names[0]].url)
    for url in (join(folder.url, _SAVED_MODEL), folder.url.rstrip("/") + ".index"):
        if index := _stat(storage, url):
            return index
    seen = ", ".join(entry.name for entry in listed[:5]) + (", ..." if len(listed) > 5 else "")
    problem = f"No checkpoint that tfio reads is in the folder, which holds {seen or 'nothing'}"
    raise NoCheckpointError(errno.ENOENT, problem, folder.label)


def _from_state(storage: Storage, url: str) -> Entry | None:
    """The index of the latest checkpoint; None if the file is a checkpoint that only has that name."""
    from tfio.checkpoint.formats.tf_state import MAX_STATE_BYTES, parse_state

    state = storage.stat(url, fresh=True)
    if state.size > MAX_STATE_BYTES:
        with storage.source(state) as source:
            if b"model_checkpoint_path" in source.read(0, HEAD_BYTES):
                raise damaged(state, f"it has {state.size} bytes; a state file's limit is {MAX_STATE_BYTES}")
    if state.size > MAX_STATE_BYTES or b"\0" in (data := storage.read_bytes(state)):
        return None
    written = parse_state(data, state.label).model_checkpoint_path
    # An absolute path, or one from where the job ran, goes stale when the folder is moved or copied.
    relative = posixpath.normpath(written.removeprefix(parent(state.url) + "/").replace("\\", "/"))
    for name in dict.fromkeys([relative, posixpath.basename(relative)]):
        if stays_inside(name) and (index := _stat(storage, beside(state.url, f"{name}.index"))):
            return index
    if not stays_inside(relative) or "://" in written.removeprefix(parent(state.url)):
        problem = f"it points to {redact(written)!r:.300}, outside its folder; if that is meant, open that"
        raise damaged(state, problem)
    problem = "The state file names this checkpoint as the latest, but it is missing"
    raise FileNotFoundError(errno.ENOENT, problem, redact(beside(state.url, f"{relative}.index")))
