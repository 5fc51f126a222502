"""The actor, the critic, and one round of robust PPO.

What nature would take is subtracted from the rewards, and RLlib's GAE and PPO loss do the rest.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

from raykiln.engines.rl.algorithm import FiniteLosses, Perceptron, learner_of, module_of
from raykiln.engines.rl.arrays import gather, ppo_config, ppo_update, use_runner
from raykiln.engines.rl.network import ILLEGAL_LOGIT, Network
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.robust_rl.ppo.nature import Nature
from raykiln.kinds.robust_rl.ppo.runner import SHUFFLE_STREAM, SystemRunner
from raykiln.kinds.robust_rl.ppo.task import Task

_FIRST_LOG_SPREAD = -0.7
_REMEMBERED_EPISODES = 100
_PLACES = "places"


class ActorCritic(TorchRLModule, ValueFunctionAPI):  # type: ignore[misc]
    """Only the critic is told where in the ranges an episode is."""

    def setup(self) -> None:
        config, discrete = self.model_config, isinstance(self.action_space, spaces.Discrete)
        size, outputs = len(config["mean"]), int(self.action_space.n) if discrete else self.action_space.shape[0]
        self.register_buffer("mean", torch.tensor(config["mean"], dtype=torch.float32))
        self.register_buffer("spread", torch.tensor(config["spread"], dtype=torch.float32))
        self.actor = Perceptron(size, config["hidden"], outputs, last_gain=0.01)
        self.critic = Perceptron(size + config["parameters"], config["hidden"], 1, last_gain=0.01)
        self.log_spread = None if discrete else torch.nn.Parameter(torch.full((outputs,), _FIRST_LOG_SPREAD))
        forbidden = torch.zeros(size if config["forbidden"] else 0, outputs, dtype=torch.bool)
        forbidden[torch.tensor(config["forbidden"], dtype=torch.long).view(-1, 2).unbind(1)] = True
        self.register_buffer("forbidden", forbidden, persistent=False)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        outputs = self.actor((batch[Columns.OBS] - self.mean) / self.spread)
        if len(self.forbidden):
            outputs = outputs.masked_fill(self.forbidden[batch[Columns.OBS].argmax(dim=-1)], ILLEGAL_LOGIT)
        if self.log_spread is not None:
            outputs = torch.cat([outputs, self.log_spread.expand_as(outputs)], dim=-1)
        return {Columns.ACTION_DIST_INPUTS: outputs}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        inputs = [(batch[Columns.OBS] - self.mean) / self.spread, 2 * batch[_PLACES] - 1]
        return self.critic(torch.cat(inputs, dim=-1)).squeeze(-1)

    @torch.no_grad()
    def values(self, seen: np.ndarray, places: np.ndarray) -> np.ndarray:
        batch = {Columns.OBS: self.mean.new_tensor(seen), _PLACES: self.mean.new_tensor(places)}
        return self.compute_values(batch).numpy(force=True)

    def frozen_actor(self) -> Network:
        """With the standardisation folded into its first layer."""
        (weight, bias), *others = self.actor.frozen("learner.lr").layers
        weight = weight / self.spread.numpy(force=True)[:, None]
        return Network(((weight, bias - self.mean.numpy(force=True) @ weight), *others))


def robust_targets(
    task: Task, steps: Mapping[str, np.ndarray], module: ActorCritic, discount: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The critic's values of the steps, its targets for them, and the span of its values."""
    places, radius = steps["places"], task.job.training_radius
    values, then = module.values(steps["seen"], places), module.values(steps["then"], places)
    if task.model:
        everywhere = module.values(np.eye(task.model.states, dtype=np.float32), np.zeros((task.model.states, 0)))
    elif places.size:  # Between two simulators the values also differ by their gains, which is no part of the span.
        everywhere = module.values(steps["then"], np.broadcast_to(places.mean(axis=0), places.shape).copy())
    else:  # The batch's worst state stands in for the worst of all, which is optimistic.
        everywhere = np.append(values, then)
    if task.draws_twice:
        gap = then - module.values(steps["other"], places)
        taken = gap / 2 + radius * np.abs(gap)
    else:
        taken = radius * (then - everywhere.min())
    cut = steps["cut"].astype(np.float32)
    rewards = (steps["rewards"] - task.scales.reward_mean) / task.reward_unit + discount * (cut * then - taken)
    targets = compute_value_targets(values, rewards, cut, 0 * cut, discount, task.gae_lambda)
    return values, targets, float(np.ptp(everywhere)) * task.reward_unit


class FiniteLearner(FiniteLosses, PPOTorchLearner):  # type: ignore[misc]
    pass


class RobustPpo(PPO):  # type: ignore[misc]
    """Each `train()` is iteration number `done`, from 0, and leaves its `figures`."""

    task: Task
    nature: Nature
    discount: float
    done: int

    def next_steps(self) -> range:
        """Of each environment."""
        count = math.ceil(self.task.job.learner.batch / self.task.job.learner.envs)
        return range(self.done * count, (self.done + 1) * count)

    def training_step(self) -> None:
        job, module = self.task.job, module_of(learner_of(self))
        spread = 0.0 if module.log_spread is None else module.log_spread.exp().numpy(force=True)
        request = {"policy": module.frozen_actor(), "spread": spread, "nature": self.nature, "steps": self.next_steps()}
        fragments, finished = zip(*gather(self, lambda runner: runner.sample(**request)), strict=True)
        steps = {name: np.concatenate([each[name] for each in fragments]) for name in fragments[0]}

        values, targets, span = robust_targets(self.task, steps, module, self.discount)
        columns = {Columns.OBS: steps["seen"], Columns.ACTIONS: steps["actions"], _PLACES: steps["places"].astype("f")}
        random = random_stream(job.seed, SHUFFLE_STREAM, self.done)
        [result] = ppo_update(self, columns, values, targets, job.learner.epochs, job.learner.minibatch, random)

        losses = result[DEFAULT_MODULE_ID]
        self.figures = {"reward_per_step": steps["rewards"].mean(), "discount": self.discount, "value_span": span}
        self.figures |= {"critic_loss": losses["vf_loss"].peek(), "entropy": losses["entropy"].peek()}
        if job.training_ranges:
            for place, gain in (episode for each in finished for episode in each):
                self.nature = self.nature.after(place, gain, max(_REMEMBERED_EPISODES, job.learner.envs))
        if len(worst := self.nature.worst()):
            self.figures["tail_gain"] = self.nature.gains[worst].mean()
        self.done += 1


def configure(task: Task) -> PPOConfig:
    settings, scales, system = task.job.learner, task.scales, task.system()
    config = ppo_config(RobustPpo, settings.lr, settings.clip, 0.0).learners(learner_class=FiniteLearner)
    use_runner(config, SystemRunner, system.observation_size, system.action_space)
    system.close()
    model = {
        "hidden": settings.hidden,
        "forbidden": np.argwhere(~task.model.allowed).tolist() if task.model else [],
        "parameters": len(task.job.training_ranges),
        "mean": scales.observation_mean.tolist(),
        "spread": scales.observation_spread.tolist(),
    }
    return config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config=model))
