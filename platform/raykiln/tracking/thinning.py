"""Which of a journal's points MLflow gets. The choice follows from the journal alone, whenever it is read."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from raykiln.runs.journal import Entry
from raykiln.tracking.redone import RedoneSteps, some_of

THINNED_TAG = "raykiln.thinned"

_WHOLE_POINTS = 5000
_WHOLE_RARE_POINTS = 30_000
_RARE_RATIO = 4
"""A metric is rare while another has this many times its points."""
_WINDOW_SHARE = 128
"""A window holds one in this many of the metric's points so far, so their number grows with the logarithm."""
_WINDOW_SECONDS = 300
"""No window lasts longer, so that the page of a run that is going stays fresh."""


class Chosen(NamedTuple):
    name: str
    step: int
    value: float
    time: float


_Logged = tuple[int, float, float]
"""A step, a value and a time."""


@dataclass(slots=True)
class _Window:
    """Points of one metric that follow one another in the journal."""

    room: int
    last: _Logged
    lowest: _Logged
    highest: _Logged
    first_nan: _Logged | None = None

    def add(self, point: _Logged) -> None:
        self.room -= 1
        if point[0] >= self.last[0]:
            self.last = point
        if math.isnan(value := point[1]):
            self.first_nan = self.first_nan or point
            return
        # These also replace a NaN that the window began with.
        if not value >= self.lowest[1]:
            self.lowest = point
        if not value <= self.highest[1]:
            self.highest = point


class Thinning:
    """Give it a journal's entries from the start. It appends the points to send to `chosen`, each step once."""

    def __init__(self, redone: RedoneSteps, chosen: list[Chosen]) -> None:
        self._redone, self._chosen = redone, chosen
        self._counts: dict[str, int] = defaultdict(int)
        self._highest_count = 0
        self._windows: dict[str, _Window] = {}
        self._period = (0, 0.0)
        self.thinned: set[str] = set()

    def read(self, entry: Entry, attempt: int) -> None:
        if attempt != self._period[0] or entry.time // _WINDOW_SECONDS > self._period[1]:
            self.close_windows()
            self._period = attempt, entry.time // _WINDOW_SECONDS
        for name, value in entry.metrics.items():
            if self._redone.repeats(name, entry.step, value):
                continue
            self._counts[name] = count = self._counts[name] + 1
            if count > self._highest_count:
                self._highest_count = count
            point = entry.step, value, entry.time
            if not (window := self._windows.get(name)):
                if self._is_whole(count):
                    self._choose(name, point)
                    continue
                window = self._windows[name] = _Window(count // _WINDOW_SHARE, point, point, point)
                self.thinned.add(name)
            window.add(point)
            if not window.room:
                self._close(name)

    def close_windows(self) -> None:
        """Call it once an attempt has ended. The next attempt's first entry would do the same."""
        for name in list(self._windows):
            self._close(name)

    def _is_whole(self, count: int) -> bool:
        return count <= _WHOLE_POINTS or count <= min(_WHOLE_RARE_POINTS, self._highest_count // _RARE_RATIO)

    def _close(self, name: str) -> None:
        window = self._windows.pop(name)
        kept = filter(None, (window.lowest, window.highest, window.first_nan, window.last))
        for _, point in sorted({point[0]: point for point in kept}.items()):
            self._choose(name, point)

    def _choose(self, name: str, point: _Logged) -> None:
        self._redone.add(name, *point[:2])
        self._chosen.append(Chosen(name, *point))


def thinned_note(names: list[str], run: str) -> str | None:
    if not names:
        return None
    return (
        f"Thinned: {some_of(names)}. After a metric's first {_WHOLE_POINTS:,} points, MLflow has the lowest, the "
        f"highest and the last value of each stretch of steps. `raykiln metrics {run} NAME` prints every point."
    )
