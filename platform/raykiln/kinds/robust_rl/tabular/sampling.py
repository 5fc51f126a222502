"""The empirical model, and how far it can be from the true one."""

import math

import numpy as np

from raykiln.engines.tasks.parallel_map import ParallelMap, random_stream
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

CONFIDENCE = 0.95


def empirical_model(simulator: Mdp, samples: int, seed: int, parallel_map: ParallelMap) -> Mdp:
    """`samples` next states for each state and action. The blocks, and so the draws, follow from the model alone."""
    blocks = simulator.blocks
    counts = parallel_map(
        _count_draws, (samples, seed), [(index, block.probabilities) for index, block in enumerate(blocks)]
    )
    rows = np.concatenate([block.rows.repeat(block.successors.shape[1]) for block in blocks])
    successors = np.concatenate([block.successors.ravel() for block in blocks])
    return Mdp.from_entries(simulator.rewards, rows, successors, np.concatenate([each.ravel() for each in counts]))


def _count_draws(shared: tuple[int, int], block: tuple[int, np.ndarray]) -> np.ndarray:
    (samples, seed), (index, probabilities) = shared, block
    return random_stream(seed, index).multinomial(samples, probabilities)


def sampling_error(simulator: Mdp, uncertainty: UncertaintySet, samples: int) -> float:
    """How far any row's support function may be off, for values of span 1, at that confidence.

    Weissman et al. (2003) bound each row's total variation. KL's support function can jump when a rare
    successor is missed, so for it this is only a guide.
    """
    longest, radius = int(np.diff(simulator.starts).max()), uncertainty.radius
    distance = math.sqrt((longest * math.log(2) + math.log(simulator.rewards.size / (1 - CONFIDENCE))) / (2 * samples))
    if uncertainty.name in ("chi2", "kl"):
        return distance + math.sqrt(radius * distance)
    return distance * {"contamination": 1 - radius, "double-sampling": 1 + 2 * radius}.get(uncertainty.name, 1)
