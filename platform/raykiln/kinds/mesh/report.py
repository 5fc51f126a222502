"""What the report of a `mesh.transolver` run says."""

from collections.abc import Mapping
from typing import Any

from raykiln.sdk import Report, RunFolder, Table

_FORCE_SCORES = {"mae": "mean absolute error", "error": "relative error", "r2": "R²", "spearman": "rank correlation"}


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    error, meshes = result["val_rel_l2"], run.record().plan["val_samples"]
    fields = [
        {"field": name.removeprefix("val_rel_l2_"), "relative L2 error": value}
        for name, value in result.items()
        if name.startswith("val_rel_l2_")
    ]
    forces = [
        {"force": force} | {words: result.get(f"val_{force}_{score}") for score, words in _FORCE_SCORES.items()}
        for force in ("drag", "lift")
        if f"val_{force}_mae" in result
    ]
    useless = "The error is 100% or more, so the model is no better than predicting zero. Raise train.steps."
    return Report(
        f"On {meshes:,} held-out mesh{'es' * (meshes != 1)}, the fields are off by {error:.1%} of their size.",
        [Table("Fields", fields)] * (len(fields) > 1) + [Table("Force coefficients", forces)] * bool(forces),
        headlines=["val_rel_l2", "val_drag_error", "val_lift_error"],
        warnings=[useless] * (error >= 1),
        assumptions=[
            "The solver's fields count as the truth. The solver's own error comes on top of the model's.",
            "New cases have shapes, conditions and mesh densities like those of the training set.",
        ],
    )
