"""Means and spreads of columns, merged in float64."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    """Each is [groups, columns]. NaN values are left out."""

    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    """Sums of squared deviations from `means`."""

    @classmethod
    def of(cls, column_blocks: list[np.ndarray]) -> "Moments":
        """One group, from blocks of [rows, columns] that lie side by side."""
        found = []
        for column in (column for block in column_blocks for column in block.T):
            values = column[~np.isnan(column)].astype(np.float64)
            # Measured from the first value, a constant column has exactly no spread.
            mean = values[0] + (values - values[0]).mean() if len(values) else 0.0
            found.append((len(values), mean, np.square(values - mean).sum()))
        return cls(*np.array(found, np.float64).reshape(-1, 3).T[:, None])

    def mean_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Over all groups."""
        total = np.maximum(1, self.counts.sum(axis=0))
        mean = self.means[0] + (self.counts * (self.means - self.means[0])).sum(axis=0) / total
        squares = (self.squares + self.counts * np.square(self.means - mean)).sum(axis=0)
        return mean, np.sqrt(squares / total)
