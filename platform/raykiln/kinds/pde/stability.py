"""The longest step at which RK4 on the classical stencils is stable. It imports no torch."""

import math

import numpy as np

from raykiln.kinds.pde.problem import Problem

_ANGLES = np.linspace(np.pi / 2, np.pi, 91)


def _reach() -> np.ndarray:
    """For each of `_ANGLES`, how far the region in which RK4 damps extends: 2.83 for waves, and 2.79 for diffusion."""
    z = (radii := np.linspace(2, 3, 1001)) * np.exp(1j * _ANGLES)[:, None]
    return np.asarray(radii[(abs(1 + z + z**2 / 2 + z**3 / 6 + z**4 / 24) > 1).argmax(1) - 1])


def extremes(states: np.ndarray) -> np.ndarray:
    """The fields' values at the points where one is least or greatest, and where all are largest together."""
    values = np.moveaxis(states, 1, -1).reshape(-1, states.shape[1])
    return np.unique(values[[*values.argmin(0), *values.argmax(0), abs(values).sum(1).argmax()]], axis=0)


def longest_micro_step(problem: Problem, states: np.ndarray) -> float:
    """By von Neumann's analysis at the extremes of `states`, which are [sample, field, space]."""
    matrices = np.stack([problem.linearised(each, problem.grid.classical) for each in extremes(states)])
    rates = np.linalg.eigvals(np.moveaxis(matrices, (1, 2), (-2, -1))).ravel()
    rates = np.minimum(rates.real, 0) + 1j * abs(rates.imag)  # Growth that the equation itself has is no instability.
    fastest = float((abs(rates) / np.interp(np.angle(rates), _ANGLES, _reach())).max())
    return 1 / fastest if fastest else math.inf


def rounded_down(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.floor(value / unit) * unit:.2g}")
