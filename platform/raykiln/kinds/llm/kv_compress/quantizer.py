"""HIGGS: a Hadamard transform makes a group of values nearly normal, and each pair becomes its nearest codeword."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from raykiln.engines.gradient.products import product

Stored = tuple[Tensor, ...]
"""What is kept of some vectors. Each tensor has their leading dimensions, and a last one of its own."""

_LARGEST_GROUP = 1024
_SCALE_BITS = 16
_MOST_DISTANCES = 1 << 20
_LLOYD_POINTS, _LLOYD_DISTANCES = 1 << 15, 1 << 26


@dataclass(frozen=True)
class Quantizer:
    bits: float
    """For each value. A pair's code has twice as many, so halves work."""
    width: int

    @property
    def group(self) -> int:
        """The values that share a scale: the largest power of two that divides the width."""
        return min(self.width & -self.width, _LARGEST_GROUP)

    @property
    def code_bits(self) -> int:
        return round(2 * self.bits)

    @property
    def bits_per_vector(self) -> int:
        return 8 * math.ceil(self.width // 2 * self.code_bits / 8) + _SCALE_BITS * self.width // self.group

    def encode(self, vectors: Tensor) -> Stored:
        groups, rows = vectors.reshape(-1, self.group), vectors.shape[:-1]
        scales = groups.norm(dim=1, keepdim=True).bfloat16()  # A norm can be beyond fp16's range.
        units = product(groups, _hadamard(self.group, vectors.device)) / scales.float().clamp_min(1e-30)
        codes = nearest(units.view(-1, 2), codebook(self.code_bits, vectors.device))
        return pack(codes.view(*rows, -1), self.code_bits), scales.view(*rows, -1)

    def decode(self, stored: Stored) -> Tensor:
        packed, scales = stored
        if 8 % self.code_bits:
            codes = unpack(packed, self.code_bits, self.width // 2)
            units = functional.embedding(codes, codebook(self.code_bits, packed.device)).flatten(-2)
        else:
            units = functional.embedding(packed.int(), _words_of_bytes(self.code_bits, packed.device)).flatten(-2)
        groups = product(units[..., : self.width].reshape(-1, self.group), _hadamard(self.group, packed.device))
        return groups.mul_(scales.reshape(-1, 1).float() / self.group).view(*packed.shape[:-1], self.width)


class Lossless:
    """In a quantiser's place, it leaves only the cache's own errors."""

    def encode(self, vectors: Tensor) -> Stored:
        return (vectors,)

    def decode(self, stored: Stored) -> Tensor:
        return stored[0].clone()


def nearest(points: Tensor, words: Tensor) -> Tensor:
    halves = words.square().sum(dim=1) / 2
    parts = points.split(_MOST_DISTANCES // len(words))
    return torch.cat([torch.addmm(halves, part, words.T, alpha=-1).min(dim=1).indices for part in parts])


def pack(codes: Tensor, bits: int) -> Tensor:
    """The last dimension as bytes, the lowest bit first."""
    shifts = torch.arange(max(bits, 8), dtype=torch.int16, device=codes.device)
    stream = (codes.short()[..., None] >> shifts[:bits] & 1).flatten(-2)
    stream = functional.pad(stream, (0, -stream.shape[-1] % 8))
    return (stream.unflatten(-1, (-1, 8)) << shifts[:8]).sum(dim=-1, dtype=torch.uint8)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """A code of up to 10 bits always lies within two bytes."""
    starts = torch.arange(count, device=packed.device) * bits
    wide = functional.pad(packed, (0, 1)).int()
    pairs = wide[..., :-1] | wide[..., 1:] << 8
    return pairs[..., starts // 8] >> (starts % 8).int() & (1 << bits) - 1


@functools.cache
def codebook(bits: int, device: torch.device) -> Tensor:
    """2^bits points that fit standard normal pairs: Lloyd's algorithm, from the density that is best for many."""
    if device.type != "cpu":
        return codebook(bits, torch.device("cpu")).to(device)
    size = 1 << bits
    words, points = math.sqrt(2) * _normal_spiral(size), _normal_spiral(_LLOYD_POINTS)
    for _ in range(min(_LLOYD_DISTANCES // (size * _LLOYD_POINTS), 100)):
        owners = nearest(points, words)
        counts = owners.bincount(minlength=size)[:, None]
        words = torch.where(counts > 0, torch.zeros_like(words).index_add_(0, owners, points) / counts, words)
    return words


def _normal_spiral(count: int) -> Tensor:
    """Points that cover the standard normal distribution of the plane more evenly than random ones."""
    index = torch.arange(count, dtype=torch.float64)
    radii = (-2 * torch.log1p(-(index + 0.5) / count)).sqrt()
    return torch.view_as_real(torch.polar(radii, index * math.pi * (3 - math.sqrt(5)))).float()


@functools.cache
def _words_of_bytes(bits: int, device: torch.device) -> Tensor:
    codes = unpack(torch.arange(256, dtype=torch.uint8)[:, None], bits, 8 // bits)
    return codebook(bits, codes.device)[codes].flatten(1).to(device)


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device)
