"""Robust value iteration on relative values, for any discount up to 1.

Rewards are measured from the highest, and values from the best state's. So a penalty of -1e30 costs digits only in
the states that cannot escape it, and each state is allowed its own rounding error.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from raykiln.errors import TrainingError
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

_AIM = 1e-10
"""The tolerance of an exact solution, as a share of how far the policy's rewards lie from its gain."""
_EXACT = 1e-8
"""The most that a gain called exact may be off, as a share of it or of the policy's smaller rewards."""
_STALLED = 1e-6
"""An iteration that stops this near its goal was stopped by rounding, and not by a model in parts."""
_ROUNDING = 2e-15
_DAMPING = 0.8
"""Below 1, or a periodic chain would never settle."""
_LEAPS, _MOST_STATES_TO_LEAP = 50, 20_000


@dataclass(frozen=True)
class Iterate:
    values: np.ndarray
    """Less the highest of them. With a discount of 1 they are the bias."""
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
    settled: bool
    rounding: np.ndarray
    """Those bounds hold for rewards that are within this of each state's own."""
    exact: bool = False
    """Whether the bounds agree, with that rounding counted."""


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
Choose = Callable[[np.ndarray], np.ndarray]
"""From the returns, [state, action], to each state's action."""


@dataclass(frozen=True)
class _Backup:
    """One sweep. Each array is by state, and for the chosen action."""

    values: np.ndarray
    policy: np.ndarray
    rewards: np.ndarray
    residual: np.ndarray
    rounding: np.ndarray

    @functools.cached_property
    def span(self) -> float:
        """The residual's, beyond what rounding explains."""
        return max(0.0, float((self.residual - self.rounding).max() - (self.residual + self.rounding).min()))

    @functools.cached_property
    def gain(self) -> float:
        return float(self.residual[self.values.argmax()])

    def tolerance(self, given: float | None) -> float:
        if given is None:
            # Neither a penalty nor a bonus that the policy leaves behind widens both of these.
            given = _AIM * min(self.rewards.max() - self.gain, _lower_quartile(np.abs(self.rewards - self.gain)))
        return max(given, 1e-300)


def _lower_quartile(numbers: np.ndarray) -> float:
    return float(np.partition(numbers, len(numbers) // 4)[len(numbers) // 4]) if len(numbers) else 0.0


def _best(returns: np.ndarray) -> np.ndarray:
    return returns.argmax(axis=1)


def iterate(
    model: Mdp,
    uncertainty: UncertaintySet,
    start: Iterate,
    tolerance: float | None = None,
    watch: Watch | None = None,
    choose: Choose = _best,
) -> Solution:
    """Sweep until the residual's span is within `tolerance`, or has stopped falling. None asks for an exact answer."""
    highest, discount, values, sweeps = model.rewards.max(), start.discount, start.values, start.sweeps
    rewards, patience, earlier = model.rewards - highest, int(np.clip(2e8 / len(model.successors), 200, 1000)), math.inf
    states = np.arange(model.states)

    def backup(values: np.ndarray) -> _Backup:
        values = values - values.max()
        ahead = discount * uncertainty.worst_but_jump(model, values)
        policy = choose(rewards + ahead)
        now, later = rewards[states, policy], ahead[states, policy]
        return _Backup(values, policy, now, now + later - values, _ROUNDING * np.abs(now + later + values))

    while True:
        last = backup(values)
        looks_back = (sweeps - start.sweeps) % patience == 0
        if looks_back and last.span > 0.01 * earlier and model.states <= _MOST_STATES_TO_LEAP:
            last = _leap(model, uncertainty, last, discount, backup)
        now, enough = Iterate(last.values, discount, sweeps), last.tolerance(tolerance)
        if last.span <= enough or (looks_back and not last.span < 0.95 * earlier):
            settled = last.span <= max(enough, _STALLED * (last.rewards.max() - last.gain))
            least, most = _bracket(last, discount)
            origin = float(highest + discount * uncertainty.jump * last.values.min())
            return Solution(now, last.policy, origin + least, origin + most, bool(settled), last.rounding)
        earlier = last.span if looks_back else earlier
        if watch:
            watch(now, min(last.span / enough, 1e300))
        values, sweeps = last.values + _DAMPING * (last.residual - last.gain), sweeps + 1


def _bracket(last: _Backup, discount: float) -> tuple[float, float]:
    # This is the undiscounted residual of discount * values, which brackets the gain whatever the values are.
    gains = last.residual + (1 - discount) * last.values
    surest = gains[last.rounding.argmin()]
    return float(min(surest, (gains + last.rounding).min())), float(max(surest, (gains - last.rounding).max()))


def _leap(
    model: Mdp, uncertainty: UncertaintySet, last: _Backup, discount: float, backup: Callable[[np.ndarray], _Backup]
) -> _Backup:
    """Policy iteration, for models that mix too slowly for sweeps. It returns the best sweep that it met."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    best, shape, longest = last, (model.states, model.states), 1e20 * model.reward_range
    for _ in range(_LEAPS):
        rows, successors, probabilities = uncertainty.kernel(model.under(last.policy), last.values)
        # Just short of 1, so that a policy with parts that never meet gives a long step and not a singular matrix.
        system = sparse.eye_array(model.states) - min(discount, 1 - 1e-10) * sparse.csc_array(
            (probabilities, (rows, successors)), shape
        )
        # The best state's value stays 0, which frees its column for the gain.
        others = np.delete(np.arange(model.states), last.values.argmax())
        factors = splu(sparse.hstack([np.ones((model.states, 1)), system.tocsc()[:, others]], "csc"))
        # Solving would spread one state's rounding error, which may dwarf the gain, over all the others.
        excess, step = last.residual - last.gain, np.zeros(model.states)
        step[others] = factors.solve(excess * (np.abs(excess) > last.rounding))[1:]
        if not np.abs(step).max() <= longest:  # The kernel is only near nature's, so the steps can run away.
            break
        last = backup(last.values + step)
        if last.span < 0.99 * best.span:
            best = last
        if best.span <= best.tolerance(None) or not (np.abs(step) > 1e-13 * np.abs(last.values)).any():
            break
    return best


def _with_rounding(solution: Solution, model: Mdp, uncertainty: UncertaintySet) -> Solution:
    """Widen the bounds by what rounding can do to the gain, unless they are exact in spite of it."""
    chain, least, most = model.under(solution.policy), solution.least_gain, solution.most_gain
    allowed = _EXACT * max(abs(least), _lower_quartile(np.abs(chain.rewards[chain.rewards != 0])))
    if (error := float(solution.rounding.max())) > allowed / 2:
        # A state's error counts only as often as the state is visited, which is itself a gain.
        errors = replace(chain, rewards=-solution.rounding[:, None])
        error = -iterate(errors, uncertainty, Iterate(np.zeros(model.states)), allowed / 10).least_gain
    if solution.settled and most - least + error <= allowed:
        return replace(solution, exact=True)
    return replace(solution, least_gain=least - error, most_gain=most + error)


def solve_average(
    model: Mdp, uncertainty: UncertaintySet, start: Iterate | None = None, watch: Watch | None = None
) -> Solution:
    """Robust relative value iteration."""
    start = replace(start, discount=1.0) if start else Iterate(np.zeros(model.states))
    solution = iterate(model, uncertainty, start, watch=watch)
    if not solution.settled:
        raise Unsettled(solution)
    return _with_rounding(solution, model, uncertainty)


def solve_policy(policy: np.ndarray, model: Mdp, uncertainty: UncertaintySet) -> Solution:
    """The policy's robust gain. Where that depends on the start, `least_gain` is a lower bound for every start."""
    chain = model.under(policy)
    return _with_rounding(iterate(chain, uncertainty, Iterate(np.zeros(model.states))), chain, uncertainty)
