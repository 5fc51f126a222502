"""The picture of a run's sharpness."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from raykiln.engines.charts import png


def draw_sharpness(curves: Mapping[str, Sequence[tuple[int, float]]]) -> bytes:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for block, points in sorted(curves.items(), key=lambda curve: -curve[1][-1][1]):
        axes.plot(*zip(*points, strict=True), marker=".", label=block)
    axes.set(xlabel="step", ylabel="mean of the Fisher diagonal", yscale="log", title="Sharpness by block type")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return png(figure)
