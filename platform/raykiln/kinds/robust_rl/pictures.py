"""Gain against each perturbed parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from raykiln.engines.charts import png


def draw_curves(curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> bytes:
    """With several parameters, each panel takes the worst over the others."""
    names = list(next(iter(curves.values()))[0]["at"])
    figure = Figure(figsize=(6 * len(names), 4.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for label, curve in curves.items():
            values = sorted({point["at"][name] for point in curve})
            worst = [
                min((each for each in curve if each["at"][name] == value), key=lambda each: each["gain"])
                for value in values
            ]
            gains, errors = [each["gain"] for each in worst], [each.get("standard_error", 0) for each in worst]
            axes.errorbar(values, gains, errors, marker="o", label=f"{label} (worst {min(gains):.4g})")
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel("reward per step" + ", worst over the other parameters" * (len(names) > 1))
        axes.grid(alpha=0.3)
        axes.legend()
    return png(figure)
