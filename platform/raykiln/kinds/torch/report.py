"""What the report of a `torch` run says."""

from collections.abc import Mapping
from typing import Any

from raykiln.kinds.torch.settings import TorchJob
from raykiln.runs.series import read_series
from raykiln.sdk import Report, RunFolder, Table
from raykiln.spec.validation import validate


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    job, plan = validate(run.job_document(), TorchJob), run.record().plan
    trained = f"A model of {plan['parameters']:,} parameters was trained on {plan['train_samples']:,} samples"
    if "best_step" not in result:
        return Report(f"{trained}. Nothing chose among its steps, so the model is that of the last.")
    curves = read_series(run.metrics, lambda name: name.startswith("val/"))
    metric, mode, best = job.objective.metric, job.objective.mode or "min", result["best_step"]
    last, name = max(curves["val/loss"])[0], metric.replace("/", "_")
    rows = [
        {"model": label, "step": step}
        | {key: next((value for at, value in points if at == step), None) for key, points in curves.items()}
        for label, step in (("best, and kept", best), ("last", last))
    ]
    scored = f"Its best {metric}, on {plan['val_samples']:,} other samples, is {result[name]:.4g}"
    longer = f"The last validation is the best, so a longer run may do better. Go on with --from {run.store.name}."
    return Report(
        f"{trained}. {scored}, at step {best:,} of {last:,}.",
        [Table("The best step and the last", rows)] if best != last else [],
        warnings=[longer] * (best == last and next(curves[metric])[0] < last),
        assumptions=[
            "No validation sample, nor a near copy of one, is in the training set.",
            "New data is like the validation set. That set chose the step, so its scores flatter the model a little.",
        ],
        better={name: mode, "val_loss": "min"},
    )
