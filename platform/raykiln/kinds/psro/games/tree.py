"""A small game in sequence form, where payoffs are matrix products and a best response is one sweep.

A sequence is a player's own actions so far, named by the last: 1 + state * actions + action, or 0 for none.
A plan gives each sequence the probability that its player takes all of it. Mixing plans mixes policies
with the right weight at every state, which averaging their action probabilities would not.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.kinds.psro.games.interface import Views


@dataclass(frozen=True)
class Side:
    """One player's information states."""

    views: Views
    parents: np.ndarray
    """The sequence that leads to each state."""
    levels: list[np.ndarray]
    """The states, by the number of own decisions before them."""

    def plan(self, probabilities: np.ndarray) -> np.ndarray:
        plan = np.ones(1 + self.views.masks.size)
        by_state = plan[1:].reshape(self.views.masks.shape)
        for states in self.levels:
            rows = probabilities[states].astype(np.float64)
            by_state[states] = plan[self.parents[states], None] * rows / rows.sum(axis=1, keepdims=True)
        return plan

    def best(self, gains: np.ndarray) -> tuple[float, np.ndarray]:
        """The most that can be had when each sequence pays `gains`, and each state's action for it."""
        gains, choices = gains.copy(), np.zeros(len(self.parents), dtype=np.int64)
        by_state = gains[1:].reshape(self.views.masks.shape)
        for states in reversed(self.levels):
            options = np.where(self.views.masks[states], by_state[states], -np.inf)
            choices[states] = options.argmax(axis=1)
            np.add.at(gains, self.parents[states], options.max(axis=1))
        return float(gains[0]), choices


@dataclass(frozen=True)
class Tree:
    sides: tuple[Side, Side]
    payoffs: tuple[Any, Any]
    """For each seat a sparse matrix, [its sequences, the other's], of returns times chance's probability."""

    def gains(self, seat: int, other_plan: np.ndarray) -> np.ndarray:
        return self.payoffs[seat] @ other_plan
