"""Which tokens a step sees. It depends on the seed and the sample's global number, never on the worker."""

import numpy as np

from raykiln.engines.gradient.order import shuffled_indices


class Windows:
    """The corpus as windows of context + 1 tokens. Each epoch shows every window once, in a new order."""

    def __init__(self, tokens: np.ndarray, context: int, seed: int) -> None:
        self._tokens, self._context, self._seed = tokens, context, seed
        self.count = (len(tokens) - 1) // context

    def take(self, first: int, count: int) -> np.ndarray:
        """Samples `first` to `first + count` of the run, as int64 [count, context + 1]."""
        starts = shuffled_indices(range(first, first + count), self.count, self._seed) * self._context
        return np.asarray(self._tokens[starts[:, None] + np.arange(self._context + 1)], dtype=np.int64)


def spread_windows(tokens: int, context: int, most_tokens: int) -> list[int]:
    """The starts of windows that score every token but the first, or of an even choice among them."""
    count = -(-(tokens - 1) // context)
    chosen = min(count, -(-most_tokens // context))
    return [index * count // chosen * context for index in range(chosen)]
