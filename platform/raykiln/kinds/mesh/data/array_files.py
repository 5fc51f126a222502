"""Read .npz and .h5 files. Their arrays have no declared roles, so the roles follow from the shapes."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.kinds.mesh.data.mesh import BadMesh, Mesh, as_columns, grid_points, in_3d, require

_COORDINATE_NAMES = ("points", "pos", "positions", "xyz", "vertices", "nodes")
_FACE_NAMES = ("faces", "triangles", "quads", "lines")
_MOST_CONDITIONS = 64


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every numeric array by name. An HDF5 file's attributes count, and its groups give names like `a/b`."""
    arrays: dict[str, Any] = {}
    try:
        if path.suffix.lower() == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays |= archive
        else:
            h5py = require("h5py")

            def keep(name: str, item: Any) -> None:
                if isinstance(item, h5py.Dataset):
                    arrays[name] = item[()]

            with h5py.File(path, "r") as file:
                arrays |= file.attrs
                file.visititems(keep)
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        advice = "Save numeric arrays only." if "pickle" in str(error) else "It may be cut off: copy it again."
        raise BadMesh(f"cannot be read ({error}). {advice}") from None
    return {name: array for name, value in arrays.items() if (array := np.asarray(value)).dtype.kind in "biuf"}


def read_array_file(path: Path, coordinates: str | None = None) -> Iterator[Mesh]:
    """One mesh, or one for each index of a leading sample axis."""
    arrays = load_arrays(path)
    named = [name for name in arrays if _is_coordinates(name)]
    if coordinates and coordinates not in arrays:
        raise BadMesh(f"has no array {coordinates!r}. Set data.coordinates to one of: {', '.join(arrays)}.")
    if name := coordinates or next(iter(named), None):
        points = arrays.pop(name)
        if points.ndim == 2 and points.shape[1] > 3 >= len(points):
            points = points.T
        if points.ndim not in (2, 3) or not 1 <= points.shape[-1] <= 3 or not points.size:
            shapes = "[points, 2 or 3] or [samples, points, 2 or 3]"
            raise BadMesh(f"has {name!r} of shape {list(points.shape)}. Coordinates need the shape {shapes}.")
        return _meshes(points, arrays)

    grids = Counter(array.shape[:3] for array in arrays.values() if array.ndim in (3, 4))
    if not grids:
        found = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "no numeric array"
        advice = "Name them `points`, or set data.coordinates."
        raise BadMesh(f"has neither coordinates nor grids of shape [samples, rows, columns]; it has {found}. {advice}")
    samples, rows, columns = shape = grids.most_common(1)[0][0]
    for name, array in arrays.items():
        if array.shape[:3] == shape:
            arrays[name] = array.reshape(samples, rows * columns, -1)
    return _meshes(grid_points(rows, columns), arrays)


def _is_coordinates(name: str) -> bool:
    last = name.rpartition("/")[2].lower()
    return last in _COORDINATE_NAMES or last.startswith("coord")


def _meshes(points: np.ndarray, arrays: dict[str, np.ndarray]) -> Iterator[Mesh]:
    count = points.shape[-2]
    faces = next((arrays.pop(name) for name in _FACE_NAMES if name in arrays), None)
    if faces is not None and not (
        faces.dtype.kind in "iu" and faces.ndim == 2 and faces.size and 0 <= faces.min() <= faces.max() < count
    ):
        raise BadMesh(f"has faces that are not rows of point numbers from 0 to {count - 1}. Count them from 0.")

    def per_face(array: np.ndarray) -> bool:
        return faces is not None and array.ndim in (1, 2) and len(array) == len(faces) != count

    def stacked(array: np.ndarray) -> bool:
        # [points, components] is the likelier reading of a square array.
        return array.ndim >= 2 and array.shape[1] == count and (array.ndim > 2 or len(array) != count or count > 9)

    sizes = [len(array) for array in arrays.values() if stacked(array) and not per_face(array)]
    samples = len(points) if points.ndim == 3 else max(sizes, default=0)
    for index in range(max(1, samples)):
        fields, cell_fields, conditions = {}, {}, {}
        for name, array in arrays.items():
            per_sample = samples > 0 and array.shape[:1] == (samples,)
            if per_sample and stacked(array):
                fields[name] = as_columns(array[index])
            elif per_face(array):
                cell_fields[name] = as_columns(array)
            elif array.shape[:1] == (count,) and not (per_sample and array.size <= samples * _MOST_CONDITIONS):
                fields[name] = as_columns(array)
            elif (value := array[index] if per_sample else array).size <= _MOST_CONDITIONS:
                conditions[name] = np.ravel(value)
        own = in_3d(points[index] if points.ndim == 3 else points)
        yield Mesh(own, fields, cell_fields, conditions, None if faces is None else polygons(own, faces))


def polygons(points: np.ndarray, faces: np.ndarray, fields: Mapping[str, np.ndarray] | None = None) -> Any:
    """A surface from rows of point numbers, or a contour if the rows are pairs."""
    pyvista = require("pyvista")
    cells = pyvista.CellArray.from_regular_cells(np.ascontiguousarray(faces, np.int64), deep=True)
    surface = pyvista.PolyData(points, **{"lines" if faces.shape[1] == 2 else "faces": cells})
    surface.point_data.update(fields or {})
    return surface
