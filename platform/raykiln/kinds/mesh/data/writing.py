"""Write a mesh for ParaView."""

from pathlib import Path
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.companions import companions, members
from raykiln.kinds.mesh.data.mesh import require
from raykiln.outputs import new_file, require_new


def require_output(path: Path, source: Path | None, *, overwrite: bool) -> None:
    """That a prediction for the mesh in `source` may be written there."""
    if path.suffix != ".vtu":
        raise InputError(f"{path} must end in .vtu, which is what is written.")
    for each in (source, *companions(source, members)) if source and path.exists() else ():
        if each.exists() and path.samefile(each):
            what = "the input" if each == source else f"a part of the input {source}"
            raise InputError(f"{path} is {what}, whose own fields would be lost. Choose another name.")
    require_new(path, overwrite=overwrite)


def write_vtu(grid: Any, path: Path, *, overwrite: bool) -> None:
    writer = require("vtkmodules.vtkIOXML").vtkXMLUnstructuredGridWriter()
    writer.SetInputData(grid.cast_to_unstructured_grid())
    writer.SetCompressionLevel(1)
    with new_file(path, overwrite=overwrite) as temporary:
        writer.SetFileName(str(temporary))
        if not writer.Write():
            raise InputError(f"{path} cannot be written. Check that its disk has room.")
