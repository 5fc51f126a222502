"""The usual baselines of a table, fitted on a kind's own training rows and scored on its held-out ones."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.multioutput import MultiOutputRegressor

from raykiln.data.splits import Splits
from raykiln.engines.tasks.items import map_items
from raykiln.errors import TrainingError, suggest


def _leaves(rows: int) -> dict[str, int]:
    """With scikit-learn's 20 rows a leaf, a small table would hardly be split."""
    return {"min_samples_leaf": min(20, max(2, rows // 20))}


_LEARNERS: dict[str, tuple[Callable[[int], Any], Callable[[int], Any]]] = {
    "constant": (lambda rows: DummyRegressor(), lambda rows: DummyClassifier()),
    "linear": (lambda rows: RidgeCV(np.logspace(-3, 4, 15)), lambda rows: LogisticRegression(max_iter=1000)),
    "boosting": (
        lambda rows: MultiOutputRegressor(HistGradientBoostingRegressor(**_leaves(rows))),
        # Its own validation rows are a stratified sample, which a class of one row would refuse.
        lambda rows: HistGradientBoostingClassifier(early_stopping=False, **_leaves(rows)),
    ),
}
"""For amounts and for classes, from the number of training rows."""


def table_baselines(data: Splits, *names: str) -> dict[str, dict[str, float]]:
    """The `baselines` of a result. Without names, they are `linear` and `boosting`."""
    names = names or ("linear", "boosting")
    return dict(zip(names, map_items(functools.partial(_scores, data), names, name="baselines"), strict=True))


def _scores(data: Splits, name: str) -> dict[str, float]:
    fitted = fit_baseline(data, name)
    return data.scores(fitted.predict_proba if data.preprocessor.classes else fitted.predict)


def fit_baseline(data: Splits, name: str) -> Any:
    """scikit-learn's estimator, fitted to the training rows."""
    if name not in _LEARNERS:
        raise TrainingError(f"There is no baseline {name!r}. {suggest(name, _LEARNERS)}")
    (x, y), (regressor, classifier) = (data.train.x, data.train.y), _LEARNERS[name]
    if data.preprocessor.classes:
        return classifier(len(x)).fit(x, y)
    return regressor(len(x)).fit(x, y.reshape(len(x), -1))
