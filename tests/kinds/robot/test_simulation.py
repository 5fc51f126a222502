"""The scenes, the frames, retargeting, the ranges and cloning, with no run."""

import math
import pickle
import shutil
from pathlib import Path

import gymnasium.utils.env_checker
import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from sklearn.neural_network import MLPRegressor

from raykiln import sdk
from raykiln.kinds.robot.imitate import environment, experts
from raykiln.kinds.robot.imitate.cloning import clone, samples
from raykiln.kinds.robot.imitate.episodes import MOST_TRIES, Collector, demonstrate, draw, play
from raykiln.kinds.robot.imitate.frames import Observation, View
from raykiln.kinds.robot.imitate.policy import Policy
from raykiln.kinds.robot.imitate.ranges import edges_of, moved, pinned, training_episode
from raykiln.kinds.robot.imitate.recordings import Recording, read_recordings
from raykiln.kinds.robot.imitate.retargeting import Placement, Replay, path_of, retarget
from raykiln.kinds.robot.imitate.scene import Scene, Simulation
from raykiln.kinds.robot.imitate.scoring import interval
from raykiln.kinds.robot.imitate.settings import Cloning, Randomization, Recordings, SceneSettings

CELL = Path(__file__).parents[3] / "jobs/robot/cell"
IN_CELL = {"hand": "pinch", "object": "ingot", "goal": "shelf", "gripper": ["left", "right"], "steps": 70}
POSES = {"x": (-0.1, 0.1), "y": (-0.15, 0.15), "yaw": (-1, 1), "turn": (-1, 1)}


def scene_of(settings):
    return Scene.read(SceneSettings(**settings))


def script(name):
    return experts.Scripted(getattr(experts, name))


def edited(folder, name, *changes, **settings):
    text = SceneSettings(name=name).path.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "scene.xml").write_text(text)
    return scene_of({"file": folder / "scene.xml", **settings})


@pytest.fixture(scope="module")
def scenes():
    return {name: scene_of({"name": name}) for name in ("push", "grasp")} | {
        "cell": scene_of({"file": CELL / "cell.xml", **IN_CELL})
    }


@pytest.fixture(scope="module")
def recording(scenes):
    return read_recordings(Recordings(files="example:grasp.csv"), scenes["grasp"].actions)[0]


def successes(scene, expert, ranges, count=8):
    return sum(demonstrate(scene, expert, 0.2, draw(ranges, index)).succeeded for index in range(count))


@pytest.mark.parametrize("name", ["push", "grasp"])
def test_the_executed_actions_and_the_seed_give_every_state_again(scenes, name):
    episode = draw({"mass": (0.1, 0.3), "size": (0.03, 0.05), "offset": (0, 0.1), "noise": 0.001}, 0)
    shown, again = demonstrate(scenes[name], script(name), 0.2, episode), Simulation(scenes[name], *episode)
    assert shown.succeeded and not np.array_equal(shown.actions, shown.executed)
    for seen, action in zip(shown.observations.tolist(), shown.executed, strict=True):
        assert list(again.observe()) == seen
        again.step(action)


def test_an_episode_is_the_same_on_another_worker_and_after_any_others(scenes, recording):
    scene = scenes["cell"]
    here = Collector(scene, Replay(scene, [path_of(recording, scene)]), 0.2)
    there, episodes = pickle.loads(pickle.dumps(here)), [draw(POSES | {"size": (0.03, 0.05)}, n) for n in range(3)]
    forward = [demonstrate(here.scene, here.expert, 0.2, each).observations for each in episodes]
    backward = [demonstrate(there.scene, there.expert, 0.2, each).observations for each in episodes[::-1]]
    assert np.array_equal(forward, backward[::-1])


@pytest.mark.parametrize("frame", ["goal", "object", "world"])
def test_moving_the_whole_scene_leaves_the_adapted_view_and_turns_the_action(frame):
    random, view, angle = np.random.default_rng(0), View(frame, True, True), 2.1
    seen, rotation = Observation._make(random.normal(0, 0.2, 13)), Rotation.from_euler("z", angle)
    hand, thing, goal = rotation.apply([seen.hand, seen.object, seen.goal]) + np.array([0.3, -1, 0.2])
    other = Observation(*hand, seen.hand_yaw + angle, *thing, seen.object_yaw + angle, *goal, *seen[-2:])
    sizes = (16, len(view.features(seen))), (5, 16)
    policy = Policy(view, tuple((random.normal(size=each), random.normal(size=each[0])) for each in sizes))
    action = policy.act(seen)
    gaps = view.features(other) - view.features(seen), policy.act(other) - [*rotation.apply(action[:3]), *action[3:]]
    assert [np.abs(each).max() < 1e-12 for each in gaps] == [frame != "world"] * 2


def test_retargeting_to_the_same_pose_is_the_identity(scenes, recording):
    path = path_of(recording, scenes["grasp"])
    assert retarget(path, path.placement).poses == pytest.approx(path.poses, abs=1e-12)


def test_retargeting_moves_the_approach_with_the_object_and_the_end_with_the_goal(scenes, recording):
    path = path_of(recording, scenes["grasp"])
    old, new = path.placement, Placement(np.array([0.3, -0.2, 0.05]), 1.2, np.array([0, 0.4, 0.3]))
    rotation, poses = Rotation.from_euler("z", new.heading - old.heading), retarget(path, new).poses
    assert poses[0, :3] == pytest.approx(new.object + rotation.apply(path.poses[0, :3] - old.object), abs=1e-12)
    assert poses[-1, :3] == pytest.approx(new.goal + rotation.apply(path.poses[-1, :3] - old.goal), abs=1e-12)
    assert poses[:, 3] - new.heading == pytest.approx(path.poses[:, 3] - old.heading)


@pytest.mark.parametrize("name", ["grasp", "cell"])
def test_one_recording_is_replayed_in_new_poses_by_a_gantry_and_by_an_arm(scenes, recording, name):
    assert successes(scenes[name], Replay(scenes[name], [path_of(recording, scenes[name])]), POSES) >= 7


def test_a_slow_recording_with_a_switch_for_the_gripper_is_replayed_too(scenes, recording):
    columns = recording.columns | {"time": 10 * recording.columns["time"], "opening": recording.columns["opening"] > 60}
    scene = scenes["grasp"]
    assert successes(scene, Replay(scene, [path_of(Recording("slow", columns), scene)]), POSES) >= 7


def test_a_recording_without_the_object_is_taken_to_be_of_the_nominal_scene(scenes):
    scene = scene_of({"name": "grasp", "jitter": {"position": 0, "yaw": 0, "turn": 0}})
    rows = demonstrate(scene, script("grasp"), 0, draw({}, 0)).observations
    columns = {name: each for name, each in zip(Observation._fields, rows.T, strict=True) if name[0] == "h"}
    recording = Recording("hand", columns | {"time": np.arange(len(rows)) * scene.period, "opening": rows[:, 11]})
    assert successes(scene, Replay(scene, [path_of(recording, scene)]), POSES) >= 7


def test_of_several_recordings_the_one_that_began_alike_is_replayed(scenes):
    scene, paths = scenes["push"], []
    for turn in (-1.5, 1.5):
        rows = demonstrate(scene, script("push"), 0, draw({"turn": turn}, 0)).observations
        columns = dict(zip(Observation._fields, rows.T, strict=True)) | {"time": np.arange(len(rows)) * scene.period}
        paths.append(path_of(Recording(str(turn), columns), scene))
    for turn, path in zip((-1.5, 1.5), paths, strict=True):
        both, alone = (demonstrate(scene, Replay(scene, each), 0, draw({"turn": turn}, 1)) for each in (paths, [path]))
        assert np.array_equal(both.actions, alone.actions)


@pytest.mark.parametrize(("change", "wins"), [({}, 8), ({"friction": 0.02}, 0), ({"mass": 3}, 0), ({"size": 0.09}, 0)])
def test_only_friction_holds_the_block_and_only_one_that_fits(scenes, change, wins):
    """The fingers press with 10 N each, at a friction of 0.8, and open to 8 cm."""
    assert successes(scenes["grasp"], script("grasp"), change) == wins


def test_mass_and_size_give_the_model_of_a_file_that_says_so(scenes, tmp_path):
    changes = ('size="0.04 0.02 0.02" mass="0.1"', 'size="0.06 0.03 0.03" mass="0.7"'), ("0 0 0.02", "0 0 0.03")
    written, scene = edited(tmp_path, "grasp", *changes), scenes["grasp"]
    (wanted, at), (found, data) = (
        written.build(written.nominal),
        scene.build(scene.nominal | {"mass": 0.7, "size": 0.06}),
    )
    for name in ("body_mass", "body_inertia", "body_invweight0", "dof_invweight0", "geom_rbound", "geom_aabb"):
        assert getattr(found, name) == pytest.approx(getattr(wanted, name)), name
    assert data.qpos == pytest.approx(at.qpos)


def test_a_mesh_grows_with_the_size_and_stays_on_the_table(scenes):
    scene = scenes["cell"]
    model, data = scene.build(scene.nominal | {"size": 0.06, "yaw": math.pi / 2})
    geom = model.body("ingot").geomadr[0]
    points = data.geom_xpos[geom] + model.mesh_vert @ data.geom_xmat[geom].reshape(3, 3).T
    assert (scene.nominal["size"], scene.nominal["mass"]) == (0.04, 0.15)
    assert [*points.min(0), *points.max(0)] == pytest.approx([-0.03, -0.06, 0, 0.03, 0.06, 0.06], abs=1e-6)


def test_sensor_errors_change_what_is_seen_and_not_what_is(scenes):
    plain, wrong = (Simulation(scenes["push"], each, 0) for each in ({}, {"offset": 0.1, "bias": 0.01}))
    assert wrong.truth == plain.truth == plain.observe()
    gaps = [0.1, 0.1, 0, 0, 0.11, 0.11, 0, 0, 0.1, 0.1, 0, 0, 0]
    assert np.subtract(wrong.observe(), wrong.truth) == pytest.approx(gaps)


@pytest.mark.parametrize("name", ["grasp", "cell"])
def test_an_action_is_the_hands_velocity_and_an_arm_keeps_its_hand_upright(scenes, name):
    simulation, action, seen = Simulation(scenes[name], {}, 0), np.array([0.3, -0.4, 0.2, 0.5, -1]), []
    for _ in range(12):
        simulation.step(action)
        seen.append(simulation.truth[:4])
    assert np.subtract(seen[-1], seen[-5]) / 0.2 == pytest.approx(action[:4] * [0.4, 0.4, 0.4, 2], rel=0.05)
    assert scenes[name].robot.pose(simulation.data)[1][8] > math.cos(0.03)


def test_a_gripper_may_close_at_the_high_end_and_a_servo_may_integrate(tmp_path):
    changes = [
        ('ctrlrange="0 0.04"', 'gear="-1" ctrlrange="-0.04 0"'),
        ('<velocity joint="hand_x"/>', '<intvelocity joint="hand_x" kp="5000" kv="200" actrange="-1 1"/>'),
    ]
    scene = edited(tmp_path, "grasp", *changes, gripper=["left", "right"], closes="high")
    assert scene.nominal_start.opening == 1 and successes(scene, script("grasp"), {}) >= 7


def test_a_keyframe_keeps_its_other_mocap_body(tmp_path):
    lamp = '<body name="lamp" mocap="true"/></worldbody><keyframe><key mpos="1 2 3"/></keyframe>'
    scene = edited(tmp_path, "push", ("</worldbody>", lamp))
    data = scene.build(scene.nominal)[1]
    assert [*data.body("lamp").xpos, *data.body("goal").xpos] == [1, 2, 3, 0.2, 0, 0]


def test_an_episode_that_blew_up_is_no_success(scenes, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log there.
    simulation = Simulation(scene_of({"name": "push", "tolerance": 5}), {}, 0)
    assert simulation.succeeded
    simulation.data.qvel[:] = 1e12
    simulation.step(np.zeros(2))
    assert simulation.truth.miss < 5 and not simulation.succeeded


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ([], {"object": "objekt"}, r"scene.object: the scene has no body 'objekt'. Did you mean .?object"),
        ([], {"hand": "claw"}, "scene.hand: the scene has no site or body 'claw'"),
        ([], {"gripper": "jaw"}, "scene.gripper: the scene has no actuator 'jaw'"),
        ([], {"keyframe": "home"}, "scene.keyframe: the scene has no key 'home'"),
        ([], {"goal": "hand"}, "scene.goal: 'hand' must be a child of <worldbody> with no joint"),
        ([], {"object": "goal"}, "scene.object: 'goal' must be a child of <worldbody> with a <freejoint/>"),
        ([], {"hand": "object"}, "scene.hand: no actuators move 'object'"),
        ([('<velocity joint="hand_x"', '<motor name="m" joint="hand_x"')], {}, "'m' is no servo"),
        ([('name="hand_y"', 'nam="hand_y"')], {}, "MuJoCo cannot read .*'nam'.*line 14"),
        ([("<default>", '<include file="gone.xml"/><default>')], {}, "MuJoCo cannot read .*gone.xml"),
        ([("<default>", '<asset><mesh file="gone.obj"/></asset><default>')], {}, "MuJoCo cannot read .*gone.obj"),
        ([('timestep="0.01"', 'timestep="1e-6"')], {}, "scene.rate: makes 50,000 steps"),
    ],
)
def test_a_scene_that_does_not_fit_is_refused(tmp_path, changes, settings, message):
    with pytest.raises(sdk.InputError, match=message):
        edited(tmp_path, "push", *changes, **settings)


def test_a_shared_mesh_cannot_be_resized(tmp_path):
    file = shutil.copytree(CELL, tmp_path / "cell") / "cell.xml"
    file.write_text(file.read_text().replace("<light", '<geom type="mesh" mesh="ingot" pos="1 0 0"/><light'))
    scene = scene_of({"file": file, **IN_CELL})
    with pytest.raises(sdk.InputError, match="shares the object's mesh 'ingot'"):
        scene.build(scene.nominal | {"size": 0.05})


@pytest.mark.parametrize("reach", [0.05, 0.33, 0.7, 2])
def test_the_edges_end_within_a_step_of_what_can_be_solved(reach):
    limits, nominal, adr = {"x": (-1, 1), "noise": (0, 0.1)}, {"x": 0, "noise": 0}, Randomization()
    ranges, edges = {"x": (0, 0), "noise": (0, 0)}, edges_of(limits, nominal)
    assert len(edges) == 3
    for number in range(30):
        tried = {edge: [draw(pinned(ranges, edge), number, each) for each in range(adr.trials)] for edge in edges}
        success = {edge: np.mean([abs(each.factors["x"]) <= reach for each in tried[edge]]) for edge in edges}
        ranges = moved(ranges, success, limits, nominal, adr)
    assert ranges["x"] == (pytest.approx((-reach, reach), abs=0.2) if reach < 1 else (-1, 1))


def test_half_of_the_training_episodes_lie_on_an_edge():
    ranges = {"x": (-1, 1), "y": (-2, 2)}
    drawn = [training_episode(ranges, edges_of(ranges, {"x": 0, "y": 0}), n).factors for n in range(2000)]
    shares = [np.mean([each[name] == end for each in drawn]) for name, ends in ranges.items() for end in ends]
    assert shares == pytest.approx([1 / 8] * 4, abs=0.025)


def test_collecting_keeps_the_first_successes_and_counts_the_tries(scenes):
    collector = Collector(scenes["grasp"], script("grasp"), 0.2)
    kept, tried = collector.collect("a", 3, lambda index: draw({"mass": 5 if index % 3 else 0.1}, index))
    assert ([each.episode.seed for each in kept], tried) == ([draw({}, index).seed for index in (0, 3, 6)], 7)
    assert collector.collect("b", 1, lambda index: draw({"mass": 5}, index)) == ([], MOST_TRIES)


def test_cloning_matches_a_peer_and_only_the_adapted_policy_follows_a_turned_goal(scenes):
    scene, train = scenes["push"], Cloning(steps=600)
    shown = [demonstrate(scene, script("push"), 0.2, draw({"turn": (-0.5, 0.5)}, n)) for n in range(60)]
    torch.manual_seed(0)
    raw, adapted = (clone(view, shown[:50], train)[0] for view in (scene.raw, scene.adapted))
    peer = MLPRegressor(hidden_layer_sizes=(64, 64), learning_rate_init=0.01, random_state=0).fit(
        *samples(scene.adapted, shown[:50])
    )
    x, y = samples(scene.adapted, shown[50:])
    own = [adapted.act(Observation._make(row)) for each in shown[50:] for row in each.observations]
    actions = np.concatenate([each.actions for each in shown[50:]])
    assert np.linalg.norm(own - actions, axis=1).mean() < np.linalg.norm(peer.predict(x) - y, axis=1).mean()
    wins = [sum(play(scene, each.act, draw({"turn": 1.5}, 1, n)) for n in range(10)) for each in (raw, adapted)]
    assert wins[0] <= 2 and wins[1] >= 9


def test_the_interval_is_wilsons():
    z, share, count = 1.959964, 0.9, 50
    half = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    ends = [(share + z**2 / (2 * count) + side * half) / (1 + z**2 / count) for side in (-1, 1)]
    assert interval(share, count) == pytest.approx(ends)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ["push", "grasp"])
def test_the_environment_keeps_gymnasiums_rules_and_pays_for_the_task(name):
    env, returns = environment.make(name, {"turn": [-1, 1]}), []
    gymnasium.utils.env_checker.check_env(env, skip_render_check=True)
    for effort in (0, 1):
        env.reset(seed=0)
        steps = []
        for _ in range(env.scene.settings.steps):
            seen = env.simulation.truth
            action = getattr(experts, name)(seen)
            action[:2] = Rotation.from_euler("z", -env.scene.adapted.heading(seen)).apply([*action[:2], 0])[:2]
            steps.append(env.step(effort * action))
        assert [each[3] for each in steps[-2:]] == [False, True] and steps[-1][4]["is_success"] == effort
        returns.append(sum(each[1] for each in steps))
    assert returns[1] > returns[0] + 20


def test_mujoco_still_passes_over_a_missing_keyframe():
    model = mujoco.MjModel.from_xml_path(str(SceneSettings(name="push").path))
    (data := mujoco.MjData(model)).qpos[:] = 1
    mujoco.mj_resetDataKeyframe(model, data, 0)
    assert model.nkey == 0 and not data.qpos.any()
