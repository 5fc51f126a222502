"""OpenSpiel's two-player games, and their episodes side by side."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyspiel
from open_spiel.python.observation import make_observation

from raykiln.kinds.psro.games.interface import Game, Matches, Turn, Views
from raykiln.kinds.psro.games.lockstep import Decision, masks_of
from raykiln.kinds.psro.games.table import asymmetry_of

_MOST_TABLE_ACTIONS = 200
_CHANCE, _TERMINAL = int(pyspiel.PlayerId.CHANCE), int(pyspiel.PlayerId.TERMINAL)


class SpielGame(Game):
    """A seat is ours and a role is OpenSpiel's player. They are the same unless `random_seats` deals the roles."""

    chunk = 250

    def __init__(self, spiel: Any, random_seats: bool, title: str | None = None) -> None:
        self.spiel, self.random_seats = spiel, random_seats
        kind = self.spiel.get_type()
        self.title = (title or f"{spiel}".removesuffix("()")) + " with random seats" * random_seats
        self.actions = self.spiel.num_distinct_actions()
        self.one_shot = kind.information == pyspiel.GameType.Information.ONE_SHOT
        self.in_turns = kind.dynamics == pyspiel.GameType.Dynamics.SEQUENTIAL
        self.has_keys = kind.provides_information_state_string
        self._observer: Any = None
        if kind.short_name == "efg_game":
            self._observer = _StateObserver(spiel)
        elif kind.provides_information_state_tensor or kind.provides_observation_tensor:
            recall = pyspiel.IIGObservationType(perfect_recall=True) if kind.provides_information_state_tensor else None
            # An observer fills an array. The state's own methods build lists, which costs more than the game does.
            self._observer = make_observation(self.spiel, recall)
        tensor = None if self._observer is None else self._observer.tensor
        self.observation_size = 0 if tensor is None else len(tensor) + 2 * random_seats
        if not random_seats:
            readable = self.one_shot and self.actions <= _MOST_TABLE_ACTIONS
            unknown = f"{self.title} is not known to be symmetric, unless game.random_seats=true deals its roles"
            self.asymmetry = asymmetry_of(self._tables()) if readable else unknown
        own_chance = kind.chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC
        self._seed_keys = [key for key in ("rng_seed", "seed") if own_chance and key in kind.parameter_specification]
        self.repeatable = not own_chance or bool(self._seed_keys)
        # Some games deal one of a thousand set-ups first, and listing those costs more than the episode.
        root = self.spiel.new_initial_state()
        self.first_deal = _odds(root) if root.is_chance_node() else None

    def _tables(self) -> np.ndarray:
        root = self.spiel.new_initial_state()

        def cell(*actions: int) -> list[float]:
            state = root.clone()
            state.apply_actions(list(actions))
            return state.returns()

        return np.array([[cell(i, j) for j in root.legal_actions(1)] for i in root.legal_actions(0)]).transpose(2, 0, 1)

    def roles_to_move(self, state: Any) -> list[int]:
        role = state.current_player()
        if role >= 0:
            return [role]
        return [each for each in (0, 1) if state.legal_actions(each)] if state.is_simultaneous_node() else []

    def key(self, state: Any, role: int) -> str:
        name = "" if self.one_shot else state.information_state_string(role)
        return f"{role}:{name}" if self.random_seats else name

    def decision(self, state: Any, role: int, seat: int, keys: bool) -> Decision:
        [observation] = self.observations([state], [role])
        return Decision(seat, observation, state.legal_actions(role), self.key(state, role) if keys else "")

    def observations(self, states: Sequence[Any], roles: Sequence[int]) -> np.ndarray:
        seen = np.zeros((len(states), self.observation_size), dtype=np.float32)
        if self.observation_size:
            observe, tensor = self._observer.set_from, self._observer.tensor
            for row, state, role in zip(seen[:, : len(tensor)], states, roles, strict=True):
                observe(state, role)
                row[:] = tensor
            if self.random_seats:
                seen[np.arange(len(states)), np.subtract(roles, 2)] = 1
        return seen

    def apply(self, state: Any, roles: Sequence[int], actions: Sequence[int]) -> None:
        if state.is_simultaneous_node():
            chosen = dict(zip(roles, actions, strict=True))
            state.apply_actions([chosen.get(role, pyspiel.INVALID_ACTION) for role in (0, 1)])
        else:
            state.apply_action(actions[0])

    def start(self, count: int, random: np.random.Generator, keys: bool = False) -> Matches:
        spiel = self.spiel
        if self._seed_keys:  # The game draws from a generator of its own, which only loading it can seed.
            seeds = dict.fromkeys(self._seed_keys, int(random.integers(2**31)))
            spiel = pyspiel.load_game(spiel.get_type().short_name, spiel.get_parameters() | seeds)
        return _Episodes(self, [spiel.new_initial_state() for _ in range(count)], random, keys)


class _StateObserver:
    """OpenSpiel's observer looks at the root to find its size, and fails on a Gambit tree that starts with chance."""

    def __init__(self, spiel: Any) -> None:
        self.tensor = np.zeros(spiel.information_state_tensor_size(), dtype=np.float32)

    def set_from(self, state: Any, role: int) -> None:
        self.tensor[:] = state.information_state_tensor(role)


_Odds = tuple[tuple[int, ...], list[float]]


def _odds(state: Any) -> _Odds:
    outcomes, probabilities = zip(*state.chance_outcomes(), strict=True)
    return outcomes, list(itertools.accumulate(probabilities))


class _Episodes:
    """OpenSpiel's states side by side. A move costs less there than a Python call does, so the loops are kept flat."""

    def __init__(self, game: SpielGame, states: list[Any], random: np.random.Generator, keys: bool) -> None:
        self._game, self._states, self._random, self._keys = game, states, random, keys
        self._swaps = random.integers(1 + game.random_seats, size=len(states))
        self.returns = np.zeros((len(states), 2))
        if game.first_deal:
            outcomes, totals = game.first_deal
            for state, index in zip(
                states, np.searchsorted(totals, random.random(len(states)) * totals[-1], "right"), strict=True
            ):
                state.apply_action(outcomes[index])
        self._advance(list(range(len(states))))

    def _advance(self, going: list[int]) -> None:
        """Play chance's moves, and note whose decisions are due."""
        self._episodes: list[int] = []
        self._roles: list[int] = []
        returns: list[float] = []
        for episode in going:
            state = self._states[episode]
            while (role := state.current_player()) == _CHANCE:
                outcomes, totals = _odds(state)
                state.apply_action(outcomes[bisect.bisect(totals, self._random.random() * totals[-1])])
            returns.extend(state.returns())
            if role != _TERMINAL:
                roles = [role] if role >= 0 else self._game.roles_to_move(state)
                self._episodes += [episode] * len(roles)
                self._roles += roles
        by_role = np.reshape(returns, (-1, 2))
        self.returns[going] = np.where(self._swaps[going, None], by_role[:, ::-1], by_role)

    def turn(self) -> Turn | None:
        if not self._episodes:
            return None
        game, episodes, states = self._game, np.array(self._episodes), [self._states[each] for each in self._episodes]
        legal = [state.legal_actions(role) for state, role in zip(states, self._roles, strict=True)]
        keys = list(map(game.key, states, self._roles)) if self._keys else ()
        views = Views(game.observations(states, self._roles), masks_of(game, legal), keys)
        return Turn(episodes, self._swaps[episodes] ^ self._roles, views)

    def play(self, actions: np.ndarray) -> None:
        if self._game.in_turns:
            for episode, action in zip(self._episodes, actions.tolist(), strict=True):
                self._states[episode].apply_action(action)
        else:
            rows = zip(self._episodes, self._roles, actions.tolist(), strict=True)
            for episode, moves in itertools.groupby(rows, lambda row: row[0]):
                _, roles, chosen = zip(*moves, strict=True)
                self._game.apply(self._states[episode], roles, chosen)
        self._advance(list(dict.fromkeys(self._episodes)))
