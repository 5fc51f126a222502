"""Read the public benchmarks' files as meshes."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from raykiln.kinds.mesh.data.layouts import LAYOUTS, Case
from raykiln.kinds.mesh.data.surface import surface_areas, unit
from raykiln.kinds.mesh.files.array_files import load_arrays
from raykiln.kinds.mesh.files.formats import BadMesh
from raykiln.kinds.mesh.files.mesh import Mesh, grid_points, in_3d
from raykiln.kinds.mesh.files.reading import naming, read_meshes

_DARCY_STRIDE = 5
_HISTORY_FRAMES = 10
_FETCH = "It is not the published file: fetch that."


def read_case(case: Case, coordinates: str | None = None, blocks: Sequence[str] = ()) -> Iterator[Mesh]:
    if case.layout not in _READERS:
        yield from read_meshes(case.paths[0], coordinates, blocks)
        return
    try:
        yield from _READERS[case.layout](case)
    except KeyError as error:
        problem = f"or its companion has no {error}, which the {case.layout} layout needs."
        raise BadMesh(f"{problem} Fetch it again.") from None
    except (ValueError, IndexError) as error:
        raise BadMesh(f"is not shaped as the {case.layout} layout needs ({error}). Fetch it again.") from None


def _samples(case: Case, total: int, train: int, val: int, *, val_is_last: bool) -> range:
    """The published split. A smaller file is split in the same proportion."""
    if total < train + val:
        val = max(1, total * val // (train + val))
        train = total - val
    if case.part == "train":
        return range(train)
    return range(total - val, total) if val_is_last else range(train, train + val)


def _matlab(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return dict(loadmat(path))
    except NotImplementedError:  # Version 7.3 is HDF5, with the axes reversed.
        return {name: array.T for name, array in load_arrays(path).items()}
    except (OSError, MatReadError, zlib.error) as error:
        raise BadMesh(f"cannot be read ({error}). {_FETCH}") from None


def _npy(case: Case) -> list[np.ndarray]:
    arrays = []
    for path in case.paths:
        with naming(path, case.key):
            try:
                arrays.append(np.load(path, mmap_mode="r", allow_pickle=False))
            except (ValueError, EOFError) as error:
                raise BadMesh(f"cannot be read ({error}). {_FETCH}") from None
    return arrays


def _each_mesh(case: Case) -> list[Mesh]:
    meshes = []
    for path in case.paths:
        with naming(path, case.key):
            meshes.append(next(read_meshes(path)))
    return meshes


def _darcy(case: Case) -> Iterator[Mesh]:
    arrays = _matlab(case.paths[0])
    fields = {name: arrays[name][:, ::_DARCY_STRIDE, ::_DARCY_STRIDE] for name in ("coeff", "sol")}
    samples, *sizes = fields["sol"].shape
    points = grid_points(*sizes, ends=True)
    for index in range(min(samples, 1000 if case.part == "train" else 200)):
        yield Mesh(points, {name: values[index].reshape(len(points), 1) for name, values in fields.items()})


def _navier_stokes(case: Case) -> Iterator[Mesh]:
    """Every frame from the eleventh on is a sample, with the ten true frames before it as input."""
    frames = _matlab(case.paths[0])["u"]
    samples, rows, columns, times = frames.shape
    points = grid_points(rows, columns, ends=True)
    for index in _samples(case, samples, 1000, 200, val_is_last=True):
        own = frames[index].reshape(-1, times)
        for time in range(_HISTORY_FRAMES, times):
            yield Mesh(points, {"history": own[:, time - _HISTORY_FRAMES : time], "vorticity": own[:, [time]]})


def _plasticity(case: Case) -> Iterator[Mesh]:
    arrays = _matlab(case.paths[0])
    samples, rows, columns, times, _ = arrays["output"].shape
    points = grid_points(rows, columns, ends=True)
    for index in _samples(case, samples, 900, 80, val_is_last=True):
        die = np.repeat(arrays["input"][index], columns).reshape(len(points), 1)
        for number, time in enumerate(np.linspace(0, 1, times)):
            state = arrays["output"][index, :, :, number].reshape(len(points), 4)
            fields = {"die": die, "position": state[:, :2], "displacement": state[:, 2:]}
            yield Mesh(points, fields, conditions={"time": np.array([time])})


def _elasticity(case: Case) -> Iterator[Mesh]:
    points, stress = _npy(case)  # The samples are the last axis.
    for index in _samples(case, stress.shape[1], 1000, 200, val_is_last=True):
        yield Mesh(in_3d(points[:, :, index]), {"sigma": stress[:, index].reshape(len(points), 1)})


def _structured(name: str, channel: int) -> Callable[[Case], Iterator[Mesh]]:
    def read(case: Case) -> Iterator[Mesh]:
        xs, ys, channels = _npy(case)
        for index in _samples(case, len(xs), 1000, 200, val_is_last=False):
            points = in_3d(np.stack([xs[index].ravel(), ys[index].ravel()], axis=1))
            yield Mesh(points, {name: channels[index, channel].reshape(len(points), 1)})

    return read


def _only_field(mesh: Mesh, components: int) -> np.ndarray:
    [values] = (each for each in mesh.point_fields.values() if each.shape[1] == components)
    return values


def _wall_areas(wall: Mesh) -> np.ndarray:
    if (areas := surface_areas(wall.grid)) is None:
        raise ValueError("the wall has no faces")
    return areas


def _shapenet_car(case: Case) -> Iterator[Mesh]:
    """The surface's points, then the volume's others. Pressure is scored on the first, velocity on the second."""
    from scipy.spatial import KDTree

    surface, volume = _each_mesh(case)
    distances, nearest = KDTree(surface.points).query(volume.points)
    away, areas = distances > 0, _wall_areas(surface)
    towards = unit(volume.points[away] - surface.points[nearest[away]])
    on_wall, off_wall = ((len(surface.points), 0), (0, 0)), ((0, int(away.sum())), (0, 0))
    fields = {
        "distance": np.pad(distances[away, None], on_wall),
        "normals": np.concatenate([unit(areas), towards]),
        "velocity": np.pad(_only_field(volume, 3)[away], on_wall, constant_values=np.nan),
        "pressure": np.pad(_only_field(surface, 1), off_wall, constant_values=np.nan),
    }
    points = np.concatenate([surface.points, volume.points[away]])
    yield Mesh(points, fields, partial=frozenset({"velocity", "pressure"}), wall_areas=np.pad(areas, off_wall))


def _airfrans(case: Case) -> Iterator[Mesh]:
    from scipy.spatial import KDTree

    domain, aerofoil = _each_mesh(case)
    speed, angle = map(float, case.paths[0].parent.name.split("_")[2:4])
    points, given = in_3d(domain.points[:, :2]), domain.point_fields
    wall = KDTree(points[:, :2]).query(aerofoil.points[:, :2])[1]
    normals, areas = np.zeros((len(points), 2)), np.zeros((len(points), 4))
    normals[wall] = -aerofoil.point_fields["Normals"][:, :2]
    np.add.at(areas, wall, _wall_areas(aerofoil))
    inlet = speed * np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    fields = {"inlet": np.tile(inlet, (len(points), 1)), "distance": -given["implicit_distance"], "normals": normals}
    fields |= {"U": given["U"][:, :2], "p": given["p"], "nut": given["nut"]}
    yield Mesh(points, fields, conditions={"speed": np.array([speed]), "angle": np.array([angle])}, wall_areas=areas)


def _aircraft(case: Case) -> Iterator[Mesh]:
    [mesh] = _each_mesh(case)
    channels = dict(zip(LAYOUTS["aircraft"].targets, mesh.point_fields["values"].T[:, :, None], strict=True))
    yield replace(mesh, point_fields={"normals": mesh.point_fields["normals"], **channels})


_READERS: dict[str, Callable[[Case], Iterator[Mesh]]] = {
    "darcy": _darcy,
    "navier-stokes": _navier_stokes,
    "plasticity": _plasticity,
    "elasticity": _elasticity,
    "airfoil": _structured("mach", channel=4),
    "pipe": _structured("velocity", channel=0),
    "shapenet-car": _shapenet_car,
    "airfrans": _airfrans,
    "aircraft": _aircraft,
}
"""The other layouts are ordinary mesh files."""
