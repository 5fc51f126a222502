"""A `preferences` run: against the simulator, against the user's judge, or on a file."""

import functools
import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raykiln import sdk
from raykiln.kinds.preferences import rcdb
from raykiln.kinds.preferences.model import Rewards, SimulatedRewards, scores
from raykiln.kinds.preferences.reading import FOLDS, History, Items, Layout
from raykiln.kinds.preferences.settings import PreferencesJob
from raykiln.kinds.preferences.simulator import Problem

_BETAS = (1.0, 2.0, 3.0, 4.0, 6.0, 9.0)
_POINTS = 50
_ANSWERS = {"left": 1.0, "tie": 0.5, "right": 0.0}


class Fit(NamedTuple):
    theta: np.ndarray
    covariance: np.ndarray


def constants(job: PreferencesJob, dimensions: int, *, weighted: bool = True) -> rcdb.Constants:
    """A file has no bound on its rewards, so it takes the slope of a close contest."""
    found = rcdb.Constants.of(dimensions, job.length, job.corruptions * weighted, None if job.is_online else 0.25)
    return replace(found, alpha=job.alpha) if weighted and job.alpha != "auto" else found


def learner(job: PreferencesJob, dimensions: int, beta: float, *, weighted: bool = True) -> rcdb.Learner:
    return rcdb.Learner(
        dimensions,
        job.round_count,
        constants(job, dimensions, weighted=weighted),
        beta,
        local_slopes=job.slopes == "local",
    )


@sdk.on_workers
def run(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    return (simulate if attempt.job.simulator else ask_judge if attempt.job.judge else fit_file)(attempt, journal)


def simulate(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    job, settings = attempt.job, attempt.job.simulator
    assert settings is not None
    shown = np.unique(np.linspace(1, job.round_count, _POINTS).astype(int))

    def problem(number: int) -> Problem:
        return Problem.draw(settings, job.length, job.corruptions, job.seed, number)

    def play(item: tuple[bool, float, int]) -> tuple[np.ndarray, Fit]:
        weighted, beta, number = item
        regrets = problem(number).play(
            player := learner(job, settings.dimensions, beta, weighted=weighted), job.round_count
        )
        covariance = player.settle()
        return regrets[shown - 1], Fit(player.theta, covariance)

    # The baseline's beta is tuned on other problems than those that are scored.
    others = range(settings.problems, settings.problems + math.ceil(settings.problems / 2))
    tuning = sdk.map(play, [(False, beta, number) for beta in _BETAS for number in others], name="tuning")
    tuned = _BETAS[np.reshape([each[-1] for each, _ in tuning], (len(_BETAS), -1)).mean(1).argmin()]
    arms = {"rcdb": (True, job.beta), "unweighted": (False, job.beta), "unweighted_tuned": (False, tuned)}
    played = sdk.map(play, [(*arm, number) for arm in arms.values() for number in range(settings.problems)])
    curves = np.reshape([each for each, _ in played], (len(arms), settings.problems, -1))
    for step, means in zip(shown, curves.mean(1).T, strict=True):
        journal.log(int(step), {f"regret/{name}": mean for name, mean in zip(arms, means, strict=True)})
    regrets = {
        name: {"regret": each.mean(), "regret_standard_error": each.std() / max(len(each) - 1, 1) ** 0.5}
        for name, each in zip(arms, curves[..., -1], strict=True)
    }
    first = problem(0)
    model, facts = conclude(attempt, Layout(), Items(first.names, first.features), played[0][1], truth=first.rewards)
    return regrets.pop("rcdb") | model.evaluate() | facts | {"tuned_beta": tuned, "baselines": regrets}


def _ask(path: str, pair: tuple[dict[str, Any], dict[str, Any]]) -> float:
    answer = sdk.import_named(path, "judge")(*pair)
    found = _ANSWERS.get(answer.strip().casefold()) if isinstance(answer, str) else answer
    if isinstance(found, bool) or not (isinstance(found, numbers.Real) and 0 <= float(found) <= 1):
        raise sdk.InputError.at(
            "judge", f"answered {answer!r:.60}. Return 'left', 'right', 'tie', or the left item's chance of winning."
        )
    return float(found)


def ask_judge(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    """Each answer is an item of a map, so after a kill or a stop no question is asked again."""
    job, items = attempt.job, attempt.data
    scale = np.linalg.norm(items.features, axis=1).max()
    features, asked, leads = items.features / scale, [], []
    players = [learner(job, features.shape[1], job.beta, weighted=each) for each in (True, False)]
    # Two items with the same features teach nothing, and a person should never be shown one item twice.
    kinds = np.unique(features, axis=0, return_inverse=True)[1]
    try:
        for number in range(1, job.round_count + 1):
            pair = players[0].choose(features, kinds[:, None] == kinds)
            left, right = sdk.random_stream(job.seed, number).permutation(pair)  # A judge may favour a side.
            [outcome] = sdk.map(
                functools.partial(_ask, job.judge), [(items.rows[left], items.rows[right])], name=f"round {number}"
            )
            asked.append((items.names[left], items.names[right], outcome))
            leads.append([each.theta @ (z := features[left] - features[right]) for each in players])
            for each in players:
                each.learn(z, outcome)
    finally:  # Answers are costly, and those so far are the user's even if the judge fails.
        rows = pd.DataFrame(asked, columns=["left", "right", "left_share"])
        winners = np.array(["right", "tie", "left"])[np.sign(rows["left_share"] - 0.5).to_numpy(int) + 1]
        sdk.save_table(attempt.folder.artifacts, "comparisons.jsonl", rows.assign(winner=winners))
    own, unweighted = (scores(each, rows["left_share"].to_numpy()) for each in np.transpose(leads))
    covariance = players[0].settle() / scale**2
    _, facts = conclude(attempt, Layout(), items, Fit(players[0].theta / scale, covariance))
    return own | facts | {"baselines": {"unweighted": unweighted}}


def fit_file(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    """The model learns from all the rows. The scores are of folds that were left out in turn."""
    job, history = attempt.job, attempt.data
    z, outcomes = history.items.differences(history.pairs), history.outcomes
    folds = (np.random.permutation(history.groups.max() + 1) % FOLDS)[history.groups]

    def fit(item: tuple[bool, int]) -> Any:
        weighted, fold = item
        own, given = np.flatnonzero(folds != fold), constants(job, z.shape[1], weighted=weighted)
        theta = rcdb.solve(z[own], outcomes[own], weights := rcdb.weights_of(z[own], given), given.penalty)
        return (
            theta if fold >= 0 else (Fit(theta, np.linalg.inv(rcdb.hessian(z, weights, theta, given.penalty))), weights)
        )

    (whole, weights), *thetas = sdk.map(
        fit, [(True, -1), *((each, fold) for each in (True, False) for fold in range(FOLDS))]
    )
    leads = (z @ np.transpose(thetas)).reshape(len(outcomes), 2, FOLDS)[np.arange(len(outcomes)), :, folds]
    model, facts = conclude(attempt, history.layout, history.items, whole, pairs=history.pairs)
    facts |= {"mean_weight": weights.mean()} | score(model, job, history)
    return scores(leads[:, 0], outcomes) | facts | {"baselines": {"unweighted": scores(leads[:, 1], outcomes)}}


def conclude(
    attempt: sdk.Attempt[PreferencesJob],
    layout: Layout,
    items: Items,
    fit: Fit,
    *,
    truth: np.ndarray | None = None,
    pairs: np.ndarray | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Save the model, the ranking and the next pairs."""
    job, names, artifacts = attempt.job, np.array(items.names, object), attempt.folder.artifacts
    centred, offset = items.features - items.features.mean(0), -float(items.features.mean(0) @ fit.theta)
    parts = layout, items.column, items.names, (rewards := centred @ fit.theta), items.reader, fit.theta, offset
    model = Rewards(*parts) if truth is None else SimulatedRewards(*parts, truth)
    model.save(sdk.model_folder(attempt.folder))

    errors = np.sqrt(np.sum(centred @ fit.covariance * centred, axis=1))
    ranking = pd.DataFrame({"item": names, "reward": rewards, "standard_error": errors})
    islands = 1
    if pairs is not None:
        ranking["comparisons"] = np.bincount(pairs.ravel(), minlength=len(names))
        links = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(len(names),) * 2)
        islands = 1 if items.reader else sparse.csgraph.connected_components(links, directed=False)[0]
    ranking = ranking.sort_values("reward", ascending=False, kind="stable")
    suggested = names[np.array(rcdb.next_pairs(items.features, *fit, job.beta, job.suggestions), int).reshape(-1, 2)]
    sdk.save_table(artifacts, "ranking.csv", ranking)
    sdk.save_table(artifacts, "next-pairs.csv", pd.DataFrame(suggested, columns=[layout.left, layout.right]))
    slopes = dict(zip(items.reader.features, fit.theta.tolist(), strict=True)) if items.reader else {}
    artifacts.write_json(
        "ranking.json", {"ranking": ranking.to_dict("records"), "slopes": slopes, "islands": int(islands)}
    )
    return model, {"best": ranking["item"].iloc[0], "next_pairs": suggested.tolist()}


def score(model: Any, job: PreferencesJob, history: History) -> dict[str, float]:
    if job.simulator:
        return dict(model.evaluate())
    return {"train_log_loss": scores(model.rewards[history.pairs] @ [1, -1], history.outcomes)["log_loss"]}
