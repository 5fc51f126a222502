"""Try a Gymnasium environment with random actions, to find its scales and its mistakes before training."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.errors import InputError, TrainingError
from raykiln.kinds.robust_rl.envs.continuing import GymSystem
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.kinds.robust_rl.envs.simulators import PERTURB, bookmark, nominal_value
from raykiln.kinds.robust_rl.settings import RobustJob

_STEPS, _RESTART_EVERY = 2000, 200
_PAY_FOR_THE_END = "Set env.failure_penalty to what an episode's end costs, or to a negative number if that is the goal"


@dataclass(frozen=True)
class Scales:
    reward_mean: float
    reward_range: float
    observation_mean: np.ndarray
    observation_spread: np.ndarray
    whole: tuple[str, ...] = ()
    """The parameters with a range that take whole numbers only."""


def probe(job: RobustJob) -> Scales:
    system, ranges, grid = GymSystem(job.env), job.uncertainty.ranges, job.grid()
    with blaming_the_environment():
        system.step(next(_random_actions(system, 0)))  # What fails here is no parameter's fault.
    for name, ends in ranges.items():
        try:
            _try_ends(job.env, name, ends)
        except InputError as error:
            problem = error.problems[0]
            message = problem.message if problem.key.startswith(PERTURB) else f"at an end of it, {problem.message}"
            raise InputError.at(f"uncertainty.ranges.{name}", message) from None
    for name in grid[0] if grid else ():
        _try_ends(job.env, name, [point[name] for point in grid])
    whole = [name for name, ends in ranges.items() if _is_whole(job.env, system, name, *ends)]
    with blaming_the_environment():
        scales = _scales(system, job.env, twice=job.uncertainty.set == "double-sampling" and job.uncertainty.radius > 0)
    return replace(scales, whole=tuple(whole))


def _try_ends(env: EnvSettings, name: str, values: Sequence[float]) -> None:
    """Also the first fraction among the values, as a count takes none."""
    for value in {min(values), max(values), next((each for each in values if each % 1), min(values))}:
        with contextlib.closing(GymSystem(env, {name: value})) as system:
            try:
                system.step(next(_random_actions(system, 0)))
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
                message = f"with the value {value:g}, {env.id} raised {cause.rstrip('.:')}. Give values that it takes."
                raise InputError.at(f"{PERTURB}.{name}", message) from error


def _is_whole(env: EnvSettings, system: GymSystem, name: str, low: float, high: float) -> bool:
    """That its default is an int says nothing, as people write `mass=1`."""
    if low % 1 or high % 1:
        return False
    try:
        _try_ends(env, name, [low + 0.5])
    except InputError:
        return True
    return isinstance(nominal_value(env, system.env.unwrapped, name), bool)


def seeding_warnings(env: EnvSettings) -> list[str]:
    """One of the two systems has played before, so what an environment keeps across its resets shows too."""
    used, plays = GymSystem(env), []
    with blaming_the_environment():
        for system in (used, used, GymSystem(env)):
            actions = itertools.islice(_random_actions(system, 0), _RESTART_EVERY)
            plays.append([np.append(*system.step(action)) for action in actions])
    if all(np.array_equal(plays[0], other) for other in plays[1:]):
        return []
    advice = "Draw its random numbers from self.np_random, and keep nothing across a reset."
    return [f"One seed and the same actions gave {env.id} different episodes, so a resume leaves the curve. {advice}"]


def tie_warnings(job: RobustJob) -> list[str]:
    """Warn if the actions seem not to matter, and refuse the job if that is sure or leaves the rewards no scale."""
    matters, constant, ended = _compare_two_plays(job.env)
    if matters:
        return []
    if constant is None:
        advice = "Lower env.action_noise" if job.env.action_noise == 1 else "Make the reward depend on the actions"
        return [f"Other random actions got the same {_STEPS:,} rewards, so all policies may tie. {advice}."]
    if ended:
        cause = f"every step pays {constant:g}, an episode's last too, so all policies tie"
        raise InputError.at("env.failure_penalty", f"{cause}. {_PAY_FOR_THE_END}.")
    cause = f"{_STEPS:,} random actions always got the reward {constant:g} and never ended an episode"
    if job.env.failure_penalty:
        return [f"{cause}. Until ppo reaches an end, all the policies that it tries tie, and it learns nothing."]
    if isinstance(job.span, str) or job.epsilon == "auto":
        advice = f"{_PAY_FOR_THE_END}. If other rewards are only rare, give span and epsilon as numbers."
        raise InputError.at("env.failure_penalty", f"{cause}, so all policies may tie. {advice}")
    return [f"{cause}, so all policies may tie. {_PAY_FOR_THE_END}."]


@contextlib.contextmanager
def blaming_the_environment() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = error if isinstance(error, TrainingError) else f"it raised {type(error).__name__}: {error}. Correct it."
        raise InputError.at("env.id", f"under random actions, {cause}") from error


def _random_actions(system: GymSystem, seed: int) -> Iterator[Any]:
    """The seed is for the actions alone. The system's own random numbers are always the same."""
    random = random_stream(0)
    system.action_space.seed(seed)
    for step in range(_STEPS):
        if step % _RESTART_EVERY == 0:
            system.restart(random)
        yield system.action_space.sample()


def _compare_two_plays(env: EnvSettings) -> tuple[bool, float | None, bool]:
    """Whether their rewards differ, the reward if there is only one, and whether an episode ended."""
    one, other, rewards = GymSystem(env), GymSystem(env), set()
    with blaming_the_environment():
        for action, other_action in zip(_random_actions(one, 0), _random_actions(other, 1), strict=True):
            rewards.add(reward := one.step(action)[1])
            if reward != other.step(other_action)[1]:
                return True, None, False
    return False, rewards.pop() if len(rewards) == 1 else None, bool(one.failures)


def _scales(system: GymSystem, env: EnvSettings, twice: bool) -> Scales:
    seen, rewards, differed = [], [], False
    for step, action in enumerate(_random_actions(system, 0)):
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
    reward_range, spread = float(np.ptp(rewards)), np.std(seen, axis=0)
    if not system.failures and (env.failure_penalty < 0 or not reward_range):  # A goal that random actions miss.
        reward_range += abs(env.failure_penalty)
    return Scales(float(np.mean(rewards)), reward_range, np.mean(seen, axis=0), np.where(spread > 1e-6, spread, 1))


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
