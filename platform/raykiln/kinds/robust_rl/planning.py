"""The two learners that solve a finite model: `exact` and `model-based`."""

import logging
from typing import Any

import numpy as np

from raykiln.engines.rl.work import Spread
from raykiln.kinds.robust_rl.envs.finite import uncertainty_set
from raykiln.kinds.robust_rl.problem import Learned, Problem
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.iteration import Iterate, Unsettled, Watch, solve_average
from raykiln.kinds.robust_rl.tabular.reduction import discount_for, epsilon_of, known_span, solve_discounted
from raykiln.kinds.robust_rl.tabular.sampling import CONFIDENCE, empirical_model, sampling_error

logger = logging.getLogger(__name__)


def plan_policy(
    job: RobustJob, problem: Problem, spread: Spread, start: Iterate | None = None, watch: Watch | None = None
) -> Learned:
    model, uncertainty = problem.model, uncertainty_set(job.uncertainty, problem.cost, job.training_radius)
    assert model is not None
    epsilon, (span, source) = epsilon_of(job, model.reward_range), known_span(job, model.reward_range)
    # What a learner that trusts the model proves about the model says nothing of the whole set.
    proven, error = uncertainty.radius == job.uncertainty.radius, 0.0
    exact = job.learner.name == "exact"
    try:
        if exact:
            solution = solve_average(model, uncertainty, start, watch)
        else:
            sampled = empirical_model(model, job.learner.samples, job.seed, spread)
            solution = solve_discounted(sampled, uncertainty, epsilon, span, start, watch)
    except Unsettled as unsettled:
        if proven:
            raise
        logger.warning("Without its uncertainty set the model does not settle. The policy is the last greedy one.")
        solution = unsettled.solution
    if exact:
        span, source = float(np.ptp(solution.iterate.values)), "exact"
        discount = discount_for(epsilon, span)
    else:
        discount, found = solution.iterate.discount, float(np.ptp(solution.iterate.values))
        span = found if span is None else span
        error = 2 * discount * found * sampling_error(model, uncertainty, job.learner.samples)
        proven &= uncertainty.name != "kl" or not uncertainty.radius
    report: dict[str, Any] = {
        "discount": discount,
        "span": span,
        "span_is": source,
        "loss_bound": min(solution.most_gain - solution.least_gain + error, model.reward_range),
        "loss_bound_is": "a guarantee" if proven else "a diagnostic",
    }
    if proven and error:
        report["loss_bound_confidence"] = CONFIDENCE
    return Learned(solution.policy, solution.iterate.sweeps + 1, report)
