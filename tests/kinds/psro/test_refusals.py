"""Sizes past the limits, and what a trained population is handed."""

import numpy as np
import pyspiel
import pytest

import raykiln
from raykiln.engines.rl.network import Network
from raykiln.errors import InputError
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.play import Neural
from raykiln.kinds.psro.serving import serve
from raykiln.kinds.psro.state import State
from raykiln.kinds.psro.trained import Population
from support.equilibria import psro_job

KUHN, HARVEST, BIDS = {"name": "kuhn_poker"}, {"name": "harvest"}, {"pettingzoo": "support.zoo_games:Bids"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"game": {"name": "goofspiel", "params": {"num_cards": 10**8}}}, "needs more than 512 MiB"),
        ({"game": {"name": "goofspiel(num_cards=3000)"}}, "18,009,002 numbers in an observation"),
        ({"game": {"name": "goofspiel", "params": {"num_cards": -1}}}, "defaults: num_cards=13"),
        ({"game": {"name": "breakthrough", "params": {"rows": 0}}}, "rows=0: a value is outside what the game allows"),
        ({"game": {"name": "laser_tag", "params": {"horizon": 10**9}}}, "has not ended after 100,000 moves"),
        ({"game": HARVEST | {"params": {"steps": 1e12}}}, "from 1 to 100,000"),
        ({"iterations": 10**9}, "iterations: expected at most"),
        ({"iterations": 1000, "solver": "alpha-rank"}, "would run out of memory past 200"),
        ({"oracle": {"hidden": [10**9]}}, "oracle.hidden"),
        ({"oracle": {"batch": 10**12}}, "oracle.batch: expected at most"),
        ({"oracle": {"batch": 10**7}, "game": {"name": "chess"}}, "takes 59,540,000,000 numbers in chess"),
        ({"oracle": {"name": "sac", "replay": 10**12}}, "oracle.replay: expected at most"),
        ({"payoffs": {"episodes": 10**12}}, "payoffs.episodes: expected at most"),
        ({"regret": {"episodes": 10**12}}, "regret.episodes: expected at most"),
        ({"exploration": {"clone_steps": 10**12}}, "exploration.clone_steps: expected at most"),
    ],
    ids=str,
)
def test_an_absurd_size_is_refused_in_plain_words(capfd, values, message):
    with pytest.raises(InputError) as error:
        raykiln.check({"kind": "psro", "game": KUHN, **values})
    assert message in str(error.value) and ".cc:" not in str(error.value) + capfd.readouterr().err


def population_of(game):
    settings = psro_job(game=game).game
    inputs, actions = load_game(settings).observation_size, load_game(settings).actions
    member = Neural(Network(((np.zeros((inputs, actions), np.float32), np.zeros(actions, np.float32)),)))
    cell = np.zeros((2, 1, 1))
    return Population(settings, State(((member,),), cell, cell, np.ones((1, 1)), cell))


@pytest.mark.parametrize(
    ("game", "arguments", "message"),
    [
        (HARVEST, [np.zeros(83)], "has the shape (83,). Give numbers in the shape (84,)"),
        (HARVEST, [np.full(84, np.nan)], "holds nan at [0]"),
        (HARVEST, [], "is missing"),
        (HARVEST, [np.zeros(84), [8]], "from 0 to 7"),
        (HARVEST, [np.zeros(84), [True] * 8], "legal actions' numbers"),
        (KUHN, [np.zeros(11)], "Give a state of that game"),
        (KUHN, [pyspiel.load_game("tic_tac_toe").new_initial_state()], "was given a state of tic_tac_toe"),
        (BIDS, [1], "Give a dict with the keys"),
        (BIDS, [{"observation": -1, "action_mask": [1, 1, 0]}], "whole numbers in Discrete(4)"),
        (BIDS, [{"observation": np.nan, "action_mask": [1, 1, 0]}], "observation holds nan"),
        (BIDS, [{"observation": 1, "action_mask": [1, 1]}], "action_mask has the shape (2,)"),
        (BIDS, [{"observation": 1, "action_mask": [0, 0, 0]}], "allows no action"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_act_says_what_is_wrong_with_its_input(game, arguments, message):
    with pytest.raises(InputError) as error:
        population_of(game).player(0).act(*arguments)
    assert message in str(error.value)


def test_the_other_ways_to_play_check_their_input_too():
    kuhn, served = population_of(KUHN), serve(population_of(HARVEST))
    assert served.predict(served.example)[0] == pytest.approx([1 / 8] * 8)
    assert population_of(HARVEST).player(0).act(np.zeros((4, 3, 7)), legal=[5]) == 5
    for call, message in [
        (lambda: kuhn.action_probabilities(kuhn.new_initial_state()), "does not move"),
        (lambda: kuhn.play(10**12), "from 1 to 10,000,000"),
        (lambda: served.predict(served.example | {"observation": np.full((1, 84), np.nan)}), "holds nan"),
        (lambda: served.predict(served.example | {"seat": np.array([-1])}), "Give 0 or 1"),
        (lambda: serve(kuhn).predict({"seat": [0], "history": ["0 x"]}), "parted by spaces"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
