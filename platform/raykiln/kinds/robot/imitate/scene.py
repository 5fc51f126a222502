"""A scene with its hand, object and goal, and one episode of it under some values of the factors."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from raykiln import sdk
from raykiln.kinds.robot.imitate.frames import Observation, View, bounded, turned
from raykiln.kinds.robot.imitate.mjcf import bundle, find, spec_of
from raykiln.kinds.robot.imitate.robot import Robot, yaw_between
from raykiln.kinds.robot.imitate.settings import FACTORS, SceneSettings

_FREE, _SLIDE = int(mujoco.mjtJoint.mjJNT_FREE), int(mujoco.mjtJoint.mjJNT_SLIDE)
_BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{each}")) for each in ("QPOS", "QVEL", "QACC")]
_MOST_SUBSTEPS = 1000


class Scene:
    """It travels as its settings and files, and is compiled again where it arrives."""

    def __init__(self, settings: SceneSettings, files: Mapping[str, bytes]) -> None:
        self.settings, self.files = settings, files
        self._spec = spec_of(files)
        self._find_bodies(written := self._spec.compile())
        self._free_the_goal(written)
        self._model = model = self._spec.compile()

        self.substeps = max(1, round(1 / (settings.rate * model.opt.timestep)))
        if self.substeps > _MOST_SUBSTEPS:
            problem = (
                f"makes {self.substeps:,} steps of the simulator for an action, and the limit is {_MOST_SUBSTEPS:,}."
            )
            raise sdk.InputError.at("scene.rate", f"{problem} Raise it, or the file's timestep.")
        self.period = self.substeps * model.opt.timestep
        """Of an action, in seconds."""
        self._key = find(model, "keyframe", settings.keyframe, "key")[1] if settings.keyframe else 0
        mujoco.mj_resetDataKeyframe(model, data := mujoco.MjData(model), self._key)  # It passes over a missing key.
        mujoco.mj_forward(model, data)
        self.robot = Robot(model, data, settings, self.period)
        self.actions = self.robot.actions
        self._object_rotation = data.xmat[self.object].reshape(3, 3).copy()
        self._object_at, self._object_quat = data.xpos[self.object].copy(), data.xquat[self.object].copy()
        self._goal_at = data.xpos[self.goal].copy()

        corners = self._corners(model, data) - self._object_at
        self._depth = -corners[:, 2].min()
        own = {"mass": model.body_subtreemass[self.object], "size": np.ptp(corners[:, :2], axis=0).max() / 2}
        self.nominal: dict[str, float] = dict.fromkeys(FACTORS, 0.0) | {"friction": 1.0}
        self.nominal |= {name: float(f"{value:.6g}") for name, value in own.items()}

        hand_turns, joints = "yaw" in self.actions, model.jnt_type[model.jnt_bodyid == self.object]
        object_turns = bool((joints != _SLIDE).any())
        frame = ("object" if hand_turns else "goal") if settings.frame == "auto" else settings.frame
        self.raw, self.adapted = (View(each, hand_turns, object_turns) for each in ("world", frame))
        self.nominal_start = self.sense(self.build(self.nominal)[1], self.nominal["size"])

    @classmethod
    def read(cls, settings: SceneSettings) -> "Scene":
        files = bundle(settings.path)
        # Without the folder, which differs between machines and is no business of an export's.
        return cls(settings.model_copy(update={"file": settings.file and settings.path.name}), files)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scene, (self.settings, self.files)

    def _find_bodies(self, model: Any) -> None:
        self.object, self.goal = (
            find(model, key, getattr(self.settings, key), "body")[1] for key in ("object", "goal")
        )
        self._bodies = model.body_rootid == self.object
        for key, body, fits, needs in (
            ("object", self.object, model.body_jntnum[self.object] > 0, "a <freejoint/> or slide joints"),
            ("goal", self.goal, model.body_jntnum[self.goal] == 0, "no joint"),
        ):
            if body == 0 or model.body_parentid[body] or not fits:
                problem = f"{model.body(body).name!r} must be a child of <worldbody> with {needs}."
                raise sdk.InputError.at(f"scene.{key}", f"{problem} Change it, or name another body.")
        if not self._bodies[model.geom_bodyid].any():
            raise sdk.InputError.at("scene.object", f"{self.settings.object!r} has no geom. Give it one.")

    def _free_the_goal(self, model: Any) -> None:
        """As a mocap body it moves without a new compilation. Keyframes list those in order."""
        if (goal := self._spec.body(self.settings.goal)).mocap:
            return
        goal.mocap, place = True, (model.body_mocapid[: self.goal] >= 0).sum()
        for key in self._spec.keys:
            key.mpos = np.insert(model.key_mpos[key.id], 3 * place, model.body_pos[self.goal])
            key.mquat = np.insert(model.key_mquat[key.id], 4 * place, model.body_quat[self.goal])

    def _corners(self, model: Any, data: Any) -> np.ndarray:
        """Points that span the object: its meshes' vertices, and the corners of boxes around its other geoms."""
        signs, points = np.array(list(itertools.product((-1, 1), repeat=3))), []
        for geom in np.flatnonzero(self._bodies[model.geom_bodyid]):
            own = model.geom_aabb[geom, :3] + signs * model.geom_aabb[geom, 3:]
            if model.geom_type[geom] == int(mujoco.mjtGeom.mjGEOM_MESH):
                mesh = model.geom_dataid[geom]
                own = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            points.append(data.geom_xpos[geom] + own @ data.geom_xmat[geom].reshape(3, 3).T)
        return np.concatenate(points)

    def _resized(self, scale: float) -> Any:
        """Compiled anew, as a size that is changed in place leaves stale collision bounds and inertia."""
        spec = self._spec.copy()
        root = spec.body(self.settings.object)
        inner, geoms = root.find_all("body"), root.find_all("geom")
        for part in (*inner, *geoms, *root.find_all("joint"), *root.find_all("frame")):
            part.pos = scale * part.pos
        for geom in geoms:
            geom.size, geom.fromto = scale * geom.size, scale * geom.fromto
        for body in (root, *inner):
            if body.explicitinertial:
                body.ipos = scale * body.ipos
                body.inertia, body.fullinertia = scale**2 * body.inertia, scale**2 * body.fullinertia
        users = [geom.meshname for geom in spec.geoms]
        for name in {geom.meshname for geom in geoms} - {""}:
            if users.count(name) > sum(geom.meshname == name for geom in geoms):
                problem = f"another body shares the object's mesh {name!r}, and would change its size too."
                raise sdk.InputError.at("scene.object", f"{problem} Give the object a <mesh> of its own.")
            spec.mesh(name).scale = scale * spec.mesh(name).scale
        return spec.compile()

    def build(self, values: Mapping[str, float]) -> tuple[Any, Any]:
        """MuJoCo's model and data at the start, for a value of each factor."""
        scale = values["size"] / self.nominal["size"]
        model = copy.copy(self._model) if scale == 1 else self._resized(scale)
        heavier = values["mass"] / model.body_subtreemass[self.object]
        model.body_mass[self._bodies] *= heavier
        model.body_inertia[self._bodies] *= heavier
        # A contact takes the greater friction of its two geoms, so the object's alone could not lower it.
        model.geom_friction[:] *= values["friction"]
        model.pair_friction[:] *= values["friction"]
        model.dof_frictionloss[self._bodies[model.dof_bodyid]] *= values["friction"]

        joint = model.body_jntadr[self.object]
        is_free, address = model.jnt_type[joint] == _FREE, model.jnt_qposadr[joint]
        move = np.array([values["x"], values["y"], is_free * (scale - 1) * self._depth])  # It keeps its footing.
        quat, half = np.empty(4), values["yaw"] / 2
        mujoco.mju_mulQuat(quat, np.array([np.cos(half), 0, 0, np.sin(half)]), self._object_quat)
        position = self._object_at + move
        if not is_free:
            model.body_pos[self.object], model.body_quat[self.object] = position, quat
        mujoco.mj_setConst(model, data := mujoco.MjData(model))
        mujoco.mj_resetDataKeyframe(model, data, self._key)
        if is_free:
            data.qpos[address : address + 7] = *position, *quat
        else:
            own = model.jnt_qposadr[model.jnt_bodyid == self.object]
            data.qpos[own] = model.qpos0[own]
        data.mocap_pos[model.body_mocapid[self.goal]] = position + turned(
            self._goal_at - self._object_at, values["turn"]
        )
        self.robot.hold(data)
        mujoco.mj_forward(model, data)
        return model, data

    def sense(self, data: Any, size: float) -> Observation:
        hand, hand_yaw, opening = self.robot.sense(data)
        yaw = yaw_between(data.xmat[self.object], self._object_rotation)
        places = [*hand, hand_yaw, *data.xpos[self.object].tolist(), yaw, *data.xpos[self.goal].tolist()]
        return Observation._make([*places, opening, size])


class Simulation:
    """One episode. It depends on the factors, the seed and the actions, and on nothing else."""

    def __init__(self, scene: Scene, factors: Mapping[str, float], seed: int) -> None:
        self.scene, self._random = scene, sdk.random_stream(seed)
        self._values, jitter = scene.nominal | dict(factors), scene.settings.jitter
        for name, most in {"x": jitter.position, "y": jitter.position, "yaw": jitter.yaw, "turn": jitter.turn}.items():
            self._values[name] += self._random.uniform(-most, most)
        self.model, self.data = scene.build(self._values)
        self.truth = self.scene.sense(self.data, self._values["size"])

    def observe(self) -> Observation:
        """The truth, as the sensors give it."""
        offset, bias, noise = self._values["offset"], self._values["bias"], self._values["noise"]
        if not (offset or bias or noise):
            return self.truth
        seen = list(self.truth)
        for index in (0, 1, 4, 5, 8, 9):
            seen[index] += offset + bias * (index in (4, 5))
        for index in (4, 5, 6) if noise else ():
            seen[index] += self._random.normal(0, noise)
        return Observation._make(seen)

    def step(self, action: np.ndarray) -> None:
        self.scene.robot.command(self.model, self.data, bounded(action))
        mujoco.mj_step(self.model, self.data, self.scene.substeps)
        # A step leaves the positions that it began with.
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)
        self.truth = self.scene.sense(self.data, self._values["size"])

    @property
    def succeeded(self) -> bool:
        """Never after a blow-up, when MuJoCo starts again from the file's own pose."""
        is_sound = not self.data.warning.number[_BLOW_UPS].any()
        return is_sound and self.truth.miss <= self.scene.settings.tolerance
