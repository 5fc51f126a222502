"""Regressions and classifiers from scikit-learn. A fitted one is a few plain arrays, which any later release reads."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoLarsIC, LogisticRegression, RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor

from raykiln import sdk

Arrays = Mapping[str, np.ndarray]

_FEW_ROWS, _DIRECTIONS = 20, 16
_KNOTS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_MOST_PAIRED, _ROWS_TO_PICK_BY, _MOST_PICKED = 30, 5000, 100
_NODE_PARTS = ("feature_idx", "num_threshold", "left", "right", "is_leaf", "value")


@dataclass(frozen=True)
class Learned:
    name: str
    is_classifier: bool
    arrays: Arrays

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The expected target of each row: for a classifier, a probability."""
        arrays = self.arrays
        x, rest = _features(x, arrays), x @ arrays["rest"] if "rest" in arrays else 0
        if "roots" in arrays:
            x = _through_trees(x, arrays)
        for layer in range(sum(name.startswith("weight") for name in arrays)):
            x = (np.maximum(x, 0) if layer else x) @ arrays[f"weight{layer}"] + arrays[f"bias{layer}"]
        found = x.ravel() * arrays["scale"] + arrays["shift"] + rest
        return expit(found) if self.is_classifier else found


def _features(x: np.ndarray, arrays: Arrays) -> np.ndarray:
    """The columns, with whichever of these the arrays describe: a shorter embedding, bends, and products."""
    if (directions := arrays.get("directions")) is not None:
        x = np.hstack([x[:, : -len(directions)], x[:, -len(directions) :] @ directions])
    bends = [np.abs(x[:, arrays["bent"]] - arrays["knots"]) / 2] if "knots" in arrays else []
    products = [x[:, arrays["pairs"][0]] * x[:, arrays["pairs"][1]]] if "pairs" in arrays else []
    return np.hstack([x, *bends, *products]) if bends or products else x


def learn(name: str, x: np.ndarray, y: np.ndarray, groups: np.ndarray, embedded: int = 0) -> Learned:
    """`y` is amounts or booleans. The last `embedded` columns of `x` are embeddings, and the others standardised."""
    is_classifier, plain = y.dtype == bool, x[:, : x.shape[1] - embedded]
    shift, scale = (0.0, 1.0) if is_classifier else (y.mean(), y.std() or 1.0)
    y, arrays = y if is_classifier else (y - shift) / scale, {"scale": np.array([scale]), "shift": np.array([shift])}
    parts = [groups[y], groups[~y]] if is_classifier else [groups]
    few = min(np.count_nonzero(np.bincount(each)) for each in parts) < _FEW_ROWS
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if name == "boosting" and embedded and not few:
            arrays["directions"] = _directions(x, y, embedded)
        elif name in ("splines", "lasso") and not few:
            # Terms that were picked on a classifier's tuning rows would make it too sure of itself.
            rows = ~_tuning_rows(y, groups) if is_classifier else slice(None)
            arrays |= _bends(plain) if name == "splines" else _picked_terms(plain[rows], y[rows])
        x = _features(x, arrays)
        if name == "boosting" and not few:
            arrays |= _boosting(x, y, groups)
        elif name == "mlp" and not few:
            arrays |= _mlp(x, y, embedded)
        elif is_classifier:
            arrays |= _logistic(x, y, groups, tuned=(name != "linear" or embedded > 0) and not few)
        else:
            arrays |= _line(ridge().fit(x, y))
    return Learned(name, is_classifier, arrays)


def undersmoothed(fits: Sequence[Learned], parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Learned]:
    """Add one lightly penalised line through the residuals of regressions, each on its own rows (x, y).

    The penalty that predicts best shrinks a weak signal in an embedding nearly to nothing, and what it loses stays in
    an effect as bias. This line has up to one degree of freedom for four rows. Its noise widens the interval instead.
    """
    residuals = [y - fit(x) for fit, (x, y) in zip(fits, parts, strict=True)]
    centred = np.vstack([x - x.mean(0) for x, _ in parts])
    sizes, axes = np.linalg.eigh(centred.T @ centred)
    penalties = np.logspace(-1, 5, 61)
    freedom = (sizes[:, None] / (sizes[:, None] + penalties)).sum(0)
    penalty = penalties[np.argmax(freedom <= len(centred) / 4)]
    rest = axes @ (axes.T @ (centred.T @ np.concatenate(residuals)) / (sizes + penalty))
    shifts = [
        fit.arrays["shift"] + left.mean() - x.mean(0) @ rest
        for fit, left, (x, _) in zip(fits, residuals, parts, strict=True)
    ]
    return [
        replace(fit, arrays={**fit.arrays, "rest": rest, "shift": shift})
        for fit, shift in zip(fits, shifts, strict=True)
    ]


def ridge() -> Any:
    """Its penalty is chosen by the leave-one-out error. On an embedding, the default mode takes six times as long."""
    return RidgeCV(np.logspace(-4, 5, 19), gcv_mode="svd")


def _line(model: Any) -> dict[str, np.ndarray]:
    return {"weight0": np.reshape(model.coef_, (-1, 1)), "bias0": np.reshape(model.intercept_, 1)}


def _tuning_rows(y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return sdk.hold_out(len(y), 0.25, strata=y, groups=groups)


def _logistic(x: np.ndarray, y: np.ndarray, groups: np.ndarray, *, tuned: bool) -> dict[str, np.ndarray]:
    """Tuned, it relaxes the penalty for as long as the loss on held-out rows falls."""
    strength, least = 1.0, np.inf
    if tuned:
        held_out = _tuning_rows(y, groups)
        model = LogisticRegression(max_iter=300, warm_start=True)
        for each in np.logspace(-2.5, 2, 10):
            logits = model.set_params(C=each).fit(x[~held_out], y[~held_out]).decision_function(x[held_out])
            if (loss := np.logaddexp(0, np.where(y[held_out], -logits, logits)).mean()) >= least:
                break
            strength, least = each, loss
    return _line(LogisticRegression(C=strength, max_iter=1000).fit(x, y))


def _bends(x: np.ndarray) -> dict[str, np.ndarray]:
    """Of linear splines, which go on straight beyond the data. A flag gets none."""
    bent = np.flatnonzero(((x > x.min(0)) & (x < x.max(0))).any(0))
    return {"knots": np.quantile(x[:, bent], _KNOTS, axis=0).ravel(), "bent": np.tile(bent, len(_KNOTS))}


def _picked_terms(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """Those of the bends, and of the products of two columns, that a lasso keeps."""
    paired = np.sort(np.argsort(-x.std(0).round(1), kind="stable")[:_MOST_PAIRED])
    terms = _bends(x) | {"pairs": paired[np.array(np.triu_indices(len(paired)))]}
    rows = np.random.permutation(len(x))[:_ROWS_TO_PICK_BY]
    features, target = _features(x[rows], terms), y[rows] / (y[rows].std() or 1)
    features, variance = features / np.maximum(features.std(0), 1e-6), 1.0
    for _ in range(2):  # The criterion needs the noise's size, which the first fit gives.
        lasso = LassoLarsIC("aic", max_iter=_MOST_PICKED, noise_variance=2 * variance).fit(features, target)
        variance = max(np.var(target - lasso.predict(features)), 1e-6)
    bends, pairs = np.split(lasso.coef_[x.shape[1] :] != 0, [len(terms["bent"])])
    return {"knots": terms["knots"][bends], "bent": terms["bent"][bends], "pairs": terms["pairs"][:, pairs]}


def _directions(x: np.ndarray, y: np.ndarray, embedded: int) -> np.ndarray:
    """Trees split on single columns, and an embedding's meaning is in none alone.

    So they get its principal components, and the direction among some more of those that predicts `y` best.
    """
    components = np.linalg.eigh(x[:, -embedded:].T @ x[:, -embedded:])[1][:, ::-1][:, : max(_DIRECTIONS, len(x) // 20)]
    line = ridge().fit(_features(x, {"directions": components}), y.astype(float))
    return np.column_stack([components[:, :_DIRECTIONS], components @ line.coef_[-components.shape[1] :]])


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
    feature, threshold, left, right, is_leaf, value = (arrays[name].tolist() for name in _NODE_PARTS)
    total, columns, everyone = np.full(len(x), arrays["start"][0]), x.T.copy(), np.arange(len(x))
    for root in arrays["roots"].tolist():
        waiting = [(root, everyone)]
        while waiting:
            node, rows = waiting.pop()
            if is_leaf[node]:
                total[rows] += value[node]
            elif len(rows):
                goes_left = columns[feature[node]].take(rows) <= threshold[node]
                waiting.append((root + left[node], rows.compress(goes_left)))
                waiting.append((root + right[node], rows.compress(~goes_left)))
    return total


def _mlp(x: np.ndarray, y: np.ndarray, embedded: int) -> dict[str, np.ndarray]:
    """An embedding's columns are far smaller than the others, and are stretched to be learned as quickly."""
    stretch = np.r_[np.ones(x.shape[1] - embedded), np.full(embedded, 4.0)]
    options = {"hidden_layer_sizes": (100, 50), "alpha": 0.1, "learning_rate_init": 2e-3, "n_iter_no_change": 5}
    kind, batch = MLPClassifier if y.dtype == bool else MLPRegressor, max(min(128, len(y) // 4), len(y) // 64)
    model = kind(early_stopping=True, batch_size=batch, **options).fit((x * stretch).astype(np.float32), y)
    parts = {"weight": [model.coefs_[0] * stretch[:, None], *model.coefs_[1:]], "bias": model.intercepts_}
    return {f"{name}{layer}": each for name, arrays in parts.items() for layer, each in enumerate(arrays)}
