"""A finite model. Dense or sparse, only its non-zero transitions are kept."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

LARGEST_REWARD = 1e100
"""In size. The support functions square the values."""
_BLOCK_ENTRIES = 1 << 15
"""Few enough that a block's temporary arrays stay in the cache."""


@dataclass(frozen=True)
class Block:
    """Rows of about one length, padded with copies of their last successor at probability 0."""

    rows: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True)
class Mdp:
    """Row `state * actions + action` has the entries from `starts[row]` to `starts[row + 1]`."""

    rewards: np.ndarray
    """[state, action]. Minus infinity forbids the action."""
    starts: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_entries(cls, rewards: np.ndarray, rows: np.ndarray, successors: np.ndarray, weights: np.ndarray) -> "Mdp":
        """Each row's weights are scaled to sum to 1."""
        kept = np.flatnonzero(weights)
        kept = kept[np.argsort(rows[kept], kind="stable")]
        rows, weights = rows[kept], weights[kept]
        starts = np.searchsorted(rows, np.arange(rewards.size + 1))
        probabilities = weights / np.bincount(rows, weights)[rows]
        return cls(np.asarray(rewards, dtype=np.float64), starts, successors[kept].astype(np.int32), probabilities)

    @classmethod
    def from_dense(cls, transitions: np.ndarray, rewards: np.ndarray) -> "Mdp":
        """`transitions` is [state, action, next state]."""
        table = np.reshape(transitions, (np.size(rewards), -1))
        rows, successors = table.nonzero()
        return cls.from_entries(np.asarray(rewards), rows, successors, table[rows, successors])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Mdp":
        return cls(*(arrays[f"mdp.{field.name}"] for field in fields(cls)))

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"mdp.{field.name}": getattr(self, field.name) for field in fields(self)}

    def __reduce__(self) -> tuple[type["Mdp"], tuple[np.ndarray, ...]]:
        return Mdp, tuple(self.arrays().values())  # Without the blocks, which are quicker to make than to send.

    @property
    def states(self) -> int:
        return len(self.rewards)

    @property
    def actions(self) -> int:
        return int(self.rewards.shape[1])

    @property
    def allowed(self) -> np.ndarray:
        """[state, action]"""
        return self.rewards > -np.inf

    @property
    def reward_range(self) -> float:
        return float(np.ptp(self.rewards[self.allowed]))

    @functools.cached_property
    def blocks(self) -> list[Block]:
        lengths, blocks = np.diff(self.starts), []
        classes = np.ceil(np.log2(lengths))  # So padding never doubles the work, however uneven the rows.
        for size in np.unique(classes):
            members = np.flatnonzero(classes == size)
            columns = np.arange(lengths[members].max())
            for rows in np.array_split(members, min(len(members), 1 + len(members) * len(columns) // _BLOCK_ENTRIES)):
                last = lengths[rows, None] - 1
                entries = self.starts[rows, None] + np.minimum(columns, last)
                blocks.append(Block(rows, self.successors[entries], self.probabilities[entries] * (columns <= last)))
        return blocks

    def under(self, policy: np.ndarray) -> "Mdp":
        """The model with one action in each state, the policy's."""
        rows = np.arange(self.states) * self.actions + policy
        lengths = np.diff(self.starts)[rows]
        starts = np.concatenate([[0], lengths.cumsum()])
        entries = np.repeat(self.starts[rows] - starts[:-1], lengths) + np.arange(starts[-1])
        return Mdp(self.rewards.ravel()[rows, None], starts, self.successors[entries], self.probabilities[entries])
