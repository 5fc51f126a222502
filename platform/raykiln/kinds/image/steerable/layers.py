"""Steerable layers (Kundu and Kondor, 2025). Features are [sample, component, channel, *space]."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raykiln.kinds.image.steerable.geometry import Geometry, ball, directions, filters, halving, positions

_EPSILON = 1e-6
"""A blank background gives exact zeros, where a norm has no gradient."""


@functools.lru_cache(maxsize=256)
def _placed(
    make: Callable[..., Tensor], arguments: tuple[Any, ...], device: torch.device, dtype: torch.dtype
) -> Tensor:
    return make(*arguments).to(dtype).to(device)


def constant(like: Tensor, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Rounded from float64 for each precision, which a buffer that was once float32 would not be."""
    return _placed(make, arguments, like.device, like.dtype)


def _membership(geometry: Geometry) -> Tensor:
    """[degree, component]"""
    return functional.one_hot(torch.tensor(geometry.degrees())).T


def _spatial(weight: Tensor, x: Tensor) -> Tensor:
    return weight.reshape(*weight.shape, *[1] * (x.ndim - 3))


def invariants(geometry: Geometry, x: Tensor) -> Tensor:
    """Degree 0 as it is, and the length of each other degree, as [sample, degree and channel, *space]."""
    scalars, *others = x.split(geometry.sizes(), 1)
    return torch.cat([scalars[:, 0], *((each.square().sum(1) + _EPSILON).sqrt() for each in others)], 1)


class Convolution(nn.Module):
    """Weights mix channels, and never components. With `lifts`, the input has only degree 0, as pixels do."""

    def __init__(self, geometry: Geometry, inputs: int, outputs: int, size: int, *, lifts: bool = False) -> None:
        super().__init__()
        self.form = geometry, geometry.degree, 0 if lifts else geometry.degree, size
        self.weight = nn.Parameter(torch.randn(len(filters(*self.form)), outputs, inputs) / math.sqrt(inputs))
        # Before a norm, it lets the network tell a faint image from a bright one.
        self.bias = nn.Parameter(torch.zeros(outputs)) if size > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        basis = constant(self.weight, filters, *self.form)
        kernel = torch.einsum("foi,fmn...->moni...", self.weight, basis).flatten(0, 1).flatten(1, 2)
        convolve = functional.conv2d if x.ndim == 5 else functional.conv3d
        bias = None if self.bias is None else functional.pad(self.bias, (0, len(kernel) - len(self.bias)))
        return convolve(x.flatten(1, 2), kernel, bias, padding=kernel.shape[-1] // 2).unflatten(1, (basis.shape[1], -1))


class Norm(nn.Module):
    """By each sample's own size, so that no sample depends on its batch. Only degree 0 has a bias."""

    def __init__(self, geometry: Geometry, channels: int) -> None:
        super().__init__()
        self.geometry = geometry
        self.gain = nn.Parameter(torch.ones(geometry.degree + 1, channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        membership = constant(self.gain, _membership, self.geometry)
        size = torch.linalg.vector_norm(x.flatten(1), dim=1) / math.sqrt(x[0].numel())
        gains = membership.T @ self.gain / (size[:, None, None] + 1e-4)
        return torch.addcmul(_spatial(membership[0, :, None] * self.bias, x), x, _spatial(gains, x))


class SampledRelu(nn.Module):
    """A feature stands for a function of direction. This takes its ReLU in some directions, and maps back."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry

    def forward(self, x: Tensor) -> Tensor:
        samples = constant(x, directions, self.geometry).expand(len(x), -1, -1)
        return torch.bmm(samples.mT, torch.bmm(samples, x.flatten(2)).relu_()).view(x.shape)


class NormGelu(nn.Module):
    """z·GELU(|z| + b)/|z| for each degree. That of degree 0 is the plain GELU."""

    def __init__(self, geometry: Geometry, channels: int) -> None:
        super().__init__()
        self.geometry, self.bias = geometry, nn.Parameter(torch.zeros(geometry.degree + 1, channels))

    def forward(self, x: Tensor) -> Tensor:
        (scalars, *others), (first, *biases) = x.split(self.geometry.sizes(), 1), _spatial(self.bias, x)
        norms = [(each.square().sum(1, keepdim=True) + 1e-2).sqrt() for each in others]
        gated = (z * (functional.gelu(norm + b) / norm) for z, norm, b in zip(others, norms, biases, strict=True))
        return torch.cat([functional.gelu(scalars + first), *gated], 1)


class Attention(nn.Module):
    """Scores are inner products over degrees, components and channels, which no turn changes."""

    def __init__(self, geometry: Geometry, channels: int, heads: int) -> None:
        super().__init__()
        self.geometry, self.heads = geometry, heads
        self.project = Convolution(geometry, channels, 3 * channels, 1)
        self.mix = Convolution(geometry, channels, channels, 1)
        self.position = nn.Parameter(torch.randn(2, geometry.degree + 1, heads, channels // heads))

    def forward(self, x: Tensor) -> Tensor:
        # b: sample, h: head, i and j: points, m: component, c: channel.
        q, k, v = self.project(x).flatten(3).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 5, 1, 4)
        offsets = constant(self.position, positions, self.geometry, x.shape[3:])
        membership = constant(self.position, _membership, self.geometry)
        for_keys, for_values = torch.einsum("dm,kdhc->khmc", membership, self.position)[:, :, None]
        scores = q.flatten(3) @ k.flatten(3).mT + torch.einsum("bhim,ijm->bhij", (q * for_keys).sum(-1), offsets)
        weights = (scores / math.sqrt(q[0, 0, 0].numel())).softmax(-1)
        mean_offsets = torch.einsum("bhij,ijm->bhim", weights, offsets)
        out = (weights @ v.flatten(3)).view(v.shape) + mean_offsets[..., None] * for_values
        mixed: Tensor = self.mix(out.permute(0, 3, 1, 4, 2).reshape(x.shape))
        return mixed


class Block(nn.Module):
    """Attention and then an MLP, each normalised first and added to its input."""

    def __init__(self, geometry: Geometry, channels: int, heads: int) -> None:
        super().__init__()
        wide = 4 * channels
        self.attention = nn.Sequential(Norm(geometry, channels), Attention(geometry, channels, heads))
        into, out = Convolution(geometry, channels, wide, 1), Convolution(geometry, wide, channels, 1)
        self.mlp = nn.Sequential(Norm(geometry, channels), into, NormGelu(geometry, wide), out)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class Rounded(nn.Module):
    """Fades a coarse map's corners, which an oblique turn would move out. The layer before it has read them."""

    def forward(self, x: Tensor) -> Tensor:
        return x * constant(x, ball, x.shape[3:])


def along(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Apply a matrix of [new point, point] to an axis, which counts from the end."""
    return x @ matrix.T if axis == -1 else (matrix @ x.flatten(axis + 1)).unflatten(-1, x.shape[axis + 1 :])


def halved(x: Tensor, dimensions: int) -> Tensor:
    for axis in reversed(range(-dimensions, 0)):
        x = along(x, axis, constant(x, halving, x.shape[axis]))
    return x


def stretched(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    found: Tensor = functional.interpolate(x.flatten(1, -len(shape) - 1), shape, mode=mode)
    return found.view(*x.shape[: -len(shape)], *shape)
