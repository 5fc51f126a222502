"""The observed points of an image, an array or a table, on a lattice of pixels."""

import glob
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.image.field.settings import FieldData, FieldJob
from raykiln.kinds.image.pixels import MOST_PIXELS, Pixels, as_floats, pixels_in, read_pixels, white_of

ARRAYS = (".npy", ".npz", ".mat")
_MOST_CHANNELS, _FEWEST_POINTS, _LEAST_SIDE = 16, 20, 4
_CELLS_PER_POINT, _MOST_CELLS, _MOST_ASPECT = 8, 1 << 20, 8


@dataclass(frozen=True)
class Samples:
    size: tuple[int, int]
    places: np.ndarray
    """[point, 2] in the order of the rows. Whole numbers for an image, and fractions for scattered samples."""
    values: np.ndarray
    """[point, channel]"""

    @property
    def gridded(self) -> bool:
        return self.places.dtype.kind == "i"

    def where(self, chosen: Any) -> "Samples":
        return replace(self, places=self.places[chosen], values=self.values[chosen])

    def observed(self) -> np.ndarray:
        found = np.zeros(self.size, bool)
        found[tuple(self.places.round().astype(int).T)] = True
        return found

    @classmethod
    def sorted(cls, size: tuple[int, int], places: np.ndarray, values: np.ndarray) -> "Samples":
        return cls(size, places, values).where(np.lexsort(places.T[::-1]))


class Scale(sdk.Settings):
    """What a field's places and values mean."""

    mean: list[float]
    spread: list[float]
    low: list[float]
    high: list[float]
    """PSNR's peak is the distance from `low` to `high`."""
    bounded: bool
    columns: list[str] = ["x", "y"]  # noqa: RUF012
    names: list[str] = []  # noqa: RUF012
    """Of a table's value columns."""
    origin: list[float] = [0, 0]  # noqa: RUF012
    cell: list[float] = [1, 1]  # noqa: RUF012
    """x and y of the first pixel's centre, and from one pixel to the next."""

    @classmethod
    def of(cls, values: np.ndarray, bounded: bool, **table: Any) -> "Scale":
        mean, spread = values.mean(0, dtype=float), values.std(0, dtype=float)
        low, high = (np.zeros_like(mean), np.ones_like(mean)) if bounded else (values.min(0), values.max(0))
        found = {
            "mean": mean,
            "spread": np.where(spread > 0, spread, 1e-6),
            "low": low,
            "high": np.where(high > low, high, low + 1),
        }
        return cls(bounded=bounded, **{name: each.tolist() for name, each in found.items()}, **table)

    def standard(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - self.mean) / self.spread, np.float32)

    def actual(self, standard: np.ndarray) -> np.ndarray:
        values = standard * np.array(self.spread) + self.mean
        return np.asarray(values.clip(0, 1) if self.bounded else values)

    def places(self, x_and_y: np.ndarray) -> np.ndarray:
        return np.asarray(((x_and_y - self.origin) / self.cell)[:, ::-1], np.float32).copy()

    def psnr(self, predicted: np.ndarray, truth: np.ndarray) -> float:
        """An exact answer gets 120 dB, which is as far as float32 goes."""
        return -10 * math.log10(max(np.mean(((predicted - truth) / np.subtract(self.high, self.low)) ** 2), 1e-12))


@dataclass(frozen=True)
class Observed:
    samples: Samples
    """Their values are standardised."""
    scale: Scale
    test: Samples | None
    """With the file's own values."""


def read_grid(file: Path) -> Pixels:
    if file.suffix.lower() not in ARRAYS:
        if (bands := (pixels := read_pixels(file)).values.shape[2]) > _MOST_CHANNELS:
            raise sdk.InputError(f"{file} has {bands} bands, and the limit is {_MOST_CHANNELS}. Save fewer.")
        return pixels
    arrays = sdk.read_arrays(file, 4 * MOST_PIXELS)
    grids = [each for each in arrays.values() if each.dtype.kind in "biuf" and each.squeeze().ndim >= 2]
    found = ", ".join(f"{name} of {each.dtype} {list(each.shape)}" for name, each in arrays.items()) or "no array"
    if len(grids) != 1 or (values := np.atleast_3d(grids[0].squeeze())).ndim > 3 or values.shape[2] > _MOST_CHANNELS:
        wanted = f"[rows, columns], or [rows, columns, channels] with up to {_MOST_CHANNELS} channels"
        raise sdk.InputError(f"{file} has {found}. Save one array of real numbers, as {wanted}.")
    if (count := math.prod(values.shape[:2])) > MOST_PIXELS:
        raise sdk.InputError(f"{file} has {count:,} pixels, and the limit is {MOST_PIXELS:,}. Shrink or crop it.")
    return Pixels(values)


def values_of(pixels: Pixels) -> np.ndarray:
    """float32 would round away the variation of numbers such as pressures in pascals."""
    return as_floats(pixels.values) if white_of(pixels.values) else pixels.values.astype(float)


def known_in(pixels: Pixels) -> np.ndarray:
    known: np.ndarray = np.isfinite(pixels.values).all(-1)
    return known if pixels.alpha is None else known & (pixels.alpha > 0)


def require_size(file: Path, found: tuple[int, ...], wanted: tuple[int, ...], whose: object) -> None:
    if found[:2] != wanted[:2]:
        sizes = f"{file} has {found[0]:,} rows of {found[1]:,} pixels, and {whose} has {wanted[0]:,} of {wanted[1]:,}"
        turned = " A photograph is turned as its EXIF orientation says." * (found[:2] == wanted[:2][::-1])
        raise sdk.InputError(f"{sizes}. Give a file of that size.{turned}")


def _mask(file: Path, image: Path, shape: tuple[int, ...], warnings: list[str]) -> np.ndarray:
    require_size(file, (mask := read_grid(file)).values.shape, shape, image)
    levels = np.where(known_in(mask), abs(mask.values.astype(np.float32)).max(-1), 0)
    if faint := int(((levels > 0) & (levels < levels.max() / 2)).sum()):
        if file.suffix.lower() in (".jpg", ".jpeg", ".webp"):
            raise sdk.InputError(f"{file} is compressed, which has blurred its zeros. Save the mask as a PNG.")
        advice = "Only 0 is a hole, so draw holes without soft edges."
        warnings.append(f"{faint:,} pixels of {file.name} are dark but not 0, and count as observed. {advice}")
    return np.asarray(levels > 0)


def truth_in(file: Path, pixels: Pixels, shape: tuple[int, ...], whose: object) -> tuple[np.ndarray, np.ndarray]:
    """Its values, and where they are known."""
    require_size(file, pixels.values.shape, shape, whose)
    values = values_of(pixels)
    if values.shape[2] == 3 and shape[2] == 1 and (values == values[..., :1]).all():
        values = values[..., :1]
    if values.shape[2] != shape[2]:
        raise sdk.InputError(f"{file} has {values.shape[2]} channels, and {whose} has {shape[2]}. Give the same.")
    return values, known_in(pixels)


def _of_image(data: FieldData, file: Path, warnings: list[str]) -> Observed:
    with sdk.blaming("data.image"):
        pixels = read_grid(file)
        if min(size := pixels.values.shape[:2]) < _LEAST_SIDE:
            advice = "An array must be [rows, columns] or [rows, columns, channels]."
            raise sdk.InputError(f"{file} is {size[0]} x {size[1]}, and a side needs {_LEAST_SIDE} pixels. {advice}")
    observed = known_in(pixels)
    if data.mask:
        with sdk.blaming("data.mask"):
            observed &= _mask(Path(data.mask), file, size, warnings)
    places, values = np.argwhere(observed).astype(np.int32), values_of(Pixels(pixels.values[observed]))
    _require_enough(len(places), Path(data.mask or file), "data.mask" if data.mask else "data.image")
    # Samples that were taken at random lie apart, and holes that were drawn lie together.
    if data.mask and 2 * (share := observed.mean()) < (observed[1:] & observed[:-1]).sum() / len(places):
        advice = "Non-zero is observed, so invert a mask that marks the holes."
        warnings.append(f"{Path(data.mask).name} leaves only {share:.0%} observed, in patches or lines. {advice}")
    scale, test = Scale.of(values, bool(white_of(pixels.values))), None
    if data.test:
        with sdk.blaming("data.test"):
            truth, known = truth_in(whole := Path(data.test), read_grid(whole), pixels.values.shape, file)
            if not (hidden := known & ~observed).any():
                raise sdk.InputError(f"{data.test} has no value in any hole. Give the whole image, or remove this key.")
            differences = scale.standard(truth[known & observed]) - scale.standard(values)[known[observed]]
            if np.square(differences).sum() > values.size:
                advice = "Give the same image, on the same scale: 8 and 16 bits count as 0 to 1."
                raise sdk.InputError(f"{data.test} is far from {file} at the observed pixels. {advice}")
        test = Samples(size, np.argwhere(hidden).astype(np.int32), truth[hidden])
    return Observed(Samples(size, places, scale.standard(values)), scale, test)


def _of_table(data: FieldData, file: Path, warnings: list[str]) -> Observed:
    frame = sdk.read_table(
        file, data, columns=[*data.coordinates, *data.values] if data.values else None, key="data.points"
    )
    names = data.values or [name for name in frame if name not in data.coordinates and not name.startswith("Unnamed: ")]
    for name in names:
        if np.isnan(sdk.as_numbers(frame[name])[0]).all():
            raise sdk.InputError.at("data.values", f"column {name!r} of {file} has no number. List the columns to fit.")
    if len(names) > 1 and not data.values:
        warnings.append(
            f"All of {', '.join(names)} are fitted, and share the score. Set data.values to choose among them."
        )
    if not 0 < len(names) <= _MOST_CHANNELS:
        raise sdk.InputError.at(
            "data.values", f"{file} has {len(names)} columns of values. Name 1 to {_MOST_CHANNELS}."
        )
    with sdk.blaming("data.points"):
        positions, values = points_in(frame, data.coordinates, names)
    _require_enough(len(values), file, "data.points")
    if len(values) < len(frame):
        warnings.append(f"{len(frame) - len(values):,} rows of {file.name} lack a value, and are left out.")
    if not (extent := np.ptp(positions, axis=0)).all():
        raise sdk.InputError.at(
            "data.coordinates", f"one of them never changes in {file}. Give points that span an area."
        )
    # Sides that differ so much are in different units, such as metres and years.
    aspect = extent[0] / extent[1] if extent.max() <= _MOST_ASPECT * extent.min() else 1
    cells = min(_CELLS_PER_POINT * len(values), _MOST_CELLS)
    size = math.ceil(math.sqrt(cells / aspect)), math.ceil(math.sqrt(cells * aspect))
    box = {"origin": positions.min(0).tolist(), "cell": (extent / (np.array(size[::-1]) - 1)).tolist()}
    scale, test = Scale.of(values, False, columns=data.coordinates, names=names, **box), None
    if data.test:
        with sdk.blaming("data.test"):
            frame = sdk.read_table(Path(data.test), data, columns=[*data.coordinates, *names])
            at, truth = points_in(frame, data.coordinates, names)
        _require_enough(len(truth), Path(data.test), "data.test", 1)
        test = Samples(size, scale.places(at), truth)
    return Observed(Samples.sorted(size, scale.places(positions), scale.standard(values)), scale, test)


def points_in(frame: Any, coordinates: list[str], names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have all their values."""
    positions, values = sdk.numbers(frame, coordinates), sdk.numbers(frame, names, allow_empty=True)
    return positions[whole := np.isfinite(values).all(1)], values[whole]


def _require_enough(count: int, file: Path, key: str, least: int = _FEWEST_POINTS) -> None:
    if count < least:
        advice = "In a mask, non-zero is observed." if key == "data.mask" else "Give more."
        raise sdk.InputError.at(key, f"{file} leaves {count} observed points, and it takes {least}. {advice}")


def check_files(data: FieldData) -> dict[str, int]:
    facts = {}
    for key in ("mask", "test", "points", "image"):
        if path := getattr(data, key):
            if Path(path).is_dir():
                raise sdk.InputError.at(
                    f"data.{key}", f"{path} is a folder, and a field is fitted to one file. Name it."
                )
            [file] = sdk.match_files([glob.escape(path)], f"data.{key}")
            if data.image and file.suffix.lower() not in ARRAYS:
                with sdk.blaming(f"data.{key}"):
                    facts["pixels"] = pixels_in(file)
    return facts


def preflight(job: FieldJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    data, warnings = job.data, list[str]()
    found = (
        _of_image(data, Path(data.image), warnings)
        if data.image
        else _of_table(data, Path(data.points or ""), warnings)
    )
    (rows, columns), (count, channels) = found.samples.size, found.samples.values.shape
    facts: dict[str, Any] = {"rows": rows, "columns": columns, "channels": channels, "observed_points": count}
    facts |= {"values": ", ".join(found.scale.names)} if data.points else {}
    return sdk.Prepared(sdk.Plan(facts, tuple(warnings), tensor_elements=16 * rows * columns // workers), data=found)
