"""Meta-solvers. Each takes payoffs, [seat, row, column], and gives a probability to each cell."""

import numpy as np

from raykiln.kinds.psro.settings import SolverName, SolverOptions
from raykiln.kinds.psro.solvers import correlated, dynamics, nash

CORRELATED = ("max-welfare-cce", "alpha-rank")
"""Those whose answer need not be a product of two mixtures."""


def solve(
    name: SolverName, payoffs: np.ndarray, symmetric: bool, options: SolverOptions, progress: float = 1.0
) -> tuple[np.ndarray, bool]:
    """The joint distribution, and whether the solver finished rather than met its cap. `progress` goes from 0 to 1."""
    # Shifting a player's payoffs, or scaling both alike, changes no answer. It keeps every tolerance meaningful.
    scale = float(np.ptp(payoffs, axis=(1, 2)).max())
    if name == "uniform" or scale <= 1e-12 * np.abs(payoffs).max():
        return np.full(payoffs.shape[1:], 1 / payoffs[0].size), True
    unit, finished = (payoffs - payoffs.min(axis=(1, 2), keepdims=True)) / scale, True
    if name == "nash":
        joint = np.outer(*nash.equilibrium(unit, symmetric))
    elif name == "max-welfare-nash":
        mixtures, finished = nash.max_welfare(unit, symmetric)
        joint = np.outer(*mixtures)
    elif name == "prd":
        joint = np.outer(*dynamics.projected(unit, symmetric))
    elif name == "rrd":
        regret = 1e-3 * scale if options.regret == "auto" else np.interp(progress, (0, 1), np.resize(options.regret, 2))
        mixtures, finished = dynamics.regularised(unit, symmetric, float(regret) / scale)
        joint = np.outer(*mixtures)
    elif name == "max-welfare-cce":
        joint = correlated.max_welfare_cce(unit)
    else:
        joint = correlated.alpha_rank(unit, options.alpha)
    joint = np.maximum(joint + joint.T if symmetric else joint, 0)
    return joint / joint.sum(), finished
