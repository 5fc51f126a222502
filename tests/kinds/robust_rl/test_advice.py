"""What a job is told: ties, gains that it does not have, a missed epsilon, limits, and a wrong observation."""

import gymnasium
import numpy as np
import pytest
import yaml

import raykiln
from raykiln.checks.job import load_job
from raykiln.engines.rl.network import Network
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.continuing import GymSystem
from raykiln.kinds.robust_rl.kind import ROBUST_RL
from raykiln.kinds.robust_rl.plan import check, preflight
from raykiln.kinds.robust_rl.problem import Problem
from raykiln.kinds.robust_rl.trained import Controller, serve
from raykiln.kinds.robust_rl.training import why_missed
from support.controlling import MDP_B, mdp_file, planned, robust_job

PPO = {"learner": {"name": "ppo"}, "uncertainty": {"set": "contamination", "radius": 0.01}}
TANK = {"id": "support.controlling:Tank"}


def controller(env, outputs, **values):
    job = robust_job(env=env, **PPO, **values)
    inputs = gymnasium.spaces.flatdim(GymSystem(job.env).env.observation_space)
    weights = np.random.default_rng(0).normal(size=(inputs, outputs)).astype(np.float32)
    return Controller(job, Problem(), Network([(weights, np.zeros(outputs, np.float32))]))


def test_a_goal_can_be_paid_for_and_the_advice_names_the_key():
    car = {"id": "MountainCar-v0"}
    with pytest.raises(InputError, match=r"env.failure_penalty: .*negative number if that is the goal"):
        preflight(robust_job(env=car, **PPO), 1, None)
    unpaid = robust_job(env=car, span=200, epsilon=0.01, **PPO)
    for plan in (check(unpaid), preflight(unpaid, 1, None).plan):
        assert any("all policies may tie" in each and "env.failure_penalty" in each for each in plan.warnings)
    paid = robust_job(env=car | {"failure_penalty": -100}, **PPO)
    assert preflight(paid, 1, None).plan.facts["reward_range"] == 100
    system = GymSystem(paid.env)
    seen, rewards = system.restart(np.random.default_rng(0)), []
    for _ in range(300):
        seen, reward = system.step(2 * int(seen[1] >= 0))  # Pushing along the velocity swings the car up.
        rewards.append(reward)
    assert set(rewards) == {-1, 99}


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (MDP_B | {"r": [[2, 2]] * 3}, "every allowed action pays 2"),
        (MDP_B | {"r": [[1, "-inf"], ["-inf", 0], [3, "-inf"]]}, "only one action"),
        ({"P": [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]], "r": [[-1, 5], [0, 0]]}, "lead from it back to a start"),
        (MDP_B, None),
    ],
)
def test_a_finite_model_whose_policies_all_tie_gets_a_warning(model, cause, tmp_path):
    warnings = check(robust_job(env=mdp_file(tmp_path, model), uncertainty={"set": "kl"})).warnings
    assert [cause in each and "All policies tie" in each for each in warnings] == ([True] if cause else [])


def test_a_simulator_has_a_robust_gain_only_where_it_was_perturbed():
    def scores(**perturb):
        return controller(TANK, 1, evaluation={"perturb": perturb, "steps": 50, "burn_in": 0}).evaluate()

    assert "robust_gain" not in scores() and "nominal_gain" in scores()
    assert "robust_gain" not in scores(leak=[0.1])
    leaking = scores(leak=[0.1, 0.9])
    assert leaking["robust_gain"] == leaking["worst_case_gain"] < leaking["nominal_gain"]


def test_a_sweep_over_an_unperturbed_simulator_is_not_ranked_by_robust_gain():
    sweep = {"space": {"learner.lr": "grid(1e-3, 1e-2)"}}
    assert robust_job(env=TANK, tune=sweep, **PPO).tune.metric == "nominal_gain"
    with pytest.raises(InputError, match=r"no robust_gain without evaluation\.perturb"):
        robust_job(env=TANK, tune=sweep | {"metric": "robust_gain"}, **PPO)


def test_the_template_proves_its_epsilon_and_too_few_samples_are_told_how_many_would():
    template = yaml.safe_load(ROBUST_RL.template)

    def outcome(samples):
        job = load_job(template | {"learner": template["learner"] | samples}).job
        learned = planned(job)[1]
        return learned, why_missed(job, learned.report, learned.enough_samples)

    learned, reason = outcome({})
    assert learned.report["loss_bound"] <= template["epsilon"] and reason is None
    learned, reason = outcome({"samples": 10**6})
    assert learned.report["loss_bound"] > 0.1 and f"or to {learned.enough_samples:_}" in reason
    assert outcome({"samples": learned.enough_samples})[1] is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"env": {"name": "garnet", "params": {"states": 10**10}}}, "env.params"),
        ({"env": {"name": "garnet", "params": {"states": 9000, "actions": 1, "branching": 9000}}}, "Keep it to 2,000"),
        ({"env": TANK, **PPO, "learner": {"name": "ppo", "batch": 10**12}}, "learner.batch"),
        ({"env": TANK, **PPO, "learner": {"name": "ppo", "envs": 10**9}}, "learner.envs"),
        ({"env": TANK, **PPO, "learner": {"name": "ppo", "hidden": [10**9]}}, "Keep each to 65,536"),
        ({"env": TANK, **PPO, "evaluation": {"steps": 10**12}}, "Keep it to 10,000,000,000"),
    ],
)
def test_sizes_past_the_limits_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        raykiln.check({"kind": "robust-rl", **values})


@pytest.mark.parametrize(
    ("name", "observation", "message"),
    [
        ("CartPole-v1", [0, 0, 0], r"has the shape \(3,\). Give one of the shape \(4,\)"),
        ("CartPole-v1", np.zeros((2, 2)), r"has the shape \(2, 2\)"),
        ("CartPole-v1", [0, np.nan, 0, 0], "has nan at index 1"),
        ("CartPole-v1", (np.zeros(4), {}), "Give an array of numbers"),
        ("FrozenLake-v1", -1, "from 0 to 15"),
        ("FrozenLake-v1", 2.5, "from 0 to 15"),
        ("Blackjack-v1", (12, 3), "a tuple of 3 parts"),
    ],
)
def test_a_wrong_observation_is_blamed_and_a_right_one_gets_an_action(name, observation, message):
    policy = controller({"id": name}, 2)
    with pytest.raises(InputError, match=f"The observation.*{message}"):
        policy.act(observation)
    assert policy.act(gymnasium.make(name).reset(seed=0)[0]) in (0, 1)


def test_a_registered_controller_names_the_wrong_row(tmp_path):
    served = serve(controller({"id": "CartPole-v1"}, 2))
    assert served.predict(served.example).shape == (1,)
    with pytest.raises(InputError, match=r"Row 1: .*nan at index 0"):
        served.predict(np.array([[0.0] * 4, [np.nan] * 4]))
    job = robust_job(env=mdp_file(tmp_path, MDP_B))
    problem, learned = planned(job)
    with pytest.raises(InputError, match=r"Row 2: The state is 3\. Give one whole number from 0 to 2"):
        serve(Controller(job, problem, learned.policy)).predict(np.array([0, 1, 3]))


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"id": "support.controlling:Quitting"}, "raise env.failure_penalty well above 1."),
        ({"id": "support.controlling:Quitting", "failure_penalty": 0.5}, "raise env.failure_penalty well above 1."),
        ({"id": "support.controlling:Quitting", "failure_penalty": 1.5}, None),
        ({"id": "support.controlling:Quitting", "failure_penalty": -1}, None),
        ({"id": "CartPole-v1", "failure_penalty": 1}, None),
        ({"id": "Hopper-v5"}, "raise env.failure_penalty"),
        ({"id": "Hopper-v5", "failure_penalty": 200}, None),
    ],
)
def test_the_deep_check_says_where_ending_an_episode_pays_better_than_going_on(env, advice):
    pytest.importorskip("mujoco") if env["id"].startswith("Hopper") else None
    warnings = preflight(robust_job(env=env, **PPO), 1, None).plan.warnings
    assert [advice in each for each in warnings if "pays better than going on" in each] == [True] * bool(advice)


def test_an_attribute_with_no_range_is_outside_the_ranges_once_it_is_perturbed():
    ranged = {"set": "parameters", "ranges": {"m": [0.5, 2]}}
    scored = {"perturb": {"l": [1, 3]}, "steps": 5, "burn_in": 0}
    job = robust_job(env={"id": "Pendulum-v1"}, uncertainty=ranged, learner={"name": "ppo"}, evaluation=scored)
    idle = Network([(np.zeros((3, 1), np.float32), np.zeros(1, np.float32))])
    assert [point["inside"] for point in Controller(job, Problem(), idle).evaluate()["curve"]] == [True, False]
