"""What a model reads and writes, and the scale of each column. It is saved beside the weights."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Schema:
    location: Literal["point", "cell"]
    dimensions: int
    """2 if every training point has the same z."""
    inputs: dict[str, int]
    """Name to components, as are `targets` and `conditions`."""
    targets: dict[str, int]
    conditions: dict[str, int]
    mean: list[float]
    """Over the training set, of x, y, z, the inputs, the targets and the conditions."""
    spread: list[float]

    @property
    def features(self) -> int:
        return self.dimensions + sum(self.inputs.values())

    @property
    def target_columns(self) -> slice:
        start = 3 + sum(self.inputs.values())
        return slice(start, start + sum(self.targets.values()))

    def target_slices(self) -> dict[str, slice]:
        """Each target's columns among the model's outputs."""
        ends = itertools.accumulate(self.targets.values())
        return {name: slice(end - size, end) for (name, size), end in zip(self.targets.items(), ends, strict=True)}

    def _standardise(self, values: np.ndarray, columns: slice) -> np.ndarray:
        # A column that was constant in training becomes zero. The model has learned nothing about it.
        spread = np.array(self.spread[columns])
        scaled: np.ndarray = (values - self.mean[columns]) / np.where(spread > 0, spread, np.inf)
        return scaled.astype(np.float32)

    def standard_features(self, rows: np.ndarray) -> np.ndarray:
        """From rows that start with x, y, z and the inputs."""
        columns = slice(0, self.target_columns.start)
        return np.delete(self._standardise(rows[:, columns], columns), slice(self.dimensions, 3), axis=1)

    def standard_targets(self, rows: np.ndarray) -> np.ndarray:
        return self._standardise(rows[:, self.target_columns], self.target_columns)

    def standard_conditions(self, values: np.ndarray) -> np.ndarray:
        return self._standardise(values, slice(self.target_columns.stop, None))

    def physical(self, outputs: np.ndarray) -> np.ndarray:
        """The model's outputs in the targets' own units, in float64."""
        columns = self.target_columns
        values: np.ndarray = outputs.astype(np.float64) * self.spread[columns] + self.mean[columns]
        return values
