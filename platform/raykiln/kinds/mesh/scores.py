"""How good predictions are: relative L2 per field, and the errors of drag and lift across designs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raykiln.kinds.mesh.data.schema import Schema
from raykiln.kinds.mesh.forces import SUMS, coefficients, load
from raykiln.kinds.mesh.names import safe_names
from raykiln.kinds.mesh.settings import ForceSettings

_NEGLIGIBLE = 1e-3
"""A force below this part of the surface's whole load is the mesh's error, as is drag in potential flow."""


@dataclass(frozen=True)
class Scorer:
    schema: Schema
    settings: ForceSettings

    @property
    def pressure(self) -> str | None:
        return self.settings.pressure_among([name for name, size in self.schema.targets.items() if size == 1])

    @property
    def width(self) -> int:
        """The length of `sums`."""
        return 2 * (len(self.schema.targets) + SUMS)

    def forces(
        self, values: np.ndarray, areas: np.ndarray | None, conditions: Mapping[str, Sequence[float]]
    ) -> np.ndarray:
        """`coefficients` of [rows, targets], or NaNs if there is no surface or no pressure."""
        if areas is None or self.pressure is None:
            return np.full(SUMS, np.nan)
        columns = self.schema.target_slices()
        shear = values[:, columns[self.settings.shear]] if self.settings.shear else None
        pressure = values[:, columns[self.pressure].start]
        return coefficients(pressure, shear, areas, self.settings, conditions, self.schema.dimensions)

    def sums(
        self,
        predicted: np.ndarray,
        truth: np.ndarray,
        areas: np.ndarray | None,
        conditions: Mapping[str, Sequence[float]],
    ) -> np.ndarray:
        """What one sample's scores follow from. The sums of its shards add up to them."""
        fields = self.schema.target_slices().values()
        squares = [np.nansum(np.square(values[:, each])) for values in (predicted - truth, truth) for each in fields]
        return np.concatenate([squares, *(self.forces(values, areas, conditions) for values in (predicted, truth))])

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        """From [samples, width]. What is undefined for these samples is left out."""
        count = len(self.schema.targets)
        errors, sizes = sums[:, :count].T, sums[:, count : 2 * count].T
        per_field = {}
        for name, error, size in zip(safe_names(list(self.schema.targets)), errors, sizes, strict=True):
            # Where the truth is all zero, a prediction of zero scores 0 and any other 1.
            per_field[f"rel_l2/{name}"] = float(
                np.sqrt(error / np.where(size > 0, size, np.where(error > 0, error, 1))).mean()
            )
        metrics = {"rel_l2": float(np.mean(list(per_field.values()))), **per_field}

        predicted, truth = np.hsplit(sums[~np.isnan(sums[:, -1]), 2 * count :], 2)
        for column, name in enumerate(("drag", "lift") if len(truth) else ()):
            scores = agreement(predicted[:, column], truth[:, column], _NEGLIGIBLE * load(truth).mean())
            metrics |= {f"{name}_{key}": value for key, value in scores.items()}
        return metrics


def agreement(predicted: np.ndarray, truth: np.ndarray, negligible: float = 0.0) -> dict[str, float]:
    """The mean absolute and relative errors of one coefficient across designs, R² and the rank correlation."""
    scores = {"mae": float(np.abs(predicted - truth).mean())}
    if (sizable := np.abs(truth) > negligible).any():
        scores["error"] = float(np.abs(predicted[sizable] / truth[sizable] - 1).mean())
    if truth.std() > negligible / 10 and sizable.any():
        scores["r2"] = float(1 - np.square(predicted - truth).mean() / truth.var())
        if predicted.std() > 0:
            scores["spearman"] = float(np.corrcoef(_ranks(predicted), _ranks(truth))[0, 1])
    return scores


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties get their mean rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
