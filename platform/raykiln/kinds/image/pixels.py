"""Read and write the pixels of image files, at their full depth."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from raykiln import sdk

MOST_PIXELS = 25_000_000
ENDINGS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm")
_DAMAGE = (OSError, ValueError, SyntaxError, RuntimeError, EOFError)


class Pixels(NamedTuple):
    values: np.ndarray
    """[row, column, channel], of the file's own type."""
    alpha: np.ndarray | None = None


def white_of(values: np.ndarray) -> int | None:
    """The greatest value of 8 or 16 bits. Other types have none."""
    return int(np.iinfo(values.dtype).max) if values.dtype in (np.uint8, np.uint16) else None


def as_floats(values: np.ndarray) -> np.ndarray:
    """8 and 16 bits become 0 to 1, so that a picture is the same at either depth."""
    return np.divide(values, white_of(values) or 1, dtype=np.float32)


def size_of(file: Path) -> tuple[int, int]:
    """The rows and columns as they are stored, from the header alone."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(file) as image,
        ):
            (columns, rows), found = image.size, f"{image.width:,} x {image.height:,} pixels"
            if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":  # A phone's JPEG has previews.
                raise sdk.InputError(f"{file} holds {frames} images. Save one alone, or a volume as .npy or NIfTI.")
    except Image.DecompressionBombError:
        rows, columns, found = MOST_PIXELS, 2, "too many pixels"
    except _DAMAGE as error:
        raise _damaged(file, error) from None
    if rows * columns > MOST_PIXELS:
        raise sdk.InputError(f"{file} has {found}, and the limit is {MOST_PIXELS:,}. Shrink or crop it.")
    return rows, columns


def read_pixels(file: Path, *, indices: bool = False) -> Pixels:
    """Turned as its EXIF says. A palette gives its colours, or with `indices` their numbers."""
    size_of(file)
    try:
        with Image.open(file) as stored:
            bits = getattr(stored, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())
            is_deep = len(stored.getbands()) > 1 and (
                16 in bits or any(";16B" in str(each.args) for each in stored.tile)
            )
            values = _deep_colour(file, stored) if is_deep else _shallow(sdk.open_image(file), indices)
    except _DAMAGE as error:
        raise _damaged(file, error) from None
    return Pixels(values[..., :-1], values[..., -1]) if values.shape[-1] in (2, 4) else Pixels(values)


def _shallow(image: Image.Image, indices: bool) -> np.ndarray:
    if image.mode[0] in "IF" or (indices and image.mode == "P"):
        values = np.asarray(image)
        return np.atleast_3d(values.astype(values.dtype.newbyteorder("=")))
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image.convert(mode)))


def _deep_colour(file: Path, stored: Image.Image) -> np.ndarray:
    """Pillow would keep only 8 of each channel's 16 bits."""
    import imagecodecs

    values, planes = imagecodecs.imread(file), []
    for channel in values if len(values) <= 4 < values.shape[-1] else np.moveaxis(values, -1, 0):
        plane = Image.fromarray(np.ascontiguousarray(channel))
        plane.getexif()[ExifTags.Base.Orientation] = stored.getexif().get(ExifTags.Base.Orientation, 1)
        planes.append(np.asarray(ImageOps.exif_transpose(plane)))
    return np.stack(planes, -1)


def _damaged(file: Path, error: Exception) -> Exception:
    return sdk.InputError(f"{file} cannot be read as an image: {error}. Save it again, or leave it out.")


def write_pixels(path: Path, pixels: Pixels) -> None:
    """A .png takes 8 or 16 bits, and a .tif any type."""
    import imagecodecs

    values = pixels.values if pixels.alpha is None else np.dstack([pixels.values, pixels.alpha])
    if values.shape[-1] > 4 or (pixels.alpha is None and values.shape[-1] in (2, 4)):
        raise sdk.InputError(f"{values.shape[-1]} channels make no picture. Name an output that ends in .npy.")
    imagecodecs.imwrite(path, np.ascontiguousarray(values[..., 0] if values.shape[-1] == 1 else values))
