"""The losses of the RLlib learners."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.core import DEFAULT_MODULE_ID

from raykiln.engines.rl.algorithm import module_of
from raykiln.kinds.psro.oracles import ppo, sac
from raykiln.kinds.psro.oracles.base import GUIDE, MASK, forward_kl, masked
from raykiln.kinds.psro.oracles.learned import clone
from raykiln.kinds.psro.play import Steps
from raykiln.kinds.psro.settings import OracleSettings

SPACES = {DEFAULT_MODULE_ID: (spaces.Box(-1, 1, (1,)), spaces.Discrete(3))}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def test_the_kl_is_forward_and_ignores_illegal_actions():
    logits, masks = torch.tensor([[0.0, 1.0, 50.0]]), torch.tensor([[True, True, False]])
    policy = np.exp([0, 1]) / np.exp([0, 1]).sum()
    expected = 0.9 * np.log(0.9 / policy[0]) + 0.1 * np.log(0.1 / policy[1])
    assert forward_kl(torch.tensor([[0.9, 0.1, 0]]), masked(logits, masks)).item() == pytest.approx(expected, rel=1e-5)


def test_our_distribution_gives_ppo_what_torchs_does():
    logits = masked(torch.tensor([[0.0, 1.0, 50.0], [2.0, -1.0, 0.5]]), torch.tensor([[True, True, False], [True] * 3]))
    ours, theirs, actions = ppo.Choice.from_logits(logits), torch.distributions.Categorical(logits=logits), [1, 2]
    assert torch.allclose(ours.entropy(), theirs.entropy())
    assert torch.allclose(ours.logp(torch.tensor(actions)), theirs.log_prob(torch.tensor(actions)))


def test_cloning_gives_the_buffers_frequencies():
    torch.manual_seed(0)
    actions, zeros = np.array([0, 0, 0, 1]), np.zeros(4)
    steps = Steps(
        zeros, zeros, np.ones((4, 1), np.float32), np.tile([True, True, False], (4, 1)), actions, zeros, zeros, zeros
    )
    assert clone(steps, [16], 300).probabilities(steps.views())[0] == pytest.approx([0.75, 0.25, 0], abs=0.01)


def learner_and_batch(oracle, device):
    torch.manual_seed(0)
    config = oracle.configure(OracleSettings(name=oracle.__name__.rpartition(".")[2], hidden=[8], entropy=0.3))
    config.environment(observation_space=SPACES[DEFAULT_MODULE_ID][0], action_space=SPACES[DEFAULT_MODULE_ID][1])
    config.learners(num_gpus_per_learner=int(device == "cuda"))
    learner = config.build_learner(spaces=SPACES)
    batch = {
        "obs": [[1.0], [-1.0]],
        "new_obs": [[-1.0], [1.0]],
        MASK: [[True, True, False]] * 2,
        sac.NEXT_MASK: [[False, True, False]] * 2,
        GUIDE: [[1.0, 0, 0]] * 2,
        ppo.HINTS: [[], []],
        "actions": [0, 1],
        "rewards": [1.0, 2.0],
        "terminateds": [False, True],
        "action_dist_inputs": [[0.0, 0, 0]] * 2,
        "action_logp": [-0.7, -0.7],
        "advantages": [1.0, -1.0],
        "value_targets": [30.0, -30.0],
    }
    return learner, {name: torch.tensor(values, device=device) for name, values in batch.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("oracle", [ppo, sac])
def test_beta_adds_the_kl_to_the_actors_loss_alone(oracle, device):
    learner, batch = learner_and_batch(oracle, device)
    module, found = module_of(learner), []
    for learner.beta in (0.0, 2.0):
        outputs = module.forward_train(batch)
        loss = learner.compute_loss_for_module(
            module_id=DEFAULT_MODULE_ID, config=learner.config, batch=batch, fwd_out=outputs
        )
        critic = module.critic if oracle is ppo else module.q
        found.append((loss.item(), torch.autograd.grad(loss, critic[-1].weight)[0]))
    kl = -outputs["action_dist_inputs"].log_softmax(dim=-1)[:, 0].mean().item()
    assert found[1][0] - found[0][0] == pytest.approx(2 * kl, abs=1e-3)
    assert torch.equal(found[0][1], found[1][1]) and found[0][1].any()


def test_sacs_target_averages_both_critics_over_legal_actions_only():
    learner, batch = learner_and_batch(sac, "cpu")
    module = module_of(learner)
    following = (module.q_target(batch["new_obs"]) + module.twin_target(batch["new_obs"]))[0, 1] / 2
    targets = torch.stack([1 + 0.9 * following, torch.tensor(2.0)])
    expected = sum((q(batch["obs"])[[0, 1], [0, 1]] - targets).square().mean() for q in (module.q, module.twin))
    assert sac.losses(module, batch, 0.3, 0.9, 0)["qf"].item() == pytest.approx(expected.item(), rel=1e-5)
