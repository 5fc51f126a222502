"""A fitted field, which fills its image in and answers at any position."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import torch

from raykiln import sdk
from raykiln.kinds.image.field.network import Field
from raykiln.kinds.image.field.samples import ARRAYS, Observed, Scale, known_in, points_in, read_grid, truth_in
from raykiln.kinds.image.field.settings import FieldSettings, Kar
from raykiln.kinds.image.pixels import ENDINGS, MOST_PIXELS, TIFF, Pixels, white_of, write_pixels

_POINTS_AT_ONCE, _LANDMARKS, _OTHER_IMAGE = 1 << 16, 256, 0.3
_TABLES = (".csv", ".parquet")


@torch.no_grad()
def values_at(field: Field, places: np.ndarray) -> np.ndarray:
    """Standardised, as [point, channel]."""
    parts = np.array_split(places, max(1, len(places) // _POINTS_AT_ONCE))
    return np.concatenate([field.at(torch.tensor(each).to(field.polynomial)).T.cpu().numpy() for each in parts])


@dataclass(frozen=True)
class Filled:
    """A picture, and for a table of positions its rows."""

    draw: Callable[[], Pixels]
    scale: Scale
    figures: Mapping[str, Any]
    rows: Any = None
    warnings: Sequence[str] = ()

    def save(self, path: Path) -> None:
        if path.suffix in _TABLES:
            if self.rows is None:
                raise sdk.InputError("An image's answer is no table. Name a .png, .tif or .npy, or give positions.")
            sdk.write_table(path, self.rows)
            return
        values, alpha = self.draw()
        if path.suffix == ".npy":
            np.save(path, values[..., 0] if values.shape[2] == 1 else values)
            return
        if path.suffix == ".png" and not white_of(values):
            shares = (values - self.scale.low) / np.subtract(self.scale.high, self.scale.low)
            values = (65535 * shares.clip(0, 1)).round().astype(np.uint16)
        write_pixels(path, Pixels(values, alpha))

    def summary(self) -> Mapping[str, Any]:
        return self.figures


class FittedField(sdk.NetworkModel, sdk.FileModel):
    WRITES = (".png", *TIFF, ".npy", *_TABLES)

    @classmethod
    def of(cls, data: Observed, model: FieldSettings, kar: Kar) -> "FittedField":
        samples = data.samples
        marks = samples.where(np.linspace(0, len(samples.places) - 1, _LANDMARKS * samples.gridded, dtype=int))
        landmarks = [marks.places.tolist(), marks.values.tolist()]
        sections = {"model": model.model_dump(), "kar": kar.model_dump(), "scale": data.scale.model_dump()}
        fitted = cls(size=list(samples.size), landmarks=landmarks, **sections)
        fitted.network.observed.copy_(torch.from_numpy(np.packbits(samples.observed())))
        return fitted

    def build(self, size: list[int], landmarks: Any, model: Any, kar: Any, scale: Any) -> Field:
        """`landmarks` are some observed places and their values, by which the image is known again."""
        self.size, self.scale, self._landmarks = (size[0], size[1]), Scale(**scale), landmarks
        field = Field(self.size, len(self.scale.mean), FieldSettings(**model), Kar(**kar))
        field.register_buffer("observed", torch.zeros(math.ceil(math.prod(size) / 8), dtype=torch.uint8))
        field.register_buffer("finest", torch.tensor(model["finest"], dtype=torch.float64))
        return field

    def observed(self) -> np.ndarray:
        return np.unpackbits(self.network.observed.cpu().numpy(), count=math.prod(self.size)).reshape(self.size) > 0

    def at(self, places: np.ndarray) -> np.ndarray:
        """The values at [point, (row, column)], as [point, channel]. Those of a picture go from 0 to 1."""
        return self.scale.actual(values_at(self.network, places))

    def drawn(self, size: tuple[int, int]) -> np.ndarray:
        """The whole field, as [row, column, channel]."""
        lines = [
            (np.arange(new, dtype=np.float32) + 0.5) * (old / new) - 0.5
            for old, new in zip(self.size, size, strict=True)
        ]
        return self.at(np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, 2)).reshape(*size, -1)

    def ending_for(self, file: Path) -> str:
        endings = dict.fromkeys(ENDINGS, ".png") | dict.fromkeys(TIFF, ".tif") | dict.fromkeys(ARRAYS, ".npy")
        return endings.get(file.suffix.lower(), ".csv")

    def predict(
        self,
        file: Path,
        *,
        scale: sdk.Positive = 1.0,
        size: Annotated[list[sdk.Count], pydantic.Field(min_length=2, max_length=2)] | None = None,
        smooth: bool = False,
        table: sdk.TableFormat | None = None,
    ) -> Filled:
        """The image with its holes filled, or a table of positions with their values."""
        if size and scale != 1:
            raise sdk.InputError.at("scale", "and size both say how large to draw. Give one.")
        rows, columns = size or [max(1, round(scale * each)) for each in self.size]
        if rows * columns > MOST_PIXELS:
            found = f"makes {rows:,} x {columns:,} pixels, and the limit is {MOST_PIXELS:,}"
            raise sdk.InputError.at("size" if size else "scale", f"{found}. Lower it.")
        if self.ending_for(file) == ".csv":
            return self._answered(
                sdk.read_table(file, table, types=dict.fromkeys(self.scale.columns, "number")), (rows, columns)
            )
        self._own_image(file, given := read_grid(file))
        whole = smooth or (rows, columns) != self.size
        values, alpha = self.drawn((rows, columns)), None
        if white := white_of(given.values):
            values = (values * white).round().astype(given.values.dtype)
        else:
            values = values.astype(np.promote_types(given.values.dtype, np.float32))
        holes = ~(self.observed() & known_in(given))
        if not whole:
            values = np.where(holes[..., None], values, given.values)
            alpha = None if given.alpha is None else np.where(holes, white or 1, given.alpha)
        figures = {"rows": rows, "columns": columns, "filled": rows * columns if whole else int(holes.sum())}
        return Filled(lambda: Pixels(values, alpha), self.scale, figures)

    def _answered(self, frame: Any, size: tuple[int, int]) -> Filled:
        places = self.scale.places(sdk.numbers(frame, self.scale.columns))
        inside = places.clip(-0.5, np.subtract(self.size, 0.5))
        values, edge = self.at(inside), (inside != places).any(1).sum()
        names = [f"prediction_{name}" for name in self.scale.names or range(values.shape[1])]
        answers = dict(zip(names if len(names) > 1 else ["prediction"], values.T, strict=True))
        frame = frame.rename(columns={name: f"input_{name}" for name in answers}).assign(**answers)
        warnings = [f"{edge:,} positions lie outside the field, and get the value of its nearest edge."] * bool(edge)
        # On a map y goes up.
        upright = slice(None, None, -1 if self.scale.names else 1)
        return Filled(lambda: Pixels(self.drawn(size)[upright]), self.scale, {"rows": len(frame)}, frame, warnings)

    def _own_image(self, file: Path, pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
        if self.scale.names:
            advice = f"Give a table with the columns {' and '.join(self.scale.columns)}."
            raise sdk.InputError(f"{file} is an image, and this field was fitted to scattered samples. {advice}")
        shape = *self.size, len(self.scale.mean)
        values, known = truth_in(file, pixels, shape, "the image that the field was fitted to")
        places, expected = map(np.array, self._landmarks)
        errors = (self.scale.standard(values[tuple(places.T)]) - expected)[known[tuple(places.T)]]
        if not errors.size or np.sqrt(np.mean(errors**2)) > _OTHER_IMAGE:
            advice = "A field knows one image, so run a job with this one as data.image."
            raise sdk.InputError(f"{file} is not the image that this field was fitted to. {advice}")
        return values, known

    def evaluate(self, files: Sequence[Path], *, table: sdk.TableFormat | None = None) -> dict[str, Any]:
        """On the pixels that the fit did not see, or on a table's rows."""
        places, truth = map(np.concatenate, zip(*(self._unseen(file, table) for file in files), strict=True))
        if not len(places):
            advice = "Give the whole image, or a table of positions and values."
            raise sdk.InputError(f"{files[0]} has no value where the field had a hole. {advice}")
        return {"psnr": self.scale.psnr(self.at(places), truth), "points": len(places)}

    def _unseen(self, file: Path, table: sdk.TableFormat | None) -> tuple[np.ndarray, np.ndarray]:
        if self.ending_for(file) == ".csv":
            if not self.scale.names:
                raise sdk.InputError(f"{file} is no image, and this field was fitted to one. Give the whole image.")
            positions, values = points_in(sdk.read_table(file, table, types={}), self.scale.columns, self.scale.names)
            return self.scale.places(positions), values
        values, known = self._own_image(file, read_grid(file))
        return np.argwhere(hidden := known & ~self.observed()), values[hidden]
