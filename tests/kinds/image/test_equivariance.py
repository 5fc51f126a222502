"""Each steerable layer commutes with the quarter turns, against representations that are worked out here."""

import numpy as np
import pytest
import torch

from raykiln.kinds.image.steerable import layers, turns
from raykiln.kinds.image.steerable.frame import Frame
from raykiln.kinds.image.steerable.geometry import Geometry
from raykiln.kinds.image.steerable.method import losses
from raykiln.kinds.image.steerable.network import Network
from raykiln.kinds.image.steerable.scans import Scan
from raykiln.kinds.image.steerable.settings import NetworkSettings

LAYERS = {
    "lifting": lambda geometry: layers.Convolution(geometry, 2, 3, 5, lifts=True),
    "convolution": lambda geometry: layers.Convolution(geometry, 2, 3, 3),
    "linear": lambda geometry: layers.Convolution(geometry, 2, 3, 1),
    "norm": lambda geometry: layers.Norm(geometry, 2),
    "relu": layers.SampledRelu,
    "gelu": lambda geometry: layers.NormGelu(geometry, 2),
    "attention": lambda geometry: layers.Attention(geometry, 2, 2),
    "block": lambda geometry: layers.Block(geometry, 2, 1),
    "rounded": lambda geometry: layers.Rounded(),
    "halved": lambda geometry: lambda x: layers.halved(x, geometry.dimensions),
    "stretched": lambda geometry: lambda x: layers.stretched(x, tuple(2 * each - 1 for each in x.shape[3:])),
}
SHAPES = {2: (6, 7), 3: (3, 4, 5)}


def representation(geometry, matrix):
    """In 2D, frequency k turns k times as fast. In 3D it is the Wigner matrix, as e3nn defines it by its harmonics."""
    matrix = torch.tensor(matrix)
    if geometry.dimensions == 2:
        return torch.block_diag(torch.ones(1, 1), *(matrix.matrix_power(k) for k in range(1, geometry.degree + 1)))
    from e3nn import o3

    points = torch.randn(50, 3, dtype=torch.float64)
    pairs = (
        [o3.spherical_harmonics(degree, each, True) for each in (points, points @ matrix.T)]
        for degree in range(geometry.degree + 1)
    )
    return torch.block_diag(*(torch.linalg.lstsq(*each).solution.T for each in pairs))


def randomised(module):
    if isinstance(module, torch.nn.Module):
        for each in module.double().parameters():
            torch.nn.init.normal_(each, std=0.7)
    return module


def worst_error(geometry, name, backwards=False):
    def turn(x, matrix):
        mixing = representation(geometry, matrix.T if backwards else matrix)[: x.shape[1], : x.shape[1]]
        return torch.einsum("mn,bn...->bm...", mixing, turns.quarter_turned(x, matrix))

    torch.manual_seed(0)
    layer = randomised(LAYERS[name](geometry))
    x = torch.randn(2, 1 if name == "lifting" else len(geometry.degrees()), 2, *SHAPES[geometry.dimensions]).double()
    with torch.no_grad():
        y = layer(x)
        return max(
            (layer(turn(x, each)) - turn(y, each)).norm() / y.norm()
            for each in turns.quarter_turns(geometry.dimensions)
        )


@pytest.mark.parametrize("geometry", [Geometry(2, 2), Geometry(2, 5), Geometry(3, 2)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_equivariant_in_float64(geometry, name):
    assert worst_error(geometry, name) < 1e-10


@pytest.mark.parametrize("geometry", [Geometry(2, 2), Geometry(3, 2)], ids=str)
@pytest.mark.parametrize("name", ["lifting", "convolution", "attention"])
def test_the_wrong_sign_of_the_turn_fails(geometry, name):
    assert worst_error(geometry, name, backwards=True) > 1e-2


def test_the_turns_are_torchs_own_and_a_resampled_one_agrees_with_them():
    x, matrix = torch.randn(1, 2, 4, 4, 4), np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    assert [len({each.tobytes() for each in turns.quarter_turns(dimensions)}) for dimensions in (2, 3)] == [4, 24]
    assert torch.equal(turns.quarter_turned(x, matrix), x.rot90(1, (2, 3)))
    assert torch.equal(turns.quarter_turned(x[..., 0], matrix[:2, :2]), x[..., 0].rot90(1, (2, 3)))
    for each in turns.quarter_turns(3):
        assert torch.allclose(turns.turned(x, each[None]), turns.quarter_turned(x, each), atol=1e-5)


@pytest.mark.parametrize(("dimensions", "size"), [(2, 18), (3, 5)])
@pytest.mark.parametrize("segments", [False, True])
def test_a_whole_network_is_equivariant_and_one_step_moves_every_parameter(dimensions, size, segments):
    torch.manual_seed(0)
    network = randomised(Network(NetworkSettings(width=1), dimensions, size, 2, 3, segments))
    y = network(x := torch.randn(2, 2, *[size] * dimensions).double())
    with torch.no_grad():
        for matrix in turns.quarter_turns(dimensions):
            wanted = turns.quarter_turned(y, matrix) if segments else y
            assert (network(turns.quarter_turned(x, matrix)) - wanted).norm() < 1e-10 * y.norm()
        assert (network(x.flip(-1)) - (y.flip(-1) if segments else y)).norm() > 1e-6 * y.norm()
    losses(y, torch.randint(3, y[:, 0].shape), 0).mean().backward()
    assert not [name for name, each in network.named_parameters() if not each.grad.any()]


def test_a_blank_image_has_finite_gradients():
    network = Network(NetworkSettings(width=1), 2, 8, 1, 2, False)
    network(torch.zeros(1, 1, 8, 8)).sum().backward()
    assert all(each.grad.isfinite().all() for each in network.parameters())


@pytest.mark.parametrize("shape", [(8, 8), (7, 4), (5, 30), (9, 12, 5)])
def test_framing_commutes_with_the_turns_at_any_size(shape):
    values = np.random.default_rng(0).random((1, *shape), np.float32)
    frame = Frame.of([Scan("a", values)], 8)
    for matrix in turns.quarter_turns(len(shape)):
        turned = frame.inward(Scan("a", turns.quarter_turned(torch.tensor(values), matrix).numpy()))
        assert torch.allclose(turned, turns.quarter_turned(frame.inward(Scan("a", values)), matrix), atol=1e-5)
