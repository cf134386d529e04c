"""The two files of a step that `save` wrote: the tensors as safetensors, and the tree around them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, NamedTuple

from tfio.checkpoint import loading
from tfio.checkpoint.collector import collector_paused
from tfio.checkpoint.files import Files
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.formats.safetensors import Writable, aligned_order, read_table, write_safetensors
from tfio.checkpoint.runs.base import THREADS, in_parallel
from tfio.checkpoint.runs.checked_files import check_crc, stat_listed
from tfio.checkpoint.runs.documents import read_parsed, seal, unseal
from tfio.checkpoint.runs.manifest import Manifest, StoredFile
from tfio.checkpoint.runs.nested import Flattened, Framework, branches, plain_values, rebuild, tensor_names
from tfio.checkpoint.table import LARGE_HEADER_BYTES, MANY_TENSORS
from tfio.crc32c import crc32c
from tfio.errors import DataLossError
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import join
from tfio.fs.workers import FILES, result_of

TENSORS_NAME = "state.safetensors"
TREE_NAME = "state.json"
_INTERRUPTED_SECONDS = 0.2


class StoredState(NamedTuple):
    file: Entry
    """The tensors. Its header has been verified."""
    checksums: dict[str, int]
    tree: Any


class _Tally:
    """Passes writes on, and sums them up. The first is the header."""

    def __init__(self, out: Writable) -> None:
        self._out = out
        self.size = self.crc = 0
        self.header: dict[str, int] = {}

    def write(self, data: Any) -> None:
        self.size += len(data)
        self.crc = crc32c(data, self.crc)
        self.header = self.header or {"size": self.size, "crc32c": self.crc}
        self._out.write(data)


def write_state(storage: Storage, folder: str, state: Flattened) -> list[StoredFile]:
    tensors = aligned_order(state.tensors)
    with storage.writer(join(folder, TENSORS_NAME)) as out:
        tally = _Tally(out)
        checksums = write_safetensors(tally, tensors, ([state.array(tensor)] for tensor in tensors))
        tree = seal("state", {"tree": state.tree, "header": tally.header, "checksums": checksums})
        written = FILES.submit(lambda: storage.write_bytes(join(folder, TREE_NAME), tree), THREADS)
        try:
            out.close()
        except BaseException as error:  # The tree must not arrive after the folder has been cleared.
            wait([written], None if isinstance(error, Exception) else _INTERRUPTED_SECONDS)
            raise
    result_of(written)
    return [StoredFile(TENSORS_NAME, tally.size, tally.crc), StoredFile(TREE_NAME, len(tree), crc32c(tree))]


def open_state(storage: Storage, run: str, manifest: Manifest) -> StoredState:
    """Checks both files against the manifest. Reads the tree and the header, but no tensor."""
    listed = {file.name: file for file in manifest.files}
    if not {TENSORS_NAME, TREE_NAME} <= listed.keys():
        raise DataLossError(f"{redact(run)}: the manifest of step {manifest.step} lists no {TENSORS_NAME}")
    stat = functools.partial(stat_listed, storage, join(run, manifest.folder))
    file, tree_file = in_parallel(stat, [listed[TENSORS_NAME], listed[TREE_NAME]])

    def parse(entry: Entry, data: bytes) -> tuple[Any, ...]:
        with collector_paused(len(data) > LARGE_HEADER_BYTES):
            parts = unseal("state", entry, data, _parts)
        check_crc(entry, listed[TREE_NAME].crc32c, crc32c(data))
        return parts

    with storage.source(file) as source:
        source.prefetch(0, 1)
        tree, checksums, header_bytes, header_crc = read_parsed(storage, tree_file, parse)
        found = crc32c(source.read(0, header_bytes))
        if found != header_crc and source.discard():
            found = crc32c(source.read(0, header_bytes))
    check_crc(file, header_crc, found, "its header")
    return StoredState(file, checksums, tree)


def _parts(content: Any) -> tuple[Any, dict[str, int], int, int]:
    header, checksums = content["header"], {name: int(crc) for name, crc in content["checksums"].items()}
    if sorted(tensor_names(content["tree"])) != sorted(checksums):
        raise ValueError("its tree does not refer to each tensor once")
    return content["tree"], checksums, int(header["size"]), int(header["crc32c"])


def load_state(
    storage: Storage, stored: StoredState, key: str | int | None, framework: Framework | None
) -> Any:
    """Fetches only the tensors under `key`, if one is given, and verifies each."""
    tree = stored.tree
    if key is not None:
        if key not in (known := branches(tree)):
            raise KeyError(f"{stored.file.label}: the state has no key {key!r}, only {list(known)!r:.300}")
        tree = known[key]
    many = len(stored.checksums) > MANY_TENSORS
    with Files(storage) as files:
        table = read_table(files, stored.file)
        if odd := table.tensors.keys() ^ stored.checksums.keys():
            raise damaged(stored.file, f"it and {TREE_NAME} disagree on whether it holds {min(odd)!r}")
        tensors = table.with_checksums(stored.checksums).tensors
        arrays = loading.load(files, [tensors[name] for name in tensor_names(tree)])
    with _reading_tree(stored), collector_paused(many):
        return rebuild(tree, arrays, framework)


def load_values(stored: StoredState) -> dict[str, Any]:
    """The numbers, text and the like, by name."""
    with _reading_tree(stored):
        return dict(plain_values(stored.tree))


@contextmanager
def _reading_tree(stored: StoredState) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise damaged(stored.file, f"{TREE_NAME} beside it is malformed: {error!r:.200}") from None
