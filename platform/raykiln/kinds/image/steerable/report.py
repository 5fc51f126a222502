"""An `image.steerable` run's report: some answers in each pose, and each class's score."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from raykiln import sdk

if TYPE_CHECKING:
    from raykiln.kinds.image.steerable.dataset import Split
    from raykiln.kinds.image.steerable.model import Steerable

PICTURE_FILE, CONFUSION_FILE = "answers.png", "confusion.json"
_SHOWN = 8


def _flat(image: np.ndarray) -> np.ndarray:
    """[channel, *space] as a picture. A volume is seen through, along its last axis."""
    image = image.mean(-1) if image.ndim == 4 else image
    image = (image - image.min()) / (np.ptp(image) or 1)
    return np.moveaxis(image, 0, -1) if len(image) == 3 else image[0]


def picture(model: "Steerable", split: "Split") -> Any:
    import torch
    from matplotlib.figure import Figure

    from raykiln.kinds.image.steerable import turns

    chosen = np.isin(np.arange(len(split.names)), sdk.random_stream(0).permutation(len(split.names))[:_SHOWN])
    split, dimensions = split.where(chosen), model.frame.dimensions
    x, truth = torch.tensor(split.images), split.targets(model.classes, model.frame)
    poses = {"as given": x, "a quarter turn": x.rot90(1, (2, 3))}
    poses["45°"] = turns.turned(x, np.stack([turns.in_a_plane(math.pi / 4, dimensions)] * len(x)))
    figure = Figure(figsize=(0.4 + 1.3 * len(x), 4.6), layout="constrained")
    grid = figure.subplots(3, len(x), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    if model.segments:
        colours = {"cmap": "viridis", "vmin": 0, "vmax": len(model.classes) - 1, "interpolation": "nearest"}
        for column, image, labels, found in zip(
            grid.T, split.images, truth, model.logits(x).argmax(1).numpy(), strict=True
        ):
            cut = (..., (labels > 0).sum((0, 1)).argmax()) if dimensions == 3 else ...
            column[0].imshow(_flat(image[cut]), cmap="gray")
            for axes, each in zip(column[1:], (labels, found), strict=True):
                axes.imshow(np.ma.masked_array(each, labels < 0)[cut], **colours)
    for row, images in zip(grid, poses.values(), strict=True) if not model.segments else ():
        for axes, image, right, found in zip(
            row, images.numpy(), truth, model.logits(images).argmax(1).tolist(), strict=True
        ):
            axes.imshow(_flat(image), cmap="gray")
            axes.set_title(
                str(model.classes[found])[:14],
                color="black" if found == right else "red",
                parse_math=False,
                fontsize=10,
            )
    for axes, name in zip(grid[:, 0], ("image", "truth", "prediction") if model.segments else poses, strict=True):
        axes.set_ylabel(name)
    return figure


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, split = run.artifacts.read_json(CONFUSION_FILE), "test" if "test_accuracy" in result else "val"
    counts, classes, segments = np.array(found["counts"]), found["classes"], "val_dice" in result
    mistakes, unit = counts - np.diag(counts.diagonal()), "pixels" if segments else "images"
    rows = [
        {"class": str(name), unit: int(row.sum()), "found": row[index] / row.sum()}
        | {"most often taken for": str(classes[wrong.argmax()]) if wrong.any() else ""}
        for index, (name, row, wrong) in enumerate(zip(classes, counts, mistakes, strict=True))
        if row.any()
    ]
    metric = "dice" if segments else "accuracy"
    names = [name for pose in ("", "rotated_", "oblique_") if (name := f"{split}_{pose}{metric}") in result]
    poses = ", ".join(
        f"{result[name]:.3f} {pose}"
        for name, pose in zip(names, ("as given", "after quarter turns", "at 45°"), strict=False)
    )
    which = "test" if split == "test" else "validation"
    caption = "Of a volume, the slice with the most labels." if segments else "Wrong answers are red."
    return sdk.Report(
        f"On the {which} images, the {'Dice score' if segments else metric} is {poses}.",
        [sdk.Picture("Some answers", run.artifacts.read(PICTURE_FILE), caption), sdk.Table("Classes", rows)],
        assumptions=[
            "No class depends on which way is up. One that does, as 6 and 9 do, is told apart only by small details.",
            "Only quarter turns are exact. Other angles resample the image, which can change an answer.",
        ],
        better={name: "max" for name in result if name.endswith(("accuracy", "dice"))},
        headlines=[*names, "equivariance_error"],
    )
