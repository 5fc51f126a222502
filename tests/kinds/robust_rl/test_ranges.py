"""The set of a simulator's parameters."""

import numpy as np
import pytest

import raykiln
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.plan import preflight
from raykiln.kinds.robust_rl.ppo.nature import Nature
from raykiln.kinds.robust_rl.ranges import default_grid, is_inside, point_at
from raykiln.kinds.robust_rl.report import report
from support.controlling import robust_job

PPO = {"name": "ppo"}


def test_a_positive_range_is_spread_by_ratios_and_any_other_evenly():
    ranges = {"mass": (0.25, 4), "delay": (0, 3), "links": (2, 9)}
    assert point_at([0.5] * 3, ranges, whole=["links"]) == {"mass": 1, "delay": 1.5, "links": 4}
    assert point_at([0, 1, 1], ranges) == {"mass": 0.25, "delay": 3, "links": 9}


@pytest.mark.parametrize("count", [1, 2, 3, 12])
def test_the_default_grid_has_points_inside_and_outside_and_no_impossible_one(count):
    ranges = {f"p{index}": (0, 2) if index % 2 else (0.5, 2) for index in range(count)}
    grid = default_grid(ranges)
    inside = [point for point in grid if is_inside(point, ranges, dict.fromkeys(ranges))]
    assert 5 <= len(inside) < len(grid) <= 128 and min(min(point.values()) for point in grid) >= 0
    assert all({point[name] for point in inside} >= set(ends) for name, ends in ranges.items())


def test_a_point_is_inside_only_if_the_parameters_that_it_leaves_alone_are():
    nominal = {"mass": 1.0, "friction": 1.0}
    assert is_inside({"mass": 2, "friction": 1}, {"mass": (2, 3)}, nominal)
    assert not is_inside({"mass": 2, "friction": 0.5}, {"mass": (2, 3)}, nominal)
    assert not is_inside({"friction": 1}, {"mass": (2, 3)}, nominal)


@pytest.mark.parametrize(("tail", "least", "most"), [(0.1, 0.55, 0.8), (1, 0.02, 0.06)])
def test_nature_finds_the_worst_corner_unless_it_draws_evenly(tail, least, most):
    nature, random, drawn = Nature(tail, np.zeros((0, 2)), np.zeros(0)), np.random.default_rng(0), []
    for _ in range(2000):
        drawn.append(place := nature.draw(random))
        nature = nature.after(place, place[0] - place[1] + random.normal(0, 0.1), 100)
    late = np.array(drawn[500:])
    assert least < np.mean((late[:, 0] < 0.2) & (late[:, 1] > 0.8)) < most
    assert np.mean((late[:, 0] > 0.5) & (late[:, 1] < 0.5)) > 0.05


@pytest.mark.parametrize(
    ("env", "uncertainty", "message"),
    [
        ({"id": "Pendulum-v1"}, {}, "uncertainty.ranges: the set parameters needs some"),
        ({"id": "Pendulum-v1"}, {"ranges": {"g": [12, 8]}}, "uncertainty.ranges.g: [12, 8] is no range"),
        ({"id": "Pendulum-v1"}, {"ranges": {"g": [8, 10, 12]}}, "uncertainty.ranges.g"),
        ({"id": "Pendulum-v1"}, {"ranges": {"g": [8, 12]}, "radius": 0.3}, "uncertainty.radius: the set parameters"),
        ({"id": "Pendulum-v1"}, {"ranges": {"g": [8, 12]}, "set": "contamination"}, "only uncertainty.set=parameters"),
        ({"id": "Pendulum-v1"}, {"ranges": {"max_tork": [1, 2]}}, "ranges.max_tork: Pendulum-v1 has no such parameter"),
        ({"id": "Pendulum-v1"}, {"ranges": {"delay": [-1, 2]}}, "uncertainty.ranges.delay: -1 is not a possible delay"),
        ({"name": "inventory"}, {"ranges": {"demand": [1, 2]}}, "parameters are a simulator's"),
    ],
)
def test_a_bad_range_is_refused_by_its_key(env, uncertainty, message):
    with pytest.raises(InputError) as error:
        preflight(robust_job(env=env, uncertainty={"set": "parameters"} | uncertainty, learner=PPO), 1, None)
    assert message in str(error.value)


def test_only_a_parameter_that_is_a_whole_number_is_drawn_as_one():
    pytest.importorskip("mujoco")
    uncertainty = {"set": "parameters", "ranges": {"frame_skip": [1, 4], "mass": [1, 4], "delay": [0, 2]}}
    job = robust_job(env={"id": "InvertedPendulum-v5"}, uncertainty=uncertainty, learner=PPO)
    assert preflight(job, 1, None).data[1].whole == ("frame_skip",)
    assert {type(point["frame_skip"]) for point in job.grid()} == {int}
    fraction = {"perturb": {"frame_skip": [1, 2.5, 4]}}
    with pytest.raises(InputError, match=r"evaluation.perturb.frame_skip: with the value 2.5, .* raised TypeError"):
        preflight(
            robust_job(env=job.env.model_dump(), uncertainty=uncertainty, learner=PPO, evaluation=fraction), 1, None
        )


@pytest.mark.parametrize(
    ("env", "name", "whole"),
    [({"id": "Pendulum-v1", "params": {"g": 1}}, "g", ()), ({"id": "FrozenLake-v1"}, "is_slippery", ("is_slippery",))],
)
def test_a_real_number_that_is_written_as_an_int_stays_real_and_a_switch_does_not(env, name, whole):
    job = robust_job(
        env=env, uncertainty={"set": "parameters", "ranges": {name: [0, 1]}}, learner=PPO, span=9, epsilon=1
    )
    assert preflight(job, 1, None).data[1].whole == whole


def test_the_robust_policy_insures_against_the_worst_of_the_range_and_both_baselines_do_not(tmp_path):
    job = {
        "kind": "robust-rl",
        "env": {"id": "support.controlling:Insurance", "episode_steps": 5},
        "uncertainty": {"set": "parameters", "ranges": {"risk": [0, 1]}},
        "learner": PPO | {"steps": 3000, "batch": 200, "minibatch": 100, "lr": 0.01, "hidden": [8]},
        "baseline": True,
        "evaluation": {"perturb": {"risk": [0, 1, 2]}, "episodes": 2, "steps": 5, "burn_in": 0},
    }
    run = raykiln.run(job, local=True, storage=tmp_path)
    result, gains = run.result, ("nominal_gain", "robust_gain", "outside_gain", "worst_case_gain")
    assert [result[name] for name in gains] == pytest.approx([0.45] * 4)
    for label, prefix in (("not_robust", "baseline"), ("randomized", "randomized")):
        assert [result["baselines"][label][name] for name in gains] == pytest.approx([1, 0, -3, -3])
        assert result[f"{prefix}_robust_gain"] == 0
    assert [value for _, value in run.metrics()["perturbed/inside"]] == [1, 1, 0]
    assert [row["ranges"] for row in report(run.folder, result).parts[-1].rows] == ["inside", "inside", "outside"]
    # The ends of the range are scored even by a grid that leaves them out.
    plain = raykiln.load_model(run.folder.beside(result["baseline_run"]).store.path(""))
    scores = plain.evaluate(evaluation={"perturb": {"risk": [0.5]}})
    assert (scores["robust_gain"], scores["worst_case_gain"]) == (0, 0.75)
