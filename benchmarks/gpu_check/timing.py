"""One rule for timing Raykiln's steps and its peers'."""

import gc
import itertools
import statistics
import time

import torch

_WARM_STEPS, _TIMED_STEPS = 3, 5
_LEAST_SECONDS = {"cuda": 3.0, "cpu": 0.5}


class StepTimer:
    def __init__(self, device: str) -> None:
        self._device, self._ends = device, list[tuple[int, float]]()
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def finished(self, step: int) -> bool:
        """Note that the device has done this step, and say whether that is enough."""
        if step >= _WARM_STEPS:
            self._ends.append((step, time.perf_counter()))
        if len(self._ends) < 3:
            return False
        (first, began), (last, ended) = self._ends[0], self._ends[-1]
        return last - first >= _TIMED_STEPS and ended - began >= _LEAST_SECONDS[self._device]

    def figures(self) -> dict[str, float | None]:
        """A CPU has no peak of its own to give, as the parts share a process."""
        paces = ((end - start) / (last - first) for (first, start), (last, end) in itertools.pairwise(self._ends))
        peak = torch.cuda.max_memory_allocated() / 2**20 if self._device == "cuda" else None
        return {"step_seconds": statistics.median(paces), "peak_mib": peak}
