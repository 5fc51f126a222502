"""The metric that ranks runs, and its value in one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from raykiln.errors import InputError, suggest
from raykiln.plugins.interface import Kind, Objective
from raykiln.spec.job import Job, flatten

Curve = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Mismatch:
    """Why a metric does not mean the same in some jobs."""

    metric: str
    key: str
    changes: str

    def __str__(self) -> str:
        return f"{self.key} changes {self.changes}, so {self.metric} does not mean the same in each run"


def differing_keys(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Among flat settings. A missing key counts as null."""
    everyone = list(settings)
    keys = dict.fromkeys(key for each in everyone for key in each)
    return [key for key in keys if any(each.get(key) != everyone[0].get(key) for each in everyone)]


def find_mismatch(kind: Kind, jobs: Sequence[Job], metric: str) -> Mismatch | None:
    for key in differing_keys(dict(flatten(job.values())) for job in jobs):
        for job in jobs:
            if changes := kind.redefines(job, key, metric):
                return Mismatch(metric, key, changes)
    return None


def objectives_of(kind: Kind, job: Job) -> dict[str, Objective]:
    return {each.metric: each for each in (kind.objective, *kind.metrics(job)) if each}


def objective_among(kind: Kind, asking: Job, jobs: Sequence[Job]) -> tuple[Objective, Mismatch | None]:
    """What ranks `jobs`: the `tune.metric` of `asking`, or else the kind's objective or its fallback."""
    metric, mode = (asking.tune.metric, asking.tune.mode) if asking.tune else (None, "auto")
    chosen = _named(kind, asking, metric, mode)
    mismatch = find_mismatch(kind, jobs, chosen.metric)
    if not (mismatch and chosen.fallback) or metric:
        return chosen, mismatch
    if mismatch := find_mismatch(kind, jobs, chosen.fallback):
        return chosen, replace(mismatch, metric=chosen.metric)
    return _named(kind, asking, chosen.fallback, mode), None


def _named(kind: Kind, job: Job, metric: str | None, mode: Literal["auto", "min", "max"]) -> Objective:
    known = objectives_of(kind, job)
    # A result is spelled val_loss where its metric is val/loss.
    spelled = {name.replace("/", "_"): each for name, each in known.items()} | known
    if metric and metric not in spelled:
        raise InputError.at("tune.metric", f"this {kind.name} job does not report {metric!r}. {suggest(metric, known)}")
    chosen = spelled[metric] if metric else kind.objective_of(job)
    if chosen is None:
        raise InputError.at("tune", f"this {kind.name} job has no objective, so nothing can rank its runs.")
    return chosen if mode == "auto" else replace(chosen, mode=mode)


def curve_of(objective: Objective, metrics: Mapping[str, Curve]) -> Curve:
    return next((metrics[name] for name in (objective.metric, *objective.also) if name in metrics), ())


def value_of(objective: Objective, result: Mapping[str, Any] | None, metrics: Mapping[str, Curve]) -> float | None:
    """The run's final value, or its latest if it has not finished. None if there is no finite one."""
    curve = curve_of(objective, metrics)
    results, names = result or {}, (name.replace("/", "_") for name in (objective.metric, *objective.also))
    value = next((results[name] for name in names if name in results), curve[-1][1] if curve else None)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def badness(objective: Objective, value: float) -> float:
    return value if objective.mode == "min" else -value
