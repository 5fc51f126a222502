"""What errors cost, and bands that hold the true risks.

There are two or more *sides*: the classes, or for an amount a forecast that is too low and one that is too high. A
preference gives each side's error a cost, and sums to 1.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from raykiln import sdk

SCORED = (0.1, 0.3, 0.5, 0.7, 0.9)
CERTIFIED = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)

Decide = Callable[[np.ndarray], np.ndarray]
"""From a preference to each row's class index or forecast."""


def settings(sides: int, weights: tuple[float, ...]) -> list[tuple[int, np.ndarray]]:
    """Preferences in which one side has each of the weights, and the others share the rest. Each with that side."""
    favoured = [1] if sides == 2 else range(sides)
    return [(side, np.where(np.arange(sides) == side, w, (1 - w) / (sides - 1))) for side in favoured for w in weights]


def truths(preprocessor: sdk.Preprocessor, frame: pd.DataFrame) -> np.ndarray:
    """Class indices, or amounts in the user's unit."""
    y = preprocessor.y(frame)
    return y if preprocessor.classes else preprocessor.predictions(y).to_numpy()[:, 0]


def floor_of(data: sdk.Splits) -> float | None:
    """An amount that is never below 0 in training, as sales are not, is never forecast to be."""
    names, frame = data.preprocessor.targets, data.train.frame
    return 0.0 if not data.preprocessor.classes and sdk.numbers(frame, names).min() >= 0 else None


def decisions(
    preprocessor: sdk.Preprocessor, outputs: np.ndarray, preference: np.ndarray, floor: float | None
) -> np.ndarray:
    if preprocessor.classes:
        return (outputs * preference).argmax(1)
    return np.maximum(preprocessor.predictions(outputs).to_numpy()[:, 0], -np.inf if floor is None else floor)


def costs(y: np.ndarray, decided: np.ndarray, preference: np.ndarray) -> np.ndarray:
    """Of each row. `y` is class indices, or amounts as floats."""
    if y.dtype.kind == "i":
        return preference[y] * (decided != y)
    return np.maximum(preference[0] * (y - decided), preference[1] * (decided - y))


def mean_cost(y: np.ndarray, decide: Decide, sides: int) -> float:
    return float(np.mean([costs(y, decide(each), each).mean() for _, each in settings(sides, SCORED)]))


class Band(NamedTuple):
    value: float
    low: float
    high: float


def clopper_pearson(errors: int, rows: int, risk: float) -> Band:
    """The true rate lies beyond each end with a probability of at most `risk`."""
    low = stats.beta.ppf(risk, errors, rows - errors + 1) if errors else 0
    high = stats.beta.isf(risk, errors + 1, rows - errors) if errors < rows else 1
    return Band(errors / rows, float(low), float(high))


def hoeffding_half_width(rows: int, risk: float) -> float:
    return math.sqrt(math.log(1 / risk) / (2 * rows))


def hoeffding(losses: np.ndarray, largest: float, risk: float) -> Band:
    """For losses clipped at `largest`. It is the bound by relative entropy, which is never wider than the usual one."""
    mean, width = float(np.minimum(losses / largest, 1).mean()), hoeffding_half_width(len(losses), risk)

    def excess(true: float) -> float:
        entropy = special.rel_entr(mean, true) + special.rel_entr(1 - mean, 1 - true)
        return float(min(entropy, 1e9)) - 2 * width**2

    ends = (optimize.brentq(excess, mean, end) if excess(end) > 0 else end for end in (0, 1))
    return Band(largest * mean, *(largest * each for each in ends))


def certified_curve(
    y: np.ndarray, decide: Decide, sides: int, confidence: float, largest: float
) -> list[dict[str, Any]]:
    """Two risks at each setting, with bands that all hold together. `y` must have had no part in the model.

    For classes they are the favoured class's `misses` and its `false_alarms`, as rates. For amounts they are the mean
    amounts `under` and `over` the truth, each clipped at `largest`. A risk that has no rows is None.
    """
    fixed, curve = settings(sides, CERTIFIED), []
    risk = (1 - confidence) / (2 * 2 * len(fixed))
    for side, preference in fixed:
        decided, point = decide(preference), {"side": side, "preference": preference.tolist()}
        if y.dtype.kind == "i":
            errors = {"misses": decided[y == side] != side, "false_alarms": decided[y != side] == side}
            bands = {
                name: clopper_pearson(int(e.sum()), len(e), risk) if len(e) else None for name, e in errors.items()
            }
        else:
            gaps = {"under": y - decided, "over": decided - y}
            bands = {name: hoeffding(gap.clip(min=0), largest, risk) for name, gap in gaps.items()}
        curve.append(point | bands)
    return curve
