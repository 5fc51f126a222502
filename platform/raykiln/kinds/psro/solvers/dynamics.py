"""Replicator dynamics, on payoffs between 0 and 1."""

import numpy as np

from raykiln.kinds.psro.solvers.nash import Mixtures, stacked


class _Field:
    """Both mixtures as one vector, so that a step is a few calls."""

    def __init__(self, payoffs: np.ndarray, symmetric: bool) -> None:
        """A symmetric game has one mixture. With two, rounding would part them where differing pays."""
        sizes, self._payoffs = payoffs.shape[1 : 3 - symmetric], stacked(payoffs, symmetric)
        seats = np.repeat(range(len(sizes)), sizes)
        self.own = (seats[:, None] == seats).astype(np.float64)
        self.starts = np.cumsum([0, *sizes[:-1]])
        self.uniform = 1 / self.own.sum(axis=1)

    def advantages(self, weights: np.ndarray) -> np.ndarray:
        returns = self._payoffs @ weights
        return returns - self.own @ (weights * returns)

    def split(self, weights: np.ndarray) -> Mixtures:
        parts = [part / part.sum() for part in np.split(weights, self.starts[1:])]
        return parts[0], parts[-1]


def regularised(
    payoffs: np.ndarray, symmetric: bool, regret: float, steps: int = 50_000, dt: float = 0.05
) -> tuple[Mixtures, bool]:
    """RRD (Wang and Wellman, 2023): go from uniform until the summed regret is below `regret`.

    The dynamics can cycle for ever. Then the answer is the point of least regret on the way, marked as unfinished.
    """
    field = _Field(payoffs, symmetric)
    weights, least, best = field.uniform, np.inf, field.uniform
    for _ in range(steps):
        advantages = field.advantages(weights)
        if (now := np.maximum.reduceat(advantages, field.starts).sum() * (1 + symmetric)) < least:
            least, best = now, weights
            if now <= regret:
                break
        weights = weights * (1 + dt * advantages)
    return field.split(best), bool(least <= regret)


def projected(
    payoffs: np.ndarray, symmetric: bool, steps: int = 30_000, dt: float = 0.05, floor: float = 1e-6
) -> Mixtures:
    """PRD (Lanctot et al., 2017): the time average of dynamics that keep every weight at `floor` or more."""
    field = _Field(payoffs, symmetric)
    weights, total = field.uniform, np.zeros_like(field.uniform)
    for _ in range(steps):
        weights = weights * (1 + dt * field.advantages(weights))
        # The Euclidean projection: lift those below the floor, and take the excess evenly from the rest.
        while weights.min() < floor:
            free = weights > floor
            weights = np.maximum(weights, floor)
            weights = weights - free * (field.own @ weights - 1) / (field.own @ free)
        total += weights
    return field.split(total)
