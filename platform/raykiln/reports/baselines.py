"""Set a result beside its baselines, and say who wins."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raykiln.terminal import show

_SPLIT = re.compile(r"^(val|test|train)_")
_USUAL = dict.fromkeys(("loss", "log_loss", "rmse", "mse", "mae", "perplexity"), "min")
_USUAL |= dict.fromkeys(("accuracy", "auc", "r2", "log_likelihood"), "max")


@dataclass(frozen=True)
class Column:
    metric: str
    better: str | None
    own: Any
    others: dict[str, Any]

    def badness(self, value: Any) -> float:
        """A score that is not a finite number is the worst."""
        if not isinstance(value, int | float) or math.isnan(value):
            return math.inf
        return value if self.better == "min" else -value

    def is_best(self, value: Any) -> bool:
        least = min(map(self.badness, (self.own, *self.others.values())))
        return bool(self.better) and self.badness(value) == least < math.inf

    def verdict(self) -> tuple[str, str]:
        """`won`, `tied` or `lost`, and the sentence that says so."""
        name, value = min(self.others.items(), key=lambda other: self.badness(other[1]))
        own, theirs = show(self.own), show(value)
        if math.isclose(self.badness(value), self.badness(self.own), rel_tol=1e-9):
            return "tied", f"The baseline {name} is as good as this run on {self.metric}: {own}."
        if own == theirs:
            own, theirs = repr(self.own), repr(value)
        if self.badness(value) < self.badness(self.own):
            return "lost", f"The baseline {name} beats this run on {self.metric}: {theirs} against {own}."
        best = "the best baseline, " * (len(self.others) > 1) or "the baseline "
        return (
            "won",
            f"This run beats {best}{name}{',' * (len(self.others) > 1)} on {self.metric}: {own} against {theirs}.",
        )


def compare(result: Mapping[str, Any], better: Mapping[str, str]) -> list[Column]:
    """One for each metric that any baseline has. `test_rmse` is better the same way as `val/rmse`."""
    baselines = result.get("baselines") or {}
    named = {metric.replace("/", "_"): mode for metric, mode in better.items()}
    modes = _USUAL | {_SPLIT.sub("", metric): mode for metric, mode in named.items()} | named
    return [
        Column(
            metric,
            (modes.get(metric) or modes.get(_SPLIT.sub("", metric))) if metric in result else None,
            result.get(metric),
            {name: scores[metric] for name, scores in baselines.items() if metric in scores},
        )
        for metric in dict.fromkeys(metric for scores in baselines.values() for metric in scores)
    ]
