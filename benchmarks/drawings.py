"""Pictures and volumes whose truth is known, for the benchmarks and the tests. Running this writes the examples."""

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from raykiln.sdk import EXAMPLES

# Each shape is bars between these points.
STROKES = {
    "arrow": [((-0.7, 0), (0.7, 0)), ((-0.7, 0), (-0.25, 0.4)), ((-0.7, 0), (-0.25, -0.4))],
    "ell": [((-0.6, -0.3), (0.5, -0.3)), ((0.5, -0.3), (0.5, 0.4))],
    "jay": [((-0.6, 0.3), (0.5, 0.3)), ((0.5, 0.3), (0.5, -0.4))],
    "tee": [((-0.5, -0.5), (-0.5, 0.5)), ((-0.5, 0), (0.6, 0))],
    "zigzag": [((-0.45, -0.5), (-0.45, 0.4)), ((-0.45, 0.4), (0.45, -0.4)), ((0.45, -0.4), (0.45, 0.5))],
}
_CORNERS = [(-0.4, -0.4, -0.4), (0.4, -0.4, -0.4), (0.4, 0.4, -0.4)]
RODS = {
    "ell": [((-0.5, -0.3, 0), (0.5, -0.3, 0)), ((0.5, -0.3, 0), (0.5, 0.5, 0))],
    "tee": [((-0.4, -0.55, 0), (-0.4, 0.55, 0)), ((-0.4, 0, 0), (0.6, 0, 0))],
    "you": [
        ((-0.45, -0.45, 0), (0.45, -0.45, 0)),
        ((0.45, -0.45, 0), (0.45, 0.45, 0)),
        ((0.45, 0.45, 0), (-0.45, 0.45, 0)),
    ],
    "tripod": [(_CORNERS[0], end) for end in (_CORNERS[1], (-0.4, 0.4, -0.4), (-0.4, -0.4, 0.4))],
    "right screw": [_CORNERS[:2], _CORNERS[1:], (_CORNERS[2], (0.4, 0.4, 0.4))],
}
RODS["left screw"] = [[(x, y, -z) for x, y, z in each] for each in RODS["right screw"]]


def _points(side: int, dimensions: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[(2 * np.arange(side) + 1) / side - 1] * dimensions, indexing="ij"), -1)


def _ink(points: np.ndarray, bars: np.ndarray, radius: float) -> np.ndarray:
    start, along = bars[:, 0], bars[:, 1] - bars[:, 0]
    offsets = points[..., None, :] - start
    shares = ((offsets * along).sum(-1) / (along**2).sum(-1)).clip(0, 1)
    distances = np.linalg.norm(offsets - shares[..., None] * along, axis=-1).min(-1)
    return (0.5 + (radius - distances) * len(points) / 2).clip(0, 1)


def shapes(count: int, seed: int, dimensions: int = 2, side: int = 20, any_pose: bool = False) -> dict:
    """Bent bars of some classes, two of which are each other's mirror images. They stand upright, give or take 10°."""
    draw, kinds = np.random.default_rng(seed), STROKES if dimensions == 2 else RODS
    labels, images = np.array(list(kinds))[np.arange(count) % len(kinds)], []
    for label in labels:
        bars = np.array(kinds[label], float)
        bars = bars * draw.uniform(0.8, 1.1, dimensions) + draw.normal(0, 0.03, bars.shape)
        tilt = (
            draw.uniform(-1, 1, 3) * (np.pi if any_pose else np.radians(10)) * (1 if dimensions == 3 else np.eye(3)[2])
        )
        turn = Rotation.random(rng=draw) if any_pose and dimensions == 3 else Rotation.from_rotvec(tilt)
        bars = bars @ turn.as_matrix()[:dimensions, :dimensions].T + draw.uniform(-0.08, 0.08, dimensions)
        images.append(_ink(_points(side, dimensions), bars, draw.uniform(0.08, 0.12) * dimensions / 2))
    return {"images": (17 * np.round(15 * np.array(images))).astype(np.uint8), "labels": labels}


def fibres(count: int, seed: int, dimensions: int = 2, side: int = 24) -> dict:
    """To segment: an upright fibre (1) and a spot (2) of one brightness, in noise (0)."""
    draw, points, images, labels = np.random.default_rng(seed), _points(side, dimensions), [], []
    for _ in range(count):
        middle, spot = draw.uniform(-0.5, 0.5, (2, dimensions))
        along = 0.5 * np.eye(dimensions)[0] + draw.normal(0, 0.05, dimensions)
        fibre = _ink(points, np.array([[middle - along, middle + along]]), 0.12)
        spot = _ink(points, np.array([[spot, spot + 1e-3]]), 0.3)
        images.append((0.2 + 0.5 * np.maximum(fibre, spot) + draw.normal(0, 0.08, fibre.shape)).clip(0, 1))
        labels.append(np.where(spot > 0.5, 2, fibre > 0.5))
    return {"images": (255 * np.array(images)).astype(np.uint8), "labels": np.array(labels, np.uint8)}


def still_life(side: int = 96) -> np.ndarray:
    """Three shaded balls on a striped cloth."""
    y, x = np.moveaxis(_points(4 * side, 2), -1, 0)
    stripes = (np.sin(9 * x / (y + 1.2) + 2 * y) > 0)[..., None]
    cloth = np.where(stripes, (0.85, 0.82, 0.7), (0.25, 0.35, 0.55))
    image = np.where((y > 0.05 + 0.12 * x)[..., None], cloth, (0.55 + 0.2 * x - 0.1 * y)[..., None] * (0.9, 0.8, 0.7))
    for left, top, radius, colour in (
        (-0.4, -0.05, 0.42, (0.9, 0.25, 0.15)),
        (0.45, 0, 0.3, (0.45, 0.7, 0.2)),
        (0.1, 0.5, 0.24, (1, 0.75, 0.1)),
    ):
        u, v = (x - left) / radius, (y - top) / radius
        light = (-0.45 * u - 0.55 * v + 0.7 * np.sqrt((1 - u**2 - v**2).clip(0))).clip(0)[..., None]
        image = np.where((u**2 + v**2 < 1)[..., None], (0.25 + 0.75 * light) * colour + 0.5 * light**30, image)
    return (255 * ndimage.gaussian_filter(image.clip(0, 1), (2, 2, 0))[2::4, 2::4]).round().astype(np.uint8)


def holes(size: tuple[int, int], seed: int, share: float = 0.0, blocks: int = 0, side: int = 16) -> np.ndarray:
    """A mask in which 255 is observed. It hides this share of the pixels, and some squares."""
    observed = (draw := np.random.default_rng(seed)).random(size) >= share
    for top, left in draw.integers(4, np.array(size) - side - 4, (blocks, 2)):
        observed[top : top + side, left : left + side] = False
    return (255 * observed).astype(np.uint8)


if __name__ == "__main__":
    Image.fromarray(still_life()).save(EXAMPLES / "still-life.png", optimize=True)
    Image.fromarray(holes((96, 96), 0, 0.5, 3, 10) > 0).save(EXAMPLES / "still-life-mask.png", optimize=True)
    np.savez_compressed(EXAMPLES / "strokes.npz", **shapes(500, 0))
    np.savez_compressed(EXAMPLES / "rods.npz", **shapes(360, 0, 3, 16))
