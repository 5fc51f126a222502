"""The games, their trees, and what is refused."""

import numpy as np
import pytest
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability

import raykiln
from raykiln.engines.rl.network import draw
from raykiln.errors import InputError, TrainingError
from raykiln.kinds.psro.games import harvest
from raykiln.kinds.psro.games.catalogue import is_symmetric, load_game
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.plan import preflight
from raykiln.kinds.psro.play import Uniform, play, record
from support.equilibria import iterate, psro_job

BIDS = "support.zoo_games:Bids"


def random_episodes(count, **game):
    lineups = np.zeros((count, 2), dtype=int)
    return record(load_game(GameSettings(**game)), [Uniform()], lineups, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "nash_conv", "value"), [("kuhn_poker", 11 / 12, 0.125), ("leduc_poker", 4.747222, -0.078125)]
)
def test_uniform_play_has_the_known_regret_and_simulation_agrees(name, nash_conv, value):
    measures = next(iterate(psro_job(game={"name": name}, oracle={"name": "exact"}))).measures
    assert (measures["nash_conv"], measures["value/0"]) == pytest.approx((nash_conv, value), abs=1e-6)
    returns = random_episodes(4000, name=name)[0][:, 0]
    assert returns.mean() == pytest.approx(value, abs=4 * returns.std() / 4000**0.5)


def test_a_simultaneous_game_has_the_regret_of_its_turn_based_form():
    import pyspiel

    name = "goofspiel(num_cards=3,imp_info=True)"
    turn_based = pyspiel.load_game_as_turn_based(name)
    expected = exploitability.nash_conv(turn_based, spiel_policy.UniformRandomPolicy(turn_based))
    states = list(iterate(psro_job(game={"name": name}, oracle={"name": "exact"}, iterations=25)))
    assert states[0].measures["nash_conv"] == pytest.approx(expected)
    assert states[-1].measures["nash_conv"] < 1e-6


def test_bargaining_is_symmetric_through_its_random_first_mover():
    returns, steps = random_episodes(4000, name="bargaining")
    assert returns.sum(axis=1).mean() == pytest.approx(3.47, abs=0.35)
    opens = steps.observations[:, -2] == 1
    assert steps.seats[opens].mean() == pytest.approx(0.5, abs=0.04)
    assert is_symmetric(GameSettings(name="bargaining")) and is_symmetric(GameSettings(name="matrix_rps"))
    assert not is_symmetric(GameSettings(name="bargaining", random_seats=False))


@pytest.mark.parametrize(
    ("params", "random_seats"), [({"discount": 0.9}, True), ({"max_turns": 3, "max_num_instances": 7}, False)]
)
def test_bargaining_on_arrays_shows_allows_and_pays_what_openspiel_does(params, random_seats):
    game = load_game(GameSettings(name="bargaining", params=params, random_seats=random_seats))
    talks = game.start(200, random := np.random.default_rng(0))
    states, openers = [game.spiel.new_initial_state().child(deal) for deal in talks.deals], talks.openers
    while turn := talks.turn():
        assert turn.episodes.tolist() == [index for index, state in enumerate(states) if not state.is_terminal()]
        actions = draw(turn.views.masks * np.r_[np.ones(120), 4], random)
        for row, episode in enumerate(turn.episodes):
            role = states[episode].current_player()
            expected = game.decision(states[episode], role, role ^ openers[episode], keys=False)
            assert np.array_equal(turn.views.observations[row], expected.observation)
            assert (turn.seats[row], turn.views.masks[row].nonzero()[0].tolist()) == (expected.seat, expected.legal)
            states[episode].apply_action(actions[row])
        talks.play(actions)
    paid = [state.returns()[:: 1 - 2 * opener] for state, opener in zip(states, openers, strict=True)]
    assert all(state.is_terminal() for state in states) and talks.returns == pytest.approx(np.array(paid))
    assert 0 < talks.returns.any(axis=1).mean() < 1


@pytest.mark.parametrize(
    "game",
    [
        {"name": "bargaining", "params": {"prob_end": 0.3}},
        {"name": "leduc_poker"},
        {"name": "harvest", "params": {"map": "dense", "steps": 80}},
        {"name": "laser_tag", "params": {"horizon": 20}},
        {"name": "python_iterated_prisoners_dilemma"},
        {"pettingzoo": BIDS},
        {"pettingzoo": "support.zoo_games:bids_in_turns"},
    ],
    ids=str,
)
def test_each_seats_rewards_add_up_to_its_return(game):
    returns, steps = random_episodes(20, **game)
    totals = np.zeros((20, 2))
    np.add.at(totals, (steps.episodes, steps.seats), steps.rewards)
    moved = np.zeros((20, 2), dtype=int)
    np.add.at(moved, (steps.episodes, steps.seats), steps.last)
    assert totals == pytest.approx(returns) and (moved == 1).all()
    assert steps.masks[np.arange(len(steps)), steps.actions].all()


def test_both_pettingzoo_interfaces_play_the_same_game():
    parallel, in_turns = (
        random_episodes(500, pettingzoo=path)[0] for path in (BIDS, "support.zoo_games:bids_in_turns")
    )
    assert set(parallel.ravel()) == set(in_turns.ravel()) == {4, 5, 6, 7, 8}


def test_an_illegal_action_is_an_error():
    class Folds:
        def probabilities(self, views):
            return np.eye(3)[np.zeros(len(views.masks), dtype=int)]

    with pytest.raises(TrainingError, match=r"illegal action 0 in leduc_poker. Legal were \[1, 2\]"):
        play(
            load_game(GameSettings(name="leduc_poker")),
            [Folds()],
            np.zeros((1, 2), dtype=int),
            np.random.default_rng(0),
        )


def field(places, headings, count=1):
    fields = harvest.Harvest({}).start(count, np.random.default_rng(0))
    fields.places[:], fields.headings[:] = [harvest.cell(*place) for place in places], headings
    return fields


UP, EAST, DOWN, WEST = range(4)


def test_harvest_shows_three_lanes_ahead():
    empty, walls, apples, players = field([(0, 0), (0, 3)], [EAST, UP]).turn().views.observations[0].reshape(4, 3, 7)
    assert walls[0].all() and not walls[1:].any()
    assert apples[2].tolist() == [0, 0, 1, 1, 1, 0, 0]
    assert players[1].tolist() == [1, 0, 0, -1, 0, 0, 0]
    assert (empty + walls + apples + np.abs(players) == 1).all()


def test_harvest_tells_the_critic_who_is_away_though_neither_player_sees_it():
    fields = field([(0, 0), (0, 6)], [EAST, WEST])
    fields.play(np.array([harvest.FIRE, harvest.WAIT]))
    assert fields.turn().hints[:, 2:6].tolist() == [[0, 0, 2.5, 1], [2.5, 1, 0, 0]]


def test_harvest_pays_for_apples_and_stops_a_clash():
    fields = field([(0, 2), (1, 1)], [DOWN, EAST])
    fields.play(np.array([harvest.FORWARD, harvest.FORWARD]))
    assert fields.places.tolist() == [[harvest.cell(0, 2), harvest.cell(1, 1)]] and not fields.returns.any()
    fields.play(np.array([harvest.BACK, harvest.RIGHT]))
    assert fields.places.tolist() == [[harvest.cell(0, 2), harvest.cell(2, 1)]] and fields.returns.tolist() == [[0, 1]]


def test_a_beam_removes_its_target_for_25_steps_unless_both_hit():
    fields = field([(0, 0), (0, 6)], [EAST, WEST])
    fields.play(np.array([harvest.FIRE, harvest.FIRE]))
    assert fields.turn().views.masks.all()
    fields.play(np.array([harvest.FIRE, harvest.WAIT]))
    away = 0
    while fields.turn().views.masks[1].sum() == 1:
        fields.play(np.array([harvest.WAIT, harvest.WAIT]))
        away += 1
    assert away == 25 and fields.places[0, 1] != fields.places[0, 0]


@pytest.mark.parametrize(("neighbours", "chance"), [(1, 0.005), (2, 0.02), (4, 0.05)])
def test_apples_regrow_by_their_neighbours_and_the_last_ends_the_game(neighbours, chance):
    fields = field([(0, 0), (0, 6)], [UP, UP], count=20_000)
    fields.apples[:] = False
    fields.apples[:, [harvest.cell(*place) for place in [(2, 1), (2, 5), (1, 2), (3, 4)][:neighbours]]] = True
    fields.play(np.full(40_000, harvest.WAIT))
    assert fields.apples[:, harvest.cell(2, 3)].mean() == pytest.approx(chance, rel=0.3)
    fields.apples[:] = False
    fields.play(np.full(40_000, harvest.WAIT))
    assert fields.turn() is None


TABLE = {"row": [[1, 0], [0, 1]], "column": [[1, 0], [0, 2]]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"game": {"name": "kuhn_pocker"}}, "game.name: there is no game 'kuhn_pocker'. Did you mean kuhn_poker?"),
        ({"game": {"name": "kuhn_poker", "params": {"players": 3}}}, "has 3 players, and psro takes two"),
        ({"game": {"name": "kuhn_poker(players=4)"}}, "has 4 players"),
        ({"game": {"name": "catch"}}, "has 1 player,"),
        ({"game": {"name": "bargaining", "params": {"discont": 1}}}, "Did you mean discount?"),
        ({"game": {"name": "bargaining", "params": {"discount": "x"}}}, "expected a number"),
        ({"game": {"name": "harvest", "params": {"map": "dens"}}}, "Did you mean dense?"),
        ({"game": {"name": "kuhn_poker", "symmetric": True}}, "kuhn_poker is not known to be symmetric"),
        ({"game": {"payoffs": TABLE, "symmetric": True}}, "row[1][1] is 1 and column[1][1] is 2"),
        ({"game": {"payoffs": TABLE | {"row": [[1, 0], [0]]}}}, "game.payoffs.row.1: has 1 payoffs"),
        ({"game": {"payoffs": TABLE | {"column": [[1, 0]]}}}, "game.payoffs.column: has 1 lines"),
        ({"game": {"payoffs": TABLE | {"row": [[1, 0], [0, float("nan")]]}}}, "row.1.1: expected a finite number"),
        ({"game": {"payoffs": TABLE, "name": "kuhn_poker"}}, "Give exactly one"),
        ({"game": {"name": "chess"}, "oracle": {"name": "exact"}}, "oracle.name: exact walks the whole game"),
        ({"game": {"name": "bargaining"}, "payoffs": {"exact": True}}, "payoffs.exact: needs the whole game tree"),
        ({"game": {"payoffs": TABLE}, "oracle": {"name": "exact"}, "exploration": {}}, "does not learn"),
        ({"game": {"payoffs": TABLE}, "oracle": {"tau": 0.1}}, "oracle.tau: the ppo oracle has no use for it"),
        ({"game": {"pettingzoo": "no_such_module:env"}}, "there is no module 'no_such_module'"),
        ({"game": {"pettingzoo": "rm -rf"}}, "expected module:name"),
    ],
)
def test_the_quick_check_refuses(values, message):
    with pytest.raises(InputError) as error:
        raykiln.check({"kind": "psro", **values})
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ({"params": {"players": 3}}, "has 3 players"),
        ({"params": {"colour": 3}}, "raised TypeError"),
        ({"params": {"bonus": 5}, "symmetric": True}, "not symmetric: random players get"),
    ],
)
def test_the_preflight_tries_the_users_environment(game, message):
    with pytest.raises(InputError, match=message):
        preflight(psro_job(game={"pettingzoo": BIDS, **game}), 1, None)


def test_a_game_with_its_own_generator_follows_the_seed():
    assert np.array_equal(*(random_episodes(30, name="negotiation")[0] for _ in range(2)))
