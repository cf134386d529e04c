"""`open_checkpoint`: any supported checkpoint as a lazy mapping from names to arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from tfio.checkpoint import loading
from tfio.checkpoint.dtypes import IN_TORCH, Array, resolve, to_torch
from tfio.checkpoint.files import Files
from tfio.checkpoint.finding import find
from tfio.checkpoint.formats.detect import read_table
from tfio.checkpoint.formats.diagnosis import damaged
from tfio.checkpoint.slicing import read_slice
from tfio.checkpoint.table import Table, TensorInfo
from tfio.config import ConfigLike
from tfio.errors import DataLossError, FileChangedError, require
from tfio.fs.entry import Entry
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike

if TYPE_CHECKING:
    from tfio.checkpoint.runs.locate import Located

Framework = Literal["numpy", "torch"]
_MOVES = 3


def open_checkpoint(
    url: UrlLike, *, config: ConfigLike = None, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Opens a TensorFlow, safetensors, PyTorch, Keras or `.npz` checkpoint, or a run's latest step.

    It reads headers only, pins the version of every file, and runs no code from the checkpoint.
    """
    return open_with(Storage(config, storage_options), url)


def open_with(storage: Storage, url: UrlLike, step: Located | None = None) -> Checkpoint:
    """`step` is what `url` was found to belong to, if the caller has looked."""
    moves, refetched = 0, False
    while True:
        files = Files(storage)
        try:
            return Checkpoint(files, _table_at(files, url, step))
        except BaseException as error:
            moved = isinstance(error, FileChangedError) and moves < _MOVES
            moves += moved
            # What looks like a damaged header may have been damaged on its way here.
            refetch = isinstance(error, DataLossError) and not refetched and files.discard()
            refetched |= refetch
            files.close(wait=False)
            if not (moved or refetch):
                raise


def _table_at(files: Files, url: UrlLike, step: Located | None) -> Table:
    file, step = find(files.storage, url, step)
    table = read_table(files, file)
    files.hold(table.files)
    if step is None or step.checksums is None:
        return table
    if odd := step.checksums.keys() ^ table.tensors.keys():
        raise damaged(file, f"it and the step's manifest disagree on whether it holds {min(odd)!r}")
    table.metadata, table.is_state = step.values or {}, True
    return table.with_checksums(step.checksums)


class Checkpoint(Mapping[str, Array]):
    """Each access reads anew, into a writable array. Safe across threads and forks, and picklable."""

    def __init__(self, files: Files, table: Table) -> None:
        self._files = files
        self._table = table
        self.format: str = table.format
        """One of tensorflow, safetensors, pytorch, keras and npz."""
        self.files: list[Entry] = table.files
        """All that the checkpoint consists of; an index comes first."""
        self.metadata: dict[str, Any] = table.metadata
        """Numbers, text and lists of them that are stored beside the tensors."""
        self.opaque: dict[str, str] = table.opaque
        """What is stored but cannot be read, such as pickled objects; each with a description."""

    # Mapping's own would read every tensor, and then fail to compare arrays.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self._table.tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._table.tensors

    def __getitem__(self, name: str) -> Array:
        return loading.load(self._files, [self.info(name)])[name]

    def __repr__(self) -> str:
        return f"<Checkpoint {self.files[0].label}: {self.format}, {len(self)} tensors>"

    def safetensors_metadata(self) -> dict[str, str]:
        """What the header of a safetensors copy should carry."""
        if self.format == "pytorch":
            return {"format": "pt"}  # Transformers refuses a file without it.
        if self.format != "safetensors" or self._table.is_state:
            return {}
        return {key: value for key, value in self.metadata.items() if isinstance(value, str)}

    def infos(self) -> list[TensorInfo]:
        """All tensors in the order of their bytes, which is the fastest order to read them in."""
        return loading.in_stored_order(self._table.tensors.values())

    def info(self, name: str) -> TensorInfo:
        """The `name`, `dtype`, `shape`, `size` and `nbytes` of a tensor. It reads nothing."""
        try:
            return self._table.tensors[name]
        except KeyError:
            hint = ""
            if name in self.opaque:
                hint = f"; it is opaque ({self.opaque[name]})"
            elif name in self.metadata:
                hint = "; it is a plain value, in the metadata"
            raise KeyError(f"{self.files[0].label} has no tensor {name!r}{hint}") from None

    def slice(self, name: str) -> Slicer:
        """Index the result as an array. Checksums cover whole tensors, so a part is not verified."""
        return Slicer(self._files, self.info(name))

    def load(self, names: Iterable[str] | None = None, *, framework: Framework = "numpy") -> dict[str, Any]:
        """Reads all tensors, or those named, in parallel. Those that torch has no dtype for stay arrays."""
        convert, tensors = _converter(framework), self._chosen(names)
        arrays = loading.load_stored(self._files, tensors, self._spans(tensors))
        return {name: convert(a) for name, a in arrays.items()} if convert else loading.resolved(arrays)

    def stream(
        self, names: Iterable[str] | None = None, *, framework: Framework = "numpy"
    ) -> Iterator[tuple[str, Any]]:
        """Yields names and tensors: all in the order of their bytes, or those named in the order given."""
        convert, tensors = _converter(framework), self._chosen(names)
        tensors = loading.in_stored_order(tensors) if names is None else tensors
        pairs = loading.stream(self._files, tensors, self._spans(tensors))
        return ((name, convert(array)) for name, array in pairs) if convert else pairs

    def chunks(self, names: Iterable[str]) -> Iterator[Iterator[Array]]:
        """For each name in turn, its elements in C order as flat arrays: for tensors too large to hold.

        Use up each tensor's chunks before taking the next. Its checksum is verified after the last.
        """
        tensors = self._chosen(names)
        return loading.chunks(self._files, tensors, self._spans(tensors))

    def verify(self, on_read: Callable[[int], None] | None = None) -> loading.Verdict:
        """Reads everything, keeping none of it. `on_read` is told of each step's bytes."""
        return loading.verify(self._files, self._table, on_read)

    def close(self) -> None:
        """Arrays that were read stay valid."""
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spans(self, tensors: list[TensorInfo]) -> loading.Spans:
        """A checksum over several tensors is worth its reading only if all of them are wanted."""
        return self._table.spans if len(tensors) == len(self) else ()

    def _chosen(self, names: Iterable[str] | None) -> list[TensorInfo]:
        if names is None:
            return list(self._table.tensors.values())
        return [self.info(name) for name in ([names] if isinstance(names, str) else dict.fromkeys(names))]


class Slicer:
    """Takes integers, slices with any step, `...` and `None`."""

    def __init__(self, files: Files, tensor: TensorInfo) -> None:
        self._files = files
        self._tensor = tensor
        self.shape = tensor.shape
        self.dtype = tensor.dtype

    def __getitem__(self, index: Any) -> Array:
        return read_slice(self._files, self._tensor, index)


def _converter(framework: str) -> Callable[[Array], Any] | None:
    if framework == "numpy":
        return None
    if framework != "torch":
        raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    require("torch", "loading torch tensors")
    return lambda array: to_torch(array) if array.dtype in IN_TORCH else array.view(resolve(array.dtype))
