"""Which parts of a document are read: ParallelComp's chunks, and what the baselines take in their place."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_K1, _B = 1.2, 0.75
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
"""Thai, Japanese and Chinese have no spaces, so each of their characters counts as a word."""


class Span(NamedTuple):
    """A document's tokens from `start`, up to but without `stop`."""

    start: int
    stop: int


def cut(length: int, most: int, overlap: int) -> list[Span]:
    """The fewest chunks of at most `most` tokens. Their lengths differ by one at most."""
    own = length - overlap
    if (count := math.ceil(own / (most - overlap))) <= 1:
        return [Span(0, length)]
    return [Span(index * own // count, (index + 1) * own // count + overlap) for index in range(count)]


def lowest(scores: Sequence[float], keep: int) -> list[int]:
    """The indices of the `keep` lowest scores, in the document's order. A tie goes to the earlier one."""
    return sorted(sorted(range(len(scores)), key=scores.__getitem__)[:keep])


def both_ends(length: int, room: int) -> list[Span]:
    """Truncation that drops the middle, since documents tend to state their subject first and their findings last."""
    return [Span(0, room // 2), Span(length - (room - room // 2), length)]


def merged(spans: Sequence[Span]) -> list[Span]:
    """The same tokens, each once and in order."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].stop:
            joined[-1] = Span(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return joined


class Bm25:
    """Okapi BM25 over one document's passages, with Lucene's inverse document frequency."""

    def __init__(self, passages: Sequence[str]) -> None:
        self._counts = [Counter(_words(each)) for each in passages]
        lengths = [each.total() for each in self._counts]
        usual = max(sum(lengths), 1) / len(lengths)
        self._saturations = [_K1 * (1 - _B + _B * length / usual) for length in lengths]

    def scores(self, question: str) -> list[float]:
        """Higher is better."""
        scores = [0.0] * len(self._counts)
        for word in _words(question):
            found = {index: counts[word] for index, counts in enumerate(self._counts) if word in counts}
            rarity = math.log(1 + (len(scores) - len(found) + 0.5) / (len(found) + 0.5))
            for index, count in found.items():
                scores[index] += rarity * count * (_K1 + 1) / (count + self._saturations[index])
        return scores


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
