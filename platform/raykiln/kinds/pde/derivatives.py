"""Derivatives on a periodic grid, for NumPy's arrays and torch's tensors alike. It imports no torch.

A stencil on such a grid is a product in Fourier space, so exact and learned derivatives differ only in that factor,
their symbol.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Symbols = Callable[[int, int], Any]
"""The symbol of an axis and an order, shaped like the result of `rfftn`."""

STENCILS = {1: (8 / 12, -1 / 12), 2: (16 / 12, -1 / 12), 3: (-1.0, 0.5), 4: (-4.0, 1.0)}
"""By order, the classical weights one and two points ahead. Those behind follow by symmetry."""


@dataclass(frozen=True)
class Grid:
    points: tuple[int, ...]
    length: tuple[float, ...]
    origin: tuple[float, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """Space is an array's last axes."""
        return tuple(range(-len(self.points), 0))

    def spacing(self, axis: int) -> float:
        return self.length[axis] / self.points[axis]

    def line(self, axis: int) -> np.ndarray:
        return self.origin[axis] + self.spacing(axis) * np.arange(self.points[axis])

    def coordinates(self) -> list[np.ndarray]:
        return list(np.meshgrid(*map(self.line, range(len(self.points))), indexing="ij"))

    def angles(self) -> list[np.ndarray]:
        """For each axis, how far each mode's phase turns from one point to the next."""
        *others, last = self.points
        return [
            2 * np.pi * each for each in np.meshgrid(*map(np.fft.fftfreq, others), np.fft.rfftfreq(last), indexing="ij")
        ]

    def exact(self, axis: int, order: int) -> np.ndarray:
        angle = self.angles()[axis]
        # The highest mode of an even grid is a cosine alone, whose odd derivatives vanish at every point.
        angle = np.where(np.isclose(abs(angle), np.pi), 0, angle) if order % 2 else angle
        return np.asarray((1j * angle / self.spacing(axis)) ** order)

    def stencil_terms(self, axis: int, order: int) -> np.ndarray:
        """The symbol of each free weight of a 5 or 5 by 5 stencil. The first two are those of `STENCILS`.

        The stencil is even across its axis, and its weights add up to 0.
        """
        others = self.angles()
        along = others.pop(axis)
        across = [np.ones_like(along), *(2 * np.cos(offset * each) for each in others for offset in (1, 2))]
        if order % 2:
            terms = [2j * np.sin(offset * along) * each for each in across for offset in (1, 2)]
        else:
            terms = [2 * np.cos(offset * along) * each for each in across for offset in (1, 2)] + across[1:]
            terms = [each - each.flat[0] + 0j for each in terms]
        return np.asarray(np.stack(terms) / self.spacing(axis) ** order)

    def classical(self, axis: int, order: int) -> np.ndarray:
        return np.tensordot(STENCILS[order], self.stencil_terms(axis, order)[:2], 1)

    def directions(self) -> np.ndarray:
        """The unit vector of each mode's wavenumber, or 0."""
        waves = np.stack([self.exact(axis, 1).imag for axis in range(len(self.points))])
        return np.asarray(waves / np.maximum(np.linalg.norm(waves, axis=0), 1e-300))

    def __str__(self) -> str:
        return " x ".join(map(str, self.points))

    @property
    def size(self) -> int:
        return math.prod(self.points)


class Derivatives:
    """What an equation gets as `d`: `d.x(u * u)`, `d.yy(v)`, `d.laplacian(u)`, and the coordinates `d.points`.

    Each field has a leading axis whose first entry is the field itself, and whose last is its corrected copy. An
    equation's arithmetic carries both along, and a derivative takes the latter.
    """

    def __init__(self, xp: Any, grid: Grid, symbols: Symbols, points: Any) -> None:
        self.xp, self.points, self._grid, self._symbols = xp, points, grid, symbols
        self._spectra: dict[int, tuple[Any, Any]] = {}

    def along(self, axis: int, order: int, values: Any) -> Any:
        if axis >= len(self._grid.points):
            raise ValueError("there is no y in one dimension. Set equation.dimensions to 2")
        return self._filtered(values, self._symbols(axis, order))

    def laplacian(self, values: Any) -> Any:
        return self._filtered(values, sum(self._symbols(axis, 2) for axis in range(len(self._grid.points))))

    def _filtered(self, values: Any, symbol: Any) -> Any:
        grid = self._grid
        if id(values) not in self._spectra:  # The values are kept too, so that no other takes their id.
            corrected = values[-1:] if values.ndim > len(grid.points) else values
            self._spectra[id(values)] = values, self.xp.fft.rfftn(corrected, None, grid.axes)
        return self.xp.fft.irfftn(self._spectra[id(values)][1] * symbol, grid.points, grid.axes)

    x = functools.partialmethod(along, 0, 1)
    xx = functools.partialmethod(along, 0, 2)
    xxx = functools.partialmethod(along, 0, 3)
    xxxx = functools.partialmethod(along, 0, 4)
    y = functools.partialmethod(along, 1, 1)
    yy = functools.partialmethod(along, 1, 2)
    yyy = functools.partialmethod(along, 1, 3)
    yyyy = functools.partialmethod(along, 1, 4)


def without_divergence(spectrum: Any, directions: Any) -> Any:
    """The pressure solve, on the spectrum of [sample, field, x, y]: what lies along a wavenumber is a gradient."""
    return spectrum - directions * (directions * spectrum).sum(1)[:, None]
