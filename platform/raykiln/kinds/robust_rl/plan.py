"""The quick check and the preflight of a `robust-rl` job."""

import difflib
import hashlib
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError, suggest
from raykiln.kinds.robust_rl.envs.examples import EXAMPLES, example
from raykiln.kinds.robust_rl.envs.files import unpacked_bytes
from raykiln.kinds.robust_rl.problem import Problem, load_cost, load_mdp, uncertainty_set
from raykiln.kinds.robust_rl.settings import LARGEST_RADIUS, RobustJob
from raykiln.kinds.robust_rl.tabular.iteration import Iterate, iterate
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.penalties import usual_range, without_penalties
from raykiln.kinds.robust_rl.tabular.reduction import discount_for, epsilon_of, known_span
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet
from raykiln.plugins.interface import Plan, Prepared
from raykiln.spec.imports import require_findable
from raykiln.storage.store import Store

_QUICK_BYTES, _QUICK_TRANSITIONS = 4 << 20, 500_000
_QUICK_WORK, _DEEP_WORK = 3_000_000, 200_000_000
"""Sweeps times transitions, for the search for two policies that differ."""
_MOST_STATES_FOR_PPO, _MOST_NUMBERS = 10_000, 2_000_000_000
_QUICK_SIMULATORS = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_NOT_TRIED = "Only `check --deep` and the run try this system, and tell whether its policies all tie."
_TIE = 1e-9
"""As a share of the rewards' range."""


def check(job: RobustJob) -> Plan:
    plan, env = _outline(job), job.env
    if env.id:
        from raykiln.kinds.robust_rl.envs.probe import tie_warnings

        return _with(plan, {}, tie_warnings(job) if _is_quick_to_play(job) else [_NOT_TRIED])
    if env.name:
        small = math.prod(example(env.name, env.params).shape()) <= _QUICK_TRANSITIONS
    else:
        small = not os.path.isfile(env.mdp or "") or unpacked_bytes(Path(env.mdp or "")) <= _QUICK_BYTES
    return _with_model(plan, job, _problem(job), _QUICK_WORK) if small else _with(plan, {}, [_NOT_TRIED])


def preflight(job: RobustJob, workers: int, cache: Store) -> Prepared:
    plan = _outline(job)
    if job.env.id:
        from raykiln.kinds.robust_rl.envs.endings import ending_warnings
        from raykiln.kinds.robust_rl.envs.probe import probe, seeding_warnings, tie_warnings

        scales = probe(job)
        _require_room(job, size := len(scales.observation_mean))
        warnings = [*tie_warnings(job), *ending_warnings(job.env, scales), *seeding_warnings(job.env)]
        facts = {"observation_size": size} | ({"whole_numbers": ", ".join(scales.whole)} if scales.whole else {})
        plan = _with(plan, facts | _reduction_facts(job, scales.reward_range), warnings)
        return Prepared(plan, str(size), (Problem(), scales), {"the size of the environment's observations": str(size)})
    problem, digest = _problem(job), hashlib.sha256()
    assert problem.model is not None
    for array in (*problem.model.arrays().values(), *([] if problem.cost is None else [problem.cost])):
        digest.update(np.ascontiguousarray(array).data)
    plan, fingerprint = _with_model(plan, job, problem, _DEEP_WORK), digest.hexdigest()[:16]
    return Prepared(plan, fingerprint, (problem, None), {job.env.mdp or "the model": fingerprint})


def _outline(job: RobustJob) -> Plan:
    """What the settings alone tell."""
    env, ranges = job.env, job.uncertainty.ranges
    extent = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in ranges.items())
    (_require_known if env.id else check_grid)(job)
    facts: dict[str, Any] = {
        "env": env.id or env.name or env.mdp,
        "uncertainty": extent or f"{job.uncertainty.set}, radius {job.uncertainty.radius:g}",
        "learner": job.learner.name + ", not robust" * (not job.learner.robust),
        "perturbations": len(job.grid()),
    }
    if job.has_robust_gain:
        return Plan(facts)
    return Plan(facts, ("With no evaluation.perturb there is no robust_gain, and nominal_gain rewards no robustness.",))


def _with(plan: Plan, facts: dict[str, Any], warnings: list[str]) -> Plan:
    return Plan(plan.facts | facts, (*plan.warnings, *warnings))


def _problem(job: RobustJob) -> Problem:
    model = load_mdp(job.env)
    if job.trains_a_network():
        if model.states > _MOST_STATES_FOR_PPO:
            advice = f"reads a state as a one-hot vector, and {model.states:,} states are too many. Use model-based."
            raise InputError.at("learner.name", f"ppo {advice}")
        _require_room(job, max(model.states, model.actions))
    return Problem(model, load_cost(job.uncertainty, model.states))


def _require_room(job: RobustJob, size: int) -> None:
    """`size` is that of the network's input or output."""
    widest = max([1, *job.learner.hidden])
    for key, numbers, what in (
        ("hidden", size * widest, f"a layer from {size:,} to {widest:,} units"),
        ("batch", max(size, widest) * job.learner.batch, f"{job.learner.batch:,} steps of {max(size, widest):,} each"),
    ):
        if numbers > _MOST_NUMBERS:
            raise InputError.at(f"learner.{key}", f"gives {numbers:,} numbers: {what}. Keep it to {_MOST_NUMBERS:,}.")


def _with_model(plan: Plan, job: RobustJob, problem: Problem, work: int) -> Plan:
    model, uncertainty = problem.model, uncertainty_set(job.uncertainty, problem.cost, job.training_radius)
    assert model is not None
    facts = {"states": model.states, "actions": model.actions, "transitions": len(model.successors)}
    if forbidden := int((~model.allowed).sum()):
        facts["forbidden_actions"] = forbidden
    if job.learner.name == "model-based" and not isinstance(job.learner.samples, str):
        facts["samples"] = job.learner.samples * model.rewards.size
    if job.trains_a_network():
        reduction = _reduction_facts(job, without_penalties(model, uncertainty).reward_range)
    else:
        reduction = _reduction_facts(job, usual_range(model), model)
    sweep = len(model.successors) + (0 if problem.cost is None else problem.cost.size)
    cause = why_all_tie(model, uncertainty, max(2, work // max(sweep, 1000)))
    return _with(plan, facts | reduction, [f"All policies tie: {cause}"] if cause else [])


def _reduction_facts(job: RobustJob, reward_range: float, model: Mdp | None = None) -> dict[str, Any]:
    epsilon, (span, source) = epsilon_of(job, reward_range), known_span(job, reward_range, model)
    if job.learner.name == "exact":
        return {"reward_range": reward_range}
    discount = (
        "found by halving" if span is None else f"{discount_for(epsilon, span):.8g}, from the {source} span {span:.4g}"
    )
    return {"reward_range": reward_range, "epsilon": epsilon, "discount": discount}


def check_grid(job: RobustJob) -> None:
    env, section, most = job.env, "evaluation.perturb", LARGEST_RADIUS[job.uncertainty.set]
    names = ["radius", *(EXAMPLES[env.name].model_fields if env.name else ())]
    for name, values in job.evaluation.perturb.items():
        if name not in names:
            raise InputError.at(f"{section}.{name}", f"the model has no such parameter. {suggest(name, names)}")
        for value in values:
            if name == "radius" and not 0 <= value <= most:
                raise InputError.at(
                    f"{section}.radius", f"{value:g} is out of {job.uncertainty.set}'s range. Give 0 to {most:g}."
                )
            if name != "radius" and env.name:
                shape = example(env.name, env.params).shape()[:2]
                if example(env.name, {**env.params, name: value}, section).shape()[:2] != shape:
                    raise InputError.at(
                        f"{section}.{name}", "changes the states or actions, so the policy would not fit. Remove it."
                    )


def _require_known(job: RobustJob) -> None:
    name = job.env.id or ""
    if job.env.is_import_path:
        require_findable(name, "env.id", installed_later=bool(job.env.pip))
    elif ":" not in name and not job.env.pip:
        from gymnasium import registry

        if name not in registry:
            near = difflib.get_close_matches(name, registry, n=1)
            advice = f"Did you mean {near[0]}?" if near else "For your own, give module:name."
            raise InputError.at("env.id", f"Gymnasium has no environment {name!r}. {advice}")


def _is_quick_to_play(job: RobustJob) -> bool:
    """The others run the user's code, or need packages that only the cluster may have."""
    from gymnasium import registry

    spec = None if job.env.pip else registry.get(job.env.id or "")
    return spec is not None and str(spec.entry_point).startswith(_QUICK_SIMULATORS)


class _OutOfSweeps(Exception):
    pass


def why_all_tie(model: Mdp, uncertainty: UncertaintySet, most_sweeps: int) -> str | None:
    """None if the best policy gains more than the worst, or if so many sweeps do not tell."""
    highest, allowed = float(model.rewards.max()), model.allowed
    if allowed.sum() == model.states:
        return "each state allows only one action. Give some state a second one."
    if not (scale := usual_range(model)):
        return f"every allowed action pays {highest:g}. Pay more for the outcomes that you want."

    def watch(now: Iterate, excess: float) -> None:
        if now.sweeps >= most_sweeps:
            raise _OutOfSweeps

    def worst_actions(returns: np.ndarray) -> np.ndarray:
        return np.where(allowed, returns, np.inf).argmin(axis=1)

    shifted, start = replace(model, rewards=model.rewards - highest), Iterate(np.zeros(model.states))
    for tolerance in (0.1 * scale, 1e-3 * scale, 0.1 * _TIE * scale):
        try:
            best = iterate(shifted, uncertainty, start, tolerance, watch)
            worst = iterate(shifted, uncertainty, start, tolerance, watch, worst_actions)
        except _OutOfSweeps:
            return None
        if best.least_gain - worst.most_gain > _TIE * scale or not (best.settled and worst.settled):
            return None
    if best.most_gain - worst.least_gain > _TIE * max(scale, abs(best.most_gain) * 1e-4):
        return None
    return (
        f"the best and the worst both gain {highest + best.most_gain:.6g} a step. The gain counts only what is paid "
        "again and again, so if the model has a final state, lead from it back to a start."
    )
