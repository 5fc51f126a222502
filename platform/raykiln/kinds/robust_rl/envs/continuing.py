"""Systems that never terminate, with flat observations."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from raykiln.errors import InputError, TrainingError
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.kinds.robust_rl.envs.simulators import bookmark, make_simulator
from raykiln.kinds.robust_rl.tabular.model import Mdp


class System:
    """What is controlled. Continuous actions go from -1 to 1."""

    observation_size: int
    action_space: Any
    failures = 0

    def restart(self, random: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def step(self, action: Any) -> tuple[np.ndarray, float]:
        raise NotImplementedError

    def peek(self, action: Any) -> np.ndarray:
        """An independent draw of the next observation, which leaves the system where it is."""
        raise NotImplementedError

    def close(self) -> None:
        """Free what a simulator holds."""


class FiniteSystem(System):
    """It starts anywhere, so that the critic also learns the states that nature would jump to."""

    def __init__(self, model: Mdp) -> None:
        self._model, self.observation_size, self.action_space = model, model.states, spaces.Discrete(model.actions)

    def _seen(self, state: int) -> np.ndarray:
        seen = np.zeros(self.observation_size, dtype=np.float32)
        seen[state] = 1
        return seen

    def _draw(self, action: int) -> int:
        model, row = self._model, self._state * self._model.actions + action
        totals = model.probabilities[model.starts[row] : model.starts[row + 1]].cumsum()
        return int(
            model.successors[model.starts[row] + totals.searchsorted(self._random.random() * totals[-1], "right")]
        )

    def restart(self, random: np.random.Generator) -> np.ndarray:
        self._random, self._state = random, int(random.integers(self.observation_size))
        return self._seen(self._state)

    def step(self, action: Any) -> tuple[np.ndarray, float]:
        reward, self._state = float(self._model.rewards[self._state, action]), self._draw(action)
        return self._seen(self._state), reward

    def peek(self, action: Any) -> np.ndarray:
        return self._seen(self._draw(action))


class GymSystem(System):
    """An episode's end becomes a move to a start state, with the penalty if it terminated."""

    def __init__(self, settings: EnvSettings, changes: Mapping[str, float] | None = None) -> None:
        self._settings, (self.env, self._delay) = settings, make_simulator(settings, changes)
        self.observation_size, own = spaces.flatdim(self.env.observation_space), self.env.action_space
        if isinstance(own, spaces.Discrete):
            self.action_space = spaces.Discrete(int(own.n))
        elif isinstance(own, spaces.Box) and own.is_bounded():
            self.action_space = spaces.Box(-1, 1, (own.low.size,), np.float32)
        else:
            raise InputError.at("env.id", f"its actions are {own}. Wrap them into a Discrete or a bounded Box.")

    def close(self) -> None:
        self.env.close()

    def flat(self, observation: Any) -> np.ndarray:
        seen = np.array(spaces.flatten(self.env.observation_space, observation), dtype=np.float32)
        if not np.isfinite(seen).all():
            raise TrainingError(f"{self._settings.id} gave an observation that is not finite. Correct it.")
        return seen

    def own_action(self, action: Any) -> Any:
        own = self.env.action_space
        if isinstance(own, spaces.Discrete):
            return int(own.start) + int(action)
        share = (_clipped(action).reshape(own.shape) + 1) / 2
        return (own.low + share * (own.high - own.low)).astype(own.dtype)

    def _late(self, action: Any) -> Any:
        """The action of `delay` steps ago. An episode's first one stands in for those before it."""
        given = [*self._given, action]
        if isinstance(self.action_space, spaces.Discrete):
            return given[max(0, len(self._given) - round(self._delay))]
        steps, share = divmod(self._delay, 1)  # For that share of the step, the action before still holds.
        newer, older = (_clipped(given[max(0, len(self._given) - int(steps) - more)]) for more in (0, 1))
        return (1 - share) * newer + share * older

    def _noisy(self, action: Any) -> Any:
        action = self._late(action) if self._delay else action
        if not (noise := self._settings.action_noise):
            return self.own_action(action)
        if isinstance(self.action_space, spaces.Discrete):
            return self.own_action(
                self._random.integers(int(self.action_space.n)) if self._random.random() < noise else action
            )
        return self.own_action(_clipped(action) + self._random.uniform(-noise, noise, np.shape(action)))

    def restart(self, random: np.random.Generator) -> np.ndarray:
        self._random, self._start = random, self.flat(self.env.reset(seed=int(random.integers(2**31)))[0])
        self._given: deque[Any] = deque(maxlen=math.ceil(self._delay))
        return self._start

    def step(self, action: Any) -> tuple[np.ndarray, float]:
        observation, reward, terminated, truncated, _ = self.env.step(self._noisy(action))
        self._given.append(action)
        if not np.isfinite(reward):
            raise TrainingError(f"{self._settings.id} paid a reward of {reward}. Correct it.")
        self.failures += bool(terminated)
        seen = self.restart(self._random) if terminated or truncated else self.flat(observation)
        return seen, float(reward) - self._settings.failure_penalty * bool(terminated)

    def peek(self, action: Any) -> np.ndarray:
        rewind = bookmark(self.env)
        observation, _, terminated, truncated, _ = self.env.step(self._noisy(action))
        seen = self._start if terminated or truncated else self.flat(observation)
        rewind()
        return seen


def _clipped(action: Any) -> np.ndarray:
    return np.minimum(np.maximum(action, -1), 1)  # On a few numbers, np.clip takes three times as long.


def greedy(outputs: np.ndarray, action_space: Any) -> np.ndarray:
    return outputs.argmax(axis=-1) if isinstance(action_space, spaces.Discrete) else outputs
