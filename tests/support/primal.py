"""Each uncertainty set's worst expected value, by solving its primal problem with a general solver."""

import itertools

import numpy as np
from scipy.optimize import linprog, minimize
from scipy.special import rel_entr


def contamination(p, v, radius):
    return linprog(v, A_eq=np.ones((1, len(v))), b_eq=[1], bounds=[((1 - radius) * each, 1) for each in p]).fun


def tv(p, v, radius):
    """The unknowns are what each state gains and what it loses."""
    ones, bounds = np.ones(len(v)), [(0, 1)] * len(v) + [(0, each) for each in p]
    return p @ v + linprog(np.r_[v, -v], [np.r_[ones, ones] / 2], [radius], [np.r_[ones, -ones]], [0], bounds).fun


def wasserstein(p, v, radius, cost):
    return linprog(np.tile(v, len(v)), [cost.ravel()], [radius], np.kron(np.eye(len(v)), np.ones(len(v))), p).fun


def _within(divergence, p, v, radius):
    p, v = p[p > 0], v[p > 0]
    constraints = [
        {"type": "eq", "fun": lambda q: q.sum() - 1},
        {"type": "ineq", "fun": lambda q: radius - divergence(q, p)},
    ]
    return minimize(
        lambda q: q @ v, p, jac=lambda q: v, bounds=[(1e-12, 1)] * len(p), constraints=constraints, tol=1e-12
    ).fun


def chi2(p, v, radius):
    return _within(lambda q, p: ((q - p) ** 2 / p).sum(), p, v, radius)


def kl(p, v, radius):
    return _within(lambda q, p: rel_entr(q, p).sum(), p, v, radius)


def double_sampling(p, v, radius):
    """Of each pair of draws, nature keeps the first with a chance of up to a half plus the radius."""
    pairs = list(itertools.product(range(len(v)), repeat=2))
    gaps = [p[i] * p[j] * (v[i] - v[j]) for i, j in pairs]
    return p @ v + linprog(gaps, bounds=(0.5 - radius, 0.5 + radius)).fun
