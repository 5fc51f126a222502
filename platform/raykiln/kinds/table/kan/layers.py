"""Layers of a Kolmogorov-Arnold network, whose edges store their curves or have them generated from short codes."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_GENERATOR_WIDTH = 32
_EDGES_AT_ONCE = 1 << 14


def basis(x: Tensor, grid: int) -> Tensor:
    """The `grid + 3` cubic B-splines on equal intervals of [-1, 1], in a new last dimension."""
    centres = torch.arange(-1, grid + 2, dtype=x.dtype, device=x.device)
    near = (2 - ((x[..., None] + 1) * (grid / 2) - centres).abs()).relu()
    return (near**3 - 4 * (near - 1).relu() ** 3) / 6


def features(x: Tensor, grid: int) -> Tensor:
    """An edge's curve is the dot product of its numbers with these: SiLU, and then the splines."""
    return torch.cat([nn.functional.silu(x)[..., None], basis(x, grid)], dim=-1)


class Layer(nn.Module):
    """Each unit sums its incoming edges. An array of edges has the shape (units, inputs, grid + 4)."""

    centre: Tensor
    """It is taken from the features."""

    def __init__(self, inputs: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.register_buffer("centre", torch.zeros(inputs, grid + 4), persistent=False)

    def over_edges(self, function: Callable[[Tensor], Tensor], dim: int = 0) -> Tensor:
        """`function` of the edges. It may get a few units' at a time, and its results are then joined along `dim`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        found = (features(x, self.grid) - self.centre).flatten(1)
        return self.over_edges(lambda edges: found @ edges.flatten(1).T, dim=1)

    def roughness(self) -> Tensor:
        """The squared second differences of the splines' coefficients (Eilers and Marx, 1996)."""
        return self.over_edges(lambda edges: edges[..., 1:].diff(n=2).square().sum((1, 2))).sum()

    @torch.no_grad()
    def plain_edges(self) -> Tensor:
        """Those of an ordinary layer with the same outputs. The splines sum to 1, so they can absorb the centring."""
        edges = self.over_edges(torch.clone)
        edges[..., 1:] -= (edges * self.centre).sum(-1, keepdim=True)
        return edges


class PlainLayer(Layer):
    def __init__(self, inputs: int, units: int, grid: int, *, silent: bool = False) -> None:
        super().__init__(inputs, grid)
        self.weight = nn.Parameter(torch.randn(units, inputs, grid + 4) * (0 if silent else 0.1 / inputs**0.5))

    def over_edges(self, function: Callable[[Tensor], Tensor], dim: int = 0) -> Tensor:
        return function(self.weight)


class MetaLayer(Layer):
    def __init__(self, inputs: int, units: int, grid: int, code: int, *, silent: bool = False) -> None:
        super().__init__(inputs, grid)
        self.units_at_once = max(1, _EDGES_AT_ONCE // inputs)
        self.codes = nn.Parameter(torch.randn(units, inputs, code) / 2)
        first, last = nn.Linear(code, _GENERATOR_WIDTH), nn.Linear(_GENERATOR_WIDTH, grid + 4)
        for each, gain in ((first, 1), (last, 0 if silent else min(1, (8 / inputs) ** 0.5))):
            nn.init.xavier_normal_(each.weight, gain)
            nn.init.zeros_(each.bias)
        self.generator = nn.Sequential(first, nn.ReLU(), last)

    def over_edges(self, function: Callable[[Tensor], Tensor], dim: int = 0) -> Tensor:
        def of_codes(codes: Tensor) -> Tensor:
            return function(self.generator(codes))

        if len(self.codes) <= self.units_at_once:
            return of_codes(self.codes)
        # Autograd would keep 41 generated values for each edge, more than a plain KAN holds. So they are made again.
        chunks = self.codes.split(self.units_at_once)
        return torch.cat([checkpoint(of_codes, each, use_reentrant=False) for each in chunks], dim)


class Kan(nn.Module):
    """With a `code`, a MetaKAN. Its outputs start at 0."""

    def __init__(self, widths: Sequence[int], grid: int, code: int | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for number, pair in enumerate(itertools.pairwise(widths), start=2):
            last = number == len(widths)
            self.layers.append(
                MetaLayer(*pair, grid, code, silent=last) if code else PlainLayer(*pair, grid, silent=last)
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def parts(self) -> list[Layer]:
        return [each for each in self.layers if isinstance(each, Layer)]

    def roughness(self) -> Tensor:
        return torch.stack([each.roughness() for each in self.parts()]).sum()

    def rates(self, lr: float) -> list[dict[str, Any]]:
        """Parameter groups. A step of a generator moves every edge, and one of a code has far to go."""
        scales, groups = {"codes": 10, "generator": 0.3, "weight": 1}, collections.defaultdict(list)
        for name, each in self.named_parameters():
            groups[lr * scales[name.split(".")[2]]].append(each)
        return [{"params": each, "lr": rate} for rate, each in groups.items()]

    def centre_flags(self, x: Tensor) -> None:
        """Centre the features of the inputs that are only -1 or 1, so that rare categories do not act as biases."""
        first, high = self.parts()[0], (x > 0).float().mean(0)[:, None]
        ends = features(torch.tensor([-1.0, 1.0]), first.grid)
        first.centre = ((1 - high) * ends[0] + high * ends[1]) * (x.abs() == 1).all(0)[:, None]


def summed(networks: Sequence[Kan], shares: Sequence[float]) -> list[Tensor]:
    """The edges, layer by layer, of one ordinary KAN that gives the weighted sum of networks with hidden layers."""
    first, *middle, last = zip(*([layer.plain_edges() for layer in each.parts()] for each in networks), strict=True)
    apart = [
        torch.stack([torch.block_diag(*same) for same in zip(*(e.unbind(-1) for e in each), strict=True)], -1)
        for each in middle
    ]
    return [torch.cat(first), *apart, torch.cat([share * each for share, each in zip(shares, last, strict=True)], 1)]
