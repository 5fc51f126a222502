"""What a policy sees: an observation as it is, or adapted to the object's frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Observation(NamedTuple):
    """In the scene's frame, in metres and radians. A yaw is a turn about the vertical from the pose in the file."""

    hand_x: float
    hand_y: float
    hand_z: float
    hand_yaw: float
    object_x: float
    object_y: float
    object_z: float
    object_yaw: float
    goal_x: float
    goal_y: float
    goal_z: float
    opening: float
    """Of the gripper, from 0 (closed) to 1."""
    size: float
    """Half of the object's length."""

    @property
    def hand(self) -> np.ndarray:
        return np.array(self[0:3])

    @property
    def object(self) -> np.ndarray:
        return np.array(self[4:7])

    @property
    def goal(self) -> np.ndarray:
        return np.array(self[8:11])

    @property
    def miss(self) -> float:
        """The object's distance from the goal."""
        return math.dist(self[4:7], self[8:11])


_LENGTH = 0.1
"""The unit of the features, in metres, which brings those of a tabletop near 1."""


def wrapped(angle: float) -> float:
    return math.remainder(angle, math.tau)


def turned(vector: Sequence[float] | np.ndarray, angle: float) -> np.ndarray:
    """Its first two entries are turned about the vertical, and the others stay."""
    result, cos, sin = np.array(vector, dtype=float), math.cos(angle), math.sin(angle)
    x, y = result[0], result[1]
    result[0], result[1] = cos * x - sin * y, sin * x + cos * y
    return result


def bounded(action: np.ndarray) -> np.ndarray:
    """Within ±1. The horizontal part keeps its direction, so that the bound is the same in every frame."""
    result = np.minimum(np.maximum(action, -1.0), 1.0)
    result[:2] = action[:2] / max(1.0, math.hypot(action[0], action[1]))
    return result


@dataclass(frozen=True)
class View:
    """From an observation to a network's input. Its actions are those of the scene, turned back by `heading`."""

    frame: str
    """`world`; or centred on the object, with the first axis along the `object` or toward the `goal`."""
    hand_turns: bool
    object_turns: bool

    def heading(self, seen: Observation) -> float:
        if self.frame == "goal":
            return math.atan2(seen.goal_y - seen.object_y, seen.goal_x - seen.object_x)
        return seen.object_yaw if self.frame == "object" else 0.0

    def features(self, seen: Observation) -> np.ndarray:
        heading = self.heading(seen)
        if self.frame == "world":
            lengths = [*seen[0:3], *seen[4:7], *seen[8:11]]
        else:
            lengths, cos, sin = [], math.cos(heading), math.sin(heading)
            for x, y, z in (seen[0:3], seen[8:11]):
                x, y = x - seen.object_x, y - seen.object_y
                lengths += [cos * x + sin * y, cos * y - sin * x, z - seen.object_z]
        # The yaw of a body that cannot turn would only give the world's axes away.
        yaws = [seen.hand_yaw] * self.hand_turns + [seen.object_yaw] * (self.object_turns and self.frame != "object")
        waves = [wave(yaw - heading) for yaw in yaws for wave in (math.cos, math.sin)]
        return np.array([*(each / _LENGTH for each in (*lengths, seen.size)), *waves, seen.opening])
