"""Read the formats of solvers and CAD programs, with VTK and meshio."""

import contextlib
import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.formats import CUT_OFF
from raykiln.kinds.mesh.data.mesh import BadMesh, Mesh, as_columns, in_3d, require
from raykiln.kinds.mesh.data.wholeness import require_whole

_MESHIO_FORMATS = {".msh": "gmsh", ".su2": "su2"}
_BOOKKEEPING = ("gmsh:", "su2:", "vtk")


def read_solver_file(path: Path) -> Mesh:
    suffix = path.suffix.lower()
    try:
        require_whole(path)
        grid = _read_with_meshio(path, suffix) if suffix in _MESHIO_FORMATS else _read_with_vtk(path, suffix)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # On a damaged file these readers raise whatever their parser stumbles on.
        raise BadMesh(f"cannot be read ({str(error).strip()[:200] or type(error).__name__}). {CUT_OFF}") from None
    if grid is None or not grid.n_points:
        raise BadMesh(f"has no points. {CUT_OFF}")
    return from_grid(grid)


def from_grid(grid: Any) -> Mesh:
    def numeric(data: Any, count: int | None) -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(data[name]) for name in data.keys() if not name.startswith(_BOOKKEEPING)}  # noqa: SIM118
        for name, values in arrays.items():
            if count not in (None, len(values)):
                raise BadMesh(f"has {len(values):,} values of {name!r} where it needs {count:,}. {CUT_OFF}")
        return {name: as_columns(values) for name, values in arrays.items() if values.dtype.kind in "biuf"}

    conditions = {name: values.ravel() for name, values in numeric(grid.field_data, None).items() if values.size <= 64}
    point_fields, cell_fields = numeric(grid.point_data, grid.n_points), numeric(grid.cell_data, grid.n_cells)
    return Mesh(np.asarray(grid.points), point_fields, cell_fields, conditions, grid)


def _read_with_meshio(path: Path, suffix: str) -> Any:
    meshio, pyvista = require("meshio"), require("pyvista")
    try:
        # `meshio.read` would call sys.exit on a bad file, and the readers print their remarks.
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            mesh = getattr(meshio, _MESHIO_FORMATS[suffix]).read(str(path))
    except meshio.ReadError as error:
        raise ValueError(str(error) or f"not a {_MESHIO_FORMATS[suffix]} file") from None
    if not mesh.cells or any(block.data.max(initial=0) >= len(mesh.points) for block in mesh.cells):
        raise ValueError("its cells or their points are missing")
    mesh.points = in_3d(mesh.points)
    return pyvista.from_meshio(mesh)


def _read_with_vtk(path: Path, suffix: str) -> Any:
    pyvista = require("pyvista")
    with _complaints() as complaints, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        grid = _read_xdmf(path) if suffix in (".xdmf", ".xmf") else pyvista.get_reader(path, force_ext=suffix).read()
    if complaints:
        raise ValueError(complaints[0])
    if isinstance(grid, pyvista.MultiBlock):
        blocks = [block for block in grid.recursive_iterator() if block is not None]
        grid = blocks[0] if len(blocks) == 1 else grid.combine()
    return grid


def _read_xdmf(path: Path) -> Any:
    """The last time of a series. pyvista's own reader fails on a file that has no times."""
    reader = require("vtkmodules.vtkIOXdmf2").vtkXdmfReader()
    reader.SetFileName(str(path))
    reader.UpdateInformation()
    if times := reader.GetOutputInformation(0).Get(reader.GetExecutive().TIME_STEPS()):
        reader.UpdateTimeStep(times[-1])
    else:
        reader.Update()
    return require("pyvista").wrap(reader.GetOutputDataObject(0))


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    """VTK reports a damaged file only in its log, and returns the part that it could read."""
    core = require("vtkmodules.vtkCommonCore")
    found: list[str] = []
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        core.vtkLogger.SetStderrVerbosity(core.vtkLogger.VERBOSITY_OFF)
        core.vtkLogger.LogToFile(log.name, core.vtkLogger.TRUNCATE, core.vtkLogger.VERBOSITY_WARNING)
        try:
            yield found
        finally:
            core.vtkLogger.EndLogToFile(log.name)
        for level, text in re.findall(r"(ERR|WARN)\| (?:vtk\w+ \(\w+\): )?(.*)", log.read()):
            if "InformationKey" in text:
                continue  # A cached range, which is unreadable if a value is infinite.
            if level == "ERR" or re.search(r"error|unexpected|premature|EOF|could not|cannot", text, re.IGNORECASE):
                found.append(text)
