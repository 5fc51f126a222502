"""The reduction: a discount at which the discounted problem's policy loses at most epsilon of the gain."""

from dataclasses import replace

import numpy as np

from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.iteration import Iterate, Solution, Unsettled, Watch, iterate
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

FIRST_DISCOUNT = 0.5
_ACCURACY = 1e-3
"""Of the discounted solution, as a share of epsilon."""
_LONG_HORIZON = 1 << 13


def epsilon_of(job: RobustJob, reward_range: float) -> float:
    return 0.01 * (reward_range or 1.0) if job.epsilon == "auto" else job.epsilon


def known_span(job: RobustJob, reward_range: float, model: Mdp | None = None) -> tuple[float | None, str]:
    """The bias span, if it is known before learning, and where it comes from."""
    if not isinstance(job.span, str):
        return job.span, "given"
    if job.span != "halving" and job.has_bounded_span and job.learner.robust:
        # The range may leave out a state's penalty, but the bias has it.
        between_states = float(np.ptp(model.rewards.max(axis=1))) if model else 0.0
        return max(reward_range, between_states) / job.uncertainty.radius, "bounded"
    return None, "halving"


def discount_for(epsilon: float, span: float) -> float:
    return max(FIRST_DISCOUNT, 1 - epsilon / span) if span else FIRST_DISCOUNT


def solve_discounted(
    model: Mdp,
    uncertainty: UncertaintySet,
    epsilon: float,
    span: float | None,
    start: Iterate | None = None,
    watch: Watch | None = None,
) -> Solution:
    """Without a span, 1 - discount is halved until the loss in this model is proven to be within epsilon."""
    start = start or Iterate(np.zeros(model.states), FIRST_DISCOUNT if span is None else discount_for(epsilon, span))
    earlier = np.inf
    while True:
        solution = iterate(model, uncertainty, start, _ACCURACY * epsilon, watch)
        loss, discount = solution.most_gain - solution.least_gain, start.discount
        if solution.settled and (span is not None or loss <= epsilon or discount == 1):
            return solution
        # Once the horizon passes the mixing time, each halving halves what discounting loses.
        discounted = (1 - discount) * np.ptp(solution.iterate.values)
        if not solution.settled or ((1 - discount) * _LONG_HORIZON <= 1 and discounted > 0.99 * earlier):
            raise Unsettled(solution)
        start, earlier = replace(solution.iterate, discount=(1 + discount) / 2), discounted
