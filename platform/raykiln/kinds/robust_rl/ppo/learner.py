"""The actor, the critic, and the critic's robust target.

What nature would take is subtracted from the rewards, and stock GAE does the rest.
"""

from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from raykiln.engines.rl.algorithm import FiniteLosses, Perceptron
from raykiln.engines.rl.network import ILLEGAL_LOGIT, Network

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


class RobustRewards(ConnectorV2):  # type: ignore[misc]
    """Each episode's rows end with one for its last observation, so an unmasked row's successor is the next row."""

    def __init__(self, set_name: str, radius: float, discount: float, finite: bool) -> None:
        super().__init__()
        self._set_name, self._radius, self.discount, self._finite = set_name, radius, discount, finite
        self.mean_reward = self.value_span = 0.0

    @torch.no_grad()
    def __call__(self, *, rl_module: Any, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        module, columns = rl_module[DEFAULT_MODULE_ID].unwrapped(), batch[DEFAULT_MODULE_ID]
        seen, real = columns[Columns.OBS], columns[Columns.LOSS_MASK].bool()
        values = module.values(seen)
        # Where the states cannot be listed, the batch's worst stands in for the worst of all, which is optimistic.
        everywhere = module.values(torch.eye(module.size, device=seen.device)) if self._finite else values
        self.mean_reward = columns[Columns.REWARDS][real].mean().item()
        self.value_span = (everywhere.max() - everywhere.min()).item()
        if not self._radius:
            return batch
        if self._set_name == "contamination":
            taken = self._radius * (values - everywhere.min())
        else:
            gap = values - module.values(seen[:, module.size :])
            taken = gap / 2 + self._radius * gap.abs()
        goes_on = real & ~columns[Columns.TERMINATEDS].bool()
        columns[Columns.REWARDS] = columns[Columns.REWARDS] - self.discount * goes_on * taken.roll(-1)
        return batch


class RobustLearner(FiniteLosses, PPOTorchLearner):  # type: ignore[misc]
    def build(self) -> None:
        super().build()
        self.robust = RobustRewards(discount=self.config.gamma, **self.config.learner_config_dict)
        self._learner_connector.insert_before(GeneralAdvantageEstimation, self.robust)

    def set_discount(self, discount: float) -> None:
        """The connectors copied it when they were built."""
        self.robust.discount = discount
        for connector in self._learner_connector.connectors:
            if isinstance(connector, GeneralAdvantageEstimation):
                connector.gamma = discount
