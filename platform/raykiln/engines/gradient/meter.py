"""The pace of training."""

from collections import deque
from dataclasses import dataclass, field


@dataclass
class Meter:
    """Counts steps alone: neither validation and checkpoints, nor an attempt's slow first step."""

    steps: int = 0
    seconds: float = 0.0
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    _first: float | None = None

    def add(self, seconds: float) -> None:
        if self._first is None:
            self._first = seconds
            return
        self.steps += 1
        self.seconds += seconds
        self._recent.append(seconds)

    def recent_step_seconds(self) -> float:
        return sum(self._recent) / len(self._recent) if self._recent else self.mean_step_seconds()

    def mean_step_seconds(self) -> float:
        return self.seconds / self.steps if self.steps else self._first or float("inf")
