"""A job's scans in the network's frame, with the index of each label."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.image.steerable.frame import Frame
from raykiln.kinds.image.steerable.labelled import LABEL_FOLDER, Entry, Labelled, class_under, entries_of, known_class
from raykiln.kinds.image.steerable.scans import MOST_VALUES
from raykiln.kinds.image.steerable.settings import SteerableJob

_SURVEYED, _MOST_SEGMENTS = 64, 128
_LARGEST_SIZE = {(2, False): 64, (3, False): 16, (2, True): 128, (3, True): 32}
"""Of `data.size: auto`, by the dimensions and whether the model segments."""


@dataclass(frozen=True)
class Split:
    images: np.ndarray
    """[sample, channel, *space], in the frame."""
    labels: list[Any]
    """A class, or an array of them at the scan's own size."""
    extents: list[np.ndarray]
    names: list[str]

    @classmethod
    def of(cls, found: Iterable[Labelled], frame: Frame, segments: bool) -> "Split":
        rows, looks = [], dict[int, tuple[bytes, str]]()
        for scan, label, colours in found:
            for number, colour in colours:
                if (first := looks.setdefault(number, (colour, scan.name)))[0] != colour:
                    found_in = f"The masks of {first[1]} and {scan.name} give the number {number} different colours"
                    raise sdk.InputError(f"{found_in}. Save all the masks with one palette, or in grey.")
            if isinstance(label, np.ndarray) != segments:
                wanted = "a label for each pixel" if segments else "one class for each image"
                raise sdk.InputError(f"{scan.name} lacks what this model needs: {wanted}. Label all alike.")
            rows.append((frame.inward(scan).numpy(), label, scan.extent(), scan.name))
        if not rows:
            raise sdk.InputError("There is no image among the files. Give folders by class, or a .npz file.")
        images, labels, extents, names = map(list, zip(*rows, strict=True))
        return cls(np.stack(images), labels, extents, names)

    def where(self, chosen: np.ndarray) -> "Split":
        lists: Any = (
            [each[index] for index in np.flatnonzero(chosen)] for each in (self.labels, self.extents, self.names)
        )
        return Split(self.images[chosen], *lists)

    def indices(self, classes: Sequence[Any]) -> list[Any]:
        """The labels, as places in `classes`."""
        places, found = {str(each): index for index, each in enumerate(classes)}, []
        for name, label in zip(self.names, self.labels, strict=True):
            present, which = np.unique(label, return_inverse=True)
            if unknown := [each for each in map(str, present) if each not in places]:
                advice = f"Its classes are {', '.join(list(places)[:10])}{', …' * (len(places) > 10)}."
                raise sdk.InputError(f"{name} has the class {unknown[0]}, which the training set lacks. {advice}")
            found.append(np.array([places[str(each)] for each in present], np.int32)[which.reshape(np.shape(label))])
        return found

    def targets(self, classes: Sequence[Any], frame: Frame) -> np.ndarray:
        """The indices in the frame."""
        pairs = zip(self.indices(classes), self.extents, strict=True)
        return np.stack([frame.labels_inward(each, extent) if each.ndim else each for each, extent in pairs])


@dataclass(frozen=True)
class Dataset:
    frame: Frame
    classes: list[Any]
    segments: bool
    splits: dict[str, Split]


def _entries(job: SteerableJob, key: str, classes: Sequence[Any] = (), dimensions: int | None = None) -> list[Entry]:
    patterns, dimensions = getattr(job.data, key), dimensions if job.data.dimensions == "auto" else job.data.dimensions
    files = {file: pattern for pattern in patterns for file in sdk.match_files([pattern], f"data.{key}")}
    class_of = known_class(classes, files) if classes else lambda file: class_under(files[file], file)
    if not (entries := list(entries_of(files, dimensions, class_of))):
        raise sdk.InputError(f"{patterns[0]} has only labels. Name the folder that holds both images and labels.")
    return entries


def _frame(job: SteerableJob, entries: list[Entry], warnings: list[str]) -> tuple[Frame, bool]:
    surveyed = [entries[index]() for index in np.unique(np.linspace(0, len(entries) - 1, _SURVEYED, dtype=int))]
    scans, segments = [each.scan for each in surveyed], isinstance(surveyed[0].label, np.ndarray)
    usual = max(4, round(np.median([each.extent().max() for each in scans])))
    size = min(usual, _LARGEST_SIZE[scans[0].values.ndim - 1, segments]) if job.data.size == "auto" else job.data.size
    if job.data.size == "auto" and usual > 2 * size:
        warnings.append(
            f"The images are shrunk from about {usual} to {size} a side. Raise data.size if detail matters."
        )
    frame = Frame.of(scans, size)
    if len(entries) * frame.channels * size**frame.dimensions > MOST_VALUES:
        found = f"{len(entries):,} images of {size} a side are over the limit of {MOST_VALUES:,} values"
        raise sdk.InputError.at("data.size", f"{found}. Lower it, or give fewer.")
    return frame, segments


def _classes(train: Split, segments: bool) -> list[Any]:
    found = {each for label in train.labels for each in np.unique(label).tolist()}
    if len(found) < 2:
        advice = "Name a folder with a folder for each class, or with images and labels to segment."
        raise sdk.InputError(f"{train.names[0]} and all the others have the class {found.pop()}. {advice}")
    # One class may well be "mask", beside "no mask".
    if len(found) == 2 and (
        names := [each for each in map(str, found) if LABEL_FOLDER.fullmatch(each) and each != "mask"]
    ):
        advice = "To segment, put the images into images/ and their masks into labels/, under the same names."
        raise sdk.InputError(f"The folder {names[0]} would be taken for a class. {advice} To classify, rename it.")
    if segments and len(found) > _MOST_SEGMENTS:
        advice = "Number the classes, and not the objects, and save the labels without smoothing."
        raise sdk.InputError(f"The labels have {len(found):,} values, and the limit is {_MOST_SEGMENTS}. {advice}")
    return sorted(found if len(set(map(type, found))) == 1 else set(map(str, found)))


def preflight(job: SteerableJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    from raykiln.kinds.image.steerable.kind import check

    warnings = list(check(job, workers).warnings)
    with sdk.blaming("data.train", but=("data.",)):
        frame, segments = _frame(job, entries := _entries(job, "train"), warnings)
        splits = {"train": Split.of((each() for each in entries), frame, segments)}
        classes = _classes(splits["train"], segments)
    levels, width = job.model.levels_for(frame.size, frame.dimensions), job.model.width_for(frame.dimensions)
    for key in filter(functools.partial(getattr, job.data), ("val", "test")):
        with sdk.blaming(f"data.{key}"):
            splits[key] = Split.of((each() for each in _entries(job, key, classes, frame.dimensions)), frame, segments)
            splits[key].indices(classes)
    if not job.data.val:
        whole = splits["train"]
        held = sdk.hold_out(
            len(whole.names), job.data.val_fraction, strata=None if segments else whole.indices(classes)
        )
        if not held.any():
            raise sdk.InputError.at("data.train", "has too few images to hold one out. Give more, or data.val.")
        splits |= {"train": whole.where(~held), "val": whole.where(held)}
    facts: dict[str, Any] = {f"{key}_images": len(each.names) for key, each in splits.items()}
    facts |= {"task": "segment" if segments else "classify", "size": " x ".join([str(frame.size)] * frame.dimensions)}
    facts |= {"channels": frame.channels, "classes": len(classes), "levels": levels}
    facts["steps"] = job.train.steps_over(facts["train_images"])
    job.optimizer.require_warmup_within(facts["steps"])
    elements = 5 * width * math.prod(splits["train"].images.shape[2:]) * job.train.batch // workers
    return sdk.Prepared(sdk.Plan(facts, tuple(warnings), elements), data=Dataset(frame, classes, segments, splits))
