"""Drag and lift coefficients from the pressure and shear on a surface."""

from collections.abc import Mapping, Sequence

import numpy as np

from raykiln.kinds.mesh.settings import ForceSettings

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

    `pressure` is [rows], `shear` [rows, 2 or 3] is the stress along the wall, and `areas` is as in `surface.Areas`.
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
    direction = np.zeros(3)
    direction["xyz".index(axis[-1])] = -1 if axis.startswith("-") else 1
    return direction
