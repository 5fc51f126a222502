"""Read image files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from raykiln.errors import InputError


def open_image(file: Path) -> Image.Image:
    """Decoded, and turned as a photograph's EXIF orientation says."""
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}. Save it again, or leave it out.") from None


def as_rgb(image: Image.Image) -> Image.Image:
    """With 8 bits a channel, and white where it is transparent."""
    if image.mode.startswith("I;16"):
        # Pillow would clip at 255. A root leaves 64 shades even to a scan that uses only 12 of the bits.
        image = Image.fromarray(np.sqrt(np.asarray(image)).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
