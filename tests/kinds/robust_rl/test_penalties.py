"""Forbidden actions, however they are written, against the best policy of the model without them."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import raykiln
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.evaluation import evaluate
from raykiln.kinds.robust_rl.problem import uncertainty_set
from raykiln.kinds.robust_rl.tabular.model import Mdp
from support.controlling import gain_of, mdp_file, planned, robust_job

CASE = json.loads((Path(__file__).parents[2] / "fixtures/cases/forbidden.json").read_text())
TV = {"set": "tv", "radius": 0.05}


def with_penalty(penalty):
    return CASE | {"r": [[penalty if each < 0 else each for each in row] for row in CASE["r"]]}


def solved(env, learner, uncertainty):
    job = robust_job(env=env, uncertainty=uncertainty, learner={"name": learner})
    problem, learned = planned(job)
    return learned, evaluate(job, problem, learned.policy, IN_THIS_PROCESS)


@pytest.mark.parametrize("learner", ["exact", "model-based"])
@pytest.mark.parametrize("penalty", [-100, -1e10, -1e30, -3.4e38, -1.7e308, -np.inf, "-inf"])
def test_the_size_of_a_penalty_changes_neither_policy_nor_gain(penalty, learner, tmp_path):
    learned, scores = solved(mdp_file(tmp_path, with_penalty(penalty)), learner, TV)
    assert learned.policy.tolist() == [0, 0, 1] and scores["robust_gain_is"] == "exact"
    assert (scores["robust_gain"], scores["nominal_gain"]) == pytest.approx((2.2645161, 2.4466019), abs=1e-7)
    assert learned.report["epsilon"] == pytest.approx(0.09)


@pytest.mark.parametrize("name", ["contamination", "tv", "chi2", "kl", "wasserstein", "double-sampling"])
@pytest.mark.parametrize(("seed", "penalty"), [(0, -1e6), (1, -1e18), (2, -np.inf)])
def test_the_gain_is_that_of_the_best_allowed_policy(name, seed, penalty, tmp_path):
    random = np.random.default_rng(seed)
    table, rewards = random.dirichlet(np.ones(4) / 2, (4, 3)), random.normal(size=(4, 3))
    allowed = rewards < rewards.max(axis=1, keepdims=True)
    np.savez(tmp_path / "mdp.npz", P=table, r=np.where(allowed, rewards, penalty))
    job = robust_job(env={"mdp": str(tmp_path / "mdp.npz")}, uncertainty={"set": name})
    problem, learned = planned(job)
    ball, plain = uncertainty_set(job.uncertainty, problem.cost), Mdp.from_dense(table, rewards)
    best = max(gain_of(np.array(each), plain, ball) for each in itertools.product(*map(np.flatnonzero, allowed)))
    assert solved({"mdp": job.env.mdp}, "exact", {"set": name})[1]["robust_gain"] == pytest.approx(best, abs=1e-8)
    assert best - gain_of(learned.policy, problem.model, ball) <= learned.report["epsilon"] < 0.06


def test_a_penalty_that_no_policy_avoids_counts_in_full(tmp_path):
    cycle = {"P": [[[0, 1], [0, 1]], [[1, 0], [1, 0]]], "r": [[1, 3], [-1e9, -2e9]]}
    learned, scores = solved(mdp_file(tmp_path, cycle), "exact", {"radius": 0})
    assert learned.policy.tolist() == [1, 0] and scores["nominal_gain"] == pytest.approx((3 - 1e9) / 2, rel=1e-9)


def test_a_forbidden_action_needs_no_row_and_a_state_needs_an_allowed_one(tmp_path):
    rowless = with_penalty("-inf") | {"P": [[CASE["P"][0][0], [0, 0, 0]], *CASE["P"][1:]]}
    assert solved(mdp_file(tmp_path, rowless), "exact", TV)[1]["robust_gain"] == pytest.approx(2.2645161)
    with pytest.raises(InputError, match="forbids every action of state 1"):
        planned(robust_job(env=mdp_file(tmp_path, CASE | {"r": [[0, 1], ["-inf", "-inf"], [0, 1]]})))
    with pytest.raises(InputError, match='give it the reward "-inf"'):
        raykiln.check({"kind": "robust-rl", "env": mdp_file(tmp_path, with_penalty(None))})


@pytest.mark.parametrize("penalty", [-1e10, "-inf"])
def test_ppo_never_samples_a_forbidden_action_and_keeps_the_other_rewards_apart(penalty, tmp_path):
    from ray.rllib.core import DEFAULT_MODULE_ID

    from raykiln.engines.rl.algorithm import module_of
    from raykiln.kinds.robust_rl.plan import preflight
    from raykiln.kinds.robust_rl.ppo.learner import configure
    from raykiln.kinds.robust_rl.ppo.task import Task

    env = mdp_file(tmp_path, with_penalty(penalty))
    job = robust_job(env=env, uncertainty={"set": "contamination"}, learner={"name": "ppo"})
    task = Task.of(job, preflight(job, 1, None).data[0].model, None)
    config = configure(task)
    learner = config.build_learner(spaces={DEFAULT_MODULE_ID: (config.observation_space, config.action_space)})
    chances = module_of(learner).forward_exploration({"obs": torch.eye(3)})["action_dist_inputs"].softmax(dim=1)
    assert (chances > 0).tolist() == [[True, False], [True, True], [False, True]]
    assert task.scales.reward_range == 9
