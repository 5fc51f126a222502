"""Responses by discrete SAC, as the Ex²PSRO paper has it, on RLlib's SAC learner.

RLlib's own discrete loss knows no action masks, tunes the temperature, and takes the lesser target Q.
"""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.sac import SAC, SACConfig
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import QNetAPI, TargetNetworkAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from raykiln.engines.rl.algorithm import FiniteLosses
from raykiln.engines.rl.arrays import update
from raykiln.engines.tasks.loop import Stopwatch
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.oracles.base import GUIDE, MASK, Lesson, MaskedModule, Responder, forward_kl, masked
from raykiln.kinds.psro.play import Steps
from raykiln.kinds.psro.settings import OracleSettings

NEXT_MASK, Q_VALUES = "next_action_mask", "q_values"


class ActorAndTwinQ(MaskedModule, QNetAPI, TargetNetworkAPI):  # type: ignore[misc]
    def setup(self) -> None:
        super().setup()
        self.q, self.twin, self.q_target, self.twin_target = (
            self.perceptron(int(self.action_space.n), 0.1) for _ in range(4)
        )

    def restart(self) -> None:
        super().restart()
        self.make_target_networks()

    def make_target_networks(self) -> None:
        for network, target in self.get_target_network_pairs():
            target.load_state_dict(network.state_dict())
            target.requires_grad_(False)

    def get_target_network_pairs(self) -> list[tuple[torch.nn.Module, torch.nn.Module]]:
        return [(self.q, self.q_target), (self.twin, self.twin_target)]

    def compute_q_values(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {Q_VALUES: torch.stack([self.q(batch[Columns.OBS]), self.twin(batch[Columns.OBS])])}

    def forward_target(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {Q_VALUES: (self.q_target(batch[Columns.NEXT_OBS]) + self.twin_target(batch[Columns.NEXT_OBS])) / 2}


def losses(
    module: ActorAndTwinQ, batch: Any, temperature: float, discount: float, beta: float
) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        then = masked(module.actor(batch[Columns.NEXT_OBS]), batch[NEXT_MASK]).log_softmax(dim=-1)
        soft_value = (then.exp() * (module.forward_target(batch)[Q_VALUES] - temperature * then)).sum(dim=-1)
        target = batch[Columns.REWARDS] + discount * ~batch[Columns.TERMINATEDS] * soft_value
    q = module.compute_q_values(batch)[Q_VALUES]
    critic = (q[:, torch.arange(len(target)), batch[Columns.ACTIONS]] - target).square().mean(dim=1).sum()
    now = masked(module.actor(batch[Columns.OBS]), batch[MASK]).log_softmax(dim=-1)
    actor = (now.exp() * (temperature * now - q.detach().amin(dim=0))).sum(dim=-1).mean()
    return {"qf": critic, "policy": actor + beta * forward_kl(batch[GUIDE], now) if beta else actor}


class GuidedSacLearner(FiniteLosses, SACTorchLearner):  # type: ignore[misc]
    beta = 0.0

    def configure_optimizers_for_module(self, module_id: str, config: SACConfig) -> None:
        module = self.module[module_id]
        groups = {"qf": ([module.q, module.twin], config.critic_lr), "policy": ([module.actor], config.actor_lr)}
        for name, (networks, rate) in groups.items():
            params = [each for network in networks for each in network.parameters()]
            optimiser = torch.optim.Adam(params)
            self.register_optimizer(
                module_id=module_id, optimizer_name=name, optimizer=optimiser, params=params, lr_or_lr_schedule=rate
            )

    def compute_loss_for_module(self, *, module_id: str, config: SACConfig, batch: Any, fwd_out: Any) -> torch.Tensor:
        temperature = config.learner_config_dict["temperature"]
        parts = losses(self.module[module_id].unwrapped(), batch, temperature, config.gamma, self.beta)
        self._temp_losses.update({(module_id, f"{name}_loss"): loss for name, loss in parts.items()})
        return parts["qf"] + parts["policy"]


class SacResponder(Responder, SAC):  # type: ignore[misc]
    def setup(self, config: SACConfig) -> None:
        Algorithm.setup(self, config)  # SAC's own only adds a question about the module of a stock runner.

    def begin(self, lesson: Lesson, stopwatch: Stopwatch) -> None:
        super().begin(lesson, stopwatch)
        self._replay: dict[str, np.ndarray] = {}
        self._stored = 0

    def learn(self, steps: Steps) -> None:
        settings, columns = self.lesson.settings, self.columns(steps)
        # After a last decision comes another episode's first, which the loss multiplies by 0.
        columns |= {
            Columns.NEXT_OBS: np.roll(steps.observations, -1, axis=0),
            NEXT_MASK: np.roll(steps.masks, -1, axis=0),
        }
        places = (self._stored + np.arange(len(steps))) % settings.replay
        for name, column in columns.items():
            if name not in self._replay:
                self._replay[name] = np.empty((settings.replay, *column.shape[1:]), column.dtype)
            self._replay[name][places] = column
        self._stored += len(steps)
        random = random_stream(*self.lesson.key, self.steps_done)
        for _ in range(max(1, round(settings.epochs * len(steps) / settings.minibatch))):
            rows = random.integers(min(self._stored, settings.replay), size=settings.minibatch)
            update(self, {name: column[rows] for name, column in self._replay.items()})


def configure(settings: OracleSettings) -> SACConfig:
    config = SACConfig(algo_class=SacResponder)
    config.learners(learner_class=GuidedSacLearner, learner_config_dict={"temperature": settings.entropy})
    config.rl_module(rl_module_spec=RLModuleSpec(ActorAndTwinQ, model_config={"hidden": settings.hidden}))
    return config.training(
        actor_lr=settings.lr,
        critic_lr=settings.critic_lr,
        gamma=settings.discount,
        tau=settings.tau,
        target_network_update_freq=0,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "no_local_replay_buffer": True},
    )
