"""Those who demonstrate: the built-in scripts, a user's function and an RL run's policy. All see the true state."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from raykiln import sdk
from raykiln.kinds.robot.imitate.frames import Observation, turned, wrapped
from raykiln.kinds.robot.imitate.scene import Scene
from raykiln.kinds.robot.imitate.settings import ExpertSettings

Act = Callable[[Observation], np.ndarray]
ENVIRONMENT = "raykiln.kinds.robot.imitate.environment:make"


class Expert(Protocol):
    def begin(self, first: Observation) -> Act:
        """For an episode that starts so."""


def push(seen: Observation) -> np.ndarray:
    """Circle to the point behind the puck, and push from there."""
    bearing = math.atan2(seen.goal_y - seen.object_y, seen.goal_x - seen.object_x)
    if (distance := seen.miss) < 0.01:
        return np.zeros(2)
    x, y = seen.hand_x - seen.object_x, seen.hand_y - seen.object_y
    radius, around = math.hypot(x, y), math.atan2(y, x)
    astray = wrapped(around - bearing - math.pi)
    behind = math.exp(-((astray / 0.35) ** 2))
    outward, sideways = (max(-1, min(1, each)) for each in (15 * (seen.size + 0.04 - radius), -20 * radius * astray))
    forward = min(0.7, 0.15 + 8 * distance)
    return turned([(1 - behind) * outward, sideways], around) + turned([behind * forward, 0], bearing)


def grasp(seen: Observation) -> np.ndarray:
    """Line up above the block, descend, close, and carry it to the goal."""
    reach, twist = seen.object - seen.hand, wrapped(seen.object_yaw - seen.hand_yaw)
    width = seen.size / 0.08  # The block's, as a share of the open gripper's.
    if seen.opening < width + 0.05 and math.hypot(*reach) < 0.03:
        carry = seen.goal - seen.object
        carry[:2] *= math.exp(-((carry[2] / 0.08) ** 2))  # Up first, so that it does not scrape along the table.
        return np.array([*(12 * carry), 0, 1])
    closes = math.hypot(*reach) < 0.012 or (seen.opening < 0.8 and math.hypot(*reach) < 0.025)
    astray = math.hypot(reach[0], reach[1]) + 0.04 * abs(twist)
    reach[2] += min(0.09, 4 * max(0, astray - 0.008))
    return np.array([*(15 * reach), 4 * twist, 1 if closes else -1])


_SCRIPTS = {"push": (push, ("x", "y")), "grasp": (grasp, ("x", "y", "z", "yaw", "grip"))}


@dataclass(frozen=True)
class Scripted:
    act: Act

    def begin(self, first: Observation) -> Act:
        return self.act


@dataclass(frozen=True)
class Function:
    path: str
    actions: tuple[str, ...]

    def begin(self, first: Observation) -> Act:
        named = sdk.import_named(self.path, "expert.function")
        return functools.partial(self._act, self._call(named) if isinstance(named, type) else named)

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            problem = f"{self.path} raised {type(error).__name__}: {error}. Correct it."
            raise sdk.InputError.at("expert", problem) from error

    def _act(self, function: Any, seen: Observation) -> np.ndarray:
        given = self._call(function, seen)
        try:
            action = np.array(given, dtype=float)
        except (TypeError, ValueError):
            action = np.empty(0)
        if action.shape != (len(self.actions),) or not np.isfinite(action).all():
            wanted = f"{len(self.actions)} finite numbers: {', '.join(self.actions)}"
            raise sdk.InputError.at("expert", f"{self.path} returned {given!r:.100}. Return {wanted}.")
        return action


class Learned:
    """The policy of an RL run on the scene's environment, which shows it the adapted view."""

    def __init__(self, reference: str, scene: Scene) -> None:
        self._reference, self._scene = reference, scene

    def __reduce__(self) -> tuple[Any, ...]:
        return Learned, (self._reference, self._scene)

    @functools.cached_property
    def _model(self) -> Any:
        with sdk.blaming("expert"):
            return sdk.open_model(self._reference)

    def require_fit(self) -> None:
        advice = f"Train it with kind: robust-rl and env.id: {ENVIRONMENT}, on this scene."
        if (kind := getattr(self._model, "origin", {}).get("kind")) != "robust-rl":
            raise sdk.InputError.at("expert", f"{self._reference} is a model of {kind or 'another kind'}. {advice}")
        example = self._model.example()[0]
        theirs = np.size(example), np.size(self._model.predict(example[None]))
        ours = len(self._scene.adapted.features(self._scene.nominal_start)), len(self._scene.actions)
        if theirs != ours:
            sizes = "takes observations of size {} and gives actions of size {}, and this scene's have {} and {}."
            raise sdk.InputError.at("expert", f"{self._reference} {sizes.format(*theirs, *ours)} {advice}")

    def begin(self, first: Observation) -> Act:
        view = self._scene.adapted
        return lambda seen: turned(self._model.act(view.features(seen)), view.heading(seen))


def expert_of(settings: ExpertSettings, scene: Scene) -> Expert:
    if settings.function:
        return Function(settings.function, scene.actions)
    if settings.policy:
        (learned := Learned(settings.policy, scene)).require_fit()
        return learned
    name = str(scene.settings.name if settings.scripted == "auto" else settings.scripted)
    act, actions = _SCRIPTS[name]
    if actions != scene.actions:
        problem = f"the script {name} gives {', '.join(actions)}, and this scene takes {', '.join(scene.actions)}."
        raise sdk.InputError.at("expert", f"{problem} Write a function of your own.")
    return Scripted(act)
