"""What every source of comparisons ends with: the model, the ranking and the next pairs."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raykiln import sdk
from raykiln.kinds.preferences.model import Rewards, SimulatedRewards
from raykiln.kinds.preferences.rcdb import next_pairs
from raykiln.kinds.preferences.reading import History
from raykiln.kinds.preferences.settings import PreferencesJob


class Fit(NamedTuple):
    features: Any
    theta: np.ndarray
    covariance: np.ndarray


def conclude(
    attempt: sdk.Attempt[PreferencesJob], history: History, fit: Fit, truth: np.ndarray | None = None
) -> tuple[Any, dict[str, Any]]:
    """Save them all. It gives the model, and its part of the result."""
    job, items, artifacts = attempt.job, history.items, attempt.folder.artifacts
    names, mean = np.array(items.names, object), fit.features.mean(0)
    rewards, known = fit.features @ fit.theta - mean @ fit.theta, items.reader.features if items.reader else []
    parts = history.layout, items.column, items.names, rewards, items.reader, fit.theta[: len(known)]
    offset = -float(mean @ fit.theta)
    model = Rewards(*parts, offset) if truth is None else SimulatedRewards(*parts, offset, truth)
    model.save(sdk.model_folder(attempt.folder))

    centred = fit.features - mean
    errors = np.sqrt(np.sum(centred @ fit.covariance * centred, axis=1))
    ranking, islands = pd.DataFrame({"item": names, "reward": rewards, "standard_error": errors}), 1
    if len(pairs := history.pairs):
        ranking["comparisons"] = np.bincount(pairs.ravel(), minlength=len(names))
        links = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(len(names),) * 2)
        islands = 1 if known else len(set(sparse.csgraph.connected_components(links, directed=False)[1][pairs[:, 0]]))
    ranking = ranking.sort_values("reward", ascending=False, kind="stable")
    suggested = names[np.array(next_pairs(*fit, job.beta, job.suggestions), int).reshape(-1, 2)]
    sdk.save_table(artifacts, "ranking.csv", ranking)
    sdk.save_table(
        artifacts, "next-pairs.csv", pd.DataFrame(suggested, columns=[history.layout.left, history.layout.right])
    )
    slopes = dict(zip(known, model.theta.tolist(), strict=True))
    artifacts.write_json("ranking.json", {"ranking": ranking.to_dict("records"), "slopes": slopes, "islands": islands})
    return model, {"best": ranking["item"].iloc[0], "next_pairs": suggested.tolist()}
