"""Solvers' formats: their times, blocks, pieces and companion files."""

import os
import re
import shutil
import signal
from pathlib import Path

import h5py
import meshio
import numpy as np
import pytest
import pyvista

import raykiln
from raykiln import InputError
from raykiln.kinds.mesh.data.cases import DataSettings, list_cases
from raykiln.kinds.mesh.data.dataset import load_samples
from raykiln.kinds.mesh.data.surface import surface_areas
from raykiln.kinds.mesh.data.table import tabulate
from raykiln.kinds.mesh.files.formats import BadMesh
from raykiln.kinds.mesh.files.reader_process import in_reader_process
from raykiln.kinds.mesh.files.reading import inspect_file, read_meshes
from raykiln.storage.store import Store
from support import solver_files
from support.meshes import ellipsoid, save
from support.solver_files import WRITERS, bar, skin, write

CASES = Path(__file__).parents[2] / "fixtures/cases"
DOLFINX = {"heat": [10, 12, 12, 10, 11], "salt": [1, 1, 2, 2, 1.5]}


def read(path, *blocks):
    [mesh] = read_meshes(path, None, blocks) if blocks else read_meshes(path)
    return mesh


def fields(mesh):
    return {name: values.ravel().tolist() for name, values in (mesh.point_fields | mesh.cell_fields).items()}


def edited(name, folder, old, new):
    text = (CASES / name).read_text()
    assert old in text
    return write(folder / name, text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "points", "cells", "values"),
    [
        ("series-then-mesh.xdmf", 8, 6, {"cp": [2, 2, 2, 2, 0, 0, 0, 0]}),
        ("mesh-then-series.xdmf", 5, 4, DOLFINX),
        ("mesh-then-series-https.xdmf", 5, 4, DOLFINX),
        ("pieces/duct.pvtu", 6, 2, {"p": [1, 2]}),
        ("plate.dat", 4, 1, {"p": [1, 2, 3, 4]}),
        ("entities.msh", 4, 2, {}),
        ("from-paraview.vtu", 3, 1, {"stress": [1, 2, 3]}),
    ],
)
def test_usual_files_give_their_mesh_once_with_its_last_values(name, points, cells, values):
    mesh = read(CASES / name)
    assert (len(mesh.points), mesh.cells, fields(mesh)) == (points, cells, values)


def test_a_pressure_of_two_on_one_face_of_a_unit_cube_gives_a_force_of_two():
    mesh = read(CASES / "series-then-mesh.xdmf")
    assert -mesh.point_fields["cp"][:, 0] @ surface_areas(mesh.grid)[:, :3] == pytest.approx([2, 0, 0])


def test_a_field_whose_series_ends_early_keeps_its_last_values(tmp_path):
    step = '<Time Value="1"/>\n        <Attribute Name="heat"'
    assert fields(read(edited("mesh-then-series.xdmf", tmp_path, step, step.replace("1", "7")))) == DOLFINX


def test_a_series_without_times_gives_its_last_step(tmp_path):
    text = re.sub("<Time .*/>", "", (CASES / "mesh-then-series.xdmf").read_text())
    assert fields(read(write(tmp_path / "a.xdmf", text))) == DOLFINX


def test_cgns_solutions_in_no_stated_order_are_refused(tmp_path):
    with h5py.File(path := WRITERS["cgns"](tmp_path), "r+") as file:
        del file["Base/fluid/ZoneIterativeData"]
    with pytest.raises(InputError, match=r"'p' in both .*Solution1 and .*Solution3"):
        inspect_file(path)
    with h5py.File(path, "r+") as file:
        del file["Base/fluid/Solution1"]
    assert fields(read(path)) == {"p": [1.5, 4.5]}


def test_a_series_from_meshio_finds_its_arrays_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with meshio.xdmf.TimeSeriesWriter("a.xdmf") as writer:
        writer.write_points_cells(solver_files.POINTS, [("hexahedron", solver_files.HEXAHEDRA)])
        for time in (1, 2):
            writer.write_data(time, cell_data={"p": [np.array([1.0, 5.0]) * time]})
    monkeypatch.chdir("/")
    assert fields(read(tmp_path / "a.xdmf")) == {"p": [2, 10]}
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        del file["data3"]
    with pytest.raises(InputError, match=r"a\.xdmf"):
        inspect_file(tmp_path / "a.xdmf")


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_body_once_at_its_last_time(tmp_path, name):
    mesh = read(WRITERS[name](tmp_path))
    assert sorted(mesh.points.tolist()) == sorted(solver_files.POINTS.tolist())
    assert (mesh.cells, mesh.grid.volume) == (2, pytest.approx(2))
    assert mesh.cell_fields["p"][:, 0] == pytest.approx(3 * mesh.grid.cell_centers().points[:, 0])
    if "foam" not in name and name != "cgns":
        assert mesh.point_fields["h"][:, 0] == pytest.approx(3 * mesh.points[:, 0])
    conditions = {"vtm": {"mach": [0.8]}, "exodus": {"load": [30]}}.get(name.split()[0], {})
    assert {key: values.tolist() for key, values in mesh.conditions.items()} == conditions


@pytest.mark.parametrize("name", WRITERS)
def test_a_folder_is_one_sample_whose_own_files_are_enough_to_read_it(tmp_path, name):
    (folder := tmp_path / "set").mkdir()
    path = WRITERS[name](folder)
    write(folder / "history.dat", 'VARIABLES = "Iteration", "CFx", "CFy"\nZONE T="history"\n1 0 0\n')
    [case] = list_cases(DataSettings(train=path if name == "pvd" else folder, targets="p"))
    assert case.paths == (path,)
    job = {"kind": "mesh.transolver", "data": {"train": path, "targets": "p"}}
    [staged] = raykiln.kinds.load_kind("raykiln.kinds.mesh.kind:TRANSOLVER").job(**job).local_files().values()
    for file in staged:
        (copy := tmp_path / "node" / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    assert fields(read(tmp_path / "node" / path.name)) == fields(read(path))


def test_a_series_in_a_folder_yields_to_its_times_unless_they_are_in_parts(tmp_path):
    def samples():
        return [case.paths[0].name for case in list_cases(DataSettings(train=tmp_path, targets="p"))]

    WRITERS["pvd"](tmp_path)
    assert samples() == ["bar1.pvtu", "bar3.pvtu"]
    for path in tmp_path.glob("*.pvtu"):
        path.unlink()
    entry = '<DataSet timestep="{0}" part="{1}" file="bar{0}_{1}.vtu"/>'
    parts = "".join(entry.format(time, part) for time in (1, 3) for part in (0, 1))
    solver_files.index(tmp_path / "bar.pvd", "Collection", parts)
    assert samples() == ["bar.pvd"]


@pytest.mark.parametrize(("name", "file", "old"), [("openfoam", "3/p", "4.5"), ("ensight", "data/01/p", "4.50")])
def test_a_change_in_a_companion_reaches_the_cache(tmp_path, name, file, old):
    data = DataSettings(train=WRITERS[name](tmp_path), targets="p")
    [before] = load_samples(list_cases(data), data, Store(tmp_path / "cache"))
    write(tmp_path / file, (tmp_path / file).read_text().replace(old, old.replace("4", "9")))
    [after] = load_samples(list_cases(data), data, Store(tmp_path / "cache"))
    assert after.read(range(2))[:, 3].tolist() == [1.5, 9.5]
    assert before.digest != after.digest


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("pvd", "bar3_1.vtu"),
        ("tecplot", "bar.dat"),
        ("gmsh", "bar.msh"),
        ("ensight", "data/01/h"),
        ("exodus on ranks", "bar.e-s002.2.1"),
        ("cgns", "bar.cgns"),
        ("openfoam", "3/p"),
    ],
)
def test_a_file_that_is_cut_off_is_named(tmp_path, name, file):
    path = WRITERS[name](tmp_path)
    content = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(content[: int(len(content) * {"ensight": 0.6, "openfoam": 0.2}.get(name, 0.98))])
    with pytest.raises(InputError, match="cut off") as caught:
        inspect_file(path)
    assert str(path) in str(caught.value) and file in str(caught.value)


@pytest.mark.parametrize(("name", "file"), [("pvtu", "bar3_1.vtu"), ("exodus on ranks", "bar.e-s002.2.1")])
def test_a_missing_piece_is_named(tmp_path, name, file):
    path = WRITERS[name](tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(InputError, match=f"needs .*{file}, which is missing"):
        inspect_file(path)


@pytest.mark.parametrize(
    "suffix", [".vtu", ".vtk", ".xdmf", ".msh", ".stl", ".ply", ".su2", ".npz", ".h5", ".e", ".dat"]
)
def test_a_whole_file_of_something_else_is_not_called_cut_off(tmp_path, suffix):
    with pytest.raises(InputError, match=f"page{suffix}") as caught:
        inspect_file(write(tmp_path / f"page{suffix}", "<html><body>Please sign in.</body></html>\n"))
    assert "cut off" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("from-paraview.vtu", ">0 1 2<", ">0 1 9<", "a cell with point 9, and only 3 points"),
        ("from-paraview.vtu", 'Cells="1"', 'Cells="2000000000"', "fewer values than it declares"),
        ("series-then-mesh.xdmf", "2 2 2 2 0 0 0 0", "2 2", "2 values whose Dimensions ask for 8"),
        ("plate.dat", "N=4", "N=4000000000", "20 values in the zone 'plate'"),
        ("plate.dat", "N=4", "VARSHARELIST=([1-3]=1), N=4", "'plate' that shares values with no earlier zone"),
        ("plate.dat", "N=4", "PASSIVEVARLIST=[4], N=4", "PASSIVEVARLIST in the zone 'plate'"),
        ("plate.dat", "2 1 0 3", "2 1 0 ****", r"'\*+' in the zone 'plate', where a number belongs"),
        ("plate.dat", '"Y"', '"height"', "no coordinate Y"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tmp_path, name, old, new, message):
    with pytest.raises(InputError, match=message):
        inspect_file(edited(name, tmp_path, old, new))


def test_a_readers_crash_names_the_file_and_spares_the_next(tmp_path):
    path = edited("series-then-mesh.xdmf", tmp_path, "@Name='mesh'", "@Name='gone'")
    with pytest.raises(InputError, match=r"series-then-mesh\.xdmf crashed its reader \(Segmentation fault"):
        raykiln.check({"kind": "mesh.transolver", "data": {"train": path, "targets": "cp"}}, deep=True)
    os.kill(in_reader_process(os.getpid), signal.SIGABRT)
    with pytest.raises(BadMesh, match=r"crashed its reader \(Abort"):
        in_reader_process(os.abort)
    assert read(CASES / "plate.dat").cells == 1


def test_a_decomposed_case_needs_no_whole_mesh(tmp_path):
    path = WRITERS["decomposed openfoam"](tmp_path)
    shutil.rmtree(tmp_path / "constant/polyMesh")
    assert fields(read(path)) == {"p": [1.5, 4.5]}


def test_a_marker_without_its_case_says_so():
    with pytest.raises(InputError, match=r"case\.foam marks an OpenFOAM case, and there is no constant/polyMesh"):
        inspect_file(CASES / "case.foam")


def test_the_pieces_of_one_mesh_are_never_two_samples():
    with pytest.raises(InputError, match="holds one sample"):
        raykiln.check(CASES / "pieces.yaml", deep=True)
    with pytest.raises(InputError, match=r"duct_1\.vtu are pieces of one mesh, .*duct\.pvtu"):
        raykiln.check(CASES / "pieces.yaml", {"data.train": CASES / "pieces/*.vtu"})
    halves = {"data.train": CASES / "pieces/duct_0.vtu", "data.val": CASES / "pieces/duct_1.vtu"}
    with pytest.raises(InputError, match="are pieces of one mesh"):
        raykiln.check(CASES / "pieces.yaml", halves)


@pytest.mark.parametrize(
    ("name", "block", "area"),
    [("openfoam", "wall", 10), ("decomposed openfoam", "w*", 10), ("ensight", "inlet", 1), ("cgns", "inlet", 1)],
)
def test_a_patch_is_read_by_its_name(tmp_path, name, block, area):
    path = WRITERS[name](tmp_path)
    assert read(path, block).grid.area == pytest.approx(area)
    if name != "cgns":
        data = DataSettings(train=path, targets="p", blocks=block)
        [sample] = load_samples(list_cases(data), data, Store(tmp_path / "cache"))
        assert sample.read(range(sample.rows))[:, 3].tolist() == [7] * area
    with pytest.raises(InputError, match=r"has no block 'wing'\. It has .*(wall|inlet)"):
        inspect_file(path, None, ["wing"])


@pytest.mark.parametrize("name", ["openfoam", "decomposed openfoam"])
def test_a_fluid_inside_an_openfoam_wall_pushes_it_outward(tmp_path, name):
    table = tabulate(read(WRITERS[name](tmp_path), "wall"), ["normals"], ["p"])
    end = table.positions[:, 0] == 2
    assert -table.fields["p"][end, 0] @ table.areas[end, :3] == pytest.approx([7, 0, 0])
    assert table.fields["normals"][end].tolist() == [[1, 0, 0]]


def blocks_file(folder, **blocks):
    pyvista.MultiBlock(blocks).save(folder / "a.vtm")
    return folder / "a.vtm"


def test_patches_of_a_surface_make_one_body_whatever_their_number_types(tmp_path):
    whole = ellipsoid()
    front, back = whole.extract_cells(range(50)), whole.extract_cells(range(50, 116))
    front["cp"] = front["cp"].astype(np.float32)
    mesh = read(blocks_file(tmp_path, front=front, back=skin(back)))
    assert (len(mesh.points), mesh.cells) == (60, 116)
    assert sorted(mesh.point_fields["cp"][:, 0]) == pytest.approx(sorted(whole["cp"]), abs=1e-6)
    assert surface_areas(mesh.grid, "cell")[:, 3].sum() == pytest.approx(whole.area)


def test_a_shell_beside_a_solid_is_kept_and_so_is_a_jump_between_blocks(tmp_path):
    right, fin = bar(cells=[1]), skin(bar()).extract_cells([0]).translate((0, -3, 0))
    right["h"] += 100
    mesh = read(blocks_file(tmp_path, left=bar(cells=[0]), right=right, fin=fin))
    assert (len(mesh.points), mesh.cells) == (20, 3)
    assert sorted(mesh.point_fields["h"][(mesh.points == [1, 1, 1]).all(axis=1), 0]) == [3, 103]


def test_blocks_that_disagree_are_refused_until_one_is_chosen(tmp_path):
    for second in (bar(2), bar(2, cells=[1])):
        path = blocks_file(tmp_path, early=bar(1), late=second)
        with pytest.raises(InputError, match=r"blocks early and late.*data\.blocks"):
            inspect_file(path)
        assert fields(read(path, "early"))["p"] == [0.5, 1.5]


def test_a_field_that_only_a_patch_has_names_the_patch(tmp_path):
    wall = skin(bar())
    wall["shear"] = wall["h"]
    with pytest.raises(BadMesh, match=r"'shear' only in the blocks wall\. Name those in data\.blocks"):
        tabulate(read(blocks_file(tmp_path, fluid=bar(), wall=wall)), [], ["shear"])


def test_gmsh_2_elements_in_two_physical_groups_count_once(tmp_path):
    nodes = "$Nodes\n3\n1 0 0 0\n2 1 0 0\n3 0 1 1\n$EndNodes\n"
    elements = "$Elements\n2\n1 2 2 1 1 1 2 3\n2 2 2 2 1 1 2 3\n$EndElements\n"
    assert read(write(tmp_path / "a.msh", f"$MeshFormat\n2.2 0 8\n$EndMeshFormat\n{nodes}{elements}")).cells == 1


def test_a_tecplot_contour_keeps_its_segments_and_its_fields_names(tmp_path):
    header = 'VARIABLES="x","y","p (Pa)"\nZONE NODES= 3, ELEMENTS= 3, DATAPACKING=POINT, ZONETYPE=FELINESEG\n'
    mesh = read(write(tmp_path / "a.dat", header + "0 0 1D2\n3 0 2\n0 4 3\n1 2\n2 3\n3 1\n"))
    assert fields(mesh) == {"p (Pa)": [100, 2, 3]}
    assert surface_areas(mesh.grid, "cell")[:, 3].tolist() == [3, 5, 4]


def test_a_tecplot_ratio_is_no_coordinate_beside_a_true_one_and_tiny_values_are_zero(tmp_path):
    header = 'VARIABLES="x/c","x [m]","y [m]","q"\nZONE I=2, J=2\n'
    rows = "0 0 0 0.12-100\n1 4 0 -1.0E-045\n0 0 1 +2.5E-001\n1 4 1 1e-31\n"
    mesh = read(write(tmp_path / "a.dat", header + rows))
    assert mesh.points[:, 0].tolist() == [0, 4, 0, 4]
    assert fields(mesh) == {"x/c": [0, 1, 0, 1], "q": pytest.approx([0, 0, 0.25, 1e-31], rel=1e-6, abs=0)}


def test_a_later_tecplot_time_shares_the_mesh_of_the_first(tmp_path):
    path, zone = WRITERS["tecplot"](tmp_path), "ZONE NODES={}, ELEMENTS=2, ZONETYPE=FEBRICK, STRANDID=1, SOLUTIONTIME=4"
    sharing = "VARSHARELIST=([1-3]=1, [4]), CONNECTIVITYSHAREZONE=1, VARLOCATION=([5]=CELLCENTERED)"
    text = f"{path.read_text()}{zone}\n{sharing}\n2*7.5\n"
    mesh = read(write(path, text.format(12)))
    assert fields(mesh) == {"h": (3 * solver_files.POINTS[:, 0]).tolist(), "p": [7.5, 7.5]}
    assert mesh.grid.volume == pytest.approx(2)
    with pytest.raises(InputError, match="one of another size"):
        inspect_file(write(path, text.format(13)))


def test_gmsh_elements_of_a_high_order_are_named(tmp_path):
    nodes = "$Nodes\n4\n1 0 0 0\n2 3 0 0\n3 1 0 0\n4 2 0 0\n$EndNodes\n"
    text = f"$MeshFormat\n2.2 0 8\n$EndMeshFormat\n{nodes}$Elements\n1\n1 21 2 1 1{' 1 2 3 4 1' * 2}\n$EndElements\n"
    with pytest.raises(InputError, match=r"type 'triangle10'.*order 1 or 2"):
        inspect_file(write(tmp_path / "a.msh", text))


def test_polyhedra_come_through_whole(tmp_path):
    faces = [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]]
    stream = [4, *(number for face in faces for number in (3, *face))]
    grid = pyvista.UnstructuredGrid([len(stream), *stream], [pyvista.CellType.POLYHEDRON], np.eye(4, 3, -1) * 6)
    assert read(save(grid, tmp_path / "a.vtu")).grid.volume == pytest.approx(36)
    mesh = read(blocks_file(tmp_path, one=grid, other=grid.reflect((1, 0, 0), point=(0, 0, 0))))
    assert (len(mesh.points), mesh.cells, skin(mesh.grid).n_cells) == (5, 2, 6)
