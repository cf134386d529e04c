"""Runs of Hugging Face's Trainer: folders `checkpoint-500`, whose last file is `trainer_state.json`."""

from __future__ import annotations

import functools
import re
from typing import Any

from tfio.checkpoint.finding import BESIDE_WEIGHTS
from tfio.checkpoint.formats.safetensors import parse_json
from tfio.checkpoint.runs.base import Run, Saved, in_parallel, last_written, mark_latest
from tfio.checkpoint.runs.documents import read_parsed
from tfio.errors import DataLossError

_FOLDER = re.compile(r"(tmp-)?checkpoint-([0-9]{1,18})")
_STATE = "trainer_state.json"
_UNMARKED = "nothing shows that the Trainer wrote it"
_NOT_WEIGHTS = (".json", ".txt", ".md", ".jinja", ".model")
_NOT_METRICS = re.compile(r"step|total_flos|.*_(runtime|per_second)")


class TrainerRun(Run):
    layout = "trainer"
    marker = "training_args.bin"

    def survey(self) -> list[Saved]:
        folders = [match for name in self.folders if (match := _FOLDER.fullmatch(name))]
        found = in_parallel(self._checkpoint, folders)
        if all(saved.spared == _UNMARKED for saved, _ in found):
            return []
        saves = mark_latest([saved for saved, _ in found])
        bests = {saved.name: best for saved, best in found}
        best = next((bests[saved.name] for saved in reversed(saves) if saved.status == "complete"), set())
        for saved in saves:
            saved.best = saved.name in best
        return saves

    def flaw(self, saved: Saved) -> str:
        names = [file.name.partition("/")[2] for file in saved.files]
        if all(name.endswith(_NOT_WEIGHTS) or BESIDE_WEIGHTS.fullmatch(name) for name in names):
            return f"{self.label}/{saved.name}: the model's weights are missing"
        return super().flaw(saved)

    def _checkpoint(self, found: re.Match[str]) -> tuple[Saved, set[str]]:
        """With the names that its state gives for the best checkpoint."""
        name, step = found[0], int(found[2])
        entries = self.files_below(name)
        by_name = {file.name: entry for file, entry in zip(self.described(entries), entries, strict=True)}
        state_file = by_name.get(f"{name}/{_STATE}")
        files = self.described(sorted(entries, key=lambda entry: entry is not state_file))
        saved = Saved(name, step, last_written(entries), files, "incomplete", folder=name)
        if state_file is None or found[1]:  # Some versions write to tmp-checkpoint-500, then rename it.
            if not found[1] and f"{name}/{self.marker}" not in by_name:
                saved.spared = _UNMARKED
            return saved, set()
        try:
            state = read_parsed(self.storage, state_file, functools.partial(parse_json, what="the state"))
        except FileNotFoundError:
            return saved, set()
        except DataLossError as error:  # Cut off while it was written, or damaged since.
            saved.spared = str(error)
            return saved, set()
        saved.status, saved.metrics = "complete", _metrics(state.get("log_history"), step)
        best = re.split(r"[/\\]", str(state.get("best_model_checkpoint")).rstrip("/\\"))[-1]
        return saved, {best, f"checkpoint-{state.get('best_global_step')}"}


def _metrics(history: Any, step: int) -> dict[str, float]:
    """What was logged at exactly this step."""
    rows = [row for row in history if isinstance(row, dict)] if isinstance(history, list) else []
    return {
        name: float(value)
        for row in rows
        if row.get("step") == step
        for name, value in row.items()
        if (type(value) is float or (type(value) is int and value.bit_length() < 1000))
        and not _NOT_METRICS.fullmatch(name)
    }
