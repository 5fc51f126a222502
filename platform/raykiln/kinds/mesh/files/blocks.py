"""Make one mesh of a file's blocks, with each part of the body in it once."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from raykiln.kinds.mesh.files.formats import BadMesh
from raykiln.kinds.mesh.files.mesh import BOOKKEEPING, cell_list, require, weld

_GHOSTS = "vtkGhostType"
_NOT_ITS_OWN = 1 | 8 | 32
"""VTK's marks for a cell that another piece owns, that is refined elsewhere, or that is hidden."""
_PROBES = 200
_BYTES_PER_POINT = 100
_CHOOSE = "Choose among them with data.blocks, or with --block."


@dataclass(frozen=True)
class Block:
    name: str
    """Its path in the file, such as `boundary/wall`. The pieces of one block share it."""
    grid: Any
    has_seams: bool = False
    """Its reader made it of several pieces, and repeated the points between them."""

    def fields(self) -> dict[tuple[str, str], Any]:
        sorts = {sort: getattr(self.grid, sort) for sort in ("point_data", "cell_data")}
        return {(sort, name): data[name] for sort, data in sorts.items() for name in data if _is_field(data, name)}


def _is_field(data: Any, name: str) -> bool:
    return not name.startswith(BOOKKEEPING) and data.GetArray(name) is not None


def with_explicit_cells(grid: Any) -> Any:
    """As polygonal or unstructured data, without ghost cells."""
    is_regular = grid.IsA("vtkImageData") or grid.IsA("vtkRectilinearGrid")
    if is_regular and grid.n_points * _BYTES_PER_POINT > psutil.virtual_memory().total:
        raise MemoryError  # A few bytes can declare such a grid.
    ghosts = np.asarray(grid.cell_data[_GHOSTS]).astype(int) & _NOT_ITS_OWN if _GHOSTS in grid.cell_data else None
    if not (grid.IsA("vtkUnstructuredGrid") or (grid.IsA("vtkPolyData") and ghosts is None)):
        grid = _appended([grid])
    return grid if ghosts is None or not ghosts.any() else _without(grid, ghosts > 0)


def choose(blocks: list[Block], names: Sequence[str]) -> list[Block]:
    """Those that are named, or else all but the boundaries, slices and bare copies of others."""
    if names and any(block.name for block in blocks):
        for name in names:
            if not any(_is_named(block, name) for block in blocks):
                has = ", ".join(dict.fromkeys(block.name for block in blocks))
                raise BadMesh(f"has no block {name!r}. It has {has}. {_CHOOSE}")
        blocks = [block for block in blocks if any(_is_named(block, name) for name in names)]
    if len({block.name for block in blocks}) == 1 and len({_rank(block) for block in blocks}) == 1:
        return blocks
    chosen: list[Block] = []
    for rank in sorted({_rank(block) for block in blocks}, reverse=True):
        bodies = list(chosen)
        chosen += [block for block in blocks if _rank(block) == rank and not _lies_in(block, bodies)]
    kept = set(map(id, chosen))
    return [block for block in blocks if id(block) in kept]


def _is_named(block: Block, name: str) -> bool:
    return f"/{name}/" in f"/{block.name}/" or fnmatch.fnmatchcase(f"/{block.name}/", f"*/{name}/*")


def _rank(block: Block) -> tuple[int, bool]:
    return block.grid.GetMaxSpatialDimension() if block.grid.n_cells else 0, bool(block.fields())


def _lies_in(block: Block, bodies: list[Block]) -> bool:
    """A shell or a beam that stands out from a solid does not, and so is a part of the body."""
    points = np.asarray(block.grid.points, np.float64)[:: 1 + block.grid.n_points // _PROBES]
    for body in bodies:
        # One coordinate is enough to find the few points that could match, with no tree over a large volume.
        own = np.asarray(body.grid.points)
        shared = set(map(tuple, own[np.isin(own[:, 0], points[:, 0])].tolist()))
        points = points[[point not in shared for point in map(tuple, points.tolist())]]
    for body in bodies:
        if len(points) and body.grid.n_cells:
            nearest = body.grid.find_closest_cell(points, return_closest_point=True)[1]
            points = points[np.linalg.norm(points - nearest, axis=1) > 1e-4 * body.grid.length]
    return not len(points)


def join(blocks: list[Block]) -> Any:
    """It has the fields that every block has."""
    blocks = _overlaid(blocks)
    if len(blocks) == 1 and not blocks[0].has_seams:
        return blocks[0].grid
    grid = _appended([block.grid for block in blocks])
    point_owners, cell_owners = (
        np.repeat(np.arange(len(blocks)), [getattr(block.grid, count) for block in blocks])
        for count in ("n_points", "n_cells")
    )
    places = weld(np.asarray(grid.points))[1]
    twins = np.unique(places, return_index=True)[1][places]
    # Where a field jumps from one block to the next, each side keeps its own points.
    alike = _agree(grid.point_data, twins)
    on_seam = (point_owners[twins] != point_owners) | any(block.has_seams for block in blocks)
    numbers = np.where(alike & on_seam, twins, np.arange(grid.n_points))
    if not grid.n_cells:
        return grid

    starts, corners = cell_list(grid.GetCells())
    marks = np.random.default_rng(0).integers(1 << 64, size=grid.n_points, dtype=np.uint64)
    _, firsts, groups = np.unique(_cell_sums(marks[places[corners]], starts), return_index=True, return_inverse=True)
    cell_twins = firsts[groups]
    repeated = cell_owners[cell_twins] != cell_owners
    values = _cell_sums(marks[np.where(alike, twins, np.arange(grid.n_points))[corners]], starts)
    same_values = _agree(grid.cell_data, cell_twins) & (values == values[cell_twins])
    if len(clashes := np.flatnonzero(repeated & ~same_values)):
        raise _overlap(blocks[cell_owners[cell_twins[clashes[0]]]], blocks[cell_owners[clashes[0]]])

    corners[:] = numbers[corners]
    if (faces := grid.GetPolyhedronFaces()) and faces.GetNumberOfCells():
        face_corners = cell_list(faces)[1]
        face_corners[:] = numbers[face_corners]
    return _without(grid, repeated)


def _overlaid(blocks: list[Block]) -> list[Block]:
    """Blocks on one mesh become one that has all their fields, as when each field is a series of its own."""
    found: dict[int, Block] = {}
    for block in blocks:
        grid = _appended([block.grid]) if len(blocks) > 1 and block.grid.IsA("vtkPolyData") else block.grid
        cells = cell_list(grid.GetCells()) if len(blocks) > 1 and grid.n_cells else ()
        shape = hash((np.asarray(grid.points, np.float32).tobytes(), *(each.astype(int).tobytes() for each in cells)))
        first = found.setdefault(shape, block)
        for (sort, name), values in block.fields().items() if first is not block else ():
            data = getattr(first.grid, sort)
            if name in data and not np.array_equal(data[name], values, equal_nan=True):
                raise _overlap(first, block)
            data[name] = values
    return list(found.values())


def _overlap(first: Block, second: Block) -> BadMesh:
    if first.name == second.name:
        return BadMesh("has pieces that give the same cells different values. Export it as one piece.")
    return BadMesh(
        f"has the blocks {first.name} and {second.name}, which give the same cells different values. {_CHOOSE}"
    )


def _agree(data: Any, twins: np.ndarray) -> np.ndarray:
    """Whether each row has its twin's values in every field, but for rounding."""
    rows = np.flatnonzero(twins != np.arange(len(twins)))
    same = np.ones(len(twins), bool)
    for name in (name for name in data if _is_field(data, name)):
        values = np.asarray(data[name], np.float64).reshape(len(twins), -1)
        tolerance = 1e-6 * np.abs(values[np.isfinite(values)]).max(initial=0)
        same[rows] &= np.isclose(values[rows], values[twins[rows]], 0, tolerance, equal_nan=True).all(axis=1)
    return same


def _cell_sums(marks: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """With a random mark for each point, two cells have the same sum only if they have the same points."""
    sums: np.ndarray = np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(marks)])[starts])
    return sums


def _appended(grids: list[Any]) -> Any:
    pyvista, append = require("pyvista"), require("vtkmodules.vtkFiltersCore").vtkAppendFilter()
    types = {np.asarray(grid.points).dtype for grid in grids}
    append.SetOutputPointsPrecision(append.SINGLE_PRECISION if types == {np.dtype("f4")} else append.DOUBLE_PRECISION)
    for grid in grids:
        own = grid.copy(deep=False)
        for data in (own.point_data, own.cell_data):
            data.pop(_GHOSTS, None)
            # VTK would drop a field that blocks hold in different types, or that only some mark as their scalars.
            if len(grids) > 1:
                arrays = {name: np.asarray(data[name], np.float64) for name in data if _is_field(data, name)}
                data.clear()
                for name, values in arrays.items():
                    data.set_array(values, name)
        append.AddInputData(own)
    append.Update()
    joined = pyvista.wrap(append.GetOutput())
    joined.GetFieldData().ShallowCopy(grids[0].GetFieldData())
    return joined


def _without(grid: Any, unwanted: np.ndarray) -> Any:
    """Without these cells, and without the points that no cell has."""
    if not unwanted.any():
        return grid.remove_unused_points()
    return grid.extract_cells(np.flatnonzero(~unwanted), pass_cell_ids=False, pass_point_ids=False)
