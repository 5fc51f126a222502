"""Image files as people save them."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from raykiln.errors import InputError
from raykiln.kinds.image.pixels import Pixels, as_floats, read_pixels, write_pixels

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 3), np.uint8)
INDICES = np.arange(35, dtype=np.uint8).reshape(5, 7) % 6
RGB, DEEP = COLOURS[INDICES], np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)


def with_palette():
    (image := Image.fromarray(INDICES)).putpalette(COLOURS.tobytes())
    return image


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.gif", "a.tif"])
def test_a_palette_gives_its_colours_or_its_indices(tmp_path, name):
    with_palette().save(tmp_path / name)
    assert (read_pixels(tmp_path / name).values == RGB).all()
    assert (read_pixels(tmp_path / name, indices=True).values[..., 0] == INDICES).all()


def test_transparency_is_kept_apart_from_the_colours(tmp_path):
    with_palette().save(tmp_path / "keyed.png", transparency=2)
    Image.fromarray(np.dstack([RGB, 255 * (INDICES != 2).astype(np.uint8)])).save(tmp_path / "alpha.png")
    for values, alpha in map(read_pixels, tmp_path.glob("*.png")):
        assert (values == RGB).all() and ((alpha == 0) == (INDICES == 2)).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("alpha", [None, DEEP[..., 0]], ids=["opaque", "alpha"])
def test_sixteen_bits_survive_writing_and_reading(tmp_path, name, channels, alpha):
    write_pixels(tmp_path / name, Pixels(DEEP[..., :channels], alpha))
    found = read_pixels(tmp_path / name)
    assert (found.values == DEEP[..., :channels]).all() and np.array_equal(found.alpha, alpha)


@pytest.mark.parametrize(("white", "sort"), [(65535, ">u2"), (4095, ">u2"), (255, "u1"), (100, "u1")])
def test_a_ppm_keeps_its_depth_and_a_cut_one_is_named(tmp_path, white, sort):
    whole = b"P6\n# raw\n7 5\n%d\n" % white + (values := DEEP % (white + 1.0)).astype(sort).tobytes()
    (file := tmp_path / "a.ppm").write_bytes(whole)
    assert as_floats(read_pixels(file).values) == pytest.approx(values / white, abs=1e-5)
    file.write_bytes(whole[:-9])
    with pytest.raises(InputError, match=r"a\.ppm cannot be read"):
        read_pixels(file)


@pytest.mark.parametrize("white", [65535, 4095, 255, 100])
def test_a_ppm_of_plain_text_keeps_its_depth_and_a_damaged_one_is_named(tmp_path, white):
    header, values = f"P3\n7 5\n{white}\n", DEEP.astype(int) % (white + 1)
    rows = [" ".join(map(str, row.ravel())) + " # row 1\r\n" for row in values]
    (file := tmp_path / "a.ppm").write_text(header + "".join(rows))
    assert as_floats(read_pixels(file).values) == pytest.approx(values / white, abs=1e-5)
    for last in ("", f"{white + 1} " * 21, "-1 " * 21, "red " * 21):
        file.write_text(header + "".join(rows[:-1]) + last)
        with pytest.raises(InputError, match=r"a\.ppm cannot be read"):
            read_pixels(file)


def test_a_picture_is_the_same_at_either_depth():
    assert as_floats(RGB) == pytest.approx(as_floats(257 * RGB.astype(np.uint16)))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_a_photograph_is_turned_as_its_exif_says(tmp_path, name):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=exif, lossless=True)
    assert (read_pixels(tmp_path / name).values == RGB).all()


@pytest.mark.parametrize("planes", [False, True])
def test_so_is_one_of_sixteen_bits(tmp_path, planes):
    stored, layout = (np.moveaxis(np.rot90(DEEP), -1, 0), "separate") if planes else (np.rot90(DEEP), "contig")
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=layout, extratags=[(274, "H", 1, 6)])
    assert (read_pixels(tmp_path / "a.tif").values == DEEP).all()


@pytest.mark.parametrize("side", [6000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path, side):
    png = bytearray(imagecodecs.png_encode(INDICES))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    with pytest.raises(InputError, match=r"huge\.png has .* the limit is 25,000,000"):
        read_pixels(tmp_path / "huge.png")


@pytest.mark.parametrize(("name", "values"), [("a.png", RGB), ("a.jpg", RGB), ("a.tif", RGB), ("b.png", DEEP)])
@pytest.mark.parametrize("share", [0, 0.2, 0.7])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_that_was_cut_short_is_named(tmp_path, name, values, share):
    imagecodecs.imwrite(file := tmp_path / name, np.random.default_rng(0).permuted(np.tile(values, (8, 8, 1))))
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_pixels(file)


def test_a_stack_of_pages_is_not_taken_for_its_first(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([INDICES] * 6))
    with pytest.raises(InputError, match="holds 6 images"):
        read_pixels(tmp_path / "stack.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_a_png(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(*(read_pixels(tmp_path / name).values for name in ("a.png", "a.tif")))


@pytest.mark.parametrize("sort", ["u1", "u2", "i2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 4, 5])
def test_a_tiffs_bands_are_all_kept_and_its_mark_for_no_data_is_a_hole(tmp_path, sort, bands):
    write_pixels(tmp_path / "a.tif", Pixels(values := np.dstack([INDICES] * bands).astype(sort)))
    found = read_pixels(tmp_path / "a.tif")
    assert found.alpha is None and found.values.dtype == sort and (found.values == values).all()
    tifffile.imwrite(tmp_path / "b.tif", values[..., 0], compression="lzw", extratags=[(42113, "s", 0, "2")])
    values, alpha = read_pixels(tmp_path / "b.tif")
    assert ((np.isnan(values[..., 0]) if alpha is None else alpha == 0) == (INDICES == 2)).all()
