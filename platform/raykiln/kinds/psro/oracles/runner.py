"""The env runner: it plays whole episodes against the mixture, with one call of each policy per turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.engines.rl.arrays import ArrayRunner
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


class MatchRunner(ArrayRunner):
    opposition: Opposition

    def sample(self, *, learner: Policy, chunks: Sequence[tuple[int, tuple[int, ...]]]) -> list[Any]:
        """Play this runner's share of `chunks`, each a number of episodes and the key of its random numbers."""
        return [self.opposition.play(learner, episodes, key) for episodes, key in self.share(chunks)]
