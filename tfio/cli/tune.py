"""`tfio tune`: traces a job, and recommends settings for it."""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfio.cli.output import JsonOption, printable, say, say_json, say_table, size_text

if TYPE_CHECKING:
    from tfio.config import Config
    from tfio.tuning.advice import Advice
    from tfio.tuning.probe import Speeds
    from tfio.tuning.traces import Trace

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def tune(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="The job.")] = None,
    trace_path: Annotated[
        Path | None,
        typer.Option("--trace", metavar="FILE", help="The trace to reuse; with a command, where to keep it."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the chart as an image.")
    ] = None,
    probe_budget: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that probing the store may download; 0 to skip it.")
    ] = "512MiB",
    write: Annotated[bool, typer.Option("--write", help="Put the settings in the project's file.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Trace a job's reads, and recommend settings for it."""
    from tfio.config import Config
    from tfio.config.units import parse_size
    from tfio.tuning import advice, charts, traces

    # Everything that can be checked is checked before the job, which may take hours.
    try:
        budget_bytes = parse_size(probe_budget)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--probe-budget") from None
    config = Config()
    figure = plot and charts.new_figure(plot)
    if command:
        trace, status = _run(command, trace_path, quiet=as_json)
    elif trace_path:
        trace, status = traces.load(trace_path), 0
    else:
        raise typer.BadParameter("give a command, as in: tfio tune -- python train.py; or give --trace FILE")
    if not trace.bytes_read:
        _tell("no read went through the cache; local files bypass it unless a rule says cache = true")
        raise typer.Exit(status or 1)

    speeds = _probe(trace, config, budget_bytes)
    result = advice.advise(trace, config, advice.disk_now(config), speeds)
    if as_json:
        say_json(_record(trace, speeds, result))
    else:
        _say_forecasts(trace, result)
        _say_advice(speeds, result)
    if plot:
        charts.plot(figure, result.forecasts, result.current, result.recommended, plot)
    if write and result.changes:
        _write(result)
    raise typer.Exit(status)


def _tell(message: str) -> None:
    print(f"tfio: {printable(message)}", file=sys.stderr)


def _run(command: list[str], kept: Path | None, *, quiet: bool) -> tuple[Trace, int]:
    import tempfile

    from tfio.tuning import traces

    path = kept or Path(tempfile.gettempdir(), f"tfio-{os.urandom(8).hex()}.trace")
    try:
        status = traces.record(command, path, stdout=sys.stderr if quiet else None)
    except KeyboardInterrupt:
        _tell(f"interrupted; for advice from the reads so far, run: tfio tune --trace {path}")
        raise
    if status:
        _tell(f"the command failed with status {status}; using the reads that it made")
    try:
        return traces.load(path), status
    finally:
        if not kept:
            path.unlink()


def _probe(trace: Trace, config: Config, budget_bytes: int) -> Speeds:
    from tfio.tuning import probe

    if budget_bytes:
        _tell(f"probing the store, which downloads at most {size_text(budget_bytes)} (--probe-budget)")
        try:
            return probe.probe(trace, config, budget_bytes)
        except (OSError, ValueError, ImportError) as error:
            _tell(f"the store was not probed: {error}")
    return probe.TYPICAL


def _record(trace: Trace, speeds: Speeds, advice: Advice) -> dict[str, object]:
    return {
        "files": len(trace.files),
        "processes": trace.processes,
        "bytes_read": trace.bytes_read,
        "probe": dataclasses.asdict(speeds) if speeds.bytes_per_second else None,
        **dataclasses.asdict(advice),
        "changes": [change._asdict() for change in advice.changes],
        "settings": advice.settings,
    }


def _say_forecasts(trace: Trace, advice: Advice) -> None:
    from tfio.config.units import spell_size
    from tfio.tuning import charts

    say(f"Read {size_text(trace.bytes_read)}; files: {len(trace.files):,}; processes: {trace.processes:,}.")
    say()
    say("Hit rate and bytes downloaded, starting from an empty cache (= now, * recommended)")
    series = charts.by_block_size(advice.forecasts)
    marks = {advice.recommended: "*", advice.current: "="}
    header = ["CACHE SIZE", *(f"{spell_size(size)} BLOCKS" for size in series)]
    rows = [
        [
            size_text(row[0].disk_size),
            *(f"{marks.get(f, '')}{f.hit_rate:.1%} {size_text(f.bytes_fetched):>10}" for f in row),
        ]
        for row in zip(*series.values(), strict=True)
    ]
    say_table(header, rows, right=header)
    legend = ", ".join(f"{charts.letter(n)} = {spell_size(size)}" for n, size in enumerate(series))
    most_bytes = max(forecast.bytes_fetched for forecast in advice.forecasts)
    for title, lines in {
        "Hit rate": charts.text_chart(
            advice.forecasts, lambda f: f.hit_rate, 1, value_text="{:.0%}".format, size_text=size_text
        ),
        "Downloaded": charts.text_chart(
            advice.forecasts, lambda f: f.bytes_fetched, most_bytes, value_text=size_text, size_text=size_text
        ),
    }.items():
        say()
        say(f"{title} by cache size (blocks: {legend})")
        for line in lines:
            say(line)


def _say_advice(speeds: Speeds, advice: Advice) -> None:
    from tfio.config.settings import TABLES

    say()
    store = f"{1000 * speeds.latency_seconds:.0f} ms to the first byte, "
    store += f"{speeds.connection_bytes_per_second / 1e6:,.0f} MB/s per connection"
    if speeds.bytes_per_second:
        say(f"The store, probed with {size_text(speeds.spent_bytes)}: {store}")
        rates = speeds.bytes_per_second
        header = ["CONNECTIONS", *map(str, rates)]
        say_table(header, [["MB/s", *(f"{rate / 1e6:,.0f}" for rate in rates.values())]], right=header)
    else:
        say(f"The store was not probed; assuming {store}.")
    say()
    for note in advice.notes:
        say(f"Note: {note}")
    say(
        "Recommended settings:"
        if advice.changes
        else "Keep the present settings: no others would be clearly faster."
    )
    for table, name, value, reason in advice.changes:
        say(f"  {table}.{name} = {TABLES[table][name].spell(value)!r}".replace("'", '"') + f"  # {reason}")


def _write(advice: Advice) -> None:
    from tfio.config import editing, sources

    path = (sources.project_file() or sources.named_file(sources.FILE_NAME)).path
    editing.update(path, advice.settings)
    _tell(f"wrote the settings to {path}")
    changed = {change[:2] for change in advice.changes}
    for variable, key in sources.VARIABLES.items():
        if key in changed and os.environ.get(variable):
            _tell(f"{variable} is set, and wins over the file")
