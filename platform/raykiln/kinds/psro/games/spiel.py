"""OpenSpiel's two-player games: loaded from a name and parameters, with its errors in the user's terms."""

import bisect
import contextlib
import importlib
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyspiel
from open_spiel.python.observation import make_observation

from raykiln.errors import InputError, TrainingError, suggest
from raykiln.kinds.psro.games.interface import Game, Matches
from raykiln.kinds.psro.games.lockstep import Decision, Lockstep
from raykiln.kinds.psro.games.table import asymmetry_of

_MOST_TABLE_ACTIONS = 200
_KINDS_OF_VALUE = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ASSERTION = re.compile(r"\S*\.(cc|h):\d+.*", re.DOTALL)
"""A failed check is worded as a place in OpenSpiel's source and a C++ expression."""
_LARGEST_WHOLE = 2**31 - 1


class SpielGame(Game):
    """A seat is ours and a role is OpenSpiel's player. They are the same unless `random_seats` deals the roles."""

    chunk = 250

    def __init__(self, spiel: Any, random_seats: bool, title: str | None = None) -> None:
        self.spiel, self.random_seats = spiel, random_seats
        kind = self.spiel.get_type()
        self.title = (title or f"{spiel}".removesuffix("()")) + " with random seats" * random_seats
        self.actions = self.spiel.num_distinct_actions()
        self.one_shot = kind.information == pyspiel.GameType.Information.ONE_SHOT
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
        self._first_deal = _odds(root) if root.is_chance_node() else None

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
        observation = np.zeros(self.observation_size, dtype=np.float32)
        if self.observation_size:
            self._observer.set_from(state, role)
            observation[: len(self._observer.tensor)] = self._observer.tensor
            if self.random_seats:
                observation[role - 2] = 1
        return Decision(seat, observation, state.legal_actions(role), self.key(state, role) if keys else "")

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
        states = [spiel.new_initial_state() for _ in range(count)]
        return Lockstep(self, [_Match(self, state, self._first_deal, random, keys) for state in states], keys)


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


class _Match:
    def __init__(
        self, game: SpielGame, state: Any, first_deal: _Odds | None, random: np.random.Generator, keys: bool
    ) -> None:
        self._game, self._random, self._keys = game, random, keys
        self._swap = int(game.random_seats and random.random() < 0.5)
        self._state = state
        if first_deal:
            self._deal(first_deal)
        self._go_to_next_decision()

    def _deal(self, odds: _Odds) -> None:
        outcomes, totals = odds
        self._state.apply_action(outcomes[bisect.bisect(totals, self._random.random() * totals[-1])])

    def _go_to_next_decision(self) -> None:
        while self._state.is_chance_node():
            self._deal(_odds(self._state))
        self._roles = self._game.roles_to_move(self._state)

    def decisions(self) -> list[Decision]:
        return [self._game.decision(self._state, role, role ^ self._swap, self._keys) for role in self._roles]

    def play(self, actions: list[int]) -> None:
        self._game.apply(self._state, self._roles, actions)
        self._go_to_next_decision()

    def returns(self) -> Sequence[float]:
        return self._state.returns()[:: -1 if self._swap else 1]


def load_named(text: str, params: Mapping[str, Any]) -> Any:
    name = text.partition("(")[0]
    if name not in pyspiel.registered_names():
        importlib.import_module("open_spiel.python.games")  # Those written in Python register on import.
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if name not in kinds:
        pairs = [each for each, kind in kinds.items() if kind.min_num_players <= 2 <= kind.max_num_players]
        raise InputError.at("game.name", f"there is no game {name!r}. {suggest(name, sorted([*pairs, 'harvest']))}")
    try:
        written = pyspiel.game_parameters_from_string(text)
        del written["name"]
        game = pyspiel.load_game(name, written | _typed(params, kinds[name].parameter_specification, name))
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        raise unplayable(text, params, reason_of(error)) from None
    if (players := game.num_players()) != 2 or game.get_type().dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
        can = kinds[name].min_num_players <= 2 <= kinds[name].max_num_players and players != 2
        advice = "Set its number of players to 2 in game.params." if can else "Choose another game."
        key = "game.params" if params else "game.name"
        raise InputError.at(key, f"{game} has {players} player{'s' * (players != 1)}, and psro takes two. {advice}")
    return game


def load_with_file(text: str, params: Mapping[str, Any], parameter: str, content: str) -> Any:
    """OpenSpiel takes only a path, which it reads at once."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(content)
        file.flush()
        try:
            return load_named(text, {**params, parameter: file.name})
        except InputError as error:
            problem = error.problems[0]
            raise InputError.at(problem.key, problem.message.replace(file.name, params[parameter])) from None


def reason_of(error: Exception) -> str:
    """What OpenSpiel says in words, if anything."""
    said = _ASSERTION.sub("", str(error)) if isinstance(error, pyspiel.SpielError) else ""
    return " ".join(said.split())[:300].rstrip(".") or "a value is outside what the game allows"


def unplayable(text: str, params: Mapping[str, Any], reason: str) -> InputError:
    name = text.partition("(")[0]
    kinds = [kind for kind in pyspiel.registered_games() if kind.short_name == name]
    defaults = kinds[0].parameter_specification if kinds else {}
    given = ", ".join(f"{key}={str(value)[:200]}" for key, value in params.items())
    usual = ", ".join(f"{key}={value}" for key, value in defaults.items() if key in params or f"{key}=" in text)
    advice = f"Try values nearer its defaults: {usual}." if usual else "Check game.params, or choose another game."
    return InputError.at(
        "game.params" if params else "game.name",
        f"OpenSpiel cannot play {text}{f' with {given}' if given else ''}: {reason}. {advice}",
    )


@contextlib.contextmanager
def explaining(title: str) -> Iterator[None]:
    """For the rare move that fails in a game whose first episodes did not."""
    try:
        yield
    except pyspiel.SpielError as error:
        advice = "Change game.params, or choose another game."
        raise TrainingError(f"OpenSpiel failed in an episode of {title}: {reason_of(error)}. {advice}") from None


def _typed(params: Mapping[str, Any], defaults: Mapping[str, Any], game: str) -> dict[str, Any]:
    typed = {}
    for name, value in params.items():
        if name not in defaults:
            advice = suggest(name, sorted(defaults)) if defaults else "It takes none."
            raise InputError.at(f"game.params.{name}", f"{game} has no such parameter. {advice}")
        wanted = type(defaults[name])
        if type(value) is int and abs(value) > _LARGEST_WHOLE:
            raise InputError.at(f"game.params.{name}", f"OpenSpiel takes up to {_LARGEST_WHOLE:,}. Lower it.")
        typed[name] = float(value) if wanted is float and type(value) is int else value
        if wanted is int and type(value) is float and value.is_integer() and abs(value) <= _LARGEST_WHOLE:
            typed[name] = int(value)
        if wanted in _KINDS_OF_VALUE and type(typed[name]) is not wanted:
            raise InputError.at(f"game.params.{name}", f"expected {_KINDS_OF_VALUE[wanted]}, got {value!r}.")
    return typed
