"""Responses by RLlib's PPO."""

import functools
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

from raykiln.engines.rl.algorithm import FiniteLosses, Perceptron, module_of
from raykiln.engines.rl.arrays import ppo_config, ppo_update, set_rate, tensors
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.oracles.base import GUIDE, MaskedModule, Responder, forward_kl
from raykiln.kinds.psro.play import Steps
from raykiln.kinds.psro.settings import OracleSettings

HINTS = "hints"


class Choice:
    """What PPO's loss asks of a distribution. torch's own takes a logsumexp, which masked logits slow down."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits

    @classmethod
    def from_logits(cls, logits: torch.Tensor) -> "Choice":
        return cls(logits)

    @functools.cached_property
    def _logs(self) -> torch.Tensor:
        return self._logits.log_softmax(dim=-1)

    def logp(self, actions: torch.Tensor) -> torch.Tensor:
        return self._logs.gather(-1, actions[:, None]).squeeze(-1)

    def entropy(self) -> torch.Tensor:
        return -(self._logits.softmax(dim=-1) * self._logs).sum(dim=-1)


class ActorCritic(MaskedModule, ValueFunctionAPI):  # type: ignore[misc]
    def setup(self) -> None:
        super().setup()
        self.action_dist_cls = Choice
        inputs = self.observation_space.shape[0] + self.model_config["hints"]
        self.critic = Perceptron(inputs, self.model_config["hidden"], 1, last_gain=0.1)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self.critic(torch.cat([batch[Columns.OBS], batch[HINTS]], dim=-1)).squeeze(-1)


class GuidedPpoLearner(FiniteLosses, PPOTorchLearner):  # type: ignore[misc]
    beta = 0.0

    def compute_loss_for_module(self, *, batch: dict[str, Any], fwd_out: dict[str, Any], **others: Any) -> torch.Tensor:
        loss = super().compute_loss_for_module(batch=batch, fwd_out=fwd_out, **others)
        return loss + self.beta * forward_kl(batch[GUIDE], fwd_out[Columns.ACTION_DIST_INPUTS]) if self.beta else loss


class PpoResponder(Responder, PPO):  # type: ignore[misc]
    def learn(self, steps: Steps) -> None:
        settings, module = self.lesson.settings, module_of(self.learner)
        columns = self.columns(steps) | {HINTS: steps.hints}
        with torch.no_grad():
            values = module.compute_values(tensors(self, columns)).numpy(force=True)
        ends = steps.last.astype(np.float32)
        targets = compute_value_targets(
            values, columns[Columns.REWARDS], ends, 0 * ends, settings.discount, settings.gae_lambda
        )
        set_rate(self.learner, settings.lr * (1 - self.lesson.lr_fall * min(1, self.steps_done / settings.steps)))
        random = random_stream(*self.lesson.key, self.steps_done)
        ppo_update(self, columns, values, targets, settings.epochs, settings.minibatch, random)


def configure(settings: OracleSettings, hint_size: int = 0) -> PPOConfig:
    config = ppo_config(PpoResponder, settings.lr, settings.clip, settings.entropy)
    config.learners(learner_class=GuidedPpoLearner)
    sizes = {"hidden": settings.hidden, "hints": hint_size}
    return config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config=sizes))
