"""The kind `image.steerable`."""

from pathlib import Path
from typing import Any

from raykiln import sdk
from raykiln.kinds.image.steerable.settings import SteerableJob

_HERE = "raykiln.kinds.image.steerable"
_CNN_RATE = 0.1
"""An ordinary CNN does best at this share of the steerable network's learning rate."""


def check(job: SteerableJob, workers: int) -> sdk.Plan:
    from raykiln.kinds.image.steerable.labelled import check_folders  # It imports NumPy.

    sdk.require_extra("image.steerable", "image", "e3nn", "nibabel", "imagecodecs", "tifffile")
    if job.data.size != "auto":
        job.model.levels_for(job.data.size, 2 if job.data.dimensions == "auto" else job.data.dimensions)
    found = {
        key: check_folders(patterns, f"data.{key}")
        for key in ("train", "val", "test")
        if (patterns := getattr(job.data, key))
    }
    warnings = tuple(each for _, own in found.values() for each in own)
    return sdk.Plan({f"{key}_files": count for key, (count, _) in found.items()}, warnings)


def baselines(job: SteerableJob) -> dict[str, dict[str, Any]]:
    own = {key: job.values()[key] for key in ("data", "model", "optimizer", "train", "checkpoint")}
    own["baselines"] = []
    plain: dict[str, Any] = {
        "model": {"steerable": False},
        "train": {"turns": True},
        "optimizer": {"lr": _CNN_RATE * job.optimizer.lr},
    }
    changes = {"cnn_augmented": plain} | ({"no_attention": {"model": {"blocks": 0}}} if job.model.blocks else {})
    wanted = [name for name in job.baselines if name in changes and job.model.steerable]
    return {name: own | {key: own[key] | each for key, each in changes[name].items()} for name in wanted}


def redefines(job: SteerableJob, key: str, metric: str) -> str | None:
    scored = (
        ["data.test"]
        if metric.startswith("test")
        else ["data.val"] + ["data.train", "data.val_fraction"] * (not job.data.val)
    )
    return "the images that are scored" if sdk.is_under(key, *scored) else None


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    import numpy as np

    with np.load(sdk.EXAMPLES / "strokes.npz") as strokes:
        images, labels = strokes["images"][:30, ::2, ::2], strokes["labels"][:30]
    np.savez(folder / "classes.npz", images=images, labels=labels)
    np.savez(folder / "segments.npz", images=images[:6, 1:], labels=images[:6, 1:] > 127)
    tiny = {"train.steps": 4, "train.batch": 4, "model.width": 1}
    return {
        name: tiny | {"data.train": (file := str(folder / f"{name}.npz")), "data.test": file, "baselines": wanted}
        for name, wanted in (("classes", ["cnn_augmented"]), ("segments", []))
    }


STEERABLE = sdk.Kind(
    name="image.steerable",
    summary="Classify or segment images and volumes in any pose, with a steerable transformer.",
    job=SteerableJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val/loss"),
    metrics=lambda job: [sdk.Objective(each, "max") for each in ("val/accuracy", "val_oblique_accuracy", "val_dice")],
    redefines=redefines,
    check=check,
    baselines=baselines,
    preflight=f"{_HERE}.dataset:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:Steerable",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    workers_read_files=False,
    packages=("torch", "deepspeed", "e3nn"),
    extra="image",
)
