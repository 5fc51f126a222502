"""Read and write the pixels of image files, at their full depth."""

import contextlib
import math
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from raykiln import sdk

MOST_PIXELS = 25_000_000
TIFF = (".tif", ".tiff")
ENDINGS = (".png", ".jpg", ".jpeg", *TIFF, ".bmp", ".gif", ".webp", ".pgm", ".ppm")
_DAMAGE = (OSError, ValueError, SyntaxError, RuntimeError, EOFError, IndexError, struct.error)
_NO_DATA_TAG = 42113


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


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """A TIFF's page, or else Pillow's image, with only its header read. It must be within the limits."""
    import tifffile

    limit = f"and the limit is {MOST_PIXELS:,}. Shrink or crop it."
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning))
            if file.suffix.lower() in TIFF:
                pages: Any = stack.enter_context(tifffile.TiffFile(file)).pages
                image, frames = pages[0], sum(not each.is_reduced for each in pages) * pages[0].imagedepth
                size = image.imagewidth, image.imagelength * math.ceil(image.samplesperpixel / 16)
            else:
                image = stack.enter_context(Image.open(file))
                # A phone's photograph has previews as further frames.
                size, frames = image.size, 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            if math.prod(size) > MOST_PIXELS:
                raise sdk.InputError(f"{file} has {size[0]:,} x {size[1]:,} pixels, {limit}")
            if frames > 1:
                raise sdk.InputError(f"{file} holds {frames} images. Save one alone, or a volume as .npy or NIfTI.")
            yield image
    except Image.DecompressionBombError:
        raise sdk.InputError(f"{file} has too many pixels, {limit}") from None
    except _DAMAGE as error:
        raise sdk.InputError(f"{file} cannot be read as an image: {error}. Save it again, or leave it out.") from None


def pixels_in(file: Path) -> int:
    """From the header alone."""
    with _opened(file) as image:
        return int(math.prod(image.size) if isinstance(image, Image.Image) else image.imagewidth * image.imagelength)


def read_pixels(file: Path, *, indices: bool = False) -> Pixels:
    """Turned as its EXIF says. A palette gives its colours, or with `indices` their numbers."""
    with _opened(file) as image:
        if isinstance(image, ImageFile.ImageFile):
            if image.format == "PNG" and len(image.getbands()) > 1 and ";16" in str(image.tile[0].args):
                import imagecodecs  # Pillow would keep only 8 of each channel's 16 bits.

                orientation = image.getexif().get(ExifTags.Base.Orientation)
                return _apart(_upright(imagecodecs.png_decode(file.read_bytes()), orientation))
            if image.format == "PPM" and image.mode == "RGB" and image.tile[0].args not in ("RGB", ("RGB", 255)):
                return _of_ppm(file, image)
        elif image.photometric.name in ("MINISBLACK", "RGB") and image.bitspersample >= 8:
            return _of_bands(image)
        return _apart(_of_pillow(sdk.open_image(file), indices))


def _apart(values: np.ndarray) -> Pixels:
    return Pixels(values[..., :-1], values[..., -1]) if values.shape[-1] in (2, 4) else Pixels(values)


def _of_pillow(image: Image.Image, indices: bool) -> np.ndarray:
    if image.mode[0] == "I":  # Outside a TIFF, that is 16 bits.
        return np.atleast_3d(np.asarray(image).astype(np.uint16))
    if indices and image.mode == "P":
        return np.atleast_3d(np.asarray(image))
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image.convert(mode)))


def _of_ppm(file: Path, image: Any) -> Pixels:
    """One whose white is not 255, as a raw photograph's converter writes it. Pillow would round it to 8 bits."""
    codec, _, offset, (_, white) = image.tile[0]
    if codec == "ppm_plain":
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", file.read_bytes()[offset:]), np.int64, sep=" ")
    else:
        values = np.fromfile(file, ">u2" if white > 255 else "u1", 3 * math.prod(image.size), offset=offset)
    if ((values < 0) | (values > white)).any():
        raise ValueError(f"it has a value outside 0 to {white}")
    return Pixels(np.rint(values.reshape(image.height, image.width, 3) * (65535 / white)).astype(np.uint16))


def _of_bands(page: Any) -> Pixels:
    """A TIFF may hold any number of bands, of any type. A further band is transparency only if the file says so."""
    values = np.moveaxis(page.asarray(), 0, -1) if page.axes.startswith("S") else np.atleast_3d(page.asarray())
    values, alpha = _upright(values, page.tags.valueof(ExifTags.Base.Orientation)), None
    if page.extrasamples and page.extrasamples[-1]:
        values, alpha = values[..., :-1], values[..., -1]
    if (no_data := page.tags.valueof(_NO_DATA_TAG)) is None:
        return Pixels(values, alpha)
    known = (values != np.float64(no_data).astype(np.promote_types(values.dtype, np.float32))).any(-1)
    if white := white_of(values):
        return Pixels(values, np.where(known, white if alpha is None else alpha, 0).astype(values.dtype))
    return Pixels(np.where(known[..., None], values, np.float32("nan")), alpha)


def _upright(values: np.ndarray, orientation: int | None) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def write_pixels(path: Path, pixels: Pixels) -> None:
    """A .png takes 8 or 16 bits in grey or colour, and a .tif any bands."""
    import imagecodecs
    import tifffile

    bands, has_alpha = pixels.values.shape[-1], pixels.alpha is not None
    values = pixels.values if pixels.alpha is None else np.dstack([pixels.values, pixels.alpha])
    values = np.ascontiguousarray(values[..., 0] if values.shape[-1] == 1 else values)
    if path.suffix in TIFF:
        extra = [0] * (bands - 1) * (bands != 3) + [2] * has_alpha
        layout = "contig" if values.ndim == 3 else None
        tifffile.imwrite(
            path, values, photometric="rgb" if bands == 3 else "minisblack", planarconfig=layout, extrasamples=extra
        )
    elif bands in (1, 3):
        imagecodecs.imwrite(path, values)
    else:
        raise sdk.InputError(f"{bands} channels make no picture. Name an output that ends in .tif or .npy.")
