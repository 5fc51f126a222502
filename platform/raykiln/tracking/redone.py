"""Where MLflow's history differs from the journal's. MLflow cannot replace a point, so its page says so."""

import bisect
import math
from array import array
from collections import defaultdict

from raykiln.runs.journal import TIMINGS, Entry

REDONE_TAG = "raykiln.redone"
_NEVER_REPEATED = (*TIMINGS, "system/")
_ROUNDING = 1e-4
_MOST_NAMED = 10


class RedoneSteps:
    """It reads a journal from its start."""

    def __init__(self) -> None:
        self._points: dict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
        """Each metric's steps in order, and their first values. A long run has millions."""
        self._changed: dict[str, set[int]] = {}

    def read(self, entry: Entry) -> None:
        for name, value in entry.metrics.items():
            if name.startswith(_NEVER_REPEATED):
                continue
            first = self._first(name, entry.step, value)
            if not (math.isclose(first, value, rel_tol=_ROUNDING) or (math.isnan(first) and math.isnan(value))):
                self._changed.setdefault(name, set()).add(entry.step)
            elif name in self._changed:
                self._changed[name].discard(entry.step)

    def _first(self, name: str, step: int, value: float) -> float:
        steps, values = self._points[name]
        if (place := bisect.bisect_left(steps, step)) == len(steps) or steps[place] != step:
            steps.insert(place, step)
            values.insert(place, value)
        return values[place]

    def note(self, run: str) -> str | None:
        spans = [
            f"{name} at step {min(steps)}" if len(steps) == 1 else f"{name} within steps {min(steps)} to {max(steps)}"
            for name, steps in sorted(self._changed.items())
            if steps
        ]
        if not spans:
            return None
        more = len(spans) - _MOST_NAMED
        named = ", ".join(spans[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
        latest = f"`raykiln metrics {run}` and report.html have the latest"
        return f"Logged again with other values: {named}. MLflow shows the first values, and {latest}."
