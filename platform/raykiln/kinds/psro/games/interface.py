"""What a game must offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

MOST_MOVES = 100_000
"""In one episode."""


@dataclass(frozen=True)
class Views:
    """What players see at some decisions, one to a row."""

    observations: np.ndarray
    masks: np.ndarray
    """[rows, actions]: whether each action is legal."""
    keys: Sequence[str] = ()
    """Each information state's name, where it was asked for."""

    def take(self, rows: np.ndarray) -> "Views":
        return Views(self.observations[rows], self.masks[rows], [self.keys[row] for row in rows] if self.keys else ())


class Turn(NamedTuple):
    """The decisions that are due, over all episodes. Where both players move at once, each has a row."""

    episodes: np.ndarray
    seats: np.ndarray
    views: Views
    hints: np.ndarray | None = None
    """[rows, hint_size]: what the player cannot see, and PPO's critic is told. It makes the advantages less noisy."""


class Matches(Protocol):
    """Episodes that are played side by side."""

    returns: np.ndarray
    """[episodes, seats]: the rewards so far."""

    def turn(self) -> Turn | None:
        """None once every episode has ended."""

    def play(self, actions: np.ndarray) -> None:
        """One action for each row of the last turn."""


class Game:
    title: str
    actions: int
    observation_size: int
    """0 if the game has no tensors for a network to read."""
    hint_size = 0
    chunk: int
    """How many episodes are worth playing side by side. Work is cut by this and never by the worker count."""
    asymmetry: str | None = None
    """Why the players cannot share a population, if they cannot."""
    symmetric_by_default = True
    repeatable = True
    """Whether all its chance follows from the generator that `start` is given."""
    return_ranges = np.array([[0.0, 1.0], [0.0, 1.0]])
    """Each seat's least and greatest return, where the two are known to be on different scales."""

    def start(self, count: int, random: np.random.Generator, keys: bool = False) -> Matches:
        raise NotImplementedError
