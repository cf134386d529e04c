"""Runs of `tf.train.CheckpointManager`: prefixes such as `ckpt-7`, and a state file that lists them."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from tfio.checkpoint.formats.tf_state import MAX_STATE_BYTES, STATE_NAME, State, parse_state
from tfio.checkpoint.runs.base import Run, Saved, last_written
from tfio.checkpoint.runs.documents import read_parsed
from tfio.fs.entry import Entry
from tfio.fs.urls import join

_PART = re.compile(r"(.+)\.(?:index|meta|data-[0-9]{5}-of-([0-9]{5}))")
_NUMBER = re.compile(r"[0-9]+")
_UNFINISHED = re.compile(r"(.+)_temp(?:_[0-9a-f]{32})?")


class TensorFlowRun(Run):
    layout = "tensorflow"

    def survey(self) -> list[Saved]:
        parts: defaultdict[str, list[Entry]] = defaultdict(list)
        for name, file in self.files.items():
            if found := _PART.fullmatch(name):
                parts[found[1]].append(file)
        if STATE_NAME not in self.files or not parts or not (state := self._state()):
            return []
        times = {_name(path): time for path, time in _listed(state)}
        series = {_series(name) for name in times}
        # Other files end in .index or .meta too.
        prefixes = [name for name in parts if name in times or _series(name) in series]
        saves = [self._prefix(name, parts[name], times) for name in prefixes]
        for name in self.folders:
            if (found := _UNFINISHED.fullmatch(name)) and _series(found[1]) in series:
                entries = self.files_below(name)
                time, files = last_written(entries or [self.folders[name]]), self.described(entries)
                saves.append(Saved(name, _step(found[1]), time, files, "incomplete", folder=name))
        # The state file gives the order: after a rollback, the latest has not the highest number.
        places = {name: place for place, name in enumerate(times)}
        saves.sort(key=lambda s: (s.status == "incomplete", places.get(s.name, -1), s.step or 0, s.name))
        for saved in [saved for saved in saves if saved.name in places and saved.status != "incomplete"][-1:]:
            saved.latest = True
        return saves

    def withdraw(self, saves: Sequence[Saved]) -> None:
        state, names = self._state(), {saved.name for saved in saves}
        listed = _listed(state) if state else []
        if state and any(_name(path) in names for path, _ in listed):
            self._write_state(state, [(path, time) for path, time in listed if _name(path) not in names])
        super().withdraw(saves)

    def adopt(self, saved: Saved) -> None:
        state = self._state() or State("")
        listed = _listed(state)
        if not saved.spared and all(_name(path) != saved.name for path, _ in listed):
            # The copied ones keep their order, and go before any higher step that was here already.
            later = [
                f"{name}.index" in self.files and (_step(name) or 0) > (saved.step or 0)
                for name in (_name(path) for path, _ in listed)
            ]
            listed.insert([*later, True].index(True), (saved.name, saved.time))
            self._write_state(state, listed)

    def _prefix(self, name: str, parts: list[Entry], times: dict[str, float | None]) -> Saved:
        parts.sort(key=lambda part: not part.name.endswith(".index"))
        saved = Saved(name, _step(name), times.get(name) or last_written(parts), self.described(parts))
        counts = [int(found[2]) for part in parts if (found := _PART.fullmatch(part.name)) and found[2]]
        if not parts[0].name.endswith(".index"):
            saved.status = "incomplete"
        elif not any(counts.count(count) == count for count in counts):
            saved.status, saved.spared = "unreadable", f"{parts[0].label}: some of its data files are missing"
        elif not parts[0].size:
            saved.status, saved.spared = "unreadable", f"{parts[0].label}: the index is empty"
        elif name not in times:
            # As those that keep_checkpoint_every_n_hours has set aside are.
            saved.spared, saved.rotates = "not in the state file", False
        return saved

    def _state(self) -> State | None:
        try:
            file = self.storage.stat(join(self.url, STATE_NAME), fresh=True)
            return read_parsed(
                self.storage, file, lambda f, data: parse_state(data, f.label), MAX_STATE_BYTES
            )
        except FileNotFoundError:
            return None

    def _write_state(self, old: State, listed: list[tuple[str, float | None]]) -> None:
        if not listed:
            return self.delete([STATE_NAME])
        # With a path into the folder that the run was copied from, TensorFlow would rotate files there.
        paths = [_name(path) if f"{_name(path)}.index" in self.files else path for path, _ in listed]
        times = [time for _, time in listed if time is not None]
        if len(times) < len(paths):
            times = []
        # TensorFlow forgets checkpoints that are no newer than this mark, and sets it before its first save.
        preserved = old.last_preserved_timestamp or (min(times) - 1 if times else 0.0)
        self.write(STATE_NAME, State(paths[-1], paths, times, preserved).encode())


def _listed(state: State) -> list[tuple[str, float | None]]:
    """Paths with their times, the latest last."""
    paths, times = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
    listed: dict[str, float | None] = dict.fromkeys(paths)
    if len(times) == len(paths):
        listed.update(zip(paths, times, strict=True))
    if latest := state.model_checkpoint_path:
        listed[latest] = listed.pop(latest, None)
    return list(listed.items())


def _name(path: str) -> str:
    """Only the last part counts, so nothing outside the run's folder is ever touched."""
    return posixpath.basename(path.replace("\\", "/"))


def _step(name: str) -> int | None:
    return int(numbers[-1]) if (numbers := _NUMBER.findall(name)) else None


def _series(name: str) -> str:
    """What the prefixes of one manager have in common."""
    return _NUMBER.sub("0", name)
