"""The classical solvers on the coarse grid: the plain one, one with a tuned viscosity, and a spectral one."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from raykiln import sdk
from raykiln.kinds.pde.equations import Form
from raykiln.kinds.pde.problem import Problem
from raykiln.kinds.pde.scores import Errors, errors_of, summed_up
from raykiln.kinds.pde.spectral import Spectral
from raykiln.kinds.pde.stepper import CoarseSolver

Stepper = Callable[[Tensor, int], Tensor]
"""From starts and a number of steps to the states after them, as [sample, time, field, space]."""

_VISCOSITIES = (0, -0.003, -0.01, -0.03, -0.1, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
"""In units of a cell's area over the time in which the fields change."""
_NEARBY = (1, 0.5, 0.7, 1.4, 2)


@torch.no_grad()
def rolled_out(stepper: Stepper, truths: Sequence[np.ndarray]) -> list[np.ndarray]:
    """From each trajectory's start to its end, without the start."""
    states = stepper(torch.tensor(np.stack([each[0] for each in truths])), max(map(len, truths)) - 1).cpu().numpy()
    return [own[: len(truth) - 1] for own, truth in zip(states, truths, strict=True)]


def errors_along(predicted: Sequence[np.ndarray], truths: Sequence[np.ndarray], problem: Problem) -> list[Errors]:
    return [errors_of(own, truth[1:], problem) for own, truth in zip(predicted, truths, strict=True)]


def scales_of(truths: Sequence[np.ndarray]) -> list[list[float]]:
    """Each field's mean, its spread, and its usual change in a step."""
    states, changes = np.concatenate(truths), np.concatenate([np.diff(each, axis=0) for each in truths])
    axes = 0, *range(2, states.ndim)
    sizes = states.std(axes, dtype=float), np.sqrt((changes**2).mean(axes, dtype=float))
    return [
        states.mean(axes, dtype=float).tolist(),
        *(np.where(each > 1e-6 * each.max(), each, each.max() or 1).tolist() for each in sizes),
    ]


def tuning(problem: Problem, truths: Sequence[np.ndarray]) -> dict[str, Any]:
    """The added viscosity, and the form of the advection term, whose roll-outs of these trajectories are best."""
    _, spread, change = scales_of(truths)
    unit = problem.grid.spacing(0) ** 2 * np.mean(np.divide(change, spread)) / problem.step

    def best(form: str, viscosities: Sequence[float]) -> tuple[float, float]:
        added = torch.tensor(viscosities).float().repeat_interleave(len(truths))
        solver = CoarseSolver(problem.in_form(form), added.reshape(-1, *[1] * (truths[0].ndim - 1)))
        errors = errors_along(rolled_out(solver, every := [*truths] * len(viscosities)), every, problem)
        scores = [
            summed_up(errors[first : first + len(truths)])["rel_l2"] for first in range(0, len(every), len(truths))
        ]
        return min(scores), viscosities[int(np.argmin(scores))]

    def tuned(form: str) -> tuple[float, float, str]:
        error, rough = best(form, [float(unit * each) for each in _VISCOSITIES])
        return *(best(form, [rough * each for each in _NEARBY]) if rough else (error, rough)), form

    _, viscosity, form = min(sdk.map(tuned, get_args(Form) if problem.has_forms else [""]))
    return {"added_viscosity": viscosity} | ({"form": form} if form else {})


def solvers(problem: Problem, tuned: dict[str, Any]) -> dict[str, Stepper]:
    def spectral(starts: Tensor, steps: int) -> Tensor:
        # One by one, or a roll-out that blew up would shorten the steps of all.
        found = (list(Spectral(problem, each[None].double()).snapshots(steps))[1:] for each in starts)
        return torch.stack([torch.cat(each) for each in found])

    with_viscosity = CoarseSolver(problem.in_form(tuned.get("form", "")), torch.tensor(tuned["added_viscosity"]))
    return {"coarse": CoarseSolver(problem), "tuned": with_viscosity, "spectral": spectral}
