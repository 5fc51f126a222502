"""Write the example recording: a grasp that is played in the built-in scene, as a tracker would log it.

python benchmarks/robot_recording.py platform/raykiln/examples/grasp.csv

It is made up, and owes nothing to the scripted expert: smooth moves between five poses, with pauses, a tremor and
sensor noise, at 50 Hz, in millimetres and degrees. The block lies off its nominal place.
"""

import sys

import numpy as np
import pandas as pd

from raykiln.kinds.robot.imitate.scene import Scene, Simulation
from raykiln.kinds.robot.imitate.settings import SceneSettings

RATE = 50


def record(seed: int = 0) -> pd.DataFrame:
    scene = Scene.read(SceneSettings(name="grasp", rate=RATE))
    simulation, random = Simulation(scene, {"x": 0.04, "y": -0.03, "yaw": 0.3}, seed), np.random.default_rng(seed)
    first = simulation.truth
    block, goal = (np.append(each, first.object_yaw) for each in (first.object, first.goal))
    up = np.array([0, 0, 1, 0])
    moves = [
        (0.3, first[:4], -1),
        (1.0, block + 0.08 * up, -1),
        (0.7, block, -1),
        (0.5, block, 1),
        (0.5, block + 0.05 * up, 1),
        (0.9, goal, 1),
        (0.4, goal, 1),
    ]
    rows, start, speeds = [], np.array(first[:4]), [*[scene.settings.speed] * 3, scene.settings.yaw_speed]
    for seconds, end, grip in moves:
        for t in np.linspace(0, 1, round(seconds * RATE)):
            seen = simulation.truth
            rows.append([*seen[:8], seen.opening])
            wanted = start + (10 * t**3 - 15 * t**4 + 6 * t**5) * (end - start)  # The path of least jerk.
            simulation.step(np.append(20 * (wanted - seen[:4]) / speeds + random.normal(0, 0.03, 4), grip))
        start = np.array(end)
    assert simulation.succeeded
    units = ["deg" if name.endswith("yaw") else "mm" for name in first._fields[:8]]
    values = np.array(rows) * [*(180 / np.pi if each == "deg" else 1000 for each in units), 80]
    names = [*(f"{name} [{unit}]" for name, unit in zip(first._fields, units, strict=False)), "opening [mm]"]
    frame = pd.DataFrame((values + random.normal(0, 0.3, values.shape)).round(1) + 0.0, columns=names)
    frame.insert(0, "time [s]", np.arange(len(frame)) / RATE)
    return frame


if __name__ == "__main__":
    record().to_csv(sys.argv[1], index=False)
