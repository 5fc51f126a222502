"""Play RCDB against a hidden reward, while an adversary flips answers."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit

from raykiln import sdk
from raykiln.kinds.preferences.ranking import Fit, conclude
from raykiln.kinds.preferences.rcdb import Learner
from raykiln.kinds.preferences.reading import History, Items
from raykiln.kinds.preferences.settings import PreferencesJob, Simulator

_BETAS = (1.0, 2.0, 3.0, 4.0, 6.0, 9.0)
_POINTS = 50


@dataclass(frozen=True)
class Problem:
    settings: Simulator
    features: np.ndarray
    rewards: np.ndarray
    flips: int
    seed: tuple[int, ...]

    @classmethod
    def draw(cls, settings: Simulator, length: float, corruptions: int, *seed: int) -> Self:
        draw, dimensions = sdk.random_stream(*seed, 0), settings.dimensions
        corners: dict[tuple[int, ...], None] = {}
        while len(corners) < settings.count:
            corners[tuple(draw.choice([-1, 1], dimensions))] = None
        features, theta = np.array(list(corners)) / dimensions**0.5, draw.normal(size=dimensions)
        flips = corruptions if settings.flips == "auto" else settings.flips
        return cls(settings, features, features @ theta * length / np.linalg.norm(theta), flips, seed)

    @property
    def names(self) -> list[str]:
        return ["".join("H" if each > 0 else "L" for each in row) for row in self.features]

    def play(self, learner: Learner, rounds: int) -> np.ndarray:
        """The regret after each round: twice the best offered reward, less the two that were chosen, summed.

        Every learner meets the same random numbers.
        """
        settings, draw, left_to_flip = self.settings, sdk.random_stream(*self.seed, 1), self.flips
        chances, unlucky = draw.random(rounds), draw.permutation(rounds) < self.flips
        regrets, features, rewards = np.zeros(rounds), self.features, self.rewards
        for number in range(rounds):
            if settings.offered != "all":
                offered = draw.choice(settings.count, settings.offered, replace=False)
                features, rewards = self.features[offered], self.rewards[offered]
            left, right = learner.choose(features)
            lead = rewards[left] - rewards[right]
            won = bool(chances[number] < expit(lead))
            wanted = {"early": True, "random": unlucky[number], "targeted": lead != 0 and won == (lead > 0)}
            if left_to_flip and wanted[settings.attack]:
                won, left_to_flip = not won, left_to_flip - 1
            learner.learn(features[left] - features[right], won)
            regrets[number] = 2 * rewards.max() - rewards[left] - rewards[right]
        return regrets.cumsum()


@sdk.on_workers
def run(attempt: sdk.Attempt[PreferencesJob], journal: sdk.Journal) -> dict[str, Any]:
    job, settings = attempt.job, attempt.job.simulator or Simulator()
    shown = np.unique(np.linspace(1, job.round_count, _POINTS).astype(int))

    def problem(number: int) -> Problem:
        return Problem.draw(settings, job.length, job.corruptions, job.seed, number)

    def play(item: tuple[bool, float, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        weighted, beta, number = item
        learner = Learner.of_job(job.model_copy(update={"beta": beta}), settings.dimensions, weighted=weighted)
        regrets, covariance = problem(number).play(learner, job.round_count), learner.settle()
        return regrets[shown - 1], learner.theta, covariance

    # The baseline's beta is tuned on other problems than those that are scored.
    others = range(settings.problems, settings.problems + math.ceil(settings.problems / 2))
    tuning = sdk.map(play, [(False, beta, number) for beta in _BETAS for number in others], name="tuning")
    tuned = _BETAS[np.reshape([each[0][-1] for each in tuning], (len(_BETAS), -1)).mean(1).argmin()]
    arms = {"rcdb": (True, job.beta), "unweighted": (False, job.beta), "unweighted_tuned": (False, tuned)}
    played = sdk.map(play, [(*arm, number) for arm in arms.values() for number in range(settings.problems)])
    curves = np.reshape([each[0] for each in played], (len(arms), settings.problems, -1))
    for step, means in zip(shown, curves.mean(1).T, strict=True):
        journal.log(int(step), {f"regret/{name}": mean for name, mean in zip(arms, means, strict=True)})
    regrets = {
        name: {"regret": each.mean(), "regret_standard_error": each.std() / max(len(each) - 1, 1) ** 0.5}
        for name, each in zip(arms, curves[..., -1], strict=True)
    }
    first = problem(0)
    model, facts = conclude(attempt, History(Items(first.names)), Fit(first.features, *played[0][1:]), first.rewards)
    return regrets.pop("rcdb") | model.evaluate() | facts | {"tuned_beta": tuned, "baselines": regrets}
