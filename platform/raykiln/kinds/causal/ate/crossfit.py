"""Predict each row's treatment and outcome by models that never saw the row, or any other of its group."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raykiln import sdk
from raykiln.kinds.causal.ate.folds import Fold, Rows, in_row_order
from raykiln.kinds.causal.ate.roles import Roles
from raykiln.kinds.causal.ate.settings import AteJob
from raykiln.kinds.causal.learners import learn, undersmoothed


class Repeat(NamedTuple):
    folds: list[Fold]
    predictions: dict[str, np.ndarray]


class CrossFit(NamedTuple):
    folds: list[Fold]
    """Repeat after repeat."""
    predictions: list[dict[str, np.ndarray]]
    """Of each repeat."""
    losses: dict[str, dict[str, float]]
    """Of each prediction by each learner, in the first repeat."""


def _fit_fold(
    job: AteJob, roles: Roles, rows: Rows, item: tuple[int, int, Mapping[str, str]]
) -> tuple[Fold, dict[str, np.ndarray]]:
    repeat, fold, learners = item
    others = rows.folds(job, repeat) != fold
    groups = rows.groups.compress(others)
    begun = Fold.begin(roles, *(inputs := rows.inputs(others)))
    x, embedded, learned = begun.x(*inputs), sum(each.shape[1] for each in rows.vectors), {}
    parts = {}
    for name, learner in learners.items():
        y, shown = (each.compress(others) for each in rows.target(name))
        parts[name] = x.compress(shown, 0), y.compress(shown)
        learned[name] = learn(learner, *parts[name], groups.compress(shown), embedded)
    if embedded:
        names = [name for name in learned if name != "propensity"]
        learned |= zip(
            names, undersmoothed([learned[each] for each in names], [parts[each] for each in names]), strict=True
        )
    return (fitted := replace(begun, learned=learned)), fitted.predict(*rows.inputs(~others))


def _fit(job: AteJob, roles: Roles, rows: Rows, plans: list[tuple[int, dict[str, str]]], name: str) -> list[Repeat]:
    """A plan is a repeat's number, and the learner of each prediction."""
    items = [(repeat, fold, learners) for repeat, learners in plans for fold in range(job.folds)]
    done, repeats = iter(sdk.map(functools.partial(_fit_fold, job, roles, rows), items, name=name)), []
    for repeat, _ in plans:
        folds, parts = zip(*(next(done) for _ in range(job.folds)), strict=True)
        repeats.append(Repeat(list(folds), in_row_order(rows.folds(job, repeat), parts)))
    return repeats


def cross_fit(job: AteJob, roles: Roles, rows: Rows) -> CrossFit:
    """The first repeat tries every learner, and the others use the best."""
    names = ["propensity", *(["outcome"] if job.estimator == "plr" else ["outcome_untreated", "outcome_treated"])]
    plans = [(0, dict.fromkeys(names, each)) for each in job.learners]
    tried = dict(zip(job.learners, _fit(job, roles, rows, plans, "learners"), strict=True))
    losses = {name: {each: rows.loss(name, tried[each].predictions[name]) for each in tried} for name in names}
    best = {name: min(tried, key=losses[name].__getitem__) for name in names}
    folds = [
        replace(fold, learned={name: tried[best[name]].folds[index].learned[name] for name in names})
        for index, fold in enumerate(tried[job.learners[0]].folds)
    ]
    repeats = [Repeat(folds, {name: tried[best[name]].predictions[name] for name in names})]
    repeats += _fit(job, roles, rows, [(repeat, best) for repeat in range(1, job.repeats)], "repeats")
    return CrossFit([fold for each in repeats for fold in each.folds], [each.predictions for each in repeats], losses)
