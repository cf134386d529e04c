"""Writes the results into docs/performance.md, between its two markers, with a chart."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from bench.harness import ROOT, Result

PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "performance.svg"
_GENERATED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_PEERS = (
    "s3fs",
    "s3torchconnectorclient",
    "tensorflow-cpu",
    "torch",
    "webdataset",
    "datasets",
    "runai-model-streamer",
    "safetensors",
)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _figure(result: Result, name: str) -> str:
    values = result.samples[name]
    low, high = _number(min(values)), _number(max(values))
    return _number(result.medians[name]) + (f" ({low}–{high})" if low != high else "")


def _row(result: Result) -> str:
    ours, *peers = result.samples
    own = _figure(result, ours) if ours == "tfio" else f"{ours}: {_figure(result, ours)}"
    ratio = "" if result.advantage is None else f"{_number(result.advantage)}×"
    bar = ""
    if result.bar is not None:
        bar = f"{result.bar:.3g}×" if peers else f"{'≥' if result.better == 'higher' else '≤'} {result.bar:g}"
        bar += " met" if result.met else " **missed**"
    work = f"{result.work}. {result.note}" if result.note else result.work
    cells = [
        work,
        result.unit,
        own,
        "; ".join(f"{name}: {_figure(result, name)}" for name in peers),
        ratio,
        bar,
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    peers = ", ".join(f"{name} {version(name)}" for name in _PEERS)
    return (
        f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, {memory:.0f} GiB of memory, "
        f"{platform.system()}, Python {platform.python_version()}. Peers: {peers}."
    )


def _chart(results: list[Result]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = [result for result in results if result.advantage and result.bar][::-1]
    figure = Figure(figsize=(11, 1 + 0.25 * len(shown)), layout="constrained")
    axes, rows = figure.subplots(), range(len(shown))
    colours = ["#2a7ab0" if result.met else "#d0542c" for result in shown]
    axes.barh(rows, [result.advantage - 1 for result in shown], left=1, color=colours)
    axes.scatter(
        [result.bar for result in shown], rows, marker="|", s=150, color="black", label="bar", zorder=3
    )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(rows, [result.work for result in shown], fontsize=8)
    axes.set(xscale="log", xlabel="times as fast as the best peer or baseline", ylim=(-1, len(shown)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tfio"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def publish(suites: Mapping[str, list[Result]]) -> None:
    """`suites` holds each suite's results by its title."""
    lines = [_machine(), "", f"![Each bar's measured ratio]({CHART.name})", ""]
    for title, results in suites.items():
        lines += [
            f"### {title}",
            "",
            "| Work | Unit | tfio | Beside | Ratio | Bar |",
            "|---|---|---|---|---|---|",
        ]
        lines += [*map(_row, results), ""]
    PAGE.write_text(_GENERATED.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text()))
    _chart([result for results in suites.values() for result in results])
