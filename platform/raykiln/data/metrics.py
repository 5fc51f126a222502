"""The usual scores of predictions."""

from typing import Any

import numpy as np
import pandas as pd

_LEAST_PROBABILITY = np.finfo(float).eps


def regression_scores(truth: Any, predicted: Any) -> dict[str, float]:
    """`rmse`, over all the rows and targets."""
    truth = np.asarray(truth, float)
    return {"rmse": float(np.sqrt(np.mean((np.asarray(predicted, float).reshape(truth.shape) - truth) ** 2)))}


def classification_scores(truth: Any, probabilities: Any) -> dict[str, float]:
    """`accuracy`, `auc` and `log_loss`, from class indices and a probability for each row and class.

    With more than two classes, `auc` is the mean over the classes in `truth` of each against the rest. It is left out
    if `truth` has only one class.
    """
    truth, probabilities = np.asarray(truth), np.asarray(probabilities, float)
    scores = {"accuracy": float(np.mean(probabilities.argmax(axis=1) == truth))}
    if len(present := np.unique(truth)) > 1:
        ranked = present[1:] if probabilities.shape[1] == 2 else present
        scores["auc"] = float(np.mean([_auc(truth == each, probabilities[:, each]) for each in ranked]))
    given = probabilities[np.arange(len(truth)), truth]
    return scores | {"log_loss": float(-np.mean(np.log(np.maximum(given, _LEAST_PROBABILITY))))}


def _auc(is_positive: Any, scores: Any) -> float:
    """The Mann-Whitney statistic, in which a tie counts half."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    ranks = pd.Series(scores).rank().to_numpy()
    return (ranks[is_positive].sum() - positives * (positives + 1) / 2) / (positives * negatives)
