"""Ask the user's function, round by round. An answer may be costly, so none is ever asked for twice."""

import functools
import logging
import numbers
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.preferences import rcdb
from raykiln.kinds.preferences.layout import as_winner
from raykiln.kinds.preferences.model import scores
from raykiln.kinds.preferences.ranking import Fit, conclude
from raykiln.kinds.preferences.reading import History
from raykiln.kinds.preferences.settings import PreferencesJob

logger = logging.getLogger(__name__)

_ANSWERS = {"left": 1.0, "tie": 0.5, "right": 0.0}


def _ask(path: str, names: list[str], rows: list[dict[str, Any]]) -> float:
    about, again = (
        f"about {names[0]!r} and {names[1]!r}",
        "`raykiln resume` goes on from here, with --new-code if you edit it.",
    )
    judge = sdk.import_named(path, "judge")
    try:
        answer = judge(*rows)
    except Exception as error:
        logger.error("The judge failed.", exc_info=error)
        raise sdk.TrainingError(f"Asked {about}, the judge raised {type(error).__name__}: {error}. {again}") from error
    found = _ANSWERS.get(answer.strip().casefold()) if isinstance(answer, str) else answer
    if isinstance(found, bool) or not (isinstance(found, numbers.Real) and 0 <= float(found) <= 1):
        advice = "Return 'left', 'right', 'tie', or the left item's chance of winning."
        raise sdk.InputError.at("judge", f"answered {answer!r:.60} {about}. {advice} {again}")
    return float(found)


def _answer(path: str, answers: sdk.Store, question: tuple[int, list[str], list[dict[str, Any]]]) -> list[Any]:
    """The two names and the outcome. A map's own record would not outlive a change to the judge's code."""
    number, names, rows = question
    if not answers.exists(file := f"{number:08}.json"):
        answers.write_json(file, [*names, _ask(path, names, rows)])
    return answers.read_json(file)


def _write_history(history: History, answers: sdk.Store, artifacts: sdk.Store) -> None:
    earlier = zip(*np.array(history.items.names, object)[history.pairs].T, history.outcomes.tolist(), strict=True)
    rows = pd.DataFrame(
        [*earlier, *map(answers.read_json, sorted(answers.names()))], columns=["left", "right", "winner"]
    )
    sdk.save_table(artifacts, "comparisons.jsonl", rows.assign(winner=rows["winner"].map(as_winner)))


@sdk.on_workers
def run(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    job, history, answers = attempt.job, attempt.data, attempt.folder.store / "answers"
    items, pairs, leads, outcomes = history.items, history.pairs.tolist(), [], list[float]()
    features = items.features(1.0 if job.own_scores == "auto" else job.own_scores)
    scale = np.sqrt((features * features).sum(1).max())
    learners = [rcdb.Learner.of_job(job, features.shape[1], len(pairs), weighted=each) for each in (True, False)]
    asked = job.repeats * np.eye(len(items.names), dtype=int)  # An item is never compared with itself.

    def learn(left: int, right: int, outcome: float) -> list[float]:
        """It gives the left item's lead by each learner, from before."""
        z, asked[[left, right], [right, left]] = rcdb.difference(features, left, right) / scale, asked[left, right] + 1
        before = [each.theta @ z for each in learners]
        for each in learners:
            each.learn(z, outcome)
        return before

    for (left, right), outcome in zip(pairs, history.outcomes, strict=True):
        learn(left, right, outcome)
    ask = functools.partial(_answer, str(job.judge), answers)
    try:
        while len(outcomes) < job.round_count and (asked < job.repeats).any():
            number, pair = len(outcomes) + 1, learners[0].choose(features / scale, asked >= job.repeats)
            sides = sdk.random_stream(job.seed, number).permutation(pair)  # A judge may favour one.
            question = number, [items.names[each] for each in sides], [items.rows[each] for each in sides]
            [(*names, outcome)] = sdk.map(ask, [question], name=f"round {number}")
            left, right = map(items.names.index, names)
            pairs.append([left, right])
            leads.append(learn(left, right, outcome))
            outcomes.append(outcome)
    finally:
        _write_history(history, answers, attempt.folder.artifacts)
    if not outcomes:
        raise sdk.InputError.at("repeats", f"is {job.repeats}, and data.files has every pair that often. Raise it.")
    own, unweighted = (scores(each, np.array(outcomes)) for each in np.transpose(leads))
    covariance = learners[0].settle() / scale**2
    fit = Fit(features, learners[0].theta / scale, covariance)
    facts = conclude(attempt, replace(history, pairs=np.array(pairs)), fit)[1]
    return own | facts | {"questions": len(outcomes), "baselines": {"unweighted": unweighted}}
