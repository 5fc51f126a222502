"""Checks of what a user hands a trained population."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces

from raykiln.errors import InputError
from raykiln.kinds.psro.games.spiel import SpielGame


def require_seat(seat: Any) -> int:
    if not isinstance(seat, int | np.integer) or seat not in (0, 1):
        raise InputError(f"The seat is {seat!r}. Give 0 or 1.")
    return int(seat)


def require_whole(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least:,} to {most:,}.")


def finite_array(name: str, value: Any, shape: tuple[int, ...], *also: tuple[int, ...]) -> np.ndarray:
    """`value` in that shape, from which it may differ by axes of length 1. It may `also` come in those shapes."""
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is {value!r:.60}. Give numbers in the shape {shape}.") from None
    if value is None or array.squeeze().shape not in (tuple(size for size in shape if size != 1), *also):
        found = "is missing" if value is None else f"has the shape {array.shape}"
        raise InputError(f"{name} {found}. Give numbers in the shape {shape}.")
    array = array.reshape(shape)
    # The networks compute in float32.
    for place in np.argwhere(~(np.abs(array) <= np.finfo(np.float32).max))[:1].tolist():
        raise InputError(f"{name} holds {array[tuple(place)]} at {place}. Give finite numbers.")
    return array


def require_in_space(name: str, value: Any, space: spaces.Space[Any]) -> None:
    """A Box's bounds are not checked, as many environments exceed their own."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not set(space) <= set(value):
            raise InputError(f"{name} is {value!r:.60}. Give a dict with the keys {', '.join(space)}.")
        for key, part in space.items():
            require_in_space(f"{name}'s {key}", value[key], part)
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, Sequence | np.ndarray) or len(value) != len(space):
            raise InputError(f"{name} is {value!r:.60}. Give a tuple of {len(space)} parts.")
        for index, part in enumerate(space):
            require_in_space(f"{name}'s part {index}", value[index], part)
    elif space.shape is not None:
        finite_array(name, value, space.shape)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            array, counts = np.asarray(value), space.n if isinstance(space, spaces.Discrete) else space.nvec
            if array.dtype.kind not in "iub" or ((array < space.start) | (array - space.start >= counts)).any():
                raise InputError(f"{name} is {value!r:.60}. Give whole numbers in {space}.")


def require_state(state: Any, game: SpielGame) -> None:
    def shape(spiel: Any) -> tuple[Any, ...]:
        kind = spiel.get_type()
        by_recall = kind.provides_information_state_tensor and spiel.information_state_tensor_shape()
        seen = by_recall or (kind.provides_observation_tensor and spiel.observation_tensor_shape())
        return kind.short_name, spiel.num_players(), spiel.num_distinct_actions(), seen

    if not isinstance(state, pyspiel.State) or shape(state.get_game()) != shape(game.spiel):
        found = f"a state of {state.get_game()}" if isinstance(state, pyspiel.State) else f"{state!r:.60}"
        advice = "Give a state of that game, as from population.new_initial_state()."
        raise InputError(f"This population plays {game.title}, and was given {found}. {advice}")
