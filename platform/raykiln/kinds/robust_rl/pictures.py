"""Gain against each perturbed parameter."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from raykiln.engines.charts import png
from raykiln.kinds.robust_rl.ranges import Ranges
from raykiln.kinds.robust_rl.report import Curve, spans_ratios, worst_along


def draw_curves(curves: Mapping[str, Curve], ranges: Ranges) -> bytes:
    """With several parameters, each panel takes the worst over the others."""
    names = list(next(iter(curves.values()))[0]["at"])
    figure = Figure(figsize=(6 * len(names), 4.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for label, curve in curves.items():
            values, gains, errors = zip(*worst_along(curve, name), strict=True)
            axes.errorbar(values, gains, errors, marker="o", label=f"{label} (worst {min(gains):.4g})")
        if name in ranges:
            axes.axvspan(*ranges[name], color="0.9", zorder=0, label="inside the range")
        axes.set_xscale("log" if spans_ratios(values) else "linear")
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel("reward per step" + ", worst over the other parameters" * (len(names) > 1))
        axes.grid(alpha=0.3)
        axes.legend()
    return png(figure)
