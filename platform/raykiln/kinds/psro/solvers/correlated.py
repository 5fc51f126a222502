"""Solvers whose answer may correlate the players, on payoffs between 0 and 1."""

import numpy as np
from scipy.optimize import linprog

from raykiln.errors import TrainingError

_POPULATION = 50
_RAREST = 1e-250
"""Keeps the chain connected where a switch's true rate underflows."""


def max_welfare_cce(payoffs: np.ndarray) -> np.ndarray:
    """The best distribution that neither player would leave for one fixed policy."""
    row, column = payoffs
    gains = np.concatenate([row[:, None, :] - row, column.T[:, :, None] - column]).reshape(-1, row.size)
    solved = linprog(-(row + column).ravel(), gains, np.zeros(len(gains)), np.ones((1, row.size)), [1])
    if not solved.success:
        raise TrainingError(f"The linear program of max-welfare-cce failed: {solved.message}. Choose another solver.")
    return solved.x.reshape(row.shape)


def alpha_rank(payoffs: np.ndarray, alpha: float) -> np.ndarray:
    """Omidshafiei et al., 2019: where a chain over cells spends its time, as one player at a time switches."""
    row, column = payoffs
    rows, columns = row.shape
    rates = np.zeros((rows, columns, rows, columns))
    for j in range(columns):
        rates[:, j, :, j] += _fixation(alpha * (row[:, j] - row[:, j, None]))
    for i in range(rows):
        rates[i, :, i, :] += _fixation(alpha * (column[i] - column[i, :, None]))
    return _stationary(rates.reshape(row.size, row.size)).reshape(row.shape)


def _fixation(gain: np.ndarray) -> np.ndarray:
    size = np.maximum(np.abs(gain), 1e-12)
    uphill = np.expm1(-size) / np.expm1(-_POPULATION * size)
    return np.maximum(uphill * np.exp((_POPULATION - 1) * np.minimum(gain, 0)), _RAREST)


def _stationary(rates: np.ndarray) -> np.ndarray:
    """By Grassmann, Taksar and Heyman's elimination. It never subtracts, so it is exact for rates of any size."""
    leaving = np.ones(len(rates))
    for last in range(len(rates) - 1, 0, -1):
        # The states after this one are folded in as it is reached, which takes two matrix-vector products.
        rates[last, :last] += rates[last, last + 1 :] @ rates[last + 1 :, :last]
        rates[:last, last] += rates[:last, last + 1 :] @ rates[last + 1 :, last]
        leaving[last] = rates[last, :last].sum()
        rates[last, :last] /= leaving[last]
    weights = np.zeros(len(rates))
    weights[0] = 1
    for state in range(1, len(rates)):
        weights[state] = weights[:state] @ rates[:state, state] / leaving[state]
        weights /= weights.sum()
    return weights
