"""Try a Gymnasium environment with random actions, to find its scales and its mistakes before training."""

import copy
from dataclasses import dataclass

import numpy as np

from raykiln.engines.rl.work import random_stream
from raykiln.errors import InputError, TrainingError
from raykiln.kinds.robust_rl.envs.continuing import GymSystem
from raykiln.kinds.robust_rl.envs.simulators import bookmark
from raykiln.kinds.robust_rl.settings import RobustJob

_STEPS, _RESTART_EVERY = 2000, 200


@dataclass(frozen=True)
class Scales:
    reward_mean: float
    reward_range: float
    observation_mean: np.ndarray
    observation_spread: np.ndarray


def probe(job: RobustJob) -> Scales:
    system = GymSystem(job.env)
    for name, values in job.evaluation.perturb.items():
        for value in {min(values), max(values)}:
            GymSystem(job.env, {name: value})
    try:
        scales = _play(system, twice=job.uncertainty.set == "double-sampling" and job.uncertainty.radius > 0)
    except InputError:
        raise
    except Exception as error:
        cause = error if isinstance(error, TrainingError) else f"it raised {type(error).__name__}: {error}. Correct it."
        raise InputError.at("env.id", f"under random actions, {cause}") from error
    if not scales.reward_range and (isinstance(job.span, str) or job.epsilon == "auto"):
        cause = f"random actions always got the reward {scales.reward_mean:g}, so the discount cannot be worked out"
        raise InputError.at("span", f"{cause}. Give span and epsilon as numbers.")
    return scales


def _play(system: GymSystem, twice: bool) -> Scales:
    random, seen, rewards, differed = random_stream(0), [], [], False
    system.action_space.seed(0)
    for step in range(_STEPS):
        if step % _RESTART_EVERY == 0:
            system.restart(random)
        action = system.action_space.sample()
        if twice and step < _RESTART_EVERY:
            _require_rewinding(system, action)
            differed |= not np.array_equal(system.peek(action), system.peek(action))
        observation, reward = system.step(action)
        seen.append(observation)
        rewards.append(reward)
    if twice and not differed:
        raise InputError.at(
            "uncertainty.set",
            "double-sampling compares two draws of a step, and here they are always equal. Set env.action_noise.",
        )
    if not np.ptp(rewards) and system.failures:
        raise InputError.at(
            "env.failure_penalty",
            f"every step pays {rewards[0]:g}, a failure too, so all policies tie. Set what a failure costs.",
        )
    spread = np.std(seen, axis=0)
    return Scales(
        float(np.mean(rewards)), float(np.ptp(rewards)), np.mean(seen, axis=0), np.where(spread > 1e-6, spread, 1)
    )


def _require_rewinding(system: GymSystem, action: np.ndarray) -> None:
    core, outcomes = system.env.unwrapped, []
    generator = core.np_random
    for _ in range(2):
        rewind, core.np_random = bookmark(system.env), copy.deepcopy(generator)
        outcomes.append(system.flat(system.env.step(system.own_action(action))[0]))
        rewind()
    core.np_random = generator
    if not np.allclose(outcomes[0], outcomes[1]):
        advice = "Give it get_state() and set_state(state), and draw its random numbers from self.np_random."
        raise InputError.at(
            "env.id", f"double-sampling must repeat a step, and this environment cannot be rewound. {advice}"
        )
