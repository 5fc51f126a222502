"""How features turn, and the filters that respect it, in float64.

A feature has a part for each degree: a frequency in 2D, and a spherical harmonic's degree in 3D. Its components are
real numbers. In 2D, those of a frequency above 0 are the real and imaginary parts of a complex one, and the angle of an
offset is atan2(column, row). In 3D, offsets are in the order of the array's axes.
"""

import functools
import itertools
from dataclasses import dataclass

import torch
from scipy.integrate import lebedev_rule
from torch import Tensor

_RING_WIDTH, _OUTER_RING_WIDTH = 0.6, 0.4
"""A wide outer ring would be cut off by the square, and so depend on the direction."""


@dataclass(frozen=True)
class Geometry:
    dimensions: int
    degree: int
    """The highest."""

    def sizes(self) -> list[int]:
        """The number of components of each degree."""
        return [2 * each + 1 if self.dimensions == 3 else 1 + (each > 0) for each in range(self.degree + 1)]

    def degrees(self) -> list[int]:
        """Of each component."""
        return [degree for degree, size in enumerate(self.sizes()) for _ in range(size)]

    def harmonic(self, degree: int, offsets: Tensor) -> Tensor:
        """From [..., dimension] to [..., component]. Above degree 0, a zero offset has no direction and gives 0."""
        if degree == 0:
            return torch.ones_like(offsets[..., :1])
        if self.dimensions == 2:
            angle = degree * torch.atan2(offsets[..., 1], offsets[..., 0])
            return torch.stack([angle.cos(), angle.sin()], -1) * offsets.any(-1, keepdim=True)
        from e3nn import o3  # It takes seconds to import.

        found: Tensor = o3.spherical_harmonics(degree, offsets, normalize=True, normalization="norm")
        return found

    def harmonics(self, offsets: Tensor) -> Tensor:
        return torch.cat([self.harmonic(each, offsets) for each in range(self.degree + 1)], -1)

    def couplings(self, out: int, into: int, offsets: Tensor, highest: int) -> list[Tensor]:
        """The equivariant maps from degree `into` to degree `out`, as [..., component out, component in].

        They vary with the direction no faster than a harmonic of the degree `highest`.
        """
        if self.dimensions == 3:
            from e3nn import o3

            between = range(abs(out - into), min(out + into, highest) + 1)
            return [
                torch.einsum(
                    "oij,...j->...oi", o3.wigner_3j(out, into, each, offsets.dtype), self.harmonic(each, offsets)
                )
                for each in between
            ]
        if abs(out - into) > highest:
            return []
        # A product with w·exp(i(k - l)θ), for a real and for an imaginary w.
        angle = (out - into) * torch.atan2(offsets[..., 1], offsets[..., 0])
        real, imaginary = (each * (offsets.any(-1) | (out == into)) for each in (angle.cos(), angle.sin()))
        products = (((real, -imaginary), (imaginary, real)), ((-imaginary, -real), (real, -imaginary)))
        whole = [torch.stack([torch.stack(row, -1) for row in each], -2) for each in products]
        return [each[..., : self.sizes()[out], : self.sizes()[into]] for each in whole]


def lattice(shape: tuple[int, ...]) -> Tensor:
    """Each point's offset from the centre, as [*shape, dimension]."""
    lines = (torch.arange(each, dtype=torch.float64) - (each - 1) / 2 for each in shape)
    return torch.stack(torch.meshgrid(*lines, indexing="ij"), -1)


@functools.cache
def filters(geometry: Geometry, out: int, into: int, size: int) -> Tensor:
    """Rings times couplings, from the degrees up to `into` to those up to `out`.

    They are [filter, component out, component in, *offset], and scaled so that weights of variance 1 keep the variance.
    """
    offsets, sizes = lattice((size,) * geometry.dimensions), geometry.sizes()
    starts, found = [0, *itertools.accumulate(sizes)], []
    for one, other, radius in itertools.product(range(out + 1), range(into + 1), range(size // 2 + 1)):
        width = _RING_WIDTH if radius < size // 2 else _OUTER_RING_WIDTH
        ring = torch.exp(-((offsets.norm(dim=-1) - radius) ** 2) / (2 * width**2))
        # A ring has too few points for faster harmonics, which would tell the grid's axes from its diagonals.
        for coupling in geometry.couplings(one, other, offsets, 2 * radius):
            if coupling.norm() > 1e-9:
                part = (coupling * ring[..., None, None]).movedim((-2, -1), (0, 1))
                found.append(whole := offsets.new_zeros(starts[out + 1], starts[into + 1], *ring.shape))
                whole[starts[one] : starts[one + 1], starts[other] : starts[other + 1]] = part / part.norm()
    stacked = torch.stack(found)
    return stacked / stacked.square().sum((0, *range(2, stacked.ndim)), keepdim=True).sqrt().clamp(min=1e-9)


@functools.cache
def positions(geometry: Geometry, shape: tuple[int, ...]) -> Tensor:
    """P of each pair of points: the harmonics of their offset over its squared length, as [point, point, component]."""
    points = lattice(shape).flatten(0, -2)
    offsets = points[:, None] - points
    squares = offsets.square().sum(-1, keepdim=True)
    return geometry.harmonics(offsets) * (squares > 0) / squares.clamp(min=1)


@functools.cache
def directions(geometry: Geometry) -> Tensor:
    """The harmonics of some directions that every quarter turn maps to each other, as [direction, component].

    Its columns are orthonormal, as each row has the root of its direction's weight in a quadrature rule.
    """
    if geometry.dimensions == 2:
        angles = torch.arange(count := max(8, 4 * geometry.degree), dtype=torch.float64) * 2 * torch.pi / count
        offsets, weights = torch.stack([angles.cos(), angles.sin()], 1), torch.ones_like(angles)
    else:
        offsets, weights = (torch.tensor(each.T) for each in lebedev_rule(max(5, 2 * geometry.degree + 3)))
    found = geometry.harmonics(offsets) * weights.sqrt()[:, None]
    return found / found.norm(dim=0)


def halving(length: int) -> Tensor:
    """Gaussian means around every second point, as [new point, point]. Both ends are treated alike, at any length."""
    distances = 2 * lattice(((length + 1) // 2,)) - lattice((length,)).T
    weights = torch.exp(-(distances**2) / 2) * (distances.abs() < 4)
    return weights / weights.sum(1, keepdim=True)


def ball(shape: tuple[int, ...]) -> Tensor:
    """1 inside the largest disc or ball of a square or cubic map, and fading to 0 in the corners."""
    return (0.5 + (max(shape) / 2 - lattice(shape).norm(dim=-1)) / 1.5).clamp(0, 1)
