"""The kind `evaluate`."""

from pathlib import Path

from pydantic import Field

from raykiln.errors import InputError
from raykiln.plugins.interface import Kind, Plan
from raykiln.runs.references import ModelRef, is_hub_id
from raykiln.spec.files import match_files
from raykiln.spec.job import Job
from raykiln.spec.values import Parameters, Patterns, Settings


class EvaluationData(Settings):
    """What the model is scored on."""

    files: Patterns = Field(default_factory=list)
    """Files, folders or patterns. A model that is scored by playing takes none."""


class EvaluateJob(Job):
    """Scores a trained model."""

    model: ModelRef
    """A run, an export or models:/NAME@alias."""
    data: EvaluationData = EvaluationData()
    options: Parameters = Field(default_factory=dict)
    """The model's own keys, as `raykiln eval` takes them."""

    def worker_counts(self) -> list[int]:
        """Also where a pipeline gives all of its jobs more workers."""
        return [1]

    def resumes_exactly(self) -> bool:
        """It has no checkpoint, and scores from the start."""
        return False


def _check(job: EvaluateJob, workers: int) -> Plan:
    if is_hub_id(job.model):
        raise InputError.at("model", f"there is no run {job.model!r}. Give a run, an export or models:/NAME@alias.")
    return Plan({"model": job.model, "files": len(match_files(job.data.files, "data.files"))})


EVALUATE = Kind(
    name="evaluate",
    summary="Score a trained model of any kind, as `raykiln eval` does.",
    job=EvaluateJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    check=_check,
    run="raykiln.kinds.evaluate.scoring:run",
)
