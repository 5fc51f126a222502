"""Effects and their errors, from predictions that were made out of fold (Chernozhukov et al., 2018)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Predictions = Mapping[str, np.ndarray]
"""The `propensity`, with the `outcome` for plr, and else `outcome_treated` and `outcome_untreated`."""

_USUAL_QUANTILE = 1.96


class Estimate(NamedTuple):
    estimate: float
    standard_error: float


def scores(estimator: str, treated: np.ndarray, y: np.ndarray, found: Predictions, clip: float) -> tuple[Any, Any]:
    """Each row's score and weight. The estimate is the sum of the scores over that of the weights."""
    t, m = treated.astype(float), found["propensity"]
    if estimator == "plr":
        return (t - m) * (y - found["outcome"]), (t - m) ** 2
    gap0, gap1 = y - found["outcome_untreated"], y - found["outcome_treated"]
    if estimator == "att":  # A small propensity divides nothing here. Raising it would give weight to unlike rows.
        m = m.clip(max=1 - clip)
        return t * gap0 - m * (1 - t) * gap0 / (1 - m), t
    m = m.clip(clip, 1 - clip)
    return gap0 - gap1 + t * gap1 / m - (1 - t) * gap0 / (1 - m), np.ones(len(t))


def solve(score: np.ndarray, weight: np.ndarray, groups: np.ndarray | None = None) -> Estimate:
    """With the sandwich error. `groups` has whole numbers from 0, and clusters it."""
    effect = score.sum() / weight.sum()
    pulls, correction = score - effect * weight, 1.0
    if groups is not None:
        pulls = np.bincount(groups, pulls)
        correction = len(pulls) / max(len(pulls) - 1, 1)
    return Estimate(float(effect), float(np.sqrt(correction * pulls @ pulls) / weight.sum()))


def combined(repeats: Sequence[Estimate]) -> Estimate:
    """The median estimate, with the error that gives the median upper end. It is DoubleML's rule."""
    effects, errors = np.array(repeats).T
    effect = np.median(effects)
    return Estimate(float(effect), float((np.median(effects + _USUAL_QUANTILE * errors) - effect) / _USUAL_QUANTILE))


def with_interval(found: Estimate, confidence: float, groups: np.ndarray | None) -> dict[str, Any]:
    law = stats.norm if groups is None else stats.t(max(groups.max(), 1))
    reach = float(law.ppf((1 + confidence) / 2)) * found.standard_error
    return found._asdict() | {"interval": [found.estimate - reach, found.estimate + reach]}


def least_squares(treated: np.ndarray, y: np.ndarray, x: np.ndarray, groups: np.ndarray | None) -> Estimate | None:
    """The treatment's coefficient beside the columns of `x`, with a robust error. None if they give it away."""
    design, both = np.column_stack([np.ones(len(y)), x]), np.column_stack([treated, y])
    coefficients, _, rank, _ = np.linalg.lstsq(design, both)
    t, y = (both - design @ coefficients).T
    if t @ t < 1e-9 * len(y):
        return None
    effect, error = solve(t * y, t * t, groups)
    return Estimate(effect, error * float(np.sqrt(len(y) / max(len(y) - rank - 1, 1))))
