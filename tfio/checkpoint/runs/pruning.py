"""Plans what to delete from a run, and carries out as much of a plan as still holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfio.checkpoint.runs.base import Run, Saved
from tfio.checkpoint.runs.retention import Retention


@dataclass
class Plan:
    run: Run
    doomed: list[Saved]
    kept: list[tuple[Saved, str]]
    """Each with the reason why it stays."""


def plan_pruning(
    run: Run, saves: Sequence[Saved], rules: Retention, incomplete_before: float = -math.inf
) -> Plan:
    """Spares pins, the recorded best, the latest, and incomplete saves written to since the given time.

    A broken checkpoint never takes a sound one's place: those that push others out are examined first.
    """
    while True:
        rotating = [saved for saved in saves if saved.status == "complete" and saved.rotates]
        plan = _plan(run, saves, rotating, rules, incomplete_before)
        displaces = any(saved.status == "complete" for saved in plan.doomed)
        if not displaces or run.all_sound(rules.winners(rotating)):
            return plan


def _plan(
    run: Run, saves: Sequence[Saved], rotating: list[Saved], rules: Retention, incomplete_before: float
) -> Plan:
    reasons = rules.reasons(rotating)
    for saved in rotating[-1:]:
        reasons.setdefault(saved.name, "latest")
    plan = Plan(run, [], [])
    for saved in saves:
        reason = "pinned" if run.is_pinned(saved) else "recorded best" if saved.best else saved.spared
        reason = reason or reasons.get(saved.name, "latest" if saved.latest else "")
        if not reason and saved.status == "incomplete":
            # An object store gives no time for an empty folder.
            written = saved.time if saved.time is not None else math.inf if saved.files else 0.0
            reason = "" if written < incomplete_before else "incomplete"
        if reason:
            plan.kept.append((saved, reason))
        else:
            plan.doomed.append(saved)
    return plan


def plan_removal(run: Run, wanted: Sequence[str]) -> Plan:
    doomed = list({saved.name: saved for saved in map(run.find, wanted)}.values())
    if pinned := [saved.name for saved in doomed if saved.pinned]:
        raise PermissionError(f"{run.label}: {', '.join(pinned)} is pinned; unpin it first")
    return Plan(run, doomed, [])


def carry_out(plan: Plan, make_plan: Callable[[Run], Plan]) -> list[Saved]:
    """Deletes what both `plan` and a new plan condemn, and returns it.

    Confirmation can take hours. Meanwhile a checkpoint may be pinned, saved again or completed, or the ones
    that were to stay may go.
    """
    if not plan.doomed:
        return []
    run = type(plan.run)(plan.run.storage, plan.run.url)
    agreed = {(saved.name, saved.status, saved.time, saved.files) for saved in plan.doomed}
    doomed = [s for s in make_plan(run).doomed if (s.name, s.status, s.time, s.files) in agreed]
    run.remove(doomed)
    return doomed
