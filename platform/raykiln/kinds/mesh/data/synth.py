"""Ellipsoids in potential flow along x, whose surface pressure has a closed form (Lamb, Hydrodynamics, §114)."""

import math
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.surface import unit
from raykiln.kinds.mesh.files.mesh import polygons, write_vtu

_LOW_AXES, _HIGH_AXES = (0.8, 0.4, 0.4), (1.6, 1.0, 1.0)
_NAME = "ellipsoid-{:04}.vtu"
_MEMORY_PER_POINT, _DISK_PER_POINT = 400, 40
"""In bytes."""


def sphere(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Exactly `count` points, 5 or more, spread evenly in rings around the x axis, and their outward triangles."""
    rings = max(1, min((count - 2) // 3, round(np.sqrt(np.pi * count / 4)) - 1))
    polar = np.pi * np.arange(1, rings + 1) / (rings + 1)
    spare = np.round(np.cumsum(np.sin(polar)) / np.sin(polar).sum() * (count - 2 - 3 * rings)).astype(int)
    sizes = np.concatenate([[1], 3 + np.diff(spare, prepend=0), [1]])
    firsts = np.cumsum(sizes) - sizes
    polar = np.repeat(np.concatenate([[0], polar, [np.pi]]), sizes)
    around = 2 * np.pi * (np.arange(count) - np.repeat(firsts, sizes)) / np.repeat(sizes, sizes)
    points = np.stack([np.cos(polar), np.sin(polar) * np.cos(around), np.sin(polar) * np.sin(around)], axis=1)

    triangles = []
    for first, size, next_first, next_size in zip(firsts, sizes, firsts[1:], sizes[1:], strict=False):
        # Walk around both rings, each time along the edge whose middle comes first. A pole has no edge.
        middles = [(np.arange(n) + 0.5) / n if n > 1 else np.empty(0) for n in (size, next_size)]
        on_next = np.argsort(np.concatenate(middles), kind="stable") >= len(middles[0])
        there: np.ndarray = np.cumsum(on_next) - on_next
        here = np.arange(len(there)) - there
        third = np.where(on_next, next_first + (there + 1) % next_size, first + (here + 1) % size)
        triangles.append(np.stack([first + here % size, next_first + there % next_size, third], axis=1))
    return points, np.concatenate(triangles)


def ellipsoid_flow(directions: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points, unit normals and the pressure coefficient of the unit sphere stretched to these semi-axes."""
    from scipy.special import elliprd

    a, b, c = axes
    # On the surface the velocity is the tangential part of a uniform stream that is this much faster.
    speed_up = 1 / (1 - a * b * c * elliprd(b * b, c * c, a * a) / 3)
    normals = unit(directions / axes)
    return directions * axes, normals, 1 - speed_up**2 * (1 - normals[:, 0] ** 2)


def write_ellipsoids(
    folder: Path, points: int, train: int, val: int, seed: int = 0, *, overwrite: bool = False
) -> Iterator[Path]:
    """Write `folder/train/*.vtu` and `folder/val/*.vtu`, and yield each path."""
    counts = {"train": train, "val": val}
    _require_room(folder, points, train + val)
    for part, count in counts.items():
        if there := {path.name for path in (folder / part).glob("*.vtu")}:
            others = there - set(map(_NAME.format, range(count)))
            if others or not overwrite:
                advice = "remove them" if others else "add --overwrite"
                raise InputError(f"{folder / part} already has .vtu files. Choose another folder, or {advice}.")
    directions, triangles = sphere(points)
    for number, (part, count) in enumerate(counts.items()):
        for index in range(count):
            axes = np.random.default_rng([seed, number, index]).uniform(_LOW_AXES, _HIGH_AXES)
            positions, normals, cp = (each.astype(np.float32) for each in ellipsoid_flow(directions, axes))
            path = folder / part / _NAME.format(index)
            write_vtu(polygons(positions, triangles, {"normals": normals, "cp": cp}), path, overwrite=overwrite)
            yield path


def _require_room(folder: Path, points: int, meshes: int) -> None:
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    memory = min(psutil.virtual_memory().total, math.inf if cap == resource.RLIM_INFINITY else cap)
    disk = shutil.disk_usage(next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists()))
    if (needed := points * _MEMORY_PER_POINT) > memory:
        sizes = f"about {needed / 1e9:,.1f} GB of memory, and there are {memory / 1e9:,.1f} GB"
        raise InputError(f"A mesh of {points:,} points needs {sizes}. Lower --points.")
    if (needed := meshes * points * _DISK_PER_POINT) > disk.free:
        sizes = f"about {needed / 1e9:,.1f} GB, and {folder} has {disk.free / 1e9:,.1f} GB free"
        raise InputError(f"{meshes:,} meshes of {points:,} points need {sizes}. Lower --points, --train or --val.")
