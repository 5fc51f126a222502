"""The kind `causal.ate`."""

from pathlib import Path

from raykiln import sdk
from raykiln.kinds.causal.ate.settings import LOSSES, AteJob

_HERE = "raykiln.kinds.causal.ate"


def check(job: AteJob, workers: int) -> sdk.Plan:
    if job.encoder:
        sdk.require_extra("The encoder", "causal", "transformers")
    return sdk.check_tables(job, workers)


def redefines(job: AteJob, key: str, metric: str) -> str | None:
    if sdk.is_under(key, "data.treatment", "data.outcome", "data.outcome_value", "data.group") or (key, metric) == (
        "estimator",
        "outcome_loss",
    ):
        return "what is predicted"
    return sdk.tables_redefine(job, key, metric)


ATE = sdk.Kind(
    name="causal.ate",
    summary="Estimate a treatment's average effect, with confounders in columns, text or images.",
    job=AteJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    metrics=lambda job: [sdk.Objective(name) for name in LOSSES],
    redefines=redefines,
    check=check,
    preflight=f"{_HERE}.study:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:Effects",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.conformance:examples",
    score=f"{_HERE}.conformance:score",
)
