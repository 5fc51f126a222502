"""Play RCDB against a hidden reward, while an adversary flips answers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from raykiln import sdk
from raykiln.kinds.preferences.rcdb import Learner
from raykiln.kinds.preferences.settings import Simulator


@dataclass(frozen=True)
class Problem:
    settings: Simulator
    features: np.ndarray
    rewards: np.ndarray
    flips: int
    seed: tuple[int, ...]

    @classmethod
    def draw(cls, settings: Simulator, length: float, corruptions: int, *seed: int) -> Self:
        draw, dimensions = sdk.random_stream(*seed, 0), settings.dimensions
        corners: dict[tuple[int, ...], None] = {}
        while len(corners) < settings.count:
            corners[tuple(draw.choice([-1, 1], dimensions))] = None
        features, theta = np.array(list(corners)) / dimensions**0.5, draw.normal(size=dimensions)
        flips = corruptions if settings.flips == "auto" else settings.flips
        return cls(settings, features, features @ theta * length / np.linalg.norm(theta), flips, seed)

    @property
    def names(self) -> list[str]:
        return ["".join("H" if each > 0 else "L" for each in row) for row in self.features]

    def play(self, learner: Learner, rounds: int) -> np.ndarray:
        """The regret after each round: twice the best offered reward, less the two that were chosen, summed.

        Every learner meets the same random numbers.
        """
        settings, draw, left_to_flip = self.settings, sdk.random_stream(*self.seed, 1), self.flips
        chances, unlucky = draw.random(rounds), draw.permutation(rounds) < self.flips
        regrets, features, rewards = np.zeros(rounds), self.features, self.rewards
        for number in range(rounds):
            if settings.offered != "all":
                offered = draw.choice(settings.count, settings.offered, replace=False)
                features, rewards = self.features[offered], self.rewards[offered]
            left, right = learner.choose(features)
            lead = rewards[left] - rewards[right]
            won = bool(chances[number] < expit(lead))
            wanted = {"early": True, "random": unlucky[number], "targeted": lead != 0 and won == (lead > 0)}
            if left_to_flip and wanted[settings.attack]:
                won, left_to_flip = not won, left_to_flip - 1
            learner.learn(features[left] - features[right], won)
            regrets[number] = 2 * rewards.max() - rewards[left] - rewards[right]
        return regrets.cumsum()
