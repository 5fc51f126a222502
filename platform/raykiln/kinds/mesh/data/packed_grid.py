"""A VTK data set as plain arrays, which cross between processes at any size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raykiln.kinds.mesh.data.formats import UNREADABLE, BadMesh
from raykiln.kinds.mesh.data.mesh import require

_SURFACE_LISTS = ("Verts", "Lines", "Polys", "Strips")
_DATA = ("point_data", "cell_data", "field_data")

CellList = tuple[np.ndarray, np.ndarray]
"""Where each cell's point numbers start, and those numbers."""


@dataclass(frozen=True)
class PackedGrid:
    points: np.ndarray
    lists: dict[str, CellList]
    cell_types: np.ndarray | None
    """None for polygonal data."""
    data: dict[str, dict[str, np.ndarray]]

    @classmethod
    def of(cls, grid: Any) -> "PackedGrid":
        """`grid` is polygonal or unstructured."""
        data = {sort: {name: np.asarray(each) for name, each in getattr(grid, sort).items()} for sort in _DATA}
        types = None if grid.IsA("vtkPolyData") else np.asarray(grid.celltypes)
        return cls(np.asarray(grid.points), _lists(grid), types, data)

    def unpack(self) -> Any:
        pyvista = require("pyvista")
        lists = {name: pyvista.CellArray.from_arrays(*each, deep=True) for name, each in self.lists.items()}
        grid = pyvista.PolyData() if self.cell_types is None else pyvista.UnstructuredGrid()
        grid.points = self.points
        if self.cell_types is None:
            for name, cells in lists.items():
                getattr(grid, f"Set{name}")(cells)
        elif len(self.cell_types):
            types = pyvista.convert_array(self.cell_types.astype(np.uint8), deep=True)
            grid.SetPolyhedralCells(
                types, lists["Cells"], lists.get("PolyhedronFaceLocations"), lists.get("PolyhedronFaces")
            )
        for sort, arrays in self.data.items():
            for name, values in arrays.items():
                getattr(grid, sort).set_array(values, name)
        return grid


def cell_list(cells: Any) -> CellList:
    to_numpy = require("vtkmodules.util.numpy_support").vtk_to_numpy
    return to_numpy(cells.GetOffsetsArray()), to_numpy(cells.GetConnectivityArray())


def _lists(grid: Any) -> dict[str, CellList]:
    names = _SURFACE_LISTS if grid.IsA("vtkPolyData") else ("Cells", "PolyhedronFaces", "PolyhedronFaceLocations")
    lists = {name: getattr(grid, f"Get{name}")() for name in names}
    return {name: cell_list(cells) for name, cells in lists.items() if cells and cells.GetNumberOfCells()}


def require_sound(grid: Any) -> None:
    """VTK's filters trust a data set, and read outside its arrays if it contradicts itself."""
    for data, count in ((grid.point_data, grid.n_points), (grid.cell_data, grid.n_cells)):
        for name in data:
            if (found := data.GetAbstractArray(name).GetNumberOfTuples()) != count:
                raise BadMesh(f"has {found:,} values of {name!r} where it needs {count:,}. Export it again.")
    if not (grid.IsA("vtkPolyData") or grid.IsA("vtkUnstructuredGrid")):
        return
    lists = _lists(grid)
    for name, (starts, numbers) in lists.items():
        count = len(lists["PolyhedronFaces"][0]) - 1 if name == "PolyhedronFaceLocations" else grid.n_points
        if (np.diff(starts) < 0).any() or starts[-1] > len(numbers):
            raise BadMesh(f"has cells whose offsets do not fit their point numbers. {UNREADABLE}")
        if len(wrong := numbers[(numbers < 0) | (numbers >= count)]):
            raise BadMesh(f"has a cell with point {wrong[0]:,}, and only {count:,} points. Export it again.")
    if "Cells" in lists:
        sizes, types = np.diff(lists["Cells"][0]), grid.celltypes
        for number in np.unique(types):
            cell = require("vtkmodules.vtkCommonDataModel").vtkGenericCell.InstantiateCell(number)
            if cell is None:
                raise BadMesh(f"has cells of the unknown type {number}. {UNREADABLE}")
            # A type that takes any number of points starts with none.
            if len(wrong := sizes[(types == number) & (sizes < cell.GetNumberOfPoints())]):
                raise BadMesh(f"has a cell of type {number} with only {wrong[0]} points. Export it again.")
