"""How commands print. Names from stores and files stay text: no markup or escape code in them acts."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show the plan and change nothing.")]


def printable(text: str) -> str:
    """One line, with control characters spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> None:
    """Aligns columns without wrapping or cutting them; those named in `right` align to the right."""
    lines = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.rjust if name in right else str.ljust for name in header]
    for line in lines:
        print("  ".join(align(c, w) for align, c, w in zip(aligns, line, widths, strict=True)).rstrip())


def size_text(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size_bytes < 1024 or unit == "TiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"


def time_text(timestamp: float | None) -> str:
    return "-" if timestamp is None else datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def confirm(question: str, *, yes: bool) -> None:
    """Returns only if the user agrees."""
    if not yes:
        if not sys.stdin.isatty():
            raise ValueError("this needs confirmation, and there is no terminal to ask on; pass --yes")
        typer.confirm(printable(question), abort=True, err=True)


@contextmanager
def progress(description: str, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a bar on stderr, if that is a terminal. Yields a function that takes each step's bytes."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn())
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(printable(description), total=total_bytes)
        yield lambda step_bytes: bar.advance(task, step_bytes)
