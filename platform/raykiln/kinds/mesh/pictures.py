"""Truth, prediction and error side by side. Matplotlib draws them with no display or OpenGL."""

import numpy as np
from matplotlib.figure import Figure

from raykiln.engines.charts import png

_AZIMUTH, _ELEVATION = np.radians(35), np.radians(25)


def _view(positions: np.ndarray) -> np.ndarray:
    """Right, up and nearness. A flat mesh is seen face on, and any other from ahead, above and to one side."""
    flat_axis = int(np.ptp(positions, axis=0)[::-1].argmin())
    if np.ptp(positions[:, 2 - flat_axis]) == 0:
        return np.column_stack([np.delete(positions, 2 - flat_axis, axis=1), np.zeros(len(positions))])
    right = np.array([np.cos(_AZIMUTH), -np.sin(_AZIMUTH), 0])
    near = np.array([*(np.cos(_ELEVATION) * np.array([-np.sin(_AZIMUTH), -np.cos(_AZIMUTH)])), np.sin(_ELEVATION)])
    seen: np.ndarray = positions @ np.stack([right, np.cross(near, right), near], axis=1)
    return seen


def draw_field(title: str, positions: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> bytes:
    """A PNG of one field, [points, components]. A vector is shown by its length."""
    known = ~np.isnan(truth).any(axis=1)
    seen = _view(positions[known]) if known.any() else np.zeros((0, 3))
    order = np.argsort(seen[:, 2], kind="stable")
    seen, truth, predicted = seen[order], truth[known][order], predicted[known][order]
    error = np.linalg.norm(predicted - truth, axis=1)
    truth, predicted = (
        each[:, 0] if each.shape[1] == 1 else np.linalg.norm(each, axis=1) for each in (truth, predicted)
    )

    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    low, high = (truth.min(), truth.max()) if len(truth) else (0, 1)
    panels = [("truth", truth, "viridis", low, high), ("prediction", predicted, "viridis", low, high)]
    panels.append(("absolute error", error, "magma", 0, None))
    # Dots just large enough to touch. Half of a body's points are behind it, and its surface is curved.
    size = float(np.clip((400_000 if seen[:, 2].any() else 70_000) / max(1, len(seen)), 3, 250))
    for axes, (name, values, colours, least, most) in zip(figure.subplots(1, 3), panels, strict=True):
        dots = axes.scatter(*seen[:, :2].T, c=values, s=size, cmap=colours, vmin=least, vmax=most, linewidths=0)
        axes.set(title=name, aspect="equal")
        axes.set_axis_off()
        figure.colorbar(dots, ax=axes, shrink=0.8)
    return png(figure)
