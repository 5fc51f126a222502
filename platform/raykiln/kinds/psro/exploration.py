"""Ex²PSRO's buffer: the best of the episodes that were played anyway, to train responses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from raykiln.kinds.psro.games.interface import Game
from raykiln.kinds.psro.play import Steps
from raykiln.kinds.psro.settings import Criterion


def score(returns: np.ndarray, criterion: Criterion, game: Game) -> np.ndarray:
    if criterion == "max-min":
        least, most = game.return_ranges.T
        return ((returns - least) / np.where(most > least, most - least, 1)).min(axis=1)
    return returns.sum(axis=1) * (1 if criterion == "max-welfare" else -1)


@dataclass(frozen=True)
class Buffer:
    scores: np.ndarray
    steps: Steps
    """Both seats' decisions. Their episode numbers are places in `scores`."""

    def best(self, count: int) -> "Buffer":
        """Of episodes that score the same, the newer stay."""
        kept = np.sort(np.argsort(self.scores, kind="stable")[-count:])
        steps = self.steps.take(np.isin(self.steps.episodes, kept))
        episodes = np.searchsorted(kept, steps.episodes)
        return Buffer(self.scores[kept], replace(steps, episodes=episodes, hints=steps.hints[:, :0]))


def best_of(buffers: Sequence[Buffer | None], count: int) -> Buffer | None:
    """`buffers` go from old to new."""
    if not (parts := [each for each in buffers if each]):
        return None
    firsts = np.cumsum([0, *(len(part.scores) for part in parts[:-1])])
    steps = [
        replace(part.steps, episodes=part.steps.episodes + first) for part, first in zip(parts, firsts, strict=True)
    ]
    return Buffer(np.concatenate([part.scores for part in parts]), Steps.join(steps)).best(count)
