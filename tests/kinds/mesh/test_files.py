# ruff: noqa: E501
import json
import shutil

import h5py
import meshio
import numpy as np
import pytest

import raykiln
from raykiln import InputError
from raykiln.kinds.mesh.data.cases import DataSettings, list_cases
from raykiln.kinds.mesh.data.dataset import load_dataset
from raykiln.kinds.mesh.files.reading import inspect_file, read_meshes
from raykiln.storage.store import Store
from support.meshes import ellipsoid, save, write_mixed_set

KEYS = ("points", "cells", "point_fields", "cell_fields")


@pytest.fixture
def expected(test_data):
    described = json.loads((test_data / "mesh/expected.json").read_text())
    return {test_data / "mesh" / name: {key: facts[key] for key in KEYS} for name, facts in described.items()}


def dataset(folder, **settings):
    data = DataSettings(**settings)
    return load_dataset(list_cases(data), data, Store(folder / "cache"))


def whole(sample):
    return sample.read(range(sample.rows))


def test_real_files_give_their_counts_and_fields(expected):
    assert len(expected) >= 15
    assert {path: {key: inspect_file(path)[key] for key in KEYS} for path in expected} == expected


@pytest.mark.parametrize("fraction", [0, 0.02, 0.3, 0.6, 0.9, 0.99, 0.998])
def test_real_files_that_are_cut_off_are_refused(expected, tmp_path, fraction):
    accepted = []
    for path in [*expected, *(each.with_suffix(".h5") for each in expected if each.suffix == ".xdmf")]:
        for each in path.parent.glob(f"{path.stem}.*"):
            shutil.copyfile(each, tmp_path / each.name)
        (tmp_path / path.name).write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
        opened = tmp_path / path.name.replace(".h5", ".xdmf")
        try:
            accepted.append((path.name, inspect_file(opened)))
        except InputError as error:
            assert str(error).startswith(str(opened))
    assert not accepted


def write_h5(path, grid):
    with h5py.File(path, "w") as file:
        file["mesh/points"], file["faces"], file["cp"] = grid.points, grid.regular_faces, grid["cp"]


def write_with_meshio(path, grid, **options):
    fields = {} if path.suffix == ".su2" else {"cp": np.asarray(grid["cp"])}
    meshio.write(path, meshio.Mesh(np.asarray(grid.points), {"triangle": grid.regular_faces}, fields), **options)


WRITERS = {
    "a.vtu": lambda path, grid: save(grid, path),
    "é b.VTP": lambda path, grid: save(grid, path.with_name("b.vtp")).rename(path),
    "binary.vtk": lambda path, grid: grid.save(path),
    "ascii.vtk": lambda path, grid: grid.save(path, binary=False),
    "binary.stl": lambda path, grid: grid.save(path),
    "ascii.stl": lambda path, grid: grid.save(path, binary=False),
    "binary.ply": lambda path, grid: grid.save(path),
    "ascii.ply": lambda path, grid: grid.save(path, binary=False),
    "a.msh": lambda path, grid: write_with_meshio(path, grid, file_format="gmsh22"),
    "a.xdmf": write_with_meshio,
    "a.npz": lambda path, grid: np.savez(path, pos=grid.points, faces=grid.regular_faces, cp=grid["cp"]),
    "a.h5": write_h5,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_mesh_back_and_is_refused_when_cut_off(tmp_path, name):
    path, grid = tmp_path / name, ellipsoid()
    WRITERS[name](path, grid)
    [mesh] = read_meshes(path)
    assert (len(mesh.points), mesh.cells) == (60, 116)
    if path.suffix not in (".stl", ".ply"):
        assert mesh.point_fields["cp"][:, 0] == pytest.approx(grid["cp"])
    content = path.read_bytes()
    for fraction in (0.2, 0.5, 0.7, 0.95):
        path.write_bytes(content[: int(len(content) * fraction)])
        with pytest.raises(InputError, match="cut off"):
            inspect_file(path)


def test_stacked_arrays_are_samples(tmp_path):
    rng = np.random.default_rng(0)
    coords, p, angle = rng.random((2, 30)), rng.random((10, 30)), rng.random((10, 1))
    np.savez(tmp_path / "shared.npz", coords_wing=coords, p=p, angle=angle)
    meshes = list(read_meshes(tmp_path / "shared.npz"))
    assert np.array_equal(meshes[7].points[:, :2], coords.T)
    assert (meshes[7].point_fields["p"].ravel().tolist(), meshes[7].conditions["angle"]) == (p[7].tolist(), angle[7])

    fine = np.asfortranarray(rng.random((3, 8, 8)) > 0.5)
    for name, grids in (("fine", fine), ("coarse", fine[:, ::2, ::2])):
        np.savez(tmp_path / f"{name}.npz", x=grids)
    fine_rows, coarse_rows = (
        {tuple(row) for row in np.hstack([mesh.points, mesh.point_fields["x"]])}
        for mesh in (list(read_meshes(tmp_path / f"{name}.npz"))[2] for name in ("fine", "coarse"))
    )
    assert len(coarse_rows) == 16 and coarse_rows < fine_rows


ARRAY_SHAPES = [
    ({"points": (3, 50), "normals": (3, 50), "cp": (50,)}, (1, 50, {"normals": 3, "cp": 1}, {})),
    ({"nodes": (50, 1), "coordinates": (50, 3)}, (1, 50, {"nodes": 1}, {})),
    ({"coord_x": (50, 1), "coord_y": (50, 1), "p": (50, 1)}, (1, 50, {"p": 1}, {})),
    ({"x": (50,), "y": (50,), "z": (50,), "p": (50,), "wind": (3,)}, (1, 50, {"p": 1}, {"wind": 3})),
    ({"x": (7, 1, 16, 16), "y": (7, 16, 16, 2)}, (7, 256, {"x": 1, "y": 2}, {})),
    ({"points": (50, 2), "u": (7, 3, 50), "mask": (50,), "mach": (7,)}, (7, 50, {"u": 3, "mask": 1}, {"mach": 1})),
    ({"pos": (50, 50, 3), "p": (50, 50), "mach": (50,)}, (50, 50, {"p": 1}, {"mach": 1})),
]


@pytest.mark.parametrize(("shapes", "understood"), ARRAY_SHAPES)
def test_arrays_get_their_roles_from_their_shapes(tmp_path, shapes, understood):
    np.savez(tmp_path / "a.npz", log=np.zeros(999), **{name: np.ones(shape) for name, shape in shapes.items()})
    facts = inspect_file(tmp_path / "a.npz")
    assert tuple(facts[key] for key in ("samples", "points", "point_fields", "conditions")) == understood
    assert facts["unplaced_arrays"] == ["log [999]"]


def test_two_candidates_for_the_coordinates_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", points=np.ones((9, 3)), coords=np.ones((9, 3)))
    with pytest.raises(InputError, match=r"Set data\.coordinates"):
        inspect_file(tmp_path / "a.npz")


def test_rounding_noise_in_z_is_not_a_third_dimension(tmp_path):
    np.savez(tmp_path / "a.npz", pos=np.random.default_rng(0).random((4, 20, 3)) * [1, 1, 1e-17], p=np.ones((4, 20)))
    assert dataset(tmp_path, train=tmp_path / "a.npz", targets="p").schema.dimensions == 2


def test_the_cache_keeps_small_changes_of_large_values_and_measures_the_training_set(tmp_path):
    grids = [ellipsoid(size) for size in (40, 70, 50)]
    for index, grid in enumerate(grids):
        grid["p"] = 1e5 + 1e-3 * grid["cp"]
        grid["constant"] = np.full(grid.n_points, 0.1)
        save(grid, tmp_path / f"{index}.vtu")
    data = dataset(tmp_path, train=f"{tmp_path}/*.vtu", targets=["p", "constant"])
    assert [[each.rows for each in part] for part in (data.train, data.val)] == [[40, 50], [70]]
    assert data.val[0].read(range(5, 9))[:, 3] == pytest.approx(grids[1]["p"][5:9], abs=1e-9, rel=0)
    pressures = np.concatenate([grids[0]["p"], grids[2]["p"]])
    assert (data.schema.mean[3], data.schema.spread[3]) == pytest.approx((pressures.mean(), pressures.std()))
    assert (data.schema.mean[4], data.schema.spread[4]) == (0.1, 0)
    assert not data.schema.standard_targets(whole(data.val[0]))[:, 1].any()


def test_the_cache_is_made_once_per_content(tmp_path):
    settings = write_mixed_set(tmp_path)["data"]
    first = dataset(tmp_path, **settings)
    made = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/meshes/*/rows.f32")}
    (tmp_path / "val").rename(tmp_path / "moved")
    assert dataset(tmp_path, **settings | {"val": tmp_path / "moved"}).fingerprint() == first.fingerprint()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/meshes/*/rows.f32")} == made
    assert len(made) == 9
    (tmp_path / "moved/0.vtu").write_bytes((tmp_path / "train/0.vtu").read_bytes())
    assert dataset(tmp_path, **settings | {"val": tmp_path / "moved"}).fingerprint() != first.fingerprint()


def test_cell_targets_are_learned_at_cell_centres_with_outward_normals(tmp_path):
    grid = ellipsoid(400, inward=True)
    grid.point_data["height"] = grid.points[:, 2]
    grid.cell_data["stress"] = np.arange(grid.n_cells)
    del grid.point_data["normals"]
    path = save(grid, tmp_path / "a.vtu")
    grid.cell_data["stress"] += 1
    data = dataset(
        tmp_path, train=path, val=save(grid, tmp_path / "b.vtu"), inputs=["height", "normals"], targets="stress"
    )
    rows = whole(data.train[0])
    assert (data.schema.location, rows[:, 7].round().tolist()) == ("cell", list(range(grid.n_cells)))
    assert rows[:, 3] == pytest.approx(rows[:, 2], abs=1e-6)
    assert rows[:, 4:7] == pytest.approx(-grid.face_normals, abs=1e-5)


@pytest.mark.parametrize(
    "table",
    [
        b"file,mach,note\na.vtu,0.8,x\nb/a.vtu,2e0,y\n",
        "Wind tunnel\r\n\r\ncase;note;Mach \r\na;é;0.8\r\nb\\a;;2\r\n;;\r\n".encode("utf-16"),
    ],
)
def test_conditions_come_from_a_table(tmp_path, table):
    (tmp_path / "runs.csv").write_bytes(table)
    train, val = save(ellipsoid(), tmp_path / "a.vtu"), save(ellipsoid(), tmp_path / "b/a.vtu")
    data = dataset(
        tmp_path, train=train, val=val, targets="cp", conditions="mach", conditions_file=tmp_path / "runs.csv"
    )
    assert [each.conditions for each in data.train + data.val] == [{"mach": [0.8]}, {"mach": [2.0]}]


def spoil(change):
    def write(path):
        grid = ellipsoid(70)
        change(grid)
        save(grid, path)

    return write


def on_cells(grid):
    del grid.point_data["cp"]
    grid.cell_data["cp"] = np.ones(grid.n_cells)


BAD_SETS = [
    (spoil(lambda grid: grid.rename_array("cp", "Cp")), {}, r"b.vtu has no field 'cp'.*Cp, normals.*Did you mean Cp"),
    (spoil(lambda grid: grid["cp"].put([7, 9], np.nan)), {}, "b.vtu has NaN in the field 'cp', at point 7 and 1 more"),
    (spoil(lambda grid: grid.points.put(4, np.inf)), {}, "b.vtu has infinity in its coordinates, at point 1"),
    (spoil(lambda grid: grid.point_data.update({"cp": grid.points})), {}, "b.vtu has 3 components in 'cp', and .*a.vtu has 1"),
    (spoil(lambda grid: grid.point_data.remove("normals")), {}, "b.vtu has no field 'normals', and .*a.vtu has"),
    (spoil(on_cells), {}, "b.vtu has its targets on cells, and .*a.vtu on points"),
    (lambda path: path.write_bytes(path.with_name("a.vtu").read_bytes()[:-99]), {}, "b.vtu ends early"),
    (lambda path: path.write_text("<VTKFile></VTKFile>"), {}, "b.vtu cannot be read"),
    (lambda path: None, {}, "holds one sample"),
    (spoil(id), {"data.conditions": "mach"}, "a.vtu has no condition 'mach'"),
    (spoil(id), {"data.targets": "normals"}, "'normals' is named twice"),
    (spoil(id), {"train.shards": 2, "resources.workers": 3}, r"train.shards: 2 does not divide resources.workers \(3\)"),
    (spoil(id), {"train.shards": 2, "resources.workers": 6}, r"train.batch: 4 cannot be split.*replicas.*\(3\)"),
    (spoil(id), {"train.zero": 3}, "train.zero: stage 3 gathers the weights"),
    (spoil(id), {"forces.speed": "wind"}, "forces.speed: 'wind' is not in data.conditions"),
    (spoil(id), {"forces.shear": "cp"}, "forces.shear: 'cp' has 1 components"),
]  # fmt: skip


@pytest.mark.parametrize(("write", "changes", "message"), BAD_SETS, ids=[case[2][:40] for case in BAD_SETS])
def test_bad_input_names_its_file_and_its_fix(tmp_path, write, changes, message):
    write(save(ellipsoid(), tmp_path / "set/a.vtu").with_name("b.vtu"))
    job = {"kind": "mesh.transolver", "data": {"train": tmp_path / "set", "inputs": "normals", "targets": "cp"}}
    with pytest.raises(InputError, match=message):
        raykiln.check(job, changes, deep=True)


def test_the_quick_plan_agrees_with_the_exact_one_where_headers_count_the_points(tmp_path):
    for name, size in (("a.vtu", 50), ("b.vtp", 9000), ("c.vtk", 70)):
        save(ellipsoid(size), tmp_path / name)
    job = {"kind": "mesh.transolver", "data": {"train": f"{tmp_path}/*.vt?", "inputs": "normals", "targets": "cp"}}
    quick, exact = (raykiln.check(job, deep=deep).plan for deep in (False, True))
    assert quick["largest_mesh"] == 9000
    assert quick.items() <= exact.items()


def test_synth_and_inspect(cli):
    written = cli.json("mesh", "synth", "é set", "--points", 321, "--train", 2, "--val", 1)
    assert (len(written["train"]), len(written["val"])) == (2, 1)
    facts = [inspect_file(cli.cwd / path) for path in written["train"] + written["val"]]
    assert cli.json("mesh", "inspect", written["val"][0]) == facts[2]
    assert [facts[0][key] for key in KEYS] == [321, 638, {"normals": 3, "cp": 1}, {}]
    assert len({str(each["bounds"]) for each in facts}) == 3
    assert "already has .vtu files" in cli("mesh", "synth", "é set", code=2).stderr
    assert "gone.vtu is not a file" in cli("mesh", "inspect", "gone.vtu", code=2).stderr


def test_a_time_series_gives_its_last_time(test_data):
    [mesh] = read_meshes(test_data / "mesh/files/no_checkpoint.xdmf")
    with h5py.File(test_data / "mesh/files/no_checkpoint.h5") as file:
        first, last = (file[f"VisualisationVector/{time}"][()] for time in (0, 4))
    assert mesh.point_fields["f_5"] == pytest.approx(last, rel=1e-6) != first
