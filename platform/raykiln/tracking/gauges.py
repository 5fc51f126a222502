"""A run's state as Prometheus gauges, which Ray exports as `ray_raykiln_<name>`, and the load of its nodes."""

import re
import time
from collections.abc import Mapping
from typing import Any

from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import JournalReader
from raykiln.runs.record import Record

GAUGES = {
    "queued": "1 while the run waits for room or for nodes.",
    "running": "1 while an attempt is going.",
    "failed": "1 once the run has failed.",
    "diverged": "1 once the loss or the weights are not finite.",
    "priority": "The job's priority.",
    "workers": "The workers that the run holds.",
    "step": "The last finished step.",
    "total_steps": "The run's last step.",
    "step_age_seconds": "The time since the step last changed, while the run holds workers.",
    "loss": "The newest finite train/loss.",
    "objective": "The newest value of the metric that ranks runs of this kind.",
    "throughput": "Tokens, points or environment steps per second.",
    "mfu": "The share of the hardware's peak arithmetic that the model uses.",
    "memory_bytes": "The largest worker's peak memory.",
    "restarts": "Attempts after the first, since the run was last submitted or resumed.",
    "checkpoint_age_seconds": "The training time that a lost worker would cost now.",
    "mirror_lag_seconds": "How far MLflow is behind the run folder.",
    "queue_wait_seconds": "How long the current attempt has waited, or did wait, for its start.",
}
LABELS = ("run", "name", "kind", "user")


def labels_of(record: Record) -> dict[str, str]:
    return dict(zip(LABELS, (record.id, record.name, record.kind, record.user or "-"), strict=True))


class Readings:
    """Reads the gauges' values from a run folder, each time only what is new."""

    def __init__(self, folder: RunFolder, record: Record, priority: int, objective: str) -> None:
        self._folder, self._reader = folder, JournalReader(folder.metrics)
        self._sources = {"train/loss": "loss", "perf/mfu": "mfu", "perf/peak_memory_mib": "memory_bytes"}
        self._objective, self._newest = objective, {"priority": float(priority)}
        self._attempts_before, self._began = len(record.attempts), time.time()
        self._changes: dict[str, tuple[object, float]] = {}

    def read(self, record: Record, now: float) -> dict[str, float]:
        for entry in self._reader.new_entries():
            self._take(entry.metrics)
        attempt, progress = record.attempts[-1], self._folder.progress()
        workers = attempt.placement.workers if attempt.placement and record.status == "running" else 0
        values = self._newest | {
            **{status: record.status == status for status in ("queued", "running", "failed")},
            "diverged": record.diverged,
            "workers": workers,
            "restarts": len(record.attempts) - self._attempts_before,
            "queue_wait_seconds": (attempt.started_at or now) - attempt.queued_at,
            "mirror_lag_seconds": max(0, now - max(self._folder.mirrored_at(), self._began)),
        }
        if progress:
            values |= {"step": progress.step} | ({"total_steps": progress.total_steps} if progress.total_steps else {})
        marks = {
            "step_age_seconds": progress and progress.step,
            "checkpoint_age_seconds": self._folder.checkpoints.last_step(),
        }
        for name, mark in marks.items():
            if name not in self._changes or self._changes[name][0] != mark:
                self._changes[name] = (mark, now)
            values[name] = now - max(self._changes[name][1], attempt.started_at or now) if workers else 0
        return {name: float(value) for name, value in values.items()}

    def _take(self, metrics: Mapping[str, float]) -> None:
        for metric, value in metrics.items():
            speed = metric.startswith("perf/") and metric.endswith("_per_second")
            if name := "throughput" if speed else self._sources.get(metric):
                self._newest[name] = value * (1 << 20) if metric.endswith("_mib") else value
        if self._objective in metrics:
            self._newest["objective"] = metrics[self._objective]


def system_metrics(usage: Mapping[str, Any], node: str) -> dict[str, float]:
    """A node's entry in the summary of Ray's dashboard, under the names that MLflow's own sampler uses."""
    values = {"cpu_utilization_percentage": usage.get("cpu")}
    if memory := usage.get("mem"):
        total, available = memory[:2]
        values["system_memory_usage_megabytes"] = (total - available) / 1e6
        values["system_memory_usage_percentage"] = 100 * (1 - available / total)
    for direction, speed in zip(("transmit", "receive"), usage.get("networkSpeed") or (), strict=False):
        values[f"network_{direction}_megabytes_per_second"] = speed / 1e6
    for gpu in usage.get("gpus") or ():
        values[f"gpu_{gpu['index']}_utilization_percentage"] = gpu.get("utilizationGpu")
        values[f"gpu_{gpu['index']}_memory_usage_megabytes"] = gpu.get("memoryUsed")
    name = re.sub(r"[^\w.-]", "_", node, flags=re.ASCII)
    return {f"system/{name}/{key}": value for key, value in values.items() if value is not None}
