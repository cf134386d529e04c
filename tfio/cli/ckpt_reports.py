"""How runs and deletion plans are printed, as tables and as JSON."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tfio.cli.output import say, say_table, size_text, time_text

if TYPE_CHECKING:
    from tfio.checkpoint.runs.base import Run, Saved
    from tfio.checkpoint.runs.pruning import Plan


def describe(run: Run, saved: Saved) -> dict[str, Any]:
    from tfio.fs.entry import redact

    # JSON has no NaN or infinity.
    metrics = {name: value if math.isfinite(value) else str(value) for name, value in saved.metrics.items()}
    return {
        "name": saved.name,
        "step": saved.step,
        "url": redact(run.url_of(saved)),
        "status": saved.status,
        "time": saved.time,
        "size": saved.size,
        "metrics": metrics,
        "latest": saved.latest,
        "best": saved.best,
        "pinned": saved.pinned,
        "note": saved.spared or None,
    }


def totals(saves: Sequence[Saved]) -> dict[str, int]:
    incomplete = sum(saved.status == "incomplete" for saved in saves)
    size_bytes = sum(saved.size for saved in saves)
    return {"checkpoints": len(saves) - incomplete, "incomplete": incomplete, "size": size_bytes}


def total_text(saves: Sequence[Saved], runs: int = 1) -> str:
    total = totals(saves)
    counts = [count_text(total["checkpoints"], "checkpoint")]
    if total["incomplete"]:
        counts.append(count_text(total["incomplete"], "incomplete save"))
    where = "" if runs == 1 else f" in {count_text(runs, 'run')}"
    return f"{' and '.join(counts)}{where}, {size_text(total['size'])}"


def count_text(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def names_text(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _rules(run: Run) -> dict[str, Any] | str:
    """The stored rules, or why they cannot be read."""
    from tfio.errors import DataLossError

    try:
        return run.retention().given
    except DataLossError as error:
        return str(error)


def run_json(run: Run) -> dict[str, Any]:
    return {
        "url": run.label,
        "layout": run.layout,
        "retention": _rules(run),
        "checkpoints": [describe(run, saved) for saved in run.saves],
        "total": totals(run.saves),
    }


def say_run(run: Run) -> None:
    say(f"{run.label} ({run.layout}): {total_text(run.saves)}")
    say_saves(run.saves)
    if rules := _rules(run):
        text = rules if isinstance(rules, str) else " ".join(f"{k}={v}" for k, v in rules.items())
        say(f"Retention: {text}")


def _cells(saved: Saved) -> list[object]:
    return [
        "-" if saved.step is None else saved.step,
        saved.name,
        time_text(saved.time),
        size_text(saved.size),
    ]


def say_saves(saves: Sequence[Saved]) -> None:
    rows = []
    for saved in saves:
        marks = [mark for mark in ("latest", "best", "pinned") if getattr(saved, mark)]
        notes = [*([] if saved.status == "complete" else [saved.status]), *marks, saved.spared]
        metrics = " ".join(f"{name}={value:.6g}" for name, value in saved.metrics.items())
        rows.append([*_cells(saved), metrics, ", ".join(filter(None, notes))])
    say_table(["STEP", "NAME", "TIME", "SIZE", "METRICS", "NOTES"], rows, right={"STEP", "SIZE"})


def plan_json(plan: Plan, deleted: Sequence[Saved]) -> dict[str, Any]:
    return {
        "url": plan.run.label,
        "layout": plan.run.layout,
        "delete": [describe(plan.run, saved) for saved in plan.doomed],
        "keep": [{**describe(plan.run, saved), "reason": reason} for saved, reason in plan.kept],
        "deleted": [saved.name for saved in deleted],
    }


def say_plan(plan: Plan) -> None:
    fates = {saved.name: f"keep: {reason}" for saved, reason in plan.kept}
    for saved in plan.doomed:
        marks = [mark for mark in ("latest", "best") if getattr(saved, mark)]
        fates[saved.name] = f"DELETE (the {' and '.join(marks)})" if marks else "DELETE"
    say(f"{plan.run.label} ({plan.run.layout})")
    rows = [[*_cells(saved), fates[saved.name]] for saved in plan.run.saves if saved.name in fates]
    say_table(["STEP", "NAME", "TIME", "SIZE", "PLAN"], rows, right={"STEP", "SIZE"})
