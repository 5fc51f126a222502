"""The PSRO loop, its payoffs and its saved form, without Ray."""

import json

import numpy as np
import pyspiel
import pytest
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability

import raykiln
from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.engines.tasks.saved import Saved
from raykiln.errors import InputError
from raykiln.kinds.psro import trained
from raykiln.kinds.psro.exploration import Buffer, best_of, score
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.games.tree import walk
from raykiln.kinds.psro.loop import ExactOracle, Psro
from raykiln.kinds.psro.payoffs import Plans, Simulator
from raykiln.kinds.psro.play import Neural, Uniform, record
from raykiln.kinds.psro.regret import bound, verdict
from raykiln.kinds.psro.report import report
from raykiln.kinds.psro.state import State
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store
from support.equilibria import iterate, psro_job
from support.runs import make_run

EXACT = {"name": "exact"}


def exact_job(name="kuhn_poker", **values):
    return psro_job(**{"game": {"name": name}, "oracle": EXACT, **values})


def last(job):
    return list(iterate(job))[-1]


def test_kuhn_poker_is_solved_exactly():
    measures = last(exact_job()).measures
    assert measures["nash_conv"] < 1e-6 and measures["value/0"] == pytest.approx(-1 / 18, abs=1e-9)


@pytest.mark.parametrize(
    "job",
    [
        exact_job(iterations=4),
        exact_job("leduc_poker", iterations=5),
        exact_job(game={"name": "kuhn_poker", "random_seats": True}, iterations=3),
    ],
    ids=["kuhn", "leduc", "random seats"],
)
def test_openspiel_finds_our_nash_conv_in_the_export(job, tmp_path):
    state, run, target = last(job), make_run(tmp_path, job), Store(tmp_path / "export")
    state.saved(job.game).write(model_folder(run))
    trained.load_model(run).save(target)
    game, ours = pyspiel.load_game(job.game.name), state.measures["nash_conv"]
    assert exploitability.nash_conv(game, trained.Population.load(target)) == pytest.approx(ours, abs=1e-9)
    assert ours > 0.01
    if job.game.random_seats == "auto":
        table = spiel_policy.TabularPolicy(game)
        for seat in json.loads(target.read("policy.json")):
            for key, odds in seat.items():
                table.policy_for_key(key)[list(map(int, odds))] = list(odds.values())
        assert exploitability.nash_conv(game, table) == pytest.approx(ours, abs=1e-9)


@pytest.mark.parametrize("random_seats", [False, True])
def test_simulated_payoffs_lie_within_their_standard_errors(random_seats):
    game = {"name": "kuhn_poker", "random_seats": random_seats}
    job = exact_job(game=game, iterations=5, payoffs={"exact": False, "episodes": 400})
    states, exact, plans = list(iterate(job)), np.zeros((2, 0, 0)), Plans(walk(load_game(job.game)))
    for state in states:
        exact = plans.extend(exact, state.populations)
    noisy = state.errors > 1e-12
    assert len(state.populations) == 2 - random_seats
    assert 0.5 < ((state.payoffs - exact)[noisy] / state.errors[noisy]).std() < 1.5
    assert state.payoffs[~noisy] == pytest.approx(exact[~noisy])
    assert (state.payoffs[:, :-1, :-1] == states[-2].payoffs).all()


def test_the_bound_from_fresh_responses_meets_the_truth_when_they_are_best_ones():
    job = exact_job(iterations=2, payoffs={"episodes": 4000}, regret={"episodes": 4000})
    plans, calls = Plans(walk(load_game(job.game))), []

    class Counted(ExactOracle):
        def respond(self, state, seat, beta, start, budget=1):
            calls.append((state.iteration, seat, isinstance(start, Uniform), budget))
            return super().respond(state, seat, beta, start)

    psro = Psro(job, Counted(plans), None)
    state = psro.next(psro.next(psro.first()))
    population = trained.Population(job.game, state)
    truth, measures = exploitability.nash_conv(population.game.spiel, population), state.measures
    assert measures["nash_conv_lower_bound"] == pytest.approx(truth, abs=4 * measures["nash_conv_standard_error"])
    assert "nash_conv" not in measures and measures["nash_conv_standard_error"] < 0.05
    assert len(calls) == len(set(calls))
    # The last bound starts both afresh and from the newest member, with four times the budget.
    assert [call[2:] for call in calls if call[1] == 0] == [(True, 1), (True, 1), (True, 4), (False, 4)]


def test_the_bound_plays_a_hesitant_response_greedily_and_rescores_a_lucky_table():
    job = psro_job(game={"payoffs": {"row": [[1, 1], [0, 0]], "column": [[1, 0], [1, 0]]}})
    hesitant = Neural(Network(((np.zeros((1, 2), np.float32), np.float32([0.01, 0])),)))
    lucky = np.full((2, 1, 1), 0.9)
    state = State(((Uniform(),),), lucky, 0 * lucky, np.ones((1, 1)), np.ones((1, 2, 1)))
    found = bound(state, [[hesitant]], Simulator(job.game, IN_THIS_PROCESS), 4000, (0,))
    assert found.values == pytest.approx([0.5, 0.5], abs=2 * found.welfare_error)
    assert found.best == pytest.approx([1, 1], abs=2 * found.regret_error) and found.regret_error < 0.02


@pytest.mark.parametrize(
    ("least", "most", "value", "small", "large"),
    [(0, 9, 6, 0.5, 0.7), (-1, 1, 0, 0.01, 0.03), (1000, 1001, 1000.5, 0.09, 0.11), (0, 130, 10, 1.2, 1.4)],
    ids=["a share of the welfare", "zero-sum", "shifted", "a poor equilibrium"],
)
def test_a_regret_is_small_beside_the_welfare_wherever_the_games_zero_lies(least, most, value, small, large):
    payoffs, values = np.tile([[least, most]], (2, 1, 1)), {"value/0": value, "value/1": value}
    assert verdict(payoffs, values | {"nash_conv": small}) == "near an equilibrium"
    assert "learned responses" in verdict(payoffs, values | {"nash_conv_lower_bound": small})
    assert verdict(payoffs, values | {"nash_conv_lower_bound": large}) == "not an equilibrium"
    noisy = values | {"nash_conv_lower_bound": large, "nash_conv_standard_error": large - small}
    assert verdict(payoffs, noisy).startswith("perhaps not an equilibrium")


def test_the_best_of_many_deviations_gains_nothing_by_luck_at_an_equilibrium():
    job, nothing = psro_job(game={"name": "matrix_rps"}), np.zeros((2, 1, 1))
    state, size = State(((Uniform(),),), nothing, nothing, np.ones((1, 1)), np.ones((1, 2, 1))), 100
    inputs, simulator = load_game(job.game).observation_size, Simulator(job.game, IN_THIS_PROCESS)
    pure = [Neural(Network(((np.zeros((inputs, 3), np.float32), 20 * row),))) for row in np.eye(3, dtype=np.float32)]
    found = [bound(state, [pure], simulator, size, (seed,)) for seed in range(60)]
    assert np.mean([each.best[0] for each in found]) == pytest.approx(0, abs=3 * (2 / 3 / size / 60) ** 0.5)


@pytest.mark.parametrize(("iterations", "said"), [(1, "not an equilibrium"), (15, "near an equilibrium")])
def test_the_result_the_report_and_eval_say_whether_it_is_an_equilibrium(iterations, said, tmp_path):
    job = {"kind": "psro", "game": {"name": "kuhn_poker"}, "oracle": EXACT, "iterations": iterations}
    run = raykiln.run(job, local=True, storage=tmp_path)
    assert run.result["welfare_is"] == raykiln.load_model(run).evaluate()["welfare_is"] == said
    assert ("not an equilibrium" in report(run.folder, run.result).summary) == (iterations == 1)


@pytest.mark.parametrize("oracle", ["ppo", "sac"])
def test_a_warm_response_goes_on_from_the_newest_member_also_after_a_resume(oracle, tmp_path):
    small = {"name": oracle, "start": "warm", "steps": 200, "batch": 200, "minibatch": 100, "hidden": [8], "lr": 1e-4}
    values = {"game": {"name": "bargaining"}, "iterations": 2, "payoffs": {"episodes": 20}}
    values["regret"] = {"episodes": 20, "budget": 1}

    def moved(state):
        one, other = (member.network.layers[0][0] for member in state.population(0)[1:])
        return np.abs(one - other).max()

    states = list(iterate(job := psro_job(oracle=small, **values)))
    assert 0 < moved(states[-1]) < 0.01 < moved(last(psro_job(oracle=small | {"start": "fresh"}, **values)))
    states[1].saved(job.game).write(Store(tmp_path))
    again = list(iterate(job, state=State.restore(Saved.read(Store(tmp_path)))))[-1]
    assert again.measures == states[-1].measures and moved(again) == moved(states[-1])


@pytest.mark.parametrize(
    "solver", ["nash", "max-welfare-nash", "max-welfare-cce", "uniform", "prd", "rrd", "alpha-rank"]
)
def test_every_solver_comes_to_defect_in_the_prisoners_dilemma(solver):
    job = psro_job(
        game={"payoffs": {"row": [[3, 0], [5, 1]], "column": [[3, 5], [0, 1]]}},
        oracle=EXACT,
        solver=solver,
        iterations=3,
    )
    state = last(job)
    assert trained.Population(job.game, state).strategies()[1][1] > (0.87 if solver == "uniform" else 0.99)
    assert ("cce_gap" in state.measures) == (solver in ("max-welfare-cce", "alpha-rank"))


def test_a_table_that_is_not_square_gives_each_player_their_own_actions():
    row = np.array([[3, -1, 9], [-1, 1, 9]])
    job = psro_job(game={"payoffs": {"row": row.tolist(), "column": (-row).tolist()}}, oracle=EXACT)
    population = trained.Population(job.game, last(job))
    assert population.strategies() == [pytest.approx([1 / 3, 2 / 3]), pytest.approx([1 / 3, 2 / 3, 0], abs=1e-9)]
    assert population.play(20_000)[:, 0].mean() == pytest.approx(1 / 3, abs=0.04)


def test_a_restored_state_goes_on_as_the_first_did(tmp_path):
    job = exact_job("leduc_poker", iterations=4, payoffs={"exact": False, "episodes": 50})
    states = list(iterate(job))
    states[2].saved(job.game).write(Store(tmp_path))
    again = list(iterate(job, state=State.restore(Saved.read(Store(tmp_path)))))[-1]
    assert again.measures == states[-1].measures and (again.history == states[-1].history).all()


def test_players_get_the_games_value_in_openspiel():
    job, game, random = exact_job(iterations=2), pyspiel.load_game("kuhn_poker"), np.random.default_rng(0)
    population = trained.Population(job.game, last(job))
    players, total = [population.player(seat, seed=seat) for seat in (0, 1)], 0
    for _ in range(3000):
        state = game.new_initial_state()
        for player in players:
            player.reset()
        while not state.is_terminal():
            chance = state.is_chance_node()
            state.apply_action(
                random.choice(state.legal_actions()) if chance else players[state.current_player()].act(state)
            )
        total += state.returns()[0]
    assert total / 3000 == pytest.approx(population.state.measures["value/0"], abs=0.1)
    with pytest.raises(InputError, match="not player 0's turn"):
        players[0].act(state)


def test_the_buffer_keeps_the_best_whole_episodes_and_survives_a_checkpoint(tmp_path):
    job = psro_job(game={"name": "bargaining"})
    game, lineups = load_game(job.game), np.zeros((200, 2), dtype=int)
    batches = [record(game, [Uniform()], lineups, np.random.default_rng(seed)) for seed in (0, 1)]
    everything = np.concatenate([returns for returns, _ in batches])
    for criterion, scores in {
        "max-min": everything.min(axis=1),
        "max-welfare": everything.sum(axis=1),
        "min-welfare": -everything.sum(axis=1),
    }.items():
        buffer = best_of([Buffer(score(returns, criterion, game), steps).best(7) for returns, steps in batches], 7)
        assert sorted(buffer.scores) == sorted(scores)[-7:]
        returns = np.zeros((7, 2))
        np.add.at(returns, (buffer.steps.episodes, buffer.steps.seats), buffer.steps.rewards)
        assert score(returns, criterion, game) == pytest.approx(buffer.scores)

    network, ones = Network(((np.ones((2, 3), np.float32), np.zeros(3, np.float32)),)), np.ones((2, 2, 2))
    State(((Uniform(), Neural(network)),), ones, ones, ones[0], ones, buffer).saved(job.game).write(Store(tmp_path))
    restored = State.restore(Saved.read(Store(tmp_path)))
    assert (restored.buffer.steps.observations == buffer.steps.observations).all()
    assert restored.population(1)[1].network(np.ones((1, 2))).tolist() == [[2, 2, 2]]


def test_beta_starts_at_the_second_iteration_and_falls_to_zero():
    job = psro_job(game={"name": "kuhn_poker"}, iterations=6, exploration={"beta": 4})
    assert [job.beta(iteration) for iteration in range(1, 7)] == [0, 3, 2, 1, 0, 0]
