"""The two learners that solve a finite model: `exact`, and `model-based`, which first makes one of samples."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from raykiln.engines.tasks.parallel_map import ParallelMap, random_stream
from raykiln.kinds.robust_rl.problem import Learned, Problem, uncertainty_set
from raykiln.kinds.robust_rl.settings import MOST_SAMPLES, USUAL_SAMPLES, RobustJob
from raykiln.kinds.robust_rl.tabular.iteration import Iterate, Solution, Unsettled, Watch, solve_average
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.penalties import usual_range
from raykiln.kinds.robust_rl.tabular.reduction import discount_for, epsilon_of, known_span, solve_discounted
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

logger = logging.getLogger(__name__)
CONFIDENCE = 0.95


def plan_policy(
    job: RobustJob,
    problem: Problem,
    parallel_map: ParallelMap,
    start: Iterate | None = None,
    watch: Watch | None = None,
) -> Learned:
    model, uncertainty = problem.model, uncertainty_set(job.uncertainty, problem.cost, job.training_radius)
    assert model is not None
    scale = usual_range(model)
    epsilon, (span, source) = epsilon_of(job, scale), known_span(job, scale, model)
    # What a learner that trusts the model proves about the model says nothing of the whole set.
    proven, error, enough = uncertainty.radius == job.uncertainty.radius, 0.0, None
    report: dict[str, Any] = {"epsilon": epsilon}

    def from_samples(samples: int, start: Iterate | None = None, watch: Watch | None = None) -> Solution:
        sampled = empirical_model(model, samples, job.seed, parallel_map)
        return _solved(lambda: solve_discounted(sampled, uncertainty, epsilon, span, start, watch), proven)

    if job.learner.name == "exact":
        solution = _solved(lambda: solve_average(model, uncertainty, start, watch), proven)
        span, source = float(np.ptp(solution.iterate.values)), "exact"
        discount = discount_for(epsilon, span)
    else:
        if isinstance(samples := job.learner.samples, str):
            needed = _enough_samples(from_samples(USUAL_SAMPLES), model, uncertainty, epsilon) or USUAL_SAMPLES
            samples = report["samples"] = min(max(needed, USUAL_SAMPLES), MOST_SAMPLES)
        solution = from_samples(samples, start, watch)
        discount, span = solution.iterate.discount, float(np.ptp(solution.iterate.values)) if span is None else span
        error = _sampling_loss(solution, model, uncertainty, samples)
        enough = _enough_samples(solution, model, uncertainty, epsilon)
        proven &= uncertainty.name != "kl" or not uncertainty.radius
    report |= {
        "discount": discount,
        "span": span,
        "span_is": source,
        "loss_bound": min(solution.most_gain - solution.least_gain + error, model.reward_range),
        "loss_bound_is": "a guarantee" if proven else "a diagnostic",
    }
    if proven and error:
        report["loss_bound_confidence"] = CONFIDENCE
    return Learned(solution.policy, solution.iterate.sweeps + 1, report, solution.iterate, enough)


def _solved(solve: Callable[[], Solution], must_settle: bool) -> Solution:
    try:
        return solve()
    except Unsettled as unsettled:
        if must_settle:
            raise
        logger.warning("Without its uncertainty set the model does not settle. The policy is the last greedy one.")
        return unsettled.solution


def _sampling_loss(solution: Solution, model: Mdp, uncertainty: UncertaintySet, samples: int) -> float:
    found = solution.iterate
    return 2 * found.discount * float(np.ptp(found.values)) * sampling_error(model, uncertainty, samples)


def _enough_samples(solution: Solution, model: Mdp, uncertainty: UncertaintySet, epsilon: float) -> int | None:
    """The power of ten that keeps the bound within epsilon, or one past the limit. None if sampling is not at fault."""
    # Other samples give other values, so a tenth of what the discount leaves is kept in reserve.
    if (room := 0.9 * (epsilon - (solution.most_gain - solution.least_gain))) <= 0:
        return None
    counts = (10**power for power in range(round(math.log10(MOST_SAMPLES)) + 1))
    fitting = (count for count in counts if _sampling_loss(solution, model, uncertainty, count) <= room)
    return next(fitting, 10 * MOST_SAMPLES)


def empirical_model(simulator: Mdp, samples: int, seed: int, parallel_map: ParallelMap) -> Mdp:
    """`samples` next states for each state and action. The blocks, and so the draws, follow from the model alone."""
    blocks = simulator.blocks
    counts = parallel_map(
        _count_draws, (samples, seed), [(index, block.probabilities) for index, block in enumerate(blocks)]
    )
    rows = np.concatenate([block.rows.repeat(block.successors.shape[1]) for block in blocks])
    successors = np.concatenate([block.successors.ravel() for block in blocks])
    return Mdp.from_entries(simulator.rewards, rows, successors, np.concatenate([each.ravel() for each in counts]))


def _count_draws(shared: tuple[int, int], block: tuple[int, np.ndarray]) -> np.ndarray:
    (samples, seed), (index, probabilities) = shared, block
    return random_stream(seed, index).multinomial(samples, probabilities)


def sampling_error(simulator: Mdp, uncertainty: UncertaintySet, samples: int) -> float:
    """How far any row's support function may be off, for values of span 1, at that confidence.

    Weissman et al. (2003) bound each row's total variation. KL's support function can jump when a rare
    successor is missed, so for it this is only a guide.
    """
    longest, radius = int(np.diff(simulator.starts).max()), uncertainty.radius
    distance = math.sqrt((longest * math.log(2) + math.log(simulator.rewards.size / (1 - CONFIDENCE))) / (2 * samples))
    if uncertainty.name in ("chi2", "kl"):
        return distance + math.sqrt(radius * distance)
    return distance * {"contamination": 1 - radius, "double-sampling": 1 + 2 * radius}.get(uncertainty.name, 1)
