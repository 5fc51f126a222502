"""The kind `preferences`."""

import importlib
from pathlib import Path
from typing import Any

from raykiln import sdk
from raykiln.kinds.preferences.settings import PreferencesJob

_HERE = "raykiln.kinds.preferences"


def check(job: PreferencesJob, workers: int) -> sdk.Plan:
    if job.data and job.data.items:
        sdk.match_files(job.data.items, "data.items")
    return sdk.check_tables(job, workers) if job.data and job.data.files else sdk.Plan({"rounds": job.round_count})


def redefines(job: PreferencesJob, key: str, metric: str) -> str | None:
    is_scored = [
        "rounds",
        "simulator",
        "judge",
        *(f"data.{each}" for each in ("files", "left", "right", "winner", "group")),
    ]
    if job.simulator:  # These two set the simulated reward's length and the adversary's budget too.
        is_scored += ["bound", *["corruptions"] * (job.simulator.flips == "auto")]
    if job.judge:
        is_scored += ["beta", "slopes", "alpha", "corruptions", "bound", "repeats", "own_scores", "data"]
    return "the comparisons that are scored" if sdk.is_under(key, *is_scored) else None


def run(attempt: sdk.Attempt[PreferencesJob]) -> dict[str, Any]:
    source = "simulator" if attempt.job.simulator else "judge" if attempt.job.judge else "files"
    return dict(importlib.import_module(f"{_HERE}.{source}").run(attempt))


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    return {"simulator": {}, "file": {"simulator": None, "data.files": "example:comparisons.csv"}}


PREFERENCES = sdk.Kind(
    name="preferences",
    summary="Learn a reward from comparisons of which some are false, and choose the next pairs, with RCDB.",
    job=PreferencesJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    metrics=lambda job: [sdk.Objective("regret" if job.simulator else "log_loss")],
    redefines=redefines,
    check=check,
    preflight=f"{_HERE}.reading:preflight",
    run=f"{_HERE}.kind:run",
    model=f"{_HERE}.model:Rewards",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    score=f"{_HERE}.files:score",
    workers_read_files=False,
)
