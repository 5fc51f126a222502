"""Find the scans of a data set and their labels. It reads a file only when its scan is asked for."""

import functools
import glob
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raykiln import sdk
from raykiln.kinds.image.steerable.scans import MOST_VALUES, Scan, array_in, ending_of, read_scan, stacked

_LABEL_FOLDERS = {"images": ("labels", "masks"), "imagesTr": ("labelsTr",), "imagesTs": ("labelsTs",)}
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


class Labelled(NamedTuple):
    scan: Scan
    label: Any
    """A class, or for a segmenter an array of them."""


Entry = Callable[[], Labelled]


def holds_labels(file: Path) -> bool:
    return any(
        file.parent.name in names and file.parent.with_name(each).is_dir() for each, names in _LABEL_FOLDERS.items()
    )


def _stem(file: Path) -> str:
    return file.name[: -len(ending_of(file) or "") or None]


def label_folder(file: Path) -> Path | None:
    folders = (file.parent.with_name(each) for each in _LABEL_FOLDERS.get(file.parent.name, ()))
    return next(filter(Path.is_dir, folders), None)


def _with_mask(file: Path, folder: Path, dimensions: int | None) -> Labelled:
    masks = [
        each for each in folder.glob(f"{glob.escape(_stem(file))}.*") if ending_of(each) and _stem(each) == _stem(file)
    ]
    if len(masks) != 1:
        raise sdk.InputError(f"{file} has {len(masks)} files of its name in {folder}. Give it one, with its labels.")
    if ending_of(masks[0]) in (".jpg", ".jpeg"):
        raise sdk.InputError(f"{masks[0]} is a JPEG, which has blurred its labels. Save them as a PNG.")
    scan = read_scan(file, dimensions)
    values = read_scan(masks[0], scan.values.ndim - 1, labels=True).values
    if (values != values[:1]).any():
        raise sdk.InputError(f"{masks[0]} is in colour. Save a number for each class, in grey or with a palette.")
    return Labelled(scan, _as_mask(values[0], scan, masks[0]))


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


def entries_of(file: Path, dimensions: int | None, class_of: Callable[[Path], Any]) -> list[Entry]:
    if ending_of(file) == ".npz":
        return _of_archive(file, dimensions)
    if ending_of(file) is None or holds_labels(file):
        return []
    if folder := label_folder(file):
        return [functools.partial(_with_mask, file, folder, dimensions)]
    return [functools.partial(_in_class, file, class_of(file), dimensions)]


def known_class(classes: Collection[Any], file: Path) -> Any:
    """By the nearest folder above the file that is named after one."""
    by_name = {str(each): each for each in classes}
    return next((by_name[each.name] for each in file.absolute().parents if each.name in by_name), file.parent.name)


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
    for root in (
        Path(each) for pattern in patterns if "*" not in pattern for each in glob.glob(pattern) if os.path.isdir(each)
    ):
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
