"""Fit a file of comparisons. The model learns from all, and the scores are of folds that are left out in turn."""

from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.preferences import rcdb
from raykiln.kinds.preferences.model import scores
from raykiln.kinds.preferences.ranking import Fit, conclude
from raykiln.kinds.preferences.reading import FOLDS, History
from raykiln.kinds.preferences.settings import PreferencesJob

_OWN_SCORES = (0.0, 0.3, 1.0)


@sdk.on_workers
def run(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    job, history = attempt.job, attempt.data
    items, pairs, outcomes = history.items, history.pairs, history.outcomes
    folds = (np.random.permutation(history.groups.max() + 1) % FOLDS)[history.groups]

    def fit(own: float, weighted: bool, rows: np.ndarray) -> tuple[Fit, np.ndarray]:
        z = (features := items.features(own))[pairs[rows, 0]] - features[pairs[rows, 1]]
        constants = rcdb.Constants.of_job(job, z.shape[1], weighted=weighted)
        theta = rcdb.solve(z, outcomes[rows], weights := rcdb.weights_of(z, constants), constants.penalty)
        return Fit(features, theta, np.linalg.inv(rcdb.hessian(z, weights, theta, constants.penalty))), weights

    def rewards_without(item: tuple[float, bool, int]) -> np.ndarray:
        features, theta, _ = fit(*item[:2], folds != item[2])[0]
        return features @ theta

    def held_out(own: float, *, weighted: bool) -> dict[str, float]:
        rewards = np.array(sdk.map(rewards_without, [(own, weighted, fold) for fold in range(FOLDS)]))
        return scores(rewards[folds, pairs[:, 0]] - rewards[folds, pairs[:, 1]], outcomes)

    choices = [job.own_scores] if job.own_scores != "auto" else _OWN_SCORES if items.reader else [1.0]
    plain = {each: held_out(each, weighted=False) for each in choices}
    own = min(plain, key=lambda each: plain[each]["log_loss"])
    [(whole, weights)] = sdk.map(lambda each: fit(each, True, folds >= 0), [own], name="all the rows")
    model, facts = conclude(attempt, history, whole)
    facts |= (
        {"mean_weight": weights.mean()} | ({"own_scores": own} if items.reader else {}) | score(model, job, history)
    )
    return held_out(own, weighted=True) | facts | {"baselines": {"unweighted": plain[own]}}


def score(model: Any, job: PreferencesJob, history: History) -> dict[str, float]:
    if job.simulator:
        return dict(model.evaluate())
    return {"train_log_loss": scores(model.rewards[history.pairs] @ [1, -1], history.outcomes)["log_loss"]}
