"""Set rows aside before anything is fitted, and certify the trained model on them."""

from typing import Any

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.table.controllable.costs import Decide, certified_curve, truths
from raykiln.kinds.table.controllable.kind import ControllableJob
from raykiln.kinds.table.outliers import without_outliers

_MOST_CLASSES = 50


def preflight(job: ControllableJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    prepared = sdk.prepare_tables(job, workers, cache, reserve=job.certificate.fraction * job.reserves_rows)
    if (classes := len(prepared.data.preprocessor.classes)) > _MOST_CLASSES:
        problem = f"has {classes} classes, and a preference can weigh at most {_MOST_CLASSES}."
        raise sdk.InputError.at("data.target", f"{problem} Merge the rare ones.")
    if not job.reserves_rows:
        _require_fresh_test_rows(prepared.data)
    return without_outliers(prepared)


def _require_fresh_test_rows(data: Any) -> None:
    """A table of a few categories repeats its rows by nature, so the validation rows show what is usual."""
    train, val, test = (
        pd.util.hash_pandas_object(pd.DataFrame(np.column_stack([each.x, each.y])), index=False)
        for each in (data.train, data.val, data.test)
    )
    repeated, usual = test.isin(pd.concat([train, val])).mean(), val.isin(train).mean()
    if repeated > 1.5 * usual + 0.05 + 3 * (usual / min(len(val), len(test))) ** 0.5 + 3 / min(len(val), len(test)):
        problem = f"{repeated:.0%} of its rows are training or validation rows too, so they can certify nothing."
        raise sdk.InputError.at("data.test", f"{problem} Give other rows, or remove it.")


def certify(job: ControllableJob, data: Any, model: Any) -> dict[str, Any]:
    frame, preprocessor, largest = (data.reserved or data.test).frame, data.preprocessor, 1.0
    if job.data.group:  # The rows of a group are not independent, so one of them speaks for it.
        frame = frame.sample(frac=1, random_state=0).drop_duplicates(job.data.group)
    if not preprocessor.classes:
        y, on_val = truths(preprocessor, data.val.frame), model.decider(data.val.x)
        gaps = [np.abs(y - on_val(np.array(each))) for each in ((0.05, 0.95), (0.95, 0.05))]
        largest = float(np.quantile(gaps, 0.99, method="lower")) or 1.0
    decide: Decide = model.decider(preprocessor.x(frame))
    curve = certified_curve(truths(preprocessor, frame), decide, model.sides, job.certificate.confidence, largest)
    facts = {"confidence": job.certificate.confidence, "rows": len(frame), "classes": preprocessor.classes}
    return facts | {"clipped_at": None if preprocessor.classes else largest, "curve": curve}
