"""Wasserstein's support function, as a fractional knapsack.

From each state, the moves worth making are the lower convex hull of (cost, value) over all states.
Nature spends the radius on those hulls' edges, the steepest first.
"""

from dataclasses import dataclass

import numpy as np

MOST_STATES = 2000
"""A sweep looks at every pair of states."""
_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Moves:
    costs: np.ndarray
    """[state, edge]: what it costs to move one unit of probability along each edge."""
    slopes: np.ndarray
    """The value lost for each unit of cost."""

    def largest_drop(self, p: np.ndarray, successors: np.ndarray, radius: float) -> np.ndarray:
        drops, step = np.empty(len(p)), max(1, _AT_ONCE // (p.shape[1] * self.costs.shape[1]))
        for rows in (slice(first, first + step) for first in range(0, len(p), step)):
            sources = successors[rows]
            slopes = self.slopes[sources].reshape(len(sources), -1)
            order = (-slopes).argsort(axis=1)
            costs = np.take_along_axis((p[rows, :, None] * self.costs[sources]).reshape(slopes.shape), order, axis=1)
            spent = np.clip(radius - (costs.cumsum(axis=1) - costs), 0, costs)
            drops[rows] = (spent * np.take_along_axis(slopes, order, axis=1)).sum(axis=1)
        return drops


class Transport:
    def __init__(self, cost: np.ndarray) -> None:
        """`cost` is [from, to]: 0 on the diagonal and positive elsewhere."""
        self._nearest = cost.argsort(axis=1, kind="stable")
        self._costs = np.take_along_axis(cost, self._nearest, axis=1).astype(np.float64)

    def moves(self, values: np.ndarray) -> Moves:
        """Andrew's monotone chain, for all states at once."""
        costs, levels = self._costs, values[self._nearest]
        lower = np.diff(np.minimum.accumulate(levels, axis=1), axis=1, prepend=np.inf) < 0
        depth = lower.cumsum(axis=1) - 1
        # Only a state that is worse than every nearer one can be on the hull. These are packed to the left.
        x, y = np.zeros((2, len(values), depth.max() + 2))
        packed = lower.nonzero()[0], depth[lower]
        x[packed], y[packed] = costs[lower], levels[lower]
        top = np.zeros(len(values), dtype=np.int64)
        for column in range(1, depth.max() + 1):
            rows = popping = np.flatnonzero(depth[:, -1] >= column)
            while len(popping := popping[top[popping] > 0]):
                last, before, new = (popping, top[popping]), (popping, top[popping] - 1), (popping, column)
                above = (y[last] - y[before]) * (x[new] - x[before]) >= (y[new] - y[before]) * (x[last] - x[before])
                top[popping := popping[above]] -= 1
            top[rows] += 1
            x[rows, top[rows]], y[rows, top[rows]] = x[rows, column], y[rows, column]
        edges = np.arange(max(1, top.max())) < top[:, None]
        lengths, falls = np.diff(x)[:, : edges.shape[1]], -np.diff(y)[:, : edges.shape[1]]
        return Moves(lengths * edges, np.divide(falls, lengths, out=np.zeros(edges.shape), where=edges))
