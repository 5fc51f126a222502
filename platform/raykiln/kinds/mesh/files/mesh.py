"""One mesh with its fields, whatever file it came from, and the ways between arrays and VTK's cells."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.outputs import new_file

BOOKKEEPING = ("vtk", "CasePath", "ispatch", "issurface")
"""How the names start of arrays that a reader or a filter added."""
CellList = tuple[np.ndarray, np.ndarray]
"""Where each cell's point numbers start, and those numbers."""


@dataclass(frozen=True)
class Mesh:
    points: np.ndarray
    """[points, 3]"""
    point_fields: dict[str, np.ndarray] = field(default_factory=dict)
    """Each [points, components]."""
    cell_fields: dict[str, np.ndarray] = field(default_factory=dict)
    conditions: dict[str, np.ndarray] = field(default_factory=dict)
    """Numbers that hold for the whole mesh, each [components]."""
    grid: Any = None
    """The cells, as a pyvista data set. None for a cloud of points."""
    partial: frozenset[str] = frozenset()
    """Fields in which NaN means that a point has no value, such as a wall pressure away from the wall."""
    wall_areas: np.ndarray | None = None
    """For a volume with a wall in it: each point's share of the wall, as from `surface_areas`."""
    unplaced: tuple[str, ...] = ()
    """Arrays of the file, with their shapes, that fit neither its points nor its cells."""
    blocks: dict[str, list[str]] = field(default_factory=dict)
    """The fields of each of the file's named blocks, zones, parts or patches."""
    used_blocks: frozenset[str] = frozenset()
    faces_leave_fluid: bool = False
    """The format winds each face so that its normal points out of the fluid."""

    @property
    def cells(self) -> int:
        return 0 if self.grid is None else int(self.grid.n_cells)


def in_3d(points: np.ndarray) -> np.ndarray:
    return np.pad(np.asarray(points, np.float64), ((0, 0), (0, 3 - points.shape[1])))


def flat_axes(extents: np.ndarray) -> np.ndarray:
    """Which of x, y and z vary by no more than rounding."""
    return extents <= 1e-6 * extents.max()


def weld(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct points, and each point's number among them."""
    order = np.lexsort(points.T)
    is_new = np.concatenate([[True], np.diff(points[order], axis=0).any(axis=1)])
    numbers = np.empty(len(points), np.int64)
    numbers[order] = np.cumsum(is_new) - 1
    return points[order[is_new]], numbers


def as_columns(values: np.ndarray) -> np.ndarray:
    return np.asarray(values).reshape(len(values), int(np.prod(values.shape[1:])))


def grid_points(*sizes: int, ends: bool = False) -> np.ndarray:
    """A regular grid on the unit square or cube. Without `ends`, a coarser one is a subset of a finer one."""
    axes = [np.linspace(0, 1, size, endpoint=ends) for size in sizes]
    return in_3d(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(sizes)))


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise InputError(f"This needs {module}. Install Raykiln with its extra: pip install 'PATH[mesh]'.") from None


def cell_list(cells: Any) -> CellList:
    to_numpy = require("vtkmodules.util.numpy_support").vtk_to_numpy
    return to_numpy(cells.GetOffsetsArray()), to_numpy(cells.GetConnectivityArray())


def polygons(points: np.ndarray, faces: np.ndarray, fields: Mapping[str, np.ndarray] | None = None) -> Any:
    """A surface from rows of point numbers, or a contour if the rows are pairs."""
    pyvista = require("pyvista")
    cells = pyvista.CellArray.from_regular_cells(np.ascontiguousarray(faces, np.int64), deep=True)
    surface = pyvista.PolyData(points, **{"lines" if faces.shape[1] == 2 else "faces": cells})
    surface.point_data.update(fields or {})
    return surface


def write_vtu(grid: Any, path: Path, *, overwrite: bool) -> None:
    writer = require("vtkmodules.vtkIOXML").vtkXMLUnstructuredGridWriter()
    writer.SetInputData(grid.cast_to_unstructured_grid())
    writer.SetCompressionLevel(1)
    with new_file(path, overwrite=overwrite) as temporary:
        writer.SetFileName(str(temporary))
        if not writer.Write():
            raise InputError(f"{path} cannot be written. Check that its disk has room.")
