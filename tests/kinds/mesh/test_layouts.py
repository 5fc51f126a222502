"""Each public layout, on small files of its shape, through its shipped job file."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import pyvista
from scipy.io import savemat

import raykiln
from raykiln.checks.job import load_job
from raykiln.kinds.mesh.data.layouts import LAYOUTS
from raykiln.kinds.mesh.files.mesh import polygons
from raykiln.kinds.mesh.training import preflight
from raykiln.storage.store import Store
from support.meshes import ellipsoid, save

JOBS = Path(__file__).parents[3] / "jobs/mesh/layouts"


def random(*shape):
    return np.random.default_rng(shape).random(shape)


# Each writes a set, and returns its sample counts and the inputs and targets of its last validation sample.


def darcy(root):
    coeff, sol = random(3, 11, 11), random(3, 11, 11) ** 2
    savemat(root / "piececonst_r421_N1024_smooth1.mat", {"coeff": sol[:2], "sol": coeff[:2]})
    path = root / "piececonst_r421_N1024_smooth2.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["coeff"], file["sol"] = coeff.T, sol.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return 2, 3, np.stack([each[2, ::5, ::5].ravel() for each in (coeff, sol)], axis=1)


def navier_stokes(root):
    u = random(6, 4, 4, 20)
    savemat(root / "NavierStokes_V1e-5_N1200_T20.mat", {"u": u})
    return 50, 10, u[5, :, :, 9:].reshape(16, 11)


def plasticity(root):
    die, output = random(4, 5), random(4, 5, 3, 20, 4)
    savemat(root / "plas_N987_T20.mat", {"input": die, "output": output})
    return 60, 20, np.array([[die[3, row], *output[3, row, column, 19]] for row in range(5) for column in range(3)])


def elasticity(root):
    (root / "Meshes").mkdir()
    np.save(root / "Meshes/Random_UnitCell_XY_10.npy", random(7, 2, 1250))
    np.save(root / "Meshes/Random_UnitCell_sigma_10.npy", random(7, 1250))
    return 1000, 200, random(7, 1250)[:, [1249]]


def structured(prefix, samples, channels, channel):
    def write(root):
        arrays = {"X": random(samples, 3, 2), "Y": random(samples, 3, 2) ** 2, "Q": random(samples, channels, 3, 2)}
        for name, array in arrays.items():
            np.save(root / f"{prefix}_{name}.npy", array)
        used = min(samples, 1200)
        return used * 5 // 6, used // 6, arrays["Q"][used - 1, channel].reshape(6, 1)

    return write


def shapenet_car(root):
    volume = pyvista.ImageData(dimensions=(4, 4, 4)).cast_to_unstructured_grid()
    volume["point_vectors"] = random(64, 3)
    surface = pyvista.Box((1, 2, 1, 2, 1, 2))
    surface["point_scalars"] = random(8)
    for name in ("param0/a", "param1/b", "param2/c", "param2/lacks-the-volume"):
        save(surface, root / name / "quadpress_smpl.vtk")
        if "lacks" not in name:
            save(volume, root / name / "hexvelo_smpl.vtk")
    outside = np.abs(volume.points - 1.5).max(axis=1) > 1
    offsets = volume.points[outside] - volume.points[outside].clip(1, 2)
    distances = np.linalg.norm(offsets, axis=1, keepdims=True)
    wall = np.column_stack([np.zeros(8), (surface.points - 1.5) / 0.75**0.5, np.full((8, 3), np.nan), random(8)])
    rest = np.column_stack([distances, offsets / distances, random(64, 3)[outside], np.full(56, np.nan)])
    return 2, 1, np.concatenate([wall, rest])


def airfrans(root):
    names = ["airFoil2D_SST_30.0_0.0_1.2", "airFoil2D_SST_40.0_30.0_3.4"]
    (root / "manifest.json").write_text(json.dumps({"full_train": names[:1], "full_test": names[1:]}))
    domain = pyvista.ImageData(dimensions=(4, 4, 1), origin=(0, 0, 0.5)).cast_to_unstructured_grid()
    domain.point_data.update({"U": random(16, 3), "p": random(16), "nut": random(16) ** 2})
    domain["implicit_distance"] = -random(16)
    wall, normals = [5, 6, 10, 9], np.zeros((16, 2))
    aerofoil = polygons(domain.points[wall], np.array([[0, 1], [1, 2], [2, 3], [3, 0]]), {"Normals": random(4, 3)})
    for name in names:
        save(domain, root / name / f"{name}_internal.vtu")
        save(aerofoil, root / name / f"{name}_aerofoil.vtp")
    normals[wall] = -random(4, 3)[:, :2]
    inlet = np.tile([20 * 3**0.5, 20], (16, 1))
    return 1, 1, np.column_stack([inlet, random(16), normals, random(16, 3)[:, :2], random(16), random(16) ** 2])


def drivaernet(root):
    (root / "train_design_ids.txt").write_text("F_1\r\nF_2\r\nnot_fetched\r\n")
    (root / "val_design_ids.txt").write_text("N_1\n")
    car = ellipsoid()
    car["p"] = random(60)
    for name in ("F_1", "F_2", "N_1", "unlisted"):
        save(car, root / f"PressureVTK/{name}.vtk")
    return 2, 1, np.column_stack([car["normals"], car["p"]])


def aircraft(root):
    lists = {"train_set": ["0_2.0_0.0_0.0.h5", "0_7.0_7.0_2.0.h5"], "test_set": ["1_7.0_0.0_0.0.h5"]}
    (root / "airplane_dataset.json").write_text(json.dumps(lists))
    for name in lists["train_set"] + lists["test_set"]:
        with h5py.File(root / name, "w") as file:
            file["pos"], file["normals"], file["values"] = random(20, 3), random(20, 3) ** 2, random(20, 6)
            file.attrs.update(zip(("Ma", "alpha", "beta"), map(float, name[:-3].split("_")[1:]), strict=True))
    return 2, 1, np.hstack([random(20, 3) ** 2, random(20, 6)])


def drivaerml(root):
    car = pyvista.Box()
    for number in (1, 2, 10):
        car.cell_data.update({"pMeanTrim": random(6) * number, "wallShearStressMeanTrim": random(6, 3)})
        save(car, root / f"run_{number}/boundary_{number}.vtp")
    return 2, 1, np.column_stack([car.cell_centers().points, random(6) * 10, random(6, 3)])


def drivaerml_volume(root):
    volume = pyvista.ImageData(dimensions=(3, 3, 3))
    volume.cell_data.update({"CptMeanTrim": random(8), "UMeanTrim": random(8, 3)})
    for number in (1, 2):
        save(volume, root / f"run_{number}/volume_{number}.vtu")
    return 1, 1, np.column_stack([random(8), random(8, 3)])


airfoil = structured("NACA_Cylinder", samples=1230, channels=5, channel=4)
pipe = structured("Pipe", samples=12, channels=3, channel=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_split_and_its_fields(layout, tmp_path):
    (root := tmp_path / "root").mkdir()
    overrides = {"data.root": root}
    with pytest.raises(raykiln.InputError, match=r"data\.root"):
        raykiln.check(JOBS / f"{layout}.yaml", overrides)

    train, val, expected = globals()[layout.replace("-", "_")](root)
    job = load_job(JOBS / f"{layout}.yaml", overrides).job
    data = preflight(job, job.shards, Store(tmp_path / "cache")).data
    assert (len(data.train), len(data.val)) == (train, val)
    rows = data.val[-1].read(range(data.val[-1].rows))
    np.testing.assert_allclose(rows[:, 3 : data.schema.target_columns.stop], expected, atol=1e-5)
    conditions = {"aircraft": [7, 0, 0], "airfrans": [40, 30], "plasticity": [1]}.get(layout, [])
    assert data.val[-1].condition_values().tolist() == conditions
    wall_area = {"shapenet-car": 6, "airfrans": 4, "drivaerml": 24}.get(layout)
    assert wall_area is None or rows[:, -1].sum() == pytest.approx(wall_area)
