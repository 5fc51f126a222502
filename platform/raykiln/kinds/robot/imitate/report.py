"""A `robot.imitate` run's report: each arm on each shift, what the factors cost, and how the ranges grew."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from raykiln import sdk
from raykiln.kinds.robot.imitate.scoring import interval
from raykiln.kinds.robot.imitate.settings import FACTORS, NOMINAL, as_range

EVALUATION_FILE = "evaluation.json"
OWN = "this run"
_LOW_YIELD = 0.5
_SIDES = "inside", "outside"


def outside(shift: Mapping[str, Any], ranges: Mapping[str, Any], nominal: Mapping[str, float]) -> list[str]:
    """The shift's factors that go beyond the training ranges. One that was not randomised has its nominal value."""
    trained = {name: as_range(ranges.get(name, nominal[name])) for name in shift}
    ends = {name: as_range(each) for name, each in shift.items()}
    return [name for name, (low, high) in ends.items() if low < trained[name][0] or high > trained[name][1]]


def _with_interval(share: float, count: int) -> str:
    return "{:.2f} [{:.2f},\u00a0{:.2f}]".format(share, *interval(share, count))


def _span(value: Any) -> str:
    return " to ".join(f"{each:.4g}" for each in dict.fromkeys(as_range(value)))


def _success_figure(arms: Mapping[str, Any], beyond: Mapping[str, list[str]], count: int) -> Any:
    from matplotlib.figure import Figure

    names = list(beyond)[:20]
    figure = Figure(figsize=(9, 1.2 + 0.12 * len(names) * (len(arms) + 1)), layout="constrained")
    axes = figure.subplots()
    for index, (arm, scores) in enumerate(arms.items()):
        shares, rows = [scores["success"][each] for each in names], range(len(names))
        heights = [row + 0.75 * ((index + 0.5) / len(arms) - 0.5) for row in rows]
        axes.hlines(heights, *zip(*(interval(each, count) for each in shares), strict=True), color=f"C{index}")
        axes.plot(shares, heights, "D" if arm == OWN else "o", color=f"C{index}", label=arm, markersize=5)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    labels = [f"{name[:30]}{' (outside)' * bool(beyond[name])}" for name in names]
    axes.set_yticks(range(len(names)), labels, parse_math=False)
    axes.set(xlabel="success", xlim=(-0.02, 1.02), ylim=(len(names) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=len(arms), frameon=False)
    return figure


def _ranges_figure(found: Mapping[str, Any]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    limits, rounds = found["limits"], range(len(found["ranges"]))
    rows = math.ceil(len(limits) / (columns := min(4, len(limits))))
    figure = Figure(figsize=(max(5, 2.4 * columns), 2.3 * rows), layout="constrained")
    for index, (name, ends) in enumerate(limits.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        lows, highs = zip(*(each[name] for each in found["ranges"]), strict=True)
        axes.fill_between(rounds, lows, highs, alpha=0.6)
        axes.hlines(ends, 0, rounds[-1], color="0.3", linestyles="dashed", linewidth=1)
        axes.set(title=f"{name} ({FACTORS[name][0]})", xlabel="round")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _factor_row(row: Mapping[str, Any], limits: Mapping[str, Any]) -> dict[str, Any]:
    at_limits = {arm: "{:.2f} and {:.2f}".format(*each) for arm, each in row["success"].items()}
    return {
        "factor": row["factor"],
        "limits": _span(limits[row["factor"]]),
        "cost to this run": row["cost"][OWN],
        "cost to plain": row["cost"].get("plain"),
        "success at the limits": at_limits[OWN],
        "the expert's yield there": at_limits["expert"],
    }


def _warnings(found: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    warnings = [
        f"{arm.capitalize()} has {data['kept']} of {found['wanted']} demonstrations after {data['tries']:,} tries"
        f"{'' if data['kept'] else ', and is left out'}. Improve the expert, or narrow the factors' limits."
        for arm, data in found["data"].items()
        if data["kept"] < found["wanted"]
    ]
    if weak := [row["factor"] for row in found["factors"] if min(row["success"]["expert"]) < _LOW_YIELD]:
        problem = f"At a limit of {', '.join(weak)}, the expert fails in most episodes."
        warnings.append(f"{problem} Only successes are kept, so the demonstrations are thin there.")
    if len(found["ranges"]) > 1 and all(low == high for low, high in result["ranges"].values()):
        advice = "Raise demonstrations.count or train.steps, or lower adr.widen."
        warnings.append(f"No range grew, as the policy never did well enough in the nominal scene. {advice}")
    return warnings


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found = run.artifacts.read_json(EVALUATION_FILE)
    count, shifts = found["episodes"], {NOMINAL: {}, **found["shifts"]}
    arms = {OWN: result, **result["baselines"], "expert": found["expert"]}
    beyond = {name: outside(shift, result["ranges"], found["nominal"]) for name, shift in shifts.items()}

    sides = {side: [name for name in shifts if bool(beyond[name]) == (side == "outside")] for side in _SIDES}
    rows = [
        {"shift": name, "training ranges": f"outside in {', '.join(beyond[name])}" if beyond[name] else "inside"}
        | {arm: _with_interval(scores["success"][name], count) for arm, scores in arms.items()}
        for names in sides.values()
        for name in names
    ]
    yields = [
        {"arm": arm, "demonstrations": data["kept"], "tries": data["tries"], "yield": data["kept"] / data["tries"]}
        for arm, data in found["data"].items()
    ]
    parts: list[Any] = [
        sdk.Table(
            "Success on each shift",
            rows,
            "With Wilson's 95% intervals. A shift inside this run's training ranges measures coverage, and one outside "
            "them extrapolation.",
        ),
        sdk.Picture(
            "The arms side by side",
            _success_figure(arms, beyond, count),
            f"All play the same {count} episodes, none of which was trained on. The expert sees the true state, and "
            "acts with the noise of its demonstrations.",
        ),
        sdk.Table(
            "What each factor costs",
            [_factor_row(row, found["limits"]) for row in found["factors"]],
            "The nominal success, less that with this factor alone at the worse of its two limits.",
        ),
        sdk.Table("The expert's yield", yields, "The share of its episodes that succeeded, and were kept."),
    ]
    if len(found["ranges"]) > 1:
        parts.insert(3, sdk.Picture("The ranges as they grew", _ranges_figure(found), "The hard limits are dashed."))
    scored = {side: [name for name in names if name != NOMINAL or len(shifts) == 1] for side, names in sides.items()}
    shares = {side: fmean(result["success"][name] for name in names) for side, names in scored.items() if names}
    sentences = (
        f"{share:.0%} of the episodes of the shifts {side} its training ranges" for side, share in shares.items()
    )
    return sdk.Report(
        f"In simulation, the policy succeeds in {', and in '.join(sentences)}.",
        parts,
        warnings=_warnings(found, result),
        assumptions=[
            "This is sim to sim. The shifts change the simulator that made the data, and no real robot was tried.",
            "The intervals cover the draw of the episodes. Another seed also trains another policy.",
        ],
        better={"mean_success": "max", "val_success": "max"},
        headlines=["mean_success", "val_success", "expert_yield"],
        undrawn=["range"],
    )
