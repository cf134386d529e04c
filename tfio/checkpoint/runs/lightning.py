"""Runs of Lightning's `ModelCheckpoint`: `.ckpt` files in one folder, each with a record of the best."""

from __future__ import annotations

import os
import re

from tfio.checkpoint.reader import Checkpoint, open_checkpoint
from tfio.checkpoint.runs.base import Run, Saved, in_parallel, is_local, mark_latest
from tfio.errors import DataLossError, FileChangedError
from tfio.fs.entry import Entry

_MONITOR = re.compile(r"(callbacks/.*)/monitor", re.DOTALL)
_IN_NAME = re.compile(r"([A-Za-z_][\w.]*)=(-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)")
_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")


class LightningRun(Run):
    layout = "lightning"

    def survey(self) -> list[Saved]:
        files = [file for name, file in self.files.items() if name.endswith(".ckpt") and name[0] != "."]
        found = [pair for pair in in_parallel(self._checkpoint, files) if pair]
        complete = [(saved, best) for saved, best in found if saved.status == "complete"]
        if not complete:
            return []
        # Callbacks save one after another, so files of the same step can differ in what they know.
        newest = max(saved.step or 0 for saved, _ in complete)
        best = {name for saved, names in complete if saved.step == newest for name in names}
        links = {os.path.realpath(f.url): f.name for f in files if is_local(f.url) and os.path.islink(f.url)}
        for saved, _ in complete:
            saved.best = saved.name in best
            if _LAST.fullmatch(saved.name):
                saved.spared, saved.rotates = "Lightning resumes from it", False
            elif links and (link := links.get(os.path.realpath(self.url_of(saved)))):
                saved.rotates = link != saved.name
                saved.spared = f"{link} links to it" if saved.rotates else "a link"
        return mark_latest([saved for saved, _ in found])

    def _checkpoint(self, file: Entry) -> tuple[Saved, set[str]] | None:
        """With the names that it gives for the best checkpoints. None if Lightning did not write it."""
        in_name = {name: float(value) for name, value in _IN_NAME.findall(file.name.removesuffix(".ckpt"))}
        in_name.pop("step", None)
        saved = Saved(file.name, None, file.mtime, self.described([file]), metrics=in_name, examined=True)
        options = self.storage.storage_options
        try:
            with open_checkpoint(file.url, config=self.storage.config, storage_options=options) as opened:
                step = opened.metadata.get("global_step")
                if "pytorch-lightning_version" not in opened.metadata or type(step) is not int:
                    return None
                saved.step = step
                return saved, _read_callbacks(opened, saved)
        except FileNotFoundError:
            return None
        except (DataLossError, FileChangedError) as error:
            saved.status, saved.spared = "unreadable", str(error)
            return saved, set()


def _read_callbacks(opened: Checkpoint, saved: Saved) -> set[str]:
    """Adds the checkpoint's own scores to its metrics, and returns the names of the best checkpoints."""
    best = set()
    for key, metric in opened.metadata.items():
        # Without a monitor, "best" is merely the newest.
        if (found := _MONITOR.fullmatch(key)) and isinstance(metric, str):
            if path := opened.metadata.get(f"{found[1]}/best_model_path"):
                best.add(_name(str(path)))
            scores = (name for name in opened if name.startswith(f"{found[1]}/best_k_models/"))
            for name in scores:
                if _name(name) == saved.name and opened.info(name).size == 1:
                    saved.metrics[metric] = float(opened[name].item())
    return best


def _name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]
