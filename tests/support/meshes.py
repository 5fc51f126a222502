"""Small mesh files."""

import numpy as np

from raykiln.kinds.mesh.data.synth import ellipsoid_flow, sphere
from raykiln.kinds.mesh.files.mesh import polygons


def ellipsoid(points=60, axes=(1.3, 0.7, 0.5), inward=False):
    directions, triangles = sphere(points)
    positions, normals, cp = ellipsoid_flow(directions, np.array(axes))
    return polygons(positions, triangles[:, ::-1] if inward else triangles, {"normals": normals, "cp": cp})


def save(grid, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (grid.cast_to_unstructured_grid() if path.suffix == ".vtu" else grid).save(path)
    return path


def write_mixed_set(folder):
    """Meshes of several sizes, formats and windings, with a condition that adds lift. One has a single point."""
    rng = np.random.default_rng(0)
    for part, sizes in (("train", (90, 47, 120, 65, 33)), ("val", (80, 51, 64))):
        for index, size in enumerate(sizes):
            grid, angle = ellipsoid(size, rng.uniform(0.5, 1.5, 3), inward=index == 1), rng.uniform(1, 8)
            grid["cp"] = grid["cp"] - 0.1 * angle * (grid["normals"] @ [0.3, 0, 1])
            grid["wall heat"] = np.full(size, 300.0)
            grid.field_data["angle"] = [angle]
            save(grid, folder / part / f"{index}{('.vtu', '.vtp', '.vtk')[index % 3]}")
    lone = {"points": [[0.5, 0, 0]], "normals": [[1.0, 0, 0]], "cp": [1.0], "wall heat": [300.0], "angle": 2.0}
    np.savez(folder / "train/lone.npz", **lone)
    return {
        "kind": "mesh.transolver",
        "data": {
            "train": str(folder / "train"),
            "val": str(folder / "val"),
            "inputs": ["normals"],
            "targets": ["cp", "wall heat"],
            "conditions": ["angle"],
        },
        "model": {"width": 16, "layers": 2, "heads": 2, "slices": 6, "dropout": 0.1},
        "train": {"steps": 12, "batch": 2, "precision": "fp32"},
    }
