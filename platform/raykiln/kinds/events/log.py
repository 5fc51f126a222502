"""Events in order. An event is scored by its intensity, and by the intensity's integral over the gap before it."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

_ARRAYS = ("times", "types", "first", "scored", "is_real")


@dataclass(frozen=True)
class Log:
    """Sorted by sequence, time and type."""

    times: np.ndarray
    """Only their differences within a sequence count."""
    types: np.ndarray
    first: np.ndarray
    """Whether it begins a sequence. Such an event is given, and never scored."""
    scored: np.ndarray
    """The others are history."""
    is_real: np.ndarray
    """The others only mark the end of a silence. Their gaps are scored, and they set nothing off."""
    type_count: int

    @classmethod
    def of(
        cls, sequences: np.ndarray, times: np.ndarray, types: np.ndarray, type_count: int
    ) -> tuple[Self, np.ndarray]:
        """Also gives each event's row. Whole-numbered times are subtracted before they become floats."""
        rows = np.lexsort((types, times, sequences))
        first = np.r_[True, sequences[rows][1:] != sequences[rows][:-1]]
        since = times[rows] - times[rows][latest(first)]
        return cls(since.astype(float), types[rows], first, ~first, np.ones_like(first), type_count), rows

    def __len__(self) -> int:
        return len(self.times)

    def part(self, kept: np.ndarray | slice) -> Self:
        """The kept events must be the start of their sequences."""
        return replace(self, **{name: getattr(self, name)[kept] for name in _ARRAYS})

    def with_marks(self, before: np.ndarray, times: np.ndarray) -> Self:
        """With a mark at each of these times, in front of each of these places."""
        marks: dict[str, Any] = dict(zip(_ARRAYS, (times, 0, False, True, False), strict=True))
        marks = {name: np.insert(getattr(self, name), before, each) for name, each in marks.items()}
        return replace(self, **marks)

    def window(self, start: int, stop: int) -> Self:
        """These events, as if nothing had come before."""
        part = self.part(slice(max(start, 0), stop))
        first = np.r_[True, part.first[1:]]
        return replace(part, first=first, scored=part.scored & ~first)

    @property
    def counted(self) -> np.ndarray:
        return self.scored & self.is_real

    @property
    def lasts(self) -> np.ndarray:
        """The last event of each sequence."""
        return np.flatnonzero(np.r_[self.first[1:], True])

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        return np.where(self.first, 0, np.diff(self.times, prepend=0))

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The first event of each one's sequence."""
        return latest(self.first)

    @functools.cached_property
    def tie_starts(self) -> np.ndarray:
        """The first event at each one's time. Events at one time do not see each other."""
        return latest(self.first | (self.gaps > 0))

    @functools.cached_property
    def tie_ends(self) -> np.ndarray:
        return np.searchsorted(self.tie_starts, self.tie_starts, side="right") - 1

    def tied_share(self) -> float:
        return float(np.mean(self.gaps[self.counted] == 0))

    def is_coarse(self) -> bool:
        """Whether the clock ticks so slowly that many events come in one tick, or in the very next."""
        gaps = self.gaps[self.counted]
        return bool(np.mean(gaps <= 1.001 * gaps[gaps > 0].min()) > 0.05 + 1 / len(gaps))

    def rates(self) -> np.ndarray:
        """Poisson's. A type with no scored event counts as half of one."""
        counts = np.bincount(self.types[self.counted], minlength=self.type_count)
        return np.maximum(counts, 0.5) / self.gaps[self.scored].sum()


def latest(flags: np.ndarray) -> np.ndarray:
    """For each place, the last one up to it that is flagged. The first place must be."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), 0))
