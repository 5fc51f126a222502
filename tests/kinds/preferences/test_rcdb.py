import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from raykiln.kinds.preferences import rcdb
from raykiln.kinds.preferences.settings import Simulator
from raykiln.kinds.preferences.simulator import Problem

Z, OUTCOMES = np.array([[1.0, 0], [1, 0], [0, 1], [1, -1]]), np.array([1.0, 0, 1, 1])
CONSTANTS = rcdb.Constants(penalty=1, kappa=0.25, alpha=0.5)


def taught(z, outcomes, *, local_slopes=False):
    learner = rcdb.Learner(z.shape[1], len(z), CONSTANTS, 0, local_slopes=local_slopes)
    for each in zip(z, outcomes, strict=True):
        learner.learn(*each)
    return learner


def test_four_comparisons_give_the_known_weights_matrix_reward_and_pairs():
    learner = taught(Z, OUTCOMES)
    assert rcdb.weights_of(Z, CONSTANTS) == pytest.approx([0.5, 0.5303301, 0.5, 0.3852925], abs=1e-7)
    assert np.linalg.inv(learner.weigher.sigma.inverse).ravel() == pytest.approx(
        [1.3539056, -0.0963231, -0.0963231, 1.2213231], abs=1e-7
    )
    assert learner.theta == pytest.approx([0.1352299, 0.0576242], abs=1e-7)
    candidates = np.array([[1.0, 0], [0, 1], [-1, 0]])
    assert [rcdb.best_pair(candidates, learner.theta, learner.weigher.sigma.inverse, beta) for beta in (0, 0.1, 1)] == [
        (0, 0),
        (0, 1),
        (0, 2),
    ]


def test_the_theorys_constants_have_the_known_values():
    assert list(vars(rcdb.Constants.of(5, 2, 45)).values()) == pytest.approx([0.25, 0.0176627, 0.37389], rel=1e-5)


@pytest.fixture
def history():
    draw = np.random.default_rng(0)
    z = draw.normal(size=(500, 4))
    return z, 1.0 * (draw.random(500) < expit(z @ [2, -1, 0, 1]))


def test_the_reward_is_scikit_learns_and_the_steps_between_solutions_stay_near_it(history):
    learner = taught(*history)
    peer = LogisticRegression(C=1, fit_intercept=False, tol=1e-12).fit(*history, rcdb.weights_of(history[0], CONSTANTS))
    assert learner.theta == pytest.approx(peer.coef_[0], abs=0.01)
    learner.settle()
    assert learner.theta == pytest.approx(peer.coef_[0], abs=1e-6)


def test_swapping_the_sides_changes_nothing_and_nor_does_one_item_twice(history):
    z, outcomes = history
    one = taught(z, outcomes, local_slopes=True)
    other = taught(np.vstack([np.zeros(4), -z]), np.r_[1, 1 - outcomes], local_slopes=True)
    assert other.theta == pytest.approx(one.theta) and other.local.inverse == pytest.approx(one.local.inverse)


def test_the_suggested_pairs_are_all_different_and_of_two_items():
    pairs = rcdb.next_pairs(np.eye(4), np.array([3.0, 0, 2, -1]), np.eye(4) / 100, 2, 10)
    assert pairs[0] == (0, 2) and sorted(pairs) == [(a, b) for a in range(4) for b in range(a + 1, 4)]


def test_under_targeted_flips_the_weights_save_most_of_the_regret():
    def regret(corruptions):
        problems = (Problem.draw(Simulator(), 2, 45, 0, number) for number in range(3))
        constants = rcdb.Constants.of(5, 2, corruptions)
        return sum(each.play(rcdb.Learner(5, 2000, constants, 2, local_slopes=True), 2000)[-1] for each in problems)

    assert regret(45) < regret(0) / 4


@pytest.mark.parametrize("attack", ["targeted", "early", "random"])
def test_the_adversary_flips_as_many_answers_as_it_may(attack):
    class Listener(list):
        def choose(self, features):
            return 0, 1

        def learn(self, z, outcome):
            self.append(outcome)

    honest, attacked = Listener(), Listener()
    for flips, listener in ((0, honest), (7, attacked)):
        Problem.draw(Simulator(attack=attack, offered=4), 2, flips, 0).play(listener, 100)
    assert np.sum(np.array(honest) != attacked) == 7
