"""A sweep's trials as tables."""

from collections.abc import Mapping
from typing import Any

from raykiln.api import Run
from raykiln.checks.points import describe, spell
from raykiln.driver.sweeps.trials import Trial
from raykiln.terminal import columns, show, show_spread


def describe_trial(trial: Trial) -> str:
    value = "" if trial.objective is None else f" at {show(trial.objective)}"
    return f"Trial {trial.number} ({trial.id}) {trial.outcome}{value}: {describe(trial.settings)}"


def trial_table(sweep: Run, most_rows: int | None = None) -> str:
    """The newest trials, if not all fit."""
    if not (trials := sweep.trials(newest=most_rows)):
        return ""
    rows = [("TRIAL", "RUN", *trials[0][0].settings, "SEED", "STATUS", "STEP", "OBJECTIVE")]
    for trial, run in trials:
        figures = show(trial.objective) if trial.outcome else show(run.progress.shown if run.progress else None)
        step = f"{run.step}/{run.progress.total_steps}" if run.progress else "-"
        settings = map(spell, trial.settings.values())
        rows.append((str(trial.number), run.id, *settings, str(trial.seed), trial.outcome or run.status, step, figures))
    return columns(rows, indent="  ")


def ranking_table(result: Mapping[str, Any]) -> str:
    rows = [("RANK", *result["ranking"][0]["settings"], result["objective"]["metric"], "OUTCOME", "RUNS")]
    for rank, each in enumerate(result["ranking"], start=1):
        place = str(rank) if "succeeded" in each["outcome"] else "-"
        value = show_spread(each["mean"], each["spread"])
        rows.append((place, *map(spell, each["settings"].values()), value, each["outcome"], " ".join(each["runs"])))
    return columns(rows, indent="  ")
