"""Small robust-rl jobs, and a user's own environment."""

import itertools
import json

import gymnasium
import numpy as np

from raykiln.checks.job import load_job
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.kinds.robust_rl.plan import preflight
from raykiln.kinds.robust_rl.planning import plan_policy
from raykiln.kinds.robust_rl.tabular.iteration import solve_policy

MDP_A = {"P": [[[0.5, 0.5], [0.9, 0.1]], [[0.1, 0.9], [0.5, 0.5]]], "r": [[0, 0.2], [0.7, 1]]}
MDP_B = {
    "P": [
        [[0.9, 0.05, 0.05], [0.1, 0.8, 0.1]],
        [[0.8, 0.1, 0.1], [0.1, 0.5, 0.4]],
        [[0.5, 0.1, 0.4], [0.05, 0.05, 0.9]],
    ],
    "r": [[0.5, 0], [0.1, 0], [0.6, 1]],
}


def robust_job(**values):
    return load_job({"kind": "robust-rl", **values}).job


def mdp_file(folder, content):
    (folder / "mdp.json").write_text(json.dumps(content))
    return {"mdp": str(folder / "mdp.json")}


def planned(job, **options):
    problem = preflight(job, 1, None).data[0]
    return problem, plan_policy(job, problem, IN_THIS_PROCESS, **options)


def gain_of(policy, model, uncertainty):
    return solve_policy(policy, model, uncertainty).least_gain


class Tank(gymnasium.Env):
    """Keep the level at 1 against a leak. It fails when it is empty or spills."""

    observation_space = gymnasium.spaces.Box(-5, 5, (1,))
    action_space = gymnasium.spaces.Box(0, 0.6, (1,))

    def __init__(self, leak=0.1):
        self._leak = leak

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = 1.0
        return np.float32([self.level]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.level += float(action[0]) - self._leak + self.np_random.normal(0, 0.02)
        return np.float32([self.level]), -abs(self.level - 1), not 0 < self.level < 2, False, {}


class HiddenTank(Tank):
    def reset(self, **options):
        self.memory = {"steps": 0}
        return super().reset(**options)

    def step(self, action):
        self.memory["steps"] += 1
        return super().step(action * (self.memory["steps"] % 2))


class Drifting(Tank):
    """Its leak grows with every episode of every tank, which no seed undoes."""

    episodes = itertools.count()

    def reset(self, **options):
        self._leak = 0.1 + 1e-4 * next(self.episodes)
        return super().reset(**options)


class Insurance(gymnasium.Env):
    """Action 0 earns 1 - risk², and action 1 a safe 0.45."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, risk=0.0):
        self._risk = risk

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), 0.45 if action else 1 - self._risk**2, False, False, {}


class Quitting(Insurance):
    """Each step costs 1, and action 1 ends the episode for nothing."""

    def step(self, action):
        return np.float32([0]), action - 1, bool(action), False, {}
