"""Read the formats of solvers and CAD programs as one mesh."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.kinds.mesh.data.blocks import Block, choose, join, with_explicit_cells
from raykiln.kinds.mesh.data.formats import UNREADABLE, BadMesh, format_of
from raykiln.kinds.mesh.data.mesh import BOOKKEEPING, BlockFacts, Mesh, as_columns
from raykiln.kinds.mesh.data.native_readers import read_blocks
from raykiln.kinds.mesh.data.packed_grid import PackedGrid, require_sound
from raykiln.kinds.mesh.data.reader_process import in_reader_process


def read_solver_file(path: Path, block_names: Sequence[str] = ()) -> Mesh:
    packed, blocks = in_reader_process(_read, path.absolute(), tuple(block_names))
    point_fields, cell_fields, numbers = (
        {
            name: as_columns(np.atleast_1d(values))
            for name, values in arrays.items()
            if values.dtype.kind in "biuf" and not name.startswith(BOOKKEEPING)
        }
        for arrays in packed.data.values()
    )
    conditions = {name: values.ravel() for name, values in numbers.items() if values.size <= 64}
    grid, is_foam = packed.unpack(), format_of(path) == ".foam"
    return Mesh(packed.points, point_fields, cell_fields, conditions, grid, blocks=blocks, faces_leave_fluid=is_foam)


def _read(path: Path, names: Sequence[str]) -> tuple[PackedGrid, dict[str, BlockFacts]]:
    blocks = []
    for block in read_blocks(path):
        require_sound(block.grid)
        if block.grid.n_points and (grid := with_explicit_cells(block.grid)).n_points:
            blocks.append(replace(block, grid=grid))
    if not blocks:
        raise BadMesh(f"has no points. {UNREADABLE}")
    chosen = choose(blocks, names)
    used = {block.name for block in chosen}
    facts = {
        block.name: BlockFacts(block.name in used, tuple(name for _, name in block.fields()))
        for block in blocks
        if block.name
    }
    numbers = _common_field_data(chosen)
    packed = PackedGrid.of(join(chosen))
    packed.data["field_data"] = numbers
    return packed, facts


def _common_field_data(blocks: list[Block]) -> dict[str, Any]:
    """What blocks disagree on does not hold for the whole mesh."""
    found: dict[str, list[np.ndarray]] = {}
    for block in blocks:
        for name, values in block.grid.field_data.items():
            found.setdefault(name, []).append(np.asarray(values))
    return {name: first for name, (first, *rest) in found.items() if all(np.array_equal(first, each) for each in rest)}
