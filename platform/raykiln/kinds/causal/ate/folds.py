"""A study's rows as arrays, their folds, and what is fitted for one fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from raykiln.kinds.causal.ate.roles import Roles
from raykiln.kinds.causal.ate.settings import AteJob
from raykiln.kinds.causal.learners import Learned

_LONGEST = 2.0
"""Of a centred embedding, whose usual length is 1. A line would run far out for one text that is like no other."""


@dataclass(frozen=True)
class Rows:
    x: np.ndarray
    """The covariates."""
    vectors: Sequence[np.ndarray]
    treated: np.ndarray
    y: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, frame: pd.DataFrame, roles: Roles, vectors: Sequence[np.ndarray]) -> Self:
        return cls(roles.x(frame), vectors, roles.treated(frame), roles.y(frame), roles.groups(frame))

    def inputs(self, chosen: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        return self.x.compress(chosen, 0), [each.compress(chosen, 0) for each in self.vectors]

    def folds(self, job: AteJob, repeat: int) -> np.ndarray:
        return folds_of(self.treated, self.groups, job.folds, (job.seed, repeat))

    def target(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """What a prediction is of, and which rows show it."""
        arms = {"outcome_treated": self.treated, "outcome_untreated": ~self.treated}
        return self.treated if name == "propensity" else self.y, arms.get(name, np.ones_like(self.treated))

    def loss(self, name: str, predicted: np.ndarray) -> float:
        """The log loss of a propensity, and else the root mean squared error."""
        y, shown = self.target(name)
        if name == "propensity":
            return float(-np.log(np.where(y, predicted, 1 - predicted).clip(1e-12)).mean())
        return float(np.sqrt(np.mean((y - predicted)[shown] ** 2)))

    def losses(self, found: Mapping[str, np.ndarray]) -> dict[str, float]:
        if "outcome" not in found:
            found = {**found, "outcome": np.where(self.treated, found["outcome_treated"], found["outcome_untreated"])}
        return {f"{name}_loss": self.loss(name, found[name]) for name in ("outcome", "propensity")}


def folds_of(treated: np.ndarray, groups: np.ndarray, folds: int, seed: Sequence[int]) -> np.ndarray:
    """Each row's fold. The untreated groups are dealt out first, then the mixed, then the treated."""
    share: Any = np.bincount(groups, treated) / np.bincount(groups)
    shuffled = np.random.default_rng(seed).permutation(len(share))
    order = shuffled[np.argsort((np.ceil(share) + np.floor(share)).astype(np.int8)[shuffled], kind="stable")]
    dealt = np.empty(len(order), int)
    dealt[order] = np.arange(len(order)) % folds
    return dealt[groups]


def in_row_order(folds: np.ndarray, parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    found = {name: np.empty(len(folds)) for name in parts[0]}
    for fold, part in enumerate(parts):
        for name, values in part.items():
            found[name][folds == fold] = values
    return found


@dataclass(frozen=True)
class Fold:
    """All that was fitted on the other folds."""

    centres: list[np.ndarray]
    """Of the covariates, and then of each embedding."""
    spreads: list[np.ndarray]
    """An embedding has only one, so turning it changes no linear model."""
    learned: dict[str, Learned] = field(default_factory=dict)

    @classmethod
    def begin(cls, roles: Roles, x: np.ndarray, vectors: Sequence[np.ndarray]) -> Self:
        centre, spread, amounts = np.zeros(x.shape[1]), np.ones(x.shape[1]), roles.amounts()
        for feature in amounts:
            if len(known := x[:, feature][~np.isnan(x[:, feature])]):
                centre[feature], spread[feature] = known.mean(), known.std()
        filled = [each[rows] if (rows := each.any(1)).any() else each for each in vectors]
        centres = [centre, *(each.mean(axis=0, dtype=float) for each in filled)]
        spreads = [spread, *(each.var(axis=0, dtype=float).sum(keepdims=True) ** 0.5 for each in filled)]
        return cls(centres, [np.where(each > 1e-6, each, 1.0) for each in spreads])

    def x(self, x: np.ndarray, vectors: Sequence[np.ndarray]) -> np.ndarray:
        """An empty number, text or image gets the mean, and has a flag."""
        plain = (x - self.centres[0]) / self.spreads[0]
        plain[np.isnan(plain)] = 0
        parts = [plain, *(~each.any(1, keepdims=True) for each in vectors)]
        for each, centre, spread in zip(vectors, self.centres[1:], self.spreads[1:], strict=True):
            centred = (each - centre) / spread * each.any(1, keepdims=True)
            parts.append(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True) / _LONGEST, 1))
        return np.hstack(parts) if vectors else plain

    def predict(self, x: np.ndarray, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        x = self.x(x, vectors)
        return {name: each(x) for name, each in self.learned.items()}
