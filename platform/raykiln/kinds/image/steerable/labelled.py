"""Find the scans of a data set and their labels. It reads a file only when its scan is asked for."""

import collections
import functools
import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raykiln import sdk
from raykiln.kinds.image.pixels import ENDINGS, read_pixels
from raykiln.kinds.image.steerable.scans import MOST_VALUES, Scan, array_in, ending_of, read_scan, stacked

_IMAGE_FOLDER = re.compile(r"(?:image|img)s?(tr|ts)?", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"(?:label|mask|annotation|segmentation)s?(tr|ts)?", re.IGNORECASE)
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


class Labelled(NamedTuple):
    scan: Scan
    label: Any
    """A class, or for a segmenter an array of them."""
    colours: tuple[tuple[int, bytes], ...] = ()
    """Of a mask in an image file: how each of its numbers looks."""


Entry = Callable[[], Labelled]


def _twin(file: Path, own: re.Pattern[str], other: re.Pattern[str]) -> Path | None:
    """The folder like the file's, with one name of the `other` sort in place of its `own`."""
    for folder in (file := file.absolute()).parents:
        if named := own.fullmatch(folder.name):
            beside = (
                each
                for each in sorted(folder.parent.iterdir())
                if (match := other.fullmatch(each.name)) and match[1] == named[1]
            )
            if found := next(filter(Path.is_dir, (each / file.parent.relative_to(folder) for each in beside)), None):
                return found
    return None


def holds_labels(file: Path) -> bool:
    return _twin(file, LABEL_FOLDER, _IMAGE_FOLDER) is not None


def _stem(file: Path) -> str:
    return file.name[: -len(ending_of(file) or "") or None]


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    found = collections.defaultdict(list)
    for each in filter(ending_of, folder.iterdir()):
        found[_stem(each)].append(each)
    return found


def _with_mask(file: Path, folder: Path, masks: Sequence[Path], dimensions: int | None) -> Labelled:
    if len(masks) != 1:
        raise sdk.InputError(f"{file} has {len(masks)} files of its name in {folder}. Give it one, with its labels.")
    if ending_of(masks[0]) in (".jpg", ".jpeg"):
        raise sdk.InputError(f"{masks[0]} is a JPEG, which has blurred its labels. Save them as a PNG.")
    scan = read_scan(file, dimensions)
    values = read_scan(masks[0], scan.values.ndim - 1, labels_of=file).values
    if (values != values[:1]).any():
        raise sdk.InputError(f"{masks[0]} is in colour. Save a number for each class, in grey or with a palette.")
    mask, colours = _as_mask(values[0], scan, masks[0]), {}
    if ending_of(masks[0]) in ENDINGS:
        shown = read_pixels(masks[0]).values.reshape(mask.size, -1)
        numbers, places = np.unique(mask, return_index=True)
        colours = {
            int(number): np.resize(each, 3).astype(float).tobytes()
            for number, each in zip(numbers, shown[places], strict=True)
        }
    return Labelled(scan, mask, tuple(colours.items()))


def _as_mask(values: np.ndarray, scan: Scan, source: object) -> np.ndarray:
    if values.shape != scan.values.shape[1:]:
        sizes = f"{source} has labels of {list(values.shape)}, and {scan.name} is {list(scan.values.shape[1:])}"
        raise sdk.InputError(f"{sizes}. Give one label for each image, or one for each of its pixels.")
    if values.dtype.kind not in "biuf" or not ((values >= 0) & (values < 2**16) & (values % 1 == 0)).all():
        raise sdk.InputError(f"{source} has labels that are not whole numbers from 0 to 65,535. Number the classes.")
    return values.astype(np.uint16)


def _of_archive(file: Path, dimensions: int | None) -> list[Entry]:
    arrays = sdk.read_arrays(file, MOST_VALUES)
    images, labels = (array_in(arrays, name, file) for name in ("images", "labels"))
    scans = stacked(str(file), images, dimensions)
    if labels.shape[:1] != images.shape[:1]:
        raise sdk.InputError(
            f"{file} has {len(images):,} images, and labels of {list(labels.shape)}. Give one for each."
        )
    if labels.ndim == 2 and labels.shape[1] > 1:
        raise sdk.InputError(
            f"{file} has labels of {list(labels.shape)}. Give one class for each image, as labels.argmax(1)."
        )
    if labels.size > len(labels):
        masks = labels.reshape(len(labels), *(each for each in labels.shape[1:] if each > 1))
        return [
            functools.partial(Labelled, scan, _as_mask(each, scan, file))
            for scan, each in zip(scans, masks, strict=True)
        ]
    if labels.dtype.kind == "f" and not (labels % 1 == 0).all():
        raise sdk.InputError(f"{file} has labels that are not whole numbers. Give classes, as numbers or as text.")
    classes = labels.ravel().astype(str if labels.dtype.kind in "SU" else int).tolist()
    return [functools.partial(Labelled, *each) for each in zip(scans, classes, strict=True)]


def _in_class(file: Path, name: Any, dimensions: int | None) -> Labelled:
    return Labelled(read_scan(file, dimensions), name)


def entries_of(files: Iterable[Path], dimensions: int | None, class_of: Callable[[Path], Any]) -> Iterator[Entry]:
    masks_in = functools.cache(_by_stem)
    for file in files:
        if ending_of(file) == ".npz":
            yield from _of_archive(file, dimensions)
        elif ending_of(file) is None or holds_labels(file):
            continue
        elif folder := _twin(file, _IMAGE_FOLDER, LABEL_FOLDER):
            yield functools.partial(_with_mask, file, folder, masks_in(folder)[_stem(file)], dimensions)
        else:
            yield functools.partial(_in_class, file, class_of(file), dimensions)


def known_class(classes: Collection[Any], files: Collection[Path]) -> Callable[[Path], Any]:
    """A file's class is a folder of that name: the first below all the `files`, or else the nearest above."""
    by_name = {str(each): each for each in classes}
    root = Path(os.path.commonpath([each.absolute().parent for each in files]))

    def class_of(file: Path) -> Any:
        names = *file.absolute().parent.relative_to(root).parts, *reversed(root.parts)
        return next((by_name[each] for each in names if each in by_name), file.parent.name)

    return class_of


def class_under(pattern: str, file: Path) -> str:
    """Of a named folder, the one inside it that holds the file, however deep."""
    roots = [] if glob.has_magic(pattern.replace("[[]", "")) else list(filter(os.path.isdir, glob.glob(pattern)))
    return file.relative_to(roots[0]).parts[0] if roots and file.parent != Path(roots[0]) else file.parent.name


def check_folders(patterns: Sequence[str], key: str) -> tuple[int, list[str]]:
    """The number of files with scans, and warnings. It opens none."""
    files = sdk.match_files(patterns, key)
    others = [each for each in files if not ending_of(each) and each.name not in ("Thumbs.db", "desktop.ini")]
    if not (scans := [each for each in files if ending_of(each)]):
        advice = "Give images such as .png and .jpg, volumes in .nii or .nii.gz, or arrays in .npy or .npz."
        raise sdk.InputError.at(key, f"{files[0]} is no image. {advice}")
    held = {folder for each in scans for folder in each.parents}
    named = (Path(each) for pattern in patterns if "*" not in pattern for each in glob.glob(pattern))
    for root in filter(Path.is_dir, named):
        folders = sorted(each for each in root.iterdir() if each.is_dir() and not each.name.startswith((".", "__")))
        if key == "data.train" and (empty := [each for each in folders if each not in held]):
            raise sdk.InputError.at(key, f"{empty[0]} holds no image. Add some, or remove the folder.")
        if len(splits := [each for each in folders if each.name.lower() in _SPLITS]) > 1:
            raise sdk.InputError.at(
                key, f"{root} holds the splits {splits[0].name} and {splits[1].name}. Name one of them."
            )
        if folders and (loose := [each for each in scans if each.parent == root and ending_of(each) != ".npz"]):
            raise sdk.InputError.at(key, f"{loose[0]} lies in no class's folder. Move it into one.")
    return len(scans), [
        f"{key} has {len(others):,} files that are no images, and are left out, such as {each.name}."
        for each in others[:1]
    ]
