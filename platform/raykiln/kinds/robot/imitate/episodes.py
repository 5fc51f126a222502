"""Play episodes: the expert's, which become demonstrations, and a policy's, which are scored."""

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raykiln import sdk
from raykiln.kinds.robot.imitate.experts import Act, Expert
from raykiln.kinds.robot.imitate.frames import bounded
from raykiln.kinds.robot.imitate.scene import Scene, Simulation
from raykiln.kinds.robot.imitate.settings import Range, as_range

MOST_TRIES = 20
"""For each demonstration that is wanted."""


class Purpose(enum.IntEnum):
    """Each has its own seeds, so no episode that is scored was trained on."""

    CHECK = enum.auto()
    DEMONSTRATION = enum.auto()
    EDGE = enum.auto()
    VALIDATION = enum.auto()
    TEST = enum.auto()


class Episode(NamedTuple):
    factors: dict[str, float]
    seed: int


def draw(ranges: Mapping[str, float | Range], *key: int) -> Episode:
    """Uniform in the ranges. A key gives one start under any ranges, so arms and shifts are compared in pairs."""
    random = sdk.random_stream(*key)
    seed = int(random.integers(2**53))
    return Episode({name: float(random.uniform(*as_range(each))) for name, each in ranges.items()}, seed)


@dataclass(frozen=True)
class Demonstration:
    episode: Episode
    observations: np.ndarray
    actions: np.ndarray
    """The expert's."""
    executed: np.ndarray
    """With the noise."""
    succeeded: bool
    miss: float


def demonstrate(scene: Scene, expert: Expert, noise: float, episode: Episode) -> Demonstration:
    simulation, rows = Simulation(scene, *episode), []
    act = expert.begin(simulation.truth)
    for slip in sdk.random_stream(episode.seed, 1).normal(0, noise, (scene.settings.steps, len(scene.actions))):
        action = bounded(act(simulation.truth))
        rows.append((simulation.observe(), action, executed := bounded(action + slip)))
        simulation.step(executed)
    observations, actions, done = map(np.array, zip(*rows, strict=True))
    return Demonstration(episode, observations, actions, done, simulation.succeeded, simulation.truth.miss)


def play(scene: Scene, act: Act, episode: Episode) -> bool:
    simulation = Simulation(scene, *episode)
    for _ in range(scene.settings.steps):
        simulation.step(act(simulation.observe()))
    return simulation.succeeded


def successes(name: str, succeeds: Callable[[Episode], bool], groups: Sequence[Sequence[Episode]]) -> list[int]:
    """In each group. All the episodes make one map."""
    outcomes = iter(sdk.map(succeeds, [episode for group in groups for episode in group], name=name))
    return [sum(next(outcomes) for _ in group) for group in groups]


@dataclass(frozen=True)
class Collector:
    scene: Scene
    expert: Expert
    noise: float

    def succeeds(self, episode: Episode) -> bool:
        return demonstrate(self.scene, self.expert, self.noise, episode).succeeded

    def collect(self, name: str, count: int, episode_of: Callable[[int], Episode]) -> tuple[list[Demonstration], int]:
        """The first `count` episodes that succeed, or fewer if `MOST_TRIES` runs out; and how many were tried."""
        kept: list[Demonstration] = []
        tried, attempt = 0, functools.partial(demonstrate, self.scene, self.expert, self.noise)
        while len(kept) < count and tried < MOST_TRIES * count:
            likely = math.ceil((count - len(kept)) * (tried + 1) / (len(kept) + 1))
            wave = range(tried, min(tried + min(likely, 2 * count), MOST_TRIES * count))
            for each in sdk.map(attempt, [episode_of(index) for index in wave], name=f"{name}, from {tried}"):
                if len(kept) < count:
                    tried += 1
                    kept += [each] * each.succeeded
        return kept, tried
