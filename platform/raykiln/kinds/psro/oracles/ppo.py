"""Responses by RLlib's PPO."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

from raykiln.engines.rl.algorithm import FiniteLosses, module_of
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.oracles.base import GUIDE, MASK, MaskedModule, Responder, forward_kl
from raykiln.kinds.psro.play import Steps
from raykiln.kinds.psro.settings import OracleSettings


class ActorCritic(MaskedModule, ValueFunctionAPI):  # type: ignore[misc]
    def setup(self) -> None:
        super().setup()
        self.critic = self.perceptron(1, last_gain=0.1)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self.critic(batch[Columns.OBS]).squeeze(-1)


class GuidedPpoLearner(FiniteLosses, PPOTorchLearner):  # type: ignore[misc]
    beta = 0.0

    def compute_loss_for_module(self, *, batch: dict[str, Any], fwd_out: dict[str, Any], **others: Any) -> torch.Tensor:
        loss = super().compute_loss_for_module(batch=batch, fwd_out=fwd_out, **others)
        return loss + self.beta * forward_kl(batch[GUIDE], fwd_out[Columns.ACTION_DIST_INPUTS]) if self.beta else loss


class PpoResponder(Responder, PPO):  # type: ignore[misc]
    def learn(self, steps: Steps) -> None:
        settings, module, columns = self.lesson.settings, module_of(self.learner), self.columns(steps)
        with torch.no_grad():
            seen = {name: torch.as_tensor(columns[name], device=self.learner.device) for name in (Columns.OBS, MASK)}
            logits = module.forward_exploration(seen)[Columns.ACTION_DIST_INPUTS].log_softmax(dim=-1).numpy(force=True)
            values = module.compute_values(seen).numpy(force=True)
        ends = steps.last.astype(np.float32)
        targets = compute_value_targets(
            values, columns[Columns.REWARDS], ends, 0 * ends, settings.discount, settings.gae_lambda
        )
        advantages = targets - values
        columns |= {
            Columns.ACTION_DIST_INPUTS: logits,
            Columns.ACTION_LOGP: logits[np.arange(len(steps)), steps.actions],
            Columns.VALUE_TARGETS: targets,
            Columns.ADVANTAGES: (advantages - advantages.mean()) / max(1e-4, advantages.std()),
        }
        # RLlib would shuffle with NumPy's global generator, which a resume does not restore, so the order is set here.
        random = random_stream(*self.lesson.key, self.steps_done)
        order = np.concatenate([random.permutation(len(steps)) for _ in range(settings.epochs)])
        size = len(steps) // max(1, round(len(steps) / settings.minibatch))
        self.update(
            {name: each[order] for name, each in columns.items()},
            minibatch_size=size,
            num_total_minibatches=len(order) // size,
        )


def configure(settings: OracleSettings) -> PPOConfig:
    config = PPOConfig(algo_class=PpoResponder).learners(learner_class=GuidedPpoLearner)
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config={"hidden": settings.hidden}))
    return config.training(
        lr=settings.lr,
        clip_param=settings.clip,
        entropy_coeff=settings.entropy,
        use_kl_loss=False,
        kl_coeff=0.0,
        vf_clip_param=float("inf"),  # It clamps the squared error, so a large miss would give no gradient.
    )
