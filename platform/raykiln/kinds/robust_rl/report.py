"""What the report of a `robust-rl` run says."""

from collections.abc import Mapping, Sequence
from typing import Any

from raykiln.sdk import Chart, Report, RunFolder, Table

CURVE_FILE = "evaluation.json"
BASELINES = {"baseline": "not_robust", "randomized": "randomized"}
"""From a child run's name to the baseline's."""
_LISTED_POINTS = 100

Curve = Sequence[Mapping[str, Any]]


def worst_along(curve: Curve, name: str) -> list[tuple[float, float, float]]:
    """For each value of one parameter: that value, the least gain over the other parameters, and its standard error."""
    worst = {point["at"][name]: point for point in sorted(curve, key=lambda point: -point["gain"])}
    return [(value, point["gain"], point.get("standard_error", 0)) for value, point in sorted(worst.items())]


def spans_ratios(values: Sequence[float]) -> bool:
    return max(values) > 8 * min(values) > 0


def _chart(curves: Mapping[str, Curve], name: str, among_several: bool) -> Chart:
    series = {
        label: [(value, gain, gain - error, gain + error) for value, gain, error in worst_along(curve, name)]
        for label, curve in curves.items()
    }
    simulated = any("standard_error" in point for curve in curves.values() for point in curve)
    notes = ["The worst over the other parameters."] * among_several + ["The band is one standard error."] * simulated
    log_x = spans_ratios([point["at"][name] for point in curves["this run"]])
    return Chart(f"Gain against {name}", series, x=name, y="reward per step", log_x=log_x, caption=" ".join(notes))


def _points(curves: Mapping[str, Curve]) -> list[Table]:
    own = curves["this run"]
    if not own or "inside" not in own[0]:
        return []
    rows = [
        {"ranges": "inside" if own[index]["inside"] else "outside", **own[index]["at"]}
        | {f"gain of {label}": curve[index]["gain"] for label, curve in curves.items()}
        for index in sorted(range(len(own)), key=lambda index: (not own[index]["inside"], own[index]["gain"]))
    ]
    caption = f"The worst come first. Training never met a point outside. {CURVE_FILE} has every point."
    return [Table("Points inside and outside the ranges", rows[:_LISTED_POINTS], caption)]


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    children = {
        label: run.beside(result[f"{child}_run"]) for child, label in BASELINES.items() if f"{child}_run" in result
    }
    curves = {label: each.artifacts.read_json(CURVE_FILE) for label, each in ({"this run": run} | children).items()}
    names = list(curves["this run"][0]["at"]) if curves["this run"] else []
    summary = f"The policy earns {result['nominal_gain']:.4g} a step on the model as it is"
    assumptions = ["The real system lies inside the uncertainty set. Outside it, nothing is promised."]
    if "robust_gain" in result:
        worst = "dynamics of the uncertainty set" if result["robust_gain_is"] == "exact" else "simulated dynamics"
        inside = " inside the ranges" * bool(_points(curves))
        summary += f", and {result['robust_gain']:.4g} under the worst {worst}{inside}"
    if "outside_gain" in result:
        summary += f". Outside the ranges, its worst point earns {result['outside_gain']:.4g}"
    if result.get("robust_gain_is", "exact") != "exact":
        assumptions.append("No dynamics between or beyond the simulated points are worse than they are.")
    return Report(
        f"{summary}.",
        [*(_chart(curves, name, len(names) > 1) for name in names), *_points(curves)],
        warnings=[f"The run missed its epsilon: {result['epsilon_missed']}"] if "epsilon_missed" in result else [],
        assumptions=assumptions,
        better={"worst_case_gain": "max", "outside_gain": "max"},
        undrawn=("perturbed", "perturbations"),
    )
