"""Where MLflow's history differs from the journal's. MLflow cannot replace a point, so its page says so."""

import bisect
import math
from array import array
from collections import defaultdict

from raykiln.runs.journal import TIMINGS

REDONE_TAG = "raykiln.redone"
_NEVER_REPEATED = (*TIMINGS, "system/")
_ROUNDING = 1e-4
_MOST_NAMED = 10


class RedoneSteps:
    """The points that MLflow gets, and those of them that the journal has again with another value."""

    def __init__(self) -> None:
        self._points: dict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
        """Each metric's steps in order, and their first values."""
        self._changed: dict[str, set[int]] = defaultdict(set)

    def add(self, name: str, step: int, value: float) -> None:
        steps, values = self._points[name]
        steps.insert(place := bisect.bisect_left(steps, step), step)
        values.insert(place, value)

    def repeats(self, name: str, step: int, value: float) -> bool:
        """Whether the step was added before. If so, it notes whether the value is another."""
        steps, values = self._points[name]
        if not steps or step > steps[-1] or steps[place := bisect.bisect_left(steps, step)] != step:
            return False
        first = values[place]
        if math.isclose(first, value, rel_tol=_ROUNDING) or (math.isnan(first) and math.isnan(value)):
            self._changed[name].discard(step)
        elif not name.startswith(_NEVER_REPEATED):
            self._changed[name].add(step)
        return True

    def note(self, run: str) -> str | None:
        spans = [
            f"{name} at step {min(steps)}" if len(steps) == 1 else f"{name} within steps {min(steps)} to {max(steps)}"
            for name, steps in sorted(self._changed.items())
            if steps
        ]
        if not spans:
            return None
        latest = f"`raykiln metrics {run}` and report.html have the latest"
        return f"Logged again with other values: {some_of(spans)}. MLflow shows the first values, and {latest}."


def some_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
