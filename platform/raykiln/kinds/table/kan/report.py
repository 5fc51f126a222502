"""A `table.kan` run's report: each input's curves."""

import math
from typing import Any

from raykiln import sdk
from raykiln.kinds.table.kan.kind import MOST_CURVES

_MOST_INPUTS, _MOST_OUTPUTS, _ACROSS = 24, 6, 4


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    curves, count = run.artifacts.read_json("curves.json"), result["networks"]
    shown, plain = curves[:_MOST_INPUTS], result["baselines"].get("kan", {}).get("parameters")
    summary = f"The model is the linear one plus {count} {'network' if count == 1 else 'networks'}."
    summary = (
        summary
        if count
        else "No network clearly beat the linear model on the validation rows, so the model is the linear one."
    )
    if len(curves) < MOST_CURVES:
        summary += f" It responds most to {curves[0]['input']}."
    if plain and plain < result["parameters"]:
        summary += " At this size MetaKAN saves nothing: a plain KAN has fewer parameters."
    if len(curves) > len(shown):
        summary += f" The page shows {len(shown)} inputs, and curves.json has {len(curves)}."
    numeric = [each for each in shown if "edges" in each]
    return sdk.Report(
        summary,
        [*map(_effect, shown), *([_edges(numeric)] if count and numeric else [])],
        assumptions=[
            "A curve shows what the model does, and is no causal effect. It may pair values that never occur together.",
            "The validation rows chose the networks and their epochs, so their score flatters those. Give data.test.",
        ],
        undrawn=[] if count else ["val/loss"],
    )


def _effect(curve: dict[str, Any]) -> sdk.Chart | sdk.Table:
    name, means = curve["input"], dict(list(curve["means"].items())[:_MOST_OUTPUTS])
    caption = f"The mean over some training rows, with {name} set to each value."
    if curve["type"] == "category":
        rows = [
            {"value": value or "(empty)"} | {label: each[index] for label, each in means.items()}
            for index, value in enumerate(curve["values"])
        ]
        return sdk.Table(f"The effect of {name}", rows, caption)
    series = {label: list(zip(curve["values"], each, strict=True)) for label, each in means.items()}
    axis = f"{name}, in days since 1970" if curve["type"] == "date" else name
    return sdk.Chart(f"The effect of {name}", series, x=axis, caption=caption)


def _edges(curves: list[dict[str, Any]]) -> sdk.Picture:
    from matplotlib.figure import Figure

    down, across = math.ceil(len(curves) / _ACROSS), min(len(curves), _ACROSS)
    figure = Figure(figsize=(2.6 * across, 2.1 * down), layout="constrained")
    for number, curve in enumerate(curves, start=1):
        axes = figure.add_subplot(down, across, number)
        for edge in curve["edges"]:
            axes.plot(curve["values"], edge, linewidth=1.2)
        axes.set_xlabel(curve["input"][:40], parse_math=False)
    caption = "The curves that vary most, from each input to the first hidden layer. Later layers can undo them."
    return sdk.Picture("The edges", figure, caption)
