"""A sweep's list of trials, which is its checkpoint, with their ranking and their picture."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from raykiln.checks.objective import badness, value_of
from raykiln.checks.sweep import spell
from raykiln.plugins.interface import Objective
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.journal import JournalReader
from raykiln.runs.series import read_last_points
from raykiln.spec.tune import Axis

_FILE = "trials.json"
_STYLES = {"succeeded": {"color": "C0"}, "stopped": {"facecolors": "none", "edgecolors": "grey"}}


@dataclass(frozen=True)
class Trial:
    number: int
    """From 1. The seeds of a point follow one another."""
    id: str
    """Of its run."""
    point: int
    settings: dict[str, Any]
    seed: int
    outcome: str | None = None
    """succeeded, failed or stopped, once it will not run again."""
    objective: float | None = None
    metric: str | None = None
    """Of which `objective` is a value. The first release did not record it."""


def read_trials(sweep: RunFolder) -> list[Trial]:
    return sweep.store.read_as(_FILE, lambda values: [Trial(**each) for each in values]) or []


def write_trials(sweep: RunFolder, trials: Sequence[Trial]) -> None:
    sweep.store.write_json(_FILE, [asdict(trial) for trial in trials])


class Curve:
    """A trial's objective while it runs, in the form that ASHA takes."""

    def __init__(self, run: RunFolder, objective: Objective) -> None:
        self._run, self._names = run, (objective.metric, *objective.also)
        self._reader, self._last = JournalReader(run.metrics), 0

    def new_points(self) -> Iterator[dict[str, float]]:
        for entry in self._reader.new_entries() if self._run.store.exists(RECORD_FILE) else ():
            value = next((entry.metrics[name] for name in self._names if name in entry.metrics), math.nan)
            if entry.step > self._last and math.isfinite(value):
                self._last = entry.step
                yield {"step": entry.step, "objective": value}


def trials_to_resume(sweep: RunFolder, objective: Objective) -> list[Trial]:
    """Each with its value of `objective`, or with no outcome if it must run again."""

    def brought_up_to_date(trial: Trial) -> Trial:
        run = sweep.beside(trial.id)
        if trial.objective is None:
            return trial
        if not run.store.exists(RECORD_FILE):  # It may be the best, whose job and model are needed.
            return replace(trial, outcome=None, objective=None)
        if trial.metric == objective.metric:
            return trial
        value = value_of(objective, run.record().result, read_last_points(run.metrics))
        outcome = "failed" if value is None and trial.outcome == "succeeded" else trial.outcome
        return replace(trial, outcome=outcome, objective=value, metric=objective.metric)

    trials = [brought_up_to_date(trial) for trial in read_trials(sweep)]
    # If none has succeeded, the cause was likely one for all of them, and the user resumes as it is mended.
    if all(trial.outcome != "succeeded" for trial in trials):
        return [replace(each, outcome=None) if each.outcome == "failed" else each for each in trials]
    return trials


@dataclass(frozen=True)
class Standing:
    """One point, over its seeds."""

    settings: dict[str, Any]
    outcome: str
    mean: float | None
    spread: float | None
    """The standard deviation over the seeds."""
    runs: list[str]
    """The best first."""


def rank(trials: Sequence[Trial], objective: Objective) -> list[Standing]:
    """The best first. A point whose seeds all succeeded outranks any that was cut short, whatever their values."""
    order = ["succeeded", "partly succeeded", "stopped", "failed"]
    standings = []
    for point in sorted({trial.point for trial in trials}):
        own = [trial for trial in trials if trial.point == point]
        done = [trial for trial in own if trial.outcome == "succeeded"]
        counted = done or [trial for trial in own if trial.outcome != "failed"]
        scores = {trial.id: trial.objective for trial in counted if trial.objective is not None}
        outcome = order[0] if len(done) == len(own) else order[1] if done else order[2] if counted else order[3]
        runs = sorted(scores, key=lambda run: badness(objective, scores[run]))
        mean = statistics.fmean(scores.values()) if scores else None
        spread = statistics.stdev(scores.values()) if len(scores) > 1 else None
        standings.append(
            Standing(own[0].settings, outcome, mean, spread, runs + [each.id for each in own if each.id not in runs])
        )
    return sorted(
        standings, key=lambda each: (order.index(each.outcome), each.mean is None, badness(objective, each.mean or 0))
    )


def draw_setting(key: str, axis: Axis, trials: Sequence[Trial], objective: Objective) -> bytes:
    """The objective against one setting."""
    from matplotlib.figure import Figure

    from raykiln.engines.charts import png

    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()

    def place(trial: Trial) -> float:
        return float(trial.settings[key] if axis.is_range else axis.values.index(trial.settings[key]))

    for outcome, style in _STYLES.items():
        scored = [each for each in trials if each.outcome == outcome and each.objective is not None]
        if points := [(place(each), each.objective) for each in scored]:
            across, up = zip(*points, strict=True)
            axes.scatter(across, up, label="stopped early" if outcome == "stopped" else outcome, **style)  # type: ignore[arg-type]
    if failed := [place(trial) for trial in trials if trial.outcome == "failed"]:
        axes.plot(failed, [0.97] * len(failed), "x", color="C3", label="failed", transform=axes.get_xaxis_transform())
    if axis.form == "loguniform":
        axes.set_xscale("log")
    elif not axis.is_range:
        axes.set_xticks(range(len(axis.values)), [spell(value)[-30:] for value in axis.values], parse_math=False)
        axes.set_xlim(-0.5, len(axis.values) - 0.5)
    axes.set_xlabel(key, parse_math=False)
    better = "lower" if objective.mode == "min" else "higher"
    axes.set_ylabel(f"{objective.metric} ({better} is better)", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    return png(figure)
