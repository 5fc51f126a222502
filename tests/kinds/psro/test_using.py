"""A trained population answers a batch of decisions, and is scored again."""

import numpy as np
import pandas
import pyspiel
import pytest
from open_spiel.python.algorithms.exploitability import nash_conv

import raykiln
from raykiln import InputError
from raykiln.engines.rl.network import Network, softmax
from raykiln.kinds.psro.play import Neural
from raykiln.kinds.psro.state import State
from raykiln.kinds.psro.trained import Population
from support.equilibria import psro_job

EXACT = {"kind": "psro", "oracle": {"name": "exact"}, "iterations": 4}
PENNIES = {"row": [[3, -1], [-1, 1]], "column": [[-3, 1], [1, -1]]}
WEIGHTS = np.random.default_rng(0).normal(size=(84, 8)).astype(np.float32) / 10


@pytest.fixture
def harvest():
    member, cell = Neural(Network(((WEIGHTS, np.zeros(8, np.float32)),))), np.zeros((2, 1, 1))
    settings = psro_job(game={"name": "harvest", "params": {"steps": 60}}).game
    return Population(settings, State(((member,),), cell, cell, np.ones((1, 1)), cell))


def test_a_table_gives_its_equilibrium_and_is_scored_on_other_payoffs():
    run = raykiln.run(EXACT | {"game": {"payoffs": PENNIES}}, local=True)
    answers = raykiln.predict(run, pandas.DataFrame({"seat": [1, 0]}))
    assert answers.to_numpy() == pytest.approx(np.array([[1, 1 / 3, 2 / 3]] * 2))
    assert raykiln.evaluate(run)["values"] == pytest.approx([1 / 3, -1 / 3])
    # Against (1/3, 2/3), the first row now pays 4/3 and the second 1/3, and the mixture gets 2/3.
    scores = raykiln.evaluate(run, options=["game.payoffs.row=[[6, -1], [-1, 1]]"])
    assert (scores["values"][0], scores["nash_conv"]) == pytest.approx((2 / 3, 2 / 3))
    with pytest.raises(InputError, match="is for a 2 by 2 table"):
        raykiln.evaluate(run, game={"payoffs": {"row": [[1, 2]], "column": [[1, 2]]}})


def test_histories_in_a_file_get_the_policy_that_openspiel_scores(tmp_path):
    run, game = raykiln.run(EXACT | {"game": {"name": "kuhn_poker"}}, local=True), pyspiel.load_game("kuhn_poker")
    population, decisions = raykiln.load_model(run), [(0, "0 1"), (1, "2 0 1"), (0, "1 2 0 1")]
    pandas.DataFrame(decisions, columns=["seat", "history"]).to_csv(path := tmp_path / "in.csv", index=False)
    for (_, history), (_, row) in zip(decisions, raykiln.predict(run, path).iterrows(), strict=True):
        state = game.new_initial_state()
        for action in history.split():
            state.apply_action(int(action))
        assert {0: row.probability_0, 1: row.probability_1} == pytest.approx(population.action_probabilities(state))
    assert raykiln.evaluate(run)["nash_conv"] == pytest.approx(nash_conv(game, population))
    path.write_text("seat,history\n0,0 1\n0,0 0\n")
    with pytest.raises(InputError, match=r"in\.csv:3: In the history '0 0', \[0\] is illegal"):
        raykiln.predict(run, path)
    with pytest.raises(InputError, match="scored without data"):
        raykiln.evaluate(run, path)


def test_observations_get_the_networks_probabilities_of_the_legal_actions(harvest, tmp_path):
    seen = np.random.default_rng(1).random((5, 84))
    np.savez(tmp_path / "in.npz", seat=np.zeros(5, int), episode=np.arange(5), observation=seen)
    answers = raykiln.predict(harvest, tmp_path / "in.npz")
    assert answers.filter(like="probability").to_numpy() == pytest.approx(softmax(seen @ WEIGHTS), abs=1e-5)
    rows = pandas.DataFrame({"seat": 0, "episode": 0, "observation": seen.tolist(), "action_mask": [[0] * 7 + [1]] * 5})
    rows.to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    assert raykiln.predict(harvest, tmp_path / "in.jsonl")["prediction"].tolist() == [7] * 5


def test_a_large_game_is_scored_by_playing_and_claims_no_regret(harvest):
    scores, welfare = raykiln.evaluate(harvest, episodes=30, seed=1), harvest.play(30, seed=1).sum(axis=1)
    assert scores["welfare"] == pytest.approx(welfare.mean()) and "nash_conv" not in scores
    assert raykiln.evaluate(harvest, episodes=30, seed=1, options=["game.params.steps=1"])["welfare"] < welfare.mean()
