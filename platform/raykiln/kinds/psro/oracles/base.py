"""What the PPO and SAC responders share: sampling, a fresh start for each response, and Ex²PSRO's KL term."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule

from raykiln.engines.rl.algorithm import Perceptron, learner_of, module_of
from raykiln.engines.rl.arrays import gather, on_runners
from raykiln.engines.rl.network import ILLEGAL_LOGIT
from raykiln.engines.tasks.loop import Stopwatch
from raykiln.kinds.psro.exploration import Buffer, best_of
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.oracles.runner import Opposition
from raykiln.kinds.psro.play import Neural, Policy, Steps
from raykiln.kinds.psro.settings import OracleSettings

MASK, GUIDE = "action_mask", "guide_probabilities"


def masked(logits: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    return torch.where(masks, logits, ILLEGAL_LOGIT)


def forward_kl(guide: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The mean KL(guide ‖ policy). The guide gives illegal actions no probability, so they add nothing."""
    return (torch.xlogy(guide, guide) - guide * logits.log_softmax(dim=-1)).sum(dim=-1).mean()


class MaskedModule(TorchRLModule):  # type: ignore[misc]
    def setup(self) -> None:
        self.actor = self.perceptron(int(self.action_space.n), last_gain=0.01)

    def perceptron(self, outputs: int, last_gain: float) -> Perceptron:
        return Perceptron(self.observation_space.shape[0], self.model_config["hidden"], outputs, last_gain)

    def restart(self) -> None:
        for part in self.children():
            part.restart()

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {Columns.ACTION_DIST_INPUTS: masked(self.actor(batch[Columns.OBS]), batch[MASK])}


@dataclass(frozen=True)
class Lesson:
    """One response to learn."""

    opposition: Opposition
    settings: OracleSettings
    reward_scale: float
    steps_per_episode: float
    """A first guess."""
    guide: Policy | None
    beta: float
    key: tuple[int, ...]
    start: Policy
    """The actor begins with its weights, if it is a network."""
    lr_fall: float
    """The share of ppo's rate that is gone by the end."""


class Responder:
    """Mixed into an RLlib Algorithm. Each `train()` samples one batch and learns from it."""

    def begin(self, lesson: Lesson, stopwatch: Stopwatch) -> None:
        """Forget the last response: its weights, its optimiser's moments and its opponents."""
        self.lesson, self._stopwatch, self.steps_done = lesson, stopwatch, 0
        self.best_episodes: Buffer | None = None
        self._steps_per_episode, self._round = lesson.steps_per_episode, 0
        self.learner = learner_of(self)
        module_of(self.learner).restart()
        if isinstance(lesson.start, Neural):
            module_of(self.learner).actor.thaw(lesson.start.network)
        for _, optimiser in self.learner.get_optimizers_for_module(DEFAULT_MODULE_ID):
            optimiser.state.clear()
        self.learner.beta, opposition = lesson.beta, lesson.opposition
        on_runners(self, lambda runner: setattr(runner, "opposition", opposition))

    def policy(self) -> Neural:
        return Neural(module_of(self.learner).actor.frozen("oracle.lr"))

    def training_step(self) -> None:
        with self._stopwatch.timing("sampling"):
            steps = self._sample()
        # A seat that never gets to move must still use up its budget.
        self.steps_done += len(steps) or self.lesson.settings.batch
        if len(steps):
            with self._stopwatch.timing("learning"):
                self.learn(steps)

    def learn(self, steps: Steps) -> None:
        raise NotImplementedError

    def columns(self, steps: Steps) -> dict[str, np.ndarray]:
        columns = {
            Columns.OBS: steps.observations,
            MASK: steps.masks,
            Columns.ACTIONS: steps.actions,
            Columns.REWARDS: (steps.rewards * self.lesson.reward_scale).astype(np.float32),
            Columns.TERMINATEDS: steps.last,
        }
        if self.lesson.guide:
            columns[GUIDE] = self.lesson.guide.probabilities(steps.views()).astype(np.float32)
        return columns

    def _sample(self) -> Steps:
        lesson, policy = self.lesson, self.policy()
        episodes = math.ceil(lesson.settings.batch / self._steps_per_episode)
        count = math.ceil(episodes / load_game(lesson.opposition.game).chunk)
        chunks = [(len(range(index, episodes, count)), (*lesson.key, self._round, index)) for index in range(count)]
        played = gather(self, lambda runner: runner.sample(learner=policy, chunks=chunks))
        if exploration := lesson.opposition.exploration:
            self.best_episodes = best_of([self.best_episodes, *(best for _, best in played)], exploration.episodes)
        steps = Steps.join([steps for steps, _ in played])
        self._steps_per_episode, self._round = max(len(steps) / episodes, 0.25), self._round + 1
        return steps
