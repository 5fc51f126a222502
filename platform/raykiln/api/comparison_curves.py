"""The curves of a comparison: means over seeds, thinned to draw, and exact where the objective reaches a level."""

import math
import statistics
from collections.abc import Iterator, Sequence

from raykiln.api.runs import Run
from raykiln.checks.objective import Curve, badness
from raykiln.plugins.interface import Objective
from raykiln.runs.series import Point, Series, outline, side_by_side

_MOST_POINTS = 1000


def mean_curves(runs: Sequence[Run], objective: Objective | None, bests: Series) -> dict[str, Curve]:
    """It adds each point that beats the objective's earlier ones to `bests`, under the first run's folder."""
    seeds, curves = [run.stream_metrics() for run in runs], dict[str, Curve]()
    names = dict.fromkeys(name for seed in seeds for name in seed)
    ranking = objective and next((name for name in (objective.metric, *objective.also) if name in names), None)
    for name in names:
        means = _means([seed.get(name, iter(())) for seed in seeds])
        if objective and name == ranking:
            means = _noting_bests(means, objective, bests, str(runs[0].dir))
        curves[name] = outline(means, _MOST_POINTS)
    return curves


def _means(curves: Sequence[Iterator[Point]]) -> Iterator[Point]:
    finite: list[Iterator[Point]] = [(point for point in curve if math.isfinite(point[1])) for curve in curves]
    if len(finite) == 1:
        return ((step, float(value)) for step, value in finite[0])
    return ((step, statistics.fmean(values)) for step, values in side_by_side(finite) if None not in values)  # type: ignore[arg-type]


def _noting_bests(points: Iterator[Point], objective: Objective, bests: Series, key: str) -> Iterator[Point]:
    least = math.inf
    for step, value in points:
        if badness(objective, value) < least:
            least = badness(objective, value)
            bests.add(step, {key: value})
        yield step, value
