"""Score a policy on the model as it is, and on a grid of perturbed ones."""

import logging
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.parallel_map import ParallelMap, random_stream
from raykiln.kinds.robust_rl.envs.continuing import GymSystem, greedy
from raykiln.kinds.robust_rl.envs.simulators import nominal_value
from raykiln.kinds.robust_rl.problem import Problem, load_mdp, uncertainty_set
from raykiln.kinds.robust_rl.ranges import corners, is_inside
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.iteration import solve_policy

logger = logging.getLogger(__name__)

Policy = np.ndarray | Network
_ROLLOUT_STREAM = 1 << 32


def evaluate(job: RobustJob, problem: Problem, policy: Policy, parallel_map: ParallelMap) -> dict[str, Any]:
    grid = job.grid()
    points = [{}, *([{"radius": job.uncertainty.radius}] if problem.model else corners(job.uncertainty.ranges)), *grid]
    distinct = [point for index, point in enumerate(points) if point not in points[:index]]
    scored = parallel_map(_score, (job, problem, policy), distinct)
    # All points get the same random numbers, so a point whose rollouts repeat the nominal ones has changed nothing.
    perturbed = len({score.pop("checksum", None) for score in scored}) > 1
    scores = [scored[distinct.index(point)] for point in points]
    curve: list[dict[str, Any]] = [
        {"at": point, **score} for point, score in zip(grid, scores[len(points) - len(grid) :], strict=True)
    ]
    result: dict[str, Any] = {}
    if problem.model:
        result = {"robust_gain": scores[1]["gain"], "robust_gain_is": "exact"}
    elif job.uncertainty.ranges:
        least = min(score["gain"] for score in scores if score["inside"])
        result = {"robust_gain": least, "robust_gain_is": "the worst of the simulated points inside the ranges"}
        if outside := [point["gain"] for point in curve if not point["inside"]]:
            result["outside_gain"] = min(outside)
    elif perturbed:
        least = min(score["gain"] for score in scores)
        result = {"robust_gain": least, "robust_gain_is": "the worst of the simulated points"}
    elif grid:
        logger.warning("No point of evaluation.perturb changed the rollouts, so there is no robust_gain. Give others.")
    result["nominal_gain"] = scores[0]["gain"]
    # A policy that keeps to one part of the model has a gain for each start, and huge rewards may cancel.
    for name, score in zip(("nominal_gain_is", "robust_gain_is"), scores, strict=False):
        if "gain_at_most" in score:
            result[name] = f"a lower bound; from the best start it is at most {score['gain_at_most']:.9g}"
    if curve:
        worst = min(curve, key=lambda each: each["gain"])
        result |= {"worst_case_gain": worst["gain"], "worst_case_at": worst["at"]}
    return result | {"curve": curve}


def _score(shared: tuple[RobustJob, Problem, Policy], point: Mapping[str, float]) -> dict[str, float]:
    job, problem, policy = shared
    if isinstance(policy, Network):
        return _roll_out(job, policy, point)
    changes = {name: value for name, value in point.items() if name != "radius"}
    model = load_mdp(job.env, changes) if changes or problem.model is None else problem.model
    solution = solve_policy(policy, model, uncertainty_set(job.uncertainty, problem.cost, point.get("radius", 0.0)))
    return {"gain": solution.least_gain} | ({} if solution.exact else {"gain_at_most": solution.most_gain})


def _is_inside(job: RobustJob, point: Mapping[str, float]) -> bool:
    ranges, unchanged = job.uncertainty.ranges, GymSystem(job.env).env.unwrapped
    return is_inside(point, ranges, {name: nominal_value(job.env, unchanged, name) for name in (*point, *ranges)})


def _roll_out(job: RobustJob, network: Network, point: Mapping[str, float]) -> dict[str, float]:
    """Every point gets the same random numbers, so that the differences between points are less noisy."""
    settings = job.evaluation
    systems = [GymSystem(job.env, point) for _ in range(settings.episodes)]
    seen = [system.restart(random_stream(job.seed, _ROLLOUT_STREAM, index)) for index, system in enumerate(systems)]
    totals, checksum = np.zeros(len(systems)), 0
    for step in range(-settings.burn_in, settings.steps):
        for index, action in enumerate(greedy(network(np.stack(seen)), systems[0].action_space)):
            systems[index].failures *= step > 0
            seen[index], reward = systems[index].step(action)
            totals[index] += reward * (step >= 0)
        checksum = zlib.crc32(np.concatenate([*seen, totals]).tobytes(), checksum)
    gains = totals / settings.steps
    return {
        **({"inside": _is_inside(job, point)} if job.uncertainty.ranges else {}),
        "gain": float(gains.mean()),
        "standard_error": float(gains.std(ddof=1) / len(gains) ** 0.5),
        "failures_per_step": sum(system.failures for system in systems) / (len(systems) * settings.steps),
        "checksum": checksum,
    }
