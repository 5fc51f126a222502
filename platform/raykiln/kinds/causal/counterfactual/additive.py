"""The baseline: each column is a function of the earlier ones, plus a normal noise of one size."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from raykiln import sdk
from raykiln.kinds.causal.counterfactual.columns import Cases
from raykiln.kinds.causal.learners import Learned, learn

_LEARNERS = ("linear", "splines", "lasso", "boosting")


@dataclass(frozen=True)
class AdditiveNoise:
    mean: np.ndarray
    scale: np.ndarray
    functions: list[Learned]

    @classmethod
    def fit(cls, cases: Cases) -> Self:
        """Each column takes the learner with the least error on the validation rows."""
        values = cases.variables.arrays(cases.train)[0]
        unfitted = cls(values.mean(0), values.std(0), [])
        train, val = (cases.variables.arrays(each) for each in (cases.train, cases.val))
        functions = sdk.map(functools.partial(unfitted._best_function, train, val), range(values.shape[1]))
        return cls(unfitted.mean, unfitted.scale, functions)

    def _best_function(self, train: tuple[np.ndarray, ...], val: tuple[np.ndarray, ...], column: int) -> Learned:
        x, x_val = self._causes(column, *train), self._causes(column, *val)
        fits = (learn(name, x, train[0][:, column], np.arange(len(x))) for name in _LEARNERS)
        return min(fits, key=lambda each: np.mean((each(x_val) - val[0][:, column]) ** 2))

    def _causes(self, column: int, values: np.ndarray, context: np.ndarray) -> np.ndarray:
        return np.hstack([np.zeros((len(values), 1)), context, ((values - self.mean) / self.scale)[:, :column]])

    def _expected(self, column: int, values: np.ndarray, context: np.ndarray) -> np.ndarray:
        return self.functions[column](self._causes(column, values, context))

    def noise(self, values: np.ndarray, context: np.ndarray) -> np.ndarray:
        return values - np.column_stack([self._expected(each, values, context) for each in range(len(self.functions))])

    def log_likelihood(self, values: np.ndarray, context: np.ndarray) -> float:
        """Of a row. Each noise gets the size that suits these very rows best."""
        variances = np.maximum(np.mean(self.noise(values, context) ** 2, axis=0), 1e-8 * self.scale**2)
        return float(-np.sum(np.log(2 * np.pi * variances) + 1) / 2)

    def counterfactual(self, values: np.ndarray, context: np.ndarray, do: Mapping[int, np.ndarray]) -> np.ndarray:
        noise, found = self.noise(values, context), values.copy()
        for column in range(min(do), len(self.functions)):
            found[:, column] = do[column] if column in do else self._expected(column, found, context) + noise[:, column]
        return found
