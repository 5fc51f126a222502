"""Train robust PPO: iterate, halve 1 - discount while the critic asks for it, log and checkpoint."""

import functools
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.schedules.scheduler import Scheduler

from raykiln.engines.rl.algorithm import built, learner_of, module_of
from raykiln.engines.rl.arrays import gather, set_rate
from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.loop import TaskLoop, naming_step
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.engines.tasks.saved import Saved
from raykiln.errors import Diverged
from raykiln.kinds.robust_rl.ppo.learner import RobustPpo, configure
from raykiln.kinds.robust_rl.ppo.nature import Nature
from raykiln.kinds.robust_rl.ppo.runner import WEIGHT_STREAM
from raykiln.kinds.robust_rl.ppo.task import Task
from raykiln.kinds.robust_rl.problem import Learned
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.reduction import FIRST_DISCOUNT, discount_for, epsilon_of, known_span
from raykiln.kinds.robust_rl.trained import Controller
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Journal, Progress

logger = logging.getLogger(__name__)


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

    with TaskLoop(attempt, journal) as loop, built(configure(task), attempt.placement) as algorithm:
        learner = learner_of(algorithm)
        algorithm.task, algorithm.discount, algorithm.done = task, discount, done
        _begin(algorithm, saved.arrays if saved else {})
        journal.set_progress(Progress(done, last))
        for step in range(done + 1, last + 1):
            started = time.monotonic()
            if span is None and (1 - discount) * found > epsilon:
                algorithm.discount = discount = (1 + discount) / 2
            _anneal(learner, task, (step - 1) / max(1, last - 1))
            with naming_step(step):
                figures, policy = _train(algorithm), _policy(learner, task)
            found, seconds = figures["value_span"], time.monotonic() - started
            speed = job.learner.batch / seconds
            journal.log(
                step, {f"train/{name}": value for name, value in figures.items()} | {"perf/steps_per_second": speed}
            )
            shown = {"reward per step": figures["reward_per_step"], "steps/s": speed}
            state = functools.partial(_saved, Controller(job, problem, policy), algorithm, found)
            loop.end_step(Progress(step, last, (last - step) * seconds, shown), state)
        report = {"epsilon": epsilon, "discount": discount, "span": found if span is None else span, "span_is": source}
        report |= {"loss_bound": (1 - discount) * found, "loss_bound_is": "a diagnostic"}
        return Learned(_policy(learner, task), last, report)


def _train(algorithm: RobustPpo) -> dict[str, float]:
    try:
        algorithm.train()
    except ValueError as error:
        # RLlib skips a gradient that is not finite, and torch refuses a distribution that is not.
        if "to satisfy the constraint" not in str(error):
            raise
        raise Diverged("Training diverged: the policy's outputs are not finite. Lower learner.lr.") from error
    return {name: float(value) for name, value in algorithm.figures.items()}


def _anneal(learner: Any, task: Task, progress: float) -> None:
    settings = task.job.learner
    set_rate(learner, settings.lr * (1 - 0.9 * progress))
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


def _saved(controller: Controller, algorithm: RobustPpo, value_span: float) -> Saved:
    """A model that can be used as it is, and what the learner, nature and the environments need to go on."""
    learner, nature = learner_of(algorithm), algorithm.nature
    tensors = {f"module.{name}": tensor for name, tensor in module_of(learner).state_dict().items()}
    for index, moments in learner.get_optimizer().state_dict()["state"].items():
        tensors |= {f"adam.{index}.{name}": tensor for name, tensor in moments.items()}
    model, arrays = controller.saved(), {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    arrays |= {"nature.places": nature.places, "nature.gains": nature.gains}
    for index, state in enumerate(gather(algorithm, lambda runner: runner.states())):
        arrays |= {f"env.{index}.{name}": array for name, array in state.items()}
    return Saved(model.values | {"discount": algorithm.discount, "value_span": value_span}, {**model.arrays, **arrays})


def _begin(algorithm: RobustPpo, arrays: Mapping[str, np.ndarray]) -> None:
    """From a checkpoint's arrays, or from none."""
    task, learner, parts = algorithm.task, learner_of(algorithm), dict[str, dict[str, np.ndarray]]()
    for name, array in arrays.items():
        owner, _, rest = name.rpartition(".") if name.startswith(("adam.", "env.")) else name.partition(".")
        parts.setdefault(owner, {})[rest] = array

    def tensors(owner: str) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(array) for name, array in parts[owner].items()}

    module, optimiser, job = module_of(learner), learner.get_optimizer(), task.job
    if arrays:
        module.load_state_dict(tensors("module"))
        moments = {int(owner.removeprefix("adam.")): tensors(owner) for owner in parts if owner.startswith("adam.")}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
    else:
        torch.manual_seed(int(random_stream(job.seed, WEIGHT_STREAM).integers(2**63)))
        module.actor.restart()
        module.critic.restart()
    known = parts.get("nature", {"places": np.zeros((0, len(job.training_ranges))), "gains": np.zeros(0)})
    algorithm.nature = nature = Nature(job.uncertainty.tail, **known)
    step, states = algorithm.next_steps().start, [parts.get(f"env.{index}", {}) for index in range(job.learner.envs)]
    if not all(gather(algorithm, lambda runner: runner.begin(task, nature, step, states))):
        logger.warning("The simulator did not repeat its episodes from their seeds, so this run leaves its old curve.")
