"""Find the training samples that are copies of a validation sample, whatever their names, formats or point order."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from raykiln.kinds.mesh.data.dataset import Sample

_ROUNDING = 2e-4
"""As a part of a column's spread. It covers float32, and text with six digits."""
_PROBES = 256


def copies_of(val: Sequence["Sample"], train: Sequence["Sample"]) -> dict[int, "Sample"]:
    """The validation sample that each copy repeats, by the copy's index in `train`."""
    order = np.argsort([each.pairing for each in train])
    pairings, sizes = np.array([(train[index].pairing, train[index].rows) for index in order]).T
    summaries = np.stack([_summary(train[index]) for index in order])
    found: dict[int, Sample] = {}
    for sample in val:
        window = slice(*np.searchsorted(pairings, [sample.pairing - 10 * _ROUNDING, sample.pairing + 10 * _ROUNDING]))
        tolerances = _tolerances(sample)
        margins = np.concatenate([tolerances, tolerances, 1e-6 * np.abs(sample.condition_values())])
        near = (sizes[window] == sample.rows) & (np.abs(summaries[window] - _summary(sample)) <= margins).all(axis=1)
        for index in order[window][near].tolist():
            if index not in found and _same_rows(train[index], sample, tolerances):
                found[index] = sample
    return found


def pairing(blocks: list[np.ndarray], means: np.ndarray, spreads: np.ndarray) -> float:
    """A number that tells which values share a row, whatever the rows' order. Means and spreads do not."""
    columns = (column for block in blocks for column in block.T)
    phases = np.zeros(len(blocks[0]))
    for index, (column, mean, spread) in enumerate(zip(columns, means, spreads, strict=True)):
        if spread > 1e-9 * spreads.max():
            phases += np.nan_to_num(column - mean) / (spread * np.sqrt(2 + index))
    return float(np.cos(phases + 1).mean())


def _spreads(sample: "Sample") -> np.ndarray:
    spreads: np.ndarray = np.sqrt(sample.moments[2] / np.maximum(1, sample.moments[0]))
    return spreads


def _summary(sample: "Sample") -> np.ndarray:
    return np.concatenate([sample.moments[1], _spreads(sample), sample.condition_values()])


def _tolerances(sample: "Sample") -> np.ndarray:
    spreads = _spreads(sample)
    spreads[:3] = spreads[:3].max()
    return np.where(spreads > 0, _ROUNDING * spreads, 1e-6 * np.abs(sample.moments[1]) + 1e-30)


def _same_rows(first: "Sample", second: "Sample", tolerances: np.ndarray) -> bool:
    from scipy.spatial import KDTree

    if first.digest == second.digest:
        return True
    one, other = (
        np.nan_to_num(each.read(range(each.rows))[:, : len(tolerances)] / tolerances) for each in (first, second)
    )
    if (np.abs(one - other) <= 1).all():
        return True
    tree = KDTree(other)
    # A few rows settle most cases, and the search is slow with many columns.
    parts = (one[:: 1 + len(one) // _PROBES], one)
    return all(np.isfinite(tree.query(part, p=np.inf, distance_upper_bound=1)[0]).all() for part in parts)
