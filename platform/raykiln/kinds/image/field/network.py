"""A neural field with PEAK's encoding, and the kernel alignment regulariser (Li et al., 2025).

Places are in pixels, as (row, column), and a pixel's centre has whole numbers.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raykiln.kinds.image.field.settings import FieldSettings, Kar

DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
"""Each stands for two of a pixel's eight neighbours."""
RIM = 4
"""How far the regulariser looks beyond a pixel."""
_COARSEST, _HASH_PRIME, _FREQUENCIES, _SIMILARITY_RANK = 4, 2654435761, 128, 8
_FLAT = 3e-3
"""Squared slopes below this, in standard deviations, show no direction."""


class Grids(nn.Module):
    """Features on grids whose cells double in size, read bilinearly. With `rows`, a larger grid is a hash table."""

    def __init__(self, size: tuple[int, int], finest: float, features: int, rows: float = math.inf) -> None:
        super().__init__()
        cells = [finest * 2**level for level in range(1 + max(0, int(math.log2(max(size) / finest / _COARSEST))))]
        self.sizes = [(math.ceil(size[0] / cell), math.ceil(size[1] / cell)) for cell in cells]
        shapes = [each if math.prod(each) <= rows else (int(rows),) for each in self.sizes]
        self.levels = nn.ParameterList(torch.empty(features, *each).uniform_(-1e-4, 1e-4) for each in shapes)
        self.outputs = features * len(cells)

    def first_shortcut(self, channels: int) -> Tensor:
        return torch.eye(channels, len(self.levels[0])).repeat(1, len(self.levels))

    def forward(self, places: Tensor) -> Tensor:
        """From [point, 2] between -1 and 1, to [feature, point]."""
        across = places.flip(1)[None, None]
        return torch.cat(
            [
                functional.grid_sample(level[None], across, padding_mode="border", align_corners=False)[0, :, 0]
                if level.ndim == 3
                else _from_table(level, size, places)
                for level, size in zip(self.levels, self.sizes, strict=True)
            ]
        )


def _from_table(table: Tensor, size: tuple[int, int], places: Tensor) -> Tensor:
    """The hash grid of Müller et al. (2022)."""
    row, column = ((((places[:, axis] + 1) * size[axis] - 1) / 2).clamp(0, size[axis] - 1) for axis in (0, 1))
    top, left = row.long(), column.long()

    def along(rows: Tensor) -> Tensor:
        ends = (table.index_select(1, (rows ^ (each * _HASH_PRIME)) % table.shape[1]) for each in (left, left + 1))
        return torch.lerp(next(ends), next(ends), column - left)

    return torch.lerp(along(top), along(top + 1), row - top)


class FourierFeatures(nn.Module):
    """Sines and cosines of fixed random frequencies (Tancik et al., 2020). The fastest have a few cells a wave."""

    outputs = 2 * _FREQUENCIES
    frequencies: Tensor

    def __init__(self, size: tuple[int, int], finest: float) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(_FREQUENCIES, 2) * torch.tensor(size) / (4 * finest))

    def first_shortcut(self, channels: int) -> Tensor:
        return torch.zeros(channels, self.outputs)

    def forward(self, places: Tensor) -> Tensor:
        phases = self.frequencies @ places.T
        return torch.cat([phases.sin(), phases.cos()])


class Layers(nn.ModuleList):
    """A ReLU network on [feature, point], which is quicker than the usual order for so few features."""

    def __init__(self, *widths: int) -> None:
        super().__init__(nn.Linear(*pair) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        layer: Any
        for index, layer in enumerate(self):
            x = torch.addmm(layer.bias[:, None], layer.weight, x.relu_() if index else x)
        return x


def _shifted(values: Tensor, rows: int, columns: int, rim: int = 1) -> Tensor:
    """The inside of `values`, moved by these offsets."""
    return values[..., rim + rows : values.shape[-2] - rim + rows, rim + columns : values.shape[-1] - rim + columns]


def _around(values: Tensor) -> list[Tensor]:
    """The neighbours ahead along `DIRECTIONS`, and then those behind. A pixel is not among its own."""
    return [_shifted(values, sign * row, sign * column) for sign in (1, -1) for row, column in DIRECTIONS]


def roughness(field: Tensor) -> Tensor:
    """The logarithm of how much the field varies along each direction near a pixel. It loses `RIM` a side."""
    around = _around(field)
    slopes = [(around[index] - around[index + 4]) / math.hypot(*each) for index, each in enumerate(DIRECTIONS)]
    squares = torch.stack(slopes).square().mean(1)
    for _ in range(2 * (RIM - 1)):
        squares = squares[:, 1:] + squares[:, :-1]
        squares = (squares[:, :, 1:] + squares[:, :, :-1]) / 4
    return (squares + _FLAT).log()


class Kernel(nn.Module):
    """KAR's A: each pixel's weights for its eight neighbours."""

    def __init__(self, similarity: bool, steering: float, tension: float) -> None:
        super().__init__()
        self.similarity = Layers(2, 32, _SIMILARITY_RANK) if similarity else None
        # Steering is not learned: the loss would raise it until each pixel followed one neighbour alone.
        self.steering, self.tension = steering, tension

    def forward(self, field: Tensor, places: Tensor) -> Tensor:
        """`field` and `places` are [channel, row, column], with a rim of `RIM` that the weights lack."""
        logits = torch.tensor([0.0, 0, -1, -1] * 2, dtype=field.dtype, device=field.device)[:, None, None]
        if self.similarity is not None:
            near = _shifted(places, 0, 0, RIM - 1)
            g = 3 * self.similarity(near.flatten(1)).unflatten(1, near.shape[1:])
            products = [(_shifted(g, 0, 0) * each).sum(0) for each in _around(g)]
            logits = logits + torch.stack(products) / math.sqrt(_SIMILARITY_RANK)
        if self.steering:
            logits = logits - self.steering * roughness(field.detach()).repeat(2, 1, 1)
        return logits.softmax(0)

    def residuals(self, field: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted mean of a pixel's differences from its neighbours, and that of their squares."""
        near = _shifted(field, 0, 0, RIM - 1)
        differences = _shifted(near, 0, 0) - torch.stack(_around(near))
        weighted = self(field, places)[:, None] * differences
        return weighted.sum(0), (weighted * differences).sum(0)

    def penalty(self, field: Tensor, places: Tensor) -> Tensor:
        """Summed over the pixels and channels."""
        residuals, squares = self.residuals(field, places)
        return residuals.square().sum() + self.tension * squares.sum()


class Field(nn.Module):
    """f, which gives standardised values, and its kernel."""

    def __init__(self, size: tuple[int, int], channels: int, model: FieldSettings, kar: Kar) -> None:
        super().__init__()
        assert model.finest != "auto" and kar.weight != "auto"
        self.size, self.weight, self.encoding = size, kar.weight, _encoding(size, channels, model, model.finest)
        self.polynomial = nn.Parameter(1e-3 * torch.randn(model.degree, 2, 1))
        width = (
            (128 if model.encoding == "fourier" else max(16, 2 * channels)) if model.width == "auto" else model.width
        )
        self.layers = Layers(self.encoding.outputs + 2 * model.degree, width, width, channels)
        # A straight path, by which a grid starts as a pyramid of the image. The network alone smears colours.
        self.shortcut = nn.Parameter(self.encoding.first_shortcut(channels))
        self.kernel = Kernel(kar.similarity, kar.steering, kar.tension) if kar.weight else None

    def scaled(self, places: Tensor) -> Tensor:
        return (2 * places + 1) / places.new_tensor(self.size) - 1

    def at(self, places: Tensor) -> Tensor:
        """From [point, 2] to [channel, point]."""
        x = self.scaled(places)
        powers = [each * x.T ** (index + 1) for index, each in enumerate(self.polynomial)]
        features = self.encoding(x)
        return torch.addmm(self.layers(torch.cat([features, *powers])), self.shortcut, features)

    def forward(self, top: int, bottom: int, places: Tensor, values: Tensor, total: int) -> Tensor:
        """What the rows from `top` to `bottom` add to the loss. They have these of the `total` samples.

        Samples at whole places are read off the lattice that the regulariser needs anyway.
        """
        lines = _mirrored(top, bottom, self.size[0], places), _mirrored(0, self.size[1], self.size[1], places)
        lattice = torch.stack(torch.meshgrid(*lines, indexing="ij"), -1).to(values.dtype)
        field = self.at(lattice.flatten(0, 1)).unflatten(1, lattice.shape[:2])
        if places.is_floating_point():
            found = self.at(places)
        else:
            found = field.flatten(1).index_select(1, (places[:, 0] - top + RIM) * len(lines[1]) + places[:, 1] + RIM)
        loss = (found - values.T).square().sum() / total
        if self.kernel is not None:
            penalty = self.kernel.penalty(field, self.scaled(lattice).movedim(-1, 0))
            loss = loss + self.weight * penalty / math.prod(self.size)
        return loss / len(field)


def _encoding(size: tuple[int, int], channels: int, model: FieldSettings, finest: float) -> Grids | FourierFeatures:
    if model.encoding == "fourier":
        return FourierFeatures(size, finest)
    features = max(2, channels) if model.features == "auto" else model.features
    return Grids(size, finest, features, model.hash_rows if model.encoding == "hash" else math.inf)


def _mirrored(start: int, stop: int, length: int, like: Tensor) -> Tensor:
    """These indices and a rim, reflected at the ends of the axis."""
    period = max(1, 2 * length - 2)
    indices = torch.arange(start - RIM, stop + RIM, device=like.device) % period
    return torch.minimum(indices, period - indices)
