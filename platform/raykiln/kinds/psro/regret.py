"""Bound the regret of a solution in a large game, and say whether a regret is small."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.payoffs import Simulator
from raykiln.kinds.psro.play import Greedy, Policy
from raykiln.kinds.psro.state import State

NOT_AN_EQUILIBRIUM = "not an equilibrium"
_SMALL_SHARE = 0.05


@dataclass(frozen=True)
class Bound:
    values: np.ndarray
    """Each seat's return under the mixtures."""
    best: np.ndarray
    """Each seat's return from the best of the deviations that were tried."""
    welfare_error: float
    regret_error: float


def bound(
    state: State, responses: Sequence[Sequence[Policy]], simulator: Simulator, episodes: int, key: tuple[int, ...]
) -> Bound:
    """Try each seat's `responses`, as they are and played greedily, and the member that the table favours.

    A choice leans toward what was lucky. So the mixtures that the solver chose play new episodes, and so does the
    deviation that is chosen here.
    """
    symmetric, policies = len(state.populations) == 1, [*state.population(0), *state.population(1)]
    random, size = random_stream(*key), state.iteration + 1
    drawn = np.stack([seat * size + random.choice(size, episodes, p=state.mixture(seat)) for seat in (0, 1)], axis=1)
    kept = simulator.returns(policies, drawn, symmetric, key)
    members = state.payoffs[0] @ state.mixture(1), state.mixture(0) @ state.payoffs[1]

    def deviating(seat: int, policy: Policy, key: tuple[int, ...]) -> np.ndarray:
        pairs = np.where(np.arange(2) == seat, len(policies), drawn)
        return simulator.returns([*policies, policy], pairs, symmetric, key)[:, seat]

    gains = np.zeros((episodes, 2))
    for seat, learned in enumerate(responses):
        tried = [*learned, *map(Greedy, learned), state.population(seat)[int(members[seat].argmax())]]
        chosen = np.argmax([deviating(seat, policy, (*key, 0)).mean() for policy in tried])
        gains[:, seat] = deviating(seat, tried[chosen], key) - kept[:, seat]
    values = kept.mean(axis=0)
    if symmetric:
        gains[:, 1], values = gains[:, 0], np.full(2, values.mean())
    errors = (float(each.sum(axis=1).std(ddof=1) / episodes**0.5) for each in (kept, gains))
    return Bound(values, values + gains.mean(axis=0), *errors)


def small_regret(payoffs: np.ndarray, values: Sequence[float]) -> float:
    """A share of what the players get. The payoffs' range limits it, as a game's zero may lie anywhere."""
    ranges = float(np.ptp(payoffs, axis=(1, 2)).sum())
    return max(_SMALL_SHARE * float(np.clip(np.abs(values).sum(), ranges / 10, ranges)), 1e-9)


def verdict(payoffs: np.ndarray, measures: Mapping[str, float]) -> str:
    """What the welfare is that of. `measures` are those of an iteration, with its regret or a bound on it."""
    exact = "nash_conv" in measures
    regret = measures["nash_conv" if exact else "nash_conv_lower_bound"]
    excess = regret - small_regret(payoffs, [measures["value/0"], measures["value/1"]])
    if excess > 2 * measures.get("nash_conv_standard_error", 0):
        return NOT_AN_EQUILIBRIUM
    if excess > 0:
        return f"perhaps {NOT_AN_EQUILIBRIUM}; raise regret.episodes to tell"
    return "near an equilibrium" + ", as far as the learned responses show" * (not exact)
