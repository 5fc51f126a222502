"""Whole runs of `robot.imitate` in this process, and what a user does with them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import raykiln
from raykiln import sdk
from raykiln.kinds.robot.imitate import environment, experts
from raykiln.kinds.robot.imitate.frames import Observation, turned
from raykiln.kinds.robot.imitate.report import outside, report
from raykiln.kinds.robot.imitate.scene import Simulation
from raykiln.testing import Subject

JOBS = Path(__file__).parents[3] / "jobs/robot"
HOSTILE = "<b>$x^{$</b>"
PUSH = {"kind": "robot.imitate", "scene": "push", "expert": "scripted", "factors": {"turn": [-2, 2]}}
GRASP = PUSH | {"scene": "grasp", "expert": None, "recordings": "example:grasp.csv"}
TINY = {"demonstrations.count": 4, "adr.rounds": 1, "adr.trials": 1, "train.steps": 9, "episodes": 1, "baselines": []}


def demonstrations(run):
    return pd.read_parquet(run.dir / "artifacts/demonstrations.parquet")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = PUSH | {
        "factors": {"turn": [-2, 2], "mass": [0.1, 0.3]},
        "shifts": {"turned": {"turn": 1.5}, HOSTILE: {"friction": 100}},
        "demonstrations": {"count": 60},
        "adr": {"rounds": 2, "trials": 5, "step": 0.25},
        "train": {"steps": 400},
        "episodes": 6,
    }
    return raykiln.run(job, local=True, storage=tmp_path_factory.mktemp("runs"))


def test_the_ranges_grow_and_the_policy_meets_a_shift_that_plain_fails(run):
    result = run.result
    assert result["success"] == {"nominal": 1, "turned": 1, HOSTILE: 0}
    assert list(result["baselines"]) == ["plain", "randomized", "adapted", "fixed"]
    assert result["baselines"]["plain"]["success"] == {"nominal": 1, "turned": 0, HOSTILE: 0}
    assert [value for _, value in run.metrics()["range/turn/high"]] == [0, 1, 2]
    assert (result["mean_success"], result["ranges"]["turn"]) == (0.5, [-2, 2])


def test_the_report_ranks_the_factors_and_tells_inside_from_outside(run):
    parts = {each.title: each for each in report(run.folder, run.result).parts}
    sides = {row["shift"]: row["training ranges"] for row in parts["Success on each shift"].rows}
    assert sides == {"nominal": "inside", "turned": "inside", HOSTILE: "outside in friction"}
    costs = [(row["factor"], row["cost to plain"]) for row in parts["What each factor costs"].rows]
    assert costs == [("turn", 1), ("mass", 0)]
    assert [row["demonstrations"] for row in parts["The expert's yield"].rows] == [60] * 5
    page = Path(run.report).read_text()
    assert "The ranges as they grew" in page and "&lt;b&gt;$x^{$" in page and HOSTILE not in page
    assert "as good as this run on success" not in page
    assert outside({"x": [0, 2], "y": 1, "mass": 3}, {"x": [0, 1], "y": [0, 1]}, {"x": 0, "y": 0, "mass": 3}) == ["x"]


def test_datasets_opens_the_demonstrations_and_an_episode_replays_from_them(run, tmp_path):
    file = str(run.dir / "artifacts/demonstrations.parquet")
    rows = datasets.Dataset.from_parquet(file, cache_dir=str(tmp_path)).to_pandas()
    assert (len(rows), rows.seed.nunique()) == (60 * 50, 60)
    last = rows[rows.episode == 59]
    factors = {name: last[f"factor_{name}"].iloc[0] for name in ("mass", "turn")}
    simulation = Simulation(raykiln.load_model(run).scene, factors, int(last.seed.iloc[0]))
    for row in last.itertuples():
        assert simulation.observe() == tuple(getattr(row, name) for name in Observation._fields)
        simulation.step(np.array([row.executed_x, row.executed_y]))
    assert simulation.succeeded
    predicted = raykiln.predict(run, file)
    assert (
        np.abs(predicted[["prediction_x", "prediction_y"]] - rows[["action_x", "action_y"]].values).mean().max() < 0.05
    )


def test_eval_repeats_the_score_and_takes_new_shifts(run):
    assert raykiln.evaluate(run)["success"] == run.result["success"]
    found = raykiln.evaluate(run, options=["shifts={left: {turn: [-1.5, -1]}}", "episodes=2"])
    assert found["success"] == {"nominal": 1, "left": 1} and found["interval"]["left"][0] == pytest.approx(0.3424, 1e-3)
    with pytest.raises(sdk.InputError, match=r"no factor 'mas'. Did you mean .?mass"):
        raykiln.evaluate(run, options=["shifts.a.mas=1"])


@pytest.mark.parametrize("observation", [[0] * 12, [np.nan] * 13, {"hand_x": 0}, "up"])
def test_a_wrong_observation_is_refused(run, observation):
    with pytest.raises(sdk.InputError, match="hand_x, hand_y, hand_z"):
        raykiln.load_model(run).act(observation)


def test_an_export_acts_without_ray_torch_or_mujoco(run, tmp_path):
    model, export = raykiln.load_model(run), raykiln.export(run, tmp_path / "policy")
    code = (
        "import json, sys; sys.modules.update(ray=None, torch=None, mujoco=None); import raykiln; "
        "print(raykiln.load_model(sys.argv[1]).act(json.loads(sys.argv[2])).tolist())"
    )
    seen = model.scene.nominal_start
    printed = subprocess.check_output([sys.executable, "-c", code, export, json.dumps(seen._asdict())], text=True)
    assert json.loads(printed) == model.act(seen).tolist()


def test_a_stop_loses_no_demonstration(tmp_path):
    subject = Subject("robot.imitate", tmp_path)
    whole, stopped = subject.run("expert"), subject.run("expert", fault="stop")
    assert stopped.status == "stopped"
    raykiln.resume(stopped, local=True)
    pd.testing.assert_frame_equal(demonstrations(stopped), demonstrations(whole), check_exact=True)


def test_a_scenes_includes_and_meshes_are_staged_and_exported(tmp_path):
    folder = shutil.copytree(JOBS, tmp_path / "jobs")
    (folder / "cell/meshes").rename(folder / "meshes")
    scene = folder / "cell/cell.xml"
    scene.write_text(scene.read_text().replace('meshdir="meshes"', 'meshdir="../meshes"'))
    files = raykiln.check(folder / "own-scene.yaml").job.local_files()[str(scene)]
    assert files == [scene, folder / "cell/arm.xml", folder / "meshes/ingot.obj"]

    run = raykiln.run(folder / "own-scene.yaml", TINY, local=True, storage=tmp_path / "runs")
    model, export = raykiln.load_model(run), raykiln.export(run, tmp_path / "export")
    shutil.rmtree(folder), shutil.rmtree(tmp_path / "runs")
    assert len(list((export / "scene").rglob("ingot.obj"))) == 1
    exported = raykiln.load_model(export)
    assert exported.scene.nominal == model.scene.nominal and exported.evaluate() == model.evaluate()


EXPERTS = """
from raykiln.kinds.robot.imitate.experts import push

def same(seen): return push(seen).tolist()
def idle(seen): return 0, 0
def short(seen): return 1
def broken(seen): return seen.puck

class Counting:
    steps = 0
    def __call__(self, seen):
        self.steps += 1
        assert self.steps <= 50
        return push(seen)
"""


@pytest.fixture
def own(tmp_path):
    (file := tmp_path / "robot_experts.py").write_text(EXPERTS)
    return file


@pytest.mark.parametrize("name", ["same", "Counting"])
def test_a_function_or_a_class_demonstrates_as_the_script_does(own, tmp_path, name):
    runs = [
        raykiln.run(PUSH | {"expert": each}, TINY | {"adr.rounds": 0}, local=True, storage=tmp_path / "runs")
        for each in ("scripted", f"{own}:{name}")
    ]
    pd.testing.assert_frame_equal(*map(demonstrations, runs), check_exact=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("idle", r"expert: succeeds in none of 40 episodes .* at best 0.2 m from the goal"),
        ("short", "returned 1. Return 2 finite numbers: x, y"),
        ("broken", "raised AttributeError"),
    ],
)
def test_an_expert_that_fails_is_refused_before_the_work(own, name, message):
    with pytest.raises(sdk.InputError, match=message):
        raykiln.check(PUSH | {"expert": f"{own}:{name}"}, deep=True)


def test_an_rl_policy_acts_as_in_its_environment_and_must_fit_the_scene(run, tmp_path):
    short = {"learner": {"name": "ppo", "steps": 200, "batch": 200, "minibatch": 100, "envs": 2}, "evaluation.steps": 9}
    learned = raykiln.run(JOBS / "rl-expert.yaml", short, local=True, storage=tmp_path)
    env, model = environment.make("push", {"turn": 1}), raykiln.load_model(learned)
    features, simulation = env.reset(seed=0)[0], env.simulation
    (expert := experts.Learned(str(learned.dir), env.scene)).require_fit()
    wanted = turned(model.act(features), env.scene.adapted.heading(simulation.truth))
    assert wanted.any() and expert.begin(simulation.truth)(simulation.truth) == pytest.approx(wanted)
    for job, message in (
        (PUSH | {"expert": str(learned.dir)}, "succeeds in none of 40"),
        (PUSH | {"expert": str(learned.dir), "scene": "grasp"}, "size 8 .* size 2, and this scene's have 10 and 5"),
        (PUSH | {"expert": str(run.dir)}, "is a model of robot.imitate. Train it with kind: robust-rl"),
    ):
        with pytest.raises(sdk.InputError, match=message):
            raykiln.check(job, deep=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recordings": "example:grasp.csv"}, "not both"),
        ({"expert": "my.py"}, "expected module:name or file.py:name"),
        ({"expert": None}, "Give one, such as expert: scripted"),
        ({"expert": {"scripted": "grasp"}}, "the script grasp gives x, y, z, yaw, grip, and this scene takes x, y"),
        ({"scene": "gone.xml", "expert": {"scripted": "push"}}, "there is no file .*gone.xml"),
        ({"scene": str(JOBS / "cell/cell.xml")}, "only a built-in scene has a script"),
        ({"factors": {"mass": [0.5, 1]}}, r"factors.mass: is \[0.5, 1\], and the scene's own mass is 0.2"),
        ({"factors": {"mass": [1, 0.1]}}, r"reversed. Write \[0.1, 1\]"),
        ({"factors": {"turn": [0, 0]}}, "leave no room"),
        ({"factors": {"turn": [-90, 90]}}, r"turn is -90. Give it from -6.3 to 6.3 \(rad\)"),
        ({"shifts": {"nominal": {"mass": 1}}}, "Rename that shift"),
        ({"scene": {"name": "push", "tolerance": 0.3}}, "the object starts 0.2 m from the goal"),
        ({"demonstrations": {"count": 10}}, "two for each of the 10 adr.rounds"),
        ({"adr": {"narrow": 0.9}}, "under adr.widen"),
    ],
)
def test_a_bad_job_is_refused_by_the_quick_check(changes, message):
    with pytest.raises(sdk.InputError, match=message):
        raykiln.check(PUSH | changes)


def test_a_recording_in_the_wrong_unit_is_refused_and_a_failed_one_is_left_out(tmp_path):
    rows = pd.read_csv(sdk.EXAMPLES / "grasp.csv")
    rows.rename(columns=lambda name: name.replace("[mm]", "[m]")).to_csv(tmp_path / "metres.csv", index=False)
    with pytest.raises(sdk.InputError, match=r"In metres.csv the hand goes .* Check the units"):
        raykiln.check(GRASP | {"recordings": str(tmp_path / "metres.csv")}, deep=True)
    rows.assign(**{"opening [mm]": 80}).to_csv(tmp_path / "open.csv", index=False)
    checked = raykiln.check(GRASP | {"recordings": ["example:grasp.csv", str(tmp_path / "open.csv")]}, deep=True)
    assert checked.plan["recordings"] == 1 and "left out: open.csv" in checked.warnings[0]


def test_a_recording_that_never_succeeds_is_told_as_it_was_read_and_a_lost_yaw_is_named(tmp_path):
    rows = pd.read_csv(sdk.EXAMPLES / "grasp.csv")
    rows.assign(**{"opening [mm]": 80 - rows["opening [mm]"]}).to_csv(tmp_path / "inverted.csv", index=False)
    with pytest.raises(sdk.InputError, match=r"As it was read, the recording lasts .* begins closed with the hand 0.1"):
        raykiln.check(GRASP | {"recordings": str(tmp_path / "inverted.csv")}, deep=True)
    rows.rename(columns={"object_yaw [deg]": "obj_yaw [deg]"}).to_csv(tmp_path / "renamed.csv", index=False)
    [warning] = raykiln.check(GRASP | {"recordings": str(tmp_path / "renamed.csv")}, deep=True).warnings
    assert "renamed.csv has no column object_yaw" in warning
