"""The job and the problem on which a trained policy is scored, once the user has changed some settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.continuing import GymSystem
from raykiln.kinds.robust_rl.evaluation import Policy
from raykiln.kinds.robust_rl.plan import check_grid
from raykiln.kinds.robust_rl.problem import Problem, load_cost, load_mdp
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.plugins.options import with_changes

_SOURCES = {"mdp", "name", "id"}
_SCORED = {*_SOURCES, "params", "failure_penalty", "action_noise"}


def under(job: RobustJob, problem: Problem, policy: Policy, changes: Mapping[str, Any]) -> tuple[RobustJob, Problem]:
    """`changes` are sections of a job. They are merged into the run's, but a new grid replaces the old one."""
    if not changes:
        return job, problem
    env, uncertainty = changes.get("env", {}), changes.get("uncertainty", {})
    for key in sorted(env.keys() & type(job.env).model_fields.keys() - _SCORED):
        raise InputError.at(f"env.{key}", "has no part in the score. Remove it.")
    if isinstance(policy, Network):
        return _simulated(job, changes), problem
    if env.get("id"):
        raise InputError.at("env.id", "names a simulator, and this policy is for a finite model. Give env.mdp.")
    # How the policy was found no longer matters, so it rules out no set.
    values = job.model_dump(include={"kind", "seed", "uncertainty", "evaluation"})
    values["learner"] = {"name": "exact"}
    values["env"] = {} if (is_other := env.keys() & _SOURCES) else job.env.model_dump(include=_SCORED)
    if is_other or "perturb" in changes.get("evaluation", {}):
        values["evaluation"]["perturb"] = {}
    if uncertainty.get("set", "wasserstein") != "wasserstein":
        values["uncertainty"]["cost"] = None
    new = with_changes(RobustJob, values, changes)
    check_grid(new)
    assert problem.model is not None
    model = _fitting(load_mdp(new.env), problem.model, policy) if env else problem.model
    keeps_cost = (new.uncertainty.set, new.uncertainty.cost) == (job.uncertainty.set, job.uncertainty.cost)
    return new, Problem(model, problem.cost if keeps_cost else load_cost(new.uncertainty, model.states))


def _fitting(model: Mdp, trained_on: Mdp, policy: np.ndarray) -> Mdp:
    if (model.states, model.actions) != (trained_on.states, trained_on.actions):
        sizes = (f"{each.states:,} states and {each.actions:,} actions" for each in (model, trained_on))
        raise InputError.at("env", "has {}, and the policy is for {}. Give a model of that size.".format(*sizes))
    for state in np.flatnonzero(~model.allowed[np.arange(model.states), policy]):
        raise InputError.at(
            "env", f"forbids action {policy[state]} in state {state}, which the policy takes. Allow it."
        )
    return model


def _simulated(job: RobustJob, changes: Mapping[str, Any]) -> RobustJob:
    if changes.get("uncertainty"):
        raise InputError.at(
            "uncertainty", "only guides the training on a simulator. Change evaluation.perturb instead."
        )
    if changes.get("env", {}).keys() & (_SOURCES - {"id"}):
        raise InputError.at("env", "names a finite model, and this policy is for a simulator. Change env.params.")
    values = job.model_dump(include={"kind", "seed", "uncertainty", "evaluation", "learner"})
    if "perturb" in changes.get("evaluation", {}):
        values["evaluation"]["perturb"] = {}
    values["env"] = job.env.model_dump(include=_SCORED)
    new = with_changes(RobustJob, values, changes)
    before, after = GymSystem(job.env), GymSystem(new.env)
    if (before.observation_size, before.action_space) != (after.observation_size, after.action_space):
        sizes = (
            f"{each.observation_size} observed numbers and the actions {each.action_space}" for each in (after, before)
        )
        raise InputError.at("env", "has {}, and the policy is for {}. Keep those as they were.".format(*sizes))
    return new
