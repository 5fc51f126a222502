"""Read any mesh file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.array_files import read_array_file
from raykiln.kinds.mesh.data.formats import ARRAY_SUFFIXES, SOLVER_SUFFIXES, UNKNOWN_FORMAT, ending_problem
from raykiln.kinds.mesh.data.mesh import BadMesh, Mesh
from raykiln.kinds.mesh.data.solver_files import read_solver_file


@contextlib.contextmanager
def naming(path: object, key: str = "") -> Iterator[None]:
    """Turn what is wrong with a mesh into an input error that names its file."""
    try:
        yield
    except BadMesh as error:
        raise InputError.at(key, f"{path} {error}") from None


def read_meshes(path: Path, coordinates: str | None = None) -> Iterator[Mesh]:
    """The file's meshes: one, or for arrays with a sample axis several. Raises BadMesh."""
    if not path.is_file():
        raise BadMesh("is not a file. Check the path.")
    if problem := ending_problem(path):
        raise BadMesh(problem)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_array_file(path, coordinates)
    if path.suffix.lower() in SOLVER_SUFFIXES:
        return iter([read_solver_file(path)])
    raise BadMesh(UNKNOWN_FORMAT)


def inspect_file(path: Path, coordinates: str | None = None) -> dict[str, Any]:
    """The counts and fields of a file's first mesh."""
    with naming(path):
        meshes = read_meshes(path, coordinates)
        mesh = next(meshes)
        return {
            "points": len(mesh.points),
            "cells": mesh.cells,
            "point_fields": {name: values.shape[1] for name, values in mesh.point_fields.items()},
            "cell_fields": {name: values.shape[1] for name, values in mesh.cell_fields.items()},
            "conditions": {name: len(values) for name, values in mesh.conditions.items()},
            "unplaced_arrays": list(mesh.unplaced),
            "samples": 1 + sum(1 for _ in meshes),
            "bounds": [mesh.points.min(axis=0).tolist(), mesh.points.max(axis=0).tolist()],
        }
