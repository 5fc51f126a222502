"""The actor and the critic."""

from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from raykiln.engines.rl.network import ILLEGAL_LOGIT, Network
from raykiln.engines.rl.perceptron import Perceptron

_FIRST_LOG_SPREAD = -0.7


class ActorCritic(TorchRLModule, ValueFunctionAPI):  # type: ignore[misc]
    """Both read only an observation's first `size` numbers, so the second successor stays hidden from the policy."""

    def setup(self) -> None:
        config, discrete = self.model_config, isinstance(self.action_space, spaces.Discrete)
        self.size, outputs = len(config["mean"]), int(self.action_space.n) if discrete else self.action_space.shape[0]
        self.register_buffer("mean", torch.tensor(config["mean"], dtype=torch.float32))
        self.register_buffer("spread", torch.tensor(config["spread"], dtype=torch.float32))
        self.actor = Perceptron(self.size, config["hidden"], outputs, last_gain=0.01)
        self.critic = Perceptron(self.size, config["hidden"], 1, last_gain=0.01)
        self.log_spread = None if discrete else torch.nn.Parameter(torch.full((outputs,), _FIRST_LOG_SPREAD))
        forbidden = torch.zeros(self.size if config["forbidden"] else 0, outputs, dtype=torch.bool)
        forbidden[torch.tensor(config["forbidden"], dtype=torch.long).view(-1, 2).unbind(1)] = True
        self.register_buffer("forbidden", forbidden, persistent=False)

    def _standard(self, observations: torch.Tensor) -> torch.Tensor:
        return (observations[..., : self.size] - self.mean) / self.spread

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        outputs = self.actor(self._standard(batch[Columns.OBS]))
        if len(self.forbidden):
            states = batch[Columns.OBS][..., : self.size].argmax(dim=-1)
            outputs = outputs.masked_fill(self.forbidden[states], ILLEGAL_LOGIT)
        if self.log_spread is not None:
            outputs = torch.cat([outputs, self.log_spread.expand_as(outputs)], dim=-1)
        return {Columns.ACTION_DIST_INPUTS: outputs}

    def values(self, observations: torch.Tensor) -> torch.Tensor:
        return self.critic(self._standard(observations)).squeeze(-1)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self.values(batch[Columns.OBS])

    def frozen_actor(self) -> Network:
        """With the standardisation folded into its first layer."""
        (weight, bias), *others = self.actor.frozen("learner.lr").layers
        weight = weight / self.spread.numpy(force=True)[:, None]
        return Network(((weight, bias - self.mean.numpy(force=True) @ weight), *others))
