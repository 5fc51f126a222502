"""A trained controller acts on a batch, and is scored under other conditions."""

import json

import numpy as np
import pandas
import pytest

import raykiln
from raykiln import InputError
from raykiln.engines.rl.network import Network
from raykiln.kinds.robust_rl.problem import Problem
from raykiln.kinds.robust_rl.trained import Controller
from support.controlling import robust_job
from support.released import FIXTURES

EXPORT = FIXTURES / "exports/robust-rl"
MODEL = json.loads((FIXTURES / "data/three-states.json").read_text())
POLICY = json.loads((EXPORT / "policy.json").read_text())


def controller_of(env, inputs, outputs):
    scoring = {"steps": 60, "burn_in": 0, "episodes": 2}
    job = robust_job(env=env, learner={"name": "ppo"}, uncertainty={"set": "contamination"}, evaluation=scoring)
    weights = np.random.default_rng(0).normal(size=(inputs, outputs)).astype(np.float32)
    return Controller(job, Problem(), Network(((weights, np.zeros(outputs, np.float32)),)))


def stationary_gain(model):
    moves, rewards = (np.array(model[name])[range(3), POLICY] for name in ("P", "r"))
    return float(np.linalg.matrix_power(moves, 1000)[0] @ rewards)


def test_a_finite_policy_acts_on_states_in_any_form(tmp_path):
    states = [2, 0, 1, 2]
    pandas.DataFrame({"id": list("abcd"), "state": states}).to_csv(tmp_path / "named.csv")
    pandas.DataFrame({"stock": np.array(states, float)}).to_excel(tmp_path / "only.xlsx", index=False)
    np.save(tmp_path / "array.npy", states)
    for inputs in (*tmp_path.glob("*.*"), states, np.array(states)[:, None]):
        assert raykiln.predict(EXPORT, inputs)["prediction"].tolist() == [POLICY[each] for each in states]


@pytest.mark.parametrize("cell", ["3", "-1", "1.5", "many", ""])
def test_a_state_that_the_model_lacks_is_refused_with_its_line(tmp_path, cell):
    (path := tmp_path / "in.csv").write_text(f"id,state\na,0\nb,1\nc,{cell}\nd,2\n")
    with pytest.raises(InputError, match=r"in\.csv:4"):
        raykiln.predict(EXPORT, path)


@pytest.mark.parametrize(("name", "inputs", "outputs"), [("CartPole-v1", 4, 2), ("Pendulum-v1", 3, 1)])
def test_a_batch_gets_the_actions_that_its_rows_get_one_by_one(tmp_path, name, inputs, outputs):
    controller, seen = controller_of({"id": name}, inputs, outputs), np.random.default_rng(1).normal(size=(50, inputs))
    expected, frame = np.ravel([controller.act(row) for row in seen]), pandas.DataFrame(seen).add_prefix("observation_")
    assert len(set(expected)) > 1
    frame.iloc[:, ::-1].assign(id=1).to_csv(tmp_path / "numbered.csv", index=False)
    frame.add_prefix("my ").to_csv(tmp_path / "all.csv", sep=";", decimal=",", index=False)
    lists = pandas.DataFrame({"observation": seen.tolist()})
    lists.to_json(tmp_path / "lists.jsonl", orient="records", lines=True)
    lists.to_csv(tmp_path / "lists.csv", index=False)
    np.savez(tmp_path / "arrays.npz", observation=seen)
    for path in tmp_path.glob("*.*"):
        assert raykiln.predict(controller, path)["prediction"].to_numpy() == pytest.approx(expected, abs=1e-5)
    shuffled, columns = frame.add_prefix("a").assign(id=1).iloc[:, ::-1], [f"a{each}" for each in frame]
    assert raykiln.predict(controller, shuffled, columns=columns)["prediction"].to_numpy() == pytest.approx(
        expected, abs=1e-5
    )
    with pytest.raises(InputError, match="columns="):
        raykiln.predict(controller, shuffled)
    seen[7, 1] = np.nan
    with pytest.raises(InputError, match=r"Row 8: .* nan at index 1"):
        raykiln.predict(controller, seen)


def test_observations_that_are_no_vectors_are_taken_as_gymnasium_gives_them():
    for env, size, seen in (("FrozenLake-v1", 16, [0, 5, 15]), ("Blackjack-v1", 45, [[12, 3, 0], [20, 10, 1]])):
        controller = controller_of({"id": env}, size, 2)
        answers = raykiln.predict(controller, pandas.DataFrame({"observation": seen}))
        assert answers["prediction"].tolist() == [controller.act(each) for each in seen]


def test_a_finite_policy_is_scored_on_other_models_and_other_sets(cli, tmp_path):
    other = {"P": np.array(MODEL["P"])[:, :, ::-1].tolist(), "r": MODEL["r"]}
    for name, model in (("same", MODEL), ("other", other)):
        (tmp_path / f"{name}.json").write_text(json.dumps(model))
    here, gains = cli.in_process(), [stationary_gain(MODEL), stationary_gain(other)]
    scores = here.json("eval", EXPORT, "same.json", "other.json")
    assert [each["nominal_gain"] for each in scores["files"]] == pytest.approx(gains) and gains[0] != gains[1]
    assert scores["nominal_gain"] == pytest.approx(min(gains))
    # With all of the mass at its disposal, nature keeps the chain in the state that pays least.
    scores = here.json("eval", EXPORT, "uncertainty.set=contamination", "uncertainty.radius=1")
    assert scores["robust_gain"] == pytest.approx(min(MODEL["r"][state][POLICY[state]] for state in range(3)))


def test_new_conditions_give_what_a_run_reports_that_is_scored_on_them():
    job = {"kind": "robust-rl", "env": {"name": "inventory"}, "learner": {"name": "exact"}}
    plain = raykiln.run(job, local=True)
    scored = raykiln.run(job | {"evaluation": {"perturb": {"demand": [2, 9]}}}, local=True).result
    again = raykiln.evaluate(plain, options=["evaluation.perturb={demand: [2, 9]}"])
    assert (again["worst_case_gain"], again["worst_case_at"]) == (scored["worst_case_gain"], scored["worst_case_at"])
    at = f"env.params.demand={scored['worst_case_at']['demand']}"
    assert raykiln.evaluate(plain, options=[at])["nominal_gain"] == pytest.approx(scored["worst_case_gain"])


def test_a_simulator_is_scored_under_other_physics():
    controller = controller_of({"id": "Pendulum-v1"}, 3, 1)
    on_the_moon = controller_of({"id": "Pendulum-v1", "params": {"g": 1.6}}, 3, 1).evaluate()["nominal_gain"]
    assert raykiln.evaluate(controller, options=["env.params.g=1.6"])["nominal_gain"] == on_the_moon
    scores = raykiln.evaluate(controller, evaluation={"perturb": {"g": [1.6]}})
    assert scores["curve"][0]["gain"] == on_the_moon != scores["nominal_gain"]


@pytest.mark.parametrize(
    ("simulated", "word", "message"),
    [
        (False, "env.name=inventory", "the policy is for 3 states and 2 actions"),
        (False, "env.id=CartPole-v1", "this policy is for a finite model"),
        (False, "evaluation.perturb={mass: [2]}", "no such parameter"),
        (False, "uncertainty.radius=2", "Give 0 to 1"),
        (False, "learner.name=ppo", "unknown key"),
        (True, "env.id=CartPole-v1", "the policy is for 3 observed numbers"),
        (True, "env.episode_steps=5", "no part in the score"),
        (True, "uncertainty.radius=0.5", "only guides the training"),
    ],
)
def test_conditions_that_do_not_fit_the_policy_are_refused(simulated, word, message):
    with pytest.raises(InputError, match=message):
        raykiln.evaluate(controller_of({"id": "Pendulum-v1"}, 3, 1) if simulated else EXPORT, options=[word])
