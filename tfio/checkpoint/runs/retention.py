"""Which checkpoints of a run to keep. Decides only; deletes nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tfio.checkpoint.runs.base import Saved


class UnknownMetricError(ValueError):
    """No checkpoint has the metric that they are to be ranked by."""


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. None leaves a rule unsaid, and 0 switches it off."""

    keep_last: int | Literal["all"] | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        for name, least in (("keep_last", 1), ("keep_best", 0), ("keep_every", 0)):
            value = getattr(self, name)
            if value is not None and (name, value) != ("keep_last", "all"):
                object.__setattr__(self, name, whole_number(name, value, least))
        if self.mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if not isinstance(self.metric, str | None):
            raise TypeError(f"metric must be a name, not {self.metric!r}")
        # A guessed direction would delete the best checkpoints and keep the worst.
        if self.keep_best and not (self.metric and self.mode):
            raise ValueError(
                "keep_best needs a metric, and a mode: 'min' if lower is better, 'max' if higher is"
            )
        if (self.metric or self.mode) and self.keep_best is None:
            raise ValueError("metric and mode have no effect without keep_best")

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def deletes(self) -> bool:
        return self.keep_last != "all" and bool(self.keep_last or self.keep_best or self.keep_every)

    def over(self, stored: Retention) -> Retention:
        """These rules, and the stored ones that they leave unsaid."""
        return replace(stored, **self.given)

    def best(self, saves: Sequence[Saved]) -> list[Saved]:
        """The best first; the earlier of two equals wins. NaN never ranks."""
        metric = self.metric or ""
        ranked = [saved for saved in saves if not math.isnan(saved.metrics.get(metric, math.nan))]
        ranked.sort(key=lambda saved: saved.metrics[metric], reverse=self.mode == "max")
        return ranked[: self.keep_best or 0]

    def winners(self, saves: Sequence[Saved]) -> list[Saved]:
        """Those that stay at the expense of others: the latest, the last few and the best few."""
        return [*saves[-(self.keep_last if isinstance(self.keep_last, int) else 1) :], *self.best(saves)]

    def reasons(self, saves: Sequence[Saved]) -> dict[str, str]:
        """Why checkpoints stay, by name. `saves` are complete, and oldest first."""
        if not self.deletes:
            return dict.fromkeys((saved.name for saved in saves), "no rule deletes it")
        if self.keep_best and saves and not any(self.metric in saved.metrics for saved in saves):
            known = ", ".join(sorted({name for saved in saves for name in saved.metrics})) or "none"
            raise UnknownMetricError(f"no checkpoint has the metric {self.metric!r}; they have: {known}")
        kept: dict[str, str] = {}
        if every := self.keep_every:
            kept |= {s.name: f"every {every}" for s in saves if s.step is not None and s.step % every == 0}
        kept |= {saved.name: f"best {self.metric}" for saved in self.best(saves)}
        if isinstance(self.keep_last, int):
            kept |= {saved.name: f"last {self.keep_last}" for saved in saves[-self.keep_last :]}
        return kept


def whole_number(name: str, value: Any, least: int) -> int:
    """Takes NumPy's and torch's integers too, but no bool or float."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
