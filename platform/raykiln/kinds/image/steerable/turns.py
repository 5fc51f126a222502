"""Turn images and volumes, which are [sample, channel, *space]."""

import functools
import itertools
import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional


@functools.cache
def quarter_turns(dimensions: int) -> list[np.ndarray]:
    """The matrices of the 4 turns of a square, or the 24 of a cube. The first does nothing."""
    every = (
        np.eye(dimensions)[list(order)] * np.array(signs)[:, None]
        for order in itertools.permutations(range(dimensions))
        for signs in itertools.product((1, -1), repeat=dimensions)
    )
    return [each for each in every if np.linalg.det(each) > 0]


def quarter_turned(x: Tensor, matrix: np.ndarray) -> Tensor:
    """What was at p comes to `matrix` p. No pixel changes."""
    first = x.ndim - len(matrix)
    moved = x.permute(*range(first), *(first + abs(matrix).argmax(1)).tolist())
    return moved.flip((first + np.flatnonzero(matrix.sum(1) < 0)).tolist())


def in_a_plane(angle: float, dimensions: int, axis: int = 2) -> np.ndarray:
    """Of a volume, about one of its axes."""
    matrix: np.ndarray = Rotation.from_rotvec(angle * np.eye(3)[axis if dimensions == 3 else 2]).as_matrix()
    return matrix[:dimensions, :dimensions]


def any_turn(random: np.random.Generator, dimensions: int) -> np.ndarray:
    if dimensions == 2:
        return in_a_plane(random.uniform(0, 2 * math.pi), 2)
    return np.asarray(Rotation.random(rng=random).as_matrix())


def turned(x: Tensor, matrices: np.ndarray, mode: str = "bilinear") -> Tensor:
    """Each square or cube by its own matrix. What comes in from outside is 0."""
    # torch asks where each point comes from, and counts the axes from the last.
    backwards = torch.tensor(matrices.mT[:, ::-1, ::-1].copy()).to(x)
    grid = functional.affine_grid(functional.pad(backwards, (0, 1)), list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, mode, align_corners=False)
