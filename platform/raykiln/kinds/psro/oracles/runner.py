"""The env runner: it plays whole episodes against the mixture, and returns arrays.

RLlib's own runner builds an object per episode and runs connectors per step, which costs many times what these
games do. It would also call the opponent once per environment, and not once per batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.exploration import Buffer, score
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.play import Policy, Steps, record
from raykiln.kinds.psro.settings import ExplorationSettings


@dataclass(frozen=True)
class Opposition:
    """What a response is trained against."""

    game: GameSettings
    seat: int | None
    """The learner's, or None for a random one in each episode."""
    opponents: Sequence[Policy]
    mixture: np.ndarray
    exploration: ExplorationSettings | None

    def play(self, learner: Policy, episodes: int, key: tuple[int, ...]) -> tuple[Steps, Buffer | None]:
        """The learner's decisions, and the best of the episodes."""
        game, random = load_game(self.game), random_stream(*key)
        seats = random.integers(2, size=episodes) if self.seat is None else np.full(episodes, self.seat)
        drawn = random.choice(len(self.opponents), episodes, p=self.mixture)
        lineups = np.where(seats[:, None] == np.arange(2), len(self.opponents), drawn[:, None])
        returns, steps = record(game, [*self.opponents, learner], lineups, random)
        best = None
        if self.exploration and self.exploration.keeps_episodes:
            best = Buffer(score(returns, self.exploration.criterion, game), steps).best(self.exploration.episodes)
        return steps.take(steps.seats == seats[steps.episodes]), best


class MatchRunner(EnvRunner):  # type: ignore[misc]
    opposition: Opposition

    def sample(self, *, learner: Policy, chunks: Sequence[tuple[int, tuple[int, ...]]]) -> list[Any]:
        """Play this runner's share of `chunks`, each a number of episodes and the key of its random numbers."""
        share = chunks[max(0, self.worker_index - 1) :: max(1, self.num_workers)]
        return [self.opposition.play(learner, episodes, key) for episodes, key in share]

    def get_spaces(self) -> dict[str, Any]:
        return dict.fromkeys(
            (INPUT_ENV_SPACES, DEFAULT_MODULE_ID), (self.config.observation_space, self.config.action_space)
        )

    def assert_healthy(self) -> None:
        """There is no environment to lose: a game is built where it is first played."""

    def set_state(self, state: Any) -> None:
        """The weights come with each call of `sample`, so they cannot go stale."""
