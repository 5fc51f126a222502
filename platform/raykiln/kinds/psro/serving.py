"""A population's answer to a batch: a decision in each row, and the probability of each action out."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas

from raykiln.data.columns import labels
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.errors import InputError
from raykiln.kinds.psro.arguments import finite_array, require_seat, require_whole
from raykiln.kinds.psro.games.interface import Game, Views
from raykiln.kinds.psro.games.spiel import SpielGame
from raykiln.kinds.psro.games.table import TableGame
from raykiln.plugins.batches import has_values, row_by_row, values_in
from raykiln.plugins.interface import Served

if TYPE_CHECKING:
    from raykiln.kinds.psro.trained import Population


def serve(population: "Population") -> Served:
    example: Any
    if isinstance(game := _game_of(population), TableGame):
        example = pandas.DataFrame({"seat": [0]})
    elif isinstance(game, SpielGame):
        state = game.spiel.new_initial_state()
        while state.is_chance_node():
            state.apply_action(state.legal_actions()[0])
        history = " ".join(map(str, state.history()))
        example = pandas.DataFrame({"seat": game.roles_to_move(state)[:1], "history": [history]})
    else:
        size, actions = _network_sizes(population)
        example = {name: np.zeros(1, dtype=np.int64) for name in ("seat", "episode")}
        example |= {"observation": np.zeros((1, size)), "action_mask": np.ones((1, actions), dtype=bool)}
    return Served(example, functools.partial(probabilities_in, population))


def probabilities_in(population: "Population", batch: Any) -> np.ndarray:
    """[rows, actions]"""
    seats = values_in(batch, "seat").tolist()
    if isinstance(game := _game_of(population), TableGame):
        table = np.array([np.pad(each, (0, game.actions - len(each))) for each in population.strategies()])
        return table[row_by_row(batch, require_seat, seats)]
    if isinstance(game, SpielGame):
        in_table = isinstance(batch, pandas.DataFrame)
        histories = labels(batch, "history", allow_empty=True) if in_table else values_in(batch, "history")
        return np.array(row_by_row(batch, functools.partial(_by_history, population, game), seats, histories))
    size, actions = _network_sizes(population)
    masks = values_in(batch, "action_mask") if has_values(batch, "action_mask") else np.ones((len(seats), actions))
    columns = seats, values_in(batch, "episode").tolist(), values_in(batch, "observation"), masks
    by_observation = functools.partial(_by_observation, population, size, actions)
    return np.array(row_by_row(batch, by_observation, *columns), dtype=np.float64)


def _game_of(population: "Population") -> Game | None:
    """A user's environment need not be there to run its networks."""
    return None if population.settings.pettingzoo else population.game


def _network_sizes(population: "Population") -> tuple[int, int]:
    layers = population.state.population(0)[-1].network.layers  # type: ignore[union-attr]
    return len(layers[0][0]), len(layers[-1][1])


def _by_history(population: "Population", game: SpielGame, seat: Any, history: Any) -> np.ndarray:
    if not isinstance(history, str) or not all(word.isdecimal() for word in history.split()):
        raise InputError(f"The history is {history!r:.60}. Give the actions' numbers, parted by spaces.")
    state, actions = game.spiel.new_initial_state(), [int(word[:20]) for word in history.split()]
    while actions:
        roles = game.roles_to_move(state)
        taken, actions = (actions[:2], actions[2:]) if state.is_simultaneous_node() else (actions[:1], actions[1:])
        legal = [state.legal_actions(role) for role in roles] or [state.legal_actions()]
        if len(taken) != len(legal) or any(each not in allowed for each, allowed in zip(taken, legal, strict=True)):
            raise InputError(f"In the history {history!r}, {taken} is illegal. Legal were {legal}.")
        game.apply(state, roles, taken)
    if require_seat(seat) not in game.roles_to_move(state):
        raise InputError(f"After the history {history!r} it is not player {seat}'s turn.")
    odds, row = population.action_probabilities(state, int(seat)), np.zeros(game.actions)
    row[list(odds)] = list(odds.values())
    return row


def _by_observation(
    population: "Population", size: int, actions: int, seat: Any, episode: Any, observation: Any, mask: Any
) -> np.ndarray:
    """An episode's number picks the member, so that one plays all of it."""
    require_whole("episode", episode, 0, 2**63 - 1)
    views = Views(
        finite_array("observation", observation, (1, size)), finite_array("action_mask", mask, (1, actions)) != 0
    )
    if not views.masks.any():
        raise InputError("action_mask allows no action. Mark the legal ones.")
    members = population.state.population(require_seat(seat))
    member = members[random_stream(seat, episode).choice(len(members), p=population.mixtures[seat])]
    return member.probabilities(views)[0]
