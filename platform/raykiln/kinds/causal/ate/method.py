"""A `causal.ate` run: embed, cross-fit, and estimate."""

from typing import Any

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.causal.ate import estimators
from raykiln.kinds.causal.ate.crossfit import CrossFit, cross_fit
from raykiln.kinds.causal.ate.folds import Fold, Rows
from raykiln.kinds.causal.ate.model import Effects, Method
from raykiln.kinds.causal.ate.roles import Roles
from raykiln.kinds.causal.ate.settings import AteJob

_BINS = np.linspace(0, 1, 26)
_ROWS_FOR_A_COLUMN = 4


@sdk.on_workers
def run(attempt: sdk.Attempt[AteJob], journal: sdk.Journal) -> dict[str, Any]:
    job, (frame, roles), artifacts = attempt.job, attempt.data, attempt.folder.artifacts
    encoders, vectors = {}, []
    if job.encoder:
        from raykiln.kinds.causal.ate.encoders import Encoder, embeddings  # It imports torch.

        named = {"text": job.encoder, "images": job.image_encoder or job.encoder}
        encoders = {medium: Encoder(location, medium) for medium, location in named.items() if getattr(roles, medium)}
        vectors = embeddings(frame, roles, encoders, staged=True)
    rows = Rows.of(frame, roles, vectors)
    method, fitted = Method.of(job, rows), cross_fit(job, roles, rows)
    result = method.effect(rows, roles, fitted.predictions)

    Effects(roles, method, fitted.folds, encoders, result["estimate"]).save(sdk.model_folder(attempt.folder))
    sdk.save_table(artifacts, "rows.parquet", _each_row(job, method, frame.index, rows, fitted))
    artifacts.write_json("diagnostics.json", _diagnostics(method, roles, rows, fitted))
    learners = {name: each.name for name, each in fitted.folds[0].learned.items()}
    return result | {"estimator": job.estimator, "learners": learners, "baselines": baselines(job, roles, rows)}


def baselines(job: AteJob, roles: Roles, rows: Rows) -> dict[str, Any]:
    x = Fold.begin(roles, rows.x, rows.vectors).x(rows.x, rows.vectors)
    if x.shape[1] > (most := len(x) // _ROWS_FOR_A_COLUMN):  # Least squares needs far more rows than columns.
        x = x @ np.linalg.svd(x, full_matrices=False)[2][:most].T
    groups, found = rows.groups if roles.group else None, {}
    for name, columns in (("naive", x[:, :0]), ("regression", x)):
        if effect := estimators.least_squares(rows.treated, rows.y, columns, groups):
            found[name] = estimators.with_interval(effect, job.confidence, groups)
    return found


def _each_row(job: AteJob, method: Method, places: Any, rows: Rows, fitted: CrossFit) -> pd.DataFrame:
    place = {"file": pd.Categorical.from_codes(places.codes[0], places.levels[0]), "line": places.get_level_values(1)}
    tables = []
    for repeat, found in enumerate(fitted.predictions):
        score, weight = estimators.scores(method.estimator, rows.treated, rows.y, found, method.clip)
        own = {"repeat": repeat, "fold": rows.folds(job, repeat), "treated": rows.treated, "y": rows.y}
        tables.append(pd.DataFrame(place | own | found | {"score": score, "weight": weight}))
    return pd.concat(tables)


def _diagnostics(method: Method, roles: Roles, rows: Rows, fitted: CrossFit) -> dict[str, Any]:
    propensity, steps = method.propensity(rows.x, fitted.predictions), {}
    for arm, chosen in (("treated", rows.treated), ("untreated", ~rows.treated)):
        shares = np.histogram(propensity[chosen], _BINS)[0] / chosen.sum()
        steps[arm] = np.column_stack([_BINS.repeat(2)[1:-1], shares.repeat(2)]).tolist()
    score, weight = estimators.scores(method.estimator, rows.treated, rows.y, fitted.predictions[0], method.clip)
    pulls = np.bincount(rows.groups, score - weight * score.sum() / weight.sum()) ** 2
    return vars(method) | {
        "treatment": f"{roles.treatment} = {roles.arms[1]}",
        "outcome": f"the chance of {roles.outcome} = {roles.outcomes[1]}" if roles.outcomes else roles.outcome,
        "embeds": bool(rows.vectors),
        "overlap": steps,
        "losses": fitted.losses,
        "largest_pull": float(pulls.max() / (pulls.sum() or 1)),
    }
