"""From a hand's velocity to the controls of the robot that carries it, by differential inverse kinematics."""

import math
from typing import Any

import mujoco
import numpy as np

from raykiln import sdk
from raykiln.kinds.robot.imitate.mjcf import find
from raykiln.kinds.robot.imitate.settings import SceneSettings

_ROWS = {"x": 0, "y": 1, "z": 2, "yaw": 5}
"""Of the hand's Jacobian. The other two are its tilt."""
_DAMPING, _TILT_WEIGHT, _TILT_GAIN = 1e-5, 0.3, 5.0
_ONE_DOF = (int(mujoco.mjtJoint.mjJNT_SLIDE), int(mujoco.mjtJoint.mjJNT_HINGE))


def yaw_between(now: np.ndarray, first: np.ndarray) -> float:
    """The turn about the vertical from one rotation matrix to another."""
    turn = (now.reshape(3, 3) @ first.T).tolist()
    return math.atan2(turn[1][0] - turn[0][1], turn[0][0] + turn[1][1])


def _servo(model: Any, index: int) -> tuple[bool, float]:
    """Whether the actuator's control is a position and not a velocity, and the control for one unit of that."""
    gain, (_, spring, damper) = model.actuator_gainprm[index, 0], model.actuator_biasprm[index, :3]
    is_servo = (
        model.actuator_gaintype[index] == int(mujoco.mjtGain.mjGAIN_FIXED)
        and model.actuator_biastype[index] == int(mujoco.mjtBias.mjBIAS_AFFINE)
        and gain > 0
        and min(spring, damper) < 0
    )
    if not is_servo:
        name = model.actuator(index).name or index
        problem = f"the actuator {name!r} is no servo, and the actions are velocities of the hand."
        raise sdk.InputError.at("scene.file", f"{problem} Make it a <position> or a <velocity>.")
    integrates = model.actuator_dyntype[index] == int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
    return bool(spring < 0 and not integrates), -(spring or damper) / gain


class Robot:
    """A gantry or an arm. It is built from the scene at its start, and holds no state of an episode."""

    def __init__(self, model: Any, data: Any, settings: SceneSettings, period: float) -> None:
        sort, self._hand = find(model, "hand", settings.hand, "site", "body")
        self._is_site, self._period = sort == "site", period
        self._first = self.pose(data)[1].reshape(3, 3).copy()
        fingers = [find(model, "gripper", name, "actuator")[1] for name in settings.gripper]
        self._take_fingers(model, fingers, settings.closes)

        whole = self._jacobian(model, data)
        joints = {
            index: joint
            for index, joint in enumerate(model.actuator_trnid[:, 0])
            if model.actuator_trntype[index] == int(mujoco.mjtTrn.mjTRN_JOINT) and index not in fingers
            if model.jnt_type[joint] in _ONE_DOF and whole[:, model.jnt_dofadr[joint]].any()
        }
        arm, servos = list(joints), [_servo(model, index) for index in joints]
        self._controls, self._dofs = model.actuator_ctrladr[arm], model.jnt_dofadr[list(joints.values())]
        self._holds = np.array([holds for holds, _ in servos], dtype=float)
        per_unit = np.array([each for _, each in servos]) * model.actuator_gear[arm, 0]
        self._per_speed = per_unit * np.where(self._holds, period, 1)
        self._start = per_unit * self._holds * data.qpos[model.jnt_qposadr[list(joints.values())]]
        limited = model.actuator_ctrllimited[self._controls, None].astype(bool)
        self._low, self._high = np.where(limited, model.actuator_ctrlrange[self._controls], [-np.inf, np.inf]).T

        moves = _free_directions(whole[:, self._dofs])
        if moves[:2] != ["x", "y"]:
            advice = (
                "Give the joints above it <position> or <velocity> actuators, and start an arm bent, by a keyframe."
            )
            raise sdk.InputError.at("scene.hand", f"no actuators move {settings.hand!r} along both x and y. {advice}")
        self.actions = (*moves, *["grip"] * bool(fingers))
        """The names of an action's entries."""
        self._rows = [_ROWS[each] for each in moves]
        self._speeds = np.array([settings.yaw_speed if each == "yaw" else settings.speed for each in moves])
        self._tilts = np.linalg.matrix_rank(whole[:, self._dofs], 1e-4) > len(moves)
        self._damping = _DAMPING * np.eye(len(arm))

    def _take_fingers(self, model: Any, fingers: list[int], closes: str) -> None:
        self._fingers = model.actuator_ctrladr[fingers]
        for index, control in zip(fingers, self._fingers, strict=True):
            if not (_servo(model, index)[0] and model.actuator_ctrllimited[control]):
                problem = f"{model.actuator(index).name!r} must be a <position> actuator with a ctrlrange."
                raise sdk.InputError.at("scene.gripper", f"{problem} Make it one.")
        ends = model.actuator_ctrlrange[self._fingers].T
        self._closed, self._open = ends if closes == "low" else ends[::-1]
        self._lengths = [
            (model.actuator_outadr[index], closed / (unit := _servo(model, index)[1]), (opened - closed) / unit)
            for index, closed, opened in zip(fingers, self._closed, self._open, strict=True)
        ]

    def pose(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        if self._is_site:
            return data.site_xpos[self._hand], data.site_xmat[self._hand]
        return data.xpos[self._hand], data.xmat[self._hand]

    def sense(self, data: Any) -> tuple[list[float], float, float]:
        """The hand's position and yaw, and the gripper's opening."""
        position, rotation = self.pose(data)
        shares = [float((data.actuator_length[index] - closed) / span) for index, closed, span in self._lengths]
        yaw = yaw_between(rotation, self._first) if "yaw" in self.actions else 0.0
        return position.tolist(), yaw, sum(shares) / max(1, len(shares))

    def hold(self, data: Any) -> None:
        data.ctrl[self._controls] = self._start
        data.ctrl[self._fingers] = self._open

    def command(self, model: Any, data: Any, action: np.ndarray) -> None:
        whole = self._jacobian(model, data)[:, self._dofs]
        jacobian, wanted = whole[self._rows], action[: len(self._rows)] * self._speeds
        if self._tilts:  # The axis that was upright at the start is steered back to upright.
            up = self.pose(data)[1].reshape(3, 3) @ self._first[2]
            jacobian = np.vstack([jacobian, _TILT_WEIGHT * whole[3:5]])
            wanted = np.append(wanted, _TILT_WEIGHT * _TILT_GAIN * np.array([up[1], -up[0]]))
        speeds = np.linalg.solve(jacobian.T @ jacobian + self._damping, jacobian.T @ wanted)
        controls = self._holds * data.ctrl[self._controls] + self._per_speed * speeds
        data.ctrl[self._controls] = np.minimum(np.maximum(controls, self._low), self._high)
        if self._lengths:
            data.ctrl[self._fingers] = self._open + (action[-1] + 1) / 2 * (self._closed - self._open)

    def _jacobian(self, model: Any, data: Any) -> np.ndarray:
        both = np.empty((6, model.nv))
        (mujoco.mj_jacSite if self._is_site else mujoco.mj_jacBody)(model, data, both[:3], both[3:], self._hand)
        return both


def _free_directions(jacobian: np.ndarray) -> list[str]:
    """Those in which the hand can move without moving in the ones before."""
    moves: list[str] = []
    for name in _ROWS if jacobian.size else ():
        if np.linalg.matrix_rank(jacobian[[_ROWS[each] for each in (*moves, name)]], 1e-4) > len(moves):
            moves.append(name)
    return moves
