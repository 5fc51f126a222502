"""The quick check and the preflight of a `robust-rl` job."""

import difflib
import hashlib
import math
import os
from typing import Any

import numpy as np

from raykiln.errors import InputError, suggest
from raykiln.kinds import Plan, Prepared
from raykiln.kinds.robust_rl.envs.examples import EXAMPLES, example
from raykiln.kinds.robust_rl.envs.finite import load_cost, load_mdp
from raykiln.kinds.robust_rl.problem import Problem
from raykiln.kinds.robust_rl.settings import LARGEST_RADIUS, RobustJob
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.reduction import discount_for, epsilon_of, known_span
from raykiln.runs.store import Store
from raykiln.spec.imports import require_findable

_QUICK_BYTES, _QUICK_TRANSITIONS = 4 << 20, 500_000
_MOST_STATES_FOR_PPO = 10_000


def check(job: RobustJob) -> Plan:
    env, warnings = job.env, []
    facts: dict[str, Any] = {
        "env": env.id or env.name or env.mdp,
        "uncertainty": f"{job.uncertainty.set}, radius {job.uncertainty.radius:g}",
        "learner": job.learner.name + ", not robust" * (not job.learner.robust),
        "perturbations": len(job.grid()),
    }
    if env.id:
        _require_known(job)
        if not job.evaluation.perturb:
            warnings.append("With no evaluation.perturb, robust_gain is only the gain on the simulator as it is.")
        return Plan(facts, tuple(warnings))
    _check_grid(job)
    if env.name:
        small = math.prod(example(env.name, env.params).shape()) <= _QUICK_TRANSITIONS
    else:
        small = not os.path.isfile(env.mdp or "") or os.path.getsize(env.mdp or "") <= _QUICK_BYTES
    return Plan(facts | (_model_facts(job, _problem(job).model) if small else {}))


def preflight(job: RobustJob, workers: int, cache: Store) -> Prepared:
    quick = check(job)
    if job.env.id:
        from raykiln.kinds.robust_rl.envs.probe import probe

        scales = probe(job)
        facts = {"observation_size": len(scales.observation_mean), **_reduction_facts(job, scales.reward_range)}
        size = str(len(scales.observation_mean))
        parts = {"the size of the environment's observations": size}
        return Prepared(Plan(quick.facts | facts, quick.warnings), size, (Problem(), scales), parts)
    problem, digest = _problem(job), hashlib.sha256()
    assert problem.model is not None
    for array in (*problem.model.arrays().values(), *([] if problem.cost is None else [problem.cost])):
        digest.update(np.ascontiguousarray(array).data)
    plan, fingerprint = Plan(quick.facts | _model_facts(job, problem.model)), digest.hexdigest()[:16]
    return Prepared(plan, fingerprint, (problem, None), {job.env.mdp or "the model": fingerprint})


def _problem(job: RobustJob) -> Problem:
    model = load_mdp(job.env)
    if job.trains_a_network() and model.states > _MOST_STATES_FOR_PPO:
        advice = f"reads a state as a one-hot vector, and {model.states:,} states are too many. Use model-based."
        raise InputError.at("learner.name", f"ppo {advice}")
    return Problem(model, load_cost(job.uncertainty, model.states))


def _model_facts(job: RobustJob, model: Mdp | None) -> dict[str, Any]:
    assert model is not None
    facts = {"states": model.states, "actions": model.actions, "transitions": len(model.successors)}
    if job.learner.name == "model-based":
        facts["samples"] = job.learner.samples * model.rewards.size
    return facts | _reduction_facts(job, model.reward_range)


def _reduction_facts(job: RobustJob, reward_range: float) -> dict[str, Any]:
    epsilon, (span, source) = epsilon_of(job, reward_range), known_span(job, reward_range)
    if job.learner.name == "exact":
        return {"reward_range": reward_range}
    discount = (
        "found by halving" if span is None else f"{discount_for(epsilon, span):.8g}, from the {source} span {span:.4g}"
    )
    return {"reward_range": reward_range, "epsilon": epsilon, "discount": discount}


def _check_grid(job: RobustJob) -> None:
    env, section, most = job.env, "evaluation.perturb", LARGEST_RADIUS.get(job.uncertainty.set, math.inf)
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
