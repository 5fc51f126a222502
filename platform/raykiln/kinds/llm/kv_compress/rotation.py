"""Rotary embeddings, as measured on a model: no architecture's code or config is read.

A token that stands alone attends only to itself. So in every layer, its keys at two positions differ by the rotation
and by nothing else. The cache turns keys back and later forth by the same angles, so an error in those angles would
cost accuracy of prediction, and could not move a key.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_TOLERANCE = 0.05
"""Of a channel's size. bf16 stays under it, as do a model's own fp32 angles at 131,072 positions."""


class Turn(NamedTuple):
    """A rotation at given positions. It applies to states of the shape [batch, tokens, heads, head size]."""

    partners: Tensor
    cos: Tensor
    sin: Tensor

    def forth(self, states: Tensor) -> Tensor:
        return self._partners_of(states).mul_(self.sin).addcmul_(states, self.cos)

    def back(self, states: Tensor) -> Tensor:
        return self._partners_of(states).mul_(-self.sin).addcmul_(states, self.cos)

    def _partners_of(self, states: Tensor) -> Tensor:
        return states.gather(-1, self.partners.expand(states.shape))


@dataclass(frozen=True)
class Rotation:
    partners: Sequence[int]
    """For each channel of a head, the one that it turns with."""
    frequencies: Sequence[float]
    """Radians for each position. Two partners have opposite signs."""
    long_frequencies: Sequence[float]
    """Those of a long sequence, in a model that has a second set, as LongRoPE does."""

    def at(self, positions: Tensor, long_from: int | None = None) -> Turn:
        """`positions` is [batch, tokens]. From the token `long_from` on, the long frequencies hold."""
        device = positions.device
        angles = positions[..., None] * torch.tensor(self.frequencies, device=device)
        if long_from is not None:
            late = slice(max(long_from, 0), None)
            angles[:, late] = positions[:, late, None] * torch.tensor(self.long_frequencies, device=device)
        return Turn(torch.tensor(self.partners, device=device), angles.cos()[:, :, None], angles.sin()[:, :, None])


@dataclass(frozen=True)
class Probe:
    """One stream of some tokens, each alone at each of some rising positions, of which the first is 0."""

    positions: Tensor
    states: Tensor
    """[tokens, positions, heads, head size]"""

    def fits(self, rotation: Rotation | None, *, long: bool = False) -> bool:
        """With None: whether the states are the same at all positions."""
        expected = self.states[:, :1].expand_as(self.states)
        if rotation is not None:
            if len(rotation.partners) != self.states.shape[-1]:
                return False
            expected = rotation.at(self.positions[None], 0 if long else None).forth(expected)
        errors, sizes = (each.square().sum(dim=(0, 2)) for each in (self.states - expected, self.states))
        return bool((errors / sizes.mean(dim=0).clamp_min(1e-30)).mean(dim=1).max() < _TOLERANCE**2)

    def rotation(self) -> Rotation:
        """The one that fits best, if any does: its pairs keep their lengths."""
        squares = self.states.square()

        def change_of_length(partners: list[int]) -> float:
            lengths = (squares + squares[..., partners]).sqrt()
            return float((lengths - lengths[:, :1]).square().sum())

        partners = min(_pairings(squares.shape[-1]), key=change_of_length)
        return Rotation(partners, frequencies := self.frequencies(partners), frequencies)

    def frequencies(self, partners: Sequence[int]) -> list[float]:
        """Each position refines them, and those before it tell how many whole turns lie in its angle."""
        own, other = self.states.double(), self.states.double()[..., list(partners)]
        cos = (own * own[:, :1] + other * other[:, :1]).sum(dim=(0, 2))
        sin = (own * other[:, :1] - other * own[:, :1]).sum(dim=(0, 2))
        found = torch.zeros(len(partners), dtype=torch.float64)
        for position, angles in zip(self.positions.tolist()[1:], torch.atan2(sin, cos)[1:], strict=True):
            missing = angles - found * position
            found += (missing - math.tau * (missing / math.tau).round()) / position
        return found.tolist()


def _pairings(size: int) -> Iterator[list[int]]:
    """Neighbours, or the two halves of a block at either end of the head."""
    channels = list(range(size))
    yield [min(channel ^ 1, size - 1) for channel in channels]
    for half in range(size // 2, 0, -1):
        for start in (0, size - 2 * half):
            middle, end = start + half, start + 2 * half
            yield channels[:start] + channels[middle:end] + channels[start:middle] + channels[end:]
