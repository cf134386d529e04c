"""`tfio ckpt ls`, `latest`, `cp`, `pin`, `unpin`, `rm` and `prune`: the commands that work on runs."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tfio.cli import ckpt_graph
from tfio.cli.ckpt_reports import (
    describe,
    names_text,
    plan_json,
    run_json,
    say_plan,
    say_run,
    say_saves,
    total_text,
    totals,
)
from tfio.cli.output import DryRunOption, JsonOption, YesOption, confirm, printable, progress, say, say_json

if TYPE_CHECKING:
    from tfio.checkpoint.runs.base import Run
    from tfio.checkpoint.runs.pruning import Plan

app = typer.Typer()

RunUrl = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
Steps = Annotated[
    list[str] | None,
    typer.Argument(help="Steps, names or `latest`. With none, RUN is the URL of one checkpoint in a run."),
]
Recursive = Annotated[bool, typer.Option("--recursive", "-r", help="Every run at or below the folder.")]


class _Runs:
    """One run or many. With many, one that fails is reported, and the rest go on."""

    def __init__(self, url: str, *, recursive: bool) -> None:
        from tfio.checkpoint.runs.discovery import find_runs, open_run
        from tfio.fs.storage import Storage

        self._recursive = recursive
        self._failed = False
        found = list(find_runs(Storage(), url)) if recursive else [open_run(Storage(), url)]
        self.runs = sorted((run for run in found if not isinstance(run, OSError)), key=lambda run: run.url)
        for error in found:
            if isinstance(error, OSError):
                self.report(error)

    def report(self, error: Exception) -> None:
        if not self._recursive:
            raise error
        print(f"tfio: {printable(str(error))}", file=sys.stderr)
        self._failed = True

    def finish(self) -> None:
        if self._failed:
            raise typer.Exit(1)


def _chosen(url: str, steps: list[str] | None) -> tuple[Run, list[str]]:
    from tfio.checkpoint.runs.base import folder_url
    from tfio.checkpoint.runs.discovery import open_run
    from tfio.fs.entry import redact
    from tfio.fs.storage import Storage
    from tfio.fs.urls import parent

    if steps:
        return open_run(Storage(), url), steps
    whole = folder_url(url)
    name = whole.rpartition("/")[2]
    try:
        run = open_run(Storage(), parent(whole))
        if name in (run.find(name).name, run.find(name).folder, run.find(name).files[0].name):
            return run, [name]
    except (FileNotFoundError, IndexError):
        pass
    raise ValueError(f"{redact(whole)} is not a checkpoint in a run; give a run and then its steps")


@app.command()
def ls(url: RunUrl, recursive: Recursive = False, json: JsonOption = False) -> None:
    """List a run's checkpoints and incomplete saves."""
    found = _Runs(url, recursive=recursive)
    saves = [saved for run in found.runs for saved in run.saves]
    if json and recursive:
        say_json(
            {"runs": list(map(run_json, found.runs)), "total": {"runs": len(found.runs), **totals(saves)}}
        )
    elif json:
        say_json(run_json(found.runs[0]))
    else:
        for run in found.runs:
            say_run(run)
            if recursive:
                say()
        if recursive:
            say(f"Total: {total_text(saves, len(found.runs))}")
    found.finish()


@app.command()
def latest(
    url: RunUrl,
    only_url: Annotated[bool, typer.Option("--url", help="Print only the URL to load it from.")] = False,
    json: JsonOption = False,
) -> None:
    """Show a run's newest complete checkpoint."""
    from tfio.checkpoint.runs.discovery import latest_url, open_run, sound_latest
    from tfio.fs.entry import redact
    from tfio.fs.storage import Storage

    if only_url and not json:
        return say(redact(latest_url(Storage(), url)))
    run = open_run(Storage(), url)
    saved = sound_latest(run)
    if json:
        return say_json(describe(run, saved))
    say(redact(run.url_of(saved)))
    later = [s for s in run.saves if s.status == "incomplete" and (s.step or 0) >= (saved.step or 0)]
    say_saves([saved, *later])


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A run, or one checkpoint of any format.")],
    target: Annotated[str, typer.Argument(help="The folder to copy into.")],
    step: Annotated[
        list[str] | None, typer.Option(help="Only this step or name, or `latest`; may be repeated.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace checkpoints that differ.")] = False,
    json: JsonOption = False,
) -> None:
    """Copy a run or a checkpoint, and read the copy back to verify it."""
    from tfio.checkpoint.runs.copying import plan_copy
    from tfio.cli.output import size_text
    from tfio.fs.entry import redact
    from tfio.fs.storage import Storage

    copy = plan_copy(Storage(), source, target, step or ())
    with progress("Copying", copy.size) as advance:
        copied = copy.carry_out(overwrite=overwrite, on_copied=advance)
    if json:
        names = {
            "copied": [n for n in copied if copied[n]],
            "unchanged": [n for n in copied if not copied[n]],
        }
        return say_json(
            {"target": redact(copy.target), **names, "left_out": copy.left_out, "size": copy.size}
        )
    for name, new in copied.items():
        say(f"{name}: {'copied' if new else 'already there'}")
    say(f"Copied and read back {size_text(copy.size)} in {redact(copy.target)}")
    if copy.left_out:
        say(f"Left out, as they are not complete checkpoints of the run: {names_text(copy.left_out)}")


@app.command()
def pin(url: RunUrl, steps: Steps = None, json: JsonOption = False) -> None:
    """Protect checkpoints from tfio's retention, prune and rm."""
    run, wanted = _chosen(url, steps)
    names = [run.find(name).name for name in wanted]
    for name in names:
        run.pin(name)
    say_json({"pinned": names}) if json else say(f"Pinned {', '.join(names)}")
    if run.layout != "tfio":
        print("tfio: the framework's own rotation does not know about pins", file=sys.stderr)


@app.command()
def unpin(url: RunUrl, steps: Steps = None, json: JsonOption = False) -> None:
    """Take pins off again. This deletes no checkpoint."""
    run, wanted = _chosen(url, steps)
    names = [run.find(name).name for name in wanted]
    for name in names:
        run.unpin(name)
    say_json({"unpinned": names}) if json else say(f"Unpinned {', '.join(names)}")


@app.command()
def rm(
    url: RunUrl,
    steps: Steps = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Delete checkpoints or incomplete saves from a run."""
    from tfio.checkpoint.runs.pruning import plan_removal

    run, wanted = _chosen(url, steps)
    plan = plan_removal(run, wanted)
    names = [saved.name for saved in plan.doomed]
    _delete([plan], lambda run: plan_removal(run, names), _raise, dry_run=dry_run, yes=yes, json=json)


@app.command()
def prune(
    url: RunUrl,
    keep_last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the N newest.")] = None,
    keep_best: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the N best.")] = None,
    metric: Annotated[str | None, typer.Option(help="What --keep-best ranks by.", metavar="NAME")] = None,
    mode: Annotated[Literal["min", "max"] | None, typer.Option(help="Which end of it is best.")] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep steps that are multiples of N.")
    ] = None,
    incomplete_older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Delete incomplete saves idle for this long, such as 1d."),
    ] = None,
    recursive: Recursive = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Delete what no rule keeps. With no rule given, apply those stored with the run."""
    from tfio.checkpoint.runs.pruning import plan_pruning
    from tfio.checkpoint.runs.retention import Retention
    from tfio.config.units import parse_duration

    before = -math.inf
    if incomplete_older_than is not None:
        try:
            if incomplete_older_than.strip()[-1:].isdigit():  # Meant as days, 7 would hit a live save.
                raise ValueError("expected a unit, as in 30min, 12h or 7d")
            before = time.time() - parse_duration(incomplete_older_than)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--incomplete-older-than") from None
    if (metric or mode) and not keep_best:
        raise typer.BadParameter("--metric and --mode have no effect without it", param_hint="--keep-best")

    def make_plan(run: Run) -> Plan:
        rules = stored = run.retention()
        if keep_last or keep_best or keep_every or incomplete_older_than is not None:
            ranking = (
                (metric, mode) if metric and metric != stored.metric else (stored.metric, mode or stored.mode)
            )
            if keep_best and not all(ranking):
                raise ValueError(f"{run.label}: --keep-best needs --metric, and --mode min or max")
            rules = Retention(keep_last, keep_best, keep_every, *(ranking if keep_best else (None, None)))
        return plan_pruning(run, run.saves, rules, before)

    found, plans = _Runs(url, recursive=recursive), []
    for run in found.runs:
        try:
            plans.append(make_plan(run))
        except (OSError, ValueError) as error:
            found.report(error)
    _delete(plans, make_plan, found.report, dry_run=dry_run, yes=yes, json=json)
    found.finish()


app.command()(ckpt_graph.graph)


def _raise(error: Exception) -> None:
    raise error


def _delete(
    plans: Sequence[Plan],
    make_plan: Callable[[Run], Plan],
    report: Callable[[Exception], None],
    *,
    dry_run: bool,
    yes: bool,
    json: bool,
) -> None:
    """Shows the plans, asks, and deletes."""
    from contextlib import nullcontext, redirect_stdout

    from tfio.checkpoint.runs.pruning import carry_out

    doomed = [saved for plan in plans for saved in plan.doomed]
    what = total_text(doomed, sum(bool(plan.doomed) for plan in plans))
    if not (json and (yes or dry_run)):
        with redirect_stdout(sys.stderr) if json else nullcontext():
            for plan in plans:
                say_plan(plan)
    deleted: list[list[Any]] = [[] for _ in plans]
    if doomed and not dry_run:
        confirm(f"Delete {what}?", yes=yes)
        for plan, done in zip(plans, deleted, strict=True):
            try:
                done += carry_out(plan, make_plan)
            except (OSError, ValueError) as error:
                report(error)
    gone = [saved for done in deleted for saved in done]
    if json:
        runs = [plan_json(plan, done) for plan, done in zip(plans, deleted, strict=True)]
        say_json({"dry_run": dry_run, "runs": runs, "total": totals(doomed if dry_run else gone)})
    elif not doomed:
        say("Nothing to delete")
    elif dry_run:
        say(f"Would delete {what}")
    else:
        say(f"Deleted {total_text(gone, sum(map(bool, deleted)))}")
        if len(gone) < len(doomed):
            say(f"Left {len(doomed) - len(gone)} of the plan alone, after an error or a change in the run")
