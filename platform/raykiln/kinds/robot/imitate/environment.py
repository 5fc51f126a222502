"""A scene as a Gymnasium environment, on which an RL run can learn to be the expert."""

import math
from typing import Any

import gymnasium
import numpy as np
from pydantic import Field

from raykiln import sdk
from raykiln.kinds.robot.imitate.episodes import draw
from raykiln.kinds.robot.imitate.frames import turned
from raykiln.kinds.robot.imitate.scene import Scene, Simulation
from raykiln.kinds.robot.imitate.settings import AnyScene, Shift


class _Params(sdk.Settings):
    scene: AnyScene
    factors: Shift = Field(default_factory=dict)


class SceneEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """Its observations and actions are in the adapted frame. An episode is truncated after the scene's steps."""

    def __init__(self, scene: Scene, factors: Shift) -> None:
        self.scene, self._factors = scene, factors
        size = len(scene.adapted.features(scene.nominal_start))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (len(scene.actions),), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulation = Simulation(self.scene, *draw(self._factors, int(self.np_random.integers(2**53))))
        self._steps = 0
        return self._look(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.simulation.step(turned(action, self.scene.adapted.heading(self._seen)))
        self._steps += 1
        truth, succeeded = self.simulation.truth, self.simulation.succeeded
        distances = truth.miss + math.dist(truth.hand, truth.object) / 2
        reward = succeeded - distances / self.scene.nominal_start.miss
        return self._look(), reward, False, self._steps >= self.scene.settings.steps, {"is_success": succeeded}

    def _look(self) -> np.ndarray:
        self._seen = self.simulation.observe()
        return self.scene.adapted.features(self._seen).astype(np.float32)


def make(scene: Any = "push", factors: Any = None) -> SceneEnv:
    """`scene` is as in a job. `factors` gives some a value or a range, as a shift does."""
    params = sdk.with_changes(_Params, {"scene": scene, "factors": factors}, {})
    return SceneEnv(Scene.read(params.scene), params.factors)
