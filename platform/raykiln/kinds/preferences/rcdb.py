"""RCDB's mathematics. `z` is the left item's features less the right one's, and an outcome is the left one's share."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit

from raykiln.kinds.preferences.settings import PreferencesJob

_SOLVE_AFTER = 1.03
"""The history's growth between full solutions. One Newton step serves between them, which keeps the time linear."""


def slope(x: Any) -> Any:
    return expit(x) * expit(-x)


def log_losses(logits: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits) - outcomes * logits


@dataclass(frozen=True)
class Constants:
    penalty: float
    kappa: float
    """The least slope that the logistic function has on any comparison."""
    alpha: float
    """Infinite for unit weights."""

    @classmethod
    def of(cls, dimensions: int, bound: float, corruptions: int, kappa: float | None = None) -> Self:
        kappa = kappa or float(slope(2 * bound))
        return cls(bound**-2, kappa, math.sqrt(dimensions / kappa) / corruptions if corruptions else math.inf)

    @classmethod
    def of_job(cls, job: PreferencesJob, dimensions: int, *, weighted: bool) -> Self:
        """A file has no bound on its rewards, so it takes the slope of a close contest."""
        found = cls.of(dimensions, job.length, job.corruptions * weighted, None if job.is_online else 0.25)
        return replace(found, alpha=job.alpha) if weighted and job.alpha != "auto" else found


def difference(features: Any, left: int, right: int) -> np.ndarray:
    """`features` may be sparse."""
    sides = np.zeros(features.shape[0])
    np.add.at(sides, [left, right], [1, -1])
    return sides @ features


def hessian(z: Any, weights: np.ndarray, theta: np.ndarray, penalty: float) -> np.ndarray:
    """`z` may be sparse."""
    product = z.T @ (z * (weights * slope(z @ theta))[:, None])
    return (product.toarray() if sparse.issparse(product) else product) + penalty * np.eye(len(theta))


def solve(
    z: Any, outcomes: np.ndarray, weights: np.ndarray, penalty: float, theta: np.ndarray | None = None
) -> np.ndarray:
    """Weighted logistic regression without an intercept, by Newton's method."""

    def loss(theta: np.ndarray) -> float:
        return weights @ log_losses(z @ theta, outcomes) + penalty * theta @ theta / 2

    theta = np.zeros(z.shape[1]) if theta is None else theta
    for _ in range(100):
        gradient = penalty * theta + z.T @ (weights * (expit(z @ theta) - outcomes))
        step = np.linalg.solve(hessian(z, weights, theta, penalty), gradient)
        if (decrease := gradient @ step) > 0.1:  # Far from the optimum, a whole step can overshoot.
            before = loss(theta)
            while loss(theta - step) > before:
                step = step / 2
        theta = theta - step
        if decrease < 1e-12:
            break
    return theta


class Uncertainty:
    """The inverse of penalty * I plus a weighted sum of z zᵀ."""

    def __init__(self, inverse: np.ndarray) -> None:
        self.inverse = np.array(inverse, order="F")

    def of(self, z: np.ndarray) -> float:
        return math.sqrt(max(z @ self.inverse @ z, 0))

    def add(self, z: np.ndarray, weight: float) -> None:
        moved = self.inverse @ z
        linalg.blas.dger(-weight / (1 + weight * z @ moved), moved, moved, a=self.inverse, overwrite_a=True)


class Weigher:
    """A comparison that is unlike those before it weighs less, as one false answer there would do most harm."""

    def __init__(self, dimensions: int, constants: Constants) -> None:
        self.constants, self.sigma = constants, Uncertainty(np.eye(dimensions) / constants.penalty)

    def weigh(self, z: np.ndarray) -> tuple[float, float]:
        """The next comparison's weight, and its uncertainty."""
        uncertainty = self.sigma.of(z)
        weight = min(1, self.constants.alpha / uncertainty) if uncertainty else 1.0
        self.sigma.add(z, weight * self.constants.kappa)
        return weight, uncertainty


def weights_of(z: Any, constants: Constants) -> np.ndarray:
    """Of a history, in its order."""
    if constants.alpha**2 * constants.penalty >= (z * z).sum(1).max():  # No uncertainty can reach it.
        return np.ones(z.shape[0])
    weigher, parts = Weigher(z.shape[1], constants), (z[start : start + 1024] for start in range(0, z.shape[0], 1024))
    return np.array(
        [weigher.weigh(row)[0] for part in parts for row in (part.toarray() if sparse.issparse(part) else part)]
    )


def best_pair(
    features: Any, theta: np.ndarray, inverse: np.ndarray, beta: float, barred: np.ndarray | None = None
) -> tuple[int, int]:
    """The one with the most reward plus `beta` times its uncertainty. It may be one item twice, unless `barred`."""
    rewards, products = features @ theta, features @ (features @ inverse).T
    own = products.diagonal()
    values = rewards[:, None] + rewards + beta * np.sqrt(np.maximum(own[:, None] + own - 2 * products, 0))
    values = values if barred is None else np.where(barred, -np.inf, values)
    # Many pairs are equally good, and rounding would choose among them differently on another machine.
    first, second = divmod(int((values >= values.max() - 1e-9).argmax()), len(values))
    return first, second


def next_pairs(
    features: Any, theta: np.ndarray, covariance: np.ndarray, beta: float, count: int
) -> list[tuple[int, int]]:
    """Different pairs of different items. Each counts as asked when the next is chosen."""
    uncertainty, barred, pairs = Uncertainty(covariance), np.tri(features.shape[0], dtype=bool), list[tuple[int, int]]()
    while len(pairs) < count and not barred.all():
        pairs.append(pair := best_pair(features, theta, uncertainty.inverse, beta, barred))
        barred[pair], z = True, difference(features, *pair)
        uncertainty.add(z, slope(theta @ z))
    return pairs


class Learner:
    """RCDB, one round after another."""

    def __init__(self, dimensions: int, rounds: int, constants: Constants, beta: float, *, local_slopes: bool) -> None:
        self.constants, self.beta, self.weigher = constants, beta, Weigher(dimensions, constants)
        self.local = Uncertainty(self.weigher.sigma.inverse) if local_slopes else None
        self.theta, self._curvature = np.zeros(dimensions), Uncertainty(self.weigher.sigma.inverse)
        self._z, self._outcomes, self._weights = np.zeros((rounds, dimensions)), np.zeros(rounds), np.zeros(rounds)
        self.count = self._solved_at = 0

    @classmethod
    def of_job(cls, job: PreferencesJob, dimensions: int, earlier: int = 0, *, weighted: bool) -> Self:
        """With room for so many `earlier` comparisons, besides the job's rounds."""
        constants = Constants.of_job(job, dimensions, weighted=weighted)
        return cls(dimensions, earlier + job.round_count, constants, job.beta, local_slopes=job.slopes == "local")

    def choose(self, features: Any, barred: np.ndarray | None = None) -> tuple[int, int]:
        return best_pair(features, self.theta, (self.local or self.weigher.sigma).inverse, self.beta, barred)

    def learn(self, z: np.ndarray, outcome: float) -> None:
        if not z.any():
            return
        (weight, uncertainty), logit = self.weigher.weigh(z), float(self.theta @ z)
        if self.local:
            self.local.add(z, weight * max(self.constants.kappa, slope(abs(logit) + uncertainty)))
        self._z[self.count], self._outcomes[self.count], self._weights[self.count] = z, outcome, weight
        self.count += 1
        if self.count >= _SOLVE_AFTER * self._solved_at:
            self.settle()
        else:
            self._curvature.add(z, weight * slope(logit))
            self.theta = self.theta - self._curvature.inverse @ z * (weight * (expit(logit) - outcome))

    def settle(self) -> np.ndarray:
        """Solve for the reward exactly, and give its covariance."""
        z, outcomes, weights = self._z[: self.count], self._outcomes[: self.count], self._weights[: self.count]
        self.theta, self._solved_at = solve(z, outcomes, weights, self.constants.penalty, self.theta), self.count
        self._curvature = Uncertainty(np.linalg.inv(hessian(z, weights, self.theta, self.constants.penalty)))
        return self._curvature.inverse
