"""Support functions: the least expected value that nature can reach from a row of the model.

`p` and `v` are [rows, successors]: the model's probabilities, and the successors' values.
"""

from dataclasses import dataclass

import numpy as np

from raykiln.kinds.robust_rl.settings import SetName
from raykiln.kinds.robust_rl.tabular.model import Mdp

MOST_WASSERSTEIN_STATES = 2000
"""For Wasserstein, whose sweep looks at every pair of states."""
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
    """Wasserstein's support function, as a fractional knapsack.

    From each state, the moves worth making are the lower convex hull of (cost, value) over all states.
    Nature spends the radius on those hulls' edges, the steepest first.
    """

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


@dataclass(frozen=True)
class UncertaintySet:
    name: SetName
    radius: float
    transport: Transport | None = None
    """Wasserstein's costs."""

    def worst(self, model: Mdp, values: np.ndarray) -> np.ndarray:
        """[state, action]: the support function of `values`."""
        return self.worst_but_jump(model, values) + self.jump * values.min()

    def worst_but_jump(self, model: Mdp, values: np.ndarray) -> np.ndarray:
        """Without what the jump to the worst state adds to every row alike, which could drown their differences."""
        worst = np.empty(model.rewards.size)
        moves = self.transport.moves(values) if self.transport and self.radius else None
        for block in model.blocks:
            p = block.probabilities
            drop = moves.largest_drop(p, block.successors, self.radius) if moves else 0
            worst[block.rows] = self._among_successors(p, values[block.successors]) - drop
        return worst.reshape(model.rewards.shape)

    def kernel(self, model: Mdp, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows, successors and probabilities near nature's choice, which is the support function's gradient."""
        rows = np.arange(model.rewards.size)
        parts = [(rows, np.full_like(rows, values.argmin()), np.full(len(rows), self.jump))]
        for block in model.blocks:
            q, v = block.probabilities, values[block.successors]
            if self.radius and self.name not in ("contamination", "wasserstein"):
                p, v = q, (v - v.min(axis=1, keepdims=True)) / np.maximum(np.ptp(v, axis=1, keepdims=True), 1e-300)
                nudges = 1e-6 * np.eye(v.shape[1])
                q = np.stack(
                    [self._among_successors(p, v + each) - self._among_successors(p, v - each) for each in nudges],
                    axis=1,
                )
                q = np.maximum(q, 0) * (p > 0) + 1e-18 * p
            q = q * (1 - self.jump) / q.sum(axis=1, keepdims=True)
            parts.append((block.rows.repeat(q.shape[1]), block.successors.ravel(), q.ravel()))
        rows, successors, probabilities = map(np.concatenate, zip(*parts, strict=True))
        return rows, successors, probabilities

    @property
    def jump(self) -> float:
        """The probability that goes to the worst of all states."""
        return self.radius if self.name in ("contamination", "tv") else 0.0

    def _among_successors(self, p: np.ndarray, v: np.ndarray) -> np.ndarray:
        if not self.radius or self.name in ("contamination", "wasserstein"):
            return (1 - self.jump) * _mean(p, v)
        return (
            _keep_lowest(p, v, 1 - self.radius) if self.name == "tv" else _WITHIN_SUPPORT[self.name](p, v, self.radius)
        )


def _mean(p: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", p, v)


def _ascending(p: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = v.argsort(axis=1) + np.arange(0, v.size, v.shape[1])[:, None]
    return p.take(order), v.take(order)


def _keep_lowest(p: np.ndarray, v: np.ndarray, mass: float) -> np.ndarray:
    """What the lowest-valued `mass` of the probability contributes. TV moves the rest to the worst state."""
    p, v = _ascending(p, v)
    return _mean(np.clip(mass + p - p.cumsum(axis=1), 0, p), v)


def _double_sampling(p: np.ndarray, v: np.ndarray, radius: float) -> np.ndarray:
    p, v = _ascending(p, v)
    below = p.cumsum(axis=1)[:, :-1]
    return _mean(p, v) - 2 * radius * _mean(below * (1 - below), np.diff(v, axis=1))


def _chi2(p: np.ndarray, v: np.ndarray, radius: float) -> np.ndarray:
    """The dual, max over t of t - sqrt((1 + radius) E[(t - v)+²]), has a closed form between neighbouring values."""
    p, v = _ascending(p, v)
    least = v[:, :1]
    v = v - least
    mass = np.maximum(p.cumsum(axis=1), 1e-300)
    mean = (p * v).cumsum(axis=1) / mass
    variance = np.maximum((p * v * v).cumsum(axis=1) / mass - mean * mean, 0)
    mass /= mass[:, -1:]
    room = mass * radius - (1 - mass)
    peak = np.where(room > 0, mean + np.sqrt(variance) / np.sqrt(np.maximum(room, 1e-300)), np.inf)
    above = np.clip(peak, v, np.concatenate([v[:, 1:], np.full_like(least, np.inf)], axis=1)) - mean
    root = np.sqrt((1 + radius) * mass * (above * above + variance))
    # above - root, without the cancellation of a small radius.
    gap = -(room * above * above + (1 + radius) * mass * variance) / np.maximum(above + root, 1e-300)
    return least[:, 0] + (mean + gap).max(axis=1)


def _kl(p: np.ndarray, v: np.ndarray, radius: float) -> np.ndarray:
    """Nature tilts the row by exp(-t v), as far as the radius allows. Newton's method finds log t."""
    worst, size = v.min(axis=1), np.ptp(v, axis=1)
    v = (v - worst[:, None]) / np.maximum(size, 1e-300)[:, None]
    # The other rows can afford to put everything on their worst successor.
    rows = np.flatnonzero((_mean(p, v == 0) < np.exp(-radius)) & (size > 0))
    p, v = p[rows], v[rows]
    low, high = np.full(len(rows), np.log(8 * radius) / 2), np.full(len(rows), 60.0)
    spread = _mean(p, (v - _mean(p, v)[:, None]) ** 2)
    log_t = np.clip(np.log(2 * radius / np.maximum(spread, 1e-300)) / 2, low, high)
    for _ in range(100):
        if not len(rows):
            break
        t = np.exp(log_t)
        q = p * np.exp(-t[:, None] * v)
        total = q.sum(axis=1)
        near_one = np.log1p(np.maximum(_mean(p, np.expm1(-t[:, None] * v)), -0.5))
        log_total, mean = np.where(total > 0.5, near_one, np.log(total)), _mean(q, v) / total
        excess = -t * mean - log_total - radius
        low, high = np.where(excess < 0, log_t, low), np.where(excess < 0, high, log_t)
        step = excess / np.maximum(t * t * _mean(q, (v - mean[:, None]) ** 2) / total, 1e-100)
        # The dual's value is flat at its peak, so an error of 1e-7 in t is one of 1e-14 in the answer.
        going = np.minimum(np.abs(step), high - low) > 1e-7
        worst[rows[~going]] += (size[rows] * np.maximum(-(radius + log_total) / t, 0))[~going]
        log_t = log_t - np.clip(step, -3, 3)
        log_t = np.where((low < log_t) & (log_t < high), log_t, (low + high) / 2)
        rows, p, v, log_t, low, high = (each[going] for each in (rows, p, v, log_t, low, high))
    return worst


_WITHIN_SUPPORT = {"double-sampling": _double_sampling, "chi2": _chi2, "kl": _kl}
