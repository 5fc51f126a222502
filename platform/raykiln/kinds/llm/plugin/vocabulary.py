"""Tokenised rows, and the few of the base's tokens that the small models tell apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    ids: np.ndarray
    places: np.ndarray
    """Of the tokens that are scored. None is 0, as nothing predicts a row's first token."""

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray, scored: Sequence[bool] | np.ndarray) -> "Row":
        return cls(np.asarray(ids, np.int64), np.flatnonzero(scored))

    @property
    def targets(self) -> np.ndarray:
        return self.ids[self.places]

    @property
    def answer_start(self) -> int:
        """Of its last answer, as a conversation may have several."""
        return int(self.places[np.diff(self.places, prepend=-1) > 1][-1])


def padded(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """The rows side by side, padded on the right, and the flat place of each token that a scored one follows."""
    ids = np.zeros((len(rows), max(len(row.ids) for row in rows)), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)] = row.ids
    return ids, np.concatenate([index * ids.shape[1] + row.places - 1 for index, row in enumerate(rows)])


@dataclass(frozen=True)
class Vocabulary:
    """Each array holds the base's ids. A token's class is its place there, and all others share one further class."""

    read: np.ndarray
    """The tokens that have an embedding."""
    steered: np.ndarray
    """The tokens that have a logit."""

    @classmethod
    def of(cls, rows: Sequence[Row], most_read: int, most_steered: int) -> "Vocabulary":
        """Tokens that occur once are read as others, which trains the embedding that new tokens will get."""
        read, steered = np.concatenate([row.ids for row in rows]), np.concatenate([row.targets for row in rows])
        return cls(_most_frequent(read, most_read, least=2), _most_frequent(steered, most_steered, least=1))


def _most_frequent(ids: np.ndarray, most: int, least: int) -> np.ndarray:
    counts = np.bincount(ids)
    order = np.argsort(-counts, kind="stable")[:most]
    return np.sort(order[counts[order] >= least])


def class_table(tokens: np.ndarray, size: int) -> np.ndarray:
    """The class of each of `size` ids."""
    table = np.full(size, len(tokens))
    table[tokens] = np.arange(len(tokens))
    return table


def unigram(rows: Sequence[Row], size: int) -> np.ndarray:
    """The log-frequency of each id among the scored tokens, with Witten-Bell smoothing."""
    counts = np.bincount(np.concatenate([row.targets for row in rows]), minlength=size)
    smoothed = counts + np.count_nonzero(counts) / size
    return np.log(smoothed / smoothed.sum()).astype(np.float32)
