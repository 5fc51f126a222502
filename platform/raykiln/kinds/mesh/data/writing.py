"""Write a mesh for ParaView."""

from pathlib import Path
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.mesh import require
from raykiln.runs.store import Store


def write_vtu(grid: Any, path: Path) -> None:
    writer = require("vtkmodules.vtkIOXML").vtkXMLUnstructuredGridWriter()
    writer.SetInputData(grid.cast_to_unstructured_grid())
    writer.SetCompressionLevel(1)
    with Store(path.parent).writing(path.name, durable=False) as temporary:
        temporary.touch()  # VTK would only log why it cannot.
        writer.SetFileName(str(temporary))
        if not writer.Write():
            raise InputError(f"{path} cannot be written. Check that its disk has room.")
