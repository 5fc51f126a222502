"""Fit Ex²PSRO's exploration policy to the buffer."""

from collections.abc import Sequence

import torch

from raykiln.engines.rl.perceptron import Perceptron
from raykiln.kinds.psro.oracles.base import masked
from raykiln.kinds.psro.play import Steps
from raykiln.kinds.psro.policies import Neural

_BATCH = 256
_RATE = 3e-3


def clone(steps: Steps, hidden: Sequence[int], gradient_steps: int) -> Neural:
    observations, masks, actions = map(torch.tensor, (steps.observations, steps.masks, steps.actions))
    network = Perceptron(observations.shape[1], hidden, masks.shape[1], last_gain=0.01)
    optimiser = torch.optim.Adam(network.parameters(), _RATE)
    for _ in range(gradient_steps):
        rows = torch.randint(len(steps), (_BATCH,)) if len(steps) > _BATCH else slice(None)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(masked(network(observations[rows]), masks[rows]), actions[rows]).backward()
        optimiser.step()
    return Neural(network.frozen("the size of the game's observations"))
