"""Draws forecasts, as text or as an image."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tfio.config.units import spell_size
from tfio.errors import require
from tfio.tuning.replay import Forecast

_ROWS = 8


def by_block_size(forecasts: list[Forecast]) -> dict[int, list[Forecast]]:
    sizes = sorted({forecast.block_size for forecast in forecasts})
    return {size: [f for f in forecasts if f.block_size == size] for size in sizes}


def text_chart(
    forecasts: list[Forecast],
    height: Callable[[Forecast], float],
    top: float,
    *,
    value_text: Callable[[float], str],
    size_text: Callable[[float], str],
) -> Iterator[str]:
    """A group of bars for each disk size. A bar is drawn with its block size's letter: a, b, c and so on."""
    series = list(by_block_size(forecasts).values())
    groups = list(zip(*series, strict=True))
    labels = [size_text(group[0].disk_size).replace(".0", "").replace(" ", "") for group in groups]
    widths = [max(len(series), len(label)) + 1 for label in labels]
    for row in range(_ROWS, 0, -1):
        cells = (
            "".join(letter(n) if height(f) >= top * (row - 0.5) / _ROWS else " " for n, f in enumerate(group))
            for group in groups
        )
        axis = value_text(top * row / _ROWS) if row % 2 == 0 else ""
        yield f"{axis:>10} | {''.join(map(str.ljust, cells, widths))}".rstrip()
    yield f"{'':>10} +-{'-' * sum(widths)}"
    yield f"{'':>13}{''.join(map(str.ljust, labels, widths))}".rstrip()


def letter(number: int) -> str:
    return chr(ord("a") + number)


def new_figure(path: Path) -> Any:
    """Fails early if the image could not be saved."""
    figure = require("matplotlib.figure", "--plot", extra="plot").Figure((11, 4), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{path}: the name must end in an image format, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: its folder does not exist")
    return figure


def plot(
    figure: Any, forecasts: list[Forecast], current: Forecast, recommended: Forecast, path: Path
) -> None:
    power = int(math.log(max(1, *(f.bytes_fetched for f in forecasts)), 1024))
    unit = spell_size(1024**power)[1:]
    panels: dict[str, Callable[[Forecast], float]] = {
        "Hit rate (%)": lambda forecast: 100 * forecast.hit_rate,
        f"Downloaded ({unit})": lambda forecast: forecast.bytes_fetched / 1024**power,
    }
    for axes, (title, height) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for block_size, series in by_block_size(forecasts).items():
            sizes = [f.disk_size / 2**20 for f in series]
            axes.plot(sizes, list(map(height, series)), marker=".", label=f"{spell_size(block_size)} blocks")
        for label, marker, point in (("now", "s", current), ("recommended", "*", recommended)):
            axes.plot(point.disk_size / 2**20, height(point), "k" + marker, ms=11, mfc="none", label=label)
        axes.set(xlabel="Cache size (MiB)", ylabel=title, ylim=(0, None))
        axes.set_xscale("log" if min(f.disk_size for f in forecasts) else "symlog")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)
