"""A population's policies, and episodes between them, with one call of each policy per turn.

A policy is played by sampling, in training, payoffs and NashConv alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from raykiln.engines.rl.network import ILLEGAL_LOGIT, Network, draw, softmax
from raykiln.errors import InputError, TrainingError
from raykiln.kinds.psro.games.interface import Game, Turn, Views
from raykiln.kinds.psro.games.loading import explaining


@dataclass(frozen=True)
class Uniform:
    def probabilities(self, views: Views) -> np.ndarray:
        return views.masks / views.masks.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Neural:
    network: Network

    def probabilities(self, views: Views) -> np.ndarray:
        return softmax(np.where(views.masks, self.network(views.observations), np.float32(ILLEGAL_LOGIT)))


@dataclass(frozen=True)
class Tabular:
    numbers: Mapping[str, int]
    """Each information state's place in `choices`. A population's members share it."""
    choices: np.ndarray

    def probabilities(self, views: Views) -> np.ndarray:
        try:
            chosen = self.choices[[self.numbers[key] for key in views.keys]]
        except KeyError as error:
            raise InputError(f"The game that was solved has no state {error!s:.200}. Give one of its own.") from None
        return (chosen[:, None] == np.arange(views.masks.shape[1])).astype(np.float64)


@dataclass(frozen=True)
class Greedy:
    """Always the likeliest action. It is tried as a deviation, and never joins a population."""

    policy: "Policy"

    def probabilities(self, views: Views) -> np.ndarray:
        return self.policy.probabilities(views).argmax(axis=1)[:, None] == np.arange(views.masks.shape[1])


Policy = Uniform | Neural | Tabular | Greedy


@dataclass(frozen=True)
class Steps:
    """Decisions, in order of episode, seat and time."""

    episodes: np.ndarray
    seats: np.ndarray
    observations: np.ndarray
    masks: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    """All that the seat got until its next decision, the other player's moves included."""
    last: np.ndarray
    """Whether it is the seat's last decision of the episode."""
    hints: np.ndarray

    def __len__(self) -> int:
        return len(self.actions)

    def columns(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def take(self, rows: np.ndarray | slice) -> "Steps":
        return Steps(**{name: column[rows] for name, column in self.columns().items()})

    def views(self) -> Views:
        return Views(self.observations, self.masks)

    @classmethod
    def join(cls, parts: Sequence["Steps"]) -> "Steps":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


def play(game: Game, policies: Sequence[Policy], lineups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The returns, [episodes, seats]. `lineups` has that shape too, and says which of `policies` sits where."""
    with explaining(game.title):
        return _play(game, policies, lineups, random, None)


def record(
    game: Game, policies: Sequence[Policy], lineups: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, Steps]:
    """As `play`, with both seats' decisions too."""
    no_rows = np.zeros(0, dtype=np.int64)
    no_views = np.zeros((0, game.observation_size), dtype=np.float32), np.zeros((0, game.actions), dtype=bool)
    no_hints = np.zeros((0, game.hint_size), dtype=np.float32)
    turns: list[tuple[np.ndarray, ...]] = [(no_rows, no_rows, *no_views, no_rows, np.zeros(0), no_hints)]
    with explaining(game.title):
        returns = _play(game, policies, lineups, random, turns)
    columns = [np.concatenate(column) for column in zip(*turns, strict=True)]
    order = np.argsort(2 * columns[0] + columns[1], kind="stable")
    episodes, seats, observations, masks, actions, before, hints = (column[order] for column in columns)
    last = np.diff(2 * episodes + seats, append=-1) != 0
    rewards = np.where(last, returns[episodes, seats], np.roll(before, -1)) - before
    return returns, Steps(episodes, seats, observations, masks, actions, rewards, last, hints)


def _play(
    game: Game,
    policies: Sequence[Policy],
    lineups: np.ndarray,
    random: np.random.Generator,
    turns: list[tuple[np.ndarray, ...]] | None,
) -> np.ndarray:
    matches = game.start(len(lineups), random, keys=any(map(_reads_keys, policies)))
    while turn := matches.turn():
        movers, probabilities = lineups[turn.episodes, turn.seats], np.empty(turn.views.masks.shape)
        for mover in set(movers.tolist()):
            rows = (movers == mover).nonzero()[0]
            probabilities[rows] = policies[mover].probabilities(turn.views.take(rows))
        if not np.isfinite(probabilities).all():
            raise TrainingError(f"{game.title} gave an observation that is not finite. Correct the game.")
        actions = draw(probabilities, random)
        _require_legal(game, turn, actions)
        if turns is not None:
            before = matches.returns[turn.episodes, turn.seats]
            hints = np.zeros((len(actions), 0), dtype=np.float32) if turn.hints is None else turn.hints
            turns.append((turn.episodes, turn.seats, turn.views.observations, turn.views.masks, actions, before, hints))
        matches.play(actions)
    if not np.isfinite(matches.returns).all():
        raise TrainingError(f"{game.title} paid a reward that is not finite. Correct the game.")
    return matches.returns


def _reads_keys(policy: Policy) -> bool:
    return _reads_keys(policy.policy) if isinstance(policy, Greedy) else isinstance(policy, Tabular)


def _require_legal(game: Game, turn: Turn, actions: np.ndarray) -> None:
    if not (legal := turn.views.masks[np.arange(len(actions)), actions]).all():
        row = int(legal.argmin())
        allowed = np.flatnonzero(turn.views.masks[row]).tolist()
        raise TrainingError(
            f"Player {turn.seats[row]} chose the illegal action {actions[row]} in {game.title}. Legal were {allowed}."
        )
