"""Keep a mistyped target, such as 99999 among values near 50, from bending a whole model."""

from dataclasses import replace
from typing import Any

import numpy as np

from raykiln import sdk

_GAP, _MOST_SHARE, _FEWEST_ROWS = 8, 0.005, 30


def far_out(y: np.ndarray) -> np.ndarray:
    """Which rows have an amount that a gap of 8 times the others' whole range parts from them. They are very few.

    A heavy tail is no such thing: its values thin out, and leave no gap of that size.
    """
    found = np.zeros(len(y), bool)
    if y.dtype.kind != "f" or len(y) < _FEWEST_ROWS:
        return found
    for column in y.reshape(len(y), -1).T:
        distances = np.abs(column - np.median(column))
        # A code for an empty cell counts once, however often it comes.
        largest = np.unique(distances[distances >= np.quantile(distances, 0.9)])[-3 - int(_MOST_SHARE * len(y)) :]
        if len(gaps := np.flatnonzero((np.diff(largest) > 2 * _GAP * largest[:-1]) & (largest[:-1] > 0))):
            found |= distances > largest[gaps[0]]
    return found


def without_outliers(prepared: sdk.Prepared) -> sdk.Prepared:
    """They leave the training rows. Held-out ones are still scored."""
    data, warnings = prepared.data, list(prepared.plan.warnings)

    def strays(split: Any) -> np.ndarray:
        """By the amounts as they were written: a huge one would round all the standardised others to one value."""
        return far_out(split.y if data.preprocessor.classes else sdk.numbers(split.frame, data.preprocessor.targets))

    for name, outcome in (("train", "are not trained on"), ("val", "are scored, but choose nothing")):
        if (far := strays(split := getattr(data, name))).any():
            first = "{}:{}".format(*split.frame.index[far.argmax()])
            problem = f"The target is far beyond all others in {far.sum()} of the rows, which {outcome}."
            warnings.append(f"{problem} The first is {first}. If it is a code, list it in data.missing.")
    if (far := strays(data.train)).any():
        rows, old = data.train.frame[~far], data.preprocessor
        targets = sdk.Preprocessor.fit(rows, [], old.targets, (), old.missing, allow_none=True).target_columns
        new = old.model_copy(update={"target_columns": targets})
        splits = {
            name: replace(each, preprocessor=new)
            for name in ("val", "test", "reserved")
            if (each := getattr(data, name))
        }
        data = replace(data, preprocessor=new, train=replace(data.train, frame=rows, preprocessor=new), **splits)
    return replace(prepared, plan=replace(prepared.plan, warnings=tuple(warnings)), data=data)


def preflight(job: Any, workers: int, cache: sdk.Store) -> sdk.Prepared:
    return without_outliers(sdk.prepare_tables(job, workers, cache))
