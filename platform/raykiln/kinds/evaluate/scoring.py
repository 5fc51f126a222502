"""Load the job's model on its worker, and score it."""

from typing import Any

from raykiln.engines.tasks.workers import on_workers
from raykiln.errors import InputError, Problem
from raykiln.kinds.evaluate.kind import EvaluateJob
from raykiln.plugins.models import Source
from raykiln.plugins.predicting import files_named, score
from raykiln.plugins.serving import as_model
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Journal
from raykiln.spec.files import blaming
from raykiln.storage.store import open_store


@on_workers
def run(attempt: Attempt[EvaluateJob], journal: Journal) -> dict[str, Any]:
    job = attempt.job
    with blaming("model"):
        if (source := Source.in_folder(open_store(job.model))) is None:
            raise InputError(f"{job.model} is no model of Raykiln's. Give a run, an export or models:/NAME@alias.")
        model = as_model(source.kind, source.load())
    if attempt.placement.gpus_per_worker:
        model.use_gpu()
    try:
        return score(model, files_named(model, job.data.files), None, job.options)
    except InputError as error:
        keys = (f"options.{each.key}" if each.key else "data.files" for each in error.problems)
        raise InputError(
            *(Problem(each.message, key) for each, key in zip(error.problems, keys, strict=True))
        ) from None
