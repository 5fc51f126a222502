"""Whether the treated and the untreated are alike enough for an estimate."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

_MOST_CLIPPED, _FEWEST_SURPRISES = 0.05, 10
_FEWEST_IN_A_HOLE, _LUCK, _ROWS_FOR_A_COLUMN = 75, 1e-10, 10


def usual_clip(treated: np.ndarray) -> float:
    """A treatment that is rare for everyone is no lack of overlap."""
    return float(min(0.01, treated.mean() / 4, (~treated).mean() / 4))


def in_overlap(propensity: np.ndarray, clip: float) -> np.ndarray:
    return (clip <= propensity) & (propensity <= 1 - clip)


def in_holes(x: np.ndarray, treated: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Which rows lie in a large region of the columns where only one arm has any.

    The learners are regularised, so on a small table their propensities stay far from 0 and 1 even there.
    """
    if groups.max() >= _ROWS_FOR_A_COLUMN * (x.shape[1] + 1):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if LogisticRegression(C=1e8, tol=1e-8).fit(x, treated).score(x, treated) == 1:
                return np.ones(len(x), bool)
    leaves = DecisionTreeClassifier(max_depth=3, min_samples_leaf=20, random_state=0).fit(x, treated).apply(x)
    found = np.zeros(len(x), bool)
    for inside in (leaves == leaf for leaf in np.unique(leaves)):
        arm, size = treated[inside][0], len(np.unique(groups[inside]))
        is_large = size >= _FEWEST_IN_A_HOLE and inside.mean() > _MOST_CLIPPED
        found |= inside & (is_large and np.all(treated[inside] == arm) and np.mean(treated == arm) ** size < _LUCK)
    return found


def supported(treated: np.ndarray, propensity: np.ndarray, clip: float) -> list[str]:
    """The estimators that the overlap allows, the most general first.

    aipw needs a counterpart for everyone, att for the treated, and plr only some rows that could have gone either way.
    """
    inside = in_overlap(propensity, clip)
    # Where a rule decides the treatment, a learner is unsure only at the rule's edge, and is rarely wrong even there.
    surprises = np.sum(np.where(treated, 1 - propensity, propensity) * inside)
    holds = {
        "aipw": np.mean(~inside) <= _MOST_CLIPPED,
        "att": np.mean(propensity[treated] > 1 - clip) <= _MOST_CLIPPED,
        "plr": True,
    }
    return [name for name in holds if holds[name] and surprises >= min(_FEWEST_SURPRISES, len(treated) / 10)]
