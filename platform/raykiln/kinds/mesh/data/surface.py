"""The area vectors of a body's surface, or of a contour in the xy plane: area times outward normal."""

from typing import Any

import numpy as np

from raykiln.kinds.mesh.files.mesh import cell_list, flat_axes, require, weld

_CLOSED, _PANEL = 1e-6, 0.7
"""The length of the summed area vectors over the area: 0 for a closed body, 0.5 for half a sphere, 1 for a plane."""


def surface_areas(grid: Any, location: str = "point", *, faces_leave_fluid: bool = False) -> np.ndarray | None:
    """[points or cells, 4]: the area vector, then the area. None for a volume, a flat domain or a cloud of points.

    Each face gives an equal share to its corners, so a face's value is their mean.
    With `faces_leave_fluid` the winding tells where the fluid is, which may be inside, as in a duct.
    """
    if grid is None or not grid.n_cells or grid.GetMaxSpatialDimension() not in (1, 2):
        return None
    is_contour, flat = grid.GetMaxSpatialDimension() == 1, flat_axes(np.ptp(grid.points, axis=0))
    if not flat[2] if is_contour else flat.any():
        return None
    bare = type(grid)()
    bare.CopyStructure(grid)
    bare.point_data["point"], bare.cell_data["cell"] = np.arange(grid.n_points), np.arange(grid.n_cells)
    # Quadratic faces are cut along their mid-side nodes, so that those get a share too.
    how = {"nonlinear_subdivision": 1, "algorithm": "dataset_surface"}
    skin = bare.extract_surface(pass_pointid=False, pass_cellid=False, **how)
    skin = skin.triangulate(pass_lines=is_contour) if is_contour or skin.n_strips else skin
    starts, corners = cell_list(skin.GetLines() if is_contour else skin.GetPolys())
    firsts, sizes = starts[:-1], np.diff(starts)

    # Patches that were exported one by one repeat the points of their seams.
    points, welded = weld(np.asarray(skin.points, np.float64))
    points -= points.mean(axis=0)
    if is_contour:
        wound = _wind_segments_alike(welded[corners])
        vectors = np.cross(points[wound[1::2]] - points[wound[::2]], [0.0, 0.0, 1.0])
    else:
        wound = welded[corners] if faces_leave_fluid else _wind_polygons_alike(points, welded[corners], firsts)
        following = np.roll(wound, -1)
        following[firsts + sizes - 1] = wound[firsts]
        vectors = np.add.reduceat(np.cross(points[wound], points[following]), firsts) / 2
    if faces_leave_fluid:
        vectors = -vectors
    else:
        vectors *= _outward(vectors, points[wound[firsts]], _parts(wound, firsts, sizes, len(points)))[:, None]

    vectors = np.column_stack([vectors, np.linalg.norm(vectors, axis=1)])
    if location == "cell":  # Polygons follow lines, and lines vertices.
        return _sum_by(np.asarray(skin.cell_data["cell"])[-len(sizes) :], vectors, grid.n_cells)
    shares = np.repeat(vectors / sizes[:, None], sizes, axis=0)
    return _sum_by(np.asarray(skin.point_data["point"])[corners], shares, grid.n_points)


def unit(vectors: np.ndarray) -> np.ndarray:
    """The directions of the first three columns."""
    vectors = vectors[:, :3]
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    normals: np.ndarray = vectors / np.where(lengths > 0, lengths, 1)
    return normals


def _wind_polygons_alike(points: np.ndarray, corners: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    pyvista, orient = require("pyvista"), require("vtkmodules.vtkFiltersCore").vtkOrientPolyData()
    faces = pyvista.CellArray.from_arrays(np.append(firsts, len(corners)), corners, deep=True)
    orient.SetInputData(pyvista.PolyData(points, faces=faces))
    orient.Update()
    return cell_list(orient.GetOutput().GetPolys())[1].copy()


def _wind_segments_alike(corners: np.ndarray) -> np.ndarray:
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
    return corners


def _parts(corners: np.ndarray, firsts: np.ndarray, sizes: np.ndarray, points: int) -> np.ndarray:
    """For each face, the number of its connected part."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(corners), bool), (corners, np.repeat(corners[firsts], sizes))), (points, points))
    parts: np.ndarray = connected_components(links, directed=False)[1][corners[firsts]]
    return parts


def _outward(vectors: np.ndarray, positions: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """+1 or -1 for each face, so that the volume inside comes out positive.

    Each closed part is judged alone. Open ones are judged together, as they may be patches of one body. If they
    do not even half enclose one, as a panel does not, they have no inside and keep the file's winding.
    """
    count = parts.max() + 1
    volumes = np.bincount(parts, (vectors * positions).sum(axis=1), count)
    gaps, areas = _sum_by(parts, vectors, count), np.bincount(parts, np.linalg.norm(vectors, axis=1), count)
    is_open = np.linalg.norm(gaps, axis=1) > _CLOSED * areas
    is_panel = np.linalg.norm(gaps[is_open].sum(axis=0)) > _PANEL * areas[is_open].sum()
    volumes[is_open] = 0 if is_panel else volumes[is_open].sum()
    signs: np.ndarray = np.where(volumes < 0, -1.0, 1.0)[parts]
    return signs


def _sum_by(owners: np.ndarray, vectors: np.ndarray, count: int) -> np.ndarray:
    return np.stack([np.bincount(owners, column, count) for column in vectors.T], axis=1)
