"""Nash equilibria of a two-player table, on payoffs between 0 and 1."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from raykiln.errors import TrainingError

Mixtures = tuple[np.ndarray, np.ndarray]

_TOLERANCE = 1e-7
_MOST_NODES = 5000
"""A cap on branching rather than on time, so that the answer is the same on every machine."""


def nash_conv(payoffs: np.ndarray, mixtures: Mixtures) -> float:
    x, y = mixtures
    return float((payoffs[0] @ y).max() + (x @ payoffs[1]).max() - x @ payoffs.sum(axis=0) @ y)


def equilibrium(payoffs: np.ndarray, symmetric: bool) -> Mixtures:
    """By linear programs if the sum is constant. Else the one that Lemke-Howson reaches from the newest row."""
    if np.ptp(payoffs.sum(axis=0)) < 1e-9:
        x = _maximin(payoffs[0])
        return x, x if symmetric else _maximin(payoffs[1].T)
    for row in reversed(range(payoffs.shape[1])):
        if found := _lemke_howson(payoffs, symmetric, row):
            return found
    return max_welfare(payoffs, symmetric)[0]


def max_welfare(payoffs: np.ndarray, symmetric: bool) -> tuple[Mixtures, bool]:
    """The best equilibrium found, and whether it is proven best. The problem is NP-hard."""
    if np.ptp(payoffs.sum(axis=0)) < 1e-9:
        return equilibrium(payoffs, symmetric), True
    best, proven = _best_by_integer_program(payoffs, symmetric)
    if best and proven:
        return best, True
    starts = range(len(stacked(payoffs, symmetric)))
    if not (found := [each for each in (best, *(_lemke_howson(payoffs, symmetric, s) for s in starts)) if each]):
        raise TrainingError("No Nash equilibrium of the empirical game was found. Choose another solver, such as rrd.")
    return max(found, key=lambda each: float(each[0] @ payoffs.sum(axis=0) @ each[1])), False


def _maximin(table: np.ndarray) -> np.ndarray:
    # With payoffs of 1 or more, the least total weight that gets 1 against every column is 1 over the value.
    solved = linprog(np.ones(len(table)), -(table.T + 1), -np.ones(table.shape[1]))
    if not solved.success:
        raise TrainingError(f"The linear program of nash failed: {solved.message}. Choose another solver.")
    return _normalised(solved.x)


def stacked(payoffs: np.ndarray, symmetric: bool) -> np.ndarray:
    """The matrix that turns all the mixtures' weights into each policy's return."""
    if symmetric:
        return payoffs[0]
    rows, columns = payoffs.shape[1:]
    return np.block([[np.zeros((rows, rows)), payoffs[0]], [payoffs[1].T, np.zeros((columns, columns))]])


def _normalised(weights: np.ndarray) -> np.ndarray:
    weights = np.where(weights > 1e-12, weights, 0)
    return weights / (weights.sum() or 1)


def _checked(payoffs: np.ndarray, symmetric: bool, weights: np.ndarray, tolerance: float) -> Mixtures | None:
    x, y = map(_normalised, (weights, weights) if symmetric else np.split(weights, [payoffs.shape[1]]))
    return (x, y) if x.any() and y.any() and nash_conv(payoffs, (x, y)) < tolerance else None


def _lemke_howson(payoffs: np.ndarray, symmetric: bool, start: int) -> Mixtures | None:
    """None if rounding led the path astray. The tableau's columns are the bounds, the slacks and the weights."""
    matrix = stacked(payoffs + 1, symmetric)
    size = len(matrix)
    tableau, basis, entering = np.c_[np.ones(size), np.eye(size), matrix], np.arange(size), size + start
    for _ in range(100 * size):
        column = tableau[:, 1 + entering].copy()
        if not len(rows := np.flatnonzero(column > 1e-9)):
            return None
        # Populations hold near copies, so ties are the rule. Breaking them lexicographically prevents cycles.
        for place in range(1 + size):
            ratios = tableau[rows, place] / column[rows]
            if len(rows := rows[ratios <= ratios.min() + 1e-12]) == 1:
                break
        row = rows[0]
        pivot = tableau[row] / column[row]
        tableau -= np.outer(column, pivot)
        tableau[row], leaving, basis[row] = pivot, basis[row], entering
        if leaving % size == start:
            return _checked(payoffs, symmetric, np.bincount(basis, tableau[:, 0], 2 * size)[size:], _TOLERANCE)
        entering = (leaving + size) % (2 * size)
    return None


def _best_by_integer_program(payoffs: np.ndarray, symmetric: bool) -> tuple[Mixtures | None, bool]:
    """Sandholm, Gilpin and Conitzer, 2005. The unknowns are the weights, who may have any, and the players' values."""
    matrix = stacked(payoffs, symmetric)
    size = len(matrix)
    seats = np.ones((size, 1)) if symmetric else np.repeat(np.eye(2), payoffs.shape[1:], axis=0)
    players, one, zero = seats.shape[1], np.eye(size), np.zeros((size, size))
    constraints = [
        LinearConstraint(np.c_[seats.T, np.zeros((players, size + players))], 1, 1),
        LinearConstraint(np.c_[matrix, zero, -seats], ub=0),  # No policy gets more than its player's value.
        LinearConstraint(np.c_[-matrix, one, seats], ub=1),  # One that may have weight gets no less.
        LinearConstraint(np.c_[one, -one, 0 * seats], ub=0),
    ]
    solved = milp(
        np.repeat([0, -1], [2 * size, players]),
        integrality=np.repeat([0, 1, 0], [size, size, players]),
        bounds=Bounds(0, 1),
        constraints=constraints,
        options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-7},
    )
    return None if solved.x is None else _checked(payoffs, symmetric, solved.x[:size], 1e-5), solved.status == 0
