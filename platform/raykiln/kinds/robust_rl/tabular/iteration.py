"""Robust value iteration on relative values, for any discount up to 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from raykiln.errors import TrainingError
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

EXACT = 1e-10
"""The tolerance of an exact answer, as a share of the rewards' range."""
_DAMPING = 0.8
"""Below 1, or a periodic chain would never settle."""
_LEAPS, _MOST_STATES_TO_LEAP = 50, 20_000


@dataclass(frozen=True)
class Iterate:
    values: np.ndarray
    """Less that of state 0. With a discount of 1 they are the bias."""
    discount: float = 1.0
    sweeps: int = 0


@dataclass(frozen=True)
class Solution:
    iterate: Iterate
    policy: np.ndarray
    least_gain: float
    """The policy's robust gain is at least this, from any state."""
    most_gain: float
    """No policy's is more than this."""
    settled: bool = True


class Unsettled(TrainingError):
    def __init__(self, solution: Solution) -> None:
        super().__init__(
            f"The iteration cannot settle: after {solution.iterate.sweeps:,} sweeps, the gain is still anywhere from "
            f"{solution.least_gain:.6g} to {solution.most_gain:.6g}. Most likely the model has parts that (almost) "
            "never reach each other, so that its gain depends on the start. Connect them, draw more learner.samples, "
            "or use contamination or tv with a radius, which reach every state."
        )
        self.solution = solution

    def __reduce__(self) -> tuple[type[TrainingError], tuple[str]]:
        return TrainingError, (str(self),)


Watch = Callable[[Iterate, float], None]
"""Called before each sweep's update, with the residual's span as a multiple of the tolerance."""


def iterate(
    model: Mdp, uncertainty: UncertaintySet, start: Iterate, tolerance: float, watch: Watch | None = None
) -> Solution:
    """Sweep until the residual's span is within `tolerance`, or has stopped falling."""
    lowest, discount, values, sweeps = model.rewards.min(), start.discount, start.values, start.sweeps
    rewards, patience, earlier = model.rewards - lowest, int(np.clip(2e8 / len(model.successors), 200, 1000)), math.inf

    def backup(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        returns = rewards + discount * uncertainty.worst(model, values)
        return returns, returns.max(axis=1) - values

    while True:
        returns, residual = backup(values)
        looks_back = (sweeps - start.sweeps) % patience == 0
        if looks_back and np.ptp(residual) > 0.01 * earlier and model.states <= _MOST_STATES_TO_LEAP:
            returns, residual = backup(values := _leap(model, uncertainty, values, discount, backup))
        span, now = float(np.ptp(residual)), Iterate(values, discount, sweeps)
        settled = span <= (enough := max(tolerance, 2e-15 * float(np.abs(values).max()), 1e-300))
        if settled or (looks_back and not span < 0.95 * earlier):
            # This is the undiscounted residual of discount * values, which brackets the gain whatever the values are.
            gains = lowest + residual + (1 - discount) * values
            return Solution(now, returns.argmax(axis=1), float(gains.min()), float(gains.max()), settled)
        earlier = span if looks_back else earlier
        if watch:
            watch(now, span / enough)
        values, sweeps = values + _DAMPING * (residual - residual[0]), sweeps + 1


def _leap(
    model: Mdp,
    uncertainty: UncertaintySet,
    values: np.ndarray,
    discount: float,
    backup: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Policy iteration, for models that mix too slowly for sweeps. It returns the best values that it met."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    returns, residual = backup(values)
    best, least, shape = values, np.ptp(residual), (model.states, model.states)
    for _ in range(_LEAPS):
        rows, successors, probabilities = uncertainty.kernel(model.under(returns.argmax(axis=1)), values)
        # Just short of 1, so that a policy with parts that never meet gives a long step and not a singular matrix.
        system = sparse.eye_array(model.states) - min(discount, 1 - 1e-10) * sparse.csc_array(
            (probabilities, (rows, successors)), shape
        )
        # State 0's value stays 0, which frees its column for the gain.
        step = splu(sparse.hstack([np.ones((model.states, 1)), system.tocsc()[:, 1:]], "csc")).solve(residual)
        step[0] = 0
        returns, residual = backup(values := values + step)
        if np.ptp(residual) < 0.99 * least:
            best, least = values, np.ptp(residual)
        if not np.abs(step).max() > 1e-13 * np.abs(values).max():
            break
    return best


def solve_average(
    model: Mdp, uncertainty: UncertaintySet, start: Iterate | None = None, watch: Watch | None = None
) -> Solution:
    """Robust relative value iteration."""
    start = replace(start, discount=1.0) if start else Iterate(np.zeros(model.states))
    solution = iterate(model, uncertainty, start, EXACT * model.reward_range, watch)
    if not solution.settled:
        raise Unsettled(solution)
    return solution


def solve_policy(policy: np.ndarray, model: Mdp, uncertainty: UncertaintySet) -> Solution:
    return iterate(model.under(policy), uncertainty, Iterate(np.zeros(model.states)), EXACT * model.reward_range)


def gain_of(policy: np.ndarray, model: Mdp, uncertainty: UncertaintySet) -> float:
    """The policy's robust gain. Where that depends on the start, a lower bound for every start."""
    return solve_policy(policy, model, uncertainty).least_gain
