"""The stencils, the solvers and the scores, against closed forms and published data."""

import math

import numpy as np
import pytest
import torch
from scipy.io import loadmat

from raykiln.kinds.pde.derivatives import Grid
from raykiln.kinds.pde.equations import PRESETS
from raykiln.kinds.pde.networks import FourierLayer
from raykiln.kinds.pde.problem import Problem
from raykiln.kinds.pde.scores import energy_spectrum, errors_of, summed_up
from raykiln.kinds.pde.spectral import Spectral
from raykiln.kinds.pde.stability import longest_micro_step
from raykiln.kinds.pde.starts import STARTS
from raykiln.kinds.pde.stepper import CoarseSolver, MultiPDENet

ALL_PARTS = "stencils", "correction", "micro", "macro"


def problem_of(name, points=None, step=None, **coefficients):
    preset = PRESETS[name]
    return Problem(
        name=name,
        coefficients=dict(preset.coefficients) | coefficients,
        fields=preset.fields,
        incompressible=preset.incompressible,
        conserved=preset.conserved,
        grid=Grid(
            points or (preset.grid,) * preset.dimensions, *[(each,) * preset.dimensions for each in (preset.length, 0)]
        ),
        step=step or preset.step,
    )


def start_of(problem):
    start = STARTS[PRESETS[problem.name].start](np.random.default_rng(0), problem.grid, len(problem.fields))
    return torch.tensor(start)[None]


def model_of(problem, parts=ALL_PARTS, noise=0.0):
    torch.manual_seed(0)
    model = MultiPDENet(problem, [[each] * len(problem.fields) for each in (0, 1, 0.1)], parts, 3, 1, 4).double()
    with torch.no_grad():
        for each in model.parameters():
            each += noise * torch.randn_like(each)
    return model


def derivative(model, values, axis, order):
    d = model.derivatives(values, lambda *key: model.symbol(values, *key))
    return d.along(axis, order, values).detach()


@pytest.mark.parametrize("name", PRESETS)
def test_an_untrained_model_is_the_plain_solver(name):
    start = start_of(problem := problem_of(name))
    assert (model_of(problem)(start, 2) - CoarseSolver(problem)(start, 2)).abs().max() < 1e-12


def test_the_plain_solver_is_rk4_on_five_points():
    def rate(u, h=2 / 32):
        first = (np.roll(u**2, 2) - 8 * np.roll(u**2, 1) + 8 * np.roll(u**2, -1) - np.roll(u**2, -2)) / (12 * h)
        second = (-np.roll(u, 2) + 16 * np.roll(u, 1) - 30 * u + 16 * np.roll(u, -1) - np.roll(u, -2)) / (12 * h**2)
        return -first / 2 + 0.01 / np.pi * second

    start = start_of(problem := problem_of("burgers"))
    u, dt = start.numpy()[0, 0], problem.step / 4
    for _ in range(4):
        b = rate(u + dt / 2 * (a := rate(u)))
        c = rate(u + dt / 2 * b)
        u = u + dt / 6 * (a + 2 * b + 2 * c + rate(u + dt * c))
    assert CoarseSolver(problem)(start, 1)[0, 0, 0].numpy() == pytest.approx(u, abs=1e-13)


@pytest.mark.parametrize(("order", "gain"), [(1, 16), (2, 16), (3, 4), (4, 4)])
def test_halving_the_spacing_cuts_a_stencils_error_by_its_order(order, gain):
    def error(points):
        x = torch.tensor((problem := problem_of("kdv", (points,))).grid.line(0))
        exact = math.pi**order * torch.sin(math.pi * x + order * math.pi / 2)
        return (derivative(model_of(problem), torch.sin(math.pi * x), 0, order) - exact).abs().max()

    assert error(32) / error(64) == pytest.approx(gain, rel=0.01)


@pytest.mark.parametrize(("order", "free"), [(1, 6), (2, 8), (3, 6)])
def test_a_learned_stencil_keeps_its_size_its_symmetry_and_a_sum_of_zero(order, free):
    model, point = model_of(problem_of("burgers-2d", (9, 9)), ["stencils"], noise=1), torch.zeros(9, 9).double()
    point[4, 4] = 9.0**-order
    along_x, along_y = (derivative(model, point, axis, order) for axis in (0, 1))
    assert model.stencils[f"order_{order}"].numel() == free
    assert (along_x.abs() > 1e-9).nonzero().unique().tolist() == [2, 3, 4, 5, 6]
    for same in (along_y.T, along_x.flip(1), (-1) ** order * along_x.flip(0)):
        assert torch.allclose(along_x, same, atol=1e-12)
    assert derivative(model, torch.full((9, 9), 3.0).double(), 0, order).abs().max() < 1e-10


@pytest.mark.parametrize(("parts", "conserved"), [(["stencils"], False), (ALL_PARTS, True)])
def test_the_conservative_form_keeps_the_mean(parts, conserved):
    start = start_of(problem := problem_of("burgers").but(conserved=conserved)) + 0.3
    states = model_of(problem, parts, noise=0.1)(start, 3)
    assert (states.mean(-1) - 0.3).abs().max() < 1e-13
    assert (states - CoarseSolver(problem)(start, 3)).abs().max() > 1e-3


def test_a_flow_has_no_divergence_whatever_the_networks_add():
    start = start_of(problem := problem_of("kolmogorov", (12, 15)))
    u, v = np.fft.rfft2(model_of(problem, noise=0.1)(start, 1).detach()[0, 0])
    assert abs(problem.grid.exact(0, 1) * u + problem.grid.exact(1, 1) * v).max() < 1e-11


def test_every_part_gets_a_gradient():
    start = start_of(problem := problem_of("kolmogorov", (9, 8)))
    (model := model_of(problem, noise=0.1))(start, 1).square().sum().backward()
    idle = [name for name, each in model.named_parameters() if each.grad is None or not each.grad.any()]
    assert idle == ["stencils.order_3", "stencils.order_4"]


def test_a_fourier_layer_multiplies_the_low_modes_by_complex_matrices():
    layer, x = FourierLayer(2, 3, (8, 10)).double(), torch.randn(1, 2, 8, 10).double()
    weights, spectrum = torch.complex(*layer.weight.split(2, -1)).view(5, 3, 2, 2), torch.fft.rfft2(x)
    mixed = torch.zeros_like(spectrum)
    for index, row in enumerate((0, 1, 2, -2, -1)):
        mixed[:, :, row, :3] = torch.einsum("bim,mio->bom", spectrum[:, :, row, :3], weights[index])
    assert torch.allclose(layer(x), torch.nn.functional.gelu(layer.local(x) + torch.fft.irfft2(mixed, (8, 10))))


def spectral_states(problem, start, steps, substeps=None):
    return torch.cat(list(Spectral(problem, start).snapshots(steps, substeps))).numpy()


def test_the_generator_reproduces_the_published_burgers_shock(test_data):
    published, problem = loadmat(test_data / "pde/burgers_shock.mat"), problem_of("burgers", (1024,), 0.01)
    start = torch.tensor(-np.sin(np.pi * (problem.grid.line(0) - 1)))[None, None]
    spectra = np.fft.fft(spectral_states(problem, start, 99, 20)[:, 0], norm="forward")
    waves = np.exp(1j * np.pi * np.fft.fftfreq(1024, 1 / 1024)[:, None] * (published["x"].T + 1))
    assert np.linalg.norm((spectra @ waves).real - published["usol"].T) < 2.5e-6 * np.linalg.norm(published["usol"])


def test_the_generator_reproduces_the_published_kdv_solitons(test_data):
    published, problem = loadmat(test_data / "pde/KdV.mat"), problem_of("kdv", (512,), 0.005)
    found = spectral_states(problem, torch.tensor(np.cos(np.pi * published["x"]))[None], 200, 50)[:, 0]
    assert np.linalg.norm(found - published["uu"].T) < 2.5e-11 * np.linalg.norm(published["uu"])


def test_the_generator_finds_a_step_that_is_short_enough():
    start = start_of(problem := problem_of("kdv", (128,), 0.05))
    found, careful = (spectral_states(problem, start, 8, each) for each in (None, 50))
    assert np.linalg.norm(found - careful) < 1e-3 * np.linalg.norm(careful)
    assert not abs(spectral_states(problem, start, 8, 1) - careful).max() < 0.1


def test_a_taylor_green_vortex_decays_at_its_known_rate():
    x, y = (problem := problem_of("kolmogorov", reynolds=10, drag=0, forcing=0)).grid.coordinates()
    start = torch.tensor(np.stack([np.cos(x) * np.sin(y), -np.sin(x) * np.cos(y)]))[None]
    exact = start[0].numpy() * math.exp(-2 * 0.5 / 10)
    assert spectral_states(problem, start, 4)[-1] == pytest.approx(exact, abs=1e-9)
    assert CoarseSolver(problem)(start, 4)[0, -1].numpy() == pytest.approx(exact, abs=1e-5)
    assert energy_spectrum(start.numpy())[:3] == pytest.approx([0, 0.25, 0])


def test_the_forcing_balances_viscosity_and_drag_in_the_laminar_flow():
    _, y = (problem := problem_of("kolmogorov", reynolds=4)).grid.coordinates()
    laminar = np.stack([np.sin(4 * y) / (16 / 4 + 0.1), 0 * y])
    assert spectral_states(problem, torch.tensor(laminar)[None], 2, 16)[-1] == pytest.approx(laminar, abs=1e-6)
    assert problem.uniform_axes() == [True, False]


def test_gray_scott_keeps_its_empty_state():
    empty, problem = torch.tensor([1.0, 0]).double()[:, None, None].expand(1, 2, 32, 32), problem_of("gray-scott")
    assert (CoarseSolver(problem)(empty, 3) - empty).abs().max() < 1e-12
    assert abs(spectral_states(problem, empty, 3, 40) - empty.numpy()).max() < 1e-8


@pytest.mark.parametrize(
    ("name", "coefficients", "limit"),
    [
        ("burgers", {"viscosity": 0}, 2.83 / (1.372 * 2 * 16)),
        ("kdv", {"dispersion": 10}, 2.83 / (2.598 * 10 * 32**3)),
        ("burgers-2d", {"viscosity": 100}, 2.785 / (5.333 * 100 * 2 * 26**2)),
    ],
)
def test_the_stable_step_is_that_of_the_textbook_and_a_longer_one_blows_up(name, coefficients, limit):
    problem = problem_of(name, **coefficients)
    start = (
        2 + 1e-4 * torch.randn(1, len(problem.fields), *problem.grid.points, generator=torch.manual_seed(0)).double()
    )
    assert longest_micro_step(problem, start.numpy()) == pytest.approx(limit, rel=0.01)
    calm, wild = (CoarseSolver(problem.but(step=4 * share * limit))(start, 10) - 2 for share in (0.97, 1.05))
    assert calm.abs().max() < 1e-3
    assert not wild.abs().max() < 1e-2


def test_one_blow_up_outweighs_any_error_of_the_other_roll_outs():
    problem, truth = problem_of("burgers"), np.sin(np.arange(5 * 32)).reshape(5, 1, 32)
    near, far = (errors_of(each * truth, truth, problem) for each in (1.1, -8))
    lost = errors_of(np.concatenate([truth[:3], np.full_like(truth[:2], np.nan)]), truth, problem)
    assert summed_up([near]) == pytest.approx({"rel_l2": 0.1, "blow_ups": 0, "correlation_time": 0.2})
    assert (lost.correlation_time, far.correlation_time) == (pytest.approx(0.12), 0)
    assert summed_up([near] * 1000 + [lost])["blow_ups"] == 1
    assert summed_up([near] * 1000 + [lost])["rel_l2"] > summed_up([far] * 1001)["rel_l2"] == pytest.approx(9)


def test_the_waves_that_dealiasing_leaves_out_never_grow():
    problem = problem_of("gray-scott", (9, 9), 5, diffusion_v=0)
    start = torch.tensor(0.5 + 1e-3 * np.cos(2 * np.pi * 4 * problem.grid.coordinates()[0])).expand(1, 2, 9, 9)
    assert np.ptp(spectral_states(problem, start, 2, 20)[-1], axis=(1, 2)).max() < 2.1e-3
