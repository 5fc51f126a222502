"""Regressions and classifiers from scikit-learn. A fitted one is a few plain arrays, which any later release reads."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor

from raykiln import sdk

Arrays = Mapping[str, np.ndarray]

_PENALTIES, _FEW_ROWS, _DIRECTIONS = np.logspace(-4, 5, 28), 20, 16
_KNOTS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_NODE_PARTS = ("feature_idx", "num_threshold", "left", "right", "is_leaf", "value")


@dataclass(frozen=True)
class Learned:
    name: str
    is_classifier: bool
    arrays: Arrays

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The expected target of each row: for a classifier, a probability."""
        arrays = self.arrays
        if "directions" in arrays:
            x = _projected(x, arrays["directions"])
        if "knots" in arrays:
            x = _with_bends(x, arrays["knots"], arrays["bent"])
        if "roots" in arrays:
            found = _through_trees(x, arrays)
        else:
            for layer in range(sum(name.startswith("weight") for name in arrays)):
                x = (np.maximum(x, 0) if layer else x) @ arrays[f"weight{layer}"] + arrays[f"bias{layer}"]
            found = x.ravel()
        found = found * arrays["scale"] + arrays["shift"]
        return expit(found) if self.is_classifier else found


def learn(name: str, x: np.ndarray, y: np.ndarray, groups: np.ndarray, embedded: int = 0) -> Learned:
    """`y` is amounts or booleans. The last `embedded` columns of `x` are embeddings, and the others standardised."""
    is_classifier = y.dtype == bool
    shift, scale = (0.0, 1.0) if is_classifier else (y.mean(), y.std() or 1.0)
    y, arrays = y if is_classifier else (y - shift) / scale, {"scale": np.array([scale]), "shift": np.array([shift])}
    fewest = min(len(np.unique(groups[y == each])) for each in (0, 1)) if is_classifier else len(np.unique(groups))
    if embedded and name == "boosting":  # Trees split on single columns, and an embedding's meaning is in none alone.
        arrays["directions"] = _directions(x, y, embedded)
        x = _projected(x, arrays["directions"])
    if name == "splines":
        plain = x[:, : x.shape[1] - embedded]
        bent = np.flatnonzero([len(np.unique(each)) > 2 for each in plain.T])
        arrays |= {"knots": np.quantile(plain[:, bent], _KNOTS, axis=0), "bent": bent}
        x = _with_bends(x, arrays["knots"], bent)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if name == "boosting" and fewest >= _FEW_ROWS:
            found = _boosting(x, y, groups)
        elif name == "mlp" and fewest >= _FEW_ROWS:
            found = _mlp(x * (stretch := np.r_[np.ones(x.shape[1] - embedded), np.full(embedded, 4.0)]), y)
            found["weight0"] = found["weight0"] * stretch[:, None]
        elif is_classifier:
            found = _logistic(x, y, groups, tuned=(name != "linear" or embedded > 0) and fewest >= _FEW_ROWS)
        else:
            ridge = RidgeCV(_PENALTIES).fit(x, y) if len(y) > 2 else None
            found = _line(ridge.coef_, ridge.intercept_) if ridge else _line(np.zeros(x.shape[1]), 0)
    return Learned(name, is_classifier, arrays | found)


def _line(weight: Any, bias: Any) -> dict[str, np.ndarray]:
    return {"weight0": np.reshape(weight, (-1, 1)), "bias0": np.reshape(bias, 1).astype(float)}


def _logistic(x: np.ndarray, y: np.ndarray, groups: np.ndarray, *, tuned: bool) -> dict[str, np.ndarray]:
    """Tuned, it relaxes the penalty for as long as the loss on held-out rows falls."""
    strength, least = 1.0, np.inf
    if tuned:
        held_out = sdk.hold_out(len(y), 0.25, strata=y, groups=groups)
        model = LogisticRegression(max_iter=300, warm_start=True)
        for each in np.logspace(-2.5, 2, 10):
            logits = model.set_params(C=each).fit(x[~held_out], y[~held_out]).decision_function(x[held_out])
            if (loss := np.logaddexp(0, np.where(y[held_out], -logits, logits)).mean()) >= least:
                break
            strength, least = each, loss
    model = LogisticRegression(C=strength, max_iter=1000).fit(x, y)
    return _line(model.coef_, model.intercept_)


def _with_bends(x: np.ndarray, knots: np.ndarray, bent: np.ndarray) -> np.ndarray:
    """Linear splines, which go on straight beyond the data."""
    return np.hstack([x, *(np.abs(x[:, bent] - each) / 2 for each in knots)])


def _projected(x: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return np.hstack([x[:, : -len(directions)], x[:, -len(directions) :] @ directions])


def _directions(x: np.ndarray, y: np.ndarray, embedded: int) -> np.ndarray:
    """Of the embeddings: their principal components, and the one among a few more of those that predicts `y` best."""
    components = np.linalg.eigh(x[:, -embedded:].T @ x[:, -embedded:])[1][:, ::-1]
    components = components[:, : max(_DIRECTIONS, len(x) // 20)]
    ridge = RidgeCV(_PENALTIES).fit(_projected(x, components), y.astype(float))
    return np.column_stack([components[:, :_DIRECTIONS], components @ ridge.coef_[-components.shape[1] :]])


def boosted_trees(rows: int, is_classifier: bool) -> Any:
    """Larger for more rows."""
    kind = HistGradientBoostingClassifier if is_classifier else HistGradientBoostingRegressor
    leaves, leaf = int(np.clip(rows**0.5 / 8, 4, 31)), int(np.clip(rows // 20, 2, 20))
    return kind(max_iter=1000, max_leaf_nodes=leaves, min_samples_leaf=leaf, l2_regularization=1.0, early_stopping=True)


def _boosting(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> dict[str, np.ndarray]:
    out = sdk.hold_out(len(y), 0.15, strata=y if y.dtype == bool else None, groups=groups)
    model = boosted_trees(len(y), y.dtype == bool).fit(x[~out], y[~out], X_val=x[out], y_val=y[out])
    return trees_of(model, int(np.argmax(model.validation_score_)))


def trees_of(model: Any, count: int) -> dict[str, np.ndarray]:
    """The first `count` trees. scikit-learn has no public view of them; a test holds this to its own predictions."""
    trees = [each.nodes for [each] in model._predictors[: max(count, 1)]]
    nodes, roots = np.concatenate(trees), np.cumsum([0, *map(len, trees[:-1])])
    arrays = {name: nodes[name].astype(float if name in ("num_threshold", "value") else int) for name in _NODE_PARTS}
    return arrays | {"roots": roots, "start": model._baseline_prediction.ravel()}


def _through_trees(x: np.ndarray, arrays: Arrays) -> np.ndarray:
    feature, threshold, left, right, is_leaf, value = (arrays[name] for name in _NODE_PARTS)
    total = np.full(len(x), arrays["start"][0])
    for root in arrays["roots"]:
        waiting = [(root, np.arange(len(x)))]
        while waiting:
            node, rows = waiting.pop()
            if is_leaf[node]:
                total[rows] += value[node]
            elif len(rows):
                goes_left = x[rows, feature[node]] <= threshold[node]
                waiting += [(root + left[node], rows[goes_left]), (root + right[node], rows[~goes_left])]
    return total


def _mlp(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    kind = MLPClassifier if y.dtype == bool else MLPRegressor
    model = kind(
        hidden_layer_sizes=(100, 50), alpha=0.1, learning_rate_init=2e-3, early_stopping=True, n_iter_no_change=5
    )
    model.set_params(batch_size=min(128, len(y) // 4)).fit(x.astype(np.float32), y)
    parts = {"weight": model.coefs_, "bias": model.intercepts_}
    return {f"{name}{layer}": each for name, arrays in parts.items() for layer, each in enumerate(arrays)}
