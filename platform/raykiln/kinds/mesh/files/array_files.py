"""Read .npz and .h5 files. Their arrays have no declared roles, so the roles follow from the shapes."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from raykiln.kinds.mesh.files.formats import BadMesh
from raykiln.kinds.mesh.files.mesh import Mesh, as_columns, grid_points, in_3d, polygons, require
from raykiln.kinds.mesh.files.reader_process import TOO_LARGE, in_reader_process

_COORDINATE_NAMES = ("points", "pos", "positions", "xyz", "vertices", "nodes")
_FACE_NAMES = ("faces", "triangles", "quads", "lines")
_MOST_CONDITIONS = 64
_MOST_COMPONENTS = 9
_SAVE_AGAIN = "Save it again with numpy.savez or h5py, with numeric arrays only."


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every numeric array by name. An HDF5 file's attributes count, and its groups give names like `a/b`."""
    try:
        if path.suffix.lower() == ".npz":
            return _npz_arrays(path)
        return in_reader_process(_hdf5_arrays, path.absolute())
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise BadMesh(f"cannot be read ({error}). {_SAVE_AGAIN}") from None
    except MemoryError:
        raise BadMesh(TOO_LARGE) from None


def _npz_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip
        _require_room(sum(each.file_size for each in archive.zip.infolist()))
        return _numeric(archive)


def _hdf5_arrays(path: Path) -> dict[str, np.ndarray]:
    h5py, items = require("h5py"), {}
    try:
        with h5py.File(path, "r") as file:
            file.visititems(lambda name, item: items.update({name: item} if isinstance(item, h5py.Dataset) else {}))
            _require_room(sum(item.nbytes for item in items.values() if item.shape))
            return _numeric(dict(file.attrs) | {name: item[()] for name, item in items.items()})
    except OSError as error:
        raise BadMesh(f"cannot be read ({error}). {_SAVE_AGAIN}") from None


def _require_room(size: int) -> None:
    """A small compressed file can stand for any size."""
    if size > psutil.virtual_memory().total:
        raise MemoryError


def _numeric(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: array for name, value in values.items() if (array := np.asarray(value)).dtype.kind in "biuf"}


def read_array_file(path: Path, coordinates: str | None = None) -> Iterator[Mesh]:
    """One mesh, or one for each index of a leading sample axis."""
    arrays = load_arrays(path)
    if (points := _take_coordinates(arrays, coordinates)) is not None:
        points_last = points.ndim == 2 and points.shape[1] > 3 >= len(points)
        points = points.T if points_last else points
        if points.ndim not in (2, 3) or not 1 <= points.shape[-1] <= 3 or not points.size:
            shapes = "[points, 2 or 3] or [samples, points, 2 or 3]"
            raise BadMesh(f"has coordinates of shape {list(points.shape)}. They need the shape {shapes}.")
        return _meshes(points, arrays, points_last)

    for name, array in arrays.items():
        if array.ndim == 4 and array.shape[1] <= 4 and array.shape[1] < min(array.shape[2:]):
            arrays[name] = np.moveaxis(array, 1, 3)  # Channels first, as PyTorch has them.
    grids = Counter(array.shape[:3] for array in arrays.values() if array.ndim in (3, 4))
    if not grids:
        found = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "no numeric array"
        advice = "Name them `points`, or set data.coordinates."
        raise BadMesh(f"has neither coordinates nor grids of shape [samples, rows, columns]; it has {found}. {advice}")
    samples, rows, columns = shape = grids.most_common(1)[0][0]
    for name, array in arrays.items():
        if array.shape[:3] == shape:
            arrays[name] = array.reshape(samples, rows * columns, -1)
    return _meshes(grid_points(rows, columns), arrays, points_last=False)


def _take_coordinates(arrays: dict[str, np.ndarray], given: str | None) -> np.ndarray | None:
    if given:
        if given not in arrays:
            raise BadMesh(f"has no array {given!r}. Set data.coordinates to one of: {', '.join(arrays)}.")
        return arrays.pop(given)
    last_names = {name.rpartition("/")[2].lower(): name for name in arrays}
    for prefix in ("coord_", "coords_", "coordinate", ""):
        axes = [last_names[prefix + axis] for axis in "xyz" if prefix + axis in last_names]
        # Bare x and y are also what machine learning calls its inputs and outputs.
        if len(axes) >= (2 if prefix else 3) and len({arrays[name].shape for name in axes}) == 1:  # noqa: SIM102
            if np.squeeze(arrays[axes[0]]).ndim == 1:
                return np.stack([arrays.pop(name).ravel() for name in axes], axis=1)
    named = [name for last, name in last_names.items() if last in _COORDINATE_NAMES or last.startswith("coord")]
    spatial = [name for name in named if {2, 3} & {*arrays[name].shape[:1], *arrays[name].shape[-1:]}]
    if len(named := spatial or named) > 1:
        raise BadMesh(f"has several arrays that could be its coordinates: {', '.join(named)}. Set data.coordinates.")
    return arrays.pop(named[0]) if named else None


def _meshes(points: np.ndarray, arrays: dict[str, np.ndarray], points_last: bool) -> Iterator[Mesh]:
    count = points.shape[-2]
    faces = next((arrays.pop(name) for name in _FACE_NAMES if name in arrays), None)
    if faces is not None and not (
        faces.dtype.kind in "iu" and faces.ndim == 2 and faces.size and 0 <= faces.min() <= faces.max() < count
    ):
        raise BadMesh(f"has faces that are not rows of point numbers from 0 to {count - 1}. Count them from 0.")
    lengths = (count,) if faces is None else (count, len(faces))

    def stacked(array: np.ndarray) -> bool:
        """Whether its first axis could count samples. [points, components] is likelier where that fits too."""
        plain = array.ndim == 2 and len(array) in lengths and array.shape[1] <= _MOST_COMPONENTS
        return not plain and any(size in lengths for size in array.shape[1:3])

    samples = len(points) if points.ndim == 3 else max(map(len, filter(stacked, arrays.values())), default=0)
    if points_last and samples <= 3:
        samples = 0  # Where the coordinates are [3, points], so is a vector field.
    for index in range(max(1, samples)):
        fields: list[dict[str, np.ndarray]] = [{}, {}]
        conditions, unplaced = {}, []
        for name, array in arrays.items():
            leads = samples > 0 and array.shape[:1] == (samples,)
            value = array[index] if leads and (stacked(array) or array[index].size <= _MOST_CONDITIONS) else array
            if value.ndim == 2 and len(value) not in lengths and len(value) <= _MOST_COMPONENTS:
                value = value.T if value.shape[1] in lengths else value
            if value.ndim and len(value) in lengths:
                fields[lengths.index(len(value))][name] = as_columns(value)
            elif value.size <= _MOST_CONDITIONS:
                conditions[name] = np.ravel(value)
            else:
                unplaced.append(f"{name} {list(array.shape)}")
        own = in_3d(points[index] if points.ndim == 3 else points)
        grid = None if faces is None else polygons(own, faces)
        yield Mesh(own, fields[0], fields[1], conditions, grid, unplaced=tuple(unplaced))
