"""How long each command takes to end after Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from bench.harness import Bench, Result, generated, scratch
from bench.interrupts import COMMANDS, Ending, interrupt, interrupt_waiting, lay_out, make_inputs, make_trace

SIZE = 256 << 20
_FLOW_BYTES = 16 << 20


def waiting(bench: Bench, command: str, folder: Path) -> Ending | None:
    return interrupt_waiting(command, COMMANDS[command], bench.store, folder)


def working(bench: Bench, command: str, folder: Path) -> Ending | None:
    def moved_bytes() -> int:
        return bench.store.counts["bytes_sent"] + bench.store.counts["bytes_received"]

    if command.startswith("tune"):
        make_trace(folder)
    enough = moved_bytes() + _FLOW_BYTES
    env = {"TFIO_CACHE_DIRECTORY": str(folder / "cache")}
    return interrupt(command, folder, lambda _: moved_bytes() > enough, env)


def endings(bench: Bench, press: Callable[[Bench, str, Path], Ending | None]) -> Iterator[float]:
    inputs = generated("interrupts", lambda folder: make_inputs(folder, SIZE))
    for command in COMMANDS:
        while bench.store.objects:
            bench.store.let_go(bench.store.objects.popitem()[1])
        with scratch() as folder:
            lay_out(bench.store, inputs, folder)
            if ending := press(bench, command, folder):
                assert ending.status == 130 and "Traceback" not in ending.errors, (command, ending)
                yield ending.seconds


def run(bench: Bench) -> None:
    for state, press in [("waits for a stalled store or a lock", waiting), ("moves data", working)]:
        if bench.wants(work := f"Ctrl-C while a command {state}"):
            rounds = [list(endings(bench, press)) for _ in range(bench.rounds)]
            note = f"The slowest of {len(rounds[0])} commands"
            bench.record(Result(work, "s", {"tfio": list(map(max, rounds))}, "lower", bar=1, note=note))
