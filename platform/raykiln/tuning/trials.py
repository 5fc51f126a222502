"""A sweep's list of trials, which is its checkpoint, and their ranking."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from raykiln.kinds import Objective
from raykiln.runs.folder import RunFolder
from raykiln.tuning.objective import badness

_FILE = "trials.json"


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


def read_trials(sweep: RunFolder) -> list[Trial]:
    return [Trial(**each) for each in sweep.store.read_json(_FILE) or ()]


def write_trials(sweep: RunFolder, trials: Sequence[Trial]) -> None:
    sweep.store.write_json(_FILE, [asdict(trial) for trial in trials])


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
