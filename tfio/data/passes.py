"""One epoch of a dataset on one rank: agrees on the files with the other ranks, plans, and keeps position."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from tfio import metrics
from tfio.data.blocks import Block, join
from tfio.data.finishing import Finisher, Stage
from tfio.data.lanes import Lane, Sizes, Step, in_turn, steps_of
from tfio.data.options import Options
from tfio.data.pipeline import Pass, Skips, State
from tfio.data.plan import Planner, Schedule, in_share_order, is_counted
from tfio.data.ranks import Rank
from tfio.data.reading import Files, Reading, naming_samples
from tfio.data.spans import share_of, whole_files
from tfio.data.streams import Position
from tfio.data.threads import decoders

_SPARE_FILES = 8
_FEW_FILES = 256


def identity(files: Files, options: Options) -> State:
    order: State = {"shuffle": options.shuffle, "seed": options.seed, "partitions": options.partitions}
    if options.shuffle:
        order |= {"shuffle_buffer": options.shuffle_buffer, "shuffle_shards": options.shuffle_shards}
    return {"files": files.summary(), "order": order}


def check_state(state: State, files: Files, options: Options, rank: Rank) -> None:
    ours = identity(files, options)
    if not isinstance(state.get("files"), dict) or not isinstance(state.get("order"), dict):
        raise ValueError("this is not the state of a dataset")
    if state["files"] != ours["files"]:
        raise ValueError(
            f"the state was made for other files, or other versions of them: {_in_words(state['files'])}, "
            f"where the dataset has {_in_words(ours['files'])}; use set_epoch() to start an epoch afresh"
        )
    _check_same(state["order"], ours["order"], "")
    if state["position"] is not None:
        advice = "; only a dataset with partitions= resumes mid-epoch with another"
        _check_same(state["position"], _layout(options, rank), advice)


def _check_same(saved: State, ours: State, advice: str) -> None:
    for name, value in ours.items():
        if saved.get(name) != value:
            advice = advice if name in ("world_size", "batch_size") else ""
            raise ValueError(f"the state was made with {name}={saved.get(name)!r}, not {value!r}{advice}")


def _layout(options: Options, rank: Rank) -> State:
    """What else a position within an epoch depends on."""
    if options.partitions:
        return {}
    names = ("batch_size", "remainder", "batches_per_epoch")
    return {"world_size": rank.world_size, **{name: getattr(options, name) for name in names}}


def _in_words(summary: State) -> str:
    digest = str(summary.get("digest"))[:8]
    return f"{summary.get('count')} files of {summary.get('bytes')} bytes (digest {digest})"


def agreed_files(list_files: Callable[[], Files], options: Options, rank: Rank) -> Files:
    """Lists the files, and makes sure that every rank will share out the same ones in the same way."""
    found: list[Files] = []

    def look() -> tuple[State, State]:
        found.append(list_files())
        ours = identity(found[0], options)
        return ours["files"], {**ours["order"], **_layout(options, rank), "batch_size": options.batch_size}

    (files, settings), *others = rank.gather(look)
    for number, (their_files, their_settings) in enumerate(others, 1):
        if their_files != files:
            raise ValueError(
                f"the ranks see different files: rank 0 has {_in_words(files)}, rank {number} has "
                f"{_in_words(their_files)}; if each is to read its own, pass distributed=False"
            )
        for name, value in settings.items():
            if their_settings.get(name) != value:
                raise ValueError(
                    f"rank 0 has {name}={value!r}, but rank {number} has {their_settings.get(name)!r}"
                )
    return found[0]


def shared_counts(files: Files, rank: Rank) -> list[int]:
    """Connected ranks each count a part of the files."""
    entries = files.entries
    if rank.connected:
        # Collective even if this rank knows the counts, since another may not.
        mine = slice(*(len(entries) * number // rank.world_size for number in (rank.number, rank.number + 1)))
        known = files.counts
        parts = rank.gather(
            lambda: (known[mine] if known else files.reading.counts(entries[mine]), bool(known))
        )
        files.counts = [count for part, _ in parts for count in part]
        if len(entries) <= _FEW_FILES and not all(knew for _, knew in parts):
            _share_indexes(files, rank, mine)
    elif files.counts is None:
        # Ranks on one host share what is remembered, so each begins at another place.
        first = len(entries) * rank.number // rank.world_size
        counts = files.reading.counts(entries[first:] + entries[:first])
        files.counts = counts[len(entries) - first :] + counts[: len(entries) - first]
    return files.counts


def _share_indexes(files: Files, rank: Rank, mine: slice) -> None:
    """With few files, ranks start reading midway through those that others have scanned."""
    indexes = files.reading.indexes
    parts = rank.gather(lambda: [indexes.known(entry) for entry in files.entries[mine]])
    for entry, index in zip(files.entries, (index for part in parts for index in part), strict=True):
        if index is not None and index.offsets is not None:
            files.reading.received[entry] = index


class DatasetPass(Pass):
    finisher: Finisher

    def __init__(
        self,
        files: Files,
        reading: Reading,
        options: Options,
        stages: Sequence[Stage],
        rank: Rank,
        epoch: int,
        position: State | None,
        workers: int,
        skips: Skips,
    ) -> None:
        self.epoch = epoch
        plain_batches = options.batch_size and not (options.shuffle or options.partitions or stages)
        self.reading = reading = replace(reading, late_text=bool(plain_batches), shuffled=options.shuffle)
        self.entries = files.entries
        self.skips = skips
        self._options = options
        self._rank = rank
        self._identity = identity(files, options)
        self._steps = 0  # Delivered in this epoch; with partitions, since this pass began.
        self._schedule: Schedule | None = None
        self._expansion = 1
        self._last_lane = -1
        self._leftover_steps = 0  # Delivered from the rows that the lanes had left over.
        self._places: dict[int, tuple[Callable[[int], Position] | None, int]] = {}  # By lane, to be located.

        counted = is_counted(options, rank.world_size, epoch)
        counts = shared_counts(files, rank) if counted or len(files.entries) < rank.world_size else None
        spans = in_share_order(whole_files(files.entries, counts), options)
        planner = Planner(options, reading, spans, rank.number, rank.world_size, epoch)
        self.lanes = (self._plan_counted if counted else self._plan_streaming)(
            planner, position, max(1, workers)
        )

        balanced = rank.world_size > 1 or options.batches_per_epoch
        spare = [*self.lanes[0].streams[0].spans[:_SPARE_FILES], *spans[:_SPARE_FILES]] if balanced else []
        self.finisher = Finisher(options, stages, reading, epoch, files.labels if stages else (), spare)
        if counts and (rank.connected or rank.number == 0):
            for reason in reading.damaged.values():
                self.skips.add(None, reason)

    def _plan_counted(self, planner: Planner, position: State | None, workers: int) -> list[Lane]:
        if position:
            self._expansion = position["expansion"]
        elif self._options.shuffle and planner.files and not self.reading.format.fixed_index:
            first, measures = planner.files[0], self._rank.number == 0 or not self._rank.connected
            self._expansion = self._rank.gather(lambda: self.reading.expansion(first) if measures else 0)[0]
        samples, lanes = (position["samples"], position["lanes"]) if position else (0, workers)
        planned, self._schedule = planner.counted(samples, lanes, self._expansion)
        self._steps = self._schedule.steps_to(samples)
        self._last_lane = (self._steps - 1) % len(planned)
        return planned

    def _plan_streaming(self, planner: Planner, position: State | None, workers: int) -> list[Lane]:
        if position is None:
            return planner.streaming(workers, exactly=False)
        lanes = planner.streaming(len(position["lanes"]), exactly=True)
        self._steps, self._last_lane = position["steps"], position["last_lane"]
        self._leftover_steps = position["leftover_steps"]
        for number, (window, places, skip) in enumerate(position["lanes"]):
            lane, done = lanes[number], share_of(self._steps, number, len(lanes))
            start = Position(window, tuple((span, row) for span, row in places), skip)
            if position["rank"] != self._rank.number:
                # Another rank's places mean nothing here, but it has taken as many steps.
                start = Position(skip=done * lane.step_rows)
            sizes = lane.sizes if lane.sizes.full is None else Sizes(lane.sizes.full - done)
            lanes[number] = replace(lane, start=start, sizes=sizes)
        return lanes

    def steps(self) -> Generator[Step, None, None]:
        threads = decoders(len(self.lanes))
        return self.merged(
            [lane.steps(self.reading, threads, self.skips.report, self.waited) for lane in self.lanes]
        )

    def merged(self, lanes: Sequence[Generator[Any, None, Block | None]]) -> Generator[Any, None, None]:
        """The lanes' steps in turn, and then steps made of what they had left over."""
        with naming_samples(self.entries):
            if leftovers := (yield from in_turn(lanes, (self._last_lane + 1) % len(lanes))):
                rows = self._options.step_rows
                rest = join(leftovers)[self._leftover_steps * rows :]
                yield from steps_of(rest, rows, drop=self._options.remainder == "drop")

    def advance(self, step: Any) -> None:
        self._steps += 1
        if step.lane < 0:
            self._leftover_steps += 1
        else:
            self._last_lane = step.lane
            self._places[step.lane] = step.locate, step.offset

    def identity(self) -> State:
        return {name: dict(part) for name, part in self._identity.items()}

    def position(self) -> State:
        layout = _layout(self._options, self._rank)
        if self._schedule:
            samples = self._schedule.after(self._steps)
            return {**layout, "samples": samples, "lanes": len(self.lanes), "expansion": self._expansion}
        lanes = []
        for lane in self.lanes:
            locate, offset = self._places.get(lane.number, (None, 0))
            window, places, skip = locate(offset) if locate else lane.start
            lanes.append([window, [list(place) for place in places], skip])
        return {
            **layout,
            "rank": self._rank.number,
            "steps": self._steps,
            "lanes": lanes,
            "last_lane": self._last_lane,
            "leftover_steps": self._leftover_steps,
        }

    def waited(self, seconds: float) -> None:
        metrics.record_wait(self.reading.storage.cache, seconds)
