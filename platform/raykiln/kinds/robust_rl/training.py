"""Run a `robust-rl` job on its workers: learn, evaluate, and report."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from raykiln.kinds.robust_rl.evaluation import evaluate
from raykiln.kinds.robust_rl.planning import plan_policy
from raykiln.kinds.robust_rl.problem import Learned, Problem, uncertainty_set
from raykiln.kinds.robust_rl.ranges import Ranges
from raykiln.kinds.robust_rl.report import BASELINES, CURVE_FILE
from raykiln.kinds.robust_rl.settings import MOST_SAMPLES, RobustJob
from raykiln.kinds.robust_rl.tabular.iteration import Iterate, Unsettled, solve_average
from raykiln.kinds.robust_rl.trained import Controller
from raykiln.sdk import Attempt, Journal, ParallelMap, Progress, Saved, TaskLoop, model_folder, run_on_crew

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_LISTED_STATES = 100
_ROUNDING = 1e-13


def run(attempt: Attempt[RobustJob]) -> dict[str, Any]:
    return run_on_crew(f"{__name__}:train", attempt)


def train(attempt: Attempt[RobustJob], parallel_map: ParallelMap) -> dict[str, Any]:
    job, (problem, _) = attempt.job, attempt.data
    with attempt.journal() as journal:
        if job.trains_a_network():
            from raykiln.kinds.robust_rl.ppo.learning import learn

            learned = learn(attempt, journal)
        else:
            learned = _plan(attempt, journal, parallel_map)
        journal.set_progress(Progress(learned.step, learned.step))
        Controller(job, problem, learned.policy).saved().write(model_folder(attempt.folder))
        scores = evaluate(job, problem, learned.policy, parallel_map)
        curve = scores.pop("curve")
        attempt.folder.artifacts.write_json(CURVE_FILE, curve)
        result = scores | learned.report | _shortfall(job, problem, learned, scores)
        if reason := why_missed(job, result, learned.enough_samples):
            result["epsilon_missed"] = reason
            logger.warning("The run missed its epsilon: %s", reason)
        curves, baselines = {"": curve}, {}
        for child, folder in attempt.children.items():
            record, curves[f"{child}_"] = folder.record(), folder.artifacts.read_json(CURVE_FILE)
            gains = {
                name: value for name, value in (record.result or {}).items() if name in scores and name.endswith("gain")
            }
            result |= {f"{child}_run": record.id} | {f"{child}_{name}": value for name, value in gains.items()}
            baselines[BASELINES[child]] = gains
        result |= {"baselines": baselines} if baselines else {}
        journal.log(learned.step, {name: value for name, value in result.items() if name.endswith("gain")})
        if curve:
            _log_curves(journal, learned.step, curves, job.uncertainty.ranges)
    if isinstance(learned.policy, np.ndarray) and len(learned.policy) <= _LISTED_STATES:
        result["policy"] = learned.policy.tolist()
    return result


def _plan(attempt: Attempt[RobustJob], journal: Journal, parallel_map: ParallelMap) -> Learned:
    start, last_excess = None, math.inf
    if attempt.checkpoint:
        saved = Saved.read(attempt.checkpoint.store)
        start = Iterate(saved.arrays["values"], saved.values["discount"], attempt.checkpoint.step)

    def watch(now: Iterate, excess: float) -> None:
        nonlocal last_excess
        # A small model makes thousands of sweeps a second, so only some are logged.
        if now.sweeps % (1 << max(0, now.sweeps.bit_length() - 7)) == 0:
            journal.log(now.sweeps, {"train/residual_over_tolerance": excess, "train/discount": now.discount})
        left = math.log(excess) / math.log(last_excess / excess) if excess < last_excess else now.sweeps
        last_excess = excess
        loop.end_step(Progress(now.sweeps, now.sweeps + 1 + round(left)), functools.partial(_saved, now))

    with TaskLoop(attempt, journal, holds_model=False, look_seconds=_LOOK_SECONDS) as loop:
        learned = plan_policy(attempt.job, attempt.data[0], parallel_map, start, watch)
        assert learned.iterate is not None
        loop.save(learned.iterate.sweeps, functools.partial(_saved, learned.iterate))
        return learned


def _saved(now: Iterate) -> Saved:
    return Saved({"discount": now.discount}, {"values": now.values})


def _shortfall(job: RobustJob, problem: Problem, learned: Learned, scores: dict[str, Any]) -> dict[str, float]:
    """What the policy really loses, where the true model is there to say."""
    if problem.model is None:
        return {}
    gain = scores["robust_gain"]
    if job.learner.name == "exact" and job.learner.robust:
        return {"best_gain": gain, "loss": 0.0}
    try:
        best = solve_average(problem.model, uncertainty_set(job.uncertainty, problem.cost))
    except Unsettled as error:
        logger.warning("The best gain is unknown. %s", error)
        return {}
    if not best.exact:
        logger.warning("The best gain is only known to be from %.9g to %.9g.", best.least_gain, best.most_gain)
        return {}
    loss = 0.0 if np.array_equal(best.policy, np.asarray(learned.policy)) else best.least_gain - gain
    return {"best_gain": best.least_gain, "loss": loss if loss > _ROUNDING * abs(gain) else 0.0}


def _log_curves(journal: Journal, step: int, curves: dict[str, list[dict[str, Any]]], ranges: Ranges) -> None:
    """`curves` go by the prefix of their metrics."""
    from raykiln.kinds.robust_rl.pictures import draw_curves

    # MLflow's steps are whole numbers, so these go by the grid's index. The parameters are logged beside them.
    for index, point in enumerate(next(iter(curves.values()))):
        gains = {f"perturbed/{prefix}gain": each[index]["gain"] for prefix, each in curves.items()}
        gains |= {"perturbed/inside": float(point["inside"])} if "inside" in point else {}
        names = {
            "".join(each if each.isalnum() else "_" for each in name): value for name, value in point["at"].items()
        }
        journal.log(index, gains | {f"perturbed/at/{name}": value for name, value in names.items()})
    labelled = {BASELINES.get(prefix[:-1], "this run"): curve for prefix, curve in curves.items()}
    journal.log_picture(step, "perturbations", draw_curves(labelled, ranges))


def why_missed(job: RobustJob, result: Mapping[str, Any], enough_samples: int | None) -> str | None:
    """Why the run missed its epsilon, and what to change. `enough_samples` is given if sampling is the cause."""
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
