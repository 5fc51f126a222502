"""Nature's choice of a simulator's parameters for each episode: mostly near those under which the policy gained least.

EPOpt (Rajeswaran et al., 2017) draws parameters evenly, and throws away all but the worst episodes. Here the next
episodes go to where those were, so every step is learned from.
"""

import math
from dataclasses import dataclass

import numpy as np

_ANYWHERE = 0.3
"""The share of episodes drawn evenly. They find new weak spots, and keep the policy from forgetting the rest."""
_STRAY = 0.1
"""How far from a bad place an episode is drawn, as a share of each range."""


@dataclass(frozen=True)
class Nature:
    tail: float
    """The share of the recent episodes that count as the worst. With 1, every episode is drawn evenly."""
    places: np.ndarray
    """[episode, parameter]: where in the ranges each recent episode was, from 0 to 1."""
    gains: np.ndarray

    def worst(self) -> np.ndarray:
        return np.argsort(self.gains, kind="stable")[: math.ceil(self.tail * len(self.gains))]

    def draw(self, random: np.random.Generator) -> np.ndarray:
        place = random.random(self.places.shape[1:2])
        if self.tail == 1 or not len(self.gains) or random.random() < _ANYWHERE:
            return place
        # Clipping puts weight on the ends of the ranges, where the worst case usually lies.
        return np.clip(self.places[random.choice(self.worst())] + random.normal(0, _STRAY, len(place)), 0, 1)

    def after(self, place: np.ndarray, gain: float, memory: int) -> "Nature":
        return Nature(self.tail, np.vstack([self.places, place])[-memory:], np.append(self.gains, gain)[-memory:])
