"""A spectral solver in float64: integrating-factor RK4 with 2/3 dealiasing. It makes the truth, and is a baseline."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from raykiln.kinds.pde.derivatives import Derivatives, without_divergence
from raykiln.kinds.pde.problem import Problem

_TOLERANCE = 1e-4
"""Of one snapshot's error, as a share of the state."""
_CHECKED_EVERY = 8
_MOST_SUBSTEPS = 2000


class Spectral:
    """The equation's own linearisation is solved exactly, and RK4 takes the rest. So any equation will do."""

    def __init__(self, problem: Problem, start: Tensor) -> None:
        self.problem, grid = problem.in_form("convective"), problem.grid
        self._equation, self._grid = self.problem.equation(), grid
        complex_type = torch.promote_types(start.dtype, torch.complex64)
        mean = start.mean((0, *grid.axes)).numpy()
        linear = np.einsum("ii...->i...", self.problem.linearised(mean, grid.exact))
        self._kept = torch.tensor(kept := np.max(np.abs(grid.angles()), axis=0) < 2 / 3 * np.pi - 1e-9)
        # The shortest waves get no nonlinear term, so nothing would end their growth.
        linear = np.where(kept, linear, np.minimum(linear.real, 0) + 1j * linear.imag)
        # The pressure takes its part of the rest, so all of a flow's fields need one factor.
        self._linear = torch.tensor(linear.mean(0) if problem.incompressible else linear, dtype=complex_type)
        self._symbols = functools.cache(lambda axis, order: torch.tensor(grid.exact(axis, order), dtype=complex_type))
        self._points = [torch.tensor(each, dtype=start.dtype) for each in grid.coordinates()]
        self._directions = torch.tensor(grid.directions(), dtype=start.dtype)
        self.start = self._projected(torch.fft.rfftn(start, dim=grid.axes))

    def _projected(self, spectrum: Tensor) -> Tensor:
        return without_divergence(spectrum, self._directions) if self.problem.incompressible else spectrum

    def in_space(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfftn(spectrum, self._grid.points, self._grid.axes)

    def _rest(self, spectrum: Tensor) -> Tensor:
        d = Derivatives(torch, self._grid, self._symbols, self._points)
        rates = torch.fft.rfftn(self._equation(self.in_space(spectrum)[None], d), dim=self._grid.axes)
        return self._projected((rates - self._linear * spectrum) * self._kept)

    def advance(self, u: Tensor, time: float, substeps: int) -> Tensor:
        dt = time / substeps
        whole = (half := torch.exp(self._linear * dt / 2)) * half
        for _ in range(substeps):
            a = self._rest(u)
            b = self._rest(half * (u + dt / 2 * a))
            c = self._rest(half * u + dt / 2 * b)
            d = self._rest(whole * u + dt * half * c)
            u = whole * u + dt / 6 * (whole * a + 2 * half * (b + c) + d)
        return u

    def _needed(self, u: Tensor, count: int) -> float:
        """The substeps that this state asks for, by how one of `count` differs from two of half its length."""
        one, two = (self.advance(u, self.problem.step / count, each) for each in (1, 2))
        excess = count * float((one - two).norm() / u.norm().clamp(min=1e-30)) / _TOLERANCE
        return count * excess**0.25 if math.isfinite(excess) else math.inf

    def snapshots(self, steps: int, substeps: int | None = None) -> Iterator[Tensor]:
        """The start, and the state after each step. Without `substeps` it finds how many keep the error small."""
        u, count = self.start, substeps or 1
        yield self.in_space(u)
        while steps:
            stretch = [u]
            for _ in range(min(steps, _CHECKED_EVERY)):
                alive = stretch[-1].isfinite().all()
                stretch.append(self.advance(stretch[-1], self.problem.step, count) if alive else stretch[-1])
            # An instability grows from rounding, and shows only afterwards. So a stretch is judged by its end.
            needed = 0 if substeps or count > _MOST_SUBSTEPS else self._needed(stretch[-1], count)
            if needed > count:
                count = math.ceil(min(2 * count, 1.25 * needed))
                continue
            u, steps = stretch[-1], steps - len(stretch) + 1
            yield from map(self.in_space, stretch[1:])
