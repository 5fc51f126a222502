"""The random states that generated trajectories start from. Each depends on its generator, and not on the grid."""

import itertools

import numpy as np

from raykiln.kinds.pde.derivatives import Grid

_HIGHEST_MODE = {1: 3, 2: 2}
_MEASURED_POINTS = 64
_SQUARES, _HALF_SIDE, _EDGE = 3, 0.08, 0.01


def _phases(grid: Grid) -> np.ndarray:
    """Each axis from 0 to 2π."""
    return 2 * np.pi * np.stack(np.meshgrid(*(np.arange(each) / each for each in grid.points), indexing="ij"))


def _sines(modes: np.ndarray, weights: np.ndarray, shifts: np.ndarray, grid: Grid, peak: float) -> np.ndarray:
    """`weights` and `shifts` are [field, mode]."""

    def on(where: Grid) -> np.ndarray:
        phases = np.tensordot(modes, _phases(where), 1)
        return np.tensordot(weights * np.cos(shifts), np.sin(phases), 1) + np.tensordot(
            weights * np.sin(shifts), np.cos(phases), 1
        )

    measured = Grid((_MEASURED_POINTS,) * len(grid.points), grid.length, grid.origin)
    return np.asarray(peak * on(grid) / abs(on(measured)).max())


def _modes(dimensions: int, highest: int) -> np.ndarray:
    every = itertools.product(range(-highest, highest + 1), repeat=dimensions)
    return np.array([each for each in every if each > (0,) * dimensions])


def waves(random: np.random.Generator, grid: Grid, fields: int) -> np.ndarray:
    """The lowest sines, with a peak of 1."""
    modes = _modes(len(grid.points), _HIGHEST_MODE[len(grid.points)])
    shape = fields, len(modes)
    return _sines(modes, random.normal(size=shape), random.uniform(0, 2 * np.pi, shape), grid, 1)


def eddies(random: np.random.Generator, grid: Grid, fields: int) -> np.ndarray:
    """A flow without divergence, with a peak of 3, which is about what Kolmogorov flow settles at."""
    modes = _modes(2, 4)
    waves = modes / grid.length
    weights = random.normal(size=len(modes)) * np.stack([waves[:, 1], -waves[:, 0]]) / (waves**2).sum(1)
    return _sines(modes, weights, np.tile(random.uniform(0, 2 * np.pi, len(modes)), (2, 1)), grid, 3)


def squares(random: np.random.Generator, grid: Grid, fields: int) -> np.ndarray:
    """Squares of (0.5, 0.25) in a field of (1, 0). Their edges are soft, so that a spectral solver does not ring."""
    offsets = (_phases(grid) / (2 * np.pi) - random.random((_SQUARES, 2, 1, 1)) + 0.5) % 1 - 0.5
    inside = 1 - (1 - ((1 + np.tanh((_HALF_SIDE - abs(offsets)) / _EDGE)) / 2).prod(1)).prod(0)
    return np.stack([1 - inside / 2, inside / 4])


STARTS = {"waves": waves, "eddies": eddies, "squares": squares}
