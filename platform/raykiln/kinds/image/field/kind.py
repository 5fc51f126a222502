"""The kind `image.field`."""

from pathlib import Path
from typing import Any

from raykiln import sdk
from raykiln.kinds.image.field.settings import FieldJob

_HERE = "raykiln.kinds.image.field"


def check(job: FieldJob, workers: int) -> sdk.Plan:
    from raykiln.kinds.image.field.samples import check_files  # It imports NumPy.

    sdk.require_extra("image.field", "image", "skimage", "imagecodecs", "tifffile")
    job.optimizer.require_warmup_within(job.train.steps)
    return sdk.Plan(check_files(job.data))


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    for name in ("still-life.png", "still-life-mask.png"):
        sdk.open_image(sdk.EXAMPLES / name).crop((40, 40, 70, 60)).save(folder / name)
    image, mask = str(folder / "still-life.png"), str(folder / "still-life-mask.png")
    return {"image": {"data.image": image, "data.mask": mask, "data.test": image, "train.steps": 4, "model.finest": 1}}


FIELD = sdk.Kind(
    name="image.field",
    summary="Fill the holes of an image or a grid, or join scattered samples, with a KAR neural field.",
    job=FieldJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val_psnr", "max"),
    redefines=lambda job, key, metric: "the points that are scored" if sdk.is_under(key, "data") else None,
    check=check,
    preflight=f"{_HERE}.samples:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:FittedField",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    workers_read_files=False,
    packages=("torch", "deepspeed", "skimage"),
    extra="image",
)
