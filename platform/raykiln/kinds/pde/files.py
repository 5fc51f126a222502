"""Read trajectories from arrays, and bring them onto a coarse grid."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raykiln import sdk
from raykiln.kinds.pde.problem import Problem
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
    guessed_axes: tuple[str, ...]
    """Where nothing in the file says which axis is the time."""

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

    def require_domain(self, problem: Problem) -> None:
        length, points, origin = problem.grid.length, problem.grid.points, problem.grid.origin
        if self.length and not np.allclose(self.length, length, rtol=CLOSE):
            sizes = [" x ".join(f"{side:g}" for side in each) for each in (self.length, length)]
            raise sdk.InputError(
                f"{self.file} has a domain of {sizes[0]}, and the equation's is {sizes[1]}. Make them agree."
            )
        if (np.array(own := self.values.shape[3:]) < points).any():
            advice = "Check the order of its axes, or train on a coarser grid."
            raise sdk.InputError(f"{self.file} has {list(own)} points, and the grid has {list(points)}. {advice}")
        for axis, (name, start) in enumerate(zip("xy", self.origin or (), strict=False)):
            if abs(start - origin[axis]) > CLOSE * length[axis] and not problem.uniform_axes()[axis]:
                found = f"{name} starts at {start:g} in {self.file}, and at {origin[axis]:g} in training"
                raise sdk.InputError(f"{found}. The equation depends on {name}, so shift the fields to start there.")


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


def _coordinates(file: Path, arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], bool]:
    """Each axis's values, from a line or a mesh of them. With whether such a mesh has y before x."""
    found, y_first = {}, False
    for axis, names in _COORDINATES.items():
        for name in (
            name for name, each in arrays.items() if name.lower() in names and each.dtype.kind in "iuf" and each.size
        ):
            mesh = np.atleast_1d(arrays[name].squeeze())
            varying = [index for index in range(mesh.ndim) if np.ptp(mesh, index).any()] or [0]
            line = np.moveaxis(mesh, varying[0], 0).reshape(mesh.shape[varying[0]], -1)[:, 0].astype(float)
            gaps, rounding = np.diff(line), 2 * np.spacing(abs(mesh).max()) if mesh.dtype.kind == "f" else 0
            if len(varying) > 1 or (
                gaps.size and (gaps.min() <= 0 or np.ptp(gaps) > 2 * (CLOSE * gaps.mean() + rounding))
            ):
                raise sdk.InputError(
                    f"{name} in {file} does not rise in equal steps. Resample the fields so that it does."
                )
            found[axis], y_first = line, y_first or (axis == "y" and mesh.ndim > 1 and varying[0] < mesh.ndim - 1)
    return {axis: line for axis, line in found.items() if len(line) > 1 or axis == "time"}, y_first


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


def _order_of(shape: tuple[int, ...], usual: list[str], lengths: Mapping[str, int]) -> tuple[str, ...]:
    """The usual order, or else the only one that has these lengths. It is empty if there is none."""
    fitting = [
        order
        for order in itertools.permutations(usual)
        if len(order) == len(shape)
        and all(lengths.get(name, size) == size for name, size in zip(order, shape, strict=True))
    ]
    if tuple(usual) in fitting:
        return tuple(usual)
    unmeasured = [each for each in usual if each not in lengths]
    fitting = [order for order in fitting if [each for each in order if each in unmeasured] == unmeasured]
    space = [each for each in usual if each in "xy"]
    fitting = [order for order in fitting if [each for each in order if each in "xy"] == space] or fitting
    return fitting[0] if len(fitting) == 1 else ()


def _axes_of(shape: tuple[int, ...], needed: list[str], lengths: Mapping[str, int]) -> tuple[str, ...]:
    """Of those longer than 1. An array that has all the usual axes may have one snapshot, or one trajectory."""
    long = tuple(each for each in shape if each > 1)
    if _order_of(shape, whole := ["trajectory", "time", *needed], lengths) == tuple(whole):
        return tuple(name for name, size in zip(whole, shape, strict=True) if size > 1)
    if len(long) == 2 and lengths.get("time", 0) == lengths.get("x"):
        return ()
    leading = ["trajectory"] if lengths.get("time") == 1 else ["trajectory", "time"]
    return _order_of(long, leading[max(0, len(leading) + len(needed) - len(long)) :] + needed, lengths)


def _repeats_its_start(values: np.ndarray, axis: int, line: np.ndarray | None, length: float | None) -> bool:
    """Many solvers save both ends of a periodic axis."""
    if line is not None and length:
        return bool(abs(line[-1] - line[0] - length) < (line[1] - line[0]) / 4)
    first, second, last = (values.take(each, axis) for each in (0, 1, -1))
    return bool(abs(last - first).max() < CLOSE * abs(second - first).max())


def _arranged(parts: Sequence[np.ndarray], order: Sequence[str], dimensions: int) -> np.ndarray:
    """One array of [trajectory, time, field, space], from those that have their axes in this `order`."""
    whole = (*order, *(each for each in _ORDER[: 3 + dimensions] if each not in order))
    moves = [whole.index(each) for each in _ORDER if each in whole]
    padded = (each.reshape(each.shape + (1,) * (len(whole) - each.ndim)) for each in parts)
    values = np.concatenate([each.transpose(moves) for each in padded], 2)
    return values.reshape(values.shape[: 3 + dimensions]).astype(np.promote_types(values.dtype, np.float32), copy=False)


def _gaps(arrays: Mapping[str, np.ndarray], lines: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Between an axis's points, where the file says it."""
    gaps = {name: float(f"{np.ptp(each) / (len(each) - 1):.12g}") for name, each in lines.items() if len(each) > 1}
    if (dt := arrays.get("dt")) is not None and dt.size == 1 and dt.dtype.kind in "iuf" and dt.item() > 0:
        gaps.setdefault("time", float(f"{dt.item():.7g}"))
    return gaps


def read_stored(
    file: Path,
    fields: Sequence[str],
    dimensions: int,
    layout: FileLayout,
    length: Sequence[float] | None,
    key: str = "",
    arrays: Mapping[str, np.ndarray] | None = None,
) -> Stored:
    """`key` goes before the names of `layout`'s keys in messages. `arrays` are the file's, if they are read already."""
    arrays = sdk.read_arrays(file, MOST_VALUES) if arrays is None else arrays
    parts = _chosen(file, arrays, fields, layout.arrays, key)
    named = {*fields, *layout.arrays, *(arrays if len(arrays) == 1 else ())}
    lines, y_first = _coordinates(file, {name: each for name, each in arrays.items() if name not in named})
    space, lengths = ["x", "y"][:dimensions], {name: len(each) for name, each in lines.items()}
    needed = ["field"] * (len(parts) < len(fields)) + space[:: -1 if y_first else 1]
    order = tuple(layout.axes) or _axes_of(parts[0].shape, needed, lengths | {"field": len(fields)})
    is_guess = not (layout.axes or "time" in lines) and "time" in order and parts[0].ndim < len(needed) + 2
    parts = parts if layout.axes else [each.squeeze() for each in parts]

    sizes = dict(zip(order, parts[0].shape, strict=False))
    wanted = lengths | {"field": len(fields) // len(parts), "y": 1}
    wanted |= {each: lengths.get(each, sizes.get(each, 0)) for each in space}
    fits = len(sizes) == len(order) == parts[0].ndim and sizes.items() <= (sizes | wanted).items()
    if not (fits and set(needed) <= set(order) and min(sizes[each] for each in space) >= 8 and parts[0].size):
        advice = "Each needs the length of its t, x or y, and space at least 8 points."
        advice += f" List them as in {key}axes=[{', '.join(['trajectory', 'time', *needed])}]."
        raise sdk.InputError(f"{file} has {_described(arrays)}, and its axes are not clear. {advice}")
    values = _arranged(parts, order, dimensions)
    for axis, name in enumerate(space):
        if _repeats_its_start(values, 3 + axis, lines.get(name), length[axis] if length else None):
            values = np.delete(values, -1, 3 + axis)

    dt = (gaps := _gaps(arrays, lines)).get("time", layout.dt)
    if dt and layout.dt and not math.isclose(dt, layout.dt, rel_tol=CLOSE):
        raise sdk.InputError(f"{file} has a snapshot every {dt:g}, and {key}dt is {layout.dt:g}. Remove that.")
    sides = origin = None
    if set(space) <= set(lines):
        sides = tuple(float(f"{gaps[name] * size:.10g}") for name, size in zip(space, values.shape[3:], strict=True))
        origin = tuple(float(lines[name][0]) for name in space)
    first_time = float(lines["time"][0]) if "time" in lines else 0.0
    return Stored(file, values, dt, first_time, sides, origin, order if is_guess else ())
