"""Support functions, the iterations and the reduction, against known values and primal solvers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykiln.errors import TrainingError
from raykiln.kinds.robust_rl.envs.examples import Garnet, Inventory, MachineReplacement
from raykiln.kinds.robust_rl.planning import empirical_model
from raykiln.kinds.robust_rl.problem import load_cost, uncertainty_set
from raykiln.kinds.robust_rl.settings import Uncertainty
from raykiln.kinds.robust_rl.tabular.iteration import Iterate, iterate, solve_average
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet
from support import primal
from support.controlling import MDP_A, MDP_B, gain_of, mdp_file, planned, robust_job

NOMINAL = UncertaintySet("contamination", 0.0)
SETS = ["contamination", "tv", "chi2", "kl", "wasserstein", "double-sampling"]
A, B = (Mdp.from_dense(np.array(each["P"]), np.array(each["r"])) for each in (MDP_A, MDP_B))


def ball(name, radius, states, cost=None):
    given = Uncertainty(set=name, radius=radius)
    return uncertainty_set(given, load_cost(given, states) if cost is None else cost)


def support(name, radius, p, v, cost=None):
    model = Mdp.from_dense(np.tile(p, (len(p), 1, 1)), np.zeros((len(p), 1)))
    return ball(name, radius, len(p), cost).worst(model, np.array(v, dtype=float))[0, 0]


@pytest.mark.parametrize(
    ("name", "radius", "expected"),
    [
        ("contamination", 0.2, (2.8, 2.2)),
        ("tv", 0.2, (2.3, 1.55)),
        ("chi2", 0.2, (2.4950124, 1.8348497)),
        ("kl", 0.2, (2.0984831, 1.591984)),
        ("wasserstein", 0.2, (2.9, 2.15)),
        ("double-sampling", 1 / 6, (3.09, 2.3958333)),
    ],
)
def test_support_functions_have_their_known_values(name, radius, expected):
    found = [support(name, radius, p, (0, 1, 3, 6)) for p in ((0.1, 0.2, 0.3, 0.4), (0, 0.5, 0.25, 0.25))]
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", SETS)
@given(st.integers(0, 2**32), st.integers(1, 7), st.sampled_from([1e-3, 0.05, 0.3, 0.5, 1.0, 4.0]), st.booleans())
@settings(max_examples=60)
def test_support_functions_match_a_primal_solver(name, seed, states, radius, ties):
    random, radius = (
        np.random.default_rng(seed),
        min(radius, {"contamination": 1, "tv": 1, "double-sampling": 0.5}.get(name, 9)),
    )
    p = (random.random(states) + 0.05) * (random.permutation(states) < random.integers(1, states + 1))
    p, v = p / p.sum(), random.integers(3, size=states) * 1.0 if ties else random.normal(size=states)
    costs = [random.integers(1, 5, (states, states)) * (1.0 - np.eye(states))] if name == "wasserstein" else []
    expected = getattr(primal, name.replace("-", "_"))(p, v, radius, *costs)
    assert support(name, radius, p, v, *costs) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("name", SETS)
def test_uneven_rows_extreme_radii_and_rare_successors(name):
    random = np.random.default_rng(0)
    table = (
        random.random((40, 2, 40)) ** 30 * (random.random((40, 2, 40)) < random.random((40, 2, 1)))
        + 1e-9 * np.eye(40)[:, None]
    )
    table /= table.sum(axis=2, keepdims=True)
    model, values = Mdp.from_dense(table, np.zeros((40, 2))), random.normal(size=40)
    alone = [support(name, 0.3, row, values) for row in table[:10, 0]]
    assert ball(name, 0.3, 40).worst(model, values)[:10, 0] == pytest.approx(alone, abs=1e-9)
    assert ball(name, 1e-16, 40).worst(model, values) == pytest.approx(table @ values, abs=1e-7)
    assert ball(name, 0.3, 40).worst(model, 0 * values + 7) == pytest.approx(np.full((40, 2), 7))


@pytest.mark.parametrize(
    ("name", "radius", "gain_a", "gain_b", "policy", "span", "gain_of_nominal"),
    [
        ("tv", 0, 7 / 12, 74 / 97, [1, 1, 1], 2.6804124, 0.7628866),
        ("contamination", 0.2, 7 / 17, 69 / 128, [0, 1, 1], 1.6601562, 0.4281843),
        ("tv", 0.2, 0.35, 14 / 33, [0, 1, 1], 1.9696970, 0.2857143),
        ("chi2", 0.2, 0.3789491, 0.4665442, [0, 1, 1], 2.3988550, 0.3735449),
        ("kl", 0.2, 0.2586240, 0.4102382, [0, 0, 1], 1.9673974, 0.2104096),
        ("wasserstein", 0.2, 0.35, 14 / 33, [0, 1, 1], 1.9696970, 0.3636364),
        ("double-sampling", 1 / 6, 175 / 328, 0.6625060, [1, 1, 1], 2.8804609, 0.6625060),
    ],
)
def test_known_gains(name, radius, gain_a, gain_b, policy, span, gain_of_nominal):
    a, b = solve_average(A, ball(name, radius, 2)), solve_average(B, ball(name, radius, 3))
    found = a.least_gain, b.least_gain, np.ptp(b.iterate.values), gain_of(np.ones(3, int), B, ball(name, radius, 3))
    assert found == pytest.approx((gain_a, gain_b, span, gain_of_nominal), abs=1e-6)
    assert (a.policy.tolist(), b.policy.tolist()) == ([0, 0], policy)


def test_a_short_horizon_gives_the_wrong_policy_and_the_reduction_the_right_one(tmp_path):
    tv = ball("tv", 0.2, 3)
    short, long = (iterate(B, tv, Iterate(np.zeros(3), discount), 1e-10) for discount in (0.9, 0.99))
    assert short.policy.tolist() == [0, 0, 1] and gain_of(short.policy, B, tv) == pytest.approx(0.394737, abs=1e-6)
    assert long.iterate.values == pytest.approx(np.array([42.076231, 41.756079, 43.704896]) - 43.704896, abs=2e-6)
    assert long.most_gain - long.least_gain == pytest.approx(0.01949, abs=1e-5)
    assert solve_average(B, ball("double-sampling", 0.5, 3)).least_gain == pytest.approx(0.4809866, abs=1e-6)
    assert gain_of(np.array([0, 1, 1]), B, NOMINAL) == pytest.approx(8 / 11)
    for span, discount in {"auto": 1 - 0.01 * 0.2, 2: 1 - 0.01 / 2, "halving": 1 - 2**-8}.items():
        job = robust_job(env=mdp_file(tmp_path, MDP_B), uncertainty={"radius": 0.2}, epsilon=0.01, span=span)
        learned = planned(job)[1]
        assert learned.policy.tolist() == [0, 1, 1] and learned.report["discount"] == pytest.approx(discount)


def test_a_periodic_chain_settles_and_a_split_one_is_an_error(tmp_path):
    swap = solve_average(Mdp.from_dense(np.array([[[0, 1.0]], [[1, 0]]]), np.array([[0], [1]])), NOMINAL)
    assert (swap.least_gain, *swap.iterate.values) == pytest.approx((0.5, -0.5, 0))
    env = mdp_file(tmp_path, {"P": [[[1, 0]], [[0, 1]]], "r": [[0], [1]]})
    for name in ("exact", "model-based"):
        with pytest.raises(TrainingError, match=r"cannot settle.* from .* to 1"):
            planned(robust_job(env=env, uncertainty={"radius": 0}, learner={"name": name}))


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, -5e9), (1, 1e6), (0, 3)])
@pytest.mark.parametrize("name", ["tv", "kl"])
def test_rewards_on_any_scale(name, scale, shift, tmp_path):
    def solved(scale, shift):
        env = mdp_file(tmp_path, MDP_B | {"r": (np.array(MDP_B["r"]) * scale + shift).tolist()})
        problem, learned = planned(robust_job(env=env, uncertainty={"set": name, "radius": 0.2}))
        return gain_of(learned.policy, problem.model, ball(name, 0.2, 3))

    assert solved(scale, shift) - shift == pytest.approx(solved(1, 0) * scale, rel=1e-6, abs=0)


@pytest.mark.parametrize("name", SETS)
def test_model_based_stays_within_its_bound_on_garnets(name):
    for seed in range(4):
        env, uncertainty = (
            {"name": "garnet", "params": {"states": 6, "actions": 3, "branching": 3, "seed": seed}},
            ball(name, 0.1, 6),
        )
        for samples in (30, 3000, None):
            problem, learned = planned(robust_job(env=env, uncertainty={"set": name}, learner={"samples": samples}))
            loss = solve_average(problem.model, uncertainty).least_gain - gain_of(
                learned.policy, problem.model, uncertainty
            )
            assert loss <= learned.report["loss_bound"]
        assert loss < 0.01 and learned.report["loss_bound"] < 0.1
        assert learned.report["loss_bound_is"] == ("a diagnostic" if name == "kl" else "a guarantee")


def test_the_draws_do_not_depend_on_who_makes_them():
    def backwards(function, shared, items):
        return [function(shared, item) for item in items[::-1]][::-1]

    def forwards(function, shared, items):
        return [function(shared, item) for item in items]

    model = Garnet(states=3000).build()
    one, other, reseeded = (
        empirical_model(model, 10**6, *how) for how in ((0, forwards), (0, backwards), (1, forwards))
    )
    assert len(model.blocks) > 1 and np.array_equal(one.probabilities, other.probabilities)
    assert not np.array_equal(one.probabilities[:99], reseeded.probabilities[:99])
    values = np.random.default_rng(0).random(3000)
    assert NOMINAL.worst(one, values) == pytest.approx(NOMINAL.worst(model, values), abs=3e-3)


def test_an_interrupted_iteration_goes_on_to_the_same_answer():
    job, seen = robust_job(env={"name": "inventory"}, uncertainty={"set": "chi2"}), []
    whole = planned(job, watch=lambda now, excess: seen.append(now))[1]
    again = planned(job, start=seen[len(seen) // 2])[1]
    assert (again.report, again.step) == (whole.report, whole.step)


def test_the_worked_examples_have_their_closed_forms():
    # Replacing at level 2 makes a cycle of five steps at each of two levels, and one of replacement.
    machine = MachineReplacement(levels=6, wear=0.2, decline=0.4).build()
    assert gain_of(np.array([0, 0, 1, 1, 1, 1]), machine, NOMINAL) == pytest.approx((5 + 5 * 0.9 - 2) / 11)
    # Filling one shelf place sells it unless nobody comes.
    sold = 1 - np.exp(-2)
    shop = Inventory(capacity=1, largest_order=1, demand=2, price=5).build()
    assert gain_of(np.array([1, 0]), shop, NOMINAL) == pytest.approx(sold * (5 - 1 - 2) - 0.1 * (1 - sold))
    assert all(len(set(row)) == 5 for row in Garnet(states=6).build().successors.reshape(-1, 5))


@pytest.mark.parametrize("name", SETS)
def test_models_that_mix_slowly_are_solved(name):
    invest = Mdp.from_dense(np.array([[[1.0, 0], [0, 1]], [[0, 1], [1, 0]]]), np.array([[1, -10_000], [2, 0]]))
    assert solve_average(invest, ball(name, 1e-9, 2)).least_gain == pytest.approx(2, abs=1e-4)
    steps = 0.3 * (np.eye(300, k=1) + np.eye(300, k=-1))
    queue = Mdp.from_dense((steps + np.diag(1 - steps.sum(axis=1)))[:, None], (np.arange(300) < 150)[:, None] * 1.0)
    assert gain_of(np.zeros(300, int), queue, NOMINAL) == pytest.approx(0.5, abs=1e-8)
    if name != "wasserstein":
        solution = solve_average(queue, ball(name, 1e-5, 300))
        assert 0 < solution.least_gain < 0.5 and solution.most_gain - solution.least_gain < 1e-9


def test_a_baseline_is_not_held_to_the_robust_horizon_or_failed_by_a_split_model(tmp_path):
    climb = np.stack([np.eye(40)[[0] * 40], 0.9 * np.eye(40) + 0.1 * np.eye(40)[np.minimum(np.arange(40) + 1, 39)]], 1)
    rewards = np.zeros((40, 2))
    rewards[0, 0], rewards[-1, 1] = 0.5, 1
    trusting = {"uncertainty": {"radius": 0.5}, "learner": {"robust": False}}
    problem, learned = planned(
        robust_job(env=mdp_file(tmp_path, {"P": climb.tolist(), "r": rewards.tolist()}), **trusting)
    )
    assert gain_of(learned.policy, problem.model, NOMINAL) == pytest.approx(1)
    split = mdp_file(tmp_path, {"P": [[[1, 0]], [[0, 1]]], "r": [[0], [1]]})
    assert planned(robust_job(env=split, **trusting))[1].report["loss_bound_is"] == "a diagnostic"
