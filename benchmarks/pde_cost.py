"""What a roll-out of Kolmogorov flow costs, beside classical solvers on finer grids. All run in float32 on one thread.

python benchmarks/pde_cost.py RUNS, after pde_scores.py has trained the models into that folder
"""

import math
import sys
import time
from collections import defaultdict

import numpy as np
import torch
from local_runs import SEEDS
from seeds import spread

import raykiln
from raykiln.kinds.pde.equations import PRESETS
from raykiln.kinds.pde.files import coarsened
from raykiln.kinds.pde.scores import errors_of, summed_up
from raykiln.kinds.pde.spectral import Spectral
from raykiln.kinds.pde.stability import longest_micro_step
from raykiln.kinds.pde.starts import eddies
from raykiln.kinds.pde.stepper import CoarseSolver

FLOW, TRAJECTORIES, GRIDS = PRESETS["kolmogorov"], 4, (40, 48, 64)
STEPS = FLOW.snapshots - 1


def spectral(problem, starts, steps, substeps=None):
    return torch.stack(list(Spectral(problem, starts).snapshots(steps, substeps)), 1)


def classical(problem, truth):
    """By name, each solver's start and roll-out. It takes the longest steps that are safely stable."""
    for points in GRIDS:
        own, states = problem.on((points,) * 2), coarsened(truth, (points,) * 2)
        substeps = math.ceil(problem.step / (0.9 * longest_micro_step(own, np.concatenate(states))))
        stencils = CoarseSolver(own.in_form("convective").but(micro_steps=substeps))
        yield f"stencils on {points}", states[:, 0], stencils
        # Its highest kept wavenumber is 2.09 over the spacing, where the stencil's is 1.37.
        count = math.ceil(substeps * 2.09 / 1.37)
        yield (
            f"spectral on {points}",
            states[:, 0],
            lambda u, steps, own=own, count=count: spectral(own, u, steps, count)[:, 1:],
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    models = [raykiln.load_model(f"kolmogorov-{seed}", storage=sys.argv[1]) for seed in SEEDS]
    problem, found = models[0].problem, defaultdict(list)
    fine = problem.on((FLOW.fine_grid,) * 2)
    starts = torch.tensor(
        np.stack([eddies(np.random.default_rng([99, each]), fine.grid, 2) for each in range(TRAJECTORIES)])
    )
    truth = spectral(fine, starts, FLOW.settling + STEPS)[:, FLOW.settling :].numpy()
    coarse = coarsened(truth, problem.grid.points)
    for model in models:
        for name, start, solver in [("MultiPDENet on 32", coarse[:, 0], model.roll_out), *classical(problem, truth)]:
            started = time.perf_counter()
            states = solver(torch.tensor(start), STEPS).numpy()
            seconds, states = (
                time.perf_counter() - started,
                coarsened(np.nan_to_num(states, nan=1e9), problem.grid.points),
            )
            scores = summed_up([errors_of(own, each[1:], problem) for own, each in zip(states, coarse, strict=True)])
            found[name].append(scores | {"seconds": seconds})
    for name, rounds in found.items():
        print(name, *(f"{key} {spread(each[key] for each in rounds)}" for key in rounds[0]), sep="; ")
