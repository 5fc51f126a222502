"""A surrogate's answer for one mesh, and its file for ParaView."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.mesh.files.companions import companions, members
from raykiln.kinds.mesh.files.mesh import Mesh, require, write_vtu
from raykiln.kinds.mesh.scores import Scorer
from raykiln.outputs import require_new
from raykiln.runs.lookup import PathLike


@dataclass(frozen=True)
class Prediction:
    mesh: Mesh
    values: np.ndarray
    """[rows, targets], in the targets' own units."""
    truth: np.ndarray | None
    """The same from the file, if it has every target."""
    areas: np.ndarray | None
    conditions: dict[str, list[float]]
    scorer: Scorer
    warnings: tuple[str, ...] = ()
    source: Path | None = None

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """Each target's predicted values, [rows, components]."""
        return {name: self.values[:, columns] for name, columns in self.scorer.schema.target_slices().items()}

    def sums(self) -> np.ndarray:
        assert self.truth is not None
        return self.scorer.sums(self.values, self.truth, self.areas, self.conditions)

    def summary(self) -> dict[str, Any]:
        """Drag and lift for a surface, and how both compare with the file's own fields if it has them."""
        schema = self.scorer.schema
        summary: dict[str, Any] = {f"{schema.location}s": len(self.values), "fields": schema.targets}
        for prefix, values in (("", self.values), ("true_", self.truth)):
            forces = None if values is None else self.scorer.forces(values, self.areas, self.conditions)
            if forces is not None and not np.isnan(forces).any():
                summary |= {f"{prefix}drag": float(forces[0]), f"{prefix}lift": float(forces[1])}
        if self.truth is not None:
            summary["rel_l2"] = self.scorer.metrics(self.sums()[None])["rel_l2"]
        return summary

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the mesh as .vtu. A prediction takes its target's name, beside `NAME_true` and `NAME_error`."""
        require_output(Path(path), self.source, overwrite=overwrite)
        mesh, schema = self.mesh, self.scorer.schema
        if mesh.grid is None:
            grid = require("pyvista").PolyData(mesh.points)
            grid.point_data.update(mesh.point_fields)
        else:
            grid = mesh.grid.copy(deep=False)
        data = getattr(grid, f"{schema.location}_data")
        for name, columns in schema.target_slices().items():
            for other in (grid.point_data, grid.cell_data):
                other.pop(name, None)
            data[name] = self.values[:, columns]
            if self.truth is not None:
                data[f"{name}_true"] = self.truth[:, columns]
                data[f"{name}_error"] = self.values[:, columns] - self.truth[:, columns]
        grid.set_active_scalars(next(iter(schema.targets)), preference=schema.location)
        write_vtu(grid, Path(path), overwrite=overwrite)


def require_output(path: Path, source: Path | None, *, overwrite: bool) -> None:
    """That a prediction for the mesh in `source` may be written there."""
    if path.suffix != ".vtu":
        raise InputError(f"{path} must end in .vtu, which is what is written.")
    for each in (source, *companions(source, members)) if source and path.exists() else ():
        if each.exists() and path.samefile(each):
            what = "the input" if each == source else f"a part of the input {source}"
            raise InputError(f"{path} is {what}, whose own fields would be lost. Choose another name.")
    require_new(path, overwrite=overwrite)
