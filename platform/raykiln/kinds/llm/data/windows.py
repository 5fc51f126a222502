"""Which tokens a step sees. It depends on the seed and the sample's global number, never on the worker."""

from collections.abc import Sequence

import numpy as np

from raykiln.engines.gradient.order import shuffled_indices

_MIX_PERIOD = 10_000


class Windows:
    """The corpus as windows of context + 1 tokens. Each epoch shows every window once, in a new order."""

    def __init__(self, tokens: np.ndarray, context: int, seed: int) -> None:
        self._tokens, self._context, self._seed = tokens, context, seed
        self.count = (len(tokens) - 1) // context

    def take(self, first: int, count: int) -> np.ndarray:
        """Samples `first` to `first + count` of the run, as int64 [count, context + 1]."""
        starts = shuffled_indices(range(first, first + count), self.count, self._seed) * self._context
        return np.asarray(self._tokens[starts[:, None] + np.arange(self._context + 1)], dtype=np.int64)


class Mixture:
    """Several sources' windows, taken in turns by weight. Each source goes through its own epochs."""

    def __init__(self, sources: Sequence[Windows], weights: Sequence[float]) -> None:
        self._sources = sources
        self._counts = [max(1, round(_MIX_PERIOD * weight / sum(weights))) for weight in weights]
        # Each source's turns are spread evenly over one period, so every batch has about the right shares.
        turns = sorted(
            ((turn + 0.5) / count, source, turn) for source, count in enumerate(self._counts) for turn in range(count)
        )
        self._turns = [(source, turn) for _, source, turn in turns]

    def take(self, first: int, count: int) -> np.ndarray:
        if len(self._sources) == 1:
            return self._sources[0].take(first, count)
        rows = []
        for sample in range(first, first + count):
            period, place = divmod(sample, len(self._turns))
            source, turn = self._turns[place]
            rows.append(self._sources[source].take(period * self._counts[source] + turn, 1))
        return np.concatenate(rows)


def spread_windows(tokens: int, context: int, most_tokens: int) -> list[int]:
    """The starts of windows that score every token but the first, or of an even choice among them."""
    count = -(-(tokens - 1) // context)
    chosen = min(count, -(-most_tokens // context))
    return [index * count // chosen * context for index in range(chosen)]
