"""How good a solution is: its welfare, and what a player would gain by leaving it."""

import numpy as np

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.payoffs import Plans, Simulator
from raykiln.kinds.psro.policies import Policy
from raykiln.kinds.psro.state import State


def exact_values(state: State, plans: Plans) -> tuple[np.ndarray, np.ndarray]:
    """Each seat's expected return under the mixtures, and under its best response to the other's."""
    mixed = [plans.mixed(seat, state.population(seat), state.mixture(seat)) for seat in (0, 1)]
    gains = [plans.tree.gains(seat, mixed[1 - seat]) for seat in (0, 1)]
    best = [plans.tree.sides[seat].best(gains[seat])[0] for seat in (0, 1)]
    return np.array([mixed[seat] @ gains[seat] for seat in (0, 1)]), np.array(best)


def simulated_values(state: State) -> tuple[np.ndarray, float]:
    """Each seat's expected return in the empirical game, and the standard error of their sum, at most."""
    weights = np.outer(state.mixture(0), state.mixture(1))
    errors = weights * state.errors.sum(axis=0)
    if len(state.populations) == 1:  # A cell and its mirror image come from the same episodes.
        errors = np.tril(errors) + np.tril(errors.T, -1)
    return (weights * state.payoffs).sum(axis=(1, 2)), float(np.linalg.norm(errors))


def best_known(
    state: State, fresh: list[Policy], simulator: Simulator, episodes: int, key: tuple[int, ...]
) -> tuple[np.ndarray, float]:
    """Each seat's return from the best of a fresh response and its population, and the error of the fresh ones' sum."""
    symmetric, best, errors = len(state.populations) == 1, [], []
    members = (state.payoffs[0] @ state.mixture(1), state.mixture(0) @ state.payoffs[1])
    for seat, response in enumerate(fresh):
        others = state.population(1 - seat)
        drawn = np.sort(random_stream(*key, seat).choice(len(others), episodes, p=state.mixture(1 - seat)))
        pairs = np.stack([np.full(episodes, len(others)), drawn], axis=1)[:, :: 1 - 2 * seat]
        returns = simulator.returns([*others, response], pairs, symmetric, (*key, seat))[:, seat]
        best.append(max(returns.mean(), members[seat].max()))
        errors.append(returns.std(ddof=1) / episodes**0.5)
    return np.resize(best, 2), float(2 * errors[0] if symmetric else np.hypot(*errors))
