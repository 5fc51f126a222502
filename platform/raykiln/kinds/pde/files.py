"""Read trajectories from arrays, and bring them onto a coarse grid."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raykiln import sdk
from raykiln.kinds.pde.settings import FileLayout

MOST_VALUES = 1 << 29
_COORDINATES = {"time": ("t", "tt", "time", "times"), "x": ("x",), "y": ("y",)}
_ORDER = ("trajectory", "time", "field", "x", "y")
CLOSE = 1e-3


@dataclass(frozen=True)
class Stored:
    file: Path
    values: np.ndarray
    """[trajectory, time, field, space]"""
    dt: float | None
    first_time: float
    length: tuple[float, ...] | None
    origin: tuple[float, ...] | None

    def every(self, step: float, key: str) -> int:
        """The snapshots in one step."""
        if self.dt is None:
            raise sdk.InputError(f"{self.file} has no array t. Give the time between its snapshots as {key}.")
        if not math.isclose((count := round(step / self.dt)) * self.dt, step, rel_tol=CLOSE):
            found = f"{self.file} has a snapshot every {self.dt:g}, and the step of {step:g} is no multiple of that"
            raise sdk.InputError(f"{found}. Train with step={max(1, count) * self.dt:g}, or give other snapshots.")
        if self.values.shape[1] <= count:
            raise sdk.InputError(f"{self.file} ends before one step of {step:g}. Give longer trajectories.")
        return count

    def require_domain(self, length: Sequence[float], points: Sequence[int]) -> None:
        if self.length and not np.allclose(self.length, length, rtol=CLOSE):
            sizes = [" x ".join(f"{side:g}" for side in each) for each in (self.length, length)]
            raise sdk.InputError(
                f"{self.file} has a domain of {sizes[0]}, and the equation's is {sizes[1]}. Make them agree."
            )
        if (np.array(own := self.values.shape[3:]) < points).any():
            advice = "Check the order of its axes, or train on a coarser grid."
            raise sdk.InputError(f"{self.file} has {list(own)} points, and the grid has {list(points)}. {advice}")


def coarsened(values: np.ndarray, points: Sequence[int], offsets: Sequence[int] = (0, 0)) -> np.ndarray:
    """Every so many points, from `offsets` on. Where the counts do not divide, a periodic spline reads between them."""
    for axis, count, offset in zip(range(-len(points), 0), points, offsets, strict=False):
        if (fine := values.shape[axis]) % count == 0:
            values = values.take(np.arange(count) * (fine // count) + offset, axis)
        else:
            from scipy.interpolate import CubicSpline

            closed = values.take(np.arange(fine + 1), axis, mode="wrap")
            values = CubicSpline(np.arange(fine + 1), closed, axis, "periodic")(
                np.arange(count) * fine / count + offset
            )
    return values.astype(np.float32)


def _described(arrays: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {list(each.shape)}" for name, each in arrays.items()) or "no array"


def _coordinates(file: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = {}
    for axis, names in _COORDINATES.items():
        for name, each in arrays.items():
            if name.lower() in names and each.dtype.kind in "iuf" and each.size == max(each.shape, default=0) > 1:
                gaps = np.diff(line := each.ravel().astype(float))
                rounding = 2 * np.spacing(abs(each).max()) if each.dtype.kind == "f" else 0
                if not (gaps > 0).all() or abs(gaps - gaps.mean()).max() > CLOSE * gaps.mean() + rounding:
                    raise sdk.InputError(
                        f"{name} in {file} does not rise in equal steps. Resample the fields so that it does."
                    )
                found[axis] = line
    return found


def _chosen(
    file: Path, arrays: Mapping[str, np.ndarray], fields: Sequence[str], given: Sequence[str], key: str
) -> list[np.ndarray]:
    coordinates = {name for names in _COORDINATES.values() for name in names} if len(arrays) > 1 else set()
    large = [
        name
        for name, each in arrays.items()
        if each.size >= 8 and name.lower() not in coordinates and each.dtype.kind != "U"
    ]
    names = given or (fields if set(fields) <= set(arrays) else large if len(large) == 1 else [])
    if len(names) not in (1, len(fields)) or not set(names) <= set(arrays):
        advice = f"Name the array of the fields, or one for each of {', '.join(fields)}, as {key}arrays."
        raise sdk.InputError(f"{file} has {_described(arrays)}. {advice}")
    found = {name: arrays[name] for name in names}
    if len({each.shape for each in found.values()}) > 1:
        raise sdk.InputError(f"{file} has {_described(found)}. Give all the fields one shape.")
    for name, each in found.items():
        if (
            each.dtype.kind not in "iufc"
            or not np.isfinite(each).all()
            or abs(each.imag).max(initial=0) > 1e-6 * abs(each).max(initial=0)
        ):
            raise sdk.InputError(f"{name} in {file} has values that are not finite real numbers. Leave those out.")
    return [each.real for each in found.values()]  # MATLAB's ifft leaves an imaginary part of rounding errors.


def _order_of(shape: tuple[int, ...], needed: list[str], lengths: Mapping[str, int]) -> tuple[str, ...] | None:
    """The usual order, or else the only one that has these lengths."""
    names = [
        each for each in _ORDER if each in needed or each in ("time", "trajectory")[: max(0, len(shape) - len(needed))]
    ]
    fitting = [
        order
        for order in itertools.permutations(names)
        if len(order) == len(shape)
        and all(lengths.get(name, size) == size for name, size in zip(order, shape, strict=True))
    ]
    if "time" in lengths and lengths["time"] == lengths.get("x"):
        return None
    if tuple(names) in fitting:
        return tuple(names)
    unmeasured = [each for each in names if each not in lengths]
    fitting = [order for order in fitting if [each for each in order if each in unmeasured] == unmeasured]
    fitting = [order for order in fitting if "y" not in order or order.index("x") < order.index("y")] or fitting
    return fitting[0] if len(fitting) == 1 else None


def _repeats_its_start(values: np.ndarray, axis: int, line: np.ndarray | None, length: float | None) -> bool:
    """Many solvers save both ends of a periodic axis."""
    if line is not None and length:
        return bool(abs(line[-1] - line[0] - length) < (line[1] - line[0]) / 4)
    first, second, last = (values.take(each, axis) for each in (0, 1, -1))
    return bool(abs(last - first).max() < CLOSE * abs(second - first).max())


def read_stored(
    file: Path,
    fields: Sequence[str],
    dimensions: int,
    layout: FileLayout,
    length: Sequence[float] | None,
    key: str = "",
) -> Stored:
    """`key` goes before the names of `layout`'s keys in messages."""
    arrays = sdk.read_arrays(file, MOST_VALUES)
    lines, parts = _coordinates(file, arrays), _chosen(file, arrays, fields, layout.arrays, key)
    space, joined = ["x", "y"][:dimensions], len(parts) < len(fields)
    needed, lengths = ["field"] * joined + space, {name: len(each) for name, each in lines.items()}
    parts = parts if layout.axes else [each.squeeze() for each in parts]
    order = tuple(layout.axes) or _order_of(parts[0].shape, needed, lengths | {"field": len(fields)}) or ()
    sizes, wanted = (
        dict(zip(order, parts[0].shape, strict=False)),
        lengths | {"field": len(fields) // len(parts), "y": 1},
    )
    wanted |= {each: lengths.get(each, sizes.get(each, 0)) for each in space}
    fits = len(sizes) == len(order) == parts[0].ndim and all(
        wanted.get(name, size) == size for name, size in sizes.items()
    )
    if not (fits and set(needed) <= set(order) and min(sizes[each] for each in space) >= 8 and parts[0].size):
        usual = ", ".join(["trajectory", "time", *needed])
        advice = f"Save {' and '.join(fields)} as [{usual}], with 8 points or more, or list the axes as {key}axes."
        raise sdk.InputError(f"{file} has {_described(arrays)}, and its axes are not clear. {advice}")
    whole = (*order, *(each for each in _ORDER[: 3 + dimensions] if each not in order))
    moves = [whole.index(each) for each in _ORDER if each in whole]
    values = np.concatenate(
        [each.reshape(each.shape + (1,) * (len(whole) - each.ndim)).transpose(moves) for each in parts], 2
    )
    values = values.reshape(values.shape[: 3 + dimensions]).astype(
        np.promote_types(values.dtype, np.float32), copy=False
    )
    for axis, name in enumerate(space):
        if _repeats_its_start(values, 3 + axis, lines.get(name), length[axis] if length else None):
            values = np.delete(values, -1, 3 + axis)

    gaps = {name: float(f"{(each[-1] - each[0]) / (len(each) - 1):.12g}") for name, each in lines.items()}
    if layout.dt and not math.isclose(gaps.get("time", layout.dt), layout.dt, rel_tol=CLOSE):
        raise sdk.InputError(
            f"{file} has a snapshot every {gaps['time']:g}, and {key}dt is {layout.dt:g}. Remove that."
        )
    has_space = set(space) <= set(lines)
    return Stored(
        file,
        values,
        gaps.get("time", layout.dt),
        float(lines["time"][0]) if "time" in lines else 0.0,
        tuple(float(f"{gaps[name] * size:.10g}") for name, size in zip(space, values.shape[3:], strict=True))
        if has_space
        else None,
        tuple(float(lines[name][0]) for name in space) if has_space else None,
    )


def require_origin(stored: Stored, origin: Sequence[float], length: Sequence[float], fixed: Sequence[bool]) -> None:
    """Along the `fixed` axes the equation depends on the position."""
    for name, own, wanted, side, matters in zip("xy", stored.origin or (), origin, length, fixed, strict=False):
        if matters and abs(own - wanted) > CLOSE * side:
            found = f"{name} starts at {own:g} in {stored.file}, and at {wanted:g} in training"
            raise sdk.InputError(f"{found}. The equation depends on {name}, so shift the fields to start there.")
