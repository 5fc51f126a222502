"""Set a result beside its baselines, and say who wins."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from raykiln.terminal import show

_SPLIT = re.compile(r"^(val|test|train)_")
_USUAL = dict.fromkeys(("loss", "log_loss", "rmse", "mse", "mae", "perplexity"), "min")
_USUAL |= dict.fromkeys(("accuracy", "auc", "r2", "log_likelihood"), "max")
_SENTENCES = {
    "lost": "The baseline {name} beats this run on {scores}.",
    "tied": "The baseline {name} is as good as this run on {scores}.",
    "won": "This run beats {whom} on {scores}.",
}


@dataclass(frozen=True)
class Comparison:
    metric: str
    better: str | None
    own: Any
    others: dict[str, Any]
    rivals: dict[str, Any]
    """Those of the others that the run could be expected to beat."""

    def badness(self, value: Any) -> float:
        """A score that is not a number is the worst."""
        if not isinstance(value, int | float) or math.isnan(value):
            return math.inf
        return value if self.better == "min" else -value

    def is_best(self, value: Any) -> bool:
        least = min(map(self.badness, (self.own, *self.rivals.values())))
        return bool(self.better) and self.badness(value) == least < math.inf

    def outcome(self) -> tuple[str, str, str]:
        """`won`, `tied` or `lost`; the best baseline; and the scores, the winner's first."""
        name, value = min(self.rivals.items(), key=lambda other: self.badness(other[1]))
        own, theirs = show(self.own), show(value)
        if math.isclose(self.badness(value), self.badness(self.own), rel_tol=1e-9):
            return "tied", name, f"{self.metric} ({own})"
        if own == theirs:
            own, theirs = repr(self.own), repr(value)
        if self.badness(value) < self.badness(self.own):
            return "lost", name, f"{self.metric} ({theirs} against {own})"
        return "won", name, f"{self.metric} ({own} against {theirs})"


def baselines_in(result: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Empty unless they are {name: {metric: value}}. A kind may have used the word for something else."""
    given = result.get("baselines")
    return dict(given) if isinstance(given, dict) and all(isinstance(each, dict) for each in given.values()) else {}


def compare(result: Mapping[str, Any], better: Mapping[str, str], references: Collection[str] = ()) -> list[Comparison]:
    """One for each metric that any baseline has. `test_rmse` is better the same way as `val/rmse`."""
    baselines, named = baselines_in(result), {metric.replace("/", "_"): mode for metric, mode in better.items()}
    modes = _USUAL | {_SPLIT.sub("", metric): mode for metric, mode in named.items()} | named
    return [
        Comparison(
            metric,
            (modes.get(metric) or modes.get(_SPLIT.sub("", metric))) if metric in result else None,
            result.get(metric),
            {name: scores[metric] for name, scores in baselines.items() if metric in scores},
            {name: scores[metric] for name, scores in baselines.items() if metric in scores and name not in references},
        )
        for metric in dict.fromkeys(metric for scores in baselines.values() for metric in scores)
        if not isinstance(result.get(metric), Mapping)  # A score by parts has no winner. The kind's report shows it.
    ]


def verdicts(comparisons: Iterable[Comparison]) -> list[tuple[str, str]]:
    """Each outcome with its sentence, the defeats first."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for each in (each for each in comparisons if each.better and each.rivals):
        outcome, name, scores = each.outcome()
        every = "every baseline" if len(each.rivals) == len(each.others) else _listed(list(each.rivals))
        whom = every if len(each.rivals) > 1 else f"the baseline {name}"
        key = (outcome, "", whom) if outcome == "won" else (outcome, name, "")
        groups.setdefault(key, []).append(scores)
    return [
        (outcome, _SENTENCES[outcome].format(name=name, whom=whom, scores=_listed(scores)))
        for (outcome, name, whom), scores in sorted(groups.items())
    ]


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
