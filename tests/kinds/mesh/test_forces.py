import numpy as np
import pytest
import pyvista
from scipy import stats
from scipy.integrate import quad

from raykiln.kinds.mesh.data.surface import surface_areas
from raykiln.kinds.mesh.data.synth import ellipsoid_flow, sphere
from raykiln.kinds.mesh.files.mesh import in_3d, polygons
from raykiln.kinds.mesh.files.reading import read_meshes
from raykiln.kinds.mesh.scores import agreement, coefficients, load
from raykiln.kinds.mesh.settings import ForceSettings, safe_names
from support.meshes import ellipsoid


def drag_and_lift(grid, pressure, shear=None, dimensions=3, conditions=None, **settings):
    areas = surface_areas(grid)
    return coefficients(pressure, shear, areas, ForceSettings(**settings), conditions or {}, dimensions)[:2]


def volume_inside(grid):
    return (surface_areas(grid)[:, :3] * grid.points).sum() / 3


@pytest.mark.parametrize("count", [5, 6, 11, 100, 1237])
def test_a_synthetic_mesh_is_closed_and_has_exactly_its_points(count):
    points, triangles = sphere(count)
    edges = {(int(a), int(b)) for row in triangles for a, b in zip(row, np.roll(row, -1), strict=True)}
    assert (len(np.unique(points.round(9), axis=0)), len(triangles), len(edges)) == (
        count,
        2 * count - 4,
        6 * count - 12,
    )
    assert edges == {(b, a) for a, b in edges}
    assert (np.linalg.det(points[triangles]) > 0).all()


def test_the_synthetic_pressure_is_that_of_potential_flow():
    directions = sphere(200)[0]
    assert ellipsoid_flow(directions, np.ones(3))[2] == pytest.approx(1 - 2.25 * (1 - directions[:, 0] ** 2))

    # The speed along the surface, from differences of Lamb's potential, whose integral is done by quadrature.
    a, b, c = axes = np.array([1.5, 0.9, 0.4])
    alpha = a * b * c * quad(lambda t: 1 / (a * a + t) / np.sqrt(np.prod(axes**2 + t)), 0, np.inf)[0]
    _, normals, cp = ellipsoid_flow(directions, axes)
    tangents = np.linalg.svd(normals[:, None])[2][:, 1:]
    assert np.einsum("ptk,pk->pt", tangents, directions * axes / axes**2) == pytest.approx(0, abs=1e-12)
    assert cp == pytest.approx(1 - np.square(2 / (2 - alpha) * tangents[:, :, 0]).sum(axis=1))


@pytest.mark.parametrize("inward", [False, True])
def test_potential_flow_has_no_drag_and_a_pressure_gradient_gives_buoyancy(inward):
    grid = ellipsoid(20_001, inward=inward)
    assert drag_and_lift(grid, grid["cp"]) == pytest.approx([0, 0], abs=1e-4)
    assert drag_and_lift(grid, np.full(grid.n_points, 1e5)) == pytest.approx([0, 0], abs=1e-8)
    volume = 4 / 3 * np.pi * 1.3 * 0.7 * 0.5
    assert drag_and_lift(grid, -grid.points @ [2, 0, 1]) == pytest.approx([2 * volume, volume], rel=1e-3)


@pytest.mark.parametrize("winding", ["as is", "reversed", "mixed"])
def test_a_joukowski_airfoil_has_its_closed_form_lift(winding):
    centre, angle, count = -0.1 + 0.08j, np.radians(6), 4000
    radius, camber = abs(1 - centre), -np.angle(1 - centre)
    offsets = radius * np.exp(1j * (2 * np.pi * (np.arange(count) + 0.5) / count - camber))
    circulation = 4 * np.pi * radius * np.sin(angle + camber)
    around_circle = (
        np.exp(-1j * angle) - radius**2 * np.exp(1j * angle) / offsets**2 + 0.5j * circulation / np.pi / offsets
    )
    circle = centre + offsets
    outline, cp = circle + 1 / circle, 1 - np.abs(around_circle / (1 - circle**-2)) ** 2

    lines = np.stack([np.arange(count), np.roll(np.arange(count), -1)], axis=1)
    turned = {"as is": slice(0), "reversed": slice(None), "mixed": slice(None, None, 3)}[winding]
    lines[turned] = lines[turned, ::-1].copy()
    grid, chord = polygons(in_3d(np.stack([outline.real, outline.imag], axis=1)), lines), np.ptp(outline.real)
    # As a pressure in pascals at 30 m/s, with the speed and the angle as conditions.
    pressure, conditions = 1e5 + 0.5 * 1.2 * 900 * cp, {"U": [30], "aoa": [6]}
    settings = {
        "speed": "U",
        "density": 1.2,
        "reference_pressure": 1e5,
        "reference_area": chord,
        "angle_of_attack": "aoa",
    }
    found = drag_and_lift(grid, pressure, None, 2, conditions, **settings)
    assert found == pytest.approx([0, 2 * circulation / chord], abs=1e-4)


def test_shear_acts_on_the_whole_area_with_the_stated_sign():
    box, shear = pyvista.Box(), np.tile([0.0, 0.5, 1.0], (8, 1))
    assert drag_and_lift(box, np.zeros(8), shear, drag_axis="z") == pytest.approx([24, 12])
    assert drag_and_lift(box, np.zeros(8), shear, drag_axis="-z", shear_acts_on="fluid") == pytest.approx([24, -12])


def test_mixed_windings_and_separate_bodies_all_face_outward():
    first, second = ellipsoid(200), ellipsoid(100, inward=True).translate((5, 0, 0))
    faces = first.regular_faces.copy()
    faces[::3] = faces[::3, ::-1]
    both = polygons(first.points, faces) + second
    assert volume_inside(both) == pytest.approx(first.volume + second.volume)


def test_patches_that_repeat_their_seam_are_one_body():
    body = ellipsoid(500)
    upper = body.cell_centers().points[:, 2] > 0.2
    faces = np.concatenate([body.regular_faces[upper], body.regular_faces[~upper, ::-1] + body.n_points])
    assert volume_inside(polygons(np.tile(body.points, (2, 1)), faces)) == pytest.approx(body.volume)


@pytest.mark.parametrize("height", [0.1, -0.1])
def test_a_panel_keeps_its_winding_whether_it_has_a_bump_or_a_dent(height):
    panel = pyvista.Plane()
    panel.points[:, 2] = height * np.cos(np.pi * panel.points[:, :2]).prod(axis=1)
    assert drag_and_lift(panel, np.ones(panel.n_points)) == pytest.approx([0, -1], abs=1e-6)


@pytest.mark.parametrize("linear", [ellipsoid(300), pyvista.Box(level=2)], ids=["triangles", "quads"])
def test_mid_side_nodes_of_quadratic_faces_get_normals(linear):
    from vtkmodules.vtkFiltersGeometry import vtkLinearToQuadraticCellsFilter

    lift = vtkLinearToQuadraticCellsFilter()
    lift.SetInputData(linear.cast_to_unstructured_grid())
    lift.Update()
    grid = pyvista.wrap(lift.GetOutput())
    assert grid.n_points > 2 * linear.n_points
    assert ((surface_areas(grid)[:, :3] * grid.points).sum(axis=1) > 0).all()
    assert volume_inside(grid) == pytest.approx(linear.volume, rel=1e-5)


def test_the_load_does_not_depend_on_the_ambient_pressure():
    grid = ellipsoid()
    areas = surface_areas(grid)
    gauge, absolute = load(
        np.stack([coefficients(grid["cp"] + each, None, areas, ForceSettings(), {}) for each in (0, 1e5)])
    )
    assert absolute == pytest.approx(gauge, rel=1e-3)
    assert gauge > 1


def test_volumes_and_flat_domains_are_not_surfaces():
    assert surface_areas(pyvista.ImageData(dimensions=(3, 3, 3)).cast_to_unstructured_grid()) is None
    for direction in ((0, 0, 1), (0, 1, 0)):
        plane = pyvista.Plane(direction=direction)
        plane.points += 1e-9 * np.random.default_rng(0).random(plane.points.shape)
        assert surface_areas(plane) is None


def test_real_aircraft_give_their_known_figures(test_data):
    [airliner] = read_meshes(test_data / "mesh/geometry/su2_aircraft_surface.vtu")
    cp = airliner.point_fields["Pressure_Coefficient"][:, 0]
    assert drag_and_lift(airliner.grid, cp) == pytest.approx([-0.672735, 17.681205], abs=1e-6)
    assert drag_and_lift(airliner.grid, cp, lift_axis="y")[1] == pytest.approx(0.756944, abs=1e-6)
    [cessna] = read_meshes(test_data / "mesh/geometry/cessna210.msh")
    assert surface_areas(cessna.grid, "cell")[:, 3].sum() == pytest.approx(704.091, abs=1e-3)
    assert volume_inside(cessna.grid) == pytest.approx(311.375, abs=1e-3)


def test_scores_across_designs_match_their_definitions():
    truth, predicted = np.array([1.0, 2, 2, 4, -5]), np.array([1.5, 1.5, 3, 2, -5])
    expected = {"mae": 0.8, "error": 0.35, "r2": 1 - 5.5 / 46.8, "spearman": stats.spearmanr(predicted, truth)[0]}
    assert agreement(predicted, truth) == pytest.approx(expected)
    assert set(agreement(predicted[:1], truth[:1])) == set(agreement(predicted[1:3], truth[1:3])) == {"mae", "error"}
    assert set(agreement(predicted, truth * 1e-9, negligible=1e-3)) == {"mae"}


def test_field_names_become_distinct_metric_names():
    assert safe_names(["Stress (psi)", "a/b", "a b", "τ"]) == ["Stress_psi", "a_b_2", "a_b_3", "field"]
