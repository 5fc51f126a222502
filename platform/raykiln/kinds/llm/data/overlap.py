"""Find the validation data in the training data, in a few passes and in bounded memory.

Both are streams of symbols: token ids, or a text's characters without its white space, so that other line breaks
hide nothing. Stretches are compared by a rolling hash (Karp and Rabin, 1987).
"""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raykiln.kinds.llm.data.corpus import in_batches

PASSAGE_CHARACTERS = 200
PASSAGE_TOKENS = 64
"""Shorter stretches recur in any text."""
_SHORTEST_LINE = 24
_SHARE_OF_CUT_LINES = 1 / 3
_TEMPLATE_REPEATS = 3
_OWN_SHARE = 1 / 4
"""Rows also agree by chance in the few words beside their template."""
_THROUGHOUT = 0.99
"""Data with this share of repeats has no rows that a template could frame."""
_MOST_HASHES = 1 << 22
_BLOCK = 1 << 16
_BASE = 0x9E3779B97F4A7C15
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])

Spans = np.ndarray
"""[count, 2]: each one's first place, and the place after its last."""


@dataclass(frozen=True)
class Block:
    symbols: np.ndarray
    places: np.ndarray
    """Where each symbol is in its source."""


Streams = Callable[[], Iterable[Iterable[Block]]]
"""Reads each source's blocks anew."""


def text_blocks(pieces: Iterable[tuple[int, str]]) -> Iterator[Block]:
    """From texts, each after the place of its first character."""
    for batch in in_batches(pieces, lambda piece: len(piece[1]), _BLOCK):
        starts, texts = zip(*batch, strict=True)
        codes, sizes = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4"), np.array([*map(len, texts)])
        kept = np.flatnonzero(~_IS_SPACE.take(codes, mode="clip"))
        yield Block(codes[kept], kept + np.repeat(starts - (sizes.cumsum() - sizes), sizes)[kept])


def id_blocks(chunks: Iterable[np.ndarray]) -> Iterator[Block]:
    start = 0
    for chunk in chunks:
        for first in range(0, len(chunk), _BLOCK):
            ids = chunk[first : first + _BLOCK]
            yield Block(ids.astype(np.uint32), start + np.arange(len(ids)))
            start += len(ids)


@functools.cache
def _powers(base: int, count: int) -> np.ndarray:
    return np.full(count, base, np.uint64).cumprod()


class _Hashes:
    """The hash of any stretch of some symbols, modulo 2^64."""

    def __init__(self, symbols: np.ndarray) -> None:
        self.size, room = len(symbols), 1 << len(symbols).bit_length()
        self._sums = np.zeros(self.size + 1, np.uint64)
        np.cumsum((symbols + np.uint64(1)) * _powers(_BASE, room)[: self.size], out=self._sums[1:])
        self._inverses = _powers(pow(_BASE, -1, 1 << 64), room) * np.uint64(_BASE)

    def at(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        hashes: np.ndarray = (self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts]
        return hashes

    def windows(self, length: int) -> np.ndarray:
        count = max(0, self.size - length + 1)
        hashes: np.ndarray = (self._sums[length : length + count] - self._sums[:count]) * self._inverses[:count]
        return hashes


class _HashSet:
    def __init__(self, parts: list[np.ndarray]) -> None:
        hashes = np.concatenate([np.zeros(0, np.uint64), *parts])
        hashes.sort()
        self.sorted = hashes
        # Nearly every query misses, and one look at this table is much quicker than a search.
        bits = len(hashes).bit_length() + 4
        self._shift, self._table = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._table[hashes >> self._shift] = True

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The indices of those that are in the set."""
        likely = np.flatnonzero(self._table.take((hashes >> self._shift).view(np.int64)))
        likely = likely[hashes[likely].argsort()]  # Searches in order stay in the CPU's cache.
        return np.sort(
            likely[self.sorted.take(self.sorted.searchsorted(hashes[likely]), mode="clip") == hashes[likely]]
        )


def _overlapping(blocks: Iterable[Block], length: int) -> Iterator[tuple[_Hashes, np.ndarray]]:
    """Each block after the last `length` symbols before it, and their places with the one that follows."""
    symbols, places = np.zeros(0, np.uint32), np.zeros(0, np.int64)
    for block in blocks:
        if len(block.symbols):
            symbols = np.concatenate([symbols[-length:], block.symbols])
            places = np.concatenate([places[-length:], block.places])
            yield _Hashes(symbols), np.append(places, places[-1] + 1)


def merged(parts: Iterable[Spans]) -> Spans:
    """In order, with those that touch joined."""
    spans = np.concatenate([np.zeros((0, 2), np.int64), *parts])
    if not len(spans):
        return spans
    starts, ends = spans[spans[:, 0].argsort(kind="stable")].T
    ends = np.maximum.accumulate(ends)
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.stack([starts[np.append(0, gaps + 1)], ends[np.append(gaps, -1)]], axis=1)


def shared_passages(validation: Streams, training: Streams, length: int, *, whole_if_short: bool) -> list[Spans]:
    """For each training stream, where `length` symbols in a row are also in the validation data.

    A template, such as the system prompt of every chat, is no leak, and the rows would be ruined without it.
    """
    size = sum(len(block.symbols) for blocks in validation() for block in blocks)
    length = min(length, max(size, _SHORTEST_LINE)) if whole_if_short else length
    passages = _Passages.of(validation(), length, stride=1 + size // _MOST_HASHES)
    hashes, in_validation = np.unique(passages.hashes.sorted, return_counts=True)
    repeated = in_validation >= _TEMPLATE_REPEATS
    if not repeated.any() or in_validation[repeated].sum() > _THROUGHOUT * in_validation.sum():
        return [passages.spans_in(blocks) for blocks in training()]

    in_training, shares = np.zeros(len(hashes), np.int64), []
    for blocks in training():
        shared = total = 0
        for block, _ in _overlapping(blocks, length):
            found = (windows := block.windows(length))[passages.hashes.find(windows)]
            np.add.at(in_training, hashes.searchsorted(found), 1)
            shared, total = shared + len(found), total + len(windows)
        shares.append(shared / max(1, total))
    # What was cut from the training data with all its repeats is there no more often.
    templates = replace(passages, hashes=_HashSet([hashes[repeated & (in_training > in_validation)]]))
    others = _Passages.of(validation(), length, passages.stride, [templates.spans_in(each) for each in validation()])
    return [
        (passages if share > _THROUGHOUT else others).spans_in(blocks)
        for blocks, share in zip(training(), shares, strict=True)
    ]


@dataclass(frozen=True)
class _Passages:
    """Stretches of `length` symbols: all of some data's, or of a large one every `stride`-th."""

    hashes: _HashSet
    length: int
    stride: int

    @classmethod
    def of(
        cls, streams: Iterable[Iterable[Block]], length: int, stride: int, templates: Sequence[Spans] = ()
    ) -> "_Passages":
        """Without those that lie mostly in their stream's `templates`."""
        parts = []
        for index, blocks in enumerate(streams):
            for hashes, places in _overlapping(blocks, length):
                windows = hashes.windows(length)[::stride].copy()
                if templates:
                    own = np.append(0, np.cumsum(~_inside(templates[index], places[:-1])))
                    windows = windows[(own[length:] - own[:-length])[::stride] >= _OWN_SHARE * length]
                parts.append(windows)
        return cls(_HashSet(parts), length, stride)

    def spans_in(self, blocks: Iterable[Block]) -> Spans:
        # A copy can reach this far beyond the first and the last of its stretches that were kept.
        margin, parts = self.stride - 1, []
        for hashes, places in _overlapping(blocks, self.length + 2 * margin):
            found = self.hashes.find(hashes.windows(self.length))
            spans = np.stack([found - margin, found + self.length + margin], axis=1)
            if len(spans):
                parts.append(merged([places.take(spans, mode="clip")]))
        return merged(parts)


def _inside(spans: Spans, places: np.ndarray) -> np.ndarray:
    inside: np.ndarray = spans.reshape(-1).searchsorted(places, side="right") % 2 == 1
    return inside


class Lines:
    """The validation text's lines and documents that are too short to be passages, and are no template."""

    def __init__(self, texts: Iterable[str]) -> None:
        sizes: dict[int, int] = {}
        counts: Counter[int] = Counter()
        starts, self._characters = [], 0
        for batch in in_batches(filter(None, map(_long_lines, texts)), lambda lines: sum(map(len, lines)), _BLOCK):
            joined = [line for lines in batch for line in lines]
            block, lengths = next(text_blocks([(0, "".join(joined))])), np.array([*map(len, joined)])
            hashes, firsts = _Hashes(block.symbols), lengths.cumsum() - lengths
            short = lengths < PASSAGE_CHARACTERS
            starts.append(hashes.at(firsts[short], _SHORTEST_LINE))
            counts.update(lines := hashes.at(firsts[short], lengths[short]).tolist())
            sizes.update(zip(lines, lengths[short].tolist(), strict=True))
            self._characters += int(lengths[~short].sum())
            if sum(map(len, starts)) > _MOST_HASHES // 4:
                break
        sizes = {line: size for line, size in sizes.items() if counts[line] < _TEMPLATE_REPEATS}
        self._starts, self._whole = _HashSet(starts), _HashSet([np.array([*sizes], np.uint64)])
        self._characters += sum(sizes.values())
        self._lengths, self._sizes = sorted(set(sizes.values())), sizes
        self._alone: set[int] = set()
        self._in_passages: set[int] = set()

    def spans_in(self, blocks: Iterable[Block], passages: Spans) -> Spans:
        parts = []
        for hashes, places in _overlapping(blocks, PASSAGE_CHARACTERS):
            likely, spans = self._starts.find(hashes.windows(_SHORTEST_LINE)), []
            for length in self._lengths if len(likely) else ():
                starts = likely[likely + length <= hashes.size]
                if len(starts := starts[self._whole.find(hashes.at(starts, length))]):
                    inside = _inside(passages, places[starts])
                    self._in_passages.update(hashes.at(starts[inside], length).tolist())
                    self._alone.update(hashes.at(starts[~inside], length).tolist())
                    spans.append(places[np.stack([starts, starts + length], axis=1)])
            parts.append(merged(spans))
        return merged(parts)

    @property
    def were_cut_from_training(self) -> bool:
        """Some lines recur in any text."""
        alone, in_passages = (
            sum(self._sizes[line] for line in lines) for lines in (self._alone - self._in_passages, self._in_passages)
        )
        return alone > _SHARE_OF_CUT_LINES * (self._characters - in_passages)


def _long_lines(text: str) -> list[str]:
    """Without their white space."""
    return [line for each in text.split("\n") if len(line := "".join(each.split())) >= _SHORTEST_LINE]


def outside(spans: Spans, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The parts of the range from `start` to `end` that are in none of the merged spans."""
    ends = spans[:, 1]
    for index in range(bisect.bisect_right(ends, start), len(spans)):
        first, last = spans[index].tolist()
        if first >= end:
            break
        if start < first:
            yield start, first
        start = last
    if start < end:
        yield start, end
