"""Predict each row's treatment and outcome by models that never saw the row, or any other of its group."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.causal.ate.sample import Roles, folds_of
from raykiln.kinds.causal.ate.settings import AteJob
from raykiln.kinds.causal.learners import Learned, learn

_FARTHEST = 1e3


@dataclass(frozen=True)
class Fold:
    """All that was fitted on the other folds."""

    covariates: sdk.Preprocessor
    centres: list[np.ndarray]
    """Of each embedding, which is then divided by one number. So turning an embedding changes no linear model."""
    spreads: list[float]
    learned: dict[str, Learned]

    @classmethod
    def begin(cls, roles: Roles, frame: pd.DataFrame, vectors: Sequence[np.ndarray]) -> Self:
        known = roles.covariates
        categories = [each.name for each in known.input_columns if each.type == "category"]
        covariates = sdk.Preprocessor.fit(frame, known.inputs, (), categories, known.missing, allow_none=True)
        spreads = [float(each.var(axis=0, dtype=float).sum() ** 0.5) for each in vectors]
        return cls(
            covariates,
            [each.mean(axis=0, dtype=float) for each in vectors],
            [each if each > 1e-6 else 1.0 for each in spreads],
            {},
        )

    def x(self, frame: pd.DataFrame, vectors: Sequence[np.ndarray]) -> np.ndarray:
        plain = (
            self.covariates.x(frame).clip(-_FARTHEST, _FARTHEST)
            if self.covariates.inputs
            else np.zeros((len(frame), 1))
        )
        parts = zip(vectors, self.centres, self.spreads, strict=True)
        return np.hstack([plain, *((each - centre) / spread for each, centre, spread in parts)])

    def predict(self, frame: pd.DataFrame, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        x = self.x(frame, vectors)
        return {name: each(x) for name, each in self.learned.items()}


@dataclass(frozen=True)
class Rows:
    frame: pd.DataFrame
    vectors: Sequence[np.ndarray]
    treated: np.ndarray
    y: np.ndarray
    groups: np.ndarray
    """Without groups, each row is one."""

    @classmethod
    def of(cls, frame: pd.DataFrame, roles: Roles, vectors: Sequence[np.ndarray]) -> Self:
        groups = roles.groups(frame)
        groups = np.arange(len(frame)) if groups is None else groups
        return cls(frame[roles.covariates.inputs], vectors, roles.treated(frame), roles.y(frame), groups)

    def inputs(self, chosen: np.ndarray) -> tuple[pd.DataFrame, list[np.ndarray]]:
        return self.frame[chosen], [each[chosen] for each in self.vectors]

    def folds(self, job: AteJob, repeat: int) -> np.ndarray:
        return folds_of(self.treated, self.groups, job.folds, (job.seed, repeat))

    def target(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """What a prediction is of, and which rows show it."""
        arm = {"outcome_treated": self.treated, "outcome_untreated": ~self.treated}.get(
            name, np.ones_like(self.treated)
        )
        return self.treated if name == "propensity" else self.y, arm

    def loss(self, name: str, predicted: np.ndarray) -> float:
        """The log loss of a propensity, and else the root mean squared error."""
        y, shown = self.target(name)
        if name == "propensity":
            return float(-np.log(np.where(y, predicted, 1 - predicted).clip(1e-12)).mean())
        return float(np.sqrt(np.mean((y - predicted)[shown] ** 2)))

    def losses(self, found: Mapping[str, np.ndarray]) -> dict[str, float]:
        outcome = (
            found["outcome"]
            if "outcome" in found
            else np.where(self.treated, found["outcome_treated"], found["outcome_untreated"])
        )
        return {
            "outcome_loss": self.loss("outcome", outcome),
            "propensity_loss": self.loss("propensity", found["propensity"]),
        }


@dataclass(frozen=True)
class CrossFit:
    folds: list[Fold]
    """Repeat after repeat."""
    predictions: list[dict[str, np.ndarray]]
    """Of each repeat."""
    losses: dict[str, dict[str, float]]
    """Of each prediction by each learner, in the first repeat."""


def _fit_fold(
    job: AteJob, roles: Roles, rows: Rows, item: tuple[int, int, dict[str, str]]
) -> tuple[Fold, dict[str, np.ndarray]]:
    repeat, fold, learners = item
    others = rows.folds(job, repeat) != fold
    begun = Fold.begin(roles, *(inputs := rows.inputs(others)))
    x, embedded, learned = begun.x(*inputs), sum(each.shape[1] for each in rows.vectors), {}
    for name, learner in learners.items():
        y, shown = (each[others] for each in rows.target(name))
        learned[name] = learn(learner, x[shown], y[shown], rows.groups[others][shown], embedded)
    return (fitted := replace(begun, learned=learned)), fitted.predict(*rows.inputs(~others))


def in_row_order(folds: np.ndarray, parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    places = np.argsort(np.argsort(folds, kind="stable"))
    return {name: np.concatenate([each[name] for each in parts])[places] for name in parts[0]}


def cross_fit(job: AteJob, roles: Roles, rows: Rows) -> CrossFit:
    """The first repeat tries every learner, and the others use the best."""
    names = ["propensity", *(["outcome"] if job.estimator == "plr" else ["outcome_untreated", "outcome_treated"])]

    def fit(rounds: list[tuple[int, dict[str, str]]], label: str) -> list[tuple[list[Fold], dict[str, np.ndarray]]]:
        items = [(repeat, fold, learners) for repeat, learners in rounds for fold in range(job.folds)]
        done = sdk.map(functools.partial(_fit_fold, job, roles, rows), items, name=label)
        by_round = (zip(*done[start : start + job.folds], strict=True) for start in range(0, len(done), job.folds))
        return [
            (list(folds), in_row_order(rows.folds(job, repeat), parts))
            for (repeat, _), (folds, parts) in zip(rounds, by_round, strict=True)
        ]

    tried = dict(
        zip(job.learners, fit([(0, dict.fromkeys(names, each)) for each in job.learners], "learners"), strict=True)
    )
    losses = {name: {str(each): rows.loss(name, found[name]) for each, (_, found) in tried.items()} for name in names}
    best = {name: min(job.learners, key=losses[name].__getitem__) for name in names}
    first = [
        replace(fold, learned={name: tried[best[name]][0][index].learned[name] for name in names})
        for index, fold in enumerate(tried[job.learners[0]][0])
    ]
    rounds = [(first, {name: tried[best[name]][1][name] for name in names})]
    rounds += fit([(repeat, dict(best)) for repeat in range(1, job.repeats)], "repeats")
    return CrossFit([fold for folds, _ in rounds for fold in folds], [found for _, found in rounds], losses)
