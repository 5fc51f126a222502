"""An `image.field` run's report: the picture beside the classical one, and the trial fits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.image.field.biharmonic import biharmonic
from raykiln.kinds.image.field.samples import Observed, Samples

if TYPE_CHECKING:
    from raykiln.kinds.image.field.model import FittedField

PICTURE_FILE, TRIALS_FILE = "field.png", "trials.json"
_MOST_SIDE = 320


def _shown_part(samples: Samples) -> tuple[np.ndarray, Samples]:
    """The corner and the samples of a window on the holes. A whole large image would show no single pixel."""
    size, holes = np.minimum(samples.size, _MOST_SIDE), np.argwhere(~samples.observed())
    centre = holes[len(holes) // 2] if 0 < len(holes) < len(samples.places) / 10 else np.array(samples.size) // 2
    corner = (centre - size // 2).clip(0, samples.size - size).astype(samples.places.dtype)
    places = samples.places - corner
    return corner, Samples((size[0], size[1]), places, samples.values).where(((places >= 0) & (places < size)).all(1))


def picture(model: "FittedField", data: Observed, smoothing: float) -> Any:
    from matplotlib.figure import Figure

    scale, gridded = data.scale, data.samples.gridded
    corner, part = _shown_part(data.samples) if gridded else (np.zeros(2), data.samples)
    lines = [np.arange(0, each, 1 if gridded else 1 + max(part.size) // 100) for each in part.size]
    places = np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, 2)
    panels = {"image.field": model.at(places + corner), "biharmonic": scale.actual(biharmonic(part, places, smoothing))}
    colour = scale.bounded and len(scale.mean) == 3
    given = scale.actual(part.values)[:, : 3 if colour else 1]
    style: dict[str, Any] = {
        "cmap": "gray" if scale.bounded else "viridis",
        "vmin": given.min(initial=np.inf),
        "vmax": given.max(initial=-np.inf),
    }
    style = style if len(given) and not colour else {}

    figure = Figure(figsize=(12, 0.4 + min(6, 4 * part.size[0] / part.size[1])), layout="constrained")
    first, *others = figure.subplots(1, 3, sharex=True, sharey=True)
    if gridded:
        image = np.full((*part.size, given.shape[1]), np.nan)
        image[tuple(part.places.T)] = given
        first.set_facecolor("magenta")
        first.imshow(
            np.dstack([np.nan_to_num(image), part.observed()]) if colour else image, interpolation="nearest", **style
        )
    else:
        first.scatter(*part.places.T[::-1], c=given[:, 0], s=max(1, 20_000 / len(given) ** 0.9), linewidths=0, **style)
    extent = (-0.5, part.size[1] - 0.5, part.size[0] - 0.5, -0.5)
    for axes, (name, values) in zip(others, panels.items(), strict=True):
        image = values[:, : given.shape[1]].reshape(len(lines[0]), len(lines[1]), -1)
        axes.imshow(image, extent=extent, interpolation="nearest", **style)
        axes.set_title(name)
    first.set(title="observed", xticks=[], yticks=[], aspect="equal", ylim=extent[2:][:: 1 if gridded else -1])
    return figure


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, split = run.artifacts.read_json(TRIALS_FILE), "test" if "test_psnr" in result else "val"
    width = found["hole_width"]
    own, theirs = result[f"{split}_psnr"], result["baselines"]["biharmonic"][f"{split}_psnr"]
    where = "the points of data.test that it never saw" if split == "test" else "held-back points"
    verdict = f"{abs(own - theirs):.2f} dB {'better' if own >= theirs else 'worse'} than biharmonic interpolation"
    held = f"{found['held_back']:,} observed points" + f", in squares of {width} pixels like the holes" * (width > 1)
    windows = "" if found["whole"] else " The image is large, so the trials took small windows from all over it."
    return sdk.Report(
        f"On {where} the field has {own:.2f} dB, which is {verdict}.",
        [
            sdk.Picture(
                "The field", run.artifacts.read(PICTURE_FILE), f"Of a large image, {_MOST_SIDE} pixels a side."
            ),
            sdk.Table("Trial fits", found["trials"], f"Each is scored on the same {held}.{windows}"),
        ],
        assumptions=[
            "What lies in the holes is like what lies around them. A field continues edges, and invents no texture.",
            "val_psnr is of the best trial fit, which lacked the held-back points. The saved model was fitted to all.",
        ],
        better={"val_psnr": "max", "test_psnr": "max"},
        headlines=["val_psnr", "test_psnr"],
    )
