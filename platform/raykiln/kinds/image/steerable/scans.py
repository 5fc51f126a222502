"""Read images and volumes, which this kind calls scans, from image files, arrays and NIfTI files."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raykiln import sdk
from raykiln.kinds.image.pixels import ENDINGS, as_floats, read_pixels

NIFTI = (".nii", ".nii.gz")
MOST_VALUES = 1 << 30
_MOST_VOXELS, _MOST_COLOURS = 1 << 28, 4


class Scan(NamedTuple):
    name: str
    values: np.ndarray
    """[channel, *space]"""
    spacing: tuple[float, ...] | None = None
    """A voxel's sides, where they are known."""

    def extent(self) -> np.ndarray:
        """Along each axis, in units of the shortest side of a voxel."""
        return np.asarray(
            np.array(self.values.shape[1:]) * (np.divide(self.spacing, min(self.spacing)) if self.spacing else 1)
        )


def ending_of(file: Path) -> str | None:
    """None for a file that holds no scan."""
    return next((each for each in (*ENDINGS, *NIFTI, ".npy", ".npz") if file.name.lower().endswith(each)), None)


def open_nifti(file: Path) -> tuple[Any, bool]:
    """With whether its axes are left-handed. Such a volume is read mirrored, so that left stays left."""
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        volume: Any = nibabel.load(file)
    except (ImageFileError, HeaderDataError, OSError, EOFError, zlib.error) as error:
        raise _damaged(file, error) from None
    if not 3 <= len(volume.shape) <= 4 or volume.get_data_dtype().kind not in "biuf":
        found = f"{volume.get_data_dtype()} {list(volume.shape)}"
        raise sdk.InputError(f"{file} holds {found}. Give real numbers as [x, y, z], or [x, y, z, channel].")
    if (count := math.prod(volume.shape)) > _MOST_VOXELS:
        raise sdk.InputError(f"{file} has {count:,} voxels, and the limit is {_MOST_VOXELS:,}. Shrink or crop it.")
    return volume, bool(np.linalg.det(volume.affine) < 0)


def _damaged(file: Path, error: Exception) -> Exception:
    return sdk.InputError(f"{file} cannot be read as a NIfTI volume: {str(error).splitlines()[0]}. Save it again.")


def _of_nifti(file: Path, image: Path | None) -> Scan:
    from nibabel import orientations

    volume, mirrored = open_nifti(file)
    try:
        if image and ending_of(image) in NIFTI:
            other, mirrored = open_nifti(image)
            axes = (orientations.io_orientation(each.affine) for each in (volume, other))
            volume = volume.as_reoriented(orientations.ornt_transform(*axes))
            if not np.allclose(volume.affine, other.affine, atol=0.1 * min(other.header.get_zooms()[:3])):
                raise sdk.InputError(f"{file} lies elsewhere in space than {image}. Save it with the image's affine.")
        values = volume.get_fdata(dtype=np.float32).reshape(*volume.shape[:3], -1)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise _damaged(file, error) from None
    spacing = tuple(float(each) or 1.0 for each in volume.header.get_zooms()[:3])
    return Scan(str(file), np.moveaxis(values[::-1] if mirrored else values, -1, 0), spacing)


def read_scan(file: Path, dimensions: int | None, *, labels_of: Path | None = None) -> Scan:
    """The one in an image, NIfTI or .npy file. `labels_of` is the image whose mask it is."""
    if (ending := ending_of(file)) in NIFTI:
        return _of_nifti(file, labels_of)
    if ending == ".npy":
        [scan] = stacked(str(file), sdk.read_arrays(file, _MOST_VOXELS)[file.stem][None], dimensions)
        return scan._replace(name=str(file))
    values, alpha = read_pixels(file, indices=bool(labels_of))
    if alpha is not None and not labels_of:  # On grey, both dark and light drawings show.
        values = 0.5 + (as_floats(values) - 0.5) * as_floats(alpha)[..., None]
    return Scan(str(file), np.moveaxis(values, -1, 0))


def stacked(source: str, images: np.ndarray, dimensions: int | None) -> list[Scan]:
    """Of [sample, *space], with an axis of channels last or, if it is the shorter, second."""
    shape, found = images.shape[1:], f"{source} has images of {images.dtype} {list(images.shape)}"
    if dimensions is None:
        dimensions = 2 if len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[-1]) <= _MOST_COLOURS) else 3
        if dimensions == len(shape) == 3 and 2 * min(shape[0], shape[-1]) < shape[1]:
            raise sdk.InputError(f"{found}: thin volumes, or images of many channels. Set data.dimensions to 3 or 2.")
    if images.dtype.kind not in "biuf" or len(shape) - dimensions not in (0, 1) or not images.size:
        space = "rows, columns" if dimensions == 2 or len(shape) < 3 else "x, y, z"
        raise sdk.InputError(f"{found}. Give real numbers as [samples, {space}], or [samples, {space}, channels].")
    if len(shape) == dimensions:
        images = images[:, None]
    elif shape[-1] <= shape[0]:
        images = np.moveaxis(images, -1, 1)
    return [Scan(f"{source}, image {index}", each) for index, each in enumerate(images)]


def array_in(arrays: Mapping[str, np.ndarray], name: str, source: object) -> np.ndarray:
    if name not in arrays:
        advice = "Save them as in numpy.savez(file, images=…, labels=…)."
        raise sdk.InputError(f"{source} has no array {name!r}, only {', '.join(arrays) or 'none'}. {advice}")
    return np.asarray(arrays[name])


def scans_in(file: Path, dimensions: int, channels: int) -> list[Scan]:
    """For a model that knows what it takes."""
    if (ending := ending_of(file)) == ".npz":
        return stacked(str(file), array_in(sdk.read_arrays(file, MOST_VALUES), "images", file), dimensions)
    if ending == ".npy":
        return one_or_many(str(file), sdk.read_arrays(file, MOST_VALUES)[file.stem], dimensions, channels)
    return [read_scan(file, dimensions)]


def one_or_many(source: str, array: np.ndarray, dimensions: int, channels: int) -> list[Scan]:
    likely = (1, 3) if dimensions == 2 and channels in (1, 3) else (channels,)
    has_channels = array.ndim == dimensions + 1 and (array.shape[-1] in likely or array.shape[0] == channels > 1)
    return stacked(source, array[None] if has_channels or array.ndim == dimensions else array, dimensions)
