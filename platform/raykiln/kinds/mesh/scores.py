"""How good predictions are: relative L2 per field, and drag and lift with their errors across designs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raykiln.kinds.mesh.data.schema import Schema
from raykiln.kinds.mesh.settings import ForceSettings, safe_names

_NEGLIGIBLE = 1e-3
"""A force below this part of the surface's whole load is the mesh's error, as is drag in potential flow."""
SUMS = 5
"""The length of `coefficients`."""


def coefficients(
    pressure: np.ndarray,
    shear: np.ndarray | None,
    areas: np.ndarray,
    settings: ForceSettings,
    conditions: Mapping[str, Sequence[float]],
    dimensions: int = 3,
) -> np.ndarray:
    """Drag, lift, and the three sums that `load` needs. All add up over shards.

    `pressure` is [rows], `shear` [rows, 2 or 3] is the stress along the wall, and `areas` is as from `surface_areas`.
    """

    def number(value: float | str) -> float:
        return conditions[value][0] if isinstance(value, str) else value

    wall = areas[:, 3] > 0
    gauge, areas = pressure[wall].astype(np.float64) - settings.reference_pressure, areas[wall]
    force = -gauge @ areas[:, :3]
    if shear is not None:
        force[: shear.shape[1]] += (1 if settings.shear_acts_on == "wall" else -1) * areas[:, 3] @ shear[wall]

    usual_lift = "y" if (dimensions == 2) != (settings.drag_axis[-1] == "z") else "z"
    along, across = (_direction(axis) for axis in (settings.drag_axis, settings.lift_axis.replace("auto", usual_lift)))
    angle = np.radians(number(settings.angle_of_attack))
    drag = force @ (np.cos(angle) * along + np.sin(angle) * across)
    lift = force @ (np.cos(angle) * across - np.sin(angle) * along)
    dynamic_pressure = 1.0 if settings.speed is None else settings.density * number(settings.speed) ** 2 / 2
    sums = [(gauge / dynamic_pressure) ** power @ areas[:, 3] for power in range(3)]
    return np.array([drag / dynamic_pressure, lift / dynamic_pressure, *sums]) / settings.reference_area


def load(rows: np.ndarray) -> np.ndarray:
    """For rows of `coefficients`: the area times the pressure's spread. It bounds a closed body's pressure force."""
    area, first, second = rows[:, 2:].T
    return np.sqrt(np.maximum(0, area * second - first**2))


def _direction(axis: str) -> np.ndarray:
    direction: np.ndarray = np.eye(3)["xyz".index(axis[-1])]
    return -direction if axis.startswith("-") else direction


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
    """Ties get their mean rank. Importing `scipy.stats` for it would cost each worker 60 MiB."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
