"""The robust target inside RLlib's own learner pipeline."""

import copy

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from raykiln.engines.rl.algorithm import module_of
from raykiln.kinds.robust_rl.plan import preflight
from raykiln.kinds.robust_rl.ppo.config import Task, TaskEnv, configure
from support.controlling import MDP_B, mdp_file, robust_job

STATES = np.eye(3, dtype=np.float32)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def build(tmp_path, name, radius, gae_lambda=0, learner_class=None, device="cpu"):
    learner = {"name": "ppo", "gae_lambda": gae_lambda}
    job = robust_job(env=mdp_file(tmp_path, MDP_B), uncertainty={"set": name, "radius": radius}, learner=learner)
    task = Task.of(job, preflight(job, 1, None).data[0].model, None)
    config, env = configure(task, 0.9, 0, 1), TaskEnv({"task": task})
    config.environment(observation_space=env.observation_space, action_space=env.action_space)
    config.learners(
        num_gpus_per_learner=int(device == "cuda"), **({"learner_class": learner_class} if learner_class else {})
    )
    torch.manual_seed(0)
    return config.build_learner(spaces={DEFAULT_MODULE_ID: (env.observation_space, env.action_space)})


def episode(observations, **ending):
    outputs = {"action_logp": [-0.7, -0.7], "action_dist_inputs": [np.zeros(2, np.float32)] * 2}
    values = {
        "observations": list(observations),
        "actions": [0, 1],
        "rewards": [1.0, 1.0],
        "extra_model_outputs": outputs,
    }
    return SingleAgentEpisode(**values, len_lookback_buffer=0, **ending).to_numpy()


def targets(learner, episodes):
    """With the values 1, 2 and 3 for the three states."""
    module_of(learner).values = lambda seen: seen[:, :3] @ torch.tensor([1.0, 2, 3], device=seen.device)
    batch = learner._learner_connector(rl_module=learner.module, batch={}, episodes=episodes, shared_data={})[
        DEFAULT_MODULE_ID
    ]
    return batch["value_targets"][batch["loss_mask"].bool()].tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_contamination_bootstraps_on_truncation_and_not_on_termination(tmp_path, device):
    both = [episode(STATES, truncated=True), episode(STATES, terminated=True)]
    plain = targets(build(tmp_path, "contamination", 0, 0.5, device=device), copy.deepcopy(both))
    assert plain == pytest.approx([3.565, 3.7, 2.35, 1.0])
    assert targets(build(tmp_path, "contamination", 0.2, device=device), both) == pytest.approx([2.62, 3.34, 2.62, 1.0])


def test_double_sampling_leans_to_the_worse_draw_which_the_policy_cannot_see(tmp_path):
    learner, pairs = build(tmp_path, "double-sampling", 0.25), np.c_[STATES, STATES[[0, 2, 0]]]
    learner.set_discount(0.5)
    expected = [1 + 0.5 * (2.5 - 0.25 * 1), 1 + 0.5 * (2 - 0.25 * 2)]
    assert targets(learner, [episode(pairs, truncated=True)]) == pytest.approx(expected)
    seen = torch.tensor(np.c_[STATES[[0, 0]], STATES[[1, 2]]])
    assert torch.equal(*module_of(learner).forward_inference({"obs": seen})["action_dist_inputs"])


@pytest.mark.parametrize(("name", "radius"), [("contamination", 0), ("double-sampling", 0), ("contamination", 0.2)])
def test_radius_0_and_only_that_equals_stock_ppo(tmp_path, name, radius):
    weights = []
    for learner_class in (None, PPOTorchLearner):
        learner = build(tmp_path, name, radius, 0.5, learner_class)
        for _ in range(3):
            learner.update(episodes=[episode(STATES, truncated=True), episode(STATES[::-1], truncated=True)])
        weights.append(torch.cat([each.flatten() for each in module_of(learner).parameters()]))
    assert torch.equal(*weights) == (radius == 0)
