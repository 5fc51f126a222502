"""Read any mesh file. A solver's file is read in the reader's process, and its blocks are joined there."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.mesh.files.array_files import read_array_file
from raykiln.kinds.mesh.files.blocks import Block, choose, join, with_explicit_cells
from raykiln.kinds.mesh.files.companions import file_problem
from raykiln.kinds.mesh.files.formats import ARRAY_SUFFIXES, SUFFIXES, UNKNOWN_FORMAT, UNREADABLE, BadMesh, format_of
from raykiln.kinds.mesh.files.mesh import BOOKKEEPING, CellList, Mesh, as_columns, cell_list, require
from raykiln.kinds.mesh.files.native_readers import read_blocks
from raykiln.kinds.mesh.files.reader_process import in_reader_process

_SURFACE_LISTS = ("Verts", "Lines", "Polys", "Strips")
_DATA = ("point_data", "cell_data", "field_data")


@contextlib.contextmanager
def naming(path: object, key: str = "") -> Iterator[None]:
    """Turn what is wrong with a mesh into an input error that names its file."""
    try:
        yield
    except BadMesh as error:
        raise InputError.at(key, f"{path} {error}") from None


def read_meshes(path: Path, coordinates: str | None = None, blocks: Sequence[str] = ()) -> Iterator[Mesh]:
    """The file's meshes: one, or for arrays with a sample axis several. Raises BadMesh."""
    if (path / "system/controlDict").is_file():
        raise BadMesh(f"is the folder of an OpenFOAM case. Make an empty file {path / 'case.foam'}, and name that.")
    if not path.is_file():
        raise BadMesh("is not a file. Check the path.")
    if not os.access(path, os.R_OK):
        raise BadMesh("is not readable. Change its permissions.")
    if format_of(path) not in SUFFIXES:
        raise BadMesh(UNKNOWN_FORMAT)
    if problem := file_problem(path):
        raise BadMesh(problem)
    if format_of(path) in ARRAY_SUFFIXES:
        return read_array_file(path, coordinates)
    return iter([_read_solver_file(path, blocks)])


def inspect_file(path: Path, coordinates: str | None = None, blocks: Sequence[str] = ()) -> dict[str, Any]:
    """The counts and fields of a file's first mesh."""
    with naming(path):
        meshes = read_meshes(path, coordinates, blocks)
        mesh = next(meshes)
        return {
            "points": len(mesh.points),
            "cells": mesh.cells,
            "point_fields": {name: values.shape[1] for name, values in mesh.point_fields.items()},
            "cell_fields": {name: values.shape[1] for name, values in mesh.cell_fields.items()},
            "conditions": {name: len(values) for name, values in mesh.conditions.items()},
            "unplaced_arrays": list(mesh.unplaced),
            "blocks": [name for name in mesh.blocks if name in mesh.used_blocks],
            "blocks_left_out": [name for name in mesh.blocks if name not in mesh.used_blocks],
            "samples": 1 + sum(1 for _ in meshes),
            "bounds": [mesh.points.min(axis=0).tolist(), mesh.points.max(axis=0).tolist()],
        }


@dataclass(frozen=True)
class PackedGrid:
    """A VTK data set as plain arrays, which cross between processes at any size."""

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


def _read_solver_file(path: Path, block_names: Sequence[str]) -> Mesh:
    packed, blocks, used = in_reader_process(_read, path.absolute(), tuple(block_names))
    point_fields, cell_fields, numbers = (
        {
            name: as_columns(np.atleast_1d(values))
            for name, values in arrays.items()
            if values.dtype.kind in "biuf" and not name.startswith(BOOKKEEPING)
        }
        for arrays in packed.data.values()
    )
    conditions = {name: values.ravel() for name, values in numbers.items() if values.size <= 64}
    mesh = Mesh(packed.points, point_fields, cell_fields, conditions, packed.unpack(), blocks=blocks, used_blocks=used)
    return replace(mesh, faces_leave_fluid=format_of(path) == ".foam")


def _read(path: Path, names: Sequence[str]) -> tuple[PackedGrid, dict[str, list[str]], frozenset[str]]:
    blocks = []
    for block in read_blocks(path):
        require_sound(block.grid)
        if block.grid.n_points and (grid := with_explicit_cells(block.grid)).n_points:
            blocks.append(replace(block, grid=grid))
    if not blocks:
        raise BadMesh(f"has no points. {UNREADABLE}")
    chosen = choose(blocks, names)
    fields = {block.name: [name for _, name in block.fields()] for block in blocks if block.name}
    numbers = _common_field_data(chosen)
    packed = PackedGrid.of(join(chosen))
    packed.data["field_data"] = numbers
    return packed, fields, frozenset(block.name for block in chosen)


def _common_field_data(blocks: list[Block]) -> dict[str, Any]:
    """What blocks disagree on does not hold for the whole mesh."""
    found: dict[str, list[np.ndarray]] = {}
    for block in blocks:
        for name, values in block.grid.field_data.items():
            found.setdefault(name, []).append(np.asarray(values))
    return {name: first for name, (first, *rest) in found.items() if all(np.array_equal(first, each) for each in rest)}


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
