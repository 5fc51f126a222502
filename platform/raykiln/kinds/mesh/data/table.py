"""A mesh as the model sees it: one row for each point, or for each cell's centre."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raykiln.errors import nearest
from raykiln.kinds.mesh.data.surface import surface_areas, unit
from raykiln.kinds.mesh.files.formats import BadMesh
from raykiln.kinds.mesh.files.mesh import Mesh, as_columns
from raykiln.spec.values import Auto

Location = Literal["point", "cell"]

NORMALS = "normals"
"""An input of this name is computed from the surface, if the file has none."""


@dataclass(frozen=True)
class Table:
    location: Location
    positions: np.ndarray
    fields: dict[str, np.ndarray]
    areas: np.ndarray | None
    """[rows, 4], for a surface."""
    computed_normals: bool


def tabulate(mesh: Mesh, inputs: Sequence[str], targets: Sequence[str], location: Location | Auto = "auto") -> Table:
    """By default the rows are points if every target is a point field. Fields of the other sort are averaged over."""
    if location == "auto":
        location = "cell" if (mesh.cell_fields.keys() - mesh.point_fields.keys()) & {*targets} else "point"
    if location == "cell" and not mesh.cells:
        raise BadMesh("has no cells, and the fields are on cells. Give a file with cells.")
    _require_finite("its coordinates", mesh.points, "point", partial=False)
    areas = surface_areas(mesh.grid, location) if mesh.wall_areas is None else mesh.wall_areas

    fields, computed_normals = {}, False
    for name in dict.fromkeys([*inputs, *targets]):
        if name in mesh.point_fields or name in mesh.cell_fields:
            fields[name] = _at(mesh, name, location)
        elif name == NORMALS and name in inputs and areas is not None:
            fields[name], computed_normals = unit(areas), True
        else:
            raise BadMesh(_missing(mesh, name))
    # Exporters disagree on which way stored normals point. The model always gets them outward.
    if NORMALS in inputs and areas is not None and mesh.wall_areas is None:
        normals = fields[NORMALS]
        if normals.shape[1] in (2, 3) and (normals * areas[:, : normals.shape[1]]).sum() < 0:
            fields[NORMALS] = -normals
    # Only the forces heed the fluid's side, so that a model gets the same normals from every format.
    if mesh.faces_leave_fluid and areas is not None:
        areas = surface_areas(mesh.grid, location, faces_leave_fluid=True)
    positions = mesh.points if location == "point" else np.asarray(mesh.grid.cell_centers().points)
    return Table(location, positions, fields, areas, computed_normals)


def _at(mesh: Mesh, name: str, location: Location) -> np.ndarray:
    fields = {"point": mesh.point_fields, "cell": mesh.cell_fields}
    source = location if name in fields[location] else "cell" if location == "point" else "point"
    values = fields[source][name]
    _require_finite(f"the field {name!r}", values, source, partial=name in mesh.partial)
    if source == location:
        return values
    bare = type(mesh.grid)()
    bare.CopyStructure(mesh.grid)
    getattr(bare, f"{source}_data")["values"] = values.astype(np.float64)
    moved = bare.point_data_to_cell_data() if location == "cell" else bare.cell_data_to_point_data()
    return as_columns(getattr(moved, f"{location}_data")["values"])


def _require_finite(what: str, values: np.ndarray, unit_name: str, *, partial: bool) -> None:
    bad = np.flatnonzero((np.isinf(values) if partial else ~np.isfinite(values)).any(axis=1))
    if len(bad):
        kind = "NaN" if np.isnan(values[bad[0]]).any() else "infinity"
        where = f"{unit_name} {bad[0]}" + (f" and {len(bad) - 1:,} more" if len(bad) > 1 else "")
        raise BadMesh(f"has {kind} in {what}, at {where}. Mend the file, or leave it out.")


def _missing(mesh: Mesh, name: str) -> str:
    if having := [block for block, fields in mesh.blocks.items() if name in fields]:
        return f"has the field {name!r} only in the blocks {', '.join(having)}. Name those in data.blocks."
    sorts: dict[str, Collection[str]] = {
        "point fields": mesh.point_fields,
        "cell fields": mesh.cell_fields,
        "conditions": mesh.conditions,
        "arrays of an unknown shape": mesh.unplaced,
    }
    has = "; ".join(f"{sort} {', '.join(names)}" for sort, names in sorts.items() if names) or "no fields"
    by_case = {each.lower(): each for each in (*mesh.point_fields, *mesh.cell_fields)}
    near = nearest(name, by_case)
    advice = f"Did you mean {by_case[near]}?" if near else "Name one of those, or leave the file out."
    return f"has no field {name!r}. It has {has}. {advice}"
