"""How far whole roll-outs are from the truth. Arrays are [trajectory, time, field, space], without the start."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.kinds.pde.problem import Problem

BLOW_UP = 10.0
"""A roll-out has blown up once its error is this many times the truth's size. Each also adds this much to `rel_l2`."""
CORRELATED = 0.8


def vorticity(states: np.ndarray, problem: Problem) -> np.ndarray:
    grid = problem.grid
    u, v = np.moveaxis(np.fft.rfftn(states, None, grid.axes), -3, 0)
    return np.fft.irfftn(grid.exact(0, 1) * v - grid.exact(1, 1) * u, grid.points, grid.axes)[..., None, :, :]


def energy_spectrum(states: np.ndarray) -> np.ndarray:
    """A flow's mean kinetic energy in each ring of whole wavenumbers, from 0 to the shorter axis's highest."""
    points = states.shape[-2:]
    energy = (abs(np.fft.fft2(states, norm="forward")) ** 2).sum(-3).reshape(-1, *points).mean(0) / 2
    rings = np.hypot(*np.meshgrid(*(np.fft.fftfreq(each, 1 / each) for each in points), indexing="ij"))
    return np.bincount(rings.round().astype(int).ravel(), energy.ravel())[: min(points) // 2 + 1]


@dataclass(frozen=True)
class Errors:
    """Of one roll-out."""

    rel_l2: float
    blew_up: bool
    correlation_time: float
    by_time: list[float]
    correlations: list[float]


@np.errstate(all="ignore")
def errors_of(predicted: np.ndarray, truth: np.ndarray, problem: Problem) -> Errors:
    """Of one trajectory. Each field's error is relative to that field's size over the whole of it."""
    predicted, truth, space = predicted.astype(float), truth.astype(float), problem.grid.axes
    sizes = (truth**2).mean((0, *space))
    # A field that is 0 throughout, as in a flow along one axis, is measured by the largest.
    squares = ((predicted - truth) ** 2).mean(space) / np.where(sizes > 1e-12 * sizes.max(), sizes, sizes.max() or 1)
    by_time = np.sqrt(squares).mean(1)

    pair = [vorticity(each, problem) if problem.incompressible else each for each in (predicted, truth)]
    one, other = ((each - each.mean(space, keepdims=True)).reshape(len(each), -1) for each in pair)
    correlations = (one * other).sum(1) / np.sqrt((one**2).sum(1) * (other**2).sum(1))
    correlations = np.where(other.any(1), correlations, 1)
    lasting = np.cumprod(correlations >= CORRELATED).sum()
    blew_up, error = not (by_time < BLOW_UP).all(), float(np.sqrt(squares.mean(0)).mean())
    return Errors(error, blew_up, float(lasting * problem.step), by_time.tolist(), correlations.tolist())


def summed_up(errors: list[Errors]) -> dict[str, Any]:
    """A blow-up outweighs any error of the others, however many they are."""
    whole = [each.rel_l2 for each in errors if not each.blew_up]
    blow_ups = len(errors) - len(whole)
    return {
        "rel_l2": sum(whole) / max(1, len(whole)) + BLOW_UP * blow_ups,
        "blow_ups": blow_ups,
        "correlation_time": float(np.mean([each.correlation_time for each in errors])),
    }
