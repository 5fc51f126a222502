"""A population in MLflow's registry: a decision in each row, and the probability of each action out."""

from typing import Any

import numpy as np
import pandas

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.errors import InputError
from raykiln.kinds.psro.arguments import finite_array, require_seat, require_whole
from raykiln.kinds.psro.games.interface import Views
from raykiln.kinds.psro.games.spiel import SpielGame
from raykiln.kinds.psro.games.table import TableGame
from raykiln.kinds.psro.trained import Population
from raykiln.plugins.interface import Served


def serve(population: Population) -> Served:
    # A user's environment need not be there to run its networks.
    game = None if population.settings.pettingzoo else population.game
    if isinstance(game, TableGame):
        table = np.array([np.pad(each, (0, game.actions - len(each))) for each in population.strategies()])
        return Served(pandas.DataFrame({"seat": [0]}), lambda inputs: table[[*map(require_seat, inputs["seat"])]])
    if isinstance(game, SpielGame):
        state = game.spiel.new_initial_state()
        while state.is_chance_node():
            state.apply_action(state.legal_actions()[0])
        example = {"seat": game.roles_to_move(state)[:1], "history": [" ".join(map(str, state.history()))]}
        return Served(pandas.DataFrame(example), lambda inputs: _by_history(population, game, inputs))
    layers = population.state.population(0)[-1].network.layers  # type: ignore[union-attr]
    arrays: dict[str, np.ndarray] = {
        "seat": np.zeros(1, dtype=np.int64),
        "episode": np.zeros(1, dtype=np.int64),
        "observation": np.zeros((1, len(layers[0][0]))),
        "action_mask": np.ones((1, len(layers[-1][1])), dtype=bool),
    }
    return Served(arrays, lambda inputs: _by_observation(population, inputs, arrays))


def _by_history(population: Population, game: SpielGame, inputs: Any) -> np.ndarray:
    rows = np.zeros((len(inputs), game.actions))
    for row, seat, history in zip(rows, inputs["seat"], inputs["history"], strict=True):
        if not isinstance(history, str) or not all(word.isdecimal() for word in history.split()):
            raise InputError(f"The history is {history!r}. Give the actions' numbers, parted by spaces.")
        state, actions = game.spiel.new_initial_state(), [int(word) for word in history.split()]
        while actions:
            roles = game.roles_to_move(state)
            taken, actions = (actions[:2], actions[2:]) if state.is_simultaneous_node() else (actions[:1], actions[1:])
            legal = [state.legal_actions(role) for role in roles] or [state.legal_actions()]
            if len(taken) != len(legal) or any(each not in allowed for each, allowed in zip(taken, legal, strict=True)):
                raise InputError(f"In the history {history!r}, {taken} is illegal. Legal were {legal}.")
            game.apply(state, roles, taken)
        if seat not in game.roles_to_move(state):
            raise InputError(f"After the history {history!r} it is not player {seat}'s turn.")
        odds = population.action_probabilities(state, int(seat))
        row[list(odds)] = list(odds.values())
    return rows


def _by_observation(population: Population, inputs: Any, example: dict[str, np.ndarray]) -> np.ndarray:
    """An episode's number picks the member, so that one plays all of it."""
    count = len(inputs["seat"])
    given = {name: finite_array(name, inputs[name], (count, *each.shape[1:])) for name, each in example.items()}
    views, rows = Views(given["observation"], given["action_mask"] != 0), []
    for row, (seat, episode) in enumerate(zip(inputs["seat"].tolist(), inputs["episode"].tolist(), strict=True)):
        require_whole("episode", episode, 0, 2**63 - 1)
        if not views.masks[row].any():
            raise InputError(f"Row {row} of action_mask allows no action. Mark the legal ones.")
        members = population.state.population(require_seat(seat))
        member = members[random_stream(seat, episode).choice(len(members), p=population.mixtures[seat])]
        rows.append(member.probabilities(views.take(np.array([row])))[0])
    return np.array(rows, dtype=np.float64)
