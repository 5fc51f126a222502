"""Play games that come one episode at a time side by side, so that their networks run in batches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from raykiln.errors import TrainingError
from raykiln.kinds.psro.games.interface import Game, Turn, Views


class Decision(NamedTuple):
    seat: int
    observation: Sequence[float] | np.ndarray
    legal: Sequence[int] | np.ndarray
    key: str = ""


class Match(Protocol):
    def decisions(self) -> list[Decision]:
        """Those that are due. None are once the episode has ended."""

    def play(self, actions: list[int]) -> None: ...

    def returns(self) -> Sequence[float]: ...


def views_of(game: Game, decisions: Sequence[Decision], keys: bool) -> Views:
    shape = len(decisions), game.observation_size
    observations = np.array([decision.observation for decision in decisions], dtype=np.float32).reshape(shape)
    masks = masks_of(game, [decision.legal for decision in decisions])
    return Views(observations, masks, [decision.key for decision in decisions] if keys else ())


def masks_of(game: Game, legal: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    masks, counts = np.zeros((len(legal), game.actions), dtype=bool), list(map(len, legal))
    if 0 in counts:
        raise TrainingError(f"{game.title} gave a player a turn with no legal action. Correct its action mask.")
    actions = np.fromiter(itertools.chain.from_iterable(legal), np.int64, sum(counts))
    masks[np.repeat(np.arange(len(legal)), counts), actions] = True
    return masks


class Lockstep:
    def __init__(self, game: Game, matches: Sequence[Match], keys: bool) -> None:
        self._game, self._matches, self._keys = game, matches, keys
        self._due = {index: due for index, match in enumerate(matches) if (due := match.decisions())}
        self.returns = np.array([match.returns() for match in matches], dtype=np.float64)

    def turn(self) -> Turn | None:
        if not self._due:
            return None
        episodes = np.array([index for index, due in self._due.items() for _ in due])
        decisions = [decision for due in self._due.values() for decision in due]
        seats = np.array([decision.seat for decision in decisions])
        return Turn(episodes, seats, views_of(self._game, decisions, self._keys))

    def play(self, actions: np.ndarray) -> None:
        chosen, going = iter(actions.tolist()), list(self._due)
        for index, due in self._due.items():
            self._matches[index].play([next(chosen) for _ in due])
        self.returns[going] = [self._matches[index].returns() for index in going]
        self._due = {index: due for index in going if (due := self._matches[index].decisions())}
