"""From settings to a game."""

import functools

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.psro.games.harvest import Harvest
from raykiln.kinds.psro.games.interface import Game
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.games.spiel import SpielGame
from raykiln.kinds.psro.games.table import TableGame


def load_game(settings: GameSettings) -> Game:
    """Settings are what travels to workers. Each process builds a game once."""
    return _build(settings.model_dump_json())


@functools.lru_cache(maxsize=8)
def _build(text: str) -> Game:
    settings = GameSettings.model_validate_json(text)
    if settings.payoffs:
        return TableGame(np.array([settings.payoffs.row, settings.payoffs.column]))
    if settings.pettingzoo:
        from raykiln.kinds.psro.games.zoo import ZooGame

        return ZooGame(settings.pettingzoo, settings.params)
    name, random_seats = settings.name or "", settings.random_seats
    if name == "harvest":
        return Harvest(settings.params)
    return SpielGame(
        name, settings.params, name.partition("(")[0] == "bargaining" if random_seats == "auto" else random_seats
    )


def is_symmetric(settings: GameSettings) -> bool:
    """Whether the players share one population."""
    game = load_game(settings)
    if settings.symmetric == "auto":
        return game.symmetric_by_default and not game.asymmetry
    if settings.symmetric and game.asymmetry:
        raise InputError.at("game.symmetric", f"{game.asymmetry}. Remove it.")
    return settings.symmetric
