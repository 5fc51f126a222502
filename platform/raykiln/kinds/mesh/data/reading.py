"""Read any mesh file."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.array_files import read_array_file
from raykiln.kinds.mesh.data.companions import file_problem
from raykiln.kinds.mesh.data.formats import ARRAY_SUFFIXES, SOLVER_SUFFIXES, UNKNOWN_FORMAT, BadMesh, format_of
from raykiln.kinds.mesh.data.mesh import Mesh
from raykiln.kinds.mesh.data.solver_files import read_solver_file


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
    if format_of(path) not in ARRAY_SUFFIXES + SOLVER_SUFFIXES:
        raise BadMesh(UNKNOWN_FORMAT)
    if problem := file_problem(path):
        raise BadMesh(problem)
    if format_of(path) in ARRAY_SUFFIXES:
        return read_array_file(path, coordinates)
    return iter([read_solver_file(path, blocks)])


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
            "blocks": [name for name, block in mesh.blocks.items() if block.used],
            "blocks_left_out": [name for name, block in mesh.blocks.items() if not block.used],
            "samples": 1 + sum(1 for _ in meshes),
            "bounds": [mesh.points.min(axis=0).tolist(), mesh.points.max(axis=0).tolist()],
        }
