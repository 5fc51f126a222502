"""A policy's success on the shifts, and over the factors' whole limits."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from raykiln.kinds.robot.imitate.episodes import Episode, Purpose, draw, successes
from raykiln.kinds.robot.imitate.ranges import Ranges
from raykiln.kinds.robot.imitate.settings import NOMINAL, Range

Shifts = Mapping[str, Mapping[str, float | Range]]
VALIDATION_TIMES = 4
"""The episodes over the whole limits, as a multiple of those on one shift."""


def episodes_under(shift: Mapping[str, float | Range], count: int, seed: int) -> list[Episode]:
    return [draw(shift, seed, Purpose.TEST, index) for index in range(count)]


def scores(
    name: str, succeeds: Callable[[Episode], bool], limits: Ranges, shifts: Shifts, count: int, seed: int
) -> dict[str, Any]:
    groups = {each: episodes_under(shift, count, seed) for each, shift in {NOMINAL: {}, **shifts}.items()}
    anywhere = [draw(limits, seed, Purpose.VALIDATION, index) for index in range(VALIDATION_TIMES * count)]
    *counts, validated = successes(f"score {name}", succeeds, [*groups.values(), anywhere])
    success = {each: won / count for each, won in zip(groups, counts, strict=True)}
    mean = statistics.fmean(success[each] for each in success.keys() - {NOMINAL} or [NOMINAL])
    return {"success": success, "mean_success": mean, "val_success": validated / len(anywhere)}


@functools.cache
def interval(share: float, count: int) -> list[float]:
    """Wilson's, at 95%."""
    from scipy.stats import binomtest  # It is slow to import, and a policy acts without it.

    return [float(each) for each in binomtest(round(share * count), count).proportion_ci(method="wilson")]
