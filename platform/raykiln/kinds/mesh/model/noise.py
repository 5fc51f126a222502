"""Noise that is a function of the sample's key and the point's global index, and of nothing else.

So shards, tiles, recomputation, resumes and devices all see the same values. A point has a random word P,
and a channel (one slice of one head of one block) two, A and B. Their value is the top 23 bits of
(P xor A) * B: all channels of a point are independent, and so are all points of a channel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raykiln.kinds.mesh.model.buffers import staged

_MIDDLE = 0.5 + 2.0**-24
_GUARD = 1e-8


def _scramble(words: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele et al., 2014), on uint64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def sample_key(*numbers: int) -> int:
    """One key from, say, the seed and the sample's number in the run."""
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = _scramble(key ^ np.uint64(number))
    return int(key[0])


def _words(keys: Sequence[int], stream: int, indices: np.ndarray, device: torch.device) -> Tensor:
    """int32 [samples, indices]."""
    streams = _scramble(np.array(keys, np.uint64) ^ np.uint64(stream))
    words = _scramble(streams[:, None] + indices.astype(np.uint64)) >> np.uint64(32)
    return staged(words.astype(np.uint32).view(np.int32), device).to(device, non_blocking=True)


@dataclass(frozen=True)
class Noise:
    """The noise of a batch whose sample i has key `keys[i]`, and starts at its point `starts[i]`."""

    keys: Sequence[int]
    starts: Sequence[int]

    def point_words(self, points: int, device: torch.device) -> Tensor:
        """[samples, points]"""
        return _words(self.keys, 0, np.array(self.starts)[:, None] + np.arange(points), device)

    def channel_words(self, block: int, channels: int, device: torch.device) -> Tensor:
        """[2, samples, channels]"""
        offsets, factors = _words(self.keys, 1 + block, np.arange(2 * channels), device).chunk(2, dim=1)
        return torch.stack([offsets, factors | 1])


def _integers(point_words: Tensor, channel_words: Tensor, dtype: torch.dtype) -> Tensor:
    """From -2^22 up to 2^22."""
    offsets, factors = channel_words[..., None]
    bits: Tensor = (point_words[:, None] ^ offsets).mul_(factors).bitwise_right_shift_(9)
    return bits.to(dtype)


def uniform(point_words: Tensor, channel_words: Tensor, dtype: torch.dtype) -> Tensor:
    """[samples, channels, points], strictly between 0 and 1."""
    return _integers(point_words, channel_words, dtype).mul_(2.0**-23).add_(_MIDDLE)


def negative_gumbel(point_words: Tensor, channel_words: Tensor, dtype: torch.dtype) -> Tensor:
    """log(-log(U + 1e-8) + 1e-8) of `uniform`."""
    # The second 1e-8 goes inside the first logarithm, as a factor. Near U = 1 the two cancel, and fp32 must not
    # round off one and keep the other.
    factor = math.exp(-_GUARD)
    guarded = _integers(point_words, channel_words, dtype).mul_(2.0**-23 * factor)
    return guarded.add_((_MIDDLE + _GUARD) * factor).log_().neg_().log_()
