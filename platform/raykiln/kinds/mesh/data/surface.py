"""The area vectors of a body's surface, or of a contour in the xy plane: area times outward normal."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.kinds.mesh.data.mesh import require

_CLOSED = 1e-6


@dataclass(frozen=True)
class Areas:
    of_points: np.ndarray
    """[points, 4]: the area vector, then the area. Each face gives an equal share to its corners,
    so a face's value is their mean."""
    of_cells: np.ndarray


def surface_areas(grid: Any) -> Areas | None:
    """None for what is no body's surface: a volume, a flat domain or a cloud of points."""
    if grid is None or not grid.n_cells or grid.GetMaxSpatialDimension() not in (1, 2):
        return None
    is_contour, flat = grid.GetMaxSpatialDimension() == 1, np.ptp(grid.points[:, 2]) == 0
    if is_contour != flat:
        return None
    bare = type(grid)()
    bare.CopyStructure(grid)
    bare.point_data["point"], bare.cell_data["cell"] = np.arange(grid.n_points), np.arange(grid.n_cells)
    skin = bare.extract_surface(
        pass_pointid=False, pass_cellid=False, nonlinear_subdivision=0, algorithm="dataset_surface"
    )
    corners, sizes, cells = _segments(skin) if is_contour else _polygons(skin)

    points = np.asarray(skin.points, np.float64)
    points = points - points.mean(axis=0)
    firsts = np.cumsum(sizes) - sizes
    if is_contour:
        vectors = np.cross(points[corners[1::2]] - points[corners[::2]], [0.0, 0.0, 1.0])
    else:
        following = np.roll(corners, -1)
        following[firsts + sizes - 1] = corners[firsts]
        vectors = np.add.reduceat(np.cross(points[corners], points[following]), firsts) / 2
    vectors *= _outward(vectors, points[corners[firsts]], _parts(corners, firsts, sizes, len(points)))[:, None]

    vectors = np.column_stack([vectors, np.linalg.norm(vectors, axis=1)])
    shares = np.repeat(vectors / sizes[:, None], sizes, axis=0)
    owners = np.asarray(skin.point_data["point"])[corners]
    return Areas(_sum_by(owners, shares, grid.n_points), _sum_by(cells, vectors, grid.n_cells))


def unit(vectors: np.ndarray) -> np.ndarray:
    """The directions of the first three columns."""
    vectors = vectors[:, :3]
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    normals: np.ndarray = vectors / np.where(lengths > 0, lengths, 1)
    return normals


def _cell_arrays(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    to_numpy = require("vtkmodules.util.numpy_support").vtk_to_numpy
    return to_numpy(cells.GetConnectivityArray()).copy(), np.diff(to_numpy(cells.GetOffsetsArray()))


def _polygons(skin: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Corners, corners per face, and each face's cell, with neighbours wound alike."""
    skin = skin.triangulate() if skin.n_strips else skin
    orient = require("vtkmodules.vtkFiltersCore").vtkOrientPolyData()
    orient.SetInputData(skin)
    orient.Update()
    corners, sizes = _cell_arrays(orient.GetOutput().GetPolys())
    return corners, sizes, np.asarray(skin.cell_data["cell"])[-len(sizes) :]  # Polygons follow vertices and lines.


def _segments(skin: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    skin = skin.triangulate(pass_lines=True)  # Cuts polylines into segments.
    corners, sizes = _cell_arrays(skin.GetLines())
    pairs = corners.reshape(-1, 2)
    touching: dict[int, list[int]] = {}
    for index, point in enumerate(corners.tolist()):
        touching.setdefault(point, []).append(index // 2)
    # Turn the segments so that each starts where its neighbour ends.
    unseen = set(range(len(pairs)))
    while unseen:
        front = [min(unseen)]
        unseen.remove(front[0])
        while front:
            for end, point in enumerate(pairs[front.pop()].tolist()):
                for neighbour in unseen.intersection(touching[point]):
                    if pairs[neighbour, end] == point:
                        pairs[neighbour] = pairs[neighbour, ::-1].copy()
                    unseen.remove(neighbour)
                    front.append(neighbour)
    return corners, sizes, np.asarray(skin.cell_data["cell"])[-len(sizes) :]


def _parts(corners: np.ndarray, firsts: np.ndarray, sizes: np.ndarray, points: int) -> np.ndarray:
    """For each face, the number of its connected part."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(corners), bool), (corners, np.repeat(corners[firsts], sizes))), (points, points))
    parts: np.ndarray = connected_components(links, directed=False)[1][corners[firsts]]
    return parts


def _outward(vectors: np.ndarray, positions: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """+1 or -1 for each face, so that the volume inside comes out positive.

    Each closed part is judged alone. Open ones are judged together, as they may be patches of one body.
    """
    count = parts.max() + 1
    volumes = np.bincount(parts, (vectors * positions).sum(axis=1), count)
    gaps = np.linalg.norm(_sum_by(parts, vectors, count), axis=1)
    is_open = gaps > _CLOSED * np.bincount(parts, np.linalg.norm(vectors, axis=1), count)
    volumes[is_open] = volumes[is_open].sum()
    signs: np.ndarray = np.where(volumes < 0, -1.0, 1.0)[parts]
    return signs


def _sum_by(owners: np.ndarray, vectors: np.ndarray, count: int) -> np.ndarray:
    return np.stack([np.bincount(owners, column, count) for column in vectors.T], axis=1)
