"""From settings to a game. A game file's content goes with the settings to the workers, and into the saved model."""

import functools
from pathlib import Path

import numpy as np
import webencodings

from raykiln.errors import InputError
from raykiln.kinds.psro.games.bargaining import Bargaining
from raykiln.kinds.psro.games.gambit import load_gambit
from raykiln.kinds.psro.games.harvest import Harvest
from raykiln.kinds.psro.games.interface import Game
from raykiln.kinds.psro.games.loading import load_named, load_with_file
from raykiln.kinds.psro.games.settings import GAMBIT_GAMES, GameSettings
from raykiln.kinds.psro.games.spiel import SpielGame
from raykiln.kinds.psro.games.table import TableGame
from raykiln.spec.files import RELATIVE_PATHS

_MOST_BYTES = 20_000_000


def load_game(settings: GameSettings) -> Game:
    """Settings are what travels to workers. Each process builds a game once."""
    return _build(self_contained(settings).model_dump_json())


@functools.lru_cache(maxsize=8)
def _build(text: str) -> Game:
    settings = SelfContained.model_validate_json(text)
    if settings.payoffs:
        return TableGame(np.array([settings.payoffs.row, settings.payoffs.column]))
    if settings.pettingzoo:
        from raykiln.kinds.psro.games.zoo import ZooGame

        return ZooGame(settings.pettingzoo, settings.params)
    name, random_seats = settings.name or "", settings.random_seats
    if name == "harvest":
        return Harvest(settings.params)
    bargains = name.partition("(")[0] == "bargaining"
    make, random_seats = Bargaining if bargains else SpielGame, bargains if random_seats == "auto" else random_seats
    if not (settings.file and settings.file_parameter and settings.content is not None):
        return make(load_named(name, settings.params), random_seats)
    if name in GAMBIT_GAMES:
        return SpielGame(load_gambit(settings.content, settings.file), random_seats, Path(settings.file).name)
    spiel = load_with_file(name, settings.params, settings.file_parameter, settings.content)
    return make(spiel, random_seats, f"{name} on {Path(settings.file).name}")


def is_symmetric(settings: GameSettings) -> bool:
    """Whether the players share one population."""
    game = load_game(settings)
    if settings.symmetric == "auto":
        return game.symmetric_by_default and not game.asymmetry
    if settings.symmetric and game.asymmetry:
        raise InputError.at("game.symmetric", f"{game.asymmetry}. Remove it.")
    return settings.symmetric


class SelfContained(GameSettings):
    """Settings that need no file."""

    content: str | None = None


def content_of(settings: GameSettings) -> str | None:
    whole = self_contained(settings)
    return whole.content if isinstance(whole, SelfContained) else None


def self_contained(settings: GameSettings) -> GameSettings:
    if not settings.file or (isinstance(settings, SelfContained) and settings.content is not None):
        return settings
    path, key = Path(settings.file), f"game.params.{settings.file_parameter}"
    if not path.is_file():
        raise InputError.at(key, f"there is no file {path}. {RELATIVE_PATHS}")
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError.at(key, f"{path} cannot be read: {error.strerror}. Change its permissions.") from None
    if len(raw) > _MOST_BYTES:
        raise InputError.at(key, f"{path} has more than {_MOST_BYTES:,} bytes. Use a smaller game.")
    # Only names can be in another encoding, and they change no payoff.
    content, _ = webencodings.decode(raw, "utf-8", errors="replace")
    if "\0" in content:
        raise InputError.at(key, f"{path} is not text in UTF-8, or in UTF-16 with a byte-order mark. Save it as UTF-8.")
    return SelfContained(**dict(settings) | {"content": content})
