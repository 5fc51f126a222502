"""Find out whether ending an episode pays better than going on.

An end is a move to a start state. Where the start pays more than what follows it, or a fall is reached at speed, the
best policy fails on purpose unless the penalty outweighs that.
"""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.robust_rl.envs.continuing import GymSystem, greedy
from raykiln.kinds.robust_rl.envs.probe import Scales, blaming_the_environment
from raykiln.kinds.robust_rl.envs.settings import EnvSettings

_LINEAR_POLICIES, _MOST_CONSTANT_POLICIES, _STEPS, _REPEATS = 16, 8, 300, 4


class _Outcome(NamedTuple):
    gain: float
    ends_per_step: float


def ending_warnings(env: EnvSettings, scales: Scales) -> list[str]:
    """Warn if the best of some simple policies ends its episodes at least twice as often as one that it beats."""
    if env.failure_penalty < 0:  # The user has said that the end is the goal.
        return []
    system = GymSystem(env)
    with blaming_the_environment():
        policies = _simple_policies(system, scales)
        first = [_play(system, policy, 0) for policy in policies]
        ranked = sorted(range(len(policies)), key=lambda index: -first[index].gain)
        often = first[ranked[0]].ends_per_step
        if not often or not (safer := [index for index in ranked if first[index].ends_per_step <= often / 2]):
            return []
        # New plays, as the first ones chose the lucky.
        ending, going = (
            np.array([_play(system, policies[index], 1 + repeat) for repeat in range(_REPEATS)])
            for index in (ranked[0], safer[0])
        )
    (lead, more_ends), error = (ending - going).mean(axis=0), (ending - going)[:, 0].std(ddof=1) / _REPEATS**0.5
    if more_ends <= 0 or lead <= max(3 * error, 1e-9 * scales.reward_range):
        return []
    one, other = _Outcome(*ending.mean(axis=0)), _Outcome(*going.mean(axis=0))
    return [
        f"Ending an episode pays better than going on, so the policy may learn to fail. Of {len(policies)} simple "
        f"policies, the best {_told(one)}; a safer one {_told(other)}. Unless the end is the goal, "
        f"raise env.failure_penalty well above {env.failure_penalty + lead / more_ends:.3g}."
    ]


def _told(outcome: _Outcome) -> str:
    ends = f"ends one every {1 / outcome.ends_per_step:.0f} steps" if outcome.ends_per_step else "never ends one"
    return f"earns {outcome.gain:.3g} a step and {ends}"


def _simple_policies(system: GymSystem, scales: Scales) -> list[Network]:
    """Constant actions, and random linear feedback in opposite pairs."""
    space, size, random = system.action_space, system.observation_size, random_stream(0)
    if isinstance(space, spaces.Discrete):
        constants = np.eye(min(int(space.n), _MOST_CONSTANT_POLICIES), int(space.n))
    else:
        constants = np.outer([-1, 0, 1], np.ones(space.shape))
    weights = random.normal(size=(_LINEAR_POLICIES // 2, size, constants.shape[1])) / size**0.5
    weights /= scales.observation_spread[:, None]
    return [
        *(Network(((0 * weights[0], action),)) for action in constants),
        *(Network(((weight, -scales.observation_mean @ weight),)) for weight in (*weights, *-weights)),
    ]


def _play(system: GymSystem, policy: Network, seed: int) -> _Outcome:
    seen, total, system.failures = system.restart(random_stream(seed)), 0.0, 0
    for _ in range(_STEPS):
        seen, reward = system.step(greedy(policy(seen), system.action_space))
        total += reward
    return _Outcome(total / _STEPS, system.failures / _STEPS)
