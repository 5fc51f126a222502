"""Measure sharpness while a model trains, on a plain copy of it, so that training cannot notice."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from raykiln.engines.gradient.process_groups import World
from raykiln.kinds.llm.optim.sharpness import average, probe, probe_batches
from raykiln.kinds.llm.pretrain.settings import PretrainJob
from raykiln.runs.journal import Journal, JournalReader
from raykiln.runs.series import Series, outline
from raykiln.storage.store import Store

_PICTURE_SECONDS = 60
_MOST_POINTS = 1000


class SharpnessMonitor:
    def __init__(
        self,
        new_copy: Callable[[], torch.nn.Module],
        tokens: np.ndarray,
        job: PretrainJob,
        world: World,
        *,
        on_host: bool,
    ) -> None:
        self._new_copy, self._blocks, self._world = new_copy, job.optimizer.ratios(), world
        self._batches = probe_batches(tokens, job.model.context)
        self._device = torch.device("cpu") if on_host else world.device
        self._reader: JournalReader | None = None
        self._series = Series()
        self._drawn_at = time.monotonic()

    def measure(
        self, step: int, weights: Iterator[tuple[str, torch.Tensor]], journal: Journal | None
    ) -> dict[str, float]:
        """The workers share out the same probes, whatever their number."""
        world, share = self._world, self._world.share(len(self._batches))
        copy = self._new_copy().to(self._device) if share else None
        for name, values in weights:
            if copy:
                copy.get_parameter(name).detach().copy_(values)
        own = [probe(copy, self._batches[index].to(self._device), self._blocks, seed=index) for index in share if copy]
        sharpness, geometric = average([reading for share in world.gather_objects(own) for reading in share])
        if journal:
            journal.log(step, {f"sharpness/{block}": value for block, value in sharpness.items()})
            journal.log(step, {f"sharpness_geometric/{block}": value for block, value in geometric.items()})
        return sharpness

    def draw(self, step: int, journal: Journal, metrics: Store, *, last: bool) -> None:
        """At the end, and before that once a minute at most."""
        if last or time.monotonic() - self._drawn_at > _PICTURE_SECONDS:
            journal.flush()
            self._reader = self._reader or JournalReader(metrics, containing=b'"sharpness/')
            for entry in self._reader.new_entries():
                self._series.add(entry.step, entry.metrics)
            curves = {}
            for block in self._blocks:
                finite = (point for point in self._series.get(f"sharpness/{block}", ()) if math.isfinite(point[1]))
                if points := outline(finite, _MOST_POINTS):
                    curves[block] = points
            journal.log_picture(step, "sharpness", draw_sharpness(curves))
            self._drawn_at = time.monotonic()


def draw_sharpness(curves: Mapping[str, Sequence[tuple[int, float]]]) -> bytes:
    from matplotlib.figure import Figure  # It is slow to import, and most runs draw nothing.

    from raykiln.engines.charts import png

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for block, points in sorted(curves.items(), key=lambda curve: -curve[1][-1][1]):
        axes.plot(*zip(*points, strict=True), marker=".", label=block)
    axes.set(xlabel="step", ylabel="mean of the Fisher diagonal", yscale="log", title="Sharpness by block type")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return png(figure)
