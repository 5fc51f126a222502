"""The env runner. An environment's random numbers follow from its index, whichever runner steps it.

A checkpoint holds each episode's seed and its actions so far. Playing those again restores any simulator that its seed
determines, with all its wrappers, and needs no access to its state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from raykiln.engines.rl.arrays import ArrayRunner
from raykiln.engines.rl.network import ILLEGAL_LOGIT, Network
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.robust_rl.envs.continuing import System
from raykiln.kinds.robust_rl.ppo.nature import Nature
from raykiln.kinds.robust_rl.ppo.task import Task
from raykiln.kinds.robust_rl.settings import MOST_REPLAYED_STEPS

_EPISODE_STREAM, _ACTION_STREAM, SHUFFLE_STREAM, WEIGHT_STREAM = range(4)


@dataclass
class Fragment:
    """One environment's steps of one iteration."""

    seen: list[np.ndarray] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    then: list[np.ndarray] = field(default_factory=list)
    other: list[np.ndarray] = field(default_factory=list)
    """With double sampling, another draw of `then`."""
    places: list[np.ndarray] = field(default_factory=list)
    cut: list[bool] = field(default_factory=list)
    """Whether the next row does not follow from this one. The critic bootstraps there, as nothing ever ends."""

    def columns(self) -> dict[str, np.ndarray]:
        self.cut[-1] = True
        return {name: np.array(rows) for name, rows in vars(self).items()}


Finished = list[tuple[np.ndarray, float]]
"""The place and the gain of each episode that ended."""


class Environment:
    def __init__(self, task: Task, index: int) -> None:
        self._task, self.index = task, index
        self._system: System | None = None

    def begin(self, nature: Nature, step: int) -> None:
        """Begin an episode, `step` steps of this environment into the run."""
        job = self._task.job
        random = random_stream(job.seed, _EPISODE_STREAM, self.index, step)
        # First episodes differ in length, so that the environments never all restart at once.
        length = job.episode_steps if step else -(-job.episode_steps * (self.index + 1) // job.learner.envs)
        self._open(int(random.integers(2**63)), nature.draw(random), length)

    def _open(self, seed: int, place: np.ndarray, length: int) -> None:
        self._seed, self._place, self._length, self._steps, self._total = seed, place, length, 0, 0.0
        self._actions: list[Any] = []
        if self._system is None or len(place):
            self.close()
            self._system = self._task.system(place)
        self.seen = self._system.restart(random_stream(seed))

    def close(self) -> None:
        if self._system:
            self._system.close()

    def step(self, action: Any, into: Fragment) -> bool:
        """Whether the episode has reached its length."""
        assert self._system is not None
        into.seen.append(self.seen)
        if self._task.draws_twice:
            into.other.append(self._system.peek(action))
        self.seen, reward = self._system.step(action)
        self._steps, self._total = self._steps + 1, self._total + reward
        if self._steps <= MOST_REPLAYED_STEPS:
            self._actions.append(action)
        into.actions.append(action)
        into.rewards.append(reward)
        into.then.append(self.seen)
        into.places.append(self._place)
        into.cut.append(self._steps == self._length)
        return into.cut[-1]

    def outcome(self) -> Finished:
        """Nothing for a short first episode, whose gain is mostly that of the start."""
        return [(self._place, self._total / self._steps)] if self._steps == self._task.job.episode_steps else []

    def state(self) -> dict[str, np.ndarray]:
        if self._steps > MOST_REPLAYED_STEPS:
            return {}
        held = {"seed": self._seed, "place": self._place, "length": self._length, "actions": self._actions}
        return {name: np.array(value) for name, value in held.items()} | {"seen": self.seen}

    def restore(self, state: Mapping[str, np.ndarray]) -> bool:
        """Whether it is where it was."""
        self._open(int(state["seed"]), state["place"], int(state["length"]))
        for action in state["actions"]:
            self.step(action, Fragment())
        return np.array_equal(self.seen, state["seen"])


class SystemRunner(ArrayRunner):
    _environments: Sequence[Environment] = ()

    def begin(self, task: Task, nature: Nature, step: int, states: Sequence[Mapping[str, np.ndarray]]) -> list[bool]:
        """For each environment, whether it is where its state says. One that has no state begins an episode."""
        self._task, restored = task, []
        self._environments = [Environment(task, index) for index in self.share(range(task.job.learner.envs))]
        for each in self._environments:
            if not states[each.index]:
                each.begin(nature, step)
            restored.append(not states[each.index] or each.restore(states[each.index]))
        return restored

    def states(self) -> list[dict[str, np.ndarray]]:
        return [each.state() for each in self._environments]

    def sample(
        self, *, policy: Network, spread: np.ndarray | float, nature: Nature, steps: range
    ) -> list[tuple[dict[str, np.ndarray], Finished]]:
        """`spread` is that of continuous actions. `steps` count each environment's own."""
        if not (environments := self._environments):
            return []
        model, space = self._task.model, self.config.action_space
        streams = [random_stream(self._task.job.seed, _ACTION_STREAM, each.index, steps[0]) for each in environments]
        if discrete := isinstance(space, spaces.Discrete):
            noises = np.stack([each.gumbel(size=(len(steps), int(space.n))) for each in streams], axis=1)
        else:
            noises = np.stack([each.normal(0, spread, (len(steps), *space.shape)) for each in streams], axis=1)
        played: list[tuple[Fragment, Finished]] = [(Fragment(), []) for _ in environments]
        for step, noise in zip(steps, noises.astype(np.float32), strict=True):
            seen = np.stack([each.seen for each in environments])
            # One product for each row: that of a whole matrix rounds differently for another number of rows.
            actions = policy(seen[:, None])[:, 0] + noise
            if model:
                actions = np.where(model.allowed[seen.argmax(axis=1)], actions, ILLEGAL_LOGIT)
            actions = actions.argmax(axis=1) if discrete else actions
            for each, action, (fragment, finished) in zip(environments, actions, played, strict=True):
                if each.step(action, fragment):
                    finished += each.outcome()
                    each.begin(nature, step + 1)
        return [(fragment.columns(), finished) for fragment, finished in played]

    def stop(self) -> None:
        for each in self._environments:
            each.close()
