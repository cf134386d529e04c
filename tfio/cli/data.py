"""`tfio data`: look into datasets."""

from __future__ import annotations

import base64
import json
import math
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfio.cli.output import JsonOption, progress, say, say_json, say_table, size_text

if TYPE_CHECKING:
    from tfio.data.survey import Survey

app = typer.Typer()

Urls = Annotated[list[str], typer.Argument(help="Files, folders, or quoted patterns.", metavar="URL...")]
FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format",
        help="tfrecord, tar, parquet, arrow, jsonl, csv, tsv, text, npy, tokens or files.",
        metavar="NAME",
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", help="An option of the format, such as skip_rows=2 or dtype=uint16.", metavar="KEY=VALUE"
    ),
]
ColumnsOption = Annotated[str | None, typer.Option(help="Read only these columns.", metavar="A,B,...")]
IndexOption = Annotated[
    str | None, typer.Option(help="The folder of index files, if not beside the data.", metavar="URL")
]

_SHOWN_VALUES = 8
_SHOWN_CHARACTERS = 120


@app.command()
def scan(
    urls: Urls,
    epochs: Annotated[int, typer.Option(min=1, help="How many passes to make.")] = 1,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = 256,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Shuffle, as training would.")] = False,
    format: FormatOption = None,
    settings: SetOption = None,
    columns: ColumnsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Read a dataset through the cache, and show each epoch's speed, hit rate and download."""
    survey = _survey(urls, format, settings, columns)
    results = []
    for number in range(1, epochs + 1):
        with progress(f"epoch {number}", survey.size_bytes) as advance:
            epoch = survey.scan(batch_size=batch_size, shuffle=shuffle, seed=number, report=advance)
        records, megabytes = epoch.records / epoch.seconds, epoch.bytes_read / epoch.seconds / 1e6
        results.append(
            {"epoch": number, **asdict(epoch), "records_per_second": records, "mb_per_second": megabytes}
        )
        if not as_json:
            hits = "not cached" if epoch.hit_rate is None else f"{epoch.hit_rate:.0%} hits"
            say(
                f"epoch {number}: {epoch.records:,} records in {epoch.seconds:.2f} s,"
                f" {records:,.0f} records/s, {megabytes:,.1f} MB/s, {hits},"
                f" {size_text(epoch.bytes_downloaded)} downloaded"
            )
    if as_json:
        say_json(results)


@app.command()
def head(
    urls: Urls,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="How many samples to show.")] = 5,
    format: FormatOption = None,
    settings: SetOption = None,
    columns: ColumnsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the first samples. Long values are cut, except with --json."""
    samples = _survey(urls, format, settings, columns).head(count)
    if as_json:
        say_json(_for_json(samples))
        return
    for number, sample in enumerate(samples):
        say(f"sample {number}")
        for name, value in sample.items():
            say(f"  {name}: {_brief(value)}")


@app.command()
def schema(
    urls: Urls,
    limit: Annotated[int, typer.Option(min=1, help="How many samples to go by.")] = 1000,
    format: FormatOption = None,
    settings: SetOption = None,
) -> None:
    """Print a features= block to paste into tfio.Dataset(...)."""
    for line in _survey(urls, format, settings).schema(limit).split("\n"):
        say(line)


@app.command()
def verify(
    urls: Urls,
    index: IndexOption = None,
    format: FormatOption = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Decode every sample and check every checksum. Exits with 1 if anything is damaged."""
    survey = _survey(urls, format, settings)
    with progress("verifying", survey.size_bytes) as advance:
        verdicts = survey.verify(index=index, report=advance)
    damaged = [verdict for verdict in verdicts if verdict.problem_count]
    samples = sum(verdict.samples for verdict in verdicts)
    if as_json:
        say_json({"files": len(verdicts), "samples": samples, "damaged": list(map(asdict, damaged))})
    else:
        for verdict in damaged:
            for problem in verdict.problems:
                say(problem)
            if more := verdict.problem_count - len(verdict.problems):
                say(f"{verdict.url}: and {more:,} more problems")
        say(f"{len(damaged):,} of {len(verdicts):,} files damaged; {samples:,} sound samples")
    if damaged:
        raise typer.Exit(1)


@app.command()
def index(
    urls: Urls,
    index: IndexOption = None,
    format: FormatOption = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write index files, so that no job has to scan the shards to count or seek in them."""
    survey = _survey(urls, format, settings)
    with progress("indexing", survey.size_bytes) as advance:
        results = survey.write_indexes(index=index, report=advance)
    if as_json:
        say_json(list(map(asdict, results)))
        return
    if rows := [(r.url, r.samples, r.outcome) for r in results if r.outcome != "not needed"]:
        say_table(("FILE", "SAMPLES", "INDEX"), rows, right={"SAMPLES"})
    outcomes = ", ".join(f"{count:,} {name}" for name, count in Counter(r.outcome for r in results).items())
    say(f"{sum(r.samples for r in results):,} samples in {len(results):,} files; indexes: {outcomes}")


def _survey(
    urls: list[str], format: str | None, settings: list[str] | None, columns: str | None = None
) -> Survey:
    from tfio.data.survey import Survey

    options = {}
    for setting in settings or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, not {setting!r}")
        try:
            options[name] = json.loads(
                text.lower() if text in ("True", "False") else "null" if text == "None" else text
            )
        except ValueError:
            options[name] = text.replace("\\t", "\t")
    return Survey(
        urls, format=format, options=options, columns=None if columns is None else columns.split(",")
    )


def _brief(value: Any) -> str:
    if isinstance(value, str | bytes):
        unit = "bytes" if isinstance(value, bytes) else "characters"
        shown = _SHOWN_CHARACTERS if isinstance(value, str) or value[:64].isascii() else _SHOWN_VALUES * 2
        return repr(value) if len(value) <= shown else f"{value[:shown]!r}... ({len(value):,} {unit})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_brief(item)}" for name, item in value.items()) + "}"
    if not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return str(value)
    kind = f"{value.dtype}{list(value.shape)} " if hasattr(value, "shape") else ""
    items = value.ravel() if kind else value
    more = "" if len(items) <= _SHOWN_VALUES else ", ..." if kind else f", ... ({len(items):,} values)"
    return f"{kind}[{', '.join(map(_brief, items[:_SHOWN_VALUES]))}{more}]"


def _for_json(value: Any) -> Any:
    """Bytes become text if they are UTF-8, and otherwise {"base64": ...}."""
    if hasattr(value, "tolist"):
        value = (
            value.tolist()
            if getattr(value, "dtype", None) is None or value.dtype.kind not in "mM"
            else value.astype(str).tolist()
        )
    if isinstance(value, dict):
        return {name: _for_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)
