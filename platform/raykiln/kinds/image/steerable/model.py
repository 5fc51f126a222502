"""A trained classifier, which answers in rows, and a trained segmenter, which makes a file of each file."""

import gzip
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raykiln import sdk
from raykiln.kinds.image.pixels import Pixels, write_pixels
from raykiln.kinds.image.steerable import scans, turns
from raykiln.kinds.image.steerable.dataset import Split
from raykiln.kinds.image.steerable.frame import Frame
from raykiln.kinds.image.steerable.labelled import entries_of, holds_labels, known_class
from raykiln.kinds.image.steerable.network import Network
from raykiln.kinds.image.steerable.settings import NetworkSettings

logger = logging.getLogger(__name__)

_POINTS_AT_ONCE, _SCANS_AT_ONCE, _TURNED_SAMPLES = 1 << 16, 256, 8


class Steerable(sdk.NetworkModel):
    """What the two share. Its constructor gives the one that the shape asks for."""

    EVALUATES_FILES = True

    def __new__(cls, **shape: Any) -> Any:
        return super().__new__((Segmenter if shape["segments"] else Classifier) if cls is Steerable else cls)

    def build(self, model: Any, frame: Any, classes: list[Any], segments: bool) -> Network:
        self.frame, self.classes, self.segments = Frame(**frame), classes, segments
        self.at_once = max(1, _POINTS_AT_ONCE // self.frame.size**self.frame.dimensions)
        sizes = self.frame.dimensions, self.frame.size, self.frame.channels, len(classes)
        return Network(NetworkSettings(**model), *sizes, segments)

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """Of [sample, channel, *space] in the frame."""
        return torch.cat([self.network(each.to(self.device)).cpu() for each in x.split(self.at_once)])

    def turned_logits(self, x: Tensor, matrix: np.ndarray) -> Tensor:
        """Of the input after a quarter turn. A segmenter's are turned back."""
        logits = self.logits(turns.quarter_turned(x, matrix))
        return turns.quarter_turned(logits, matrix.T) if self.segments else logits

    def by_pose(self, split: Split, pose: str) -> Iterator[tuple[int, Tensor]]:
        """Each sample's number and logits. They take the quarter turns in turn, and in 3D the axes of the 45° turn."""
        dimensions, x = self.frame.dimensions, torch.tensor(split.images)
        oblique = [turns.in_a_plane(math.pi / 4, dimensions, axis) for axis in range(2 * dimensions - 3)]
        poses = {"": [np.eye(dimensions)], "rotated_": turns.quarter_turns(dimensions)[1:], "oblique_": oblique}
        matrices = poses[pose]
        for first, matrix in enumerate(matrices[: len(x)]):
            for part in torch.arange(first, len(x), len(matrices)).split(self.at_once):
                if pose == "oblique_":
                    found = self.logits(turns.turned(x[part], np.stack([matrix] * len(part))))
                else:
                    found = self.turned_logits(x[part], matrix)
                yield from zip(part.tolist(), found, strict=True)

    def confusion(self, split: Split, truth: Sequence[Any], pose: str) -> np.ndarray:
        """Counts of images or of pixels, as [true class, predicted class]."""
        counts = np.zeros(len(self.classes) ** 2, int)
        for index, logits in self.by_pose(split, pose):
            found = (
                self.frame.best_outward(logits, truth[index].shape, split.extents[index])
                if self.segments
                else int(logits.argmax())
            )
            np.add.at(counts, truth[index] * len(self.classes) + found, 1)
        return counts.reshape(len(self.classes), -1)

    def scores(self, split: Split) -> tuple[dict[str, float], np.ndarray]:
        """With the confusion of the upright images."""
        poses = ("", "rotated_") if self.segments else ("", "rotated_", "oblique_")
        truth = split.indices(self.classes)
        confusions = {pose: self.confusion(split, truth, pose) for pose in poses}
        found = {f"{pose}accuracy": float(each.trace() / each.sum()) for pose, each in confusions.items()}
        for pose, each in confusions.items() if self.segments else ():
            overlaps, sizes = each.diagonal()[1:], (each.sum(0) + each.sum(1))[1:]
            found[f"{pose}dice"] = float((2 * overlaps[sizes > 0] / sizes[sizes > 0]).mean()) if sizes.any() else 1.0
        return found, confusions[""]

    def equivariance_error(self, split: Split) -> float:
        """The largest relative change of the logits under any quarter turn."""
        x = torch.tensor(split.images[:_TURNED_SAMPLES])
        upright, *others = (self.turned_logits(x, each) for each in turns.quarter_turns(self.frame.dimensions))
        return max(float((each - upright).norm() / upright.norm()) for each in others)

    def evaluate(self, files: Sequence[Path]) -> dict[str, float]:
        class_of = known_class(self.classes, files)
        found = (entry() for entry in entries_of(files, self.frame.dimensions, class_of))
        split = Split.of(found, self.frame, self.segments)
        return self.scores(split)[0] | {"equivariance_error": self.equivariance_error(split)}

    def framed(self, found: Sequence[scans.Scan]) -> Tensor:
        return torch.stack([self.frame.inward(each) for each in found])


class Classifier(Steerable):
    BATCH_ROWS = None  # One image is an array too, and gets one row.

    def read(self, file: Path) -> Iterator[list[scans.Scan]]:  # type: ignore[override]
        if scans.ending_of(file) is None:
            logger.warning("%s is no image, and is left out.", file)
            return
        found = scans.scans_in(file, self.frame.dimensions, self.frame.channels)
        yield from (found[first : first + _SCANS_AT_ONCE] for first in range(0, len(found), _SCANS_AT_ONCE))

    def predict(self, batch: Any) -> dict[str, Any]:
        """`batch` is one image, an array or a list of images, or a dict with such an array under `images`."""
        form = self.frame.dimensions, self.frame.channels
        if isinstance(batch, Mapping):
            batch = scans.stacked("The input", scans.array_in(batch, "images", "The input"), form[0])
        elif not (isinstance(batch, list) and batch):
            batch = scans.one_or_many("The input", np.asarray(batch), *form)
        elif not isinstance(batch[0], scans.Scan):
            batch = [
                scans.stacked(f"Input {index}", np.asarray(each)[None], form[0])[0] for index, each in enumerate(batch)
            ]
        chances = self.logits(self.framed(batch)).softmax(1).numpy()
        columns = {f"probability_{name}": each for name, each in zip(self.classes, chances.T, strict=True)}
        return {"prediction": [self.classes[each] for each in chances.argmax(1)]} | columns


@dataclass(frozen=True)
class Segmented:
    source: Path
    labels: np.ndarray
    """[sample, *space]"""

    def save(self, path: Path) -> None:
        single, is_nifti = len(self.labels) == 1, scans.ending_of(self.source) in scans.NIFTI
        if path.suffix in (".nii", ".gz") and is_nifti:
            import nibabel

            source = scans.open_nifti(self.source)[0]
            volume = nibabel.Nifti1Image(self.labels[0], source.affine, dtype=self.labels.dtype)
            volume.header.set_xyzt_units(source.header.get_xyzt_units()[0])
            path.write_bytes(gzip.compress(volume.to_bytes(), mtime=0) if path.suffix == ".gz" else volume.to_bytes())
        elif path.suffix == ".png" and single and self.labels.ndim == 3:
            write_pixels(path, Pixels(self.labels[0][..., None]))
        elif path.suffix == ".npy":
            np.save(path, self.labels[0] if single and scans.ending_of(self.source) != ".npz" else self.labels)
        else:
            raise sdk.InputError(
                f"The labels of {self.source} do not suit a {path.suffix} file. Name a .npy, or a folder."
            )

    def summary(self) -> dict[str, Any]:
        classes, counts = np.unique(self.labels, return_counts=True)
        return {
            f"share_{name}": count / self.labels.size
            for name, count in zip(classes.tolist(), counts.tolist(), strict=True)
        }


class Segmenter(Steerable, sdk.FileModel):
    WRITES = (".png", ".npy", ".nii", ".gz")

    def ending_for(self, file: Path) -> str:
        endings = {".npy": ".npy", ".npz": ".npy", ".nii": ".nii", ".nii.gz": ".gz"}
        return endings.get(scans.ending_of(file) or "", ".png")

    def inputs_among(self, files: list[Path]) -> list[Path]:
        if not (found := [each for each in files if scans.ending_of(each) and not holds_labels(each)]):
            raise sdk.InputError(f"{files[0]} is no image to segment. Give images, NIfTI volumes or arrays.")
        return found

    def predict(self, file: Path) -> Segmented:
        values, found = np.array(self.classes, np.min_scalar_type(max(self.classes))), []
        for scan in scans.scans_in(file, self.frame.dimensions, self.frame.channels):
            logits = self.logits(self.framed([scan]))[0]
            found.append(values[self.frame.best_outward(logits, scan.values.shape[1:], scan.extent())])
        mirrored = scans.ending_of(file) in scans.NIFTI and scans.open_nifti(file)[1]
        return Segmented(file, np.stack(found)[:, ::-1] if mirrored else np.stack(found))
