"""The robust critic target. What nature would take is subtracted from the rewards, and stock GAE does the rest."""

from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns

from raykiln.engines.rl.algorithm import FiniteLosses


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
