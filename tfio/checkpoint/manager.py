"""`CheckpointManager`: saves, restores and rotates the steps of one training run, on any store."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any, Literal, Self

from tfio.checkpoint.runs import ranks
from tfio.checkpoint.runs.attempt import Attempt
from tfio.checkpoint.runs.background import Background
from tfio.checkpoint.runs.base import PIN_SUFFIX, folder_url, in_parallel
from tfio.checkpoint.runs.checked_files import checksum_of
from tfio.checkpoint.runs.manifest import MAX_STEP, Manifest, checked_metrics, step_name
from tfio.checkpoint.runs.native import TfioRun, read_manifest
from tfio.checkpoint.runs.nested import Flattened, Framework
from tfio.checkpoint.runs.retention import Retention, whole_number
from tfio.checkpoint.runs.state import load_state, open_state, write_state
from tfio.config import ConfigLike
from tfio.errors import DataLossError, FileChangedError
from tfio.fs.entry import redact
from tfio.fs.storage import Storage
from tfio.fs.urls import UrlLike, join

Metrics = Mapping[str, Any] | None


class CheckpointManager:
    """The checkpoints in one folder. Making a manager touches nothing, and every query asks the store.

    A step is kept if any of `keep_last`, `keep_best` (by `metric`, with `mode` "min" or "max") and
    `keep_every` keeps it; with no rule, all are. The next save stores the rules with the run, where they
    stay in force until replaced: `keep_last="all"` stops deletion, and 0 drops either of the others.

    Save from one thread at a time. Any number of threads and processes may read meanwhile.
    """

    def __init__(
        self,
        url: UrlLike,
        *,
        keep_last: int | Literal["all"] | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._url = folder_url(url)
        self._rules = Retention(keep_last, keep_best, keep_every, metric, mode)
        self._storage = Storage(config, storage_options)
        self._background = Background()
        self._seen: int | None = None  # What wait_for_new last returned.

    def __repr__(self) -> str:
        return f"CheckpointManager({redact(self._url)!r})"

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Metrics = None,
        background: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Commits nested state as a step, then applies the retention rules.

        Raises `FileExistsError` for a step at or below the latest, unless `overwrite` is on. With
        `background` it returns once the state is copied; the next call of `save`, `saving`, `restore` or
        `wait` waits for the upload, and raises its error.
        """
        self.wait()
        step, checked, flat = _checked_step(step), checked_metrics(metrics), Flattened(state)
        begin = functools.partial(Attempt, self._storage, self._url, step, overwrite=overwrite)
        if not background:
            return self._write(begin(), flat, checked)
        admitted: Future[None] = Future()
        copied: Future[bool] = Future()

        def upload() -> None:
            try:
                attempt = begin()
            except BaseException as refusal:
                return admitted.set_exception(refusal)
            admitted.set_result(None)
            if copied.result():
                self._write(attempt, flat, checked)

        # The store is asked whether the step may be saved while the state is being copied.
        try:
            self._background.start(f"the background save of step {step} to {redact(self._url)}", upload)
            flat.snapshot()
            admitted.result()
        except BaseException:
            copied.set_result(False)
            raise
        copied.set_result(True)

    @contextmanager
    def saving(
        self,
        step: int,
        *,
        metrics: Metrics = None,
        overwrite: bool = False,
        checksums: bool = False,
        distributed: bool = True,
    ) -> Iterator[str]:
        """Yields a new folder for any writer to fill, and commits it if the block ends without an exception.

        In a torch.distributed job every rank must enter, unless `distributed` is off: all get the same
        folder, and rank 0 commits once all have left. `metrics` is read again at that point. The manifest
        lists each file's size; with `checksums`, the files are read back for their CRC32C too.
        """
        step = _checked_step(step)
        alone = self._saving_alone(step, metrics, overwrite=overwrite, checksums=checksums)
        group = ranks.process_group() if distributed else None
        with alone if group is None else ranks.together(group, redact(self._url), step, alone) as url:
            self.wait()
            yield url

    def wait(self) -> None:
        """Waits for this manager's background save, and raises its error if it failed."""
        self._background.wait()

    def steps(self) -> list[int]:
        """The committed steps, in order."""
        return list(self._list().manifests)

    def latest_step(self) -> int | None:
        return max(self.steps(), default=None)

    def best_step(self) -> int | None:
        """The best by the metric of `keep_best`, of the steps that have their files; else None."""
        run = self._list()
        rules = self._rules.over(run.retention())
        if not rules.keep_best:
            raise ValueError(f"{run.label}: the run has no keep_best rule to say what is best")
        saves = run.committed()
        while not run.all_sound(best := rules.best([s for s in saves if s.status == "complete"])[:1]):
            pass
        return best[0].step if best else None

    def metrics(self, step: int | None = None) -> dict[str, float]:
        return self._manifest(step).metrics

    def url_of(self, step: int | None = None) -> str:
        """The folder that holds a step's files: what `saving` yielded. By default, the latest step's."""
        return join(self._url, self._manifest(step).folder)

    def restore(
        self, step: int | None = None, *, key: str | int | None = None, framework: Framework | None = None
    ) -> Any:
        """The state of a step, by default the latest, with every checksum verified.

        With `key`, only `state[key]` is fetched. Tensors come back on the CPU, as the kind that they were
        or as `framework`. A damaged step raises `DataLossError`; an older one never takes its place.
        """
        if framework not in (None, "numpy", "torch"):
            raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
        self.wait()
        manifest = self._manifest(step)
        while True:
            if not manifest.has_state:
                raise ValueError(
                    f"{redact(self._url)}: step {manifest.step} was written inside saving(); "
                    f"load it from url_of({manifest.step}) with the library that wrote it"
                )
            try:
                stored = open_state(self._storage, self._url, manifest)
                return load_state(self._storage, stored, key, framework)
            except (DataLossError, FileChangedError, FileNotFoundError):
                # The trainer may have rotated or overwritten the step while it was being read.
                failed, manifest = manifest, self._manifest(step)
                if manifest.folder == failed.folder:
                    raise

    def wait_for_new(
        self, after: int | None = None, *, timeout: float | None = None, poll_seconds: float = 5.0
    ) -> int | None:
        """The latest step, once it is above `after`; None if `timeout` seconds pass first.

        `after` is by default the step that this last returned, so that a loop sees no step twice.
        """
        if not poll_seconds > 0:
            raise ValueError(f"poll_seconds must be above 0, not {poll_seconds}")
        after = self._seen if after is None else after
        deadline = monotonic() + (math.inf if timeout is None else timeout)
        while (latest := self.latest_step()) is None or (after is not None and latest <= after):
            if (left := deadline - monotonic()) <= 0:
                return None
            sleep(min(poll_seconds, left))
        self._seen = latest
        return latest

    def pin(self, step: int) -> None:
        """Protects a committed step from retention, pruning, removal and overwriting."""
        self.wait()
        self._list().pin(step_name(self._manifest(_checked_step(step)).step))

    def unpin(self, step: int) -> None:
        self._list().unpin(step_name(_checked_step(step)))

    def pinned_steps(self) -> list[int]:
        run = self._list()
        return [step for step in run.manifests if step_name(step) + PIN_SUFFIX in run.files]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def _list(self) -> TfioRun:
        return TfioRun(self._storage, self._url)

    def _manifest(self, step: int | None) -> Manifest:
        if step is None:
            return self._list().latest_manifest()
        return read_manifest(self._storage, self._url, _checked_step(step))

    def _write(self, attempt: Attempt, state: Flattened, metrics: dict[str, float]) -> None:
        with attempt.open() as url:
            files = write_state(self._storage, url, state)
            if lost := {file[:2] for file in files} - {file[:2] for file in attempt.written()}:
                raise DataLossError(f"{redact(url)}: {min(lost)[0]} was written, but is not there in full")
            attempt.commit(files, metrics, has_state=True)
        attempt.rotate(self._rules)

    @contextmanager
    def _saving_alone(
        self, step: int, metrics: Metrics, *, overwrite: bool, checksums: bool
    ) -> Iterator[str]:
        self.wait()
        checked_metrics(metrics)
        attempt = Attempt(self._storage, self._url, step, overwrite=overwrite)
        with attempt.open() as url:
            yield url
            # An empty step would count as the latest, and rotate a real one away.
            if not (files := attempt.written()):
                raise ValueError(f"{redact(url)}: nothing was written here, so step {step} was not committed")
            attempt.flush(files)
            if checksums:
                crcs = in_parallel(lambda file: checksum_of(self._storage, join(url, file.name)), files, 4)
                files = [file._replace(crc32c=crc) for file, crc in zip(files, crcs, strict=True)]
            attempt.commit(files, checked_metrics(metrics), has_state=False)
        attempt.rotate(self._rules)


def _checked_step(step: int) -> int:
    if (step := whole_number("step", step, 0)) > MAX_STEP:
        raise ValueError(f"step must be at most {MAX_STEP}, not {step}")
    return step
