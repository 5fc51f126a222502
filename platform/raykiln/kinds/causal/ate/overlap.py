"""Whether the treated and the untreated are alike enough for an estimate."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

_MOST_CLIPPED, _FEWEST_SURPRISES = 0.05, 10
_FEWEST_IN_A_BOX, _LUCK, _LUCK_OF_A_CATEGORY, _ROWS_FOR_A_COLUMN = 75, 1e-10, 1e-3, 5


class Hole(NamedTuple):
    """A region of the covariates in which only one arm has rows.

    The learners are regularised, so on a small table their propensities stay far from 0 and 1 even there.
    """

    limits: Sequence[Sequence[Any]]
    """Each is a feature, a value, and whether the region lies above that."""
    treated: bool | None
    """The arm. None stands for the likelier one of each row."""

    def holds(self, x: np.ndarray) -> np.ndarray:
        inside = np.ones(len(x), bool)
        for feature, value, above in self.limits:
            inside &= (np.nan_to_num(x[:, feature]) > value) == above
        return inside


def find_holes(x: np.ndarray, treated: np.ndarray, groups: np.ndarray) -> list[Hole]:
    x = np.nan_to_num(x)

    def size(rows: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(groups[rows])))

    def chance(hole: Hole) -> float:
        """That a random treatment would put all its rows into its arm."""
        inside, arm = hole.holds(x), treated == hole.treated
        return float(arm.mean() ** size(inside)) if arm[inside].all() else 1.0

    if min(size(treated), size(~treated)) >= _ROWS_FOR_A_COLUMN * (x.shape[1] + 1):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if LogisticRegression(C=1e8, tol=1e-8).fit(x, treated).score(x, treated) == 1:
                return [Hole([], None)]
    tree = DecisionTreeClassifier(max_depth=3, min_samples_leaf=20, random_state=0).fit(x, treated).tree_
    fewest = max(_FEWEST_IN_A_BOX, _MOST_CLIPPED * size(groups >= 0))
    boxes = [each for each in _leaves(tree, 0, []) if chance(each) < _LUCK and size(each.holds(x)) >= fewest]
    # Small categories are too many for a tree to gather.
    flags = np.flatnonzero(((x == 0) | (x == 1)).all(0)).tolist()
    chances = [
        (chance(hole), hole) for each in flags for hole in (Hole([(each, 0.5, True)], arm) for arm in (False, True))
    ]
    unlikely = [each for each in chances if each[0] < _LUCK_OF_A_CATEGORY]
    return boxes + [hole for _, hole in unlikely] * bool(np.prod([each for each, _ in unlikely]) < _LUCK)


def _leaves(tree: Any, node: int, limits: list[tuple[int, float, bool]]) -> Iterator[Hole]:
    if tree.children_left[node] < 0:
        yield Hole(limits, bool(tree.value[node].argmax()))
        return
    for child, above in ((tree.children_left[node], False), (tree.children_right[node], True)):
        yield from _leaves(tree, child, [*limits, (int(tree.feature[node]), float(tree.threshold[node]), above)])


def with_holes(propensity: np.ndarray, x: np.ndarray, holes: Sequence[Hole]) -> np.ndarray:
    """0 or 1 in each of them."""
    for hole in holes:
        propensity = np.where(hole.holds(x), propensity.round() if hole.treated is None else hole.treated, propensity)
    return propensity


def usual_clip(treated: np.ndarray) -> float:
    """A treatment that is rare for everyone is no lack of overlap."""
    return float(min(0.01, treated.mean() / 4, (~treated).mean() / 4))


def in_overlap(propensity: np.ndarray, clip: float) -> np.ndarray:
    return (clip <= propensity) & (propensity <= 1 - clip)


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
