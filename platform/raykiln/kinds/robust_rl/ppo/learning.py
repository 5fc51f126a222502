"""Train robust PPO: iterate, halve 1 - discount while the critic asks for it, log and checkpoint."""

import functools
import math
import time
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.schedules.scheduler import Scheduler

from raykiln.engines.rl.algorithm import built, learner_of, module_of
from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.loop import TaskLoop, naming_step
from raykiln.engines.tasks.saved import Saved
from raykiln.errors import Diverged
from raykiln.kinds.robust_rl.ppo.config import Task, configure
from raykiln.kinds.robust_rl.problem import Learned
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.reduction import FIRST_DISCOUNT, discount_for, epsilon_of, known_span
from raykiln.kinds.robust_rl.trained import Controller
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Journal, Progress


def learn(attempt: Attempt[RobustJob], journal: Journal) -> Learned:
    job, (problem, scales) = attempt.job, attempt.data
    task = Task.of(job, problem.model, scales)
    scale = task.scales.reward_range
    epsilon, (span, source) = epsilon_of(job, scale), known_span(job, scale)
    saved = Saved.read(attempt.checkpoint.store) if attempt.checkpoint else None
    done, last = attempt.checkpoint.step if attempt.checkpoint else 0, math.ceil(job.learner.steps / job.learner.batch)
    discount, found = FIRST_DISCOUNT if span is None else discount_for(epsilon, span), 0.0
    if saved:
        discount, found = saved.values["discount"], saved.values["value_span"]

    config = configure(task, discount, done, attempt.placement.workers)
    with TaskLoop(attempt, journal) as loop, built(config, attempt.placement) as algorithm:
        learner = learner_of(algorithm)
        if saved:
            _restore(algorithm, learner, saved)
        journal.set_progress(Progress(done, last))
        for step in range(done + 1, last + 1):
            started = time.monotonic()
            if span is None and (1 - discount) * found > epsilon:
                learner.set_discount(discount := (1 + discount) / 2)
            _anneal(learner, task, (step - 1) / max(1, last - 1))
            with naming_step(step):
                losses, policy = _train(algorithm), _policy(learner, task)
            found, seconds = learner.robust.value_span * task.reward_unit, time.monotonic() - started
            reward = task.scales.reward_mean + learner.robust.mean_reward * task.reward_unit
            figures = {"reward_per_step": reward, "discount": discount, "value_span": found}
            figures |= {"critic_loss": losses["vf_loss"], "entropy": losses["entropy"]}
            speed = job.learner.batch / seconds
            journal.log(
                step, {f"train/{name}": value for name, value in figures.items()} | {"perf/steps_per_second": speed}
            )
            progress = Progress(step, last, (last - step) * seconds, {"reward per step": reward, "steps/s": speed})
            controller = Controller(job, problem, policy)
            loop.end_step(progress, functools.partial(_saved, controller, learner, discount, found))
        report = {"epsilon": epsilon, "discount": discount, "span": found if span is None else span, "span_is": source}
        report |= {"loss_bound": (1 - discount) * found, "loss_bound_is": "a diagnostic"}
        return Learned(_policy(learner, task), last, report)


def _train(algorithm: Any) -> dict[str, float]:
    try:
        return dict(algorithm.train()["learners"][DEFAULT_MODULE_ID])
    except ValueError as error:
        # RLlib skips a gradient that is not finite, and torch refuses a distribution that is not.
        if "to satisfy the constraint" not in str(error):
            raise
        raise Diverged("Training diverged: the policy's outputs are not finite. Lower learner.lr.") from error


def _anneal(learner: Any, task: Task, progress: float) -> None:
    """RLlib's own schedules count the steps of one Algorithm, and so would start again at a resume."""
    settings = task.job.learner
    for group in learner.get_optimizer().param_groups:
        group["lr"] = settings.lr * (1 - 0.9 * progress)
    # The first values are myopic. A policy that commits to them never samples the actions that prove better.
    entropy = (0.2 * 0.05**progress if task.model else 0.0) if settings.entropy == "auto" else settings.entropy
    learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = Scheduler(
        fixed_value_or_schedule=entropy, framework="torch", device=learner.device
    )


def _policy(learner: Any, task: Task) -> np.ndarray | Network:
    network = module_of(learner).frozen_actor()
    if task.model is None:
        return network
    return np.where(task.model.allowed, network(np.eye(task.model.states, dtype=np.float32)), -np.inf).argmax(axis=1)


def _saved(controller: Controller, learner: Any, discount: float, value_span: float) -> Saved:
    """A model that can be used as it is, and what the learner needs to go on."""
    tensors = {f"module.{name}": tensor for name, tensor in module_of(learner).state_dict().items()}
    for index, moments in learner.get_optimizer().state_dict()["state"].items():
        tensors |= {f"adam.{index}.{name}": tensor for name, tensor in moments.items()}
    model, arrays = controller.saved(), {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    return Saved(model.values | {"discount": discount, "value_span": value_span}, {**model.arrays, **arrays})


def _restore(algorithm: Any, learner: Any, saved: Saved) -> None:
    weights: dict[str, torch.Tensor] = {}
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for name, array in saved.arrays.items():
        owner, _, rest = name.partition(".")
        if owner == "module":
            weights[rest] = torch.tensor(array)
        elif owner == "adam":
            index, _, moment = rest.partition(".")
            moments.setdefault(int(index), {})[moment] = torch.tensor(array)
    module_of(learner).load_state_dict(weights)
    optimiser = learner.get_optimizer()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
    # `sync_weights` would be ignored: a runner takes only weights whose update count is higher than its own.
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.module.load_state_dict(weights))
