"""The success of `robot.imitate` beside its baselines.

python benchmarks/robot_imitate.py [push|recording|limits|arm|rl|replay]...

The defaults were chosen on seeds from 100 up.
"""

import sys

import numpy as np
import yaml
from local_runs import run
from seeds import JOBS, spread

from raykiln.kinds.robot.imitate import experts
from raykiln.kinds.robot.imitate.episodes import demonstrate, draw
from raykiln.kinds.robot.imitate.frames import Observation
from raykiln.kinds.robot.imitate.kind import IMITATE
from raykiln.kinds.robot.imitate.recordings import Recording
from raykiln.kinds.robot.imitate.retargeting import Replay, path_of
from raykiln.kinds.robot.imitate.scene import Scene
from raykiln.kinds.robot.imitate.settings import SceneSettings

SEEDS, FEWER_SEEDS = range(5), range(3)
TEMPLATE = yaml.safe_load(IMITATE.template)


def evaluation(each) -> dict:
    return each.folder.artifacts.read_json("evaluation.json")


def show(name: str, runs: list) -> None:
    arms = [
        {"this kind": each.result, **each.result["baselines"], "expert": evaluation(each)["expert"]} for each in runs
    ]
    for arm, scores in arms[0].items():
        for shift in scores["success"]:
            print(name, arm, shift, spread(each[arm]["success"][shift] for each in arms))
        print(name, arm, "val_success", spread(each[arm]["val_success"] for each in arms))
    for arm in evaluation(runs[0])["data"]:
        for count in ("kept", "tries"):
            print(name, arm, count, spread((evaluation(each)["data"][arm][count] for each in runs), 0))
    print(name, "ranges", [each.result["ranges"] for each in runs], flush=True)


def push() -> None:
    show("push", [run(TEMPLATE, seed=seed) for seed in SEEDS])


def recording() -> None:
    show("recording", [run(JOBS / "robot/grasp-recording.yaml", seed=seed) for seed in SEEDS])


def limits() -> None:
    """`fixed` has as many demonstrations. The second runs give fixed ranges about as many tries of the expert."""
    job, poorer = JOBS / "robot/grasp-limits.yaml", []
    show("limits", runs := [run(job, seed=seed, baselines="fixed") for seed in SEEDS])
    for seed, each in zip(SEEDS, runs, strict=True):
        own, fixed = (evaluation(each)["data"][arm] for arm in ("this run", "fixed"))
        count = round(own["tries"] * fixed["kept"] / fixed["tries"])
        poorer.append(run(job, seed=seed, baselines=[], **{"adr.rounds": 0, "demonstrations.count": count}))
    show("limits, fixed at equal tries", poorer)


def arm() -> None:
    show("arm", [run(JOBS / "robot/own-scene.yaml", seed=seed) for seed in FEWER_SEEDS])


def rl() -> None:
    learned = {seed: run(JOBS / "robot/rl-expert.yaml", seed=seed) for seed in FEWER_SEEDS}
    show("rl", [run(TEMPLATE, seed=seed, expert=str(each.dir), baselines="plain") for seed, each in learned.items()])


def replay() -> None:
    """The yield of one recorded push, in 200 nominal episodes."""
    scene, yields = Scene.read(SceneSettings(name="push")), []
    for seed in SEEDS:
        rows = demonstrate(scene, experts.Scripted(experts.push), 0, draw({}, seed)).observations
        columns = dict(zip(Observation._fields, rows.T, strict=True)) | {"time": np.arange(len(rows)) * scene.period}
        expert = Replay(scene, [path_of(Recording("push", columns), scene)])
        yields.append(np.mean([demonstrate(scene, expert, 0.2, draw({}, seed, n)).succeeded for n in range(200)]))
    print("replay of a push", spread(yields))


if __name__ == "__main__":
    for part in (push, recording, limits, arm, rl, replay):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
