"""The robust target, and the samples that it is computed on."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import raykiln
from raykiln.engines.rl.algorithm import module_of
from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.saved import Saved
from raykiln.kinds.robust_rl.plan import preflight
from raykiln.kinds.robust_rl.ppo.learner import configure, robust_targets
from raykiln.kinds.robust_rl.ppo.nature import Nature
from raykiln.kinds.robust_rl.ppo.runner import SystemRunner
from raykiln.kinds.robust_rl.ppo.task import Task
from support.controlling import MDP_B, mdp_file, robust_job

STATES = np.eye(3, dtype=np.float32)
ONE_TWO_THREE = SimpleNamespace(values=lambda seen, places: seen @ np.float32([1, 2, 3]))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def task_of(**values):
    job = robust_job(**values)
    problem, scales = preflight(job, 1, None).data
    return Task.of(job, problem.model, scales)


def finite_task(tmp_path, name, radius, gae_lambda=0):
    """Its rewards are learned from as they are."""
    learner = {"name": "ppo", "gae_lambda": gae_lambda}
    task = task_of(env=mdp_file(tmp_path, MDP_B), uncertainty={"set": name, "radius": radius}, learner=learner)
    return replace(task, scales=replace(task.scales, reward_mean=0, reward_range=0.2))


def steps_through(*paths):
    return {
        "seen": np.concatenate([path[:-1] for path in paths]),
        "then": np.concatenate([path[1:] for path in paths]),
        "rewards": np.ones(2 * len(paths)),
        "cut": np.tile([False, True], len(paths)),
        "places": np.zeros((2 * len(paths), 0)),
    }


def test_contamination_moves_a_share_of_each_successor_to_the_worst_state(tmp_path):
    steps = steps_through(STATES, STATES)
    plain = robust_targets(finite_task(tmp_path, "contamination", 0, 0.5), steps, ONE_TWO_THREE, 0.9)
    assert plain[1] == pytest.approx([3.565, 3.7] * 2) and plain[2] == 2
    robust = robust_targets(finite_task(tmp_path, "contamination", 0.2), steps, ONE_TWO_THREE, 0.9)
    assert robust[1] == pytest.approx([2.62, 3.34] * 2)


def test_double_sampling_leans_to_the_worse_draw(tmp_path):
    task, steps = finite_task(tmp_path, "double-sampling", 0.25), steps_through(STATES) | {"other": STATES[[2, 0]]}
    expected = [1 + 0.5 * (2.5 - 0.25 * 1), 1 + 0.5 * (2 - 0.25 * 2)]
    assert robust_targets(task, steps, ONE_TWO_THREE, 0.5)[1] == pytest.approx(expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "radius"), [("contamination", 0), ("double-sampling", 0), ("contamination", 0.2)])
def test_radius_0_and_only_that_gives_the_targets_of_rllibs_own_pipeline(tmp_path, name, radius, device):
    task, paths = finite_task(tmp_path, name, radius, 0.5), (STATES, STATES[::-1])
    config = configure(task).training(gamma=0.9, lambda_=0.5).learners(num_gpus_per_learner=int(device == "cuda"))
    learner = config.build_learner(spaces={DEFAULT_MODULE_ID: (config.observation_space, config.action_space)})
    module = module_of(learner)
    torch.nn.init.normal_(module.critic[-1].weight, generator=torch.Generator(device).manual_seed(0))
    ours = robust_targets(task, steps_through(*paths), module, 0.9)[1]

    module.compute_values = lambda batch, **_: module.critic(batch["obs"]).squeeze(-1)
    played = {"actions": [0, 1], "rewards": [1.0, 1.0], "truncated": True, "len_lookback_buffer": 0}
    episodes = [SingleAgentEpisode(observations=list(path), **played).to_numpy() for path in paths]
    batch = learner._learner_connector(rl_module=learner.module, batch={}, episodes=episodes, shared_data={})
    theirs = batch[DEFAULT_MODULE_ID]["value_targets"][batch[DEFAULT_MODULE_ID]["loss_mask"].bool()].tolist()
    assert (ours == pytest.approx(theirs, abs=1e-4)) == (radius == 0)


SYSTEMS = {
    "ranges": {
        "env": {"id": "Hopper-v5", "failure_penalty": 50, "action_noise": 0.1, "episode_steps": 30},
        "uncertainty": {"set": "parameters", "ranges": {"mass": [0.5, 2], "delay": [0, 2]}},
    },
    "two draws": {
        "env": {"id": "CartPole-v1", "failure_penalty": 5, "action_noise": 0.2},
        "uncertainty": {"set": "double-sampling"},
    },
    "finite": {"env": {"name": "garnet"}, "uncertainty": {"set": "contamination"}},
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_samples_are_the_same_on_any_number_of_runners_and_after_a_restore(name):
    pytest.importorskip("mujoco") if name == "ranges" else None
    task, random = task_of(**SYSTEMS[name], learner={"name": "ppo", "envs": 5}), np.random.default_rng(0)
    config, nature = configure(task), Nature(0.1, random.random((9, len(task.job.training_ranges))), np.arange(9))
    sizes = [*config.observation_space.shape, 64, getattr(config.action_space, "n", 3)]
    layers = [(random.normal(size=sizes[i : i + 2]).astype("f"), np.zeros(sizes[i + 1], "f")) for i in (0, 1)]

    def sample(count, steps, states=({},) * 5, runners=None):
        if not runners:
            runners = [SystemRunner(config=config, worker_index=1 + index, num_workers=count) for index in range(count)]
            assert all(all(runner.begin(task, nature, steps.start, states)) for runner in runners)
        request = {"policy": Network(tuple(layers)), "spread": np.full(3, 0.5), "nature": nature, "steps": steps}
        shares = [runner.sample(**request) for runner in runners]
        return [shares[index % count][index // count][0] for index in range(5)], runners

    first, [alone] = sample(1, range(40))
    np.testing.assert_equal(sample(2, range(40))[0], first)
    np.testing.assert_equal(sample(7, range(40))[0], first)
    assert not np.array_equal(first[0]["seen"], first[1]["seen"])
    states = alone.states()
    np.testing.assert_equal(sample(3, range(40, 80), states)[0], sample(1, range(40, 80), runners=[alone])[0])


def test_a_simulator_that_its_seed_does_not_determine_is_named_before_the_run_and_at_a_resume(tmp_path):
    learner = {"name": "ppo", "steps": 200, "batch": 100, "minibatch": 100, "envs": 2}
    job = {"kind": "robust-rl", "uncertainty": {"set": "contamination"}, "learner": learner, "evaluation": {"steps": 9}}
    job["env"] = {"id": "support.controlling:Drifting"}
    assert any("different episodes" in each for each in preflight(robust_job(**job), 1, None).plan.warnings)
    first = raykiln.run(job, local=True, storage=tmp_path)
    assert "env.1.actions" in Saved.read(first.folder.checkpoints.newest_whole().store).arrays
    second = raykiln.run(job, {"learner.steps": 300}, local=True, storage=tmp_path, from_run=first)
    assert "did not repeat its episodes" in second.logs()
