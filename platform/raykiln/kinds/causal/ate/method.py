"""A `causal.ate` run: embed, cross-fit, and estimate."""

from typing import Any

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.causal.ate import estimators
from raykiln.kinds.causal.ate.crossfit import CrossFit, Fold, Rows, cross_fit
from raykiln.kinds.causal.ate.model import Effects, Method
from raykiln.kinds.causal.ate.sample import Roles
from raykiln.kinds.causal.ate.settings import AteJob

_BINS = np.linspace(0, 1, 26)
_ROWS_FOR_A_COLUMN = 4


@sdk.on_workers
def run(attempt: sdk.Attempt[AteJob], journal: sdk.Journal) -> dict[str, Any]:
    job, frame, roles = attempt.job, attempt.data.frame, attempt.data.roles
    encoders, vectors = {}, []
    if job.encoder:
        from raykiln.kinds.causal.ate.encoders import Encoder, embeddings  # It imports torch.

        named = {"text": job.encoder, "images": job.image_encoder or job.encoder}
        encoders = {medium: Encoder(location, medium) for medium, location in named.items() if getattr(roles, medium)}
        vectors = embeddings(frame, roles, encoders, staged=True)
    rows, method = Rows.of(frame, roles, vectors), Method(job.estimator, job.clip, job.confidence)
    fitted = cross_fit(job, roles, rows)
    result = method.effect(rows, fitted.predictions, clustered=bool(roles.group))

    Effects(roles, method, fitted.folds, encoders, result["estimate"]).save(sdk.model_folder(attempt.folder))
    sdk.save_table(attempt.folder.artifacts, "rows.parquet", _each_row(job, rows, fitted))
    attempt.folder.artifacts.write_json("diagnostics.json", _diagnostics(job, roles, rows, fitted))
    learners = {name: each.name for name, each in fitted.folds[0].learned.items()}
    return result | {"estimator": job.estimator, "learners": learners, "baselines": baselines(job, roles, rows)}


def baselines(job: AteJob, roles: Roles, rows: Rows) -> dict[str, Any]:
    x, groups = (
        Fold.begin(roles, rows.frame, rows.vectors).x(rows.frame, rows.vectors),
        rows.groups if roles.group else None,
    )
    if x.shape[1] > (most := len(x) // _ROWS_FOR_A_COLUMN):  # Least squares needs far more rows than columns.
        x = x @ np.linalg.svd(x, full_matrices=False)[2][:most].T
    found = {
        name: estimators.least_squares(rows.treated, rows.y, each, groups)
        for name, each in (("naive", x[:, :0]), ("regression", x))
    }
    return {
        name: estimators.with_interval(each, job.confidence, groups)
        for name, each in found.items()
        if np.isfinite(each.estimate)
    }


def _each_row(job: AteJob, rows: Rows, fitted: CrossFit) -> pd.DataFrame:
    place = {name: rows.frame.index.get_level_values(level) for level, name in enumerate(("file", "line"))}
    tables = []
    for repeat, found in enumerate(fitted.predictions):
        score, weight = estimators.scores(job.estimator, rows.treated, rows.y, found, job.clip)
        own = {"repeat": repeat, "fold": rows.folds(job, repeat), "treated": rows.treated, "y": rows.y}
        tables.append(pd.DataFrame(place | own | found | {"score": score, "weight": weight}))
    return pd.concat(tables)


def _diagnostics(job: AteJob, roles: Roles, rows: Rows, fitted: CrossFit) -> dict[str, Any]:
    propensity = np.median([each["propensity"] for each in fitted.predictions], axis=0)
    arms = {"treated": rows.treated, "untreated": ~rows.treated}
    shares = {arm: np.histogram(propensity[chosen], _BINS)[0] / chosen.sum() for arm, chosen in arms.items()}
    score, weight = estimators.scores(job.estimator, rows.treated, rows.y, fitted.predictions[0], job.clip)
    pulls = np.bincount(rows.groups, score - weight * score.sum() / weight.sum()) ** 2
    return {
        "names": {"treatment": roles.treatment, "treated": roles.arms[1], "outcome": roles.outcome},
        "settings": job.model_dump(include={"clip", "confidence"}) | {"embeds": bool(job.encoder)},
        "overlap": {
            arm: np.column_stack([_BINS.repeat(2)[1:-1], each.repeat(2)]).tolist() for arm, each in shares.items()
        },
        "losses": fitted.losses,
        "largest_pull": float(pulls.max() / (pulls.sum() or 1)),
    }
