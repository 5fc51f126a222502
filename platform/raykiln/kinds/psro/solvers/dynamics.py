"""Replicator dynamics, on payoffs between 0 and 1."""

import numpy as np

from raykiln.kinds.psro.solvers.nash import Mixtures


class _Field:
    """Both mixtures as one vector, so that a step is a few calls."""

    def __init__(self, payoffs: np.ndarray) -> None:
        rows, columns = payoffs.shape[1:]
        self._payoffs = np.block([[np.zeros((rows, rows)), payoffs[0]], [payoffs[1].T, np.zeros((columns, columns))]])
        self._seats = np.repeat([0, 1], [rows, columns])
        self.own = (self._seats[:, None] == self._seats).astype(np.float64)
        self.starts = np.array([0, rows])
        self.uniform = 1 / self.own.sum(axis=1)

    def advantages(self, weights: np.ndarray) -> np.ndarray:
        returns = self._payoffs @ weights
        return returns - self.own @ (weights * returns)

    def split(self, weights: np.ndarray) -> Mixtures:
        first, second = np.split(weights, self.starts[1:])
        return first / first.sum(), second / second.sum()


def regularised(payoffs: np.ndarray, regret: float, steps: int = 50_000, dt: float = 0.05) -> tuple[Mixtures, bool]:
    """RRD (Wang and Wellman, 2023): go from uniform until the summed regret is below `regret`.

    The dynamics can cycle for ever. Then the answer is the point of least regret on the way, marked as unfinished.
    """
    field = _Field(payoffs)
    weights, least, best = field.uniform, np.inf, field.uniform
    for _ in range(steps):
        advantages = field.advantages(weights)
        if (now := np.maximum.reduceat(advantages, field.starts).sum()) < least:
            least, best = now, weights
            if now <= regret:
                break
        weights = weights * (1 + dt * advantages)
    return field.split(best), bool(least <= regret)


def projected(payoffs: np.ndarray, steps: int = 30_000, dt: float = 0.05, floor: float = 1e-6) -> Mixtures:
    """PRD (Lanctot et al., 2017): the time average of dynamics that keep every weight at `floor` or more."""
    field = _Field(payoffs)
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
