"""A shuffle that needs no array: a keyed Feistel network, walked until it lands inside the range."""

import hashlib

import numpy as np

_ROUNDS = 6


def shuffled_indices(samples: range, size: int, seed: int) -> np.ndarray:
    """The item that each sample number shows. Every `size` samples are an epoch: each item once."""
    return np.array([_permute(sample % size, size, f"{seed} {sample // size}") for sample in samples], dtype=np.int64)


def _permute(index: int, size: int, key: str) -> int:
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for number in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {number} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half_bits | right
        if index < size:
            return index
