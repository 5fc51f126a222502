"""The coarse solver, and MultiPDENet (Wang et al., 2025), which is that solver with learned parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raykiln.kinds.pde.derivatives import STENCILS, Derivatives, Symbols, without_divergence
from raykiln.kinds.pde.networks import UNet, fourier_operator
from raykiln.kinds.pde.problem import Problem

_STENCIL_PACE, _CORRECTION_PACE = 0.3, 0.3
"""Adam moves every weight at one pace, and a solver is far more sensitive to these."""


class CoarseSolver(nn.Module):
    """RK4 on the classical stencils. States are [sample, field, space]."""

    def __init__(self, problem: Problem, added_viscosity: Tensor | None = None) -> None:
        super().__init__()
        self.problem, self.grid, self.equation, self.added = problem, problem.grid, problem.equation(), added_viscosity
        self._constants: dict[Any, Tensor] = {}

    def constant(self, like: Tensor, make: Callable[..., Any], *arguments: int) -> Tensor:
        """Made anew for each precision, which a buffer that was once float32 would not be."""
        if (key := (make.__name__, *arguments, like.device, like.dtype)) not in self._constants:
            array = np.asarray(make(*arguments))
            sort = torch.promote_types(like.dtype, torch.complex64) if array.dtype.kind == "c" else like.dtype
            self._constants[key] = torch.tensor(array, dtype=sort).to(like.device)
        return self._constants[key]

    def symbol(self, like: Tensor, axis: int, order: int) -> Tensor:
        return self.constant(like, self.grid.classical, axis, order)

    def copies(self, u: Tensor) -> Tensor:
        return u[None]

    def derivatives(self, like: Tensor, symbols: Symbols) -> Derivatives:
        return Derivatives(torch, self.grid, symbols, self.constant(like, self.grid.coordinates))

    def with_pressure(self, values: Tensor) -> Tensor:
        if not self.problem.incompressible:
            return values
        spectrum, directions = torch.fft.rfftn(values, dim=self.grid.axes), self.constant(values, self.grid.directions)
        return torch.fft.irfftn(without_divergence(spectrum, directions), self.grid.points, self.grid.axes)

    def rate(self, u: Tensor, symbols: Symbols) -> Tensor:
        rate = self.equation(self.copies(u), d := self.derivatives(u, symbols))
        return self.with_pressure(rate if self.added is None else rate + self.added * d.laplacian(u[None])[0])

    def mean_rate(self, u: Tensor, symbols: Symbols) -> Tensor:
        """Over one micro step."""
        dt = self.problem.step / self.problem.micro_steps
        a = self.rate(u, symbols)
        b = self.rate(u + dt / 2 * a, symbols)
        c = self.rate(u + dt / 2 * b, symbols)
        return (a + 2 * (b + c) + self.rate(u + dt * c, symbols)) / 6

    def step(self, u: Tensor) -> Tensor:
        symbols = functools.cache(functools.partial(self.symbol, u))
        for _ in range(self.problem.micro_steps):
            u = u + self.problem.step / self.problem.micro_steps * self.mean_rate(u, symbols)
        return u

    def advance(self, u: Tensor) -> Tensor:
        return self.with_pressure(self.step(u))

    def forward(self, u: Tensor, steps: int, recompute: bool = False) -> Tensor:
        """The next states, as [sample, time, field, space]."""
        states = []
        for _ in range(steps):
            states.append(u := checkpoint(self.advance, u, use_reentrant=False) if recompute else self.advance(u))
        return torch.stack(states, 1)


class MultiPDENet(CoarseSolver):
    """`scales` has each field's mean, its spread and its usual change in a step."""

    def __init__(
        self,
        problem: Problem,
        scales: Sequence[Sequence[float]],
        parts: Sequence[str],
        width: int,
        layers: int,
        modes: int,
    ) -> None:
        super().__init__(problem)
        count, points = len(problem.fields), problem.grid.points
        self._scales = np.reshape(scales, (3, count, *[1] * len(points)))
        operator = functools.partial(
            fourier_operator, outputs=count, width=width, layers=layers, modes=modes, points=points
        )
        free = {f"order_{order}": torch.zeros(len(self.grid.stencil_terms(0, order))) for order in STENCILS}
        self.stencils = nn.ParameterDict(free) if "stencils" in parts else None
        self.correction = operator(count) if "correction" in parts else None
        self.micro = operator(count * (2 + len(points))) if "micro" in parts else None
        self.macro = UNet(count, count, 2 * width, len(points)) if "macro" in parts else None

    def scales(self) -> np.ndarray:
        return self._scales

    def symbol(self, like: Tensor, axis: int, order: int) -> Tensor:
        classical = super().symbol(like, axis, order)
        if self.stencils is None:
            return classical
        terms, changes = self.constant(like, self.grid.stencil_terms, axis, order), self.stencils[f"order_{order}"]
        return classical + _STENCIL_PACE * (terms.movedim(0, -1) * changes).sum(-1)

    def balanced(self, change: Tensor) -> Tensor:
        """Over a long roll-out, even a slight drift of a conserved mean would outweigh all other errors."""
        return change - change.mean(self.grid.axes, keepdim=True) if self.problem.conserved else change

    def copies(self, u: Tensor) -> Tensor:
        if self.correction is None:
            return u[None]
        mean, spread, _ = self.constant(u, self.scales)
        return torch.stack([u, u + _CORRECTION_PACE * spread * self.correction((u - mean) / spread)])

    def mean_rate(self, u: Tensor, symbols: Symbols) -> Tensor:
        rate = super().mean_rate(u, symbols)
        if self.micro is None:
            return rate
        (mean, spread, change), d = self.constant(u, self.scales), self.derivatives(u, symbols)
        scaled, usual_rate = ((u - mean) / spread)[None], change / self.problem.step
        slopes = [d.along(axis, 1, scaled)[0] * self.grid.spacing(axis) for axis in range(len(self.grid.points))]
        # The rate brings the forcing and the pressure with it.
        return rate + usual_rate * self.balanced(self.micro(torch.cat([scaled[0], *slopes, rate / usual_rate], 1)))

    def step(self, u: Tensor) -> Tensor:
        if self.macro is None:
            return super().step(u)
        mean, spread, change = self.constant(u, self.scales)
        return super().step(u) + change * self.balanced(self.macro((u - mean) / spread))
