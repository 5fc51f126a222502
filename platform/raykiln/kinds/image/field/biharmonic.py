"""The classical baseline: biharmonic inpainting on a grid, and its like for scattered points, the thin-plate spline."""

import itertools

import numpy as np

from raykiln.kinds.image.field.samples import Samples

_TILE, _RIM, _NEIGHBOURS = 256, 48, 64


def smoothings(samples: Samples) -> tuple[float, ...]:
    """Those worth trying. The least lets two samples share a place, and inpainting has none."""
    return (0,) if samples.gridded else (1e-3, 1, 10, 100, 1000)


def biharmonic(samples: Samples, places: np.ndarray, smoothing: float) -> np.ndarray:
    """Its values at these places."""
    return _inpainted(samples)[tuple(places.T)] if samples.gridded else _spline(samples, places, smoothing)


def _inpainted(samples: Samples) -> np.ndarray:
    """In overlapping tiles, as one solve of a large image takes many gigabytes."""
    from skimage.restoration import inpaint_biharmonic

    holes, image = ~samples.observed(), np.zeros((*samples.size, samples.values.shape[1]), np.float32)
    image[tuple(samples.places.T)] = samples.values
    for corner in itertools.product(*(range(0, each, _TILE) for each in samples.size)):
        tile, wide = (tuple(slice(max(0, each - rim), each + _TILE + rim) for each in corner) for rim in (0, _RIM))
        if holes[tile].any() and not holes[wide].all():
            filled = inpaint_biharmonic(image[wide].astype(float), holes[wide], channel_axis=-1)
            image[tile] = filled[tuple(slice(min(each, _RIM), min(each, _RIM) + _TILE) for each in corner)]
    return image


def _spline(samples: Samples, places: np.ndarray, smoothing: float) -> np.ndarray:
    from scipy.interpolate import RBFInterpolator

    given = samples.places, samples.values, _NEIGHBOURS, smoothing
    try:
        return np.asarray(RBFInterpolator(*given)(places))
    except np.linalg.LinAlgError:  # Along a ship's track, all the nearest points lie on one line.
        return np.asarray(RBFInterpolator(*given, "linear", degree=0)(places))
