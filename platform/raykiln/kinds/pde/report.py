"""A `pde.multipdenet` run's report: the error against time, pictures of a roll-out, and a flow's energy spectrum."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.pde.problem import Problem
from raykiln.kinds.pde.scores import BLOW_UP, CORRELATED, Errors, energy_spectrum, vorticity

OWN = "MultiPDENet"
_CURVES_FILE, _PICTURE_FILE = "roll-outs.json", "roll-out.png"


def _by_time(errors: Sequence[Errors], name: str, step: float) -> list[list[float]]:
    """The mean of the roll-outs, until one of them ends or blows up."""
    lasting = min(int(np.cumprod(np.array(each.by_time) < BLOW_UP).sum()) for each in errors)
    means = np.nan_to_num(np.mean([getattr(each, name)[:lasting] for each in errors], 0))
    return [[step * (index + 1), each] for index, each in enumerate(means.tolist())]


def picture(problem: Problem, arms: Mapping[str, np.ndarray]) -> Any:
    """Each arm's [time, field, space] after the start. The first is the truth."""
    from matplotlib.figure import Figure

    name, grid = "vorticity" if problem.incompressible else problem.fields[-1], problem.grid
    shown = {arm: (vorticity(each, problem) if problem.incompressible else each)[:, -1] for arm, each in arms.items()}
    truth, flat = next(iter(shown.values())), len(grid.points) == 1
    times = np.unique(np.ceil(len(truth) * np.array([0.2, 0.5, 1])).astype(int))
    figure = Figure(figsize=(2.3 * len(shown) + 1, 3 if flat else 2.3 * len(times)), layout="constrained")
    panels = figure.subplots(1 if flat else len(times), len(shown), squeeze=False, sharex=True, sharey=True)
    low, high = np.quantile(truth, [0.002, 0.998])
    style: dict[str, Any] = {
        "origin": "lower",
        "cmap": "RdBu_r" if low < 0 < high else "viridis",
        "vmin": low,
        "vmax": high,
    }
    for column, (arm, states) in zip(panels.T, shown.items(), strict=True):
        column[0].set_title(arm)
        if flat:
            left, last = grid.origin[0], problem.step * (len(truth) + 0.5)
            extent = left, left + grid.length[0], problem.step / 2, last
            image = column[0].imshow(states, aspect="auto", extent=extent, interpolation="nearest", **style)
            column[0].set_xlabel("x")
        for axes, time in () if flat else zip(column, times, strict=True):
            image = axes.imshow(states[time - 1].T, interpolation="nearest", **style)
            axes.set(xticks=[], yticks=[])
    labels = ["t"] if flat else [f"t = {each * problem.step:.3g}" for each in times]
    for axes, label in zip(panels[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    figure.colorbar(image, ax=panels, label=name, shrink=0.7)
    return figure


@np.errstate(all="ignore")
def save(
    folder: sdk.Store,
    problem: Problem,
    truths: Sequence[np.ndarray],
    predicted: Mapping[str, Sequence[np.ndarray]],
    errors: Mapping[str, Sequence[Errors]],
    warnings: Sequence[str],
) -> None:
    curves = {
        key: {arm: _by_time(each, key, problem.step) for arm, each in errors.items()}
        for key in ("by_time", "correlations")
    }
    whole = {
        arm: [states for states, own in zip(predicted[arm], each, strict=True) if not own.blew_up]
        for arm, each in errors.items()
    }
    whole["truth"] = [each[1:] for each in truths]  # Last, so that an arm has one colour in all the charts.
    flows = {
        arm: energy_spectrum(np.concatenate(each)) for arm, each in whole.items() if each and problem.incompressible
    }
    spectra = {
        arm: [[wave, energy] for wave, energy in enumerate(each.tolist()) if wave and energy > 0]
        for arm, each in flows.items()
    }
    facts = {"spectra": spectra, "warnings": list(warnings), "count": len(truths), "grid": str(problem.grid)}
    folder.write_json(_CURVES_FILE, curves | facts | {"horizon": problem.step * (max(map(len, truths)) - 1)})
    first = {"truth": truths[0][1:]} | {arm: each[0] for arm, each in predicted.items()}
    folder.write(_PICTURE_FILE, sdk.png(picture(problem, first)))


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, split = run.artifacts.read_json(_CURVES_FILE), "test" if "test_rel_l2" in result else "val"
    arms = {OWN: result, **result["baselines"]}
    errors, lost = ({arm: each[f"{split}_{name}"] for arm, each in arms.items()} for name in ("rel_l2", "blow_ups"))
    best = min(result["baselines"], key=errors.__getitem__)
    said = {
        arm: f"blows up in {lost[arm]} of them" if lost[arm] else f"is off by {100 * each:.2g}%"
        for arm, each in errors.items()
    }
    rolls = f"{found['count']} held-out roll-out{'s' * (found['count'] > 1)} to t = {found['horizon']:g}"
    summary = f"On {rolls}, {OWN} {said[OWN]}. The best classical solver on the same {found['grid']} points"
    summary += f" is {best}, which {said[best]}."
    summary += " So that one wins." * (errors[best] < errors[OWN])
    ending = "The mean of the roll-outs. A line ends where one of them blows up."
    parts: list[Any] = [
        sdk.Picture("The first roll-out", run.artifacts.read(_PICTURE_FILE)),
        sdk.Chart("The error against time", found["by_time"], x="t", y="relative L2 error", log_y=True, caption=ending),
        sdk.Chart(
            "The correlation with the truth",
            found["correlations"],
            x="t",
            y="correlation",
            caption=f"correlation_time is how long it stays above {CORRELATED}.",
        ),
    ]
    if found["spectra"]:
        parts.append(
            sdk.Chart("The energy spectrum", found["spectra"], x="wavenumber", y="energy", log_x=True, log_y=True)
        )
    advice = "Raise train.window or train.steps, or give more trajectories."
    return sdk.Report(
        summary,
        parts,
        found["warnings"]
        + [f"The model blows up in {lost[OWN]} of the {found['count']} roll-outs. {advice}"] * bool(lost[OWN]),
        assumptions=[
            "New starts are like the training ones, and have the same coefficients and domain.",
            "The fine trajectories count as the truth. The validation roll-outs also chose the checkpoint.",
        ],
        better={"val_correlation_time": "max"},
        headlines=[f"{split}_{name}" for name in ("rel_l2", "correlation_time", "blow_ups")],
        undrawn=["val/blow_ups"] * (not lost[OWN]),
    )
