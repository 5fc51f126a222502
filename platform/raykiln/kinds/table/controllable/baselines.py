"""The usual ways to serve a preference: move a threshold, or fit a quantile."""

import functools
from collections.abc import Callable

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from raykiln import sdk
from raykiln.kinds.table.controllable.costs import Decide, decisions, floor_of, mean_cost, truths


def unseen_residuals(data: sdk.Splits) -> np.ndarray:
    """The linear model's, each as if its row had been left out. Its own are too small where the rows are few."""
    x, y, ridge = data.train.x, data.train.y, sdk.fit_baseline(data, "linear")
    centred = x - x.mean(0)
    spread = np.linalg.solve(centred.T @ centred + ridge.alpha_ * np.eye(x.shape[1]), centred.T)
    return (y - ridge.predict(x).ravel()) / (1 - 1 / len(x) - np.einsum("ij,ji->i", centred, spread))


def scores(data: sdk.Splits, decider: Callable[[np.ndarray], Decide]) -> dict[str, float]:
    sides, splits = len(data.preprocessor.classes) or 2, {"val_mean_cost": data.val, "test_mean_cost": data.test}
    return {
        name: mean_cost(truths(data.preprocessor, each.frame), decider(each.x), sides)
        for name, each in splits.items()
        if each
    }


def baseline(data: sdk.Splits, name: str) -> dict[str, float]:
    """`name` is linear or boosting."""
    classes, (x, y), floor = data.preprocessor.classes, (data.train.x, data.train.y), floor_of(data)

    @functools.cache
    def predictor(level: float | None) -> Callable[[np.ndarray], np.ndarray]:
        if level is None:
            return sdk.fit_baseline(data, name).predict_proba
        if name == "boosting":
            leaf = int(np.clip(len(y) // 20, 2, 20))
            return (
                HistGradientBoostingRegressor(loss="quantile", quantile=level, min_samples_leaf=leaf).fit(x, y).predict
            )
        ridge, offset = sdk.fit_baseline(data, name), np.quantile(unseen_residuals(data), level)
        return lambda rows: ridge.predict(rows) + offset

    def decide(rows: np.ndarray, preference: np.ndarray) -> np.ndarray:
        return decisions(data.preprocessor, predictor(None if classes else preference[0])(rows), preference, floor)

    return scores(data, lambda rows: functools.partial(decide, rows))
