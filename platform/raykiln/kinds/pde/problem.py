"""An equation on a grid, with its time step: all that a solver needs. It imports no torch."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from raykiln import sdk
from raykiln.kinds.pde.derivatives import Derivatives, Grid, Symbols
from raykiln.kinds.pde.equations import PRESETS

_NUDGE = 1e-4


class Problem(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str | None = None
    function: sdk.ImportPath | None = None
    coefficients: dict[str, Any]
    fields: tuple[str, ...]
    incompressible: bool = False
    conserved: bool = False
    grid: Grid
    step: float
    micro_steps: int = 4

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def on(self, points: tuple[int, ...]) -> Self:
        return self.but(grid=Grid(points, self.grid.length, self.grid.origin))

    def in_form(self, form: str) -> Self:
        return self.but(coefficients=self.coefficients | {"form": form}) if self.has_forms else self

    @property
    def has_forms(self) -> bool:
        return self.function is None and "form" in self.coefficients

    def equation(self) -> Callable[[Any, Derivatives], Any]:
        """`rates(copies, d)`, from [copy, sample, field, space] to [sample, field, space]."""
        rate: Any = (
            sdk.import_named(self.function, "equation.function") if self.function else PRESETS[self.name or ""].rate
        )

        def rates(copies: Any, d: Derivatives) -> Any:
            found = rate(*(copies[:, :, index] for index in range(len(self.fields))), d, **self.coefficients)
            found, zero = found if isinstance(found, tuple | list) else [found], d.xp.zeros_like(copies[:1, :, 0])
            if len(found) != len(self.fields):
                raise ValueError(f"it gives {len(found)} rates for {len(self.fields)} fields")
            return d.xp.stack([(each + zero)[0] for each in found], 1)

        return rates

    def rates_of(self, states: np.ndarray, symbols: Symbols) -> np.ndarray:
        """Without the pressure. The user's own equation gets tensors with gradients here too, as in training."""
        xp: Any = np
        if self.function:
            import torch as xp
        own = functools.cache(lambda axis, order: xp.asarray(symbols(axis, order)))
        d = Derivatives(xp, self.grid, own, [xp.asarray(each) for each in self.grid.coordinates()])
        copies = xp.asarray(states[None].astype(float))
        return np.asarray(
            self.equation()(copies.requires_grad_(), d).detach() if self.function else self.equation()(copies, d)
        )

    def linearised(self, values: np.ndarray, symbols: Symbols) -> np.ndarray:
        """How each Fourier mode of a small disturbance changes, where the fields have these `values` everywhere.

        It is [rate's field, disturbed field, modes], from the equation's answer to a nudge at one point.
        """
        count, grid = len(self.fields), self.grid
        nudges, flat = np.zeros((count, count, grid.size)), values.reshape(count, *[1] * len(grid.points))
        nudges[:, :, 0] = np.eye(count) * (size := _NUDGE * (abs(values).max() or 1))
        up, down = (
            self.rates_of(flat + sign * nudges.reshape(count, count, *grid.points), symbols) for sign in (1, -1)
        )
        return np.fft.rfftn((up - down) / (2 * size), None, grid.axes).swapaxes(0, 1)

    def uniform_axes(self) -> list[bool]:
        """For each axis, whether the equation is the same everywhere along it, which a forcing may prevent."""
        state = 1 + np.random.default_rng(0).random((1, len(self.fields), *self.grid.points)) / 10

        def rates(state: np.ndarray) -> np.ndarray:
            return self.rates_of(state, lambda *_: np.zeros(1))

        here = rates(state)
        return [
            np.allclose(np.roll(here, 1, axis), rates(np.roll(state, 1, axis)), rtol=1e-9, atol=1e-12, equal_nan=True)
            for axis in self.grid.axes
        ]
