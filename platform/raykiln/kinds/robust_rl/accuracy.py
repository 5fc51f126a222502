"""Say why a run missed its epsilon, and what to change."""

from collections.abc import Mapping
from typing import Any

from raykiln.kinds.robust_rl.settings import MOST_SAMPLES, RobustJob


def why_missed(job: RobustJob, result: Mapping[str, Any], enough_samples: int | None) -> str | None:
    """`enough_samples` would bring the bound within epsilon, if sampling is what keeps it out."""
    epsilon = result["epsilon"]
    if result["loss_bound"] > epsilon:
        return f"loss_bound is over {epsilon:.3g}, {_bound_cause(job, enough_samples)}"
    if result.get("loss", 0) > epsilon:
        return f"the policy loses {result['loss']:.3g}, which is over {epsilon:.3g}, {_loss_cause(job)}"
    return None


def _bound_cause(job: RobustJob, enough_samples: int | None) -> str:
    if enough_samples and enough_samples <= MOST_SAMPLES:
        return f"as it counts the error of sampling. Set learner.samples to auto, or to {enough_samples:_}."
    if enough_samples:
        return "and no number of samples is enough for values so far apart. Use learner.name=exact, or raise epsilon."
    if job.learner.name != "exact" and not isinstance(job.span, str):
        return f"as the values lie farther apart than span ({job.span:g}) says. Raise it, or set it to halving."
    if job.trains_a_network():
        return "as the critic's values lie too far apart for the discount. Set span=halving, and raise learner.steps."
    return "as the gain depends on the start, or rewards of very different sizes leave it few digits. Raise epsilon."


def _loss_cause(job: RobustJob) -> str:
    if job.training_radius != job.uncertainty.radius:
        return "as it trusts the model and is scored on the whole set. Set learner.robust=true."
    if job.trains_a_network():
        return "as ppo has not learned the best one. Raise learner.steps, or use learner.name=model-based."
    return "as the samples misled it. Raise learner.samples, or use learner.name=exact."
