"""Model files, Gymnasium environments made continuing, and what is refused."""

import copy
import json

import numpy as np
import pytest

import raykiln
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.continuing import GymSystem
from raykiln.kinds.robust_rl.envs.files import read_mdp
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.kinds.robust_rl.plan import preflight
from support.controlling import MDP_B, mdp_file, robust_job

PPO = {"learner": {"name": "ppo"}, "uncertainty": {"set": "double-sampling"}}


def test_every_form_of_a_file_gives_one_model(tmp_path):
    table = np.array(MDP_B["P"])
    state, action, following = (each[::-1] for each in table.nonzero())
    sparse = {"state": state, "action": action, "next_state": following, "probability": table[state, action, following]}
    np.savez(tmp_path / "dense.npz", P=table.astype(np.float32), r=MDP_B["r"])
    np.savez_compressed(tmp_path / "sparse.npz", r=MDP_B["r"], **sparse)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / f"{encoding}.json").write_text(json.dumps(MDP_B, indent=1), encoding, newline="\r\n")
    for path in tmp_path.glob("*.*"):
        model, dense = read_mdp(path), np.zeros((6, 3))
        dense[np.arange(6).repeat(np.diff(model.starts)), model.successors] = model.probabilities
        assert dense == pytest.approx(table.reshape(6, 3), abs=1e-7) and model.rewards.tolist() == MDP_B["r"]
    (tmp_path / "cut.npz").write_bytes((tmp_path / "dense.npz").read_bytes()[:300])
    with pytest.raises(InputError, match="damaged or cut off"):
        read_mdp(tmp_path / "cut.npz")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("P", 1, 0, 0), 0.7, "P of state 1, action 0 sums to 0.9"),
        (("P", 2, 1), [0, 0, 0], "P of state 2, action 1 sums to 0"),
        (("P", 2, 1), [-0.1, 0.2, 0.9], "P of state 2, action 1, next state 0 is -0.1"),
        (("P", 0, 0, 1), float("nan"), "next state 1 is nan"),
        (("r", 1, 1), float("inf"), "r of state 1, action 1 is inf"),
        (("P", 1, 1), [0.5, 0.5], "P[1][1] has 2 entries, and P[0][0] has 3"),
        (("r",), [[0, 1], [1, 0]], "P has the shape (3, 2, 3). As r has 2 states"),
        (("r", 0, 0), "0,5", "not a number"),
    ],
)
def test_a_wrong_model_is_named(place, value, message, tmp_path):
    content = target = copy.deepcopy(MDP_B)
    for part in place[:-1]:
        target = target[part]
    target[place[-1]] = value
    with pytest.raises(InputError) as error:
        raykiln.check({"kind": "robust-rl", "env": mdp_file(tmp_path, content)})
    assert message in str(error.value) and "mdp.json" in str(error.value)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"uncertainty": {"set": "tv", "radius": 1.5}}, "1.5 is out of tv's range"),
        ({"uncertainty": {"set": "double-sampling", "radius": 0.6}}, "Give 0 to 0.5"),
        ({"uncertainty": {"set": "kl", "radius": -1}}, "at least 0"),
        ({"uncertainty": {"set": "kl"}, "learner": {"name": "ppo"}}, "learner.name=model-based"),
        ({"uncertainty": {"set": "kl"}, "span": "bounded"}, "span: is bounded only"),
        ({"uncertainty": {"set": "wasserstein", "cost": [[0, 1], [1, 0]]}}, "the model has 21 states"),
        ({"uncertainty": {"set": "contamination"}, "learner": {"name": "ppo", "gae_lambda": 0.95}}, "at most 0.9"),
        ({"evaluation": {"perturb": {"demnd": [1]}}}, "Did you mean demand?"),
        ({"evaluation": {"perturb": {"capacity": [5]}}}, "the policy would not fit"),
        ({"env": {"name": "garnet", "params": {"states": 0}}}, "env.params.states: expected greater"),
        ({"env": {"id": "Pendulum-v1"}}, "needs a finite model"),
        ({"env": {"id": "Pendulun-v1"}, **PPO}, "Did you mean Pendulum-v1?"),
        ({"env": {"id": "Pendulum-v1"}, **PPO}, "Set env.action_noise"),
        ({"env": {"id": "CartPole-v1", "action_noise": 0.1}, **PPO}, "env.failure_penalty: every step pays 1"),
        ({"env": {"id": "MountainCar-v0", "action_noise": 0.5}, **PPO}, "a negative number if that is the goal"),
        ({"env": {"id": "support.controlling:HiddenTank"}, **PPO}, "cannot be rewound"),
        ({"env": {"id": "Pendulum-v1"}, **PPO, "evaluation": {"perturb": {"max_torqe": [1]}}}, "mean max_torque?"),
    ],
)
def test_a_wrong_job_is_refused(values, message):
    with pytest.raises(InputError) as error:
        preflight(robust_job(**{"env": {"name": "inventory"}, **values}), 1, None)
    assert message in str(error.value)


def test_a_failure_is_a_penalised_restart():
    system = GymSystem(EnvSettings(id="CartPole-v1", failure_penalty=9))
    system.restart(np.random.default_rng(0))
    seen, rewards = zip(*(system.step(1) for _ in range(600)), strict=True)
    assert set(rewards) == {1, -8} and np.abs(seen[rewards.index(-8)]).max() <= 0.05


@pytest.mark.parametrize(
    ("name", "delay", "given", "felt"),
    [
        ("CartPole-v1", 2, [0, 1, 1, 0, 0], [0, 0, 0, 1, 1]),
        ("Pendulum-v1", 1.25, [[0.4], [-0.4], [5], [0], [0]], [[0.4], [0.4], [-0.2], [0.65], [0.25]]),
    ],
)
def test_a_delay_holds_back_the_actions_and_blends_two_for_part_of_a_step(name, delay, given, felt):
    late, prompt = GymSystem(EnvSettings(id=name), {"delay": delay}), GymSystem(EnvSettings(id=name))
    for seed in (0, 1):
        for system in (late, prompt):
            system.restart(np.random.default_rng(seed))
        for action, expected in zip(given, felt, strict=True):
            assert late.peek(action) == pytest.approx(seen := prompt.step(expected)[0])
            assert late.step(action)[0] == pytest.approx(seen)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1", "Hopper-v5"])
def test_a_second_draw_leaves_the_system_where_it_was(name):
    pytest.importorskip("mujoco") if name.startswith("Hopper") else None
    settings = EnvSettings(id=name, params={"is_slippery": False} if "Lake" in name else {})
    plain, peeking = GymSystem(settings), GymSystem(settings)
    for system in (plain, peeking):
        system.restart(np.random.default_rng(0))
    plain.action_space.seed(0)
    for _ in range(60):
        peeking.peek(plain.action_space.sample())
        action = plain.action_space.sample()
        assert peeking.step(action)[0] == pytest.approx(plain.step(action)[0], abs=1e-6)
    assert plain.failures == peeking.failures


def test_perturbations_reach_the_physics():
    def core(name, **changes):
        return GymSystem(EnvSettings(id=name), changes).env.unwrapped

    assert (core("Pendulum-v1", g=3.0).g, core("Pendulum-v1", m=2.0).m) == (3, 2)
    assert core("CartPole-v1", masspole=1.0).total_mass == 2
    assert core("support.controlling:Tank", leak=0.3)._leak == 0.3
    pytest.importorskip("mujoco")
    usual, changed = core("Hopper-v5").model, core("Hopper-v5", mass=2.0, **{"stiffness:leg_joint": 30.0}).model
    assert changed.body_mass == pytest.approx(2 * usual.body_mass)
    assert changed.jnt_stiffness.tolist() == [0, 0, 0, 0, 30, 0]
