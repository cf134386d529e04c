"""`Dataset`: samples or batches from files of any format, split, shuffled and resumable."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from tfio.config import ConfigLike
from tfio.config.units import parse_size
from tfio.data.collating import Collate
from tfio.data.features import Features
from tfio.data.finishing import Finisher, Stage
from tfio.data.formats.base import Format
from tfio.data.formats.detect import choose_format
from tfio.data.indexed import Indexed
from tfio.data.indexes import Indexes
from tfio.data.options import OnError, Options, Remainder, whole_number
from tfio.data.passes import DatasetPass, agreed_files, check_state, identity, shared_counts
from tfio.data.pipeline import Pipeline, Skips, State
from tfio.data.ranks import Rank, find_rank
from tfio.data.reading import Files, Reading
from tfio.data.shards import Urls, find_shards
from tfio.fs.entry import Entry, redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, normalize
from tfio_cache import Scan
from tfio_cache.trace import is_tracing


class Dataset(Pipeline):
    """Gives dicts: samples, or batches of `batch_size`. Each pass lists the files afresh and pins them.

    Args:
        urls: A URL, glob, brace range, `name@N` or folder, or a list of them.
        features: For TFRecord, the features to parse.
        columns: For other formats, the columns to read.
        format: A name such as "jsonl", or an object such as `Tokens`. By default the files tell.
        shuffle: Permutes the files, then windows of `shuffle_buffer` bytes from `shuffle_shards` files.
        remainder: "exact" gives each sample once, and ends with shorter batches; "drop" gives only
            full batches; "pad" fills the last with repeats, and adds `__mask__` to all.
        distributed: True splits among the job's ranks, False does not. Or give `rank` and `world_size`.
        partitions: Makes the order the same on any number of ranks that divides this, and of workers.
        batches_per_epoch: Each rank gives this many full batches, repeating its files if need be.
        index: The folder of index files, if they are not beside the data.
        on_error: "skip" leaves out damaged samples, and those for which `map` raises; see `skipped`.
    """

    def __init__(
        self,
        urls: Urls,
        *,
        features: Features | None = None,
        columns: Sequence[str] | None = None,
        format: str | Format | None = None,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int | str = "128MiB",
        shuffle_shards: int = 16,
        remainder: Remainder = "exact",
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        partitions: int | None = None,
        batches_per_epoch: int | None = None,
        index: UrlLike | None = None,
        on_error: OnError = "raise",
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._urls = [normalize(url)[1] for url in ([urls] if isinstance(urls, str | PathLike) else urls)]
        self._choices: dict[str, Any] = {"format": format, "features": features, "columns": columns}
        self._options = Options(
            batch_size,
            shuffle,
            seed,
            parse_size(shuffle_buffer) if isinstance(shuffle_buffer, str) else shuffle_buffer,
            shuffle_shards,
            remainder,
            partitions,
            batches_per_epoch,
            on_error,
        )
        self._place = (distributed, rank, world_size)
        self._index = None if index is None else normalize(index)[1]
        self._config = config
        self._storage = Storage(config, storage_options)
        self._stages: tuple[Stage, ...] = ()
        self._known: Files | None = None
        self._scan: Scan | None = None
        self._rank()

    def __repr__(self) -> str:
        shown = ", ".join([*(repr(redact(url)) for url in self._urls[:3]), *["..."] * (len(self._urls) > 3)])
        return f"Dataset({shown}, batch_size={self._options.batch_size}, shuffle={self._options.shuffle})"

    def __getitem__(self, place: object) -> Any:
        raise TypeError(
            "a Dataset is iterated; use .indexed() for random access, or .to_torch() for a DataLoader"
        )

    @property
    def shards(self) -> list[Entry]:
        """The files, as last listed."""
        return list((self._known or self._files()).entries)

    @property
    def format(self) -> Format:
        return (self._known or self._files()).reading.format

    def map(
        self,
        function: Callable[..., Any],
        *,
        threads: int = 1,
        rng: bool = False,
        collate: Collate | None = None,
    ) -> Dataset:
        """A new dataset whose samples go through `function`, in order and before they are batched.

        With `rng`, the function's second argument is a NumPy generator seeded by seed, epoch and sample.
        `collate` makes a batch from a list of the results, in place of the usual stacking.
        """
        if not callable(function):
            raise TypeError(f"map takes a function, not {function!r}")
        mapped = copy.copy(self)
        mapped._stages += (Stage(function, whole_number("threads", threads, least=1), rng, collate),)
        return mapped

    def count(self) -> int:
        """The samples in all the files, whatever the rank. Scans those whose count is not known."""
        return sum(shared_counts(self._files(), Rank()))

    def indexed(self) -> Indexed:
        """Random access to all the samples, whatever the rank, unshuffled and unbatched."""
        files = self._files()
        return Indexed(files, self._finisher(files, files.reading))

    def to_ray(self, *, tasks: int | None = None) -> Any:
        """A Ray Data dataset with a row for each sample. Each node reads through its own cache."""
        from tfio.data.adapters.ray import to_ray

        files = self._files()
        tasks = None if tasks is None else whole_number("tasks", tasks, least=1)
        return to_ray(files, self._finisher(files, self._reading(files, Rank())), tasks, self._config)

    def _finisher(self, files: Files, reading: Reading) -> Finisher:
        return Finisher(
            self._options, self._stages, reading, self.epoch, files.labels if self._stages else ()
        )

    def _rank(self) -> Rank:
        rank, partitions = find_rank(*self._place), self._options.partitions
        if partitions and partitions % rank.world_size:
            raise ValueError(f"the number of ranks, {rank.world_size}, must divide partitions={partitions}")
        return rank

    def _files(self) -> Files:
        """A fresh listing. What was learnt of the files is kept while they stay the same."""
        storage, entries = self._storage, find_shards(self._storage, self._urls)
        if self._known is None or self._known.entries != entries or not all(e.signature for e in entries):
            format = choose_format(storage, entries, **self._choices)
            cached_bytes = sum(entry.size for entry in entries if storage.is_cached(entry.url))
            indexes = Indexes(storage, format, self._index)
            self._known = Files(
                entries, Reading(storage, format, indexes, self._options.on_error == "skip", cached_bytes)
            )
        return self._known

    def _reading(self, files: Files, rank: Rank) -> Reading:
        # A trace needs the scan in any case, to be replayed for smaller caches.
        if not files.exceeds_cache() and not is_tracing():
            return files.reading
        tag = f"{files.fingerprint} {rank.number}/{rank.world_size}"
        if self._scan is None or self._scan.tag != tag:
            self._scan = Scan(tag)
        return replace(files.reading, scan=self._scan)

    def _begin(
        self, epoch: int, state: State | None, workers: int, skips: Skips | None = None
    ) -> DatasetPass:
        rank = self._rank()
        files = agreed_files(self._files, self._options, rank)
        if state:
            check_state(state, files, self._options, rank)
        position = state["position"] if state else None
        reading = self._reading(files, rank)
        return DatasetPass(
            files, reading, self._options, self._stages, rank, epoch, position, workers, skips or Skips()
        )

    def _resident(self) -> list[object]:
        return [self._storage, *self._stages]

    def _identity(self) -> State:
        return identity(self._known or self._files(), self._options)

    def _check(self, state: State) -> None:
        check_state(state, self._files(), self._options, self._rank())
