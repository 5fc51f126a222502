"""The metric that ranks runs, and its value in one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raykiln.errors import InputError, suggest
from raykiln.kinds import Kind, Objective
from raykiln.spec.job import Job

Curve = Sequence[tuple[int, float]]


def objective_of(kind: Kind, job: Job) -> Objective:
    metric, mode = (job.tune.metric, job.tune.mode) if job.tune else (None, "auto")
    known = {each.metric: each for each in (kind.objective, *kind.metrics(job))}
    # A result is spelled val_loss where its metric is val/loss.
    spelled = {name.replace("/", "_"): each for name, each in known.items()} | known
    if metric and metric not in spelled:
        raise InputError.at("tune.metric", f"this {kind.name} job does not report {metric!r}. {suggest(metric, known)}")
    chosen = spelled[metric] if metric else kind.objective
    return chosen if mode == "auto" else replace(chosen, mode=mode)


def curve_of(objective: Objective, metrics: Mapping[str, Curve]) -> Curve:
    return next((metrics[name] for name in (objective.metric, *objective.also) if name in metrics), ())


def value_of(objective: Objective, result: Mapping[str, Any] | None, metrics: Mapping[str, Curve]) -> float | None:
    """The run's final value, or its latest if it has not finished. None if there is no finite one."""
    curve = curve_of(objective, metrics)
    value = (result or {}).get(objective.metric.replace("/", "_"), curve[-1][1] if curve else None)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def badness(objective: Objective, value: float) -> float:
    return value if objective.mode == "min" else -value
