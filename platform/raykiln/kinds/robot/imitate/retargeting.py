"""Carry a recorded path to a new pose of the object and the goal, and follow it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raykiln import sdk
from raykiln.kinds.robot.imitate.experts import Act
from raykiln.kinds.robot.imitate.frames import Observation, turned, wrapped
from raykiln.kinds.robot.imitate.recordings import Recording
from raykiln.kinds.robot.imitate.scene import Scene

_SLOWEST = 0.5
"""As a share of the hand's speed. Slower parts of a recording are played at this pace, and pauses are cut."""
_LONGEST_SECONDS = 3600
_GAIN, _NEAR, _NEAR_TO_GRIP, _SETTLED = 0.7, 1.5, 0.5, 0.05
"""The share of its error that the hand makes up in a step; how near a waypoint counts as reached, in steps at full
speed; and the change of the opening in a step under which the fingers have come to rest."""


class Placement(NamedTuple):
    object: np.ndarray
    heading: float
    goal: np.ndarray


@dataclass(frozen=True)
class HandPath:
    name: str
    placement: Placement
    poses: np.ndarray
    """The hand's x, y, z and yaw at each waypoint."""
    closed: np.ndarray
    carried: np.ndarray
    """How much of its way the object has come, from 0 to 1."""


def retarget(path: HandPath, new: Placement) -> HandPath:
    """x' = T_new T_old⁻¹ x, for the object's frames T. As the object travels, the path bends toward the new goal."""
    old = path.placement
    angle = wrapped(new.heading - old.heading)
    rotation = np.array([turned(axis, angle) for axis in np.eye(3)])
    astray = new.goal - new.object - (old.goal - old.object) @ rotation
    places = new.object + (path.poses[:, :3] - old.object) @ rotation + path.carried[:, None] * astray
    return replace(path, placement=new, poses=np.column_stack([places, path.poses[:, 3] + angle]))


def _placement(scene: Scene, seen: Observation) -> Placement:
    return Placement(seen.object, scene.adapted.heading(seen), seen.goal)


def _strides(scene: Scene) -> np.ndarray:
    """How far a step at full speed goes along x, y, z and yaw. It is endless where the hand cannot move."""
    speeds = dict.fromkeys("xyz", scene.settings.speed) | {"yaw": scene.settings.yaw_speed}
    return np.array([speed * scene.period if name in scene.actions else np.inf for name, speed in speeds.items()])


def path_of(recording: Recording, scene: Scene) -> HandPath:
    """At the control rate. What the recording lacks is as in the nominal scene."""
    columns, name, nominal = recording.columns, recording.name, scene.nominal_start
    if (seconds := columns["time"][-1]) > _LONGEST_SECONDS:
        problem = f"{name} lasts {seconds:,.0f} s, and the limit is {_LONGEST_SECONDS:,}."
        raise sdk.InputError.at("recordings", f"{problem} Check the unit of its time.")
    times = np.arange(math.ceil(seconds / scene.period - 1e-6) + 1) * scene.period
    rows = np.column_stack(
        [
            np.interp(times, columns["time"], columns[role]) if role in columns else np.full(len(times), value)
            for role, value in nominal._asdict().items()
        ]
    )
    poses, objects, opening = rows[:, :4], rows[:, 4:7], rows[:, Observation._fields.index("opening")]
    closed = opening < opening.max() - np.ptp(opening) / 4
    first = Observation._make(rows[0].tolist())
    if "object_x" in columns:
        first = first._replace(**dict(zip(("goal_x", "goal_y", "goal_z"), objects[-1].tolist(), strict=True)))
        travel = np.linalg.norm(objects - objects[0], axis=1)
    else:  # The hand is taken to have the object from its grip on, or from its first touch.
        touching = closed if closed.any() else np.linalg.norm(poses[:, :3] - objects, axis=1) < 1.5 * nominal.size
        start = int(touching.argmax())
        travel = np.linalg.norm(poses[:, :3] - poses[start, :3], axis=1) * (np.arange(len(times)) >= start)
    if travel[-1] < 1e-3:
        problem = f"In {name}, the {'object' if 'object_x' in columns else 'hand'} ends within 1 mm of where it began."
        raise sdk.InputError.at("recordings", f"{problem} Check its units, and that it shows the whole task.")

    kept, steps = [0], poses / _strides(scene)
    for index in range(1, len(times)):
        is_last = index == len(times) - 1
        if is_last or closed[index] != closed[kept[-1]] or math.dist(steps[index], steps[kept[-1]]) >= _SLOWEST:
            kept.append(index)
    return HandPath(name, _placement(scene, first), poses[kept], closed[kept], (travel / travel[-1]).clip(0, 1)[kept])


class Follower:
    """Tracks a path by proportional control. It waits for the hand and the fingers, and keeps no clock.

    So its action follows from the state, nearly, as a policy that imitates it needs.
    """

    def __init__(self, path: HandPath, scene: Scene) -> None:
        self._path, self._strides, self._index, self._opening = path, _strides(scene), 0, math.inf
        self._moves, self._grips = np.isfinite(self._strides), "grip" in scene.actions
        engaged = (path.carried > 0.05) | (path.closed & ~np.roll(path.closed, 1) & (np.arange(len(path.closed)) > 0))
        self._approach = max(1, int(engaged.argmax()))
        self._closed = bool(path.closed[0])

    def __call__(self, seen: Observation) -> np.ndarray:
        path, last = self._path, len(self._path.poses) - 1
        errors = path.poses - seen[:4]
        errors[:, 3] = (errors[:, 3] + math.pi) % math.tau - math.pi
        errors /= self._strides
        distances = np.linalg.norm(errors, axis=1)
        if self._index < self._approach:  # The hand starts elsewhere than in the recording, and joins where it is near.
            self._index += int(distances[self._index : self._approach].argmin())
        is_settled, self._opening = abs(seen.opening - self._opening) < _SETTLED, seen.opening

        if path.closed[self._index] != self._closed:
            if distances[self._index] < _NEAR_TO_GRIP:
                self._closed = not self._closed
        elif distances[self._index] < _NEAR and (is_settled or not self._grips):
            self._index = min(self._index + 1, last)
        velocity = _GAIN * errors[self._index]
        velocity[:3] /= max(1, np.linalg.norm(velocity[:3]))
        return np.append(velocity[self._moves], [1 if self._closed else -1] * self._grips)


@dataclass(frozen=True)
class Replay:
    """An expert that retargets the recording whose hand began most nearly as this episode's does."""

    scene: Scene
    paths: Sequence[HandPath]

    def begin(self, first: Observation) -> Act:
        placement, strides = _placement(self.scene, first), _strides(self.scene)
        moved = (retarget(each, placement) for each in self.paths)
        return Follower(min(moved, key=lambda each: math.hypot(*(each.poses[0] - first[:4]) / strides)), self.scene)
