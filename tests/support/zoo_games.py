"""Small PettingZoo environments, as a user would write them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec


class Bids(ParallelEnv):
    """For three rounds each bids 1 to 3 and is paid the bid. The bid just made is illegal in the next round."""

    metadata = {"name": "bids"}  # noqa: RUF012
    render_mode = None

    def __init__(self, players=2, bonus=0.0):
        self.possible_agents, self.bonus = ["ann", "bob", "cy"][:players], bonus

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(4), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def _seen(self):
        masks = {agent: (np.arange(1, 4) != bid).astype(np.int8) for agent, bid in self.last.items()}
        return {agent: {"observation": self.round, "action_mask": mask} for agent, mask in masks.items()}

    def reset(self, seed=None, options=None):
        self.agents, self.round, self.last = self.possible_agents[:], 0, dict.fromkeys(self.possible_agents, 0)
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(bid in (1, 2, 3) and bid != self.last[agent] for agent, bid in actions.items())
        self.round, self.last = self.round + 1, dict(actions)
        self.agents = self.agents if self.round < 3 else []
        rewards = {agent: bid + self.bonus * (agent == "ann") for agent, bid in actions.items()}
        ended, infos = dict.fromkeys(actions, not self.agents), {agent: {} for agent in actions}
        return self._seen(), rewards, ended, dict.fromkeys(actions, False), infos


def bids_in_turns(**params):
    return parallel_to_aec(Bids(**params))
