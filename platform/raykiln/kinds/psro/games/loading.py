"""Load an OpenSpiel game from a name and parameters, with its errors in the user's terms."""

import contextlib
import importlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import pyspiel

from raykiln.errors import InputError, TrainingError, suggest

_KINDS_OF_VALUE = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ASSERTION = re.compile(r"\S*\.(cc|h):\d+.*", re.DOTALL)
"""A failed check is worded as a place in OpenSpiel's source and a C++ expression."""
_LARGEST_WHOLE = 2**31 - 1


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
