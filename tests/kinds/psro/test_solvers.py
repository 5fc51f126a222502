"""The meta-solvers, against closed forms and brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from raykiln.kinds.psro.settings import SolverOptions
from raykiln.kinds.psro.solvers import solve
from raykiln.kinds.psro.solvers.nash import nash_conv

STAG = np.array([[4, 0, -4], [1, 1, 1], [-1, -1, -1.0]])
CHICKEN = np.array([[6, 2], [7, 0.0]])
BIASED_RPS = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0.0]])
ALL = ["nash", "max-welfare-nash", "max-welfare-cce", "uniform", "prd", "rrd", "alpha-rank"]

# Few distinct values, so that ties and copies are the rule, as in a real population.
tables = arrays(np.float64, st.tuples(st.just(2), st.integers(1, 6), st.integers(1, 6)), elements=st.integers(-2, 2))


def both(row):
    return np.stack([row, row.T])


def solved(name, payoffs, symmetric=False, **options):
    return solve(name, payoffs, symmetric, SolverOptions(**options))[0]


def mixtures(joint):
    return joint.sum(axis=1), joint.sum(axis=0)


@given(tables)
def test_nash_leaves_no_regret_in_degenerate_games(payoffs):
    assert nash_conv(payoffs, mixtures(solved("nash", payoffs))) < 1e-6
    square = both(payoffs[0][: min(payoffs.shape[1:]), : min(payoffs.shape[1:])])
    x, y = mixtures(solved("nash", square, symmetric=True))
    assert nash_conv(square, (x, y)) < 1e-6 and x == pytest.approx(y)


def test_zero_sum_nash_is_the_known_mixture():
    for name in ("nash", "max-welfare-nash"):
        assert mixtures(solved(name, np.stack([BIASED_RPS, -BIASED_RPS])))[1] == pytest.approx([0.25, 0.5, 0.25])


def equilibria_by_supports(payoffs):
    size = payoffs.shape[1]
    for count in range(1, size + 1):
        for rows, columns in itertools.product(itertools.combinations(range(size), count), repeat=2):
            x, y, (a, b) = np.zeros(size), np.zeros(size), payoffs[:, rows][:, :, columns] + 10
            x[list(rows)], y[list(columns)] = np.linalg.solve(b.T, np.ones(count)), np.linalg.solve(a, np.ones(count))
            x, y = x / x.sum(), y / y.sum()
            if min(x.min(), y.min()) >= 0 and nash_conv(payoffs, (x, y)) < 1e-9:
                yield x @ payoffs.sum(axis=0) @ y


@pytest.mark.parametrize("seed", range(15))
def test_max_welfare_nash_is_the_best_of_all_equilibria(seed):
    payoffs = np.random.default_rng(seed).normal(size=(2, 4, 4))
    joint = solved("max-welfare-nash", payoffs)
    assert (joint * payoffs).sum() == pytest.approx(max(equilibria_by_supports(payoffs)), abs=1e-5)


@given(tables)
@settings(max_examples=40)
def test_max_welfare_cce_is_stable_and_no_worse_than_nash(payoffs):
    joint = solved("max-welfare-cce", payoffs)
    (x, y), values = mixtures(joint), (joint * payoffs).sum(axis=(1, 2))
    assert (payoffs[0] @ y).max() <= values[0] + 1e-6 and (x @ payoffs[1]).max() <= values[1] + 1e-6
    assert values.sum() >= (solved("max-welfare-nash", payoffs) * payoffs).sum() - 1e-4


def test_max_welfare_cce_of_chicken_is_the_traffic_light():
    assert solved("max-welfare-cce", both(CHICKEN), True) == pytest.approx(np.array([[0.5, 0.25], [0.25, 0]]))


def test_rrd_stops_at_its_regret_and_says_when_it_cannot():
    for regret in (0.5, 0.01):
        assert 0.9 * regret < nash_conv(both(STAG), mixtures(solved("rrd", both(STAG), True, regret=regret))) <= regret
    assert solve("rrd", both(BIASED_RPS), True, SolverOptions(regret=1e-4))[1] is False
    halfway = solve("rrd", both(STAG), True, SolverOptions(regret=(1.0, 0.0)), progress=0.5)[0]
    assert halfway == pytest.approx(solved("rrd", both(STAG), True, regret=0.5))


def test_prd_averages_a_cycle_and_keeps_its_floor():
    assert mixtures(solved("prd", both(BIASED_RPS)))[0] == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    x = mixtures(solved("prd", both(np.array([[3, 0], [5, 1.0]]))))[0]
    assert x[1] > 0.98 and x.min() >= 1e-6


def test_alpha_rank_equals_openspiels():
    from open_spiel.python.egt import alpharank

    payoffs = np.random.default_rng(0).random((2, 3, 4))
    theirs = alpharank.compute(list(payoffs), m=50, alpha=0.2 / np.ptp(payoffs, axis=(1, 2)).max())[2]
    assert solved("alpha-rank", payoffs, alpha=0.2).ravel() == pytest.approx(theirs, abs=1e-8)
    assert solved("alpha-rank", both(np.array([[3, 0], [5, 1.0]])), alpha=1e4)[1, 1] == pytest.approx(1)


@pytest.mark.parametrize("name", ALL)
def test_the_payoffs_unit_and_origin_do_not_matter(name):
    payoffs = np.random.default_rng(3).normal(size=(2, 3, 3))
    assert solved(name, payoffs * 1e-9 + 1e-8) == pytest.approx(solved(name, payoffs), abs=1e-4)
    assert solved(name, np.ones((2, 2, 2))).sum() == pytest.approx(1)


def test_prd_keeps_one_mixture_where_the_players_would_gain_by_differing():
    members = np.array([[0.5, 0.5], [1, 0], [0, 1]])
    payoffs = both(members @ np.array([[0, 3], [1, 0.0]]) @ members.T)
    assert nash_conv(payoffs, mixtures(solved("prd", payoffs, symmetric=True))) < 0.01
