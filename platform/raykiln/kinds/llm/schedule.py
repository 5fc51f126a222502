"""The learning-rate schedules of Blockwise LR (Wang et al., ICML 2025, arXiv 2502.19002)."""

import math
from dataclasses import dataclass
from typing import Literal

Decay = Literal["cosine", "wsd"]


@dataclass(frozen=True)
class Schedule:
    """A block with ratio r climbs r times as long as the base, at the same slope, and ends at the same floor."""

    peak: float
    floor: float
    warmup_steps: int
    steps: int
    decay: Decay = "cosine"

    def rate(self, step: int, ratio: float = 1.0) -> float:
        """The rate of update number `step`, counted from 1."""
        ramp_end, top = ratio * self.warmup_steps, ratio * self.peak
        if 0 < step <= ramp_end:
            return self.peak * step / self.warmup_steps
        if self.decay == "cosine":
            done = (step - ramp_end) / (self.steps - ramp_end)
            return self.floor + (top - self.floor) * (1 + math.cos(math.pi * done)) / 2
        # Warm-up-stable-decay, in thirds: hold the top, fall to the base peak, fall to the floor.
        thirds = 3 * step / self.steps
        if thirds <= 1:
            return top
        if thirds <= 2:
            return top + (self.peak - top) * (thirds - 1)
        return self.peak + (self.floor - self.peak) * (thirds - 2)


def longest_warmup(steps: int, decay: Decay, largest_ratio: float) -> int:
    """The longest base warm-up with which every ramp ends before its decay has to start."""
    if decay == "wsd":
        return math.floor(steps / 3 / largest_ratio)
    return math.ceil(steps / largest_ratio) - 1
